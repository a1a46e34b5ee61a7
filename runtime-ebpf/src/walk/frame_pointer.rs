//! The checked frame-pointer step, for code that has no table. It mirrors the step in
//! `ehbpf_compiler`'s user-space walker.

use ehbpf_compiler::Incomplete;
use ehbpf_compiler::arch::MAX_FRAME_POINTER_DISTANCE;
use ehbpf_compiler::layout::OPERAND_SHIFT;
use ehbpf_ir::{FuncId, Int, field};

use crate::generator::Generator;
use crate::generator::scratch::Scratch;
use crate::walk::memory::StackReader;
use crate::walk::replay::{DONE, FrameRegisters, LOST_REGISTER, UNREADABLE};
use crate::walk::simple::{FrameRecord, is_in_link};

const NO_FRAME_POINTER: u32 = Incomplete::NoFramePointer as u32;

/// Defines `frame_pointer_step(slot)`, which returns [`DONE`] or the reason why the walk ends.
pub fn define(g: &Generator<'_>, memory: StackReader) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("frame_pointer_step", 0, |b, claimed| {
        let (frame, cfa, pc) = (FrameRegisters::current(claimed.scratch), b.var(0), b.var(0));
        let (on_edge, on_stack, found) = (b.label(), b.label(), b.label());
        b.if_(claimed.scratch.load(field!(Scratch, replay.exact)).ne(0), || {
            b.if_(memory.try_read(claimed, frame.get(arch.pc())).eq(0), || {
                let code = claimed.scratch.load(field!(Scratch, replay.value));
                for edge in arch.frame_edges() {
                    b.if_((code & edge.mask).eq(edge.bytes), || {
                        cfa.set(frame.get(arch.sp()) + edge.cfa_offset);
                        on_edge.jump();
                    });
                }
            });
        });
        let base = plausible_fp_or_return(g, frame);
        frame.set(arch.fp(), memory.read_or_return(claimed, base, UNREADABLE));
        cfa.set(base + 16);
        on_stack.jump();

        on_edge.place();
        if let Some(link) = arch.link() {
            b.ret_if(!frame.has(link), LOST_REGISTER);
            pc.set(frame.get(link));
            found.jump();
        }
        on_stack.place();
        pc.set(memory.read_or_return(claimed, cfa - 8, UNREADABLE));

        found.place();
        frame.keep_only(b.int(arch.frame_pointer_cells()));
        frame.leave(g, pc.get(), cfa.get());
        if arch.link().is_some() {
            frame.lose(b.int(arch.sp().0));
        }
        b.ret(DONE);
    })
}

/// Recovers sp from fp, for a frame whose rule `word` is based on sp when only a lower bound for
/// that is known. Emits a return with the reason if it can't.
pub fn recover_sp<'f>(g: &Generator<'_>, frame: FrameRegisters<'f>, word: Int<'f>) -> Int<'f> {
    let (b, operand) = (word.builder(), word >> OPERAND_SHIFT);
    let (fp, pair) =
        (plausible_fp_or_return(g, frame), FrameRecord::of(g.config.arch, word, operand));
    b.ret_if(is_in_link(word).or(pair.fp_depth.ne(16)), NO_FRAME_POINTER);
    let sp = fp + 8 + pair.return_depth - operand;
    b.ret_if(sp.lt(frame.get(g.config.arch.sp())), NO_FRAME_POINTER);
    sp
}

fn plausible_fp_or_return<'f>(g: &Generator<'_>, frame: FrameRegisters<'f>) -> Int<'f> {
    let arch = g.config.arch;
    let fp = g.untagged(frame.get(arch.fp()));
    fp.builder().ret_if(!frame.has(arch.fp()), LOST_REGISTER);
    let is_far = (fp - frame.get(arch.sp())).gt(MAX_FRAME_POINTER_DISTANCE);
    fp.builder().ret_if(fp.any_bits(7).or(is_far), NO_FRAME_POINTER);
    fp
}
