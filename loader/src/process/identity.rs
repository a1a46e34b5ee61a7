//! Decides whether a file is the one that a perf record describes, where `stat` can't tell.
//!
//! On overlayfs and btrfs, `stat` gives another device than the kernel's records do. On btrfs,
//! all subvolumes also share the device of the records, though each numbers its own inodes.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use super::records::{self, Change};
use super::region::Region;
use crate::host::sys::{FileSystem, btrfs, mapping_record};

// Constants of btrfs's on-disk format.
const TREE_OF_ROOTS: u64 = 1;
const TOP_SUBVOLUME: u64 = 5;
const FIRST_SUBVOLUME: u64 = 256;
const LAST_SUBVOLUME: u64 = -256_i64 as u64;
const INODE_ITEM: u32 = 1;
const LINK_ITEMS: [u32; 2] = [12, 13];
const EXTENT_ITEM: u32 = 108;
const ROOT_ITEM: u32 = 132;
/// The bytes of an inode item that hold the size and the mtime.
const SIZE_AND_TIME: [std::ops::Range<usize>; 2] = [16..24, 136..148];

/// Returns whether the kernel would describe a mapping of `file` as it has described `region`'s
/// file.
pub(super) fn fits_record(file: &File, region: &Region) -> io::Result<bool> {
    let bytes = mapping_record::of(file.as_fd())?;
    Ok(records::parse(&bytes).any(|(_, change)| match change {
        Change::Mapped { region: own, .. } => {
            own.file == region.file
                && (region.inode_generation.is_none()
                    || own.inode_generation == region.inode_generation)
        }
        _ => false,
    }))
}

/// Returns whether several btrfs subvolumes of `file`'s file system have different files with this
/// inode number and name, so that a record may mean any of them. A snapshot's unchanged copy counts
/// as the same file. Without permission to search the subvolumes it returns false, and only the
/// inode's generation tells the files apart.
pub(super) fn is_ambiguous(file: &File, inode: u64, name: &[u8]) -> bool {
    if !FileSystem::Btrfs.holds(file) {
        return false;
    }
    let link = [&(name.len() as u16).to_le_bytes(), name].concat();
    let has_name = |item: &btrfs::Item| {
        LINK_ITEMS.contains(&item.kind) && item.bytes.windows(link.len()).any(|part| part == link)
    };
    let mut namesakes = subvolumes(file).into_iter().filter_map(|subvolume| {
        let items = btrfs::items(file.as_fd(), subvolume, inode..=inode).ok()?;
        items.iter().any(has_name).then(|| fingerprint(&items))
    });
    namesakes.next().is_some_and(|first| namesakes.any(|other| other != first))
}

/// Returns bytes that a snapshot's copy of a file shares with its original. btrfs writes the inode
/// item late, so the file's extents are included too.
fn fingerprint(items: &[btrfs::Item]) -> Vec<u8> {
    let inode = items.iter().filter(|item| item.kind == INODE_ITEM);
    let inode = inode.flat_map(|item| SIZE_AND_TIME.map(|field| item.bytes.get(field))).flatten();
    let extents = items.iter().filter(|item| item.kind == EXTENT_ITEM);
    inode.chain(extents.map(|item| &item.bytes[..])).flatten().copied().collect()
}

fn subvolumes(file: &File) -> Vec<u64> {
    let (mut found, mut next) = (vec![TOP_SUBVOLUME], FIRST_SUBVOLUME);
    while let Ok(items) = btrfs::items(file.as_fd(), TREE_OF_ROOTS, next..=LAST_SUBVOLUME)
        && let Some(last) = items.last()
    {
        next = last.object + 1;
        found.extend(items.iter().filter(|item| item.kind == ROOT_ITEM).map(|item| item.object));
    }
    found
}
