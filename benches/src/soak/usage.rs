//! Reads the resources that a process and its BPF objects have used, from the kernel's accounting
//! instead of the process's own.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// `/proc` counts time in these, whatever the kernel's own tick.
const TICK: Duration = Duration::from_millis(10);
const PERF_EVENT_PROGRAM: u64 = 7;

#[derive(Default)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    /// The time in the sampling programs, including those that they tail-call.
    pub bpf_samples: Duration,
    /// The time in the hooks, which run for every task on the machine.
    pub bpf_hooks: Duration,
    /// Resident bytes, excluding the mapped parts of `maps`.
    pub resident: u64,
    pub peak_resident: u64,
    /// The bytes of BPF maps and programs, and of perf's ring buffers.
    pub maps: u64,
    pub descriptors: usize,
}

impl Usage {
    pub fn of(pid: u32) -> Result<Self> {
        let [user, system, ..] = cpu_times(pid)?;
        let mut usage = Self { user, system, ..Self::default() };
        usage.add_mappings(pid)?;
        let mut seen = HashSet::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))? {
            let Ok(info) = fs::read_to_string(entry?.path()) else { continue };
            usage.descriptors += 1;
            let object = (number(&info, "map_id"), number(&info, "prog_id"));
            if let Some(bytes) = number(&info, "memlock").filter(|_| seen.insert(object)) {
                usage.maps += bytes;
                let time = Duration::from_nanos(number(&info, "run_time_ns").unwrap_or(0));
                match number(&info, "prog_type") {
                    Some(PERF_EVENT_PROGRAM) => usage.bpf_samples += time,
                    _ => usage.bpf_hooks += time,
                }
            }
        }
        Ok(usage)
    }

    fn add_mappings(&mut self, pid: u32) -> Result<()> {
        let (mut name, mut shared) = ("", 0);
        let smaps = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
        for line in smaps.lines() {
            let bytes = |field| number(line, field).unwrap_or(0) << 10;
            if !line.split(' ').next().is_some_and(|word| word.ends_with(':')) {
                name = line.rsplit(' ').next().unwrap_or_default();
            } else if name == "anon_inode:[perf_event]" {
                self.maps += bytes("Size");
                shared += bytes("Rss");
            } else if name == "anon_inode:bpf-map" {
                shared += bytes("Rss");
            } else {
                self.resident += bytes("Rss");
            }
        }
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let peak = number(&status, "VmHWM").context("the agent has no VmHWM")? << 10;
        self.peak_resident = peak.saturating_sub(shared).max(self.resident);
        Ok(())
    }
}

/// Returns a process's user and system time, followed by those of the children that it has waited
/// for.
pub fn cpu_times(pid: u32) -> Result<[Duration; 4]> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
    let times = fields.map(|ticks| Ok(TICK * ticks.parse()?)).collect::<Result<Vec<_>>>()?;
    times.try_into().ok().context("/proc/PID/stat is too short")
}

/// Parses the number on the line `name: number`.
fn number(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    rest.split_whitespace().next()?.parse().ok()
}
