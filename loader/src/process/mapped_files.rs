//! Finds the binary behind a mapping, among those that are open or by opening its file.

use std::collections::BTreeMap;
use std::io;

use ehbpf_elf::FileOffset;
use foldhash::HashMap;

use super::region::Region;
use super::{AddressSpace, CodeMapping, MappedCode, copied_text, open, outcome, procfs};
use crate::binary::{BinaryId, BinaryRegistry, FileId, Lease, Member, Members};
use crate::host::sys::memory::copy_own;
use crate::host::sys::monotonic_ns;

/// Anonymous memory that the kernel backs with a file of its own.
const PSEUDO_FILES: [&[u8]; 3] = [b"/dev/zero", b"/SYSV", b"/anon_hugepage"];
/// A copy of a binary's code is recognized if its file's next mapping is among this many.
const MAX_COPY_PIECES: usize = 4;

/// All that a record says of a file: its id, its inode's generation and its path.
type AliasKey = (FileId, Option<u64>, Vec<u8>);

struct Alias {
    /// The file's id as `stat` gives it.
    id: FileId,
    /// When the file was last confirmed to be the only one that matches its key, on the monotonic
    /// clock.
    checked: u64,
}

#[derive(Default)]
pub struct MappedFiles {
    pub binaries: BinaryRegistry,
    /// How many mappings of files have had each [`outcome`].
    pub outcomes: BTreeMap<&'static str, u64>,
    /// On overlayfs and btrfs, records give a file another id than `stat` does, and not a unique
    /// one. These aliases find an open binary when its process exits before we can open the file.
    aliases: HashMap<AliasKey, Alias>,
    members: Members,
    vdso: Option<Lease>,
}

/// Returns whether the region maps a file that is more than anonymous memory.
fn is_real_file(region: &Region) -> bool {
    region.file.is_some() && !PSEUDO_FILES.iter().any(|name| region.path.starts_with(name))
}

impl MappedFiles {
    pub fn new(binaries: BinaryRegistry) -> Self {
        Self { binaries, ..Self::default() }
    }

    /// Returns what thread `tid` mapped into `space` at `time`. Returns `None` for the kernel's own
    /// page at the top of memory, and for its pages for uprobes, which no rule can unwind.
    pub fn mapping(
        &mut self,
        tid: u32,
        time: u64,
        region: &Region,
        space: &AddressSpace,
    ) -> Option<CodeMapping> {
        if i64::try_from(region.addresses.end.0).is_err() || region.path.starts_with(b"[uprobes") {
            return None;
        }
        let (binary, start) = match region.file {
            None if region.is_vdso() => (Some(self.vdso()), FileOffset(0)),
            // A jitdump file may still be empty, and would then be mistaken for a truncated binary.
            Some(id) if is_real_file(region) && !open::is_jitdump_marker(region) => {
                let (binary, outcome) = self.binary(tid, time, region, id);
                let member = self.member(tid, time, region, binary.as_ref());
                let outcome = if member.is_some() { outcome::OPENED } else { outcome };
                *self.outcomes.entry(outcome).or_default() += 1;
                member.map_or((binary, FileOffset(0)), |it| (Some(it.binary), it.start))
            }
            _ => (None, FileOffset(0)),
        };
        let Some(binary) = binary else {
            return Some(CodeMapping {
                addresses: region.addresses.clone(),
                code: MappedCode::Jit,
            });
        };
        binary.learn_root(|| open::known_root(tid));
        let offset = FileOffset(region.offset.0 - start.0);
        let mapping = CodeMapping::of_binary(binary, region.addresses.clone(), offset, space);
        // A program may generate code in its own data.
        Some(if mapping.is_data() {
            CodeMapping { code: MappedCode::Jit, ..mapping }
        } else {
            mapping
        })
    }

    /// Returns the mapping of a binary if `copy`, which looks like JIT code, is a copy of that
    /// binary's code in its original place. `all` is every mapping of the process, sorted.
    pub fn copied_text(&mut self, tid: u32, copy: &Region, all: &[Region]) -> Option<CodeMapping> {
        // The record of `copy` may be old, and the binary's own file may be in its place by now.
        let now = all.get(all.partition_point(|it| it.addresses.end <= copy.addresses.start))?;
        if !now.addresses.contains(&copy.addresses.start) || is_real_file(now) != is_real_file(copy)
        {
            return None;
        }
        // A binary's data follows its code, and is still mapped from the file. A copy may have been
        // made in a few pieces.
        let later = &all[all.partition_point(|it| it.addresses.start < copy.addresses.end)..];
        let mut files = later.iter().take(MAX_COPY_PIECES).filter(|it| is_real_file(it));
        let next = files.next().filter(|next| copied_text::could_precede(copy, next))?;
        let binary = self.binary(tid, monotonic_ns(), next, next.file?).0?;
        let bias = copied_text::bias(tid, copy, &binary, next)?;
        binary.learn_root(|| open::known_root(tid));
        Some(CodeMapping {
            addresses: copy.addresses.clone(),
            code: MappedCode::Binary { binary, bias },
        })
    }

    /// Returns the ELF file inside the region's file that the region maps, if there is one. `whole`
    /// is the binary of the region's file, if that is an ELF file too.
    fn member(
        &mut self,
        tid: u32,
        time: u64,
        region: &Region,
        whole: Option<&Lease>,
    ) -> Option<Member> {
        let extent = (region.offset, region.length());
        let is_past_segments = |whole: &Lease| {
            !whole.segments().is_empty() && whole.mapping_addresses(extent.0, extent.1).is_empty()
        };
        let id = region.file.filter(|_| whole.is_none_or(is_past_segments))?;
        let open = || open::mapped_file(tid, time, region, id).ok();
        let (file, metadata) = self.members.is_worth_a_search(id, region.offset).then(open)??;
        let path = open::display_path(region, Some(&metadata));
        self.members.find(&mut self.binaries, id, (&file, &metadata), &path, extent)
    }

    /// Returns our own vDSO, which every process of our architecture shares.
    pub fn vdso(&mut self) -> Lease {
        let read = || {
            let (_, regions) = procfs::regions(std::process::id()).ok()?;
            let addresses = regions.into_iter().find(Region::is_vdso)?.addresses;
            copy_own(addresses.start.0..addresses.end.0).ok()
        };
        let add =
            || self.binaries.add_vdso(read().ok_or_else(|| "ehbpf can't read its own vDSO".into()));
        self.vdso.get_or_insert_with(add).clone()
    }

    /// See [`BinaryRegistry::sweep`].
    pub fn sweep(&mut self, max_idle_sweeps: u32) -> Vec<BinaryId> {
        let evicted = self.binaries.sweep(max_idle_sweeps);
        self.aliases.retain(|_, alias| self.binaries.contains(alias.id));
        evicted
    }

    /// Returns the region's binary, or `None` if its file is not a usable ELF file, and the
    /// [`outcome`].
    fn binary(
        &mut self,
        tid: u32,
        time: u64,
        region: &Region,
        id: FileId,
    ) -> (Option<Lease>, &'static str) {
        if let Some(known) = self.binaries.find(id, time) {
            return (Some(known), outcome::OPENED);
        }
        let key = || (id, region.inode_generation, region.path.clone());
        let opened = match open::through_process(tid, time, region, id) {
            Err(error) => match self.by_alias(&key(), time, region) {
                Ok(Some(known)) => return (Some(known), outcome::OPENED),
                Ok(None) => open::in_our_root(time, region, id).and_then(|file| file.ok_or(error)),
                Err(ambiguous) => Err(ambiguous),
            },
            opened => opened,
        };
        match opened {
            Ok((file, metadata)) => {
                let own_id = FileId::of(&metadata);
                if own_id != id {
                    self.aliases.insert(key(), Alias { id: own_id, checked: 0 });
                }
                let path = open::display_path(region, Some(&metadata));
                let binary = self.binaries.add(file, &metadata, path, Some(region.offset));
                let outcome = if binary.is_some() { outcome::OPENED } else { outcome::NOT_ELF };
                (binary, outcome)
            }
            Err(error) => {
                let path = open::display_path(region, None);
                let missing = self.binaries.add_missing(id, path, error.to_string());
                (Some(missing), outcome::of_failure(&error))
            }
        }
    }

    /// Returns the binary that an earlier record with the same key led to.
    fn by_alias(
        &mut self,
        key: &AliasKey,
        time: u64,
        region: &Region,
    ) -> io::Result<Option<Lease>> {
        let id = self.aliases.get(key).map(|alias| alias.id);
        let known = id.and_then(|id| self.binaries.find(id, time));
        let file = known.as_ref().and_then(|known| known.contents.as_ref()?.file());
        if let Some((file, alias)) = file.zip(self.aliases.get_mut(key))
            && time >= alias.checked
        {
            let now = monotonic_ns();
            open::require_unambiguous(file, region, key.0)?;
            alias.checked = now;
        }
        Ok(known)
    }
}
