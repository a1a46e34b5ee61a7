//! Steps out of JIT code by the frame pointer, in a process whose code nearly always has one. Each such
//! frame is marked with what user space needs to check the step.

use ehbpf_ir::{Cond, Field, FuncId, Int, Ptr, field};

use crate::Map;
use crate::generator::scratch::Scratch;
use crate::generator::{Generator, ScratchSlot};
use crate::layout::{JIT_FILTER_BITS, JitFilters, guessed};
use crate::record::count::mix;
use crate::walk::memory::StackReader;
use crate::walk::replay::push_frame;

/// Returns whether the sampled process is one in which BPF may guess.
pub fn is_allowed(g: &Generator<'_>, scratch: Ptr<'_>) -> Cond {
    has_bit(g, field!(JitFilters, guessing[0]), scratch.load(field!(Scratch, sample.pid)))
}

fn has_bit(g: &Generator<'_>, bitmap: Field, number: Int<'_>) -> Cond {
    let (filters, bit) =
        (number.builder().map_value(g.map(Map::JitRules)), number & (JIT_FILTER_BITS - 1));
    (filters.element(bitmap, bit >> 6).load64(0) >> (bit & 63)).any_bits(1)
}

/// Defines `guess_frame(slot)` for the fast path. It unwinds the walk's next frame and returns 0, or
/// returns 1 and leaves that frame to the replay.
pub fn define_step(g: &Generator<'_>, memory: StackReader) -> FuncId {
    let mark = define_mark(g, memory, "mark_guess");
    g.slot_function("guess_frame", 0, |b, claimed @ ScratchSlot { slot, scratch }| {
        let load = |field| scratch.load(field);
        let hash = mix(load(field!(Scratch, sample.pid)), load(field!(Scratch, walk.address)));
        b.ret_if(
            (!is_allowed(g, scratch)).or(has_bit(g, field!(JitFilters, exceptions[0]), hash)),
            1,
        );
        // The marks can describe only the first frame's exact pc.
        let depth = load(field!(Scratch, walk.depth));
        b.ret_if(depth.ne(0).and(depth.eq(load(field!(Scratch, walk.interrupted)))), 1);

        let (sp, fp) = (load(field!(Scratch, walk.sp)), load(field!(Scratch, walk.fp)));
        b.ret_if(fp.any_bits(7).or(((fp - sp) >> 3).gt(guessed::WORDS_MASK)), 1);
        let caller_fp = memory.read_or_return(claimed, fp, 1);
        let pc = memory.read_or_return(claimed, fp + 8, 1);
        b.ret_if(pc.eq(0), 1);
        let old_hash = load(field!(Scratch, walk.hash));
        push_frame(g, scratch, load(field!(Scratch, walk.address)));
        b.if_(b.call(mark, (slot, depth, sp, fp)).ne(0), || {
            scratch.store(field!(Scratch, walk.depth), depth);
            scratch.store(field!(Scratch, walk.hash), old_hash);
            b.ret(1);
        });
        scratch.store(field!(Scratch, walk.address), pc - 1);
        scratch.store(field!(Scratch, walk.sp), fp + 16);
        scratch.store(field!(Scratch, walk.fp), caller_fp);
        b.ret(0);
    })
}

/// Defines a function of `(slot, depth, sp, fp)`, which marks the frame at that depth as guessed and
/// returns 0. It returns 1 if the marks can't hold what they must.
pub fn define_mark(g: &Generator<'_>, memory: StackReader, name: &str) -> FuncId {
    g.slot_function(name, 3, |b, claimed @ ScratchSlot { scratch, .. }| {
        let (depth, sp, fp) = (b.param(1), b.param(2), b.param(3));
        let words = (fp - sp) >> 3;
        b.ret_if(words.gt(guessed::WORDS_MASK).or(depth.ge(g.config.max_depth)), 1);
        let place = scratch.element(field!(Scratch, frames[0]), depth);
        b.ret_if((place.load64(0) >> guessed::WORDS_SHIFT).ne(0), 1);
        let (mark, hash) =
            (b.var(words << guessed::WORDS_SHIFT | guessed::FLAG), field!(Scratch, walk.hash));
        b.if_(depth.eq(0), || {
            let link = b.var(memory.read_or_return(claimed, sp, 1));
            b.if_else(
                link.eq(fp),
                || {
                    mark.set(mark | guessed::HAS_PUSHED_FP);
                    link.set(memory.read_or_return(claimed, sp + 8, 1));
                },
                || {
                    if g.config.arch.link().is_some() {
                        link.set(scratch.load(field!(Scratch, walk.link)));
                    }
                },
            );
            scratch.store(field!(Scratch, sample.link), g.stripped(link.get()));
            scratch.store(hash, mix(scratch.load(hash), link.get()));
        });
        place.store64(0, place.load64(0) | mark);
        scratch.store(hash, mix(scratch.load(hash), mark.get()));
        scratch.store(field!(Scratch, walk.has_jit_frames), 1);
        scratch.store(field!(Scratch, walk.has_guessed), 1);
        b.ret(0);
    })
}

impl Generator<'_> {
    /// An embedder's walk never guesses. On aarch64 a guess loses the stack pointer, which the fast
    /// path needs, and a chunk doesn't know which frames a signal has interrupted.
    pub fn guesses_on_fast_path(&self) -> bool {
        self.trigger.is_some()
            && self.config.arch.link().is_none()
            && self.config.chunked_trigger() != self.trigger
    }
}
