//! Reads the target's stack. One read of user memory costs as much as the arithmetic for ten
//! frames, so each read copies the rest of its page into a window that later frames share.

use ehbpf_ir::{FuncId, Helper, Int, IntoInt, Ptr, field};

use crate::generator::scratch::{LINE, Scratch, WINDOW_BYTES};
use crate::generator::{Cpu, Generator};
use crate::layout::PAGE;

/// A failed read takes a page fault, so after a speculative read fails, this many are skipped.
const WARY_READS: u32 = 64;

/// The BPF functions that read the stack. Both return 0, or nonzero if the memory can't be read.
#[derive(Clone, Copy)]
pub struct Memory {
    /// `fill_window(slot, start, end)` makes the window begin at `start`'s cache line and reach at
    /// least to `end`.
    pub fill: FuncId,
    /// `read_word(slot, address)` puts the word at `address` in `Replay::value`.
    read: FuncId,
}

impl Memory {
    pub fn define(g: &Generator<'_>) -> Self {
        let fill = g.on_cpu("fill_window", 2, |b, cpu| {
            fill_to_top(g, cpu.scratch, b.param(1), b.param(2));
            fill_window(g, cpu.scratch, b.param(1), b.param(2));
            b.ret(0);
        });
        let read = g.on_cpu("read_word", 1, |b, Cpu { scratch, .. }| {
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
    pub fn read_or<'f>(self, cpu: Cpu<'f>, address: Int<'f>, failure: impl IntoInt<'f>) -> Int<'f> {
        address.builder().ret_if(self.try_read(cpu, address).ne(0), failure);
        cpu.scratch.load(field!(Scratch, replay.value))
    }

    /// Reads the word at an address into `Replay::value`. The result is 0 on success.
    pub fn try_read<'f>(self, cpu: Cpu<'f>, address: Int<'f>) -> Int<'f> {
        address.builder().call(self.read, (cpu.slot, address))
    }
}

/// Tries to copy all the stack that the walk is likely to need in one read. Emits a return of 0 if
/// that succeeds.
fn fill_to_top<'f>(g: &Generator<'_>, scratch: Ptr<'f>, start: Int<'f>, end: Int<'f>) {
    let b = scratch.builder();
    let (top, wariness) =
        (scratch.load(field!(Scratch, window.top)), scratch.load(field!(Scratch, window.wariness)));
    let start = line_start(start);
    let length = line_start(top + (LINE - 1)) - start;
    b.block(|attempt| {
        attempt.break_if(length.gt(WINDOW_BYTES).or(top.lt(end)));
        b.if_(wariness.ne(0).unlikely(), || {
            scratch.store(field!(Scratch, window.wariness), wariness - 1);
            attempt.break_();
        });
        b.ret_if(read_window(g, scratch, start, length).eq(0), 0);
        scratch.store(field!(Scratch, window.wariness), WARY_READS);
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
