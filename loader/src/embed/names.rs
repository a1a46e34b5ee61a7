//! Names for the addresses of a running process.

use anyhow::{Context, Result, bail};
use ehbpf_symbolize::{Debuginfod, Frame, Options};
use foldhash::HashMap;

use super::Error;
use super::image::Image;
use crate::binary::open::{display_path, is_jitdump_marker};
use crate::process::jit::{Edition, Jit, JitNames};
use crate::process::procfs;
use crate::process::region::{FileId, Region};
use crate::sys::monotonic_ns;

/// Names the addresses of one running process, as `ehbpf symbolize -p` does.
///
/// Each call answers for the code that is at an address at that moment, so it follows `dlclose`,
/// `dlopen`, `exec` and a JIT's new code. It reads each file when an address first needs it. Once
/// the process has exited, it answers from the mappings and files that it saw last.
pub struct Names {
    pid: u32,
    /// Tells the process from a later one with its pid.
    start_time: Option<u64>,
    /// A thread whose `/proc` entries show the mappings.
    tid: u32,
    /// Sorted by address.
    regions: Vec<Region>,
    /// When they were read, on the monotonic clock.
    regions_time: u64,
    has_exited: bool,
    options: Options,
    /// The vDSO is the one with no file. `None` stands for a file that can't be read.
    images: HashMap<Option<FileId>, Option<Image>>,
    jit: Option<Jit>,
    jit_names: Option<(Edition, JitNames)>,
    /// The warnings from the last read of the JIT's files, which the next read is likely to repeat.
    jit_warnings: Vec<String>,
    checked: Checked,
    warnings: Vec<String>,
}

/// What has been found up to date since the addresses that are being named were taken.
#[derive(Default)]
struct Checked {
    regions: bool,
    jit: bool,
    /// The regions whose images have been, by their first addresses.
    images: Vec<u64>,
}

impl Names {
    /// Debug files are looked for in the usual places, and on the servers in `DEBUGINFOD_URLS`.
    pub fn open(pid: u32) -> Result<Self, Error> {
        let mut options = Options::default();
        options.debuginfod = Debuginfod::from_env();
        Self::with_options(pid, options).map_err(Error)
    }

    pub(crate) fn with_options(pid: u32, options: Options) -> Result<Self> {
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
            regions_time: monotonic_ns(),
            has_exited: false,
            options,
            images: HashMap::default(),
            jit: None,
            jit_names: None,
            jit_warnings: Vec::new(),
            checked: Checked::default(),
            warnings: Vec::new(),
        })
    }

    /// Each address of a stack that was taken with no frame skipped, and its functions.
    ///
    /// The stack ends at its first zero. All but the first address are return addresses, so they
    /// are looked up one byte back, in the call.
    pub fn stack(&mut self, addresses: &[u64]) -> Vec<(u64, Vec<Frame>)> {
        self.start_batch();
        let addresses = addresses.iter().take_while(|&&address| address != 0).enumerate();
        addresses
            .map(|(depth, &address)| {
                (address, self.lookup_in_batch(address - u64::from(depth > 0)))
            })
            .collect()
    }

    /// What has kept names from being found since the last call, such as an unreadable file.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// The functions at an address, those that are inlined first. Empty if it has no name.
    pub fn lookup(&mut self, address: u64) -> Vec<Frame> {
        self.start_batch();
        self.lookup_in_batch(address)
    }

    /// Says that the addresses to come may be newer than what is known of the process.
    pub(crate) fn start_batch(&mut self) {
        self.checked = Checked::default();
    }

    /// Like [`Self::lookup`], for an address that was taken before [`Self::start_batch`].
    pub(crate) fn lookup_in_batch(&mut self, address: u64) -> Vec<Frame> {
        let Some(region) = self.current_region(address) else {
            return Vec::new();
        };
        if region.file.is_some() || region.is_vdso() {
            let Some(image) = self.current_image(&region) else {
                return Vec::new();
            };
            if let Some((binary, symbolizer)) = &mut image.elf {
                let offset = (address - region.addresses.start).wrapping_add(region.offset);
                let own = binary.address_of_offset(offset);
                let frames = own.map_or(Vec::new(), |own| symbolizer.lookup(own));
                let warnings = symbolizer.take_warnings();
                self.warnings.extend(warnings.iter().map(ToString::to_string));
                return frames;
            }
        }
        if !std::mem::replace(&mut self.checked.jit, true) {
            self.read_jit();
        }
        Vec::from_iter(
            self.jit_names.as_ref().and_then(|(_, names)| names.lookup(address, u64::MAX)),
        )
    }

    fn known_region(&self, address: u64) -> Option<&Region> {
        let index = self.regions.partition_point(|region| region.addresses.end <= address);
        self.regions.get(index).filter(|region| region.addresses.contains(&address))
    }

    fn current_region(&mut self, address: u64) -> Option<Region> {
        let is_current = |region: &Region| {
            let image = self.images.get(&region.file).and_then(Option::as_ref);
            let elf = image.filter(|image| image.elf.is_some() && !image.is_outdated());
            self.checked.images.contains(&region.addresses.start)
                || elf.is_some_and(|image| image.is_mapped(self.tid, region) == Some(true))
        };
        if !self.checked.regions && !self.known_region(address).is_some_and(is_current) {
            self.checked.regions = true;
            self.read_regions();
        }
        self.known_region(address).cloned()
    }

    /// Keeps what is known if the process has exited.
    fn read_regions(&mut self) {
        let read = procfs::regions(self.pid).ok().filter(|(_, regions)| !regions.is_empty());
        let read = read.filter(|_| procfs::start_time(self.pid) == self.start_time);
        self.has_exited = read.is_none();
        let Some((tid, regions)) = read else { return };
        (self.tid, self.regions_time) = (tid, monotonic_ns());
        if regions == self.regions {
            return;
        }
        let is_marker = |region: &&Region| is_jitdump_marker(region);
        if !regions.iter().filter(is_marker).eq(self.regions.iter().filter(is_marker)) {
            self.jit = None;
        }
        // A file that couldn't be read isn't held, so its number may be another's by now.
        let is_kept = |id, image: &Option<Image>| {
            let is_its = |region: &&Region| region.file == id;
            let mut now = regions.iter().filter(is_its);
            if image.is_some() {
                now.next().is_some()
            } else {
                now.eq(self.regions.iter().filter(is_its))
            }
        };
        self.images.retain(|&id, image| is_kept(id, image));
        self.regions = regions;
    }

    fn current_image(&mut self, region: &Region) -> Option<&mut Image> {
        if !self.checked.images.contains(&region.addresses.start) {
            self.checked.images.push(region.addresses.start);
            // On btrfs, the files of two subvolumes can have the same id.
            let is_other = |image: &Image| {
                self.checked.regions && image.is_mapped(self.tid, region) == Some(false)
            };
            let image = self.images.get(&region.file).and_then(Option::as_ref);
            if image.is_some_and(|image| image.is_outdated() || is_other(image)) {
                self.images.remove(&region.file);
            }
        }
        let open = || {
            // A file that was written after the process exited is no longer the one that it had.
            let time = if self.has_exited { self.regions_time } else { monotonic_ns() };
            let image = Image::open(self.tid, time, region, &self.options).map_err(|error| {
                let path = display_path(region, None);
                self.warnings.push(format!("no names for {}: {error:#}", path.display()));
            });
            image.ok()
        };
        self.images.entry(region.file).or_insert_with(open).as_mut()
    }

    /// Reads the JIT's files, unless they are as they were.
    fn read_jit(&mut self) {
        let jit = self.jit.get_or_insert_with(|| Jit::new(self.pid));
        jit.look_for_map();
        let edition = jit.edition();
        if self.jit_names.as_ref().is_some_and(|(known, _)| *known == edition) {
            return;
        }
        let mut warnings = Vec::new();
        self.jit_names = Some((edition, jit.duplicate().read(&mut warnings)));
        if warnings != self.jit_warnings {
            self.warnings.extend_from_slice(&warnings);
            self.jit_warnings = warnings;
        }
    }
}
