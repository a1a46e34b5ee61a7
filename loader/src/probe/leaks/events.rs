//! The events of `--leaks`, and the map that tells BPF what each of their sites is.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use aya::maps::{HashMap, MapData};
use ehbpf_elf::FileOffset;
use ehbpf_runtime::layout::{Action, AllocatorSignature, SiteKey};
use ehbpf_runtime::{Map, Trigger};
use zerocopy::transmute;

use super::sites::AllocatorSite;
use super::{load, locked};
use crate::binary::FileId;
use crate::host::sys::memory::restore_code;
use crate::maps::KernelUnwinder;
use crate::probe::{self, Armed, Point, ProbeKind};
use crate::process::procfs;

pub struct AllocatorEvents {
    /// This lock is never held for long: the thread that reads the rings needs it for each new
    /// process.
    armed: Mutex<EventList>,
    sites: Mutex<HashMap<MapData, [u8; size_of::<SiteKey>()], u64>>,
    walker: OwnedFd,
    wait: OwnedFd,
    last_cookie: AtomicU64,
}

/// The armed events, and the sites of each, at the same index.
#[derive(Default)]
struct EventList {
    armed: Vec<Armed>,
    contents: Vec<EventSites>,
}

/// The sites of one event, which are all in one file.
struct EventSites {
    file: FileId,
    cookie: u64,
    sites: Vec<(FileOffset, AllocatorSignature)>,
}

impl AllocatorEvents {
    pub fn new(unwinder: &KernelUnwinder) -> Result<Self> {
        Ok(Self {
            armed: Mutex::default(),
            sites: Mutex::new(unwinder.maps.typed(Map::Sites)?),
            walker: unwinder.entry(Trigger::Allocator).try_clone_to_owned()?,
            wait: load(unwinder, &ehbpf_runtime::holds::wait_program(unwinder.config()))?,
            last_cookie: AtomicU64::new(0),
        })
    }

    pub fn with_armed<T>(&self, work: impl FnOnce(&mut [Armed]) -> T) -> T {
        work(&mut locked(&self.armed).armed)
    }

    /// Defines an event in each file for those of `sites` that are new, and calls `watch` to set
    /// their breakpoints.
    pub fn add(
        &self,
        sites: &[AllocatorSite],
        watch: impl FnOnce(&mut [Armed]) -> Result<()>,
    ) -> Result<()> {
        let mut new = EventList::default();
        for (file, sites) in self.new_sites_by_file(sites)? {
            let instruction = |site: &&AllocatorSite| probe::ProbeSite::Instruction {
                file: site.file.clone(),
                offset: site.offset,
                semaphore: None,
            };
            let instructions = sites.iter().map(instruction).collect();
            let point = Point { probe: 0, kind: ProbeKind::Entry, sites: instructions, spec: None };
            let holds = sites.iter().any(|site| site.signature.action as u8 >= Action::Load as u8);
            let programs = [self.walker.as_fd(), self.wait.as_fd()];
            let cookie = self.last_cookie.fetch_add(1, Ordering::Relaxed) + 1;
            new.armed.push(Armed::with_programs(&point, &programs[..=usize::from(holds)], cookie)?);
            let sites = sites.iter().map(|site| (site.offset, site.signature)).collect();
            new.contents.push(EventSites { file, cookie, sites });
        }
        watch(&mut new.armed)?;
        // The code may already be running, so the allocating sites are enabled last. No block may
        // be recorded before its return and its `free` can be.
        for allocates in [false, true] {
            for &EventSites { cookie: event, ref sites, .. } in &new.contents {
                for &(offset, signature) in sites {
                    if (signature.action == Action::Allocate) == allocates {
                        let key: [u8; _] = transmute!(SiteKey { event, offset: offset.0 });
                        let added = locked(&self.sites).insert(key, signature.bits(), 0);
                        added.context("there are too many probes; raise --max-map-memory")?;
                    }
                }
            }
        }
        let mut table = locked(&self.armed);
        table.armed.append(&mut new.armed);
        table.contents.append(&mut new.contents);
        Ok(())
    }

    /// Groups the sites that have no probe yet by file. Several allocators may share a return, so
    /// of two sites at one instruction, only the first is kept.
    fn new_sites_by_file<'a>(
        &self,
        sites: &'a [AllocatorSite],
    ) -> Result<Vec<(FileId, Vec<&'a AllocatorSite>)>> {
        let mut by_file: Vec<(FileId, Vec<&AllocatorSite>)> = Vec::new();
        let (table, mut taken) = (locked(&self.armed), BTreeSet::new());
        for site in sites {
            let file = FileId::of(&site.file.file.metadata()?);
            let known = table.contents.iter().filter(|contents| contents.file == file);
            let is_known = known
                .flat_map(|it| &it.sites)
                .any(|&(offset, signature)| offset == site.offset && signature == site.signature);
            if is_known || !taken.insert((file.device, file.inode, site.offset)) {
                continue;
            }
            match by_file.iter_mut().find(|(own, _)| *own == file) {
                Some((_, sites)) => sites.push(site),
                None => by_file.push((file, vec![site])),
            }
        }
        Ok(by_file)
    }

    /// Takes the breakpoints out of our own process, where machine-wide events set them too.
    ///
    /// They would make every `malloc` of ours trap. And on older kernels, such as 6.1, a held
    /// thread holds a lock that each uprobe on its CPU needs, so we could not release that thread.
    pub fn spare_ourselves(&self) {
        // On overlayfs, `stat` and `/proc` agree only on the low half of an inode's number.
        let inode = |file: FileId| file.inode as u32;
        let probed =
            BTreeSet::from_iter(locked(&self.armed).contents.iter().map(|it| inode(it.file)));
        for region in procfs::regions(std::process::id()).unwrap_or_default().1 {
            if region.file.is_some_and(|file| probed.contains(&inode(file))) {
                // This fails only for locked memory.
                let _ = restore_code(&(region.addresses.start.0..region.addresses.end.0));
            }
        }
    }

    /// Takes every breakpoint out of a file.
    pub fn remove(&self, file: FileId) {
        let take = || {
            let mut table = locked(&self.armed);
            let index = table.contents.iter().position(|contents| contents.file == file)?;
            Some((table.armed.swap_remove(index), table.contents.swap_remove(index)))
        };
        while let Some((_armed, EventSites { cookie: event, sites, .. })) = take() {
            for (offset, _) in sites {
                // This fails only if the entry is already gone.
                let _ =
                    locked(&self.sites).remove(&transmute!(SiteKey { event, offset: offset.0 }));
            }
        }
    }
}
