//! The fast path of a walk. It unwinds frames whose rules need only sp and fp, using the rule
//! cache.
//!
//! It can end a walk only as whole or too deep. It leaves any other unusual frame to `replay`, so
//! that failures are classified in one place.

use ehbpf_compiler::Incomplete;
use ehbpf_compiler::layout::{KIND_MASK, RuleKind};
use ehbpf_ir::{FuncId, Int, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot};
use crate::record::count::mix;
use crate::walk::cache::{self, CachedRule};
use crate::walk::memory::{StackReader, window_word};
use crate::walk::replay::push_frame;
use crate::walk::simple::{FrameRecord, is_in_link};
use crate::walk::{bitmap, guess};

/// Each frame takes one iteration, and so does each miss. The verifier checks every iteration at
/// each start-up, so the loop is short and a deeper stack takes more calls.
const TURNS_PER_CALL: u32 = 16;

/// Defines `walk(slot)`, which unwinds a batch of frames and returns the walk's `progress`.
pub fn define(g: &Generator<'_>, memory: StackReader, find_rule: FuncId) -> FuncId {
    let cache_rule = cache::define_add(g);
    let arch = g.config.arch;
    let leaf = arch.link().map(|_| define_leaf(g));
    let guess = g.guesses_on_fast_path().then(|| guess::define_step(g, memory));
    g.slot_function("walk", 0, |b, ScratchSlot { slot, scratch }| {
        let state = [
            field!(Scratch, walk.address),
            field!(Scratch, walk.sp),
            field!(Scratch, walk.fp),
            field!(Scratch, walk.depth),
            field!(Scratch, walk.hash),
        ]
        .map(|field| (field, b.var(scratch.load(field))));
        let [address, sp, fp, depth, hash] = state.map(|(_, value)| value);
        let save = || state.iter().for_each(|&(field, value)| scratch.store(field, value));
        let stop = |progress: u32| {
            save();
            scratch.store(field!(Scratch, walk.progress), progress);
            b.ret(progress);
        };
        // The state is saved to scratch space around a call, so that no BPF register is tied up
        // preserving it.
        let call_and_reload = |call: &dyn Fn() -> _| {
            save();
            let failed: Int = call();
            state.iter().for_each(|&(field, value)| value.set(scratch.load(field)));
            b.if_(failed.ne(0), || stop(progress::REPLAYING));
        };
        let push_frame = || {
            hash.set(mix(hash.get(), address.get()));
            depth.set(depth + 1);
        };

        b.for_range(0, TURNS_PER_CALL, |_, turns| {
            let index = depth.get();
            b.if_(index.ge(g.config.max_depth).unlikely(), || stop(Incomplete::TooDeep as u32));
            scratch.element(field!(Scratch, frames[0]), index).store64(0, address);

            let (bits, words) = (b.var(0), b.var(0));
            b.block(|found| {
                if g.config.has_bitmaps() {
                    bitmap::test(g, scratch, address.get(), || {
                        bits.set(bitmap::RULE.0);
                        words.set(bitmap::RULE.1);
                        found.break_();
                    });
                }
                let rule = cache::find(scratch, address.get(), || {
                    call_and_reload(&|| {
                        b.call(cache_rule, (slot, b.call(find_rule, (slot, address.get()))))
                    });
                    turns.continue_();
                });
                if g.hits().is_sampled {
                    let uses = field!(Scratch, walk.cache_uses);
                    scratch.store(uses, scratch.load(uses) + 1);
                }
                bits.set(rule.load(field!(CachedRule, bits)));
                words.set(rule.load(field!(CachedRule, words)));
            });
            let (bits, kind, operand) = (bits.get(), bits & KIND_MASK, words * 8);
            if let Some(guess) = guess {
                b.if_(kind.eq(RuleKind::FramePointer as u8).unlikely(), || {
                    call_and_reload(&|| b.call(guess, (slot,)));
                    turns.continue_();
                });
            }
            let cfa = g.untagged(b.select(kind.eq(RuleKind::Fp as u8), fp, sp) + operand);
            if let Some(leaf) = leaf {
                b.if_(is_in_link(bits).unlikely(), || {
                    call_and_reload(&|| b.call(leaf, (slot, bits, cfa)));
                    turns.continue_();
                });
            }
            b.if_(cfa.le(sp).unlikely(), || {
                b.if_(kind.ne(RuleKind::Outermost as u8), || stop(progress::REPLAYING));
                push_frame();
                scratch.store(field!(Scratch, window.top), sp);
                stop(progress::WHOLE);
            });

            let pair = FrameRecord::of(arch, bits, operand);
            let (end, saved) = (pair.end(arch, cfa), pair.fp_depth);
            let (top, needed) = (end - scratch.load(field!(Scratch, window.start)), saved | 8);
            let is_outside =
                top.gt(scratch.load(field!(Scratch, window.length))).or(top.lt(needed));
            b.if_(is_outside.unlikely(), || {
                call_and_reload(&|| b.call(memory.fill, (slot, end - needed, end)));
                turns.continue_();
            });
            let word = window_word(scratch, top - 8);
            // Portable code keeps a copy of the mask in scratch space. Holding a second map's
            // address would make this function's stack frame too large for a uprobe.
            let return_address = if g.reads_address_bits() {
                word & scratch.load(field!(Scratch, address_bits))
            } else {
                g.stripped(word)
            };
            b.if_(return_address.eq(0).unlikely(), || stop(progress::REPLAYING));

            push_frame();
            b.if_(saved.ne(0), || fp.set(window_word(scratch, top - saved)));
            sp.set(cfa);
            address.set(return_address - 1);
        });
        stop(progress::WALKING);
    })
}

/// Defines `walk_leaf(slot, bits, cfa)`, which unwinds the first frame by the link register and
/// returns 0. It returns 1 for a later frame, or for one that has saved fp.
fn define_leaf(g: &Generator<'_>) -> FuncId {
    g.slot_function("walk_leaf", 2, |b, ScratchSlot { scratch, .. }| {
        let (pair, cfa) = (FrameRecord::of(g.config.arch, b.param(1), b.int(0)), b.param(2));
        let pc = g.stripped(scratch.load(field!(Scratch, walk.link)));
        b.ret_if(scratch.load(field!(Scratch, walk.depth)).ne(0).or(pair.fp_depth.ne(0)), 1);
        b.ret_if(cfa.lt(scratch.load(field!(Scratch, walk.sp))).or(pc.eq(0)), 1);
        push_frame(g, scratch, scratch.load(field!(Scratch, walk.address)));
        scratch.store(field!(Scratch, walk.address), pc - 1);
        scratch.store(field!(Scratch, walk.sp), cfa);
        b.ret(0);
    })
}
