//! The step out of a frame in the code cache. It mirrors `Jvm::step`.
//!
//! A frame that the JVM's tables don't describe, such as one in a prologue, is left to the rule that user
//! space has found for its address.

use ehbpf_hotspot::frame::*;
use ehbpf_hotspot::{Identity, Layout};
use ehbpf_ir::{FuncId, Helper, Int, Ptr, field};

use super::code_cache::{self, Header, contains};
use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot};
use crate::kernel::read_user;
use crate::record::count::mix;
use crate::walk::memory::StackReader;
use crate::walk::replay::{FrameRegisters, UNREADABLE, advance_replay, push_frame};
use crate::walk::{DECLINED, guess};

/// Defines `java_step(slot)`, which returns the walk's `progress`, or [`DECLINED`].
pub fn define(g: &Generator<'_>, layout: &Layout, memory: StackReader) -> FuncId {
    let arch = g.config.arch;
    // `leave_java(slot, pc, sp, fp)` moves on to the caller with these registers.
    let leave = g.slot_function("leave_java", 3, |b, ScratchSlot { scratch, .. }| {
        let frame = FrameRegisters::current(scratch);
        frame.keep_only(b.int(0));
        frame.set(arch.pc(), b.param(1));
        frame.set(arch.sp(), b.param(2));
        frame.set(arch.fp(), b.param(3));
        let progress = advance_replay(arch, scratch, b.int(0));
        b.ret(b.select(contains(scratch, frame.get(arch.pc())), progress::REPLAYING, progress));
    });
    let interpreted = define_interpreted(g, leave);
    let compiled = define_compiled(g, layout, memory, [leave, interpreted]);
    g.slot_function("java_step", 0, |b, claimed @ ScratchSlot { slot, scratch }| {
        let (frame, depth) =
            (FrameRegisters::current(scratch), scratch.load(field!(Scratch, replay.depth)));
        let pc = frame.get(arch.pc());
        b.ret_if(
            depth.ne(scratch.load(field!(Scratch, walk.depth))).or(!contains(scratch, pc)),
            DECLINED,
        );
        scratch.store(field!(Scratch, walk.has_jit_frames), 1);
        let offset = pc - scratch.load(field!(Scratch, jvm.interpreter));
        b.if_(offset.lt(scratch.load(field!(Scratch, jvm.interpreter_bytes))), || {
            scratch.store(field!(Scratch, jvm.after_interpreter), depth + 1);
            b.ret(b.call(interpreted, (slot, 0)))
        });
        let is_entry =
            pc.eq(scratch.load(field!(Scratch, jvm.call_stub_return))).and(is_exact(scratch).eq(0));
        b.if_(!is_entry, || b.ret(b.call(compiled, (slot,))));

        let fp = || frame.get(arch.fp());
        b.ret_if(
            (!frame.has(arch.fp())).or((fp() - frame.get(arch.sp())).gt(MAX_INTERPRETED_BYTES)),
            DECLINED,
        );
        push_frame(g, scratch, pc - 1, b.int(0));
        let caller_fp = memory.read_or_return(claimed, fp(), UNREADABLE);
        let caller_pc = memory.read_or_return(claimed, fp() + 8, UNREADABLE);
        b.ret(b.call(leave, (slot, caller_pc, fp() + 16, caller_fp)));
    })
}

/// Returns 1 if the frame's pc is exact, or 0 if it is a return address.
fn is_exact(scratch: Ptr<'_>) -> Int<'_> {
    scratch.load(field!(Scratch, replay.exact))
}

/// Appends a frame to the stack. Emits a return if that is full.
fn push<'f>(g: &Generator<'_>, scratch: Ptr<'f>, pc: Int<'f>, identity: Int<'f>) {
    let hash = field!(Scratch, walk.hash);
    push_frame(g, scratch, pc - 1 + is_exact(scratch), identity);
    scratch.store(hash, mix(scratch.load(hash), identity));
}

/// Defines `interpreted_step(slot, is_in_stub)`, which leaves the interpreted frame at the frame pointer.
fn define_interpreted(g: &Generator<'_>, leave: FuncId) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("interpreted_step", 1, |b, ScratchSlot { slot, scratch }| {
        let (frame, copy) =
            (FrameRegisters::current(scratch), scratch.at(field!(Scratch, jvm.copy)));
        let (sp, fp) = (|| frame.get(arch.sp()), || frame.get(arch.fp()));
        let word = |offset: i32| copy.load64((offset - MONITORS) as usize);
        let absolute = |word| b.select(Int::slt(word, 0), fp() + (word << 3), word);
        let variable_bytes = || fp() + MONITORS - sp();
        b.ret_if((!frame.has(arch.fp())).or(variable_bytes().gt(MAX_INTERPRETED_BYTES)), DECLINED);
        b.ret_if(
            b.call(Helper::ProbeReadUser, (copy, 16 - MONITORS, fp() + MONITORS)).ne(0),
            DECLINED,
        );
        b.ret_if((absolute(word(MONITORS)) - sp()).gt(variable_bytes()), DECLINED);
        b.ret_if((word(CALLER_SP) - fp() - MIN_CALLER_SP).gt(MAX_INTERPRETED_BYTES), DECLINED);
        b.ret_if(!contains(scratch, word(8)), DECLINED);
        let call_sp = absolute(word(CALL_SP));
        let holds_it = |register| frame.has(register).and(frame.get(register).eq(call_sp));
        let depth = || scratch.load(field!(Scratch, replay.depth));
        let after_java = field!(Scratch, jvm.after_java);
        b.if_else(
            b.param(1).ne(0),
            || {
                b.ret_if(
                    !holds_it(BYTECODE_REGISTER).and((call_sp - sp()).le(MAX_ADAPTER_BYTES)),
                    DECLINED,
                )
            },
            || {
                let is_near = call_sp.eq(0).or((call_sp - sp()).le(MAX_ALIGNMENT));
                b.if_(scratch.load(after_java).ne(depth()).and(!is_near), || {
                    b.ret_if(!holds_it(BYTECODE_REGISTER).or(holds_it(RETURN_REGISTER)), DECLINED)
                });
            },
        );
        scratch.store(after_java, depth() + 1);
        let (bytecode, live) = (b.var(word(BYTECODE)), frame.get(BYTECODE_REGISTER));
        b.if_(
            is_exact(scratch).ne(0).and((live - bytecode + MAX_BYTECODE).lt(2 * MAX_BYTECODE)),
            || bytecode.set(live),
        );
        let method = word(METHOD) >> 3 << (3 + Identity::METHOD_SHIFT);
        push(
            g,
            scratch,
            frame.get(arch.pc()),
            method | bytecode & Identity::BYTECODE_MASK | Identity::INTERPRETED,
        );
        scratch.store(field!(Scratch, jvm.has_interpreted), 1);
        b.ret(b.call(leave, (slot, word(8), word(CALLER_SP), word(0))));
    })
}

fn define_compiled(
    g: &Generator<'_>,
    layout: &Layout,
    memory: StackReader,
    [leave, interpreted]: [FuncId; 2],
) -> FuncId {
    let (arch, fields, find_blob) =
        (g.config.arch, &layout.blob, code_cache::define_find_blob(g, layout));
    g.slot_function("compiled_step", 0, |b, claimed @ ScratchSlot { slot, scratch }| {
        let (frame, header) = (FrameRegisters::current(scratch), Header::new(scratch, layout));
        let (pc, sp) = (|| frame.get(arch.pc()), || frame.get(arch.sp()));
        let depth = || scratch.load(field!(Scratch, replay.depth));
        b.ret_if(b.call(find_blob, (slot, pc())).ne(0).unlikely(), DECLINED);
        let is_method = || header.get(fields.header_bytes).eq(fields.method_header_bytes);
        let callee_distance = depth() - scratch.load(field!(Scratch, jvm.after_java));
        b.if_else(
            is_method().likely(),
            || scratch.store(field!(Scratch, jvm.after_java), depth() + 1),
            || b.if_(is_exact(scratch).ne(0), || b.ret(b.call(interpreted, (slot, 1)))),
        );
        let inexact = field!(Scratch, replay.after_inexact);
        let is_inexact = || scratch.load(inexact).eq(depth()).and(depth().ne(0));
        // An interpreted frame's step leaves the register unknown.
        let is_after_interpreter = scratch.load(field!(Scratch, jvm.after_interpreter)).eq(depth());
        b.if_(is_inexact().or(is_after_interpreter), || {
            // An adapter moves the stack pointer, and so does the interpreter before it builds a frame.
            let old = frame.get(BYTECODE_REGISTER);
            b.if_(frame.has(BYTECODE_REGISTER).and((old - sp()).le(MAX_FRAME_BYTES)), || {
                frame.set(arch.sp(), old);
                scratch.store(inexact, 0);
            });
        });

        let size = b.var(header.signed(fields.frame_words) * 8);
        let (is_whole, address) = (b.var(0), b.var(pc()));
        let identity = b.var(b.select(
            is_method(),
            header.get(fields.compile_id).low32() | Identity::COMPILED,
            0,
        ));
        b.block(|judged| {
            judged.break_if((size - 16).gt(MAX_FRAME_BYTES - 16).or(is_inexact()));
            b.if_else(
                is_exact(scratch).ne(0),
                || {
                    let body = header.signed(fields.frame_complete);
                    judged.break_if(depth().ne(0).or(body.slt(0)));
                    judged.break_if(pc().lt(header.address(fields.code) + body));
                    b.if_(pc().ge(header.address(fields.stubs)).unlikely(), || {
                        let top = memory.read_or_return(claimed, sp(), UNREADABLE);
                        judged.break_if(
                            top.lt(header.address(fields.code))
                                .or(top.ge(header.address(fields.stubs))),
                        );
                        size.set(size + 8);
                    });
                    guess::if_has_rule(g, scratch, pc(), || judged.break_());
                    identity.set(identity | Identity::GUESSED);
                },
                || {
                    b.if_(callee_distance.ne(0), || {
                        judged.break_if((read_user(pc()) & POP_MASK).eq(POP))
                    });
                    for &handler in &fields.deoptimized {
                        b.if_(pc().eq(header.address(handler)).and(is_method()).unlikely(), || {
                            let place = sp() + header.signed(fields.original_pc);
                            address.set(memory.read_or_return(claimed, place, UNREADABLE));
                        });
                    }
                },
            );
            // The stack window extends upward, so the lower word is read first.
            judged.break_if(memory.try_read(claimed, sp() + size - 16).ne(0));
            judged.break_if(memory.try_read(claimed, sp() + size - 8).ne(0));
            judged.break_if(!contains(scratch, scratch.load(field!(Scratch, replay.value))));
            is_whole.set(1);
        });
        b.if_(is_whole.eq(0).unlikely(), || {
            // A walk ends at a virtual thread's barrier, which is such a stub. That casts no doubt on a guess.
            b.if_(size.slt(16).and(identity.eq(0)), || {
                scratch.store(field!(Scratch, walk.has_guessed), 0)
            });
            push(g, scratch, address.get(), identity & !Identity::GUESSED);
            b.ret(DECLINED);
        });
        push(g, scratch, address.get(), identity.get());
        b.if_(is_exact(scratch).ne(0), || scratch.store(field!(Scratch, walk.has_guessed), 1));
        let caller_pc = scratch.load(field!(Scratch, replay.value));
        let caller_fp = memory.read_or_return(claimed, sp() + size - 16, UNREADABLE);
        b.ret(b.call(leave, (slot, caller_pc, sp() + size, caller_fp)));
    })
}
