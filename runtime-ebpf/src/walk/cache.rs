//! Each slot's cache from an address to its unwind rule. A hit reads one cache line, whereas a
//! table lookup reads five, each of which depends on the one before.

use std::mem::size_of;

use ehbpf_compiler::layout::{KIND_MASK, OPERAND_SHIFT, RuleKind};
use ehbpf_ir::{FuncId, Int, Ptr, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Generator, ScratchSlot};

/// The cache is small enough to be prefetched whole before a walk.
const SETS: usize = 256;
/// One set fills one cache line.
const WAYS: usize = 4;
const SET_BYTES: usize = WAYS * size_of::<CachedRule>();
/// For fewer look-ups, prefetching the whole cache costs more than the misses that it saves.
const USES_WORTH_WARMING: u32 = 9;

#[repr(C, align(64))]
pub struct RuleCache {
    sets: [[CachedRule; WAYS]; SETS],
}

/// `cfa = sp or fp + 8 * words`
#[repr(C)]
pub struct CachedRule {
    address: u64,
    /// The low 32 bits of the generation. An entry could be mistaken only after 2³² more
    /// generations.
    generation: u32,
    /// The CFA's offset in words, or 0 in the outermost frame.
    pub words: u16,
    /// The low bits of the rule's word: its kind, and where the return address and fp are.
    pub bits: u16,
}

fn generation(scratch: Ptr<'_>) -> Int<'_> {
    scratch.load32(field!(Scratch, process.generation).offset)
}

/// Returns the set for an address. The generation is hashed in, since different processes may use
/// the same addresses.
fn set<'f>(scratch: Ptr<'f>, address: Int<'f>) -> Ptr<'f> {
    let index = ((address + generation(scratch)) * 0x61c8_8647).low32() >> (32 - SETS.ilog2());
    scratch.at(field!(Scratch, cache)) + index * SET_BYTES
}

/// Prefetches the rule cache, which the target has had a millisecond to evict from the CPU's
/// caches. Reading all of its lines in order takes as long as nine dependent misses.
pub fn warm<'f>(scratch: Ptr<'f>, expected_uses: Int<'f>) {
    const UNROLLED: usize = 8;
    let b = scratch.builder();
    b.if_(expected_uses.ge(USES_WORTH_WARMING), || {
        let sum = b.var(0);
        b.for_range(0, SETS / UNROLLED, |index, _| {
            let sets = scratch.at(field!(Scratch, cache)) + index * (UNROLLED * SET_BYTES);
            (0..UNROLLED).for_each(|set| sum.set(sum + sets.load8(set * SET_BYTES)));
        });
        // The sum is meaningless, and `begin` overwrites it at once.
        scratch.store(field!(Scratch, walk.hash), sum);
    });
}

/// Returns the [`CachedRule`] for an address. On a miss the emitted code runs `missed`, which must
/// not fall through.
pub fn find<'f>(scratch: Ptr<'f>, address: Int<'f>, missed: impl FnOnce()) -> Ptr<'f> {
    let b = scratch.builder();
    let (entry, has_address) = (b.ptr_var(set(scratch, address)), b.label());
    let matches = || entry.get().load(field!(CachedRule, address)).eq(address);
    b.block(|found| {
        for _ in 1..WAYS {
            has_address.jump_if(matches());
            entry.set(entry.get() + size_of::<CachedRule>());
        }
        b.block(|usable| {
            usable.break_if((!matches()).unlikely());
            has_address.place();
            found.break_if(
                entry.get().load(field!(CachedRule, generation)).eq(generation(scratch)).likely(),
            );
        });
        missed();
    });
    entry.get()
}

/// Defines `cache_rule(slot, word)`, which caches the rule for the walk's next frame and returns 0.
/// It returns 1 if the rule isn't simple enough to cache.
pub fn define_add(g: &Generator<'_>) -> FuncId {
    g.slot_function("cache_rule", 1, |b, ScratchSlot { scratch, .. }| {
        let (address, word) = (scratch.load(field!(Scratch, walk.address)), b.param(1));
        let kind = word & KIND_MASK;
        let operand = b.select(kind.eq(RuleKind::Outermost as u8), 0, word >> OPERAND_SHIFT);
        let fits = !operand.any_bits(!(u64::from(u16::MAX) * 8));
        let is_simple = kind.eq(RuleKind::Sp as u8).or(kind.eq(RuleKind::Fp as u8)).and(fits);
        let mut is_cached = is_simple.or(kind.eq(RuleKind::Outermost as u8));
        if g.guesses_on_fast_path() {
            is_cached = is_cached.or(kind.eq(RuleKind::FramePointer as u8));
        }
        b.ret_if((!is_cached).unlikely(), 1);

        let set = set(scratch, address);
        let way = |way: usize| set + way * size_of::<CachedRule>();
        let entry = b.ptr_var(way(WAYS - 1));
        b.block(|chosen| {
            // Replace any entry for this address from another generation, since it would shadow the
            // new one.
            for index in 0..WAYS - 1 {
                b.if_(way(index).load(field!(CachedRule, address)).eq(address).unlikely(), || {
                    entry.set(way(index));
                    chosen.break_();
                });
            }
            // The sampled pc is unlikely to recur, so it only replaces the oldest entry and isn't
            // promoted.
            chosen.break_if(scratch.load(field!(Scratch, walk.depth)).eq(0));
            for index in (1..WAYS).rev() {
                way(index).copy_from(way(index - 1), size_of::<CachedRule>());
            }
            entry.set(way(0));
        });
        let entry = entry.get();
        entry.store(field!(CachedRule, address), address);
        entry.store(field!(CachedRule, generation), generation(scratch));
        entry.store(field!(CachedRule, words), operand >> 3);
        entry.store(
            field!(CachedRule, bits),
            b.select(kind.eq(RuleKind::Outermost as u8), kind, word),
        );
        b.ret(0);
    })
}
