//! Follows the chain of frame pointers for as long as that is known to be right, or may be guessed.
//!
//! The next frame's address doesn't depend on anything that is looked up, so the processor runs ahead
//! and the cache misses of many frames overlap. Each slot remembers a few *regions* of the sampled
//! process in which this works: binaries with a [`ChainMap`], and JIT code.

use std::mem::size_of;

use ehbpf_compiler::arch::MAX_FRAME_POINTER_DISTANCE;
use ehbpf_compiler::{Arch, ChainMap};
use ehbpf_ir::{FuncId, Int, Label, Ptr, Var, field};

use super::replay::store_frame;
use crate::Config;
use crate::generator::scratch::{Scratch, WINDOW_BYTES};
use crate::generator::{Generator, ScratchSlot};
use crate::layout::ChainHeader;
use crate::record::count::mix;
use crate::walk::fast_path::FastState;
use crate::walk::guess::{self, GuessState};
use crate::walk::memory::StackReader;

const REGIONS: usize = 8;
/// The verifier checks every iteration at each start-up, so a deeper stack takes more calls.
const TURNS_PER_CALL: u32 = 32;
/// No entry of a map covers more bytes of code.
const ALIGNMENT: u32 = 2 << ChainHeader::SIZED;
const NO_DEPTH: u32 = u32::MAX;
/// The `shift` of a region of JIT code.
const GUESSED: u32 = 0;

#[repr(C)]
pub struct Chain {
    /// The depth of the frame at which the chain last ended.
    ended_at: u32,
    /// Nonzero if that frame is in no region.
    is_outside: u32,
    /// How many regions have been added for this generation. A new one replaces the oldest.
    added: u32,
    /// Nonzero if any of them has been JIT code.
    has_jit: u32,
    pub guess: GuessState,
    /// A copy of the region that the last frame was in.
    current: Region,
    regions: [Region; REGIONS],
}

#[repr(C)]
struct Region {
    start: u64,
    length: u64,
    /// The address `start + n` has the bit or the byte number `(n >> shift) + first` of the `tables` map.
    first: u32,
    /// [`GUESSED`], or as in [`ChainHeader`].
    shift: u32,
}

impl Config {
    /// On aarch64 the frame pointer doesn't give the stack pointer. And an embedder sizes the `tables`
    /// map by the tables alone.
    pub fn follows_chains(&self) -> bool {
        !self.triggers.is_empty() && self.arch == Arch::X86_64
    }
}

pub fn forget_regions(scratch: Ptr<'_>) {
    scratch.store(field!(Scratch, chain.added), 0);
    scratch.store(field!(Scratch, chain.has_jit), 0);
    scratch.store(field!(Scratch, chain.is_outside), 1);
    scratch.store(field!(Scratch, chain.current.length), 0);
    for index in 0..REGIONS {
        scratch.at(field!(Scratch, chain.regions[index])).store(field!(Region, length), 0);
    }
}

/// Makes the fast path try the chain at its next frame.
pub fn restart(scratch: Ptr<'_>) {
    scratch.store(field!(Scratch, chain.ended_at), NO_DEPTH);
}

/// Runs `follow` unless the chain is known not to lead on from the frame at `depth`.
pub fn if_untried<'f>(scratch: Ptr<'f>, depth: Int<'f>, follow: impl FnOnce()) {
    let b = scratch.builder();
    b.if_(scratch.load(field!(Scratch, chain.added)).ne(0), || {
        b.if_(scratch.load(field!(Scratch, chain.ended_at)).ne(depth), follow)
    });
}

/// Runs `add` if the walk's next frame is in no region.
pub fn if_outside(scratch: Ptr<'_>, add: impl FnOnce()) {
    scratch.builder().if_(scratch.load(field!(Scratch, chain.is_outside)).ne(0), add);
}

fn region<'f>(scratch: Ptr<'f>, index: Int<'f>) -> Ptr<'f> {
    scratch.element(field!(Scratch, chain.regions[0]), index & (REGIONS - 1))
}

fn add_region<'f>(scratch: Ptr<'f>, [start, end, first, shift]: [Int<'f>; 4]) {
    let added = scratch.load(field!(Scratch, chain.added));
    let region = region(scratch, added);
    region.store(field!(Region, start), start);
    region.store(field!(Region, length), end - start);
    region.store(field!(Region, first), first);
    region.store(field!(Region, shift), shift);
    scratch.builder().if_(shift.eq(GUESSED), || scratch.store(field!(Scratch, chain.has_jit), 1));
    scratch.store(field!(Scratch, chain.added), (added & (REGIONS - 1)) + 1);
    scratch.store(field!(Scratch, chain.is_outside), 0);
    restart(scratch);
}

pub fn add_jit_region<'f>(scratch: Ptr<'f>, start: Int<'f>, end: Int<'f>) {
    let b = scratch.builder();
    add_region(scratch, [start, end, b.int(0), b.int(GUESSED)]);
}

/// Adds the region of `Scratch::mapping` that holds `address`, and runs `added`. Does nothing if
/// there is no such region.
pub fn add_binary_region<'f>(
    g: &Generator<'_>,
    scratch: Ptr<'f>,
    address: Int<'f>,
    added: impl FnOnce(),
) {
    let (b, table) = (scratch.builder(), scratch.load(field!(Scratch, mapping.table)));
    let header = g.tables(table - size_of::<ChainHeader>());
    let (length, generated_end) =
        (header.load(field!(ChainHeader, length)), header.load(field!(ChainHeader, generated_end)));
    b.block(|none| {
        none.break_if((length | generated_end).eq(0));
        let bias = scratch.load(field!(Scratch, mapping.bias));
        let start = b.var(scratch.load(field!(Scratch, mapping.start)));
        let end = b.var(start + scratch.load(field!(Scratch, mapping.length)));
        let raise = |bound: Int<'f>| start.set(b.select(bound.gt(start), bound, start));
        let lower = |bound: Int<'f>| end.set(b.select(bound.lt(end), bound, end));
        let generated = [header.load(field!(ChainHeader, generated_start)), generated_end];
        let [generated_start, generated_end] = generated.map(|address| address + bias);
        let (first, shift) = (b.var(0), b.var(GUESSED));
        b.if_else(
            (address - generated_start).lt(generated_end - generated_start),
            || {
                raise(generated_start);
                lower(generated_end);
            },
            || {
                let origin = bias + header.load(field!(ChainHeader, start));
                b.if_else(
                    address.lt(generated_start),
                    || lower(generated_start),
                    || raise(generated_end),
                );
                raise(origin);
                lower(origin + length);
                // The region must start at a whole entry of the map.
                start.set(start + ((origin - start) & (ALIGNMENT - 1)));
                none.break_if(address.lt(start).or(address.ge(end)));
                shift.set(header.load(field!(ChainHeader, shift)));
                let map = table + header.load(field!(ChainHeader, offset));
                let map = b.select(shift.eq(ChainHeader::SIZED), map, map * 8);
                first.set(map + ((start - origin) >> shift));
            },
        );
        add_region(scratch, [start, end, first, shift].map(Var::get));
        added();
    });
}

/// Defines `follow_chain(slot)`, which unwinds a batch of frames and returns 0. It leaves to the rest
/// of the fast path any frame that it isn't sure of.
///
/// The fewer instructions a frame takes, the more frames the processor has in flight. So the loop
/// makes no call, and all that concerns only the first frame comes before it.
pub fn define_follow(g: &Generator<'_>, memory: StackReader) -> FuncId {
    g.slot_function("follow_chain", 0, |b, claimed @ ScratchSlot { slot, scratch }| {
        let (depth_field, frames) = (field!(Scratch, walk.depth), field!(Scratch, frames[0]));
        let end_here = || {
            scratch.store(field!(Scratch, chain.ended_at), scratch.load(depth_field));
            b.ret(0);
        };
        scratch.store(field!(Scratch, chain.is_outside), 0);
        b.if_(scratch.load(field!(Scratch, chain.has_jit)).ne(0), || {
            guess::prepare(g, memory, claimed)
        });
        prefetch(g, scratch);
        let first = scratch.load(depth_field);
        b.if_(first.ge(g.config.max_depth).unlikely(), end_here);
        let left = b.var(b.int(g.config.max_depth) - first);
        b.if_(left.gt(TURNS_PER_CALL), || left.set(TURNS_PER_CALL));
        let next = b.ptr_var(scratch.element(frames, first));
        let state @ FastState { address, sp, fp, depth, hash, .. } = FastState::load(scratch);
        let save = || {
            depth.set((next.get().address() - scratch.at(frames).address()) >> 3);
            state.save();
        };

        let (ended, outside, unread) = (b.label(), b.label(), b.label());
        b.loop_(|turns| {
            let within = enter_region(scratch, address.get(), || outside.jump());
            let frame = b.var(address);
            let shift = scratch.load(field!(Scratch, chain.current.shift));
            b.if_else(
                shift.ne(GUESSED).likely(),
                || check_map(g, state, within, shift, ended),
                || frame.set(address | guess::marks(g, state, ended)),
            );
            let top = fp + 16 - scratch.load(field!(Scratch, window.start));
            let is_unread = top.gt(scratch.load(field!(Scratch, window.length))).or(top.lt(16));
            unread.jump_if(is_unread.unlikely());
            let record = scratch.at(field!(Scratch, bytes)) + ((top - 16) & (WINDOW_BYTES - 1));
            let (cfa, pc) = (fp + 16, record.load64(8));
            ended.jump_if(cfa.le(sp).or(pc.eq(0)).unlikely());

            store_frame(g, next.get(), frame.get(), sp.get());
            sp.set(cfa);
            fp.set(record.load64(0));
            address.set(pc - 1);
            next.set(next.get() + 8);
            hash.set(mix(hash.get(), frame.get()));
            scratch.store(field!(Scratch, chain.guess.first_marks), 0);
            left.set(left - 1);
            turns.break_if(left.sle(0));
        });
        save();
        b.ret(0);

        outside.place();
        scratch.store(field!(Scratch, chain.is_outside), 1);
        ended.place();
        save();
        end_here();

        unread.place();
        save();
        // A read of a wild frame pointer would take a page fault.
        let is_near = (fp - sp).le(MAX_FRAME_POINTER_DISTANCE);
        b.if_(is_near, || b.ret_if(b.call(memory.fill, (slot, fp, fp + 16)).eq(0), 0));
        end_here();
    })
}

/// Loads the current region's map at each return address that the chain leads to, as far as the window
/// and the region go. This takes so few instructions that all of its misses overlap.
fn prefetch(g: &Generator<'_>, scratch: Ptr<'_>) {
    let (b, region) = (scratch.builder(), scratch.at(field!(Scratch, chain.current)));
    let shift = b.var(region.load(field!(Region, shift)));
    b.if_(shift.ne(GUESSED), || {
        let first = b.var(region.load(field!(Region, first)));
        b.if_(shift.ne(ChainHeader::SIZED), || {
            first.set(first >> 3);
            shift.set(shift + 3);
        });
        let fp = b.var(scratch.load(field!(Scratch, walk.fp)));
        b.for_range(0, TURNS_PER_CALL, |_, frames| {
            let offset = fp - scratch.load(field!(Scratch, window.start));
            frames.break_if(offset.ge(scratch.load(field!(Scratch, window.length))));
            let record = scratch.at(field!(Scratch, bytes)) + (offset & (WINDOW_BYTES - 1));
            let within = record.load64(8) - region.load(field!(Region, start));
            frames.break_if(within.ge(region.load(field!(Region, length))));
            g.tables((within >> shift) + first).load8(0);
            fp.set(record.load64(0));
        });
    });
}

/// Jumps to `refused` unless the region's map shows that the frame record is at `fp`. `within` is the
/// frame's offset in the region.
fn check_map<'f>(
    g: &Generator<'_>,
    FastState { scratch, sp, fp, .. }: FastState<'f>,
    within: Int<'f>,
    shift: Int<'f>,
    refused: Label<'f>,
) {
    let b = scratch.builder();
    let index = (within >> shift) + scratch.load(field!(Scratch, chain.current.first));
    let require_bit = |bits: Int<'f>, number: Int<'f>| {
        refused.jump_if(((bits >> (number & 7)) & 1).eq(0).unlikely())
    };
    b.if_else(
        shift.eq(ChainHeader::SIZED),
        || {
            let entry = g.tables(index & -2).load16(0);
            require_bit(entry, within >> ChainMap::SIZED_GRANULE_SHIFT);
            refused.jump_if(((entry >> 8) * 8 + sp - 16).ne(fp).unlikely());
        },
        || require_bit(g.tables(index >> 3).load8(0), index),
    );
}

/// Makes the region that holds an address the current one, and returns the address's offset in it. If
/// there is none, the emitted code runs `missed`, which must not fall through.
fn enter_region<'f>(scratch: Ptr<'f>, address: Int<'f>, missed: impl FnOnce()) -> Int<'f> {
    let (b, current) = (scratch.builder(), scratch.at(field!(Scratch, chain.current)));
    let offset_in = |region: Ptr<'f>| address - region.load(field!(Region, start));
    let within = b.var(offset_in(current));
    b.if_(within.ge(current.load(field!(Region, length))).unlikely(), || {
        // The choice passes through memory, or the verifier would follow each region on its own.
        let chosen = field!(Scratch, chain.current.shift);
        b.block(|search| {
            for index in 0..REGIONS {
                scratch.store(chosen, index);
                let region = region(scratch, b.int(index));
                search.break_if(offset_in(region).lt(region.load(field!(Region, length))));
            }
            current.store(field!(Region, length), 0);
            missed();
        });
        current.copy_from(region(scratch, scratch.load(chosen)), size_of::<Region>());
        within.set(offset_in(current));
    });
    within.get()
}
