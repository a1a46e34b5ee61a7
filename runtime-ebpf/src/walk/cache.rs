//! Each slot's cache from an address to its unwind rule. A hit reads one cache line, whereas a
//! table lookup reads five, each of which depends on the one before.

use std::mem::size_of;

use ehbpf_compiler::layout::{KIND_MASK, OPERAND_SHIFT, RuleKind};
use ehbpf_ir::{Int, Ptr, field};

use crate::generator::Generator;
use crate::generator::scratch::Scratch;

/// The cache is small enough to be prefetched whole before a walk.
const SETS: usize = 256;
/// One set fills one cache line.
const WAYS: usize = 4;
const SET_BYTES: usize = WAYS * size_of::<CachedRule>();
pub const CACHE_BYTES: usize = SETS * SET_BYTES;
/// This bit of [`CachedRule::words`] says that the rule came from a chunk.
pub const FROM_CHUNK: u16 = 1 << 15;
pub const RECENT_RULES: usize = 4;
/// For fewer look-ups, prefetching the whole cache costs more than the misses that it saves.
const USES_WORTH_WARMING: u32 = 9;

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
fn set<'f>(g: &Generator<'_>, scratch: Ptr<'f>, address: Int<'f>) -> Ptr<'f> {
    let index = ((address + generation(scratch)) * 0x61c8_8647).low32() >> (32 - SETS.ilog2());
    scratch + g.config.rule_cache_offset() + index * SET_BYTES
}

/// Prefetches the rules that the walk is likely to need, which the target has had a millisecond to
/// evict from the CPU's caches. If the last walk used few, they are those of the outermost frames.
pub fn warm(g: &Generator<'_>, scratch: Ptr<'_>) {
    const UNROLLED: usize = 8;
    let (b, cache) = (scratch.builder(), scratch + g.config.rule_cache_offset());
    b.if_else(
        scratch.load(field!(Scratch, walk.cache_uses)).lt(USES_WORTH_WARMING),
        || {
            for index in 0..RECENT_RULES {
                cache.load8(
                    scratch.load(field!(Scratch, walk.recent_rules[index])) & (CACHE_BYTES - 1),
                );
            }
        },
        || {
            b.for_range(0, SETS / UNROLLED, |index, _| {
                let sets = cache + index * (UNROLLED * SET_BYTES);
                (0..UNROLLED).for_each(|set| _ = sets.load8(set * SET_BYTES));
            })
        },
    );
}

/// Notes that the walk has used an entry, for the next walk's [`warm`].
pub fn note_use<'f>(g: &Generator<'_>, scratch: Ptr<'f>, entry: Ptr<'f>) {
    let uses = scratch.load(field!(Scratch, walk.cache_uses));
    let offset = entry.address() - scratch.address() - g.config.rule_cache_offset();
    scratch
        .element(field!(Scratch, walk.recent_rules[0]), uses & (RECENT_RULES - 1))
        .store16(0, offset);
    scratch.store(field!(Scratch, walk.cache_uses), uses + 1);
}

/// Returns the [`CachedRule`] for an address. On a miss the emitted code runs `missed`, which must
/// not fall through.
pub fn find<'f>(
    g: &Generator<'_>,
    scratch: Ptr<'f>,
    address: Int<'f>,
    missed: impl FnOnce(),
) -> Ptr<'f> {
    let b = scratch.builder();
    let (entry, has_address) = (b.ptr_var(set(g, scratch, address)), b.label());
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

/// Caches the rule for the walk's next frame and runs `added`, if the rule is simple enough. `flag` is
/// 0 or [`FROM_CHUNK`].
pub fn add<'f>(
    g: &Generator<'_>,
    scratch: Ptr<'f>,
    word: Int<'f>,
    flag: u16,
    added: impl FnOnce(),
) {
    let (b, address) = (scratch.builder(), scratch.load(field!(Scratch, walk.address)));
    let kind = word & KIND_MASK;
    let operand = b.select(kind.eq(RuleKind::Outermost as u8), 0, word >> OPERAND_SHIFT);
    let fits = !operand.any_bits(!(u64::from(FROM_CHUNK - 1) * 8));
    let is_simple = (kind - RuleKind::Sp as u8).le(RuleKind::Outermost as u8 - RuleKind::Sp as u8);
    b.if_(is_simple.and(fits).likely(), || {
        let set = set(g, scratch, address);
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
        entry.store(field!(CachedRule, words), operand >> 3 | flag);
        entry.store(
            field!(CachedRule, bits),
            b.select(kind.eq(RuleKind::Outermost as u8), kind, word),
        );
        added();
    });
}
