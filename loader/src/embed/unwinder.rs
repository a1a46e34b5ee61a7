//! What `ehbpf attach` does, on a thread of the caller's own process.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::follower::Follower;
use super::pinned_maps::PinnedMaps;
use super::pins::Pins;
use super::usdt::Attachments;
use super::{Error, Sizes};
use crate::binary::cache::{ArtifactCache, CacheOptions};
use crate::host::Warnings;
use crate::host::kernel::{self, cgroup};
use crate::host::sys::wait;
use crate::maps::Specs;
use crate::process::target;

/// The processes whose stacks can be taken.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Target {
    /// The processes with these pids, with their threads and descendants. The caller's own pid may
    /// be among them.
    Processes(Vec<u32>),
    /// Every process that runs this file, now or later.
    Executable(PathBuf),
    /// A v2 cgroup and those below it.
    Cgroup(PathBuf),
    /// A container, by its id or the start of it.
    Container(String),
    /// The whole machine.
    Machine,
}

/// How an [`Unwinder`] is set up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The sizes that the object was made with.
    pub sizes: Sizes,
    /// A directory on a BPF file system for the maps. With `None` they are on a file system that
    /// only this process sees, so none need be mounted.
    pub pin_directory: Option<PathBuf>,
    /// Programs and libraries that the target will use later. Their tables, and those of their own
    /// libraries, are loaded now, so that the very first stack through them is whole.
    pub preload: Vec<PathBuf>,
    /// Where compiled tables are kept between runs, in place of `$XDG_CACHE_HOME/ehbpf`.
    pub cache_directory: Option<PathBuf>,
}

/// Keeps the maps of `ehbpf.bpf.o` filled, until it is dropped.
///
/// It takes a thread, and more to compile tables. It installs no signal handler and prints nothing.
pub struct Unwinder {
    pin_directory: PathBuf,
    pub(super) target: Target,
    pub(super) specs: Specs,
    pub(super) attachments: Arc<Attachments>,
    pub(super) warnings: Warnings,
    /// Closing the socket tells the thread to end.
    running: Option<(UnixStream, JoinHandle<()>)>,
}

impl Unwinder {
    /// Starts the unwinder, and returns once the stacks of the target's existing processes can be
    /// taken. It needs root.
    pub fn start(target: &Target, options: &Options) -> Result<Self, Error> {
        Self::spawn(target.clone(), options.clone()).map_err(Error)
    }

    fn spawn(target: Target, options: Options) -> Result<Self> {
        let (stop, stopped) = UnixStream::pair()?;
        let (report, started) = mpsc::channel();
        let warnings = Warnings::default();
        let attachments = Arc::new(Attachments::default());
        let (followed, raised, probes) = (target.clone(), warnings.clone(), attachments.clone());
        let fill = move || {
            let mut pinned_maps = match start_and_pin(&followed, options, &raised) {
                Ok(pinned_maps) => pinned_maps,
                Err(error) => return drop(report.send(Err(error))),
            };
            let specs = pinned_maps.follower.unwinder().specs().clone();
            let _ = report.send(Ok((pinned_maps.pin_directory().to_owned(), specs)));
            while !wait([stopped.as_fd()], Duration::ZERO) {
                let newcomers = pinned_maps.follower.turn([stopped.as_fd()], Duration::MAX);
                newcomers.into_iter().for_each(|pid| probes.follow(pid));
            }
        };
        let thread = thread::Builder::new().name("ehbpf".to_owned()).spawn(fill)?;
        let (pin_directory, specs) =
            started.recv().context("the unwinder's thread has failed")??;
        Ok(Self {
            pin_directory,
            target,
            specs,
            attachments,
            warnings,
            running: Some((stop, thread)),
        })
    }

    /// Returns the directory where the maps are pinned. Give it to aya as
    /// `default_map_pin_directory`, or to libbpf as `pin_root_path`.
    pub fn pin_directory(&self) -> &Path {
        &self.pin_directory
    }

    /// Returns the problems since the last call that did not stop the unwinder, such as a table
    /// with no room. A problem that recurs is returned only once.
    pub fn take_warnings(&self) -> Vec<String> {
        self.warnings.take()
    }
}

impl Drop for Unwinder {
    /// Stops the unwinder. A program that is still loaded gets `-EHBPF_ENOTATTACHED` from now on.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            // A child that has been forked may hold the descriptor too, so closing it isn't enough.
            let _ = stop.shutdown(std::net::Shutdown::Both);
            // A panic has been printed already.
            let _ = thread.join();
        }
    }
}

impl Target {
    pub(super) fn find(&self) -> Result<target::Target> {
        Ok(match self {
            Self::Processes(pids) => {
                ensure!(!pids.is_empty(), "the target has no process");
                target::Target::processes(pids)?
            }
            Self::Executable(path) => target::Target::executable(path)?,
            Self::Cgroup(path) => target::Target::Cgroup(cgroup::by_path(path)?),
            Self::Container(id) => target::Target::Cgroup(cgroup::by_container(id)?),
            Self::Machine => target::Target::Machine,
        })
    }
}

fn start_and_pin(target: &Target, options: Options, warnings: &Warnings) -> Result<PinnedMaps> {
    let (target, config) = (target.find()?, options.sizes.config()?);
    kernel::check_requirements()?;
    let pins = options.pin_directory.as_deref().map_or_else(Pins::private, Pins::at)?;
    let cache = CacheOptions { directory: options.cache_directory, ..CacheOptions::default() };
    let cache = Arc::new(ArtifactCache::open(&cache, None, warnings)?);
    PinnedMaps::new(Follower::start(target, config, cache, &options.preload, warnings)?, pins)
}
