//! A thread that names retired modules while a recording goes on. Naming one can take seconds, in
//! which the rings would overflow.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

use super::ProfileSymbolizer;
use crate::count::{Retired, Unnamed};
use crate::profile::{ModuleId, Profile};

/// The most modules in the queue, each of which holds files open. When the queue is full the
/// recording waits, since running out of descriptors would lose whole binaries.
const MAX_QUEUED: usize = 64;

pub struct Background {
    queue: SyncSender<(Unnamed, SyncSender<Profile>)>,
    thread: JoinHandle<ProfileSymbolizer>,
    /// The retired modules of the current profile, each with the channel on which its named excerpt
    /// will arrive.
    submitted: Vec<(ModuleId, Receiver<Profile>)>,
}

/// A profile, some of whose modules are being named by the background thread.
pub struct PartlyNamed {
    pub unnamed: Unnamed,
    submitted: Vec<(ModuleId, Receiver<Profile>)>,
}

impl Background {
    pub fn start(mut symbolizer: ProfileSymbolizer) -> Result<Self> {
        let (queue, excerpts) = sync_channel::<(Unnamed, SyncSender<Profile>)>(MAX_QUEUED);
        let work = move || {
            for (excerpt, answer) in excerpts {
                // The agent may have dropped the profile meanwhile.
                let _ = answer.send(symbolizer.name(excerpt));
            }
            symbolizer
        };
        let thread = thread::Builder::new().name("ehbpf-retired".into()).spawn(work);
        Ok(Self { queue, thread: thread.context("can't start a thread")?, submitted: Vec::new() })
    }

    pub fn submit(&mut self, Retired { module, excerpt }: Retired) {
        let (answer, named) = sync_channel(1);
        // The thread ends early only by a panic, which `stop` passes on.
        let _ = self.queue.send((excerpt, answer));
        self.submitted.push((module, named));
    }

    /// Joins a profile that has ended with the modules that were retired from it.
    pub fn attach(&mut self, unnamed: Unnamed) -> PartlyNamed {
        PartlyNamed { unnamed, submitted: std::mem::take(&mut self.submitted) }
    }

    /// Waits until the queue is empty, and returns the symbolizer.
    pub fn stop(self) -> ProfileSymbolizer {
        drop(self.queue);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl PartlyNamed {
    /// Waits for the retired modules' names, and returns the profile with them.
    pub(super) fn wait(mut self) -> Unnamed {
        for (module, named) in self.submitted {
            if let Ok(excerpt) = named.recv() {
                self.unnamed.profile.copy_names(module, &excerpt);
            }
        }
        self.unnamed
    }
}
