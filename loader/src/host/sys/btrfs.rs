//! Searches the trees of a btrfs file system with `BTRFS_IOC_TREE_SEARCH`, which needs
//! `CAP_SYS_ADMIN`.

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::{FromBytes, FromZeros};

const TREE_SEARCH: libc::Ioctl = 0xd000_9411_u32 as libc::Ioctl;

/// The kernel's `btrfs_ioctl_search_args`.
#[derive(FromBytes)]
#[repr(C)]
struct SearchArgs {
    tree: u64,
    objects: [u64; 2],
    offsets: [u64; 2],
    transactions: [u64; 2],
    kinds: [u32; 2],
    count: u32,
    _unused: [u32; 9],
    items: [u8; 3992],
}

const _: () = assert!(size_of::<SearchArgs>() == 4096);

/// The kernel's `btrfs_ioctl_search_header`.
#[derive(FromBytes)]
#[repr(C)]
struct SearchHeader {
    _transaction: u64,
    object: u64,
    _offset: u64,
    kind: u32,
    length: u32,
}

pub struct Item {
    pub object: u64,
    pub kind: u32,
    pub bytes: Vec<u8>,
}

/// Returns the first items of these objects in a tree, as many as fit in a page, sorted by object
/// and then by kind. `file` is any file on the file system.
pub fn items(
    file: BorrowedFd<'_>,
    tree: u64,
    objects: RangeInclusive<u64>,
) -> io::Result<Vec<Item>> {
    let mut search = SearchArgs {
        tree,
        objects: [*objects.start(), *objects.end()],
        offsets: [0, u64::MAX],
        transactions: [0, u64::MAX],
        kinds: [0, u8::MAX.into()],
        count: u32::MAX,
        ..SearchArgs::new_zeroed()
    };
    // SAFETY: the request reads and writes one `SearchArgs`, for which any bytes are valid.
    super::checked(unsafe { libc::ioctl(file.as_raw_fd(), TREE_SEARCH, &raw mut search) }.into())?;
    let mut rest = &search.items[..];
    let next = || {
        let (header, after) = SearchHeader::read_from_prefix(rest).ok()?;
        let bytes;
        (bytes, rest) = after.split_at_checked(header.length as usize)?;
        Some(Item { object: header.object, kind: header.kind, bytes: bytes.to_vec() })
    };
    Ok(std::iter::from_fn(next).take(search.count as usize).collect())
}
