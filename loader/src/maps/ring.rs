//! Reads the BPF ring buffer and the queues beside it: new stacks, snapshots and notices.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use ehbpf_runtime::layout::{
    CodePiece, Notice, PendingReturn, Piece, SampleHeader, UserRegisters, kind,
};
use ehbpf_runtime::{Config, Map};
use foldhash::HashMap;
use zerocopy::FromBytes;

use super::Maps;
use super::queues::StackQueues;
use super::snapshot::{ReplacedReturns, Snapshot, ThreadContext};
use crate::process::RuntimeAddress;
use crate::process::procfs::join_arguments;

pub enum Message {
    /// A sample, with its process's command line if BPF was asked for those and could read it.
    Sampled(Sampled, Option<Arc<[u8]>>),
    Remap(Notice),
    Hotplug(Notice),
    Code(CodePiece, Vec<u8>),
}

/// What a runtime's program has added to a sample.
#[derive(Default)]
pub struct RuntimeWords {
    /// The stack pointer of each native frame.
    pub stack_pointers: Vec<u64>,
    pub links: Vec<u64>,
}

pub enum Sampled {
    /// A stack that BPF has walked. Frames are innermost first.
    Stack {
        sample: SampleHeader,
        user: Vec<RuntimeAddress>,
        runtime: RuntimeWords,
        kernel: Vec<RuntimeAddress>,
    },
    Repeat(SampleHeader),
    /// A weight to add to a stack or snapshot that was sent earlier.
    Credit(SampleHeader),
    Snapshot(Box<Snapshot>),
    /// A new thread, which waits for its first CPU and has no stack yet.
    Birth(SampleHeader),
}

impl Message {
    pub fn time(&self) -> u64 {
        match self {
            Self::Sampled(sampled, _) => sampled.sample().time,
            Self::Remap(notice) | Self::Hotplug(notice) => notice.time,
            Self::Code(piece, _) => piece.time,
        }
    }
}

impl Sampled {
    pub fn sample(&self) -> &SampleHeader {
        match self {
            Self::Stack { sample, .. }
            | Self::Repeat(sample)
            | Self::Credit(sample)
            | Self::Birth(sample) => sample,
            Self::Snapshot(snapshot) => &snapshot.sample,
        }
    }
}

pub struct BpfRing {
    ring: RingBuf<MapData>,
    queues: Option<StackQueues>,
    slots: HashMap<u32, SlotState>,
    /// Whether BPF has announced records of perf's since this was last cleared.
    pub has_news: bool,
    pub bytes_read: u64,
}

/// The records that one slot of BPF's scratch space has sent ahead of its next sample.
#[derive(Default)]
struct SlotState {
    pieces: Pieces,
    /// The hash and the text of the last command line. BPF sends one only when it differs from the
    /// slot's last.
    command_line: Option<(u32, Arc<[u8]>)>,
}

/// The parts of a snapshot that have arrived so far.
#[derive(Default)]
struct Pieces {
    time: u64,
    memory: Vec<(u64, Vec<u8>)>,
    returns: ReplacedReturns,
    links: Vec<u64>,
}

impl BpfRing {
    pub fn new(maps: &Maps, config: &Config) -> Result<Self> {
        let (ring, queues) = (maps.typed(Map::Ring)?, StackQueues::new(maps, config)?);
        Ok(Self { ring, queues, slots: HashMap::default(), has_news: false, bytes_read: 0 })
    }

    /// Returns the waiting messages. It stops a little past the time `horizon`, since BPF may never
    /// stop sending.
    pub fn drain(&mut self, horizon: u64) -> Vec<Message> {
        const SLACK_NS: u64 = 10_000_000;
        let mut messages = Vec::new();
        while messages
            .last()
            .is_none_or(|last: &Message| last.time() < horizon.saturating_add(SLACK_NS))
        {
            let Some(record) = self.ring.next() else {
                break;
            };
            self.bytes_read += record.len() as u64;
            self.has_news |= record.starts_with(&kind::NEWS.to_ne_bytes());
            messages.extend(parse(&record, &mut self.slots));
        }
        if let Some(queues) = &self.queues {
            self.bytes_read += queues.drain(|stack| messages.push(Message::Sampled(stack, None)));
        }
        messages
    }
}

impl AsFd for BpfRing {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn parse(record: &[u8], slots: &mut HashMap<u32, SlotState>) -> Option<Message> {
    let addresses = |bytes: &[u8]| {
        bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes)
            .map(RuntimeAddress)
            .collect::<Vec<_>>()
    };
    let notice = || Some(Notice::read_from_prefix(record).ok()?.0);
    let sampled = match u32::read_from_prefix(record).ok()?.0 {
        kind::STACK => {
            let (sample, frames) = SampleHeader::read_from_prefix(record).ok()?;
            let (user, kernel) = frames.split_at_checked(sample.user_frames as usize * 8)?;
            let (user, runtime) = split_user_words(&sample, user)?;
            Sampled::Stack { sample, user: addresses(user), runtime, kernel: addresses(kernel) }
        }
        kind::RUNTIME => {
            let (sample, words) = SampleHeader::read_from_prefix(record).ok()?;
            let links = split_user_words(&sample, words)?.1.links;
            slots.entry(sample.slot).or_default().pieces =
                Pieces { time: sample.time, links, ..Pieces::default() };
            return None;
        }
        kind::CODE => {
            let (piece, bytes) = CodePiece::read_from_prefix(record).ok()?;
            return Some(Message::Code(piece, bytes.to_vec()));
        }
        kind::REPEAT => Sampled::Repeat(SampleHeader::read_from_prefix(record).ok()?.0),
        kind::CREDIT => Sampled::Credit(SampleHeader::read_from_prefix(record).ok()?.0),
        kind::BIRTH => Sampled::Birth(SampleHeader::read_from_prefix(record).ok()?.0),
        kind::COMMAND_LINE => {
            let (piece, memory) = Piece::read_from_prefix(record).ok()?;
            let text = command_line(memory, piece.address as usize);
            slots.entry(piece.slot).or_default().command_line =
                text.map(|text| (piece.time as u32, text));
            return None;
        }
        kind::PIECE | kind::RETURNS => {
            let (piece, bytes) = Piece::read_from_prefix(record).ok()?;
            let pieces = &mut slots.entry(piece.slot).or_default().pieces;
            if pieces.time != piece.time {
                // The previous snapshot's final record didn't fit in the ring, so its pieces are
                // dropped.
                *pieces = Pieces { time: piece.time, ..Pieces::default() };
            }
            if piece.kind == kind::PIECE {
                pieces.memory.push((piece.address, bytes.to_vec()));
            } else {
                let pending = bytes
                    .chunks(size_of::<PendingReturn>())
                    .flat_map(PendingReturn::read_from_bytes);
                pieces.returns =
                    ReplacedReturns { trampoline: piece.address, pending: pending.collect() };
            }
            return None;
        }
        kind::SNAPSHOT => {
            let (sample, rest) = SampleHeader::read_from_prefix(record).ok()?;
            let (registers, kernel) = UserRegisters::read_from_prefix(rest).ok()?;
            let pieces = slots
                .get_mut(&sample.slot)
                .map(|slot| std::mem::take(&mut slot.pieces))
                .filter(|pieces| pieces.time == sample.time)
                .unwrap_or_default();
            let context = ThreadContext::new(registers, pieces.returns);
            let mut snapshot = Snapshot::new(sample, context, addresses(kernel), pieces.memory);
            snapshot.links = pieces.links;
            Sampled::Snapshot(Box::new(snapshot))
        }
        kind::REMAP => return notice().map(Message::Remap),
        kind::HOTPLUG => return notice().map(Message::Hotplug),
        _ => return None,
    };
    let sample = sampled.sample();
    let sent = slots.get(&sample.slot).and_then(|slot| slot.command_line.as_ref());
    let text = sent.filter(|(hash, _)| *hash == sample.command_line).map(|(_, text)| text.clone());
    Some(Message::Sampled(sampled, text))
}

/// Divides the words before a sample's kernel frames into its native frames and the rest.
fn split_user_words<'a>(
    sample: &SampleHeader,
    bytes: &'a [u8],
) -> Option<(&'a [u8], RuntimeWords)> {
    if sample.runtime_words == 0 {
        return Some((bytes, RuntimeWords::default()));
    }
    let words =
        |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    let (frames, rest) =
        bytes.split_at(bytes.len().checked_sub(sample.runtime_words as usize * 8)?);
    let (stack_pointers, links) = rest.split_at_checked(frames.len())?;
    Some((frames, RuntimeWords { stack_pointers: words(stack_pointers), links: words(links) }))
}

/// Returns the command line that `/proc` would show for this memory, which begins with `length`
/// bytes of arguments.
fn command_line(memory: &[u8], length: usize) -> Option<Arc<[u8]>> {
    // A process title that is longer than the arguments has overwritten their last NUL, and ends at
    // the next NUL.
    let is_title = memory.len() > length;
    join_arguments(if is_title { memory.split(|&byte| byte == 0).next()? } else { memory })
}
