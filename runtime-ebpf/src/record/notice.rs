//! Wakes user space for events other than samples.

use std::mem::size_of;

use ehbpf_ir::{Helper, Int, IntoInt, field};

use crate::generator::Generator;
use crate::layout::{Control, NEWS_INTERVAL_NS, Notice, kind};
use crate::record::count::FORCE_WAKEUP;
use crate::{Filter, Map};

/// After a quiet time, this many changes in a row each wake user space.
const NEWS_BURST: u64 = 32;

/// Wakes user space to read perf's records about a target process. perf's rings hold the records of
/// every process on the machine, so they are set not to wake it by themselves.
pub fn announce_records(g: &Generator<'_>, pid: Int<'_>) {
    if g.config.filter != Filter::Followed {
        return;
    }
    let (b, due) = (pid.builder(), field!(Control, news_due));
    let now = b.call(Helper::KtimeGetNs, ());
    let last = g.control(b).load(due);
    b.if_(last.le(now), || {
        let earliest = now - NEWS_BURST * NEWS_INTERVAL_NS;
        g.control(b).store(due, b.select(last.sgt(earliest), last, earliest) + NEWS_INTERVAL_NS);
        // A failure can be ignored: if the ring buffer is full, user space is already awake.
        send(g, kind::NEWS, pid, 0, 0);
    });
}

/// Sends a [`Notice`] that user space can't do without, or counts it as lost.
pub fn notify<'f>(
    g: &Generator<'_>,
    kind: u32,
    subject: Int<'f>,
    start: impl IntoInt<'f>,
    length: impl IntoInt<'f>,
) {
    let (b, error) = (subject.builder(), send(g, kind, subject, start, length));
    b.if_(error.ne(0), || g.control(b).atomic_add(field!(Control, lost_notices), 1));
}

fn send<'f>(
    g: &Generator<'_>,
    kind: u32,
    subject: Int<'f>,
    start: impl IntoInt<'f>,
    length: impl IntoInt<'f>,
) -> Int<'f> {
    let b = subject.builder();
    let notice = b.slot(size_of::<Notice>());
    notice.store(field!(Notice, kind), kind);
    notice.store(field!(Notice, subject), subject);
    notice.store(field!(Notice, start), b.int(start));
    notice.store(field!(Notice, length), b.int(length));
    notice.store(field!(Notice, time), b.call(Helper::KtimeGetNs, ()));
    b.call(Helper::RingbufOutput, (g.map(Map::Ring), notice, size_of::<Notice>(), FORCE_WAKEUP))
}
