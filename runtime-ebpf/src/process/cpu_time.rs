//! Adds up the CPU time of the target's threads, as the scheduler has counted it.
//!
//! A thread's time is read when the recording starts and ends, when the thread exits, and when its
//! task is freed. The last is needed because the scheduler's count is up to a tick old while a
//! thread runs, and that may be most of a short-lived thread's time.

use ehbpf_ir::{Cond, Helper, Int, ProgramType, Ptr, field};

use crate::generator::{Generator, on_stack};
use crate::kernel::member;
use crate::kernel::task::EXITING;
use crate::layout::Control;
use crate::process::space::Insert;
use crate::process::threads::iterated_task;
use crate::{MEASURE_CPU_TIME, Map};

/// Defines [`MEASURE_CPU_TIME`].
pub fn define_measure(g: &Generator<'_>) {
    g.module.program(MEASURE_CPU_TIME, ProgramType::TaskIterator, |b, context| {
        update(g, iterated_task(context).1);
        b.ret(0);
    });
}

/// Adds the CPU time that a target thread has used since it was last read, or since it started.
pub fn update(g: &Generator<'_>, task: Int<'_>) {
    if !g.config.measures_cpu_time {
        return;
    }
    let b = task.builder();
    let started = g.control(b).load(field!(Control, started));
    b.block(|done| {
        done.break_if(started.eq(Control::NOT_STARTED));
        done.break_if(!is_of_target(g, g.pid_of(task)));
        let last = b.lookup(g.map(Map::CpuTimes), on_stack(task));
        b.if_(!last.is_null(), || {
            add_since(g, task, last);
            done.break_();
        });
        let runtime = runtime(g, task);
        // If the map is full, skip the thread, or its time would be added again at each update.
        done.break_if(remember(g, task, runtime, Insert::IfAbsent).low32().ne(0));
        done.break_if(g.follow(task, [member!(task_start_time)]).lt(started));
        g.control(b).atomic_add(field!(Control, cpu_time), runtime);
    });
}

/// Starts counting for a thread that joins the target. The time that it has used so far is
/// excluded.
pub fn start(g: &Generator<'_>, task: Int<'_>) {
    if g.config.measures_cpu_time {
        remember(g, task, runtime(g, task), Insert::Always);
    }
}

/// Stops counting for a thread that leaves the target.
pub fn finish(g: &Generator<'_>, task: Int<'_>) {
    if g.config.measures_cpu_time {
        update(g, task);
        task.builder().call(Helper::MapDeleteElem, (g.map(Map::CpuTimes), on_stack(task)));
    }
}

/// Emits the body of [`Hook::Free`](crate::Hook::Free). User space also runs it for each thread
/// that is left at the end, because a task is freed some time after it has exited.
pub fn note_free(g: &Generator<'_>, task: Int<'_>) {
    let (b, key) = (task.builder(), on_stack(task));
    let last = b.lookup(g.map(Map::CpuTimes), key);
    b.ret_if(last.is_null(), 0);
    b.ret_if(!g.follow(task, [member!(task_flags)]).any_bits(EXITING), 0);
    add_since(g, task, last);
    b.call(Helper::MapDeleteElem, (g.map(Map::CpuTimes), key));
}

fn is_of_target(g: &Generator<'_>, pid: Int<'_>) -> Cond {
    if g.config.has_members() { g.is_member(pid) } else { pid.ne(0) }
}

fn runtime<'f>(g: &Generator<'_>, task: Int<'f>) -> Int<'f> {
    g.follow(task, [member!(task_runtime)])
}

fn remember<'f>(g: &Generator<'_>, task: Int<'f>, runtime: Int<'f>, insert: Insert) -> Int<'f> {
    let arguments = (g.map(Map::CpuTimes), on_stack(task), on_stack(runtime), insert as u32);
    task.builder().call(Helper::MapUpdateElem, arguments)
}

fn add_since<'f>(g: &Generator<'_>, task: Int<'f>, last: Ptr<'f>) {
    let (b, now) = (task.builder(), runtime(g, task));
    let used = now - last.exchange(ehbpf_ir::Field::new(0, 8), now);
    b.if_(used.sgt(0), || g.control(b).atomic_add(field!(Control, cpu_time), used));
}
