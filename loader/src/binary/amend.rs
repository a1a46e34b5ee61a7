//! Amends tables on other threads, while they are in use.

use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ehbpf_compiler::amend::{Amender, give_up};
use ehbpf_compiler::layout::RuleKind;
use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{Artifact, Table};
use ehbpf_elf::ElfAddress;
use foldhash::{HashMap, HashSet};

use super::contents::SharedContents;
use super::{BinaryId, Lease, TargetBinary};
use crate::host::sys::monotonic_ns;

/// Each amendment builds the whole table again. So the next waits this many times as long as the last
/// took, but at most [`MAX_PAUSE`], and takes all that has been asked for meanwhile.
const PAUSE_FACTOR: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_millis(250);

pub struct Amendments {
    by_binary: HashMap<BinaryId, Amended>,
    finished: (Sender<Finished>, Receiver<Finished>),
    wake: Arc<OwnedFd>,
}

struct Amended {
    artifact: Arc<Artifact>,
    /// When the last repair took effect, and the artifact before it.
    before_repair: Option<(u64, Arc<Artifact>)>,
    requests: Arc<Mutex<Requests>>,
    /// This is `None` while a thread has it.
    amender: Option<Amender>,
    next_start: Instant,
}

#[derive(Default)]
struct Requests {
    addresses: HashSet<u64>,
    repairs: Rows,
}

struct Finished {
    amendment: Amendment,
    amender: Amender,
    artifact: Option<Artifact>,
    took: Duration,
}

/// A binary whose table has changed.
pub struct Amendment {
    pub binary: Lease,
    /// Whether rules have been replaced, and not just added.
    pub is_repair: bool,
}

impl Amendments {
    /// `wake` is an eventfd, which is signalled when [`Self::take_finished`] has something to return.
    pub(super) fn new(wake: Arc<OwnedFd>) -> Self {
        Self { by_binary: HashMap::default(), finished: channel(), wake }
    }

    /// Returns a compiled binary's artifact, with its amendments so far.
    pub fn artifact<'a>(&'a self, binary: &'a TargetBinary) -> Option<&'a Arc<Artifact>> {
        let amended = self.by_binary.get(&binary.id).map(|amended| &amended.artifact);
        amended.or_else(|| binary.compiled()?.as_ref().ok())
    }

    pub fn table<'a>(&'a self, binary: &'a TargetBinary) -> Option<&'a Table> {
        Some(self.artifact(binary)?.table())
    }

    /// Returns the table that BPF may have walked a stack by at `time`.
    pub fn table_at<'a>(&'a self, binary: &'a TargetBinary, time: u64) -> Option<&'a Table> {
        match self.by_binary.get(&binary.id).and_then(|amended| amended.before_repair.as_ref()) {
            Some((until, artifact)) if time <= *until => Some(artifact.table()),
            _ => self.table(binary),
        }
    }

    /// Notes that BPF no longer uses the rules that the last repair has replaced.
    pub fn note_repair_in_effect(&mut self, binary: BinaryId) {
        let before = self.by_binary.get_mut(&binary).and_then(|it| it.before_repair.as_mut());
        before.into_iter().for_each(|(until, _)| *until = monotonic_ns());
    }

    /// Has the code around those of `addresses` analysed whose rules are pending.
    pub fn request_analysis(
        &mut self,
        binary: &Lease,
        addresses: impl Iterator<Item = ElfAddress>,
    ) {
        let Some(table) = self.table(binary) else { return };
        let pending = addresses.map(|it| it.0).filter(|&it| is_pending(table, it));
        let pending = Vec::from_iter(pending);
        if !pending.is_empty() {
            self.request(binary, |requests| requests.addresses.extend(pending));
        }
    }

    pub fn request_repair(&mut self, binary: &Lease, repairs: &Rows) {
        self.request(binary, |requests| requests.repairs.overlay(repairs));
    }

    pub fn is_amended(&self, binary: BinaryId) -> bool {
        self.by_binary.contains_key(&binary)
    }

    pub fn is_amending(&self, binary: BinaryId) -> bool {
        self.by_binary.get(&binary).is_some_and(|amended| amended.amender.is_none())
    }

    fn request(&mut self, binary: &Lease, add: impl FnOnce(&mut Requests)) {
        let Some(Ok(artifact)) = binary.compiled() else { return };
        let amended = self.by_binary.entry(binary.id).or_insert_with(|| Amended {
            artifact: artifact.clone(),
            before_repair: None,
            requests: Arc::default(),
            amender: Some(Amender::default()),
            next_start: Instant::now(),
        });
        add(&mut amended.requests.lock().unwrap_or_else(PoisonError::into_inner));
        self.start(binary);
    }

    /// Starts a thread for a binary's requests, unless it has none or one is running.
    fn start(&mut self, binary: &Lease) {
        let Some(amended) = self.by_binary.get_mut(&binary.id) else { return };
        let has_requests = {
            let mut requests = amended.requests.lock().unwrap_or_else(PoisonError::into_inner);
            if amended.amender.is_some() {
                requests.addresses.retain(|&it| is_pending(amended.artifact.table(), it));
            }
            !requests.addresses.is_empty() || !requests.repairs.rows().is_empty()
        };
        let Some(amender) = amended.amender.take_if(|_| has_requests) else { return };
        let job = Job {
            binary: binary.clone(),
            artifact: amended.artifact.clone(),
            requests: amended.requests.clone(),
            start: amended.next_start,
            amender,
        };
        let (finished, wake) = (self.finished.0.clone(), self.wake.clone());
        // A thread that fails to start drops its closure, so the job is passed in a shared cell.
        let job = Arc::new(Mutex::new(Some(job)));
        let work = move || {
            let job = job.lock().unwrap_or_else(PoisonError::into_inner).take();
            // These fail only if the recording is over.
            job.into_iter().for_each(|job| drop(finished.send(job.run())));
            let _ = rustix::io::write(&wake, &1u64.to_ne_bytes());
        };
        if std::thread::Builder::new().name("ehbpf-amend".to_owned()).spawn(work.clone()).is_err() {
            work();
        }
    }

    /// Returns the binaries that have been amended since the last call.
    pub fn take_finished(&mut self) -> Vec<Amendment> {
        let mut amendments = Vec::new();
        while let Ok(Finished { amendment, amender, artifact, took }) = self.finished.1.try_recv() {
            let Some(amended) = self.by_binary.get_mut(&amendment.binary.id) else { continue };
            if let Some(artifact) = artifact {
                let old = std::mem::replace(&mut amended.artifact, Arc::new(artifact));
                if amendment.is_repair {
                    amended.before_repair = Some((u64::MAX, old));
                }
            }
            amended.amender = Some(amender);
            amended.next_start = Instant::now() + (PAUSE_FACTOR * took).min(MAX_PAUSE);
            self.start(&amendment.binary);
            amendments.push(amendment);
        }
        amendments
    }

    pub(super) fn forget(&mut self, binary: BinaryId) {
        self.by_binary.remove(&binary);
    }
}

fn is_pending(table: &Table, address: u64) -> bool {
    table.word_at(address).kind() == RuleKind::Pending
}

struct Job {
    binary: Lease,
    artifact: Arc<Artifact>,
    requests: Arc<Mutex<Requests>>,
    start: Instant,
    amender: Amender,
}

impl Job {
    fn run(self) -> Finished {
        let Self { binary, artifact, requests, start, mut amender } = self;
        std::thread::sleep(start.saturating_duration_since(Instant::now()));
        let started = Instant::now();
        let Requests { addresses, repairs } =
            std::mem::take(&mut *requests.lock().unwrap_or_else(PoisonError::into_inner));
        let mut addresses = Vec::from_iter(addresses);
        addresses.sort_unstable();
        let amended = binary.contents.clone().and_then(|contents| {
            let elf = SharedContents(contents.clone());
            let amend = AssertUnwindSafe(|| amender.amend(&elf, &artifact, &addresses, &repairs));
            catch_unwind(amend).ok()?.ok().filter(|_| contents.is_intact())
        });
        // Stacks wait for as long as their rules are pending, so a failure must end that.
        let artifact = amended.or_else(|| give_up(&artifact).ok());
        let amendment = Amendment { binary, is_repair: !repairs.rows().is_empty() };
        Finished { amendment, amender, artifact, took: started.elapsed() }
    }
}
