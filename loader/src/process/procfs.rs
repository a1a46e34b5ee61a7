//! What `/proc` says of processes. Any of them may exit between two reads.

use std::collections::HashMap;
use std::sync::Arc;
use std::{fs, io};

use ehbpf_runtime::COMMAND_LINE_BYTES;

use super::region::{Region, parse_maps};

pub fn pids() -> Vec<u32> {
    numbered_entries("/proc")
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

fn numbered_entries(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// A process's executable mappings, and a thread whose `/proc` entries show them: those of a
/// main thread that has exited are empty.
pub fn regions(pid: u32) -> io::Result<(u32, Vec<Region>)> {
    let read = |tid| {
        fs::read(format!("/proc/{tid}/maps"))
            .map(|text| (tid, parse_maps(&text).collect::<Vec<_>>()))
    };
    let main = read(pid)?;
    if !main.1.is_empty() {
        return Ok(main);
    }
    let mut others =
        threads(pid).into_iter().filter(|&tid| tid != pid).filter_map(|tid| read(tid).ok());
    Ok(others.find(|(_, regions)| !regions.is_empty()).unwrap_or(main))
}

/// The main thread's name.
pub fn name(pid: u32) -> Option<Vec<u8>> {
    let mut name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    name.pop();
    Some(name)
}

/// The arguments, joined by spaces. `None` while the process is still in `exec`, or gone.
pub fn command_line(pid: u32) -> Option<Arc<[u8]>> {
    use io::Read;
    let mut text = Vec::new();
    fs::File::open(format!("/proc/{pid}/cmdline"))
        .ok()?
        .take(COMMAND_LINE_BYTES.into())
        .read_to_end(&mut text)
        .ok()?;
    join_arguments(&text)
}

/// Puts spaces between arguments that each end in a NUL. `None` if there are none.
pub fn join_arguments(text: &[u8]) -> Option<Arc<[u8]>> {
    let end = text.iter().rposition(|&byte| byte != 0)?;
    Some(text[..=end].iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect())
}

/// The numbers on one line of `/proc/PID/status`, such as `Tgid` or `NSpid`.
pub fn status(pid: u32, field: &str) -> Vec<u32> {
    let text = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    line.unwrap_or_default().split_whitespace().filter_map(|number| number.parse().ok()).collect()
}

/// The pids in `roots`, and those of all that descend from them now.
pub fn with_descendants(roots: &[u32]) -> Vec<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for pid in pids().into_iter().filter(|pid| !roots.contains(pid)) {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = roots.to_vec();
    let mut next = 0;
    while let Some(pid) = found.get(next) {
        found.extend(children.remove(pid).unwrap_or_default());
        next += 1;
    }
    found
}

fn parent(pid: u32) -> Option<u32> {
    stat_field(pid, 4)
}

/// In clock ticks since boot. With the pid, it names a process for good.
pub fn start_time(pid: u32) -> Option<u64> {
    stat_field(pid, 22)
}

/// A field of `/proc/PID/stat`, numbered as in proc(5).
fn stat_field<T: std::str::FromStr>(pid: u32, number: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name, in brackets, may hold anything.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    std::str::from_utf8(after_name).ok()?.split_whitespace().nth(number - 3)?.parse().ok()
}
