//! Undoes the changes that uprobes make to a thread's pc, and that other tools' uretprobes make to
//! its return addresses.

use std::mem::size_of;

use ehbpf_ir::{Builder, FuncId, Helper, Int, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Generator, ScratchSlot};
use crate::kernel::{current_task, member, read_user};
use crate::layout::{MAX_PENDING_RETURNS, PendingReturn, Piece, kind};
use crate::record::count::NO_WAKEUP;
use crate::{Map, Trigger};

/// The longest instruction on x86-64, where lengths vary.
const LONGEST_INSTRUCTION: u32 = 15;

/// Returns the thread's `struct uprobe_task`, or 0 if it has never hit a uprobe.
fn thread_state<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    let state = b.var(0);
    b.if_(g.offset(b, member!(task_uprobes)).ne(0), || {
        state.set(g.follow(current_task(b), [member!(task_uprobes)]))
    });
    state.get()
}

/// Returns the thread's innermost `struct return_instance`, or 0 if no uretprobe is pending.
fn first_pending<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    let first = b.var(thread_state(g, b));
    b.if_(first.ne(0), || first.set(g.follow(first.get(), [member!(uprobes_returns)])));
    first.get()
}

/// Returns the address of the trampoline that the kernel substitutes for a return address.
fn trampoline<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    g.follow(current_task(b), [member!(task_mm), member!(mm_uprobe_area), member!(area_trampoline)])
}

/// Returns the real pc of a thread that entered the kernel by an exception. During a uprobe, the
/// saved pc may be just past the breakpoint, or in the out-of-line copy of the probed instruction.
pub fn probed_pc<'f>(g: &Generator<'_>, pc: Int<'f>) -> Int<'f> {
    let b = pc.builder();
    // The kernel has already corrected the pc when a uprobe's own program runs.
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

/// Defines a function of `(pc, sp)`. If `pc` is the uretprobe trampoline, it returns the original
/// return address for the caller with this `sp`. Otherwise it returns `pc`.
pub fn define_real_return(g: &Generator<'_>, name: &str) -> FuncId {
    // The verifier checks every iteration of a loop, but a global function only once. So the list
    // is searched in batches.
    const STEPS_PER_CALL: usize = 8;
    // `search(pending, entry_sp)` advances a few entries along the list, and stops at the match or
    // at 0.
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
        // Match by stack pointer and not by position: some kernels unlink a return before its probe
        // runs, and some after.
        let wanted = b.param(1) - g.abi().return_address_bytes;
        b.for_range(0, MAX_PENDING_RETURNS / STEPS_PER_CALL, |_, _| {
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

/// Defines `send_returns(slot)`, which sends the pending uretprobe returns as part of a snapshot.
/// It overwrites the stack window.
pub fn define_send_returns(g: &Generator<'_>) -> FuncId {
    g.slot_function("send_returns", 0, |b, claimed| {
        let (scratch, first) = (claimed.scratch, first_pending(g, b));
        b.ret_if(first.eq(0), 0);
        scratch.store(field!(Scratch, scan.next), first);
        scratch.store(field!(Scratch, scan.end), 0);
        let last_offset = (MAX_PENDING_RETURNS - 1) * size_of::<PendingReturn>();
        g.repeat(
            "copy_return",
            MAX_PENDING_RETURNS as u32,
            claimed,
            |b, ScratchSlot { scratch, .. }| {
                let (pending, offset) = (
                    scratch.load(field!(Scratch, scan.next)),
                    scratch.load(field!(Scratch, scan.end)),
                );
                b.ret_if(pending.eq(0), 1);
                let copy = scratch.at(field!(Scratch, bytes)) + (offset & last_offset);
                copy.store(
                    field!(PendingReturn, entry_sp),
                    g.follow(pending, [member!(return_sp)]),
                );
                copy.store(
                    field!(PendingReturn, address),
                    g.follow(pending, [member!(return_address)]),
                );
                scratch
                    .store(field!(Scratch, scan.next), g.follow(pending, [member!(return_next)]));
                scratch.store(field!(Scratch, scan.end), offset + size_of::<PendingReturn>());
                b.ret(0);
            },
        );
        scratch.store(field!(Scratch, window.length), 0);
        scratch.store(field!(Scratch, piece.kind), kind::RETURNS);
        scratch.store(field!(Scratch, piece.address), trampoline(g, b));
        let bytes = scratch.load(field!(Scratch, scan.end)) & (2 * last_offset + 16);
        let (piece, bytes) = (scratch.at(field!(Scratch, piece)), bytes + size_of::<Piece>());
        b.call(Helper::RingbufOutput, (g.map(Map::Ring), piece, bytes, NO_WAKEUP));
        b.ret(0);
    })
}
