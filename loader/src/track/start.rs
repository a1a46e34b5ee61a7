//! Begins to follow a target: a command, running processes, or a part of the machine.

use std::process::Child;

use anyhow::Result;
use rustix::process::Rlimit;

use super::{Observer, Tracker};
use crate::process::procfs;
use crate::target::{Command, Target};

impl<O: Observer> Tracker<O> {
    /// Gives the target's present processes, which are still to be adopted.
    pub fn watch(&mut self, target: &Target) -> Result<Vec<u32>> {
        self.events.watch_cpus()?;
        match target {
            Target::Command(_) => Ok(Vec::new()),
            Target::Processes(roots, _) => {
                let pids = self.add_members(roots);
                self.events.probes.watch_processes(&pids)?;
                Ok(pids)
            }
            _ => {
                self.events.probes.watch_machine()?;
                Ok(target.present_pids())
            }
        }
    }

    /// Adds these processes and their descendants to the target, and gives the pids of all of them.
    fn add_members(&mut self, roots: &[u32]) -> Vec<u32> {
        // BPF adds the child of a member. Any other that is forked while we are busy turns up in
        // the next pass.
        loop {
            let mut pids = procfs::with_descendants(roots);
            pids.retain(|&pid| pid != std::process::id() || roots.contains(&pid));
            if pids.iter().filter(|&&pid| self.unwinder.members.add(pid)).count() == 0 {
                return pids;
            }
        }
    }

    /// Starts the command, and follows it from its first instruction. [`Self::watch`] comes first.
    pub fn start_command(&mut self, command: &Command, descriptor_limit: Rlimit) -> Result<Child> {
        let members = &self.unwinder.members;
        self.events.probes.start_command(|| members.launch(|| command.spawn(descriptor_limit)))
    }
}
