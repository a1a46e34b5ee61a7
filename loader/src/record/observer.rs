//! What a recording does with a tracker's news.

use ehbpf_runtime::layout::Sum;

use crate::binary::Binaries;
use crate::process::region::Region;
use crate::process::{AddressSpace, Process, procfs};
use crate::sample::ring::Sampled;
use crate::sample::{Collector, sum_of};
use crate::track::Observer;

impl Observer for Collector {
    fn sampled(
        &mut self,
        mut sampled: Sampled,
        space: Option<&AddressSpace>,
        process: Option<&Process>,
        binaries: &mut Binaries,
    ) {
        self.count_once(&mut sampled);
        match sampled {
            Sampled::Stack { sample, user, kernel } => {
                self.add_stack(&sample, &user, &kernel, space, process)
            }
            Sampled::Repeat(sample) => self.add_repeats(sample.hash, sum_of(&sample), sample.time),
            Sampled::Credit(sample) => {
                self.credit(sample.hash, Sum { samples: 0, weight: sample.weight }, sample.time)
            }
            Sampled::Birth(sample) => self.add_birth(&sample, process),
            Sampled::Snapshot(snapshot) => self.add_snapshot(snapshot, space, process, binaries),
        }
    }

    /// A command line can only be read while the process lives, and after its exec has got far enough.
    fn saw_process(&mut self, pid: u32, process: &mut Process) {
        if self.wants_command_lines() && process.command_line.is_none() {
            process.command_line = procfs::command_line(pid);
        }
    }

    fn mapped_jit(&mut self, pid: u32, tid: u32, region: &Region) {
        self.modules.jit(pid).note_mapping(tid, region);
    }

    fn program_ended(&mut self, pid: u32) {
        self.modules.end_process(&mut self.profile, pid);
    }

    fn compiled(&mut self, binaries: &mut Binaries) {
        self.retry(binaries);
    }
}
