//! The common path of a walk: frames whose rule needs only sp and fp, taken from the cache.
//!
//! It decides nothing but "whole" and "too deep". At anything else out of the ordinary it leaves
//! the frame to `replay`, so that what a failure means is written once.

use ehbpf_compiler::Incomplete;
use ehbpf_compiler::ir::{FuncId, Int, field};
use ehbpf_compiler::layout::Kind;

use crate::cache::{self, CachedRule};
use crate::count::mix;
use crate::generator::{Cpu, Generator};
use crate::memory::{Memory, window_word};
use crate::scratch::{Scratch, progress};

/// A frame takes a turn, and so does each miss. The verifier follows every turn of a loop, so a
/// deeper stack takes more calls.
const TURNS_PER_CALL: u32 = 48;

/// `(slot)`: walks some frames, and gives the walk's progress.
pub fn define(g: &Generator<'_>, memory: Memory, find_rule: FuncId, real_return: FuncId) -> FuncId {
    let cache_rule = cache::define_add(g, real_return);
    g.on_cpu("walk", 0, |b, Cpu { slot, scratch }| {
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
        // The state crosses a call in memory, which leaves every register to the loop.
        let mend = |call: &dyn Fn() -> _| {
            save();
            let failed: Int = call();
            state.iter().for_each(|&(field, value)| value.set(scratch.load(field)));
            b.if_(failed.ne(0), || stop(progress::REPLAYING));
        };
        let keep_frame = || {
            hash.set(mix(hash.get(), address.get()));
            depth.set(depth + 1);
        };

        b.for_range(0, TURNS_PER_CALL, |_, turns| {
            let index = depth.get();
            b.if_(index.ge(g.config.max_depth).unlikely(), || stop(Incomplete::TooDeep as u32));
            scratch.element(field!(Scratch, frames[0]), index).store64(0, address);

            let rule = cache::find(scratch, address.get(), || {
                mend(&|| b.call(cache_rule, (slot, b.call(find_rule, (slot, address.get())))));
                turns.continue_();
            });
            let kind = rule.load(field!(CachedRule, kind));
            let cfa = b.select(kind.eq(Kind::Fp as u8), fp, sp)
                + rule.load(field!(CachedRule, words)) * 8;
            b.if_(cfa.le(sp).unlikely(), || {
                b.if_(kind.ne(Kind::Outermost as u8), || stop(progress::REPLAYING));
                keep_frame();
                scratch.store(field!(Scratch, window.top), sp);
                stop(progress::WHOLE);
            });

            let saved = rule.load(field!(CachedRule, fp_slot)) * 8;
            let (top, needed) = (cfa - scratch.load(field!(Scratch, window.start)), saved | 8);
            let is_outside =
                top.gt(scratch.load(field!(Scratch, window.length))).or(top.lt(needed));
            b.if_(is_outside.unlikely(), || {
                mend(&|| b.call(memory.fill, (slot, cfa - needed, cfa)));
                turns.continue_();
            });
            let return_address = window_word(scratch, top - 8);
            b.if_(return_address.eq(0).unlikely(), || stop(progress::REPLAYING));

            keep_frame();
            b.if_(saved.ne(0), || fp.set(window_word(scratch, top - saved)));
            sp.set(cfa);
            address.set(return_address - 1);
        });
        stop(progress::WALKING);
    })
}
