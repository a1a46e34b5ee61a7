//! Walks in user space the stacks that BPF couldn't, as soon as their tables are compiled.

use ehbpf_compiler::{Code, Incomplete, Outcome, Walker};
use ehbpf_runtime::layout::PAGE;
use foldhash::HashSet;

use super::jit::JitProcess;
use super::live_code::{KeptPages, SampledCode};
use super::{Event, StackOrigin, Tracker, WalkedStack};
use crate::binary::Lease;
use crate::maps::{Snapshot, ThreadContext};
use crate::process::{AddressSpace, MappedCode, RuntimeAddress};

/// The most memory for snapshots that wait for a table.
const MAX_WAITING_BYTES: usize = 256 << 20;

pub struct Snapshots {
    walker: Walker,
    waiting: Vec<Waiting>,
    waiting_bytes: usize,
}

/// A snapshot, with the stack that it is to complete.
struct Waiting {
    snapshot: Box<Snapshot>,
    stack: WalkedStack,
    /// This is `None` until the snapshot has had to wait.
    code: Option<KeptPages>,
}

impl Snapshots {
    pub fn new(max_depth: u32) -> Self {
        Self { walker: Walker::new(max_depth as usize), waiting: Vec::new(), waiting_bytes: 0 }
    }

    /// Returns the processes that have a snapshot waiting for a table.
    pub fn waiting_pids(&self) -> HashSet<u32> {
        self.waiting.iter().map(|waiting| waiting.snapshot.sample.pid).collect()
    }
}

impl Tracker {
    /// Fills in a stack's user frames, from a thread's registers and the words that `read` gives.
    /// If the walk ends at a binary that isn't compiled yet, returns that binary.
    pub(super) fn walk(
        &mut self,
        stack: &mut WalkedStack,
        context: &ThreadContext,
        snapshot: Option<(&Snapshot, &KeptPages)>,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Option<Lease> {
        let (space, sample) = (&stack.space, &stack.sample);
        let code_at = |address| match space.find(RuntimeAddress(address)).map(|it| &it.code) {
            None => Code::Unknown,
            Some(MappedCode::Jit) => Code::Jit,
            Some(MappedCode::Binary { binary, bias }) => match binary.compiled() {
                Some(Ok(artifact)) => Code::Table { table: artifact.table(), bias: bias.0 },
                Some(Err(_)) => Code::Unusable,
                None => Code::NotReady,
            },
        };
        let read = |address| Some(context.returns.undo(read(address)?, address));
        let JitProcess { rules, pages, .. } = self.jits.of(sample.pid);
        let mut code = SampledCode { tid: sample.tid, space, pages, snapshot };
        let walker = &mut self.snapshots.walker;
        let walked = walker.walk_with(&context.registers, read, code_at, Some((rules, &mut code)));
        stack.user = walked.frames.iter().map(|it| RuntimeAddress(it.lookup_address())).collect();
        stack.incomplete = match walked.outcome {
            Outcome::Whole => None,
            Outcome::Incomplete(reason) => Some(reason),
        };
        stack.outermost_binary().filter(|_| stack.incomplete == Some(Incomplete::NotReady)).cloned()
    }

    /// Like [`Self::walk`], but reads only the snapshot. The live stack has changed since, so a
    /// walk that leaves the snapshot ends there.
    fn walk_snapshot(&mut self, Waiting { snapshot, stack, code }: &mut Waiting) -> Option<Lease> {
        let none = KeptPages::default();
        let kept = Some((&**snapshot, code.as_ref().unwrap_or(&none)));
        let uncompiled = self.walk(stack, &snapshot.context, kept, |at| snapshot.read(at));
        // If none of the stack could be read, a larger snapshot would not have helped.
        if stack.incomplete == Some(Incomplete::UnreadableStack) && snapshot.has_stack() {
            stack.incomplete = Some(Incomplete::SnapshotCut);
        }
        uncompiled
    }

    /// Returns how many snapshots wait for a table.
    pub fn waiting_snapshots(&self) -> usize {
        self.snapshots.waiting.len()
    }

    /// Returns the stacks of the waiting snapshots, as far as they can be walked now.
    pub fn abandon_snapshots(&mut self) -> Vec<Event> {
        self.snapshots.waiting_bytes = MAX_WAITING_BYTES;
        for waiting in std::mem::take(&mut self.snapshots.waiting) {
            self.finish_or_wait(waiting);
        }
        self.snapshots.waiting_bytes = 0;
        std::mem::take(&mut self.events)
    }

    /// Walks the waiting snapshots again, now that more binaries are compiled.
    pub(super) fn retry_snapshots(&mut self) {
        self.snapshots.waiting_bytes = 0;
        for waiting in std::mem::take(&mut self.snapshots.waiting) {
            self.finish_or_wait(waiting);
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
            let stack = WalkedStack { space: space.unwrap_or_default(), ..stack };
            self.finish_or_wait(Waiting { snapshot, stack, code: None });
        } else if let Some(space) = space {
            let stack = WalkedStack { origin: StackOrigin::CrossCheck, space, ..stack };
            let mut checked = Waiting { snapshot, stack, code: None };
            self.walk_snapshot(&mut checked);
            if checked.stack.incomplete != Some(Incomplete::SnapshotCut) {
                self.emit(checked.stack);
            }
        }
    }

    fn finish_or_wait(&mut self, mut waiting: Waiting) {
        let uncompiled = self.walk_snapshot(&mut waiting);
        let Waiting { snapshot, stack, code } = &mut waiting;
        // The last binary is requested even if it is unusable. BPF is then told so, and sends no
        // more snapshots for it.
        stack.outermost_binary().into_iter().for_each(|binary| self.compiler.request(binary));
        if uncompiled.is_some() && self.snapshots.waiting_bytes < MAX_WAITING_BYTES {
            stack.user = Vec::new();
            let code = code.get_or_insert_with(|| self.jits.keep_pages(snapshot, &stack.space));
            // Snapshots share most of their pages, so a tenth of each is charged.
            self.snapshots.waiting_bytes +=
                snapshot.bytes() + size_of_val(&stack.kernel[..]) + code.len() * PAGE / 10;
            self.snapshots.waiting.push(waiting);
        } else {
            self.emit(waiting.stack);
        }
    }
}
