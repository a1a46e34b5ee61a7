//! The files in which a JIT names its code, held open so that they outlast the process.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ehbpf_symbolize::{Frame, JitDump, PerfMap, Root};

use super::procfs;
use super::region::{FileId, Region};
use crate::binary::open::{display_path, is_jitdump_marker, mapped_file, root_of};

/// One process that has mapped code with no file.
pub struct Jit {
    root: Root,
    /// In its own root, and with the pid that it knows itself by.
    map_path: String,
    map: Option<File>,
    /// Anybody can write to `/tmp`, so only a file of the process's user or of root is believed.
    users: Vec<u32>,
    /// The offset of the process's time namespace, which the times in a jitdump have.
    clock_offset: i64,
    /// The jitdump file that it has mapped as a marker.
    dump: Option<(PathBuf, std::io::Result<File>)>,
}

/// Changes when a runtime's files do: the identity, size and time of each.
#[derive(PartialEq, Eq, Hash)]
pub struct Edition([Option<(FileId, u64, i64, i64)>; 2]);

impl Edition {
    pub fn bytes(&self) -> u64 {
        self.0.iter().flatten().fold(0, |sum, &(_, size, ..)| sum.saturating_add(size))
    }
}

pub struct JitNames {
    dump: Option<JitDump>,
    clock_offset: i64,
    map: Option<PerfMap>,
}

impl Jit {
    /// Must be called soon: once the process is gone, so are its root and its own pid.
    pub fn new(pid: u32) -> Self {
        let own_pid = procfs::status(pid, "NSpid").last().copied().unwrap_or(pid);
        let mut jit = Self {
            root: root_of(pid),
            map_path: format!("/tmp/perf-{own_pid}.map"),
            map: None,
            users: procfs::status(pid, "Uid"),
            clock_offset: crate::sys::clock::offset_ns(pid).unwrap_or(0),
            dump: None,
        };
        jit.look_for_map();
        let (tid, regions) = procfs::regions(pid).unwrap_or_default();
        for region in &regions {
            jit.note_mapping(tid, region);
        }
        jit
    }

    /// Keeps the file if the mapping is a marker.
    pub fn note_mapping(&mut self, tid: u32, region: &Region) {
        let Some(id) = region.file.filter(|_| is_jitdump_marker(region)) else {
            return;
        };
        // Unlike a binary, it may be written to at any time after it is mapped.
        let file = mapped_file(tid, crate::sys::monotonic_ns(), region, id);
        if file.is_ok() || self.dump.is_none() {
            self.dump = Some((display_path(region, None), file.map(|(file, _)| file)));
        }
    }

    /// One with the same files, for another thread to read.
    pub fn duplicate(&self) -> Self {
        let duplicate = |file: &std::io::Result<File>| match file {
            Ok(file) => file.try_clone(),
            Err(error) => Err(std::io::Error::other(error.to_string())),
        };
        Self {
            root: self.root.clone(),
            map_path: self.map_path.clone(),
            map: self.map.as_ref().and_then(|map| map.try_clone().ok()),
            users: self.users.clone(),
            clock_offset: self.clock_offset,
            dump: self.dump.as_ref().map(|(path, file)| (path.clone(), duplicate(file))),
        }
    }

    pub fn edition(&self) -> Edition {
        let dump = self.dump.as_ref().and_then(|(_, file)| file.as_ref().ok());
        Edition([self.map.as_ref(), dump].map(|file| {
            let file = file?.metadata().ok()?;
            Some((FileId::of(&file), file.size(), file.mtime(), file.mtime_nsec()))
        }))
    }

    /// Whether its names depend on when the code ran.
    pub fn is_timed(&self) -> bool {
        self.dump.is_some()
    }

    /// A container's `/tmp` goes with it, so this is done while it runs too.
    pub fn look_for_map(&mut self) {
        if self.map.as_ref().is_none_or(|map| map.metadata().is_ok_and(|map| map.nlink() == 0)) {
            self.map = self.root.open_file_itself(&self.map_path).ok().or(self.map.take());
        }
    }

    /// Reads its files, and says why if one can't be used.
    pub fn read(mut self, warnings: &mut Vec<String>) -> JitNames {
        self.look_for_map();
        let dump = self.dump.take().map(|(path, file)| {
            let file = file.map_err(|error| format!("skipped {}: {error}", path.display()))?;
            JitDump::from_file(file, path).map_err(|error| format!("skipped {error}"))
        });
        let clock_offset = self.clock_offset;
        let map = (dump.is_none() || self.map.is_some()).then(|| self.read_map());
        JitNames {
            clock_offset,
            dump: dump.and_then(|dump| dump.map_err(|why| warnings.push(why)).ok()),
            map: map.and_then(|map| map.map_err(|why| warnings.push(why)).ok()),
        }
    }

    fn read_map(self) -> Result<PerfMap, String> {
        if self.users.is_empty() {
            return Err(
                "no names for the JIT code of a process that exited before we saw it".into()
            );
        }
        let path = &self.map_path;
        let map = self.map.map_or_else(|| self.root.open_file_itself(path), Ok).map_err(|error| {
            format!("no names for JIT code: {path}: {error}; have the runtime write it, as `node --perf-basic-prof` does")
        })?;
        let owner = map.metadata().map_err(|error| format!("{path}: {error}"))?.uid();
        if owner != 0 && !self.users.contains(&owner) {
            return Err(format!(
                "skipped {path}: it belongs to user {owner}, who is not the process's"
            ));
        }
        PerfMap::from_file(map, path).map_err(|error| format!("skipped {error}"))
    }
}

impl JitNames {
    /// The function at `address` at `time`, on the monotonic clock.
    pub fn lookup(&self, address: u64, time: u64) -> Option<Frame> {
        let time = time.saturating_add_signed(self.clock_offset);
        let timed = self.dump.as_ref().and_then(|dump| dump.lookup(address, time));
        timed.or_else(|| Some(Frame::named(self.map.as_ref()?.lookup(address)?.into())))
    }
}
