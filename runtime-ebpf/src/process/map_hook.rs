//! The program that gives a process a new generation when it maps code.
//!
//! It runs for every task on the machine, at one of two attach points. Both come after perf has
//! recorded the change, and before the mmap lock is released to other threads.
//!
//! - The tracepoint `mmap_lock_released`, on kernels where that is cheap.
//! - The returns of a few kernel functions, none of which a page fault calls.

use std::mem::size_of;

use ehbpf_ir::{FuncId, ProgramType, Ptr, field};

use crate::MAP_HOOK;
use crate::generator::Generator;
use crate::kernel::{current_task, member};
use crate::layout::{LayoutEntry, MappingEntry, Space, kind};
use crate::process::hooks::space_or_return;
use crate::process::space::{define_find_mapping, first_mapping};
use crate::record::notice::{announce_records, notify};
use crate::walk::begin::task_registers;

const PROT_EXEC: u32 = 0x4;
const MAP_FIXED: u32 = 0x10;
const MAP_ANONYMOUS: u32 = 0x20;
const SHM_EXEC: u32 = 0x8000;
/// A range that overlaps more JIT mappings than this is assumed to overlap a file's code too.
const MAPPINGS_CHECKED: usize = 4;

/// Defines [`MAP_HOOK`]. A raw tracepoint program is for the tracepoint, and any other type is for
/// the function returns.
pub fn define(g: &Generator<'_>, program_type: ProgramType) {
    g.module.program(MAP_HOOK, program_type, |b, context| {
        let is_tracepoint = program_type == ProgramType::RawTracepoint;
        if is_tracepoint {
            b.ret_if((context.load64(8 * g.config.kernel.write_argument) & 0xff).eq(0), 0);
        }
        note_change(g, context, is_tracepoint);
        b.ret(0);
    });
}

/// Handles a change to the address space that no other thread has seen yet.
fn note_change(g: &Generator<'_>, context: Ptr<'_>, is_tracepoint: bool) {
    let b = context.builder();
    let (abi, registers) = (g.abi(), task_registers(b));
    let [start, length, protection, flags] =
        abi.arguments.map(|register| registers.load(abi.saved(register)));
    let call = registers.load(abi.system_call);
    // Most changes affect only data. Rule those out by the system call's arguments, which are in
    // the CPU's cache, before looking up the process, which is not.
    b.block(|may_be_code| {
        b.switch(call, |call| {
            for number in [abi.calls.mmap, abi.calls.mprotect, abi.calls.pkey_mprotect] {
                call.case(number, || may_be_code.break_if(protection.any_bits(PROT_EXEC)));
            }
            for number in [abi.calls.mremap, abi.calls.execve, abi.calls.execveat] {
                call.case(number, || may_be_code.break_());
            }
            call.case(abi.calls.shmat, || may_be_code.break_if(protection.any_bits(SHM_EXEC)));
        });
        b.ret(0);
    });
    let pid = g.current_pid(b);
    let space = space_or_return(g, pid);
    let start = g.untagged(start);
    let overlaps = define_overlaps(g);
    let may_overlap = |counts_jit: u32| {
        b.call(overlaps, (space.load(field!(Space, generation)), start, length, counts_jit)).ne(0)
    };
    // JITs map code constantly. Unless it replaces a file's code, the published mappings stay
    // correct, so only mark them as incomplete.
    let ignore_unless_over_a_file = || {
        b.if_(!may_overlap(0), || {
            space.store(field!(Space, has_unpublished_code), 1);
            announce_records(g, pid);
            b.ret(0);
        });
    };

    b.switch(call, |call| {
        call.case(abi.calls.mmap, || {
            b.if_(
                (flags & (MAP_FIXED | MAP_ANONYMOUS)).eq(MAP_FIXED | MAP_ANONYMOUS),
                ignore_unless_over_a_file,
            );
        });
        for number in [abi.calls.mprotect, abi.calls.pkey_mprotect] {
            call.case(number, ignore_unless_over_a_file);
        }
        call.case(abi.calls.mremap, || {
            b.if_(space.load(field!(Space, has_unpublished_code)).eq(0), || {
                b.ret_if(!may_overlap(1), 0)
            });
            notify(g, kind::REMAP, pid, start, length);
        });
        // An exec starts a generation here, because the new program appears in `/proc` well before
        // the exec hook runs.
        for number in [abi.calls.execve, abi.calls.execveat].into_iter().filter(|_| is_tracepoint) {
            call.case(number, || {
                b.ret_if(context.load64(0).ne(g.follow(current_task(b), [member!(task_mm)])), 0);
            });
        }
    });
    g.start_generation(space);
    announce_records(g, pid);
}

/// Defines `may_overlap(generation, start, length, counts_jit)`, which returns 0 only if the range
/// is known to hold no code. JIT code counts only if `counts_jit` is set.
fn define_overlaps(g: &Generator<'_>) -> FuncId {
    let find_mapping = define_find_mapping(g, "find_mapping");
    g.function("may_overlap", 4, |b| {
        let (layout, start, counts_jit) = (g.layout(b.param(0)), b.param(1), b.param(3));
        b.ret_if(layout.eq(0), 1);
        // Data may lie between two JIT mappings, and `realloc` may move it again and again.
        let exact = g.directory(first_mapping(layout) - size_of::<LayoutEntry>()).load64(0);
        let layout = b.select(counts_jit.ne(0), exact, layout);
        let last = start + b.param(2) - 1;
        let offset = b.var(b.call(find_mapping, (layout, last)));
        for _ in 0..MAPPINGS_CHECKED {
            let mapping = g.directory(offset.get());
            b.ret_if(
                mapping
                    .load(field!(MappingEntry, end))
                    .le(start)
                    .or(mapping.load(field!(MappingEntry, start)).gt(last)),
                0,
            );
            b.ret_if(
                mapping
                    .load(field!(MappingEntry, binary))
                    .ne(MappingEntry::JIT)
                    .or(counts_jit.ne(0)),
                1,
            );
            b.ret_if(offset.eq(first_mapping(layout)), 0);
            offset.set(offset - size_of::<MappingEntry>());
        }
        b.ret(1);
    })
}
