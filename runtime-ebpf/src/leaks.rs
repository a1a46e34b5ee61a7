//! Keeps each block that an allocator has handed out and not taken back, with its stack's hash.
//!
//! The stack is taken at the call and the address at the return. An allocator's functions call one
//! another, so only a thread's outermost call counts.

use std::mem::size_of;

use ehbpf_compiler::ir::{Builder, Helper, Int, Ptr, field};

use crate::count::mix;
use crate::generator::{Generator, on_stack};
use crate::kernel::{current_task, member, read_user};
use crate::layout::{Block, BlockKey, Control, Role};
use crate::scratch::Scratch;
use crate::{Map, Trigger};

/// A thread's call that has yet to return. It is the value in `calls`.
#[repr(C)]
pub struct Call {
    sp: u64,
    /// Calls within it that have yet to return.
    nested: u64,
    block: Block,
    /// Where the address goes, if it isn't returned.
    result_place: u64,
    /// What `realloc` was given, which stands if it fails.
    old_address: u64,
    old_block: Block,
}

fn block_key<'f>(g: &Generator<'_>, address: Int<'f>) -> Ptr<'f> {
    let b = address.builder();
    let key = b.slot(size_of::<BlockKey>());
    key.store(field!(BlockKey, address), address);
    // A pid is used again, and so are a process's addresses after `exec`.
    let leader = g.follow(current_task(b), [member!(task_group_leader)]);
    let process = [member!(task_start_time), member!(task_execs)]
        .into_iter()
        .fold(b.call(Helper::GetCurrentPidTgid, ()) >> 32, |hash, next| {
            mix(mix(hash, b.int(0)), g.follow(leader, [next]))
        });
    key.store(field!(BlockKey, process), process);
    key
}

fn thread<'f>(b: &'f Builder<'f>) -> Ptr<'f> {
    on_stack(current_task(b))
}

/// Returns from the program unless this is an outermost call that allocates, whose stack is wanted.
pub fn note<'f>(
    g: &Generator<'_>,
    registers: Ptr<'f>,
    role: Int<'f>,
    argument: impl Fn(u32) -> Int<'f>,
) {
    let b = registers.builder();
    let (first, thread) = (argument(0), thread(b));
    b.if_(role.eq(Role::Free as u8), || {
        b.call(Helper::MapDeleteElem, (g.map(Map::Blocks), block_key(g, first)));
        b.ret(0);
    });
    let (outer, sp) =
        (b.lookup(g.map(Map::Calls), thread), registers.load(g.abi().saved(g.config.arch.sp())));
    b.if_(role.eq(Role::Return as u8), || {
        b.ret_if(outer.is_null(), 0);
        let nested = outer.load(field!(Call, nested));
        outer.store(field!(Call, nested), nested - 1);
        b.ret_if(nested.ne(0), 0);
        complete(g, outer, first);
        b.call(Helper::MapDeleteElem, (g.map(Map::Calls), thread));
        b.ret(0);
    });
    b.if_(!outer.is_null(), || {
        // One further down the stack than this was left by a jump, and will never return.
        b.if_(sp.le(outer.load(field!(Call, sp))), || {
            outer.store(field!(Call, nested), outer.load(field!(Call, nested)) + 1);
            b.ret(0);
        });
    });

    let call = b.slot(size_of::<Call>());
    call.zero(size_of::<Call>());
    call.store(field!(Call, sp), sp);
    let (second, size) = (argument(1), field!(Call, block.size));
    b.switch(role, |role| {
        role.case(Role::Calloc as u8, || call.store(size, first * second));
        role.case(Role::Aligned as u8, || call.store(size, second));
        role.case(Role::PosixAligned as u8, || {
            call.store(field!(Call, result_place), first);
            call.store(size, argument(2));
        });
        role.case(Role::Realloc as u8, || {
            call.store(size, second);
            // By the return, another thread may have been given the old address.
            let key = block_key(g, first);
            let old = b.lookup(g.map(Map::Blocks), key);
            b.if_(!old.is_null(), || {
                call.store(field!(Call, old_address), first);
                call.at(field!(Call, old_block)).copy_from(old, size_of::<Block>());
                b.call(Helper::MapDeleteElem, (g.map(Map::Blocks), key));
            });
        });
        call.store(size, first);
    });
    insert(g, Map::Calls, thread, call);
}

/// The current thread will never return from a call that it is in. Its task's address, and its
/// stack's, may soon be another's.
pub fn forget_call<'f>(g: &Generator<'_>, b: &'f Builder<'f>) {
    if g.config.triggers.contains(&Trigger::Allocator) {
        b.call(Helper::MapDeleteElem, (g.map(Map::Calls), thread(b)));
    }
}

/// Gives the thread's call the stack that has just been counted.
pub fn attribute(g: &Generator<'_>, scratch: Ptr<'_>) {
    let b = scratch.builder();
    let call = b.lookup(g.map(Map::Calls), thread(b));
    b.if_(!call.is_null(), || {
        call.store(field!(Call, block.hash), scratch.load(field!(Scratch, sample.hash)))
    });
}

fn complete<'f>(g: &Generator<'_>, call: Ptr<'f>, result: Int<'f>) {
    let b = call.builder();
    let (address, place) = (b.var(result), call.load(field!(Call, result_place)));
    b.if_(place.ne(0), || {
        address.set(b.select(result.low32().eq(0), read_user(g.untagged(place)), 0))
    });
    let block = b.ptr_var(call.at(field!(Call, block)));
    // With a size of 0, no result means that the old block was freed.
    b.if_(address.eq(0).and(call.load(field!(Call, block.size)).ne(0)), || {
        address.set(call.load(field!(Call, old_address)));
        block.set(call.at(field!(Call, old_block)));
    });
    b.if_(address.ne(0), || insert(g, Map::Blocks, block_key(g, address.get()), block.get()));
}

fn insert<'f>(g: &Generator<'_>, map: Map, key: Ptr<'f>, value: Ptr<'f>) {
    let b = key.builder();
    let error = b.call(Helper::MapUpdateElem, (g.map(map), key, value, 0));
    b.if_(error.low32().ne(0), || g.control(b).atomic_add(field!(Control, untracked), 1));
}
