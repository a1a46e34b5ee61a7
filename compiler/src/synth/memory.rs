//! A binary's segments, read lazily a page at a time, because most of a file that has CFI is never
//! needed.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use crate::elf::{Image, MAX_CODE_BYTES, MAX_READ};

/// No process maps anything at or above this address. Below it, adding a length to an address can't
/// overflow.
pub const USER_LIMIT: u64 = 1 << 63;
const PAGE_SIZE: u64 = 8 << 10;
/// Pages overlap by this much, so that an instruction or a pattern is whole in one of them.
const OVERLAP: u64 = 32;
const MAX_SEGMENTS: usize = 64;

pub struct SegmentCache<'a> {
    image: &'a Image<'a>,
    segments: Vec<Pages>,
    /// How many more bytes may be cached. Once this is 0, new pages appear unreadable.
    room: Cell<u64>,
}

struct Pages {
    addresses: Range<u64>,
    is_executable: bool,
    pages: OnceCell<Vec<OnceCell<Vec<u8>>>>,
}

impl<'a> SegmentCache<'a> {
    pub fn new(image: &'a Image<'a>) -> Self {
        let segments = image.headers.segments.iter().take(MAX_SEGMENTS);
        let whole = segments.filter(|segment| {
            let end = segment.addresses().end;
            segment.size > 0 && end < USER_LIMIT && image.read(end - 1, 1).is_ok()
        });
        let segments = whole.map(|segment| Pages {
            addresses: segment.addresses(),
            is_executable: segment.executable,
            pages: OnceCell::new(),
        });
        let segments = segments.collect();
        Self { image, segments, room: Cell::new(MAX_READ) }
    }

    /// Returns some of the executable bytes from `address` on, or an empty slice if it isn't code.
    pub fn code(&self, address: u64) -> &[u8] {
        let mut code = self.segments.iter().filter(|s| s.is_executable);
        let segment = code.find(|s| s.addresses.contains(&address));
        segment.map_or(&[], |segment| self.read(segment, address))
    }

    pub fn data<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut segments = self.segments.iter();
        let segment = segments.find(|s| s.addresses.contains(&address))?;
        self.read(segment, address).first_chunk().copied()
    }

    /// Calls `visit` with overlapping pieces of `range` and their addresses. The pieces aren't
    /// cached.
    pub fn scan(&self, range: Range<u64>, mut visit: impl FnMut(u64, &[u8])) {
        const PIECE: u64 = 64 << 10;
        for start in range.clone().step_by(PIECE as usize) {
            let length = (range.end - start).min(PIECE + OVERLAP);
            if let Ok(bytes) = self.image.read(start, length) {
                visit(start, &bytes);
            }
        }
    }

    /// Returns the addresses in `range` at which a short pattern starts.
    pub fn find(&self, range: Range<u64>, pattern: &[u8]) -> Vec<u64> {
        let finder = memchr::memmem::Finder::new(pattern);
        let mut found = Vec::new();
        self.scan(range, |start, bytes| {
            found.extend(finder.find_iter(bytes).map(|at| start + at as u64));
        });
        found.sort_unstable();
        found.dedup();
        found
    }

    fn read<'s>(&self, segment: &'s Pages, address: u64) -> &'s [u8] {
        let offset = address - segment.addresses.start;
        let within = offset % PAGE_SIZE;
        let pages = segment.pages.get_or_init(|| {
            // Cap the size, since a sparse file can hold terabytes.
            let size = (segment.addresses.end - segment.addresses.start).min(MAX_CODE_BYTES);
            let count = size.div_ceil(PAGE_SIZE) as usize;
            let has_room = self.take_room((count * size_of::<Vec<u8>>()) as u64);
            vec![OnceCell::new(); if has_room { count } else { 0 }]
        });
        let Some(page) = pages.get((offset / PAGE_SIZE) as usize) else { return &[] };
        let page = page.get_or_init(|| {
            let read = || self.image.read(address - within, PAGE_SIZE + OVERLAP).ok();
            self.take_room(PAGE_SIZE).then(read).flatten().unwrap_or_default().into_owned()
        });
        page.get(within as usize..).unwrap_or_default()
    }

    /// Charges `bytes` to the memory limit. Returns whether there was enough room.
    pub fn take_room(&self, bytes: u64) -> bool {
        self.room.update(|room| room.saturating_sub(bytes));
        !self.is_full()
    }

    pub fn is_full(&self) -> bool {
        self.room.get() == 0
    }
}
