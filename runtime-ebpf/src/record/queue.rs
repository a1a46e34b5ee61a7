//! Each slot's queue of new stacks.
//!
//! Nearly every sample of a real program is a new stack. The ring buffer costs a helper call, a lock and
//! three cold pages. A queue has one writer, so it costs only stores, and nothing waits for those.

use std::mem::size_of;

use ehbpf_ir::{Int, Ptr, field};

use crate::generator::scratch::Scratch;
use crate::generator::{Generator, slot};
use crate::layout::{MAX_QUEUED_BYTES, QUEUE_ALIGNMENT, SampleHeader, kind};

fn record_bytes(scratch: Ptr<'_>) -> Int<'_> {
    let frames = scratch.load(field!(Scratch, sample.user_frames))
        + scratch.load(field!(Scratch, sample.kernel_frames));
    (frames * 8 + size_of::<SampleHeader>() + (QUEUE_ALIGNMENT - 1)) & -(QUEUE_ALIGNMENT as i64)
}

/// Runs `then` if the slot has a queue, and the sample fits in it.
pub fn if_room(g: &Generator<'_>, scratch: Ptr<'_>, then: impl FnOnce()) {
    let Some(capacity) = g.config.queue_bytes() else { return };
    let unread = scratch.load(field!(Scratch, tally.queue_written))
        - scratch.load(field!(Scratch, tally.queue_read));
    let bytes = record_bytes(scratch);
    let fits = bytes.le(MAX_QUEUED_BYTES).and((unread + bytes).le(capacity));
    // A runtime's frames refer to names that are in the ring buffer, and must not overtake them.
    let is_native = scratch.load(field!(Scratch, sample.runtime_words)).eq(0);
    scratch.builder().if_(fits.and(is_native).likely(), then);
}

/// Appends the sample and its frames. [`if_room`] must have found room for them.
pub fn push(g: &Generator<'_>, scratch: Ptr<'_>) {
    let Some(capacity) = g.config.queue_bytes() else { return };
    let (b, written) = (scratch.builder(), field!(Scratch, tally.queue_written));
    scratch.store(field!(Scratch, sample.kind), kind::STACK);
    let record = scratch + g.config.queue_offset() + (scratch.load(written) & (capacity - 1));
    let bytes = record_bytes(scratch);
    b.for_range(0, MAX_QUEUED_BYTES / QUEUE_ALIGNMENT, |line, lines| {
        let offset = line * QUEUE_ALIGNMENT;
        (record + offset).copy_from(scratch.at(field!(Scratch, sample)) + offset, QUEUE_ALIGNMENT);
        lines.break_if((offset + QUEUE_ALIGNMENT).ge(bytes));
    });
    slot::add_after_stores(g, scratch, written, bytes);
}
