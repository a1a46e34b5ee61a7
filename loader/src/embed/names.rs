//! Names for the addresses of a running process.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};
use ehbpf_symbolize::{Binary, Debuginfod, Frame, Options, Symbolizer};
use foldhash::HashMap;

use super::Error;
use crate::binary::open::{display_path, mapped_file, root_of};
use crate::process::jit::{Jit, JitNames};
use crate::process::procfs;
use crate::process::region::{FileId, Region};

/// Names the addresses of one running process, as `ehbpf symbolize -p` does.
///
/// It reads each file when an address first needs it, so the process must still be running.
pub struct Names {
    pid: u32,
    /// A thread whose `/proc` entries show the mappings.
    tid: u32,
    regions: Vec<Region>,
    options: Options,
    /// The vDSO is the one with no file.
    images: HashMap<Option<FileId>, Image>,
    jit: Option<JitNames>,
    warnings: Vec<String>,
}

enum Image {
    Elf(Binary, Box<Symbolizer>),
    /// Such as a file that a JIT keeps its code in.
    Other,
    Unreadable,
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
        let (images, warnings) = Default::default();
        Ok(Self { pid, tid, regions, options, images, jit: None, warnings })
    }

    /// Each address of a stack that was taken with no frame skipped, and its functions.
    ///
    /// The stack ends at its first zero. All but the first address are return addresses, so they
    /// are looked up one byte back, in the call.
    pub fn stack(&mut self, addresses: &[u64]) -> Vec<(u64, Vec<Frame>)> {
        let addresses = addresses.iter().take_while(|&&address| address != 0).enumerate();
        addresses
            .map(|(depth, &address)| (address, self.lookup(address - u64::from(depth > 0))))
            .collect()
    }

    /// What has kept names from being found since the last call, such as an unreadable file.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// The functions at an address, those that are inlined first. Empty if it has no name.
    pub fn lookup(&mut self, address: u64) -> Vec<Frame> {
        let Some(region) = self.region(address) else {
            return Vec::new();
        };
        if region.file.is_some() || region.is_vdso() {
            let open = || {
                open_image(self.tid, &region, &self.options).unwrap_or_else(|error| {
                    self.warnings.push(format!(
                        "no names for {}: {error:#}",
                        display_path(&region, None).display()
                    ));
                    Image::Unreadable
                })
            };
            match self.images.entry(region.file).or_insert_with(open) {
                Image::Elf(binary, symbolizer) => {
                    let offset = (address - region.addresses.start).wrapping_add(region.offset);
                    let own = binary.address_of_offset(offset);
                    let frames = own.map_or(Vec::new(), |own| symbolizer.lookup(own));
                    self.warnings
                        .extend(symbolizer.take_warnings().iter().map(ToString::to_string));
                    return frames;
                }
                Image::Unreadable => return Vec::new(),
                Image::Other => {}
            }
        }
        let names = self.jit.get_or_insert_with(|| Jit::new(self.pid).read(&mut self.warnings));
        Vec::from_iter(names.lookup(address, u64::MAX))
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        let find =
            |regions: &[Region]| regions.iter().find(|r| r.addresses.contains(&address)).cloned();
        find(&self.regions).or_else(|| {
            // It may have loaded a library since.
            (self.tid, self.regions) =
                procfs::regions(self.pid).ok().filter(|now| !now.1.is_empty())?;
            find(&self.regions)
        })
    }
}

fn open_image(tid: u32, region: &Region, options: &Options) -> Result<Image> {
    let binary = if let Some(id) = region.file {
        let (file, metadata) = mapped_file(tid, crate::sys::monotonic_ns(), region, id)?;
        let mut magic = [0; 4];
        if file.read_exact_at(&mut magic, 0).is_err() || magic != object::elf::ELFMAG {
            return Ok(Image::Other);
        }
        Binary::from_file(file, display_path(region, Some(&metadata)))?.in_root(&root_of(tid))
    } else {
        let mut image = vec![0; (region.addresses.end - region.addresses.start) as usize];
        File::open(format!("/proc/{tid}/mem"))?
            .read_exact_at(&mut image, region.addresses.start)?;
        Binary::from_bytes(image, "[vdso]")?
    };
    Ok(Image::Elf(binary.clone(), Symbolizer::new(binary, options).into()))
}
