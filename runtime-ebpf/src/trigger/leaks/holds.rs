//! Pauses a thread that is about to run new code, until user space has probed any allocator in that
//! code.
//!
//! The walker program sends a [`Hold`] and records its ticket. [`wait_program`] then runs at the
//! same breakpoint and waits for the answer. It is a separate program because only a sleepable
//! program can yield the CPU, and sleepable programs can't use every type of map.
//!
//! The thread gets no signal and its state doesn't change, so there is nothing to undo if user
//! space dies.

use std::mem::size_of;

use ehbpf_compiler::Arch;
use ehbpf_compiler::arch::x86_64;
use ehbpf_ir::{Builder, Cond, Helper, Int, Module, ProgramType, Ptr, field};

use super::{TICKET, argument_registers, control, process, thread_key};
use crate::generator::{Generator, on_stack};
use crate::kernel::{current_task, member};
use crate::layout::{ANSWERS, Action, HOLD_TIMEOUT_NS, Hold, LeakControl, SignatureFields};
use crate::record::count::FORCE_WAKEUP;
use crate::{Config, Map};

const WAIT: &str = "ehbpf_wait";
const RELEASE: &str = "ehbpf_release";

/// The kernel's limit on the iterations of one `bpf_loop`. Two nested loops outlast the longest
/// wait.
const MAX_TURNS: u32 = 1 << 23;
const MAX_ROUNDS: u32 = 1 << 10;

/// The state that the loops of [`WAIT`] share. It is small because, from Linux 6.13, threads that
/// are preempted in a uprobe may share a BPF stack frame of 64 bytes or more.
#[repr(C)]
struct WaitState {
    ticket: u64,
    since: u64,
    sp: u64,
}

pub(super) fn request<'f>(g: &Generator<'_>, registers: Ptr<'f>, bits: Int<'f>) {
    let b = registers.builder();
    let (action, control) = (SignatureFields::of(bits).action, control(g, b));
    let hold = b.slot(size_of::<Hold>());
    let ticket = control.fetch_add(field!(LeakControl, tickets), 1) + 1;
    hold.store(field!(Hold, ticket), ticket);
    hold.store(field!(Hold, unanswered), control.load(field!(LeakControl, unanswered)));
    hold.store(field!(Hold, time), b.call(Helper::KtimeGetNs, ()));
    hold.store(field!(Hold, process), process(g, b));
    let (pid, tid) = g.current_ids(b.call_ptr(Helper::GetCurrentTaskBtf, ()));
    hold.store(field!(Hold, pid), pid);
    hold.store(field!(Hold, tid), tid);
    hold.store(field!(Hold, action), action);
    let store_arguments = |first, second| {
        hold.store(field!(Hold, arguments[0]), registers.load(g.abi().saved(first)));
        hold.store(field!(Hold, arguments[1]), registers.load(g.abi().saved(second)));
    };
    let [first, second, ..] = argument_registers(g.config.arch);
    store_arguments(first, second);
    if g.config.arch == Arch::X86_64 {
        b.if_(action.eq(Action::GoExec as u8), || store_arguments(x86_64::RAX, x86_64::RBX));
    }

    let (key, value) = (thread_key(b, TICKET), on_stack(ticket));
    let unsent =
        b.call(Helper::RingbufOutput, (g.map(Map::Holds), hold, size_of::<Hold>(), FORCE_WAKEUP));
    b.if_(unsent.eq(0), || {
        let error = b.call(Helper::MapUpdateElem, (g.map(Map::AllocatorThreads), key, value, 0));
        b.ret_if(error.low32().eq(0), 0);
    });
    control.atomic_add(field!(LeakControl, unanswered), 1);
}

/// Generates the program that waits for user space's answer. It is attached to each event that has
/// a site where threads are paused.
pub fn wait_program(config: &Config) -> Module {
    Generator::module(config, None, |g| {
        g.module.program(WAIT, ProgramType::SleepingUprobe, |b, registers| {
            let key = thread_key(b, TICKET);
            let ticket = b.lookup(g.map(Map::AllocatorThreads), key);
            b.ret_if(ticket.is_null(), 0);
            let waiting = b.slot(size_of::<WaitState>());
            waiting.store(field!(WaitState, ticket), ticket.load64(0));
            b.call(Helper::MapDeleteElem, (g.map(Map::AllocatorThreads), key));
            waiting.store(field!(WaitState, since), b.call(Helper::KtimeGetNs, ()));
            waiting.store(field!(WaitState, sp), registers.load(g.abi().saved(config.arch.sp())));

            b.bpf_loop("wait_rounds", MAX_ROUNDS, waiting, |b, _, waiting| {
                let turns = b.bpf_loop("wait_turns", MAX_TURNS, waiting, |b, _, waiting| {
                    b.ret_if(is_answered(g, waiting), 1);
                    b.ret_if(is_late(g, waiting), 1);
                    yield_cpu(b, waiting.load(field!(WaitState, sp)));
                    b.ret(0);
                });
                b.ret_if(turns.lt(MAX_TURNS), 1);
                b.ret(0);
            });
            b.ret_if(is_answered(g, waiting), 0);
            control(g, b).store(field!(LeakControl, is_stalled), 1);
            control(g, b).atomic_add(field!(LeakControl, unanswered), 1);
            b.ret(0);
        });
    })
}

fn is_answered(g: &Generator<'_>, waiting: Ptr<'_>) -> Cond {
    let ticket = waiting.load(field!(WaitState, ticket));
    let answers = control(g, waiting.builder());
    answers.element(field!(LeakControl, answers[0]), ticket & (ANSWERS - 1)).load64(0).ge(ticket)
}

fn is_late(g: &Generator<'_>, waiting: Ptr<'_>) -> Cond {
    let b = waiting.builder();
    let (now, control) = (b.call(Helper::KtimeGetNs, ()), control(g, b));
    let waited = now - waiting.load(field!(WaitState, since));
    let is_overdue =
        waited.gt(HOLD_TIMEOUT_NS).and(now.gt(control.load(field!(LeakControl, deadline))));
    control.load(field!(LeakControl, is_stalled)).ne(0).or(is_overdue)
}

/// Yields the CPU. No helper does only that, but this one lets other tasks run even in a kernel
/// with no preemption. User space needs that on a machine with one CPU, and it lets RCU grace
/// periods end.
fn yield_cpu<'f>(b: &'f Builder<'f>, address: Int<'f>) {
    let task = b.call_ptr(Helper::GetCurrentTaskBtf, ());
    b.call(Helper::CopyFromUserTask, (b.temp_word(), 1, address, task, 0));
}

/// Generates a `sched_process_exit` program that releases all paused threads if the profiler is
/// killed.
pub fn release_program(config: &Config) -> Module {
    Generator::module(config, None, |g| {
        g.module.program(RELEASE, ProgramType::RawTracepoint, |b, _| {
            b.ret_if(g.current_pid(b).ne(config.own_pid), 0);
            let live = g.follow(current_task(b), [member!(task_signal), member!(signal_live)]);
            b.if_(live.low32().eq(0), || control(g, b).store(field!(LeakControl, is_stalled), 1));
            b.ret(0);
        });
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_frame_of_a_held_thread_can_be_shared() {
        let triggers = vec![crate::Trigger::Allocator];
        let module = wait_program(&Config { triggers, ..crate::embed::config(1 << 20, 127, 2) });
        let bytes = ehbpf_ir::bpf::library(&module, "").unwrap().largest_frame;
        assert!(bytes <= 48, "{bytes}");
    }
}
