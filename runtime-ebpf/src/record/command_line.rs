//! Reads the sampled process's command line. A process may rewrite that at any time with plain
//! stores, as a server does to name each of its workers, so it is read at every sample.

use std::mem::size_of;

use ehbpf_ir::{FuncId, Helper, field};

use crate::Map;
use crate::generator::scratch::Scratch;
use crate::generator::{Generator, ScratchSlot};
use crate::kernel::{current_task, member, read_user};
use crate::layout::{Control, PAGE, Piece, kind};
use crate::record::count::{NO_WAKEUP, mix};

/// The longest command line that becomes a root frame.
pub const COMMAND_LINE_BYTES: u32 = PAGE as u32;
/// How far past the arguments a process title is read, when it has overwritten the environment.
const OVERFLOW_BYTES: u32 = 512;
const HASHED_PER_TURN: usize = 64;

#[repr(C)]
pub struct CommandLine {
    /// The hash of the sample's command line, or 0 if that can't be read.
    pub hash: u64,
    /// The hash of the last command line that this slot has sent.
    sent: u64,
}

/// Defines `note_command_line(slot)`, which hashes the command line into `Scratch::command_line`
/// and `SampleHeader::command_line`, and sends its text if that differs from the last one this slot
/// sent. It overwrites the stack window.
///
/// Returns `None` unless stacks are grouped by command line.
pub fn define_note(g: &Generator<'_>) -> Option<FuncId> {
    g.config.by_command_line.then(|| {
        g.slot_function("note_command_line", 0, |b, claimed @ ScratchSlot { slot, scratch }| {
            scratch.store(field!(Scratch, command_line.hash), 0);
            scratch.store(field!(Scratch, sample.command_line), 0);
            scratch.store(field!(Scratch, window.length), 0);
            let memory = g.follow(current_task(b), [member!(task_mm)]);
            let start = g.follow(memory, [member!(mm_arguments_start)]);
            let arguments = g.follow(memory, [member!(mm_arguments_end)]) - start;
            b.ret_if(start.eq(0).or(arguments.slt(1)), 0);

            let length = b.var(arguments);
            // The arguments end in a NUL unless a longer title has been written over them.
            b.if_(read_user(start + arguments - 1).any_bits(0xff), || {
                let rest = g.follow(memory, [member!(mm_environment_end)]) - start - arguments;
                length.set(length + b.select(rest.lt(OVERFLOW_BYTES), rest, OVERFLOW_BYTES));
            });
            let capped = b.select(length.lt(COMMAND_LINE_BYTES), length, COMMAND_LINE_BYTES);
            let length = ((capped - 1) & (COMMAND_LINE_BYTES - 1)) + 1;
            let bytes = scratch.at(field!(Scratch, bytes));
            (bytes + (length & -8)).zero(HASHED_PER_TURN + 8);
            b.ret_if(b.call(Helper::ProbeReadUser, (bytes, length, start)).ne(0), 0);

            let hash = field!(Scratch, command_line.hash);
            scratch.store(hash, mix(g.control(b).load(field!(Control, seed)), length));
            scratch.store(field!(Scratch, scan.next), 0);
            scratch.store(field!(Scratch, scan.end), length);
            let turns = COMMAND_LINE_BYTES / HASHED_PER_TURN as u32;
            g.repeat("hash_command_line", turns, claimed, |b, ScratchSlot { scratch, .. }| {
                let next = scratch.load(field!(Scratch, scan.next));
                b.ret_if(next.ge(scratch.load(field!(Scratch, scan.end))), 1);
                let words = scratch.at(field!(Scratch, bytes)) + (next & (PAGE - HASHED_PER_TURN));
                let offsets = (0..HASHED_PER_TURN).step_by(8);
                let all = offsets.fold(scratch.load(hash), |all, at| mix(all, words.load64(at)));
                scratch.store(hash, all | 1);
                scratch.store(field!(Scratch, scan.next), next + HASHED_PER_TURN);
                b.ret(0);
            });

            let hash = scratch.load(hash);
            scratch.store(field!(Scratch, sample.command_line), hash);
            b.ret_if(hash.eq(scratch.load(field!(Scratch, command_line.sent))), 0);
            scratch.store(field!(Scratch, piece.kind), kind::COMMAND_LINE);
            scratch.store(field!(Scratch, piece.slot), slot);
            scratch.store(field!(Scratch, piece.time), hash.low32());
            scratch.store(field!(Scratch, piece.address), arguments);
            let (piece, bytes) = (scratch.at(field!(Scratch, piece)), length + size_of::<Piece>());
            let bytes_since_wakeup = field!(Scratch, bytes_since_wakeup);
            scratch.store(bytes_since_wakeup, scratch.load(bytes_since_wakeup) + bytes);
            let error = b.call(Helper::RingbufOutput, (g.map(Map::Ring), piece, bytes, NO_WAKEUP));
            b.if_(error.eq(0), || scratch.store(field!(Scratch, command_line.sent), hash));
            b.ret(0);
        })
    })
}
