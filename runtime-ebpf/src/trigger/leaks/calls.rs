//! Follows a call that allocates, from its first instruction to a return instruction.
//!
//! The stack is taken at the call and the address at the return. A return is the call's own if the
//! stack pointer is the same at both, which holds after tail calls too.
//!
//! An allocator's functions call one another. A *sure* call is one that will be seen to return, so
//! every call that comes meanwhile is a part of it, and is ignored. An *unsure* one may throw, or
//! return where there is no probe. A call that comes after it may be its part or the program's next,
//! and so counts by itself. A thread has at most one call of each kind.

use std::mem::size_of;

use ehbpf_compiler::Arch;
use ehbpf_compiler::arch::{aarch64, x86_64};
use ehbpf_ir::{Builder, Helper, Int, Ptr, field};

use super::{argument, block_key, control, heaps, insert, thread_key};
use crate::Map;
use crate::generator::Generator;
use crate::generator::scratch::Scratch;
use crate::kernel::read_user;
use crate::layout::{Block, LeakControl, Outcome, Signature, SignatureFields};

/// Tags in `calls`.
const SURE: u8 = 0;
const UNSURE: u8 = 1;

/// How much of a string is read at once, and how many such pieces.
const PIECE_BYTES: usize = 128;
const MAX_PIECES: u32 = 1 << 20;

/// A thread's call that has yet to return. It is the value in `calls`.
#[repr(C)]
pub struct Call {
    sp: u64,
    pc: u64,
    return_address: u64,
    signature: u64,
    /// The arguments, as in [`Signature`].
    size: u64,
    count: u64,
    place: u64,
    block: Block,
    /// What `realloc` was given, which stands if it fails. The address is 0 for an unknown block.
    old_address: u64,
    old_block: Block,
    /// The block that it has been given since it began, by a sure call.
    inner_address: u64,
    inner_size: u64,
}

/// Returns 1 from the function if the call counts.
pub(super) fn enter<'f>(g: &Generator<'_>, registers: Ptr<'f>, bits: Int<'f>) {
    let (b, arch) = (registers.builder(), g.config.arch);
    let [sp, pc] = [arch.sp(), arch.pc()].map(|register| registers.load(g.abi().saved(register)));
    let (sure_key, unsure_key) = (thread_key(b, SURE), thread_key(b, UNSURE));
    let sure = b.lookup(g.map(Map::Calls), sure_key);
    b.if_(!sure.is_null(), || {
        let outer_sp = sure.load(field!(Call, sp));
        b.ret_if(sp.lt(outer_sp).or(sp.eq(outer_sp).and(pc.ne(sure.load(field!(Call, pc))))), 0);
        // A signal handler has jumped out of it.
        count_unseen(g, b, 1);
        b.call(Helper::MapDeleteElem, (g.map(Map::Calls), sure_key));
    });

    let signature = SignatureFields::of(bits);
    let argument = |number| argument(g, registers, number);
    let call = b.slot(size_of::<Call>());
    call.zero(size_of::<Call>());
    call.store(field!(Call, sp), sp);
    call.store(field!(Call, pc), pc);
    call.store(field!(Call, return_address), return_address(g, registers));
    call.store(field!(Call, signature), bits);
    call.store(field!(Call, size), argument(signature.size));
    call.store(field!(Call, count), b.select(signature.count.eq(0), 1, argument(signature.count)));
    call.store(field!(Call, place), argument(signature.place));
    let heap = heaps::of_call(g, signature.flags, argument(signature.heap));
    call.store(field!(Call, block.heap), heap);

    let old = b.var(argument(signature.old));
    b.if_(old.ne(0).and(signature.outcome.eq(Outcome::Status as u8)), || {
        call.store(field!(Call, place), old.get());
        old.set(read_user(g.untagged(old.get())));
    });
    let unsure = b.lookup(g.map(Map::Calls), unsure_key);
    b.if_(old.ne(0), || take_old_block(g, call, old.get(), unsure));

    b.if_(!unsure.is_null(), || {
        b.if_(sp.ge(unsure.load(field!(Call, sp))), || {
            let is_same = |field| unsure.load(field).eq(call.load(field));
            let is_tail_call = is_same(field!(Call, sp))
                .and(is_same(field!(Call, return_address)))
                .and(!is_same(field!(Call, pc)));
            b.if_(is_tail_call, || see_return(g, unsure));
            b.call(Helper::MapDeleteElem, (g.map(Map::Calls), unsure_key));
        });
    });

    // It is counted now, since no later moment is sure to come.
    b.if_(signature.flags.any_bits(Signature::MAY_RETURN_UNSEEN), || count_unseen(g, b, 1));
    b.if_else(
        signature.flags.any_bits(Signature::MAY_THROW | Signature::MAY_RETURN_UNSEEN),
        || insert(g, Map::Calls, unsure_key, call),
        || insert(g, Map::Calls, sure_key, call),
    );
    b.ret(1);
}

/// Moves the block from `blocks` to the call: by the return, another thread may have its address.
/// The thread's unsure call may have done so already.
fn take_old_block<'f>(g: &Generator<'_>, call: Ptr<'f>, address: Int<'f>, unsure: Ptr<'f>) {
    let b = call.builder();
    let take = |block| {
        call.store(field!(Call, old_address), address);
        call.at(field!(Call, old_block)).copy_from(block, size_of::<Block>());
    };
    let key = block_key(g, address);
    let known = b.lookup(g.map(Map::Blocks), key);
    b.block(|taken| {
        b.if_(!known.is_null(), || {
            take(known);
            b.call(Helper::MapDeleteElem, (g.map(Map::Blocks), key));
            taken.break_();
        });
        taken.break_if(unsure.is_null());
        taken.break_if(unsure.load(field!(Call, old_address)).ne(address));
        take(unsure.at(field!(Call, old_block)));
    });
}

/// Gives the call that has just begun the stack that has just been counted.
pub fn attribute(g: &Generator<'_>, scratch: Ptr<'_>) {
    let b = scratch.builder();
    b.block(|done| {
        for tag in [SURE, UNSURE] {
            let call = b.lookup(g.map(Map::Calls), thread_key(b, tag));
            b.if_(!call.is_null(), || {
                call.store(field!(Call, block.hash), scratch.load(field!(Scratch, sample.hash)));
                done.break_();
            });
        }
    });
}

/// At a return instruction, which any function that jumps to this one may have reached.
pub(super) fn leave<'f>(g: &Generator<'_>, registers: Ptr<'f>, bits: Int<'f>) {
    let b = registers.builder();
    let sp = registers.load(g.abi().saved(g.config.arch.sp()));
    let result = match g.config.arch {
        Arch::X86_64 => x86_64::RAX,
        _ => aarch64::x(0),
    };
    let place = SignatureFields::of(bits).place;
    let result =
        b.select(place.eq(0), registers.load(g.abi().saved(result)), argument(g, registers, place));
    let (sure_key, unsure_key) = (thread_key(b, SURE), thread_key(b, UNSURE));

    let sure = b.lookup(g.map(Map::Calls), sure_key);
    b.if_(!sure.is_null(), || {
        b.ret_if(sp.ne(sure.load(field!(Call, sp))), 0);
        let address = complete(g, "measure_sure", sure, result);
        let outer = b.lookup(g.map(Map::Calls), unsure_key);
        b.if_(!outer.is_null(), || {
            outer.store(field!(Call, inner_address), address);
            outer.store(field!(Call, inner_size), sure.load(field!(Call, block.size)));
        });
        b.call(Helper::MapDeleteElem, (g.map(Map::Calls), sure_key));
        b.ret(0);
    });

    let unsure = b.lookup(g.map(Map::Calls), unsure_key);
    b.ret_if(unsure.is_null(), 0);
    b.ret_if(sp.ne(unsure.load(field!(Call, sp))), 0);
    // It may be long over, and this the return of another call from the same frame.
    b.ret_if(return_address(g, registers).ne(unsure.load(field!(Call, return_address))), 0);
    see_return(g, unsure);
    complete(g, "measure_unsure", unsure, result);
    b.call(Helper::MapDeleteElem, (g.map(Map::Calls), unsure_key));
}

/// Adds the call's block to `blocks`, and gives its address. That is 0 if the call failed.
fn complete<'f>(g: &Generator<'_>, name: &str, call: Ptr<'f>, result: Int<'f>) -> Int<'f> {
    let b = call.builder();
    let signature = SignatureFields::of(call.load(field!(Call, signature)));
    let [size, count, place, old] =
        [field!(Call, size), field!(Call, count), field!(Call, place), field!(Call, old_address)]
            .map(|field| call.load(field));
    let (address, bytes) = (b.var(result), field!(Call, block.size));
    call.store(bytes, size * count);
    b.switch(signature.outcome, |outcome| {
        outcome.case(Outcome::Status as u8, || {
            address.set(b.select(result.low32().eq(0), read_user(g.untagged(place)), 0));
        });
        outcome.case(Outcome::Text as u8, || {
            b.if_else(
                result.eq(place).or(result.eq(0)),
                || address.set(0),
                || call.store(bytes, string_bytes(name, g.untagged(result))),
            );
        });
        outcome.case(Outcome::Size as u8, || {
            address.set(b.select(result.ge(size), old, 0));
            call.store(bytes, b.select((result - size).lt(count), result, size + count));
        });
    });

    b.block(|done| {
        let (key, block) = (b.var(address.get()), b.ptr_var(call.at(field!(Call, block))));
        b.if_else(
            address.eq(0),
            || {
                // With a size of 0, no result means that the old block was freed.
                let is_empty = size.eq(0).or(count.eq(0));
                done.break_if(old.eq(0).or(signature.flags.any_bits(Signature::FREES_ON_FAILURE)));
                done.break_if(is_empty.and(signature.outcome.ne(Outcome::Size as u8)));
                key.set(old);
                block.set(call.at(field!(Call, old_block)));
            },
            || {
                // A wrapper's block is freed by the inner call's address, so that one counts.
                let inner = call.load(field!(Call, inner_address));
                let is_inside = (address - inner).le(call.load(field!(Call, inner_size)));
                done.break_if(inner.ne(0).and(is_inside));
                b.if_(address.eq(old), || {
                    call.store(field!(Call, block.heap), call.load(field!(Call, old_block.heap)));
                });
            },
        );
        insert(g, Map::Blocks, block_key(g, key.get()), block.get());
    });
    address.get()
}

/// With its terminator. `name` is for the loop's function.
fn string_bytes<'f>(name: &str, start: Int<'f>) -> Int<'f> {
    let b = start.builder();
    let cursor = b.slot(8);
    cursor.store64(0, start);
    b.bpf_loop(name, MAX_PIECES, cursor, |b, _, cursor| {
        let piece = b.slot(PIECE_BYTES);
        let read = b.call(Helper::ProbeReadUserStr, (piece, PIECE_BYTES, cursor.load64(0)));
        b.ret_if(read.sle(0), 1);
        cursor.store64(0, cursor.load64(0) + read - 1);
        b.ret_if(read.lt(PIECE_BYTES), 1);
        b.ret(0);
    });
    cursor.load64(0) - start + 1
}

/// At a function's first instruction, or at a return instruction.
fn return_address<'f>(g: &Generator<'_>, registers: Ptr<'f>) -> Int<'f> {
    match g.config.arch.link() {
        Some(link) => g.stripped(registers.load(g.abi().saved(link))),
        None => read_user(registers.load(g.abi().saved(g.config.arch.sp()))),
    }
}

/// Takes the call out of the count of those whose return was not seen, if it is in that.
fn see_return(g: &Generator<'_>, call: Ptr<'_>) {
    let (b, flags) =
        (call.builder(), SignatureFields::of(call.load(field!(Call, signature))).flags);
    b.if_(flags.any_bits(Signature::MAY_RETURN_UNSEEN), || count_unseen(g, b, -1));
}

fn count_unseen<'f>(g: &Generator<'_>, b: &'f Builder<'f>, change: i64) {
    control(g, b).atomic_add(field!(LeakControl, unseen_returns), change);
}
