//! Reads the target's stack. One read of user memory costs as much as the arithmetic for ten
//! frames, so each read copies the rest of its page into a window that later frames share.

use ehbpf_ir::{FuncId, Helper, Int, IntoInt, Ptr, field};

use crate::generator::scratch::{LINE, Scratch, WINDOW_BYTES};
use crate::generator::{Generator, ScratchSlot};
use crate::layout::PAGE;

/// A failed read takes a page fault, so after a speculative read fails, this many are skipped.
const BACKOFF_READS: u32 = 64;

/// The BPF functions that read the stack. Both return 0, or nonzero if the memory can't be read.
#[derive(Clone, Copy)]
pub struct StackReader {
    /// `fill_window(slot, start, end)` makes the window begin at `start`'s cache line and reach at
    /// least to `end`.
    pub fill: FuncId,
    /// `read_word(slot, address)` puts the word at `address` in `ReplayState::value`.
    read: FuncId,
}

impl StackReader {
    pub fn define(g: &Generator<'_>) -> Self {
        let fill = g.slot_function("fill_window", 2, |b, claimed| {
            fill_to_top(g, claimed.scratch, b.param(1), b.param(2));
            fill_window(g, claimed.scratch, b.param(1), b.param(2));
            b.ret(0);
        });
        let read = g.slot_function("read_word", 1, |b, ScratchSlot { scratch, .. }| {
            let address = b.param(1);
            let (offset, length) = (
                b.var(address - scratch.load(field!(Scratch, window.start))),
                scratch.load(field!(Scratch, window.length)),
            );
            b.if_(offset.ge(length).or((offset + 8).gt(length)), || {
                fill_window(g, scratch, address, address + 8);
                offset.set(address & (LINE - 1));
            });
            scratch.store(field!(Scratch, replay.value), window_word(scratch, offset.get()));
            b.ret(0);
        });
        Self { fill, read }
    }

    /// Reads the word at an address. Emits a return of `failure` if it can't be read.
    pub fn read_or_return<'f>(
        self,
        claimed: ScratchSlot<'f>,
        address: Int<'f>,
        failure: impl IntoInt<'f>,
    ) -> Int<'f> {
        address.builder().ret_if(self.try_read(claimed, address).ne(0), failure);
        claimed.scratch.load(field!(Scratch, replay.value))
    }

    /// Reads the word at an address into `ReplayState::value`. The result is 0 on success.
    pub fn try_read<'f>(self, claimed: ScratchSlot<'f>, address: Int<'f>) -> Int<'f> {
        address.builder().call(self.read, (claimed.slot, address))
    }
}

/// Tries to copy all the stack that the walk is likely to need in one read. Emits a return of 0 if
/// that succeeds.
fn fill_to_top<'f>(g: &Generator<'_>, scratch: Ptr<'f>, start: Int<'f>, end: Int<'f>) {
    let b = scratch.builder();
    let (top, backoff) =
        (scratch.load(field!(Scratch, window.top)), scratch.load(field!(Scratch, window.backoff)));
    let start = line_start(start);
    let length = line_start(top + (LINE - 1)) - start;
    b.block(|attempt| {
        attempt.break_if(length.gt(WINDOW_BYTES).or(top.lt(end)));
        b.if_(backoff.ne(0).unlikely(), || {
            scratch.store(field!(Scratch, window.backoff), backoff - 1);
            attempt.break_();
        });
        b.ret_if(read_window(g, scratch, start, length).eq(0), 0);
        scratch.store(field!(Scratch, window.backoff), BACKOFF_READS);
    });
}

/// Copies from `start` to the end of the page that holds `end`. Emits a return of 1 if that fails.
fn fill_window<'f>(g: &Generator<'_>, scratch: Ptr<'f>, start: Int<'f>, end: Int<'f>) {
    let b = scratch.builder();
    let start = line_start(start);
    let length = ((end - 1) | (PAGE - 1)) + 1 - start;
    b.ret_if(length.gt(WINDOW_BYTES).unlikely(), 1);
    b.ret_if(read_window(g, scratch, start, length).ne(0).unlikely(), 1);
}

/// Copies these bytes into the window. The result is 0 on success; on failure the window is empty.
fn read_window<'f>(
    g: &Generator<'_>,
    scratch: Ptr<'f>,
    start: Int<'f>,
    length: Int<'f>,
) -> Int<'f> {
    let b = scratch.builder();
    let error = b.call(
        Helper::ProbeReadUser,
        (scratch.at(field!(Scratch, bytes)), length, g.untagged(start)),
    );
    scratch.store(field!(Scratch, window.start), start);
    scratch.store(field!(Scratch, window.length), length & !error.sar(63));
    error
}

pub fn line_start(address: Int<'_>) -> Int<'_> {
    address & -(LINE as i64)
}

pub fn window_word<'f>(scratch: Ptr<'f>, offset: Int<'f>) -> Int<'f> {
    scratch.at(field!(Scratch, bytes)).load64(offset & (WINDOW_BYTES - 1))
}
