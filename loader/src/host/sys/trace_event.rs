//! Opens perf events on tracefs events. They count nothing: they select the processes in which a
//! uprobe's breakpoints are set, and give a BPF program something to be linked to.

use std::io;

use aya_obj::generated::{perf_event_attr, perf_event_sample_format, perf_sw_ids, perf_type_id};

use super::perf::{PerfEvent, software};

/// Which tasks get a probe's breakpoints.
#[derive(Clone, Copy, Debug)]
pub enum TaskScope {
    Machine,
    /// A thread, and the threads and processes that it starts from now on.
    Thread(u32),
    /// The programs that the calling thread starts from now on, each from its `exec`.
    NextCommand,
}

/// Opens a dummy event on the calling thread, which its children don't inherit. While a child has
/// copies of all its parent's events, the kernel may swap the two sets at a context switch, and
/// with them the process that each uprobe applies to.
pub fn prevent_swapping() -> io::Result<PerfEvent> {
    PerfEvent::open_raw(&software(perf_sw_ids::PERF_COUNT_SW_DUMMY), 0, None)
}

/// Opens an event that the scope's new threads and processes inherit.
pub fn inherited(id: u64, scope: TaskScope) -> io::Result<PerfEvent> {
    open(tracepoint(id), scope, true)
}

/// Like [`inherited`], but each task keeps its own copy of the event. Otherwise the kernel may swap
/// a parent's copy with a child's, to save time at a context switch. Before Linux 6.12 this fails
/// with `InvalidInput`.
pub fn unswapped(id: u64, scope: TaskScope) -> io::Result<PerfEvent> {
    use perf_event_sample_format::{PERF_SAMPLE_READ, PERF_SAMPLE_TID};
    let sample_type = PERF_SAMPLE_READ as u64 | PERF_SAMPLE_TID as u64;
    open(perf_event_attr { sample_type, ..tracepoint(id) }, scope, true)
}

/// Opens an event that no task inherits. Programs are linked to these events, because on Linux 6.12
/// an inherited copy shares the program, and the first task that exits with a copy detaches it.
pub fn uninherited(id: u64, scope: TaskScope) -> io::Result<PerfEvent> {
    open(tracepoint(id), scope, false)
}

fn tracepoint(id: u64) -> perf_event_attr {
    let type_ = perf_type_id::PERF_TYPE_TRACEPOINT as u32;
    perf_event_attr { type_, config: id, ..software(perf_sw_ids::PERF_COUNT_SW_DUMMY) }
}

fn open(mut attr: perf_event_attr, scope: TaskScope, is_inherited: bool) -> io::Result<PerfEvent> {
    attr.set_inherit(u64::from(is_inherited && !matches!(scope, TaskScope::Machine)));
    // With this flag, the event sets no breakpoint in us.
    attr.set_enable_on_exec(u64::from(matches!(scope, TaskScope::NextCommand)));
    match scope {
        TaskScope::Machine => {
            PerfEvent::open_raw(&attr, -1, Some(rustix::thread::sched_getcpu() as u32))
        }
        TaskScope::Thread(tid) => PerfEvent::open_raw(&attr, tid as i32, None),
        TaskScope::NextCommand => PerfEvent::open_raw(&attr, 0, None),
    }
}
