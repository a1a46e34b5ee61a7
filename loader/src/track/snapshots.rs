//! Walks in user space the stacks that BPF couldn't, as soon as their tables are compiled.

use ehbpf_compiler::{Code, Incomplete, Outcome, Walker};
use foldhash::HashSet;

use super::{Event, StackOrigin, Tracker, WalkedStack};
use crate::binary::Lease;
use crate::maps::{Snapshot, ThreadContext};
use crate::process::{AddressSpace, MappedCode, RuntimeAddress};

/// The most memory for snapshots that wait for a table.
const MAX_WAITING_BYTES: usize = 256 << 20;

pub struct Snapshots {
    walker: Walker,
    /// Each snapshot that waits for a table, with the stack that it is to complete.
    waiting: Vec<(Box<Snapshot>, WalkedStack)>,
    waiting_bytes: usize,
}

impl Snapshots {
    pub fn new(max_depth: u32) -> Self {
        Self { walker: Walker::new(max_depth as usize), waiting: Vec::new(), waiting_bytes: 0 }
    }

    /// Returns the processes that have a snapshot waiting for a table.
    pub fn waiting_pids(&self) -> HashSet<u32> {
        self.waiting.iter().map(|(snapshot, _)| snapshot.sample.pid).collect()
    }

    /// Fills in a stack's user frames, from a thread's registers and the words that `read` gives.
    /// If the walk ends at a binary that isn't compiled yet, returns that binary.
    pub fn walk(
        &mut self,
        stack: &mut WalkedStack,
        context: &ThreadContext,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Lease> {
        let mut uncompiled = None;
        let code_at = |address| match stack.space.find(RuntimeAddress(address)).map(|it| &it.code) {
            None => Code::Unknown,
            Some(MappedCode::Jit) => Code::Jit,
            Some(MappedCode::Binary { binary, bias }) => match binary.compiled() {
                Some(Ok(artifact)) => Code::Table { table: artifact.table(), bias: bias.0 },
                Some(Err(_)) => Code::Unusable,
                None => {
                    uncompiled = Some(binary.clone());
                    Code::NotReady
                }
            },
        };
        let read = |address| Some(context.returns.undo(read(address)?, address));
        let walked = self.walker.walk(&context.registers, read, code_at);
        stack.user = walked.frames.iter().map(|it| RuntimeAddress(it.lookup_address())).collect();
        stack.incomplete = match walked.outcome {
            Outcome::Whole => None,
            Outcome::Incomplete(reason) => Some(reason),
        };
        uncompiled
    }

    /// Like [`Self::walk`], but reads only the snapshot. The live stack has changed since, so a
    /// walk that leaves the snapshot ends there.
    fn walk_snapshot(&mut self, stack: &mut WalkedStack, snapshot: &Snapshot) -> Option<Lease> {
        let uncompiled = self.walk(stack, &snapshot.context, |address| snapshot.read(address));
        // If none of the stack could be read, a larger snapshot would not have helped.
        if stack.incomplete == Some(Incomplete::UnreadableStack) && snapshot.has_stack() {
            stack.incomplete = Some(Incomplete::SnapshotCut);
        }
        uncompiled
    }
}

impl Tracker {
    /// Returns how many snapshots wait for a table.
    pub fn waiting_snapshots(&self) -> usize {
        self.snapshots.waiting.len()
    }

    /// Returns the stacks of the waiting snapshots, as far as they can be walked now.
    pub fn abandon_snapshots(&mut self) -> Vec<Event> {
        self.snapshots.waiting_bytes = MAX_WAITING_BYTES;
        for (snapshot, stack) in std::mem::take(&mut self.snapshots.waiting) {
            self.finish_or_wait(snapshot, stack);
        }
        self.snapshots.waiting_bytes = 0;
        std::mem::take(&mut self.events)
    }

    /// Walks the waiting snapshots again, now that more binaries are compiled.
    pub(super) fn retry_snapshots(&mut self) {
        self.snapshots.waiting_bytes = 0;
        for (snapshot, stack) in std::mem::take(&mut self.snapshots.waiting) {
            self.finish_or_wait(snapshot, stack);
        }
    }

    /// Walks a snapshot, or queues it until its tables are compiled. `space` is `None` if the
    /// mappings of the snapshot's moment aren't known.
    pub(super) fn apply_snapshot(
        &mut self,
        mut snapshot: Box<Snapshot>,
        space: Option<AddressSpace>,
    ) {
        let kernel = std::mem::take(&mut snapshot.kernel);
        let stack = self.new_stack(StackOrigin::Snapshot, snapshot.sample, kernel);
        if snapshot.sample.status == Incomplete::NotReady as u8 {
            self.finish_or_wait(
                snapshot,
                WalkedStack { space: space.unwrap_or_default(), ..stack },
            );
        } else if let Some(space) = space {
            let mut stack = WalkedStack { origin: StackOrigin::CrossCheck, space, ..stack };
            self.snapshots.walk_snapshot(&mut stack, &snapshot);
            if stack.incomplete != Some(Incomplete::SnapshotCut) {
                self.emit(stack);
            }
        }
    }

    fn finish_or_wait(&mut self, snapshot: Box<Snapshot>, mut stack: WalkedStack) {
        let uncompiled = self.snapshots.walk_snapshot(&mut stack, &snapshot);
        // The last binary is requested even if it is unusable. BPF is then told so, and sends no
        // more snapshots for it.
        for binary in uncompiled.iter().chain(stack.outermost_binary()) {
            self.compiler.request(binary);
        }
        if uncompiled.is_some() && self.snapshots.waiting_bytes < MAX_WAITING_BYTES {
            stack.user = Vec::new();
            self.snapshots.waiting_bytes += snapshot.bytes() + size_of_val(&stack.kernel[..]);
            self.snapshots.waiting.push((snapshot, stack));
        } else {
            self.emit(stack);
        }
    }
}
