//! Who a sample belongs to: its root frame, its thread and its container.

use std::path::PathBuf;

use ehbpf_runtime::layout::Sample;
use foldhash::HashMap;
use zerocopy::FromZeros;

use crate::kernel::cgroup;
use crate::process::Process;
use crate::profile::{self, Profile, StackId, TextId};

/// How many paths are kept from one profile to the next.
const MAX_CGROUPS: usize = 4096;
const UNKNOWN: &[u8] = b"[unknown]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum GroupBy {
    /// The thread's name at the sample
    Comm,
    /// The name of the process's main thread
    Process,
    Pid,
    Tid,
    /// The process's command line
    Cmdline,
    /// The path of its v2 cgroup
    Cgroup,
    /// No root frame
    None,
}

/// A [`profile::Sample`] but for its stack.
#[derive(Clone, Copy)]
pub struct Owner {
    root: Option<TextId>,
    pid: u32,
    tid: u32,
    thread_name: Option<TextId>,
    container: Option<TextId>,
    process: Option<TextId>,
    cgroup: Option<TextId>,
}

impl Owner {
    pub fn of(self, stack: StackId) -> profile::Sample {
        let Self { root, pid, tid, thread_name, container, process, cgroup } = self;
        profile::Sample { stack, root, pid, tid, thread_name, container, process, cgroup }
    }

    /// Gives this owner with its texts in another profile.
    pub fn moved(mut self, from: &Profile, to: &mut Profile) -> Self {
        let Self { root, thread_name, container, process, cgroup, .. } = &mut self;
        for text in [root, thread_name, container, process, cgroup].into_iter().flatten() {
            *text = to.text(&from[*text]);
        }
        self
    }
}

pub struct Labels {
    pub group_by: GroupBy,
    /// Without these, the samples of many short processes fall together and take no more memory.
    pub keeps_pids: bool,
    pub keeps_tids: bool,
    pub cgroups: HashMap<u64, PathBuf>,
}

impl Labels {
    pub fn owner(
        &mut self,
        profile: &mut Profile,
        sample: &Sample,
        process: Option<&Process>,
    ) -> Owner {
        let comm = sample.comm.split(|&byte| byte == 0).next().unwrap_or_default();
        let name = process
            .map(|process| &process.name[..])
            .filter(|name| !name.is_empty())
            .unwrap_or(comm);
        let cgroup = self.cgroup(sample.cgroup);
        let root =
            match self.group_by {
                GroupBy::Comm => Some(profile.text(comm)),
                GroupBy::Process => Some(profile.text(name)),
                GroupBy::Pid => Some(profile.text(sample.pid.to_string())),
                GroupBy::Tid => Some(profile.text(sample.tid.to_string())),
                GroupBy::Cmdline => Some(profile.text(
                    process.and_then(|process| process.command_line.as_deref()).unwrap_or(name),
                )),
                GroupBy::Cgroup => Some(profile.text(&cgroup)),
                GroupBy::None => None,
            };
        Owner {
            root,
            pid: if self.keeps_pids { sample.pid } else { 0 },
            tid: if self.keeps_tids { sample.tid } else { 0 },
            thread_name: Some(profile.text(comm)),
            container: cgroup::container_id(&cgroup).map(|id| profile.text(id)),
            process: self.keeps_pids.then(|| profile.text(name)),
            cgroup: (self.keeps_pids && !cgroup.is_empty()).then(|| profile.text(&cgroup)),
        }
    }

    /// Drops the paths of cgroups if there are many. Those that still exist are found again, all at
    /// once.
    pub fn forget_old_cgroups(&mut self) {
        if self.cgroups.len() > MAX_CGROUPS {
            self.cgroups = HashMap::default();
        }
    }

    /// For hits of which BPF could keep nothing.
    pub fn nobody(&mut self, profile: &mut Profile) -> Owner {
        let mut sample = Sample::new_zeroed();
        sample.comm[..UNKNOWN.len()].copy_from_slice(UNKNOWN);
        self.owner(profile, &sample, None)
    }

    /// Empty if BPF wasn't asked for the id.
    fn cgroup(&mut self, id: u64) -> String {
        if id != 0 && !self.cgroups.contains_key(&id) {
            self.cgroups.extend(cgroup::paths_by_id());
            // It has been removed already, or isn't mounted.
            self.cgroups.entry(id).or_insert_with(|| format!("[cgroup {id}]").into());
        }
        self.cgroups.get(&id).map(|path| path.to_string_lossy().into_owned()).unwrap_or_default()
    }
}
