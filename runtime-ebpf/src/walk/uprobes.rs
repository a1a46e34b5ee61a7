//! Undoes what uprobes have done to a thread's pc, and other tools' uretprobes to its return addresses.

use std::mem::size_of;

use ehbpf_ir::{Builder, FuncId, Helper, Int, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Cpu, Generator};
use crate::kernel::{current_task, member, read_user};
use crate::layout::{PendingReturn, Piece, kind};
use crate::record::count::NO_WAKEUP;
use crate::{Map, Trigger};

/// The kernel takes over no more of a thread's returns.
const MAX_PENDING: usize = 64;
/// Where instructions differ in length.
const LONGEST_INSTRUCTION: u32 = 15;

/// The thread's `struct uprobe_task`, or 0 if it has never hit a uprobe.
fn thread_state<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    let state = b.var(0);
    b.if_(g.offset(b, member!(task_uprobes)).ne(0), || {
        state.set(g.follow(current_task(b), [member!(task_uprobes)]))
    });
    state.get()
}

/// The innermost return that a uretprobe has taken over, or 0.
fn first_pending<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    let first = b.var(thread_state(g, b));
    b.if_(first.ne(0), || first.set(g.follow(first.get(), [member!(uprobes_returns)])));
    first.get()
}

/// What the kernel puts in place of a return address.
fn trampoline<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    g.follow(current_task(b), [member!(task_mm), member!(mm_uprobe_area), member!(area_trampoline)])
}

/// The pc of a thread that an exception has taken into the kernel. In a uprobe, the saved one may
/// be past the breakpoint, or at the copy of the instruction that the kernel has the thread run.
pub fn probed_pc<'f>(g: &Generator<'_>, pc: Int<'f>) -> Int<'f> {
    let b = pc.builder();
    // A uprobe's own program sees it mended.
    if g.trigger == Some(Trigger::Allocator) {
        return pc;
    }
    let (state, real) = (thread_state(g, b), b.var(pc));
    b.if_(state.ne(0), || {
        let into_copy = pc - g.follow(state, [member!(uprobes_copy)]);
        b.if_else(
            into_copy.le(g.abi().instruction_bytes.unwrap_or(LONGEST_INSTRUCTION)),
            || real.set(g.follow(state, [member!(uprobes_probed)]) + into_copy),
            || {
                if let Some(breakpoint) = g.abi().passed_breakpoint
                    && g.trigger.is_some_and(|trigger| trigger != Trigger::Probe)
                {
                    let code = read_user(pc - 1);
                    let is_past =
                        (code & 0xff).eq(breakpoint).and((code >> 8 & 0xff).ne(breakpoint));
                    b.if_(is_past, || real.set(pc - 1));
                }
            },
        );
    });
    real.get()
}

/// `(pc, sp)`: the return address that belongs where `pc` was found, in a caller with this `sp`.
pub fn define_real_return(g: &Generator<'_>, name: &str) -> FuncId {
    // The verifier follows every turn of a loop, but a function only once.
    const STEPS_PER_CALL: usize = 8;
    // `(pending, entry_sp)`: goes some way along the list, and stays at the match or at 0.
    let search = g.function(&format!("{name}_search"), 2, |b| {
        let pending = b.var(b.param(0));
        b.for_range(0, STEPS_PER_CALL, |_, steps| {
            steps.break_if(pending.eq(0));
            steps.break_if(entry_sp(g, pending.get()).eq(b.param(1)));
            pending.set(g.follow(pending.get(), [member!(return_next)]));
        });
        b.ret(pending);
    });
    g.function(name, 2, |b| {
        let (pc, pending) = (b.param(0), b.var(first_pending(g, b)));
        b.ret_if(pending.eq(0), pc);
        b.ret_if(trampoline(g, b).ne(pc), pc);
        // Not by order: some kernels take a return off the list before its probe runs, some after.
        let wanted = b.param(1) - g.abi().return_address_bytes;
        b.for_range(0, MAX_PENDING / STEPS_PER_CALL, |_, _| {
            pending.set(b.call(search, (pending.get(), wanted)))
        });
        b.ret_if(pending.eq(0), pc);
        b.ret_if(entry_sp(g, pending.get()).ne(wanted), pc);
        b.ret(g.follow(pending.get(), [member!(return_address)]));
    })
}

fn entry_sp<'f>(g: &Generator<'_>, pending: Int<'f>) -> Int<'f> {
    g.untagged(g.follow(pending, [member!(return_sp)]))
}

/// `(slot)`: sends the pending returns as a piece of the snapshot. It overwrites the window.
pub fn define_send_returns(g: &Generator<'_>) -> FuncId {
    g.on_cpu("send_returns", 0, |b, cpu| {
        let (scratch, first) = (cpu.scratch, first_pending(g, b));
        b.ret_if(first.eq(0), 0);
        scratch.store(field!(Scratch, scan.next), first);
        scratch.store(field!(Scratch, scan.end), 0);
        let last_offset = (MAX_PENDING - 1) * size_of::<PendingReturn>();
        g.repeat("copy_return", MAX_PENDING as u32, cpu, |b, Cpu { scratch, .. }| {
            let (pending, offset) =
                (scratch.load(field!(Scratch, scan.next)), scratch.load(field!(Scratch, scan.end)));
            b.ret_if(pending.eq(0), 1);
            let copy = scratch.at(field!(Scratch, bytes)) + (offset & last_offset);
            copy.store(field!(PendingReturn, entry_sp), g.follow(pending, [member!(return_sp)]));
            copy.store(
                field!(PendingReturn, address),
                g.follow(pending, [member!(return_address)]),
            );
            scratch.store(field!(Scratch, scan.next), g.follow(pending, [member!(return_next)]));
            scratch.store(field!(Scratch, scan.end), offset + size_of::<PendingReturn>());
            b.ret(0);
        });
        scratch.store(field!(Scratch, window.length), 0);
        scratch.store(field!(Scratch, piece.kind), kind::RETURNS);
        scratch.store(field!(Scratch, piece.address), trampoline(g, b));
        let bytes = scratch.load(field!(Scratch, scan.end)) & (2 * last_offset + 16);
        let (piece, bytes) = (scratch.at(field!(Scratch, piece)), bytes + size_of::<Piece>());
        b.call(Helper::RingbufOutput, (g.map(Map::Ring), piece, bytes, NO_WAKEUP));
        b.ret(0);
    })
}
