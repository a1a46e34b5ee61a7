//! Each CPU's cache from an address to its rule. A hit costs one line of memory, where the tables
//! cost five, each waiting for the one before.

use std::mem::size_of;

use ehbpf_compiler::layout::{KIND_MASK, Kind, OPERAND_SHIFT};
use ehbpf_ir::{FuncId, Int, Ptr, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Cpu, Generator};

/// Few enough lines to be read ahead of every walk.
const SETS: usize = 256;
/// A set is one line.
const WAYS: usize = 4;
const SET_BYTES: usize = WAYS * size_of::<CachedRule>();
/// A shallower walk would wait less for its own lines than for all of them.
const DEPTH_WORTH_WARMING: u32 = 9;

#[repr(C, align(64))]
pub struct Cache {
    sets: [[CachedRule; WAYS]; SETS],
}

/// `cfa = sp or fp + 8 * words`
#[repr(C)]
pub struct CachedRule {
    address: u64,
    /// The generation's low half. An entry would have to last through 2³² changes to be mistaken.
    generation: u32,
    /// Zero in the outermost frame.
    pub words: u16,
    /// The low bits of the rule's word: its kind, and where the return address and fp are.
    pub bits: u16,
}

fn generation(scratch: Ptr<'_>) -> Int<'_> {
    scratch.load32(field!(Scratch, process.generation).offset)
}

/// Processes may have the same addresses, so the generation picks the set too.
fn set<'f>(scratch: Ptr<'f>, address: Int<'f>) -> Ptr<'f> {
    let index = ((address + generation(scratch)) * 0x61c8_8647).low32() >> (32 - SETS.ilog2());
    scratch.at(field!(Scratch, cache)) + index * SET_BYTES
}

/// The target has had a millisecond to push the cache out of the CPU's own. Read in order, all of
/// its lines arrive in the time of nine that a walk asks for one after the other.
pub fn warm<'f>(scratch: Ptr<'f>, expected_depth: Int<'f>) {
    const UNROLLED: usize = 8;
    let b = scratch.builder();
    b.if_(expected_depth.ge(DEPTH_WORTH_WARMING), || {
        let sum = b.var(0);
        b.for_range(0, SETS / UNROLLED, |index, _| {
            let sets = scratch.at(field!(Scratch, cache)) + index * (UNROLLED * SET_BYTES);
            (0..UNROLLED).for_each(|set| sum.set(sum + sets.load8(set * SET_BYTES)));
        });
        // A load whose value goes nowhere would be dropped.
        scratch.store(field!(Scratch, walk.hash), sum);
    });
}

/// The address's [`CachedRule`]. If it has none, `missed` runs, and must not come back.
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

/// `(slot, word)`: adds the rule of the walk's next frame, and gives 0. Gives 1 if it is not a
/// simple one.
pub fn define_add(g: &Generator<'_>) -> FuncId {
    g.on_cpu("cache_rule", 1, |b, Cpu { scratch, .. }| {
        let (address, word) = (scratch.load(field!(Scratch, walk.address)), b.param(1));
        let kind = word & KIND_MASK;
        let operand = b.select(kind.eq(Kind::Outermost as u8), 0, word >> OPERAND_SHIFT);
        let fits = !operand.any_bits(!(u64::from(u16::MAX) * 8));
        let is_simple = kind.eq(Kind::Sp as u8).or(kind.eq(Kind::Fp as u8)).and(fits);
        b.ret_if((!is_simple.or(kind.eq(Kind::Outermost as u8))).unlikely(), 1);

        let set = set(scratch, address);
        let way = |way: usize| set + way * size_of::<CachedRule>();
        let entry = b.ptr_var(way(WAYS - 1));
        b.block(|chosen| {
            // One of another generation would hide the new one.
            for index in 0..WAYS - 1 {
                b.if_(way(index).load(field!(CachedRule, address)).eq(address).unlikely(), || {
                    entry.set(way(index));
                    chosen.break_();
                });
            }
            // The sampled pc could be anywhere, so it may push out only the oldest entry.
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
        entry.store(field!(CachedRule, bits), b.select(kind.eq(Kind::Outermost as u8), kind, word));
        b.ret(0);
    })
}
