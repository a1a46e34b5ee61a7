//! Compiles binaries on other threads, so that neither sampling nor a small binary waits for a
//! large one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};

use anyhow::Result;
use ehbpf_compiler::{Analysis, Arch, Artifact, amend};
use ehbpf_symbolize::Options;
use foldhash::{HashMap, HashSet};
use rustix::event::{EventfdFlags, eventfd};

use super::cache::ArtifactCache;
use super::{Amendments, BinaryContents, BinaryId, Lease, LoadPolicy, TargetBinary};

/// A file this large may take a second to compile. Large and small files have separate threads.
const LARGE_BYTES: u64 = 8 << 20;
const SMALL_THREADS: usize = 2;

type Finished = (Lease, Result<Artifact, String>);

pub struct Compiler {
    pub amendments: Amendments,
    analysis: Analysis,
    cache: Arc<ArtifactCache>,
    /// Where to look for a debug file with `.debug_frame`. It has no debuginfod client, so that a
    /// table never waits for a server.
    debug_files: Options,
    large_threads: usize,
    requested: HashSet<BinaryId>,
    waiting: Vec<Lease>,
    running: Vec<Lease>,
    finished: (Sender<Finished>, Receiver<Finished>),
    wake: Arc<OwnedFd>,
    /// The live artifacts, keyed by the size of their tables. Identical ones are shared, since each
    /// container has its own copy of the same library.
    artifacts: HashMap<usize, Vec<Weak<Artifact>>>,
}

impl Compiler {
    pub fn new(
        load_policy: LoadPolicy,
        analysis: Analysis,
        cache: Arc<ArtifactCache>,
        debug_dirs: &[PathBuf],
    ) -> Result<Self> {
        let mut debug_files = Options::default();
        debug_files.debug_dirs = debug_dirs.into();
        let wake = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self {
            amendments: Amendments::new(wake.clone()),
            analysis,
            cache,
            debug_files,
            large_threads: load_policy.large_compiles(),
            requested: HashSet::default(),
            waiting: Vec::new(),
            running: Vec::new(),
            finished: channel(),
            wake,
            artifacts: HashMap::default(),
        })
    }

    /// Compiles a binary in the background, unless it has been requested before.
    pub fn request(&mut self, binary: &Lease) {
        if self.requested.insert(binary.id) {
            self.waiting.push(binary.clone());
            self.start_some();
        }
    }

    /// Returns the binaries whose compile has ended since the last call, in success or failure.
    pub fn take_finished(&mut self) -> Vec<Lease> {
        // This resets the eventfd. The read fails if nothing has finished.
        let _ = rustix::io::read(&self.wake, &mut [0; 8]);
        let mut binaries = Vec::new();
        while let Ok((binary, result)) = self.finished.1.try_recv() {
            self.running.retain(|running| running.id != binary.id);
            binary.compiled.get_or_init(|| result.map(|artifact| self.share(artifact)));
            binaries.push(binary);
        }
        self.start_some();
        binaries
    }

    pub fn is_idle(&self) -> bool {
        self.unfinished() == 0
    }

    /// Returns how many binaries are being compiled, or wait their turn.
    pub fn unfinished(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// Returns a descriptor that is readable when a compile or an amendment has finished.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }

    pub fn forget(&mut self, binaries: &[BinaryId]) {
        for binary in binaries {
            self.requested.remove(binary);
            self.amendments.forget(*binary);
        }
        self.artifacts.retain(|_, same_size| {
            same_size.retain(|artifact| artifact.upgrade().is_some());
            !same_size.is_empty()
        });
    }

    fn share(&mut self, artifact: Artifact) -> Arc<Artifact> {
        let same_size = self.artifacts.entry(artifact.table().as_bytes().len()).or_default();
        same_size
            .iter()
            .filter_map(Weak::upgrade)
            .find(|known| known.table() == artifact.table())
            .unwrap_or_else(|| {
                let artifact = Arc::new(artifact);
                same_size.push(Arc::downgrade(&artifact));
                artifact
            })
    }

    fn start_some(&mut self) {
        self.waiting.sort_by_key(|binary| size(binary));
        for binary in std::mem::take(&mut self.waiting) {
            let is_large = |binary: &TargetBinary| size(binary) >= LARGE_BYTES;
            let alike = self.running.iter().filter(|other| is_large(other) == is_large(&binary));
            if alike.count() >= if is_large(&binary) { self.large_threads } else { SMALL_THREADS } {
                self.waiting.push(binary);
                continue;
            }
            self.running.push(binary.clone());
            let (finished, wake) = (self.finished.0.clone(), self.wake.clone());
            let (cache, debug_files) = (self.cache.clone(), self.debug_files.clone());
            let analysis = self.analysis;
            let work = move || {
                let compile = || compile(&binary, &cache, &debug_files, analysis);
                let result = catch_unwind(AssertUnwindSafe(compile));
                let result = result.unwrap_or_else(|_| {
                    Err("compiling it hit a bug in ehbpf; please report it".to_owned())
                });
                let unleased = binary.unleased();
                // These fail only if the recording is over.
                let _ = finished.send((binary, result));
                let _ = rustix::io::write(&wake, &1u64.to_ne_bytes());
                // The rest is done after the table is sent, since samples wait for the table.
                if size(&unleased) >= LARGE_BYTES {
                    unleased.machine_code();
                }
                unleased.contents.as_deref().and_then(BinaryContents::name_digest);
            };
            if std::thread::Builder::new()
                .name("ehbpf-compile".to_owned())
                .spawn(work.clone())
                .is_err()
            {
                work();
            }
        }
    }
}

fn size(binary: &TargetBinary) -> u64 {
    match binary.contents.as_deref() {
        Some(BinaryContents::File { version, .. }) => version.size(),
        _ => 0,
    }
}

fn compile(
    binary: &TargetBinary,
    cache: &ArtifactCache,
    debug_files: &Options,
    analysis: Analysis,
) -> Result<Artifact, String> {
    let contents = match (binary.compiled(), binary.contents.as_deref()) {
        (Some(Err(cause)), _) => return Err(cause.clone()),
        (_, contents) => contents.ok_or("it couldn't be opened")?,
    };
    let artifact = match contents {
        BinaryContents::File { file, .. } => {
            let named = contents.open(&binary.path).ok();
            let debug_file = named.and_then(|named| named.debug_file(debug_files));
            cache.artifact(file, debug_file.as_ref(), analysis).and_then(|artifact| {
                match artifact.summary().is_cut_short && analysis == Analysis::OnDemand {
                    true => amend::defer_gaps(file, &artifact),
                    false => Ok(artifact),
                }
            })
        }
        BinaryContents::Vdso(image) => ehbpf_compiler::compile(image),
    };
    if !contents.is_intact() {
        return Err("it was written to after it was mapped".to_owned());
    }
    match artifact {
        Ok(artifact) if artifact.arch() != Arch::HOST => {
            Err(format!("built for {}, and this machine is {}", artifact.arch(), Arch::HOST))
        }
        artifact => artifact.map_err(|error| error.to_string()),
    }
}
