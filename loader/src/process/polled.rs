//! One running process, followed by reading `/proc` and not by perf's records.
//!
//! This needs no privileges. A file is opened only when an address is in it, since the caller may
//! follow many processes under a low limit on descriptors.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use foldhash::HashMap;

use super::open::is_jitdump_marker;
use super::region::Region;
use super::{AddressSpace, CodeMapping, JitFiles, MappedFiles, RuntimeAddress, StackFrame, procfs};
use crate::binary::{BinaryContents, BinaryId, BinaryRegistry, FileId, TargetBinary};
use crate::host::sys::monotonic_ns;

pub struct PolledProcess {
    pid: u32,
    /// The start time tells the process from a later one with its pid.
    start_time: Option<u64>,
    /// A thread whose `/proc` entries show the mappings.
    tid: u32,
    /// The executable mappings, sorted by address.
    regions: Vec<Region>,
    /// When `regions` was read, on the monotonic clock.
    read_at: u64,
    has_exited: bool,
    files: MappedFiles,
    /// The files that addresses have been in. The vDSO is the one with no file.
    opened: HashMap<Option<FileId>, Opened>,
    jit: Option<JitFiles>,
    checked: BatchChecks,
}

/// The mappings of one file, and the regions that they were made from.
struct Opened {
    space: AddressSpace,
    regions: Vec<Region>,
}

/// What has been found to be up to date in the present batch of addresses.
#[derive(Default)]
struct BatchChecks {
    regions: bool,
    /// The first address of each region whose file has been checked.
    files: Vec<RuntimeAddress>,
}

impl PolledProcess {
    pub fn open(pid: u32) -> Result<Self> {
        let (tid, regions) = match procfs::regions(pid) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                bail!("there is no process {pid}")
            }
            read => read.with_context(|| {
                format!("cannot read the mappings of process {pid}; run as its user or as root")
            })?,
        };
        if regions.is_empty() {
            bail!("process {pid} has no code mapped: it has exited, or is a kernel thread");
        }
        Ok(Self {
            pid,
            start_time: procfs::start_time(pid),
            tid,
            regions,
            read_at: monotonic_ns(),
            has_exited: false,
            files: MappedFiles::new(BinaryRegistry::of_any_architecture()),
            opened: HashMap::default(),
            jit: None,
            checked: BatchChecks::default(),
        })
    }

    /// Begins a batch of addresses, which may be newer than what is known of the process. Returns
    /// the binaries that are no longer mapped.
    pub fn start_batch(&mut self) -> Vec<BinaryId> {
        self.checked = BatchChecks::default();
        self.files.sweep(1)
    }

    /// Returns the frame at an address that was taken before the batch began. Once the process has
    /// exited, the answer comes from the last mappings that were seen.
    pub fn frame(&mut self, address: RuntimeAddress) -> StackFrame<'_> {
        let Some(region) = self.current_region(address) else {
            return StackFrame::Unknown(address);
        };
        if region.file.is_none() && !region.is_vdso() {
            return StackFrame::Jit(address);
        }
        if !self.checked.files.contains(&region.addresses.start) {
            self.checked.files.push(region.addresses.start);
            self.refresh(&region);
        }
        let opened = self.opened.get(&region.file);
        opened.map_or(StackFrame::Jit(address), |opened| opened.space.frame(address))
    }

    pub fn jit_files(&mut self) -> &mut JitFiles {
        self.jit.get_or_insert_with(|| JitFiles::open(self.pid))
    }

    fn known_region(&self, address: RuntimeAddress) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.addresses.end <= address);
        self.regions.get(index).filter(|region| region.addresses.contains(&address))
    }

    fn known_binary(&self, region: &Region) -> Option<&TargetBinary> {
        Some(self.opened.get(&region.file)?.space.find(region.addresses.start)?.binary()?)
    }

    /// Reads all the mappings again, unless a quick check shows that this one has not changed.
    fn current_region(&mut self, address: RuntimeAddress) -> Option<Region> {
        let is_current = |region: &Region| {
            let binary = self.known_binary(region).filter(|binary| !is_outdated(binary));
            self.checked.files.contains(&region.addresses.start)
                || binary.is_some_and(|binary| self.is_mapped(binary, region) == Some(true))
        };
        if !self.checked.regions && !self.known_region(address).is_some_and(is_current) {
            self.checked.regions = true;
            self.read_regions();
        }
        self.known_region(address).cloned()
    }

    /// Returns whether this very file is mapped at exactly the addresses of `region`. Returns
    /// `None` if there is no such mapping, or we may not look.
    fn is_mapped(&self, binary: &TargetBinary, region: &Region) -> Option<bool> {
        let (tid, start, end) = (self.tid, region.addresses.start, region.addresses.end);
        let own = metadata(binary)?;
        let mapped = fs::metadata(format!("/proc/{tid}/map_files/{start:x}-{end:x}")).ok()?;
        Some(FileId::of(&mapped) == FileId::of(&own))
    }

    /// Reads the mappings from `/proc` again. If the process has exited, the old ones are kept.
    fn read_regions(&mut self) {
        let read = procfs::regions(self.pid).ok().filter(|(_, regions)| !regions.is_empty());
        let read = read.filter(|_| procfs::start_time(self.pid) == self.start_time);
        self.has_exited = read.is_none();
        let Some((tid, regions)) = read else { return };
        (self.tid, self.read_at) = (tid, monotonic_ns());
        if regions == self.regions {
            return;
        }
        let is_marker = |region: &&Region| is_jitdump_marker(region);
        if !regions.iter().filter(is_marker).eq(self.regions.iter().filter(is_marker)) {
            self.jit = None;
        }
        self.opened.retain(|&file, _| regions.iter().any(|region| region.file == file));
        self.checked.files.clear();
        self.regions = regions;
    }

    /// Opens the region's file, unless it is open and neither it nor its mappings have changed.
    fn refresh(&mut self, region: &Region) {
        let is_same_file =
            |other: &&Region| other.file == region.file && other.is_vdso() == region.is_vdso();
        let regions = Vec::from_iter(self.regions.iter().filter(is_same_file).cloned());
        if let Some(binary) = self.known_binary(region) {
            // On btrfs, the files of two subvolumes can have the same id.
            let is_other = self.checked.regions && self.is_mapped(binary, region) == Some(false);
            if is_outdated(binary) {
                metadata(binary).inspect(|file| self.files.binaries.unlist(FileId::of(file)));
            } else if !is_other && self.opened[&region.file].regions == regions {
                return;
            }
        } else if self.opened.get(&region.file).is_some_and(|it| it.regions == regions) {
            // The file holds a JIT's code. It is not opened again, which fails after an exit.
            return;
        }
        match self.space_of(&regions) {
            Some(space) => self.opened.insert(region.file, Opened { space, regions }),
            None => self.opened.remove(&region.file),
        };
    }

    /// Returns the mappings of one file's regions, or `None` if they are the kernel's own.
    fn space_of(&mut self, regions: &[Region]) -> Option<AddressSpace> {
        // A file that was written after the process exited is no longer the one that it had.
        let time = if self.has_exited { self.read_at } else { monotonic_ns() };
        let mut space = AddressSpace::default();
        for region in regions {
            let mapping = if region.is_vdso() {
                // A process of another architecture has another vDSO than ours.
                let image = self.read_memory(region).map_err(|error| error.to_string());
                let vdso = self.files.binaries.add_vdso(image);
                CodeMapping::of_binary(vdso, region.addresses.clone(), region.offset, &space)
            } else {
                self.files.mapping(self.tid, time, region, &space)?
            };
            space.insert(mapping);
        }
        Some(space)
    }

    fn read_memory(&self, region: &Region) -> std::io::Result<Vec<u8>> {
        let mut bytes = vec![0; region.length() as usize];
        procfs::Memory::open(self.tid)?.read(region.addresses.start, &mut bytes).map(|()| bytes)
    }
}

/// Returns whether the file may have been written to. A deletion alone doesn't count, since the
/// file could not be opened again.
fn is_outdated(binary: &TargetBinary) -> bool {
    let is_deleted = || metadata(binary).is_some_and(|file| file.nlink() == 0);
    let is_current = |it: &BinaryContents| it.is_untouched() || is_deleted() && it.is_intact();
    !binary.contents.as_deref().is_none_or(is_current)
}

fn metadata(binary: &TargetBinary) -> Option<fs::Metadata> {
    binary.contents.as_ref()?.file()?.metadata().ok()
}
