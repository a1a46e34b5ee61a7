//! Gets the `MMAP2` record that perf would send if a target mapped a given file.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use aya_obj::generated::{perf_event_mmap_page, perf_event_sample_format, perf_sw_ids};

use super::memory::{InaccessibleMapping, SharedMemory};
use super::perf::{PerfEvent, software};

/// Enough for a record with the longest path.
const DATA_PAGES: usize = 2;

/// Maps the file for a moment, and returns perf's record of that mapping.
pub fn of(file: BorrowedFd<'_>) -> io::Result<Vec<u8>> {
    let mut attr = software(perf_sw_ids::PERF_COUNT_SW_DUMMY);
    attr.sample_type = perf_event_sample_format::PERF_SAMPLE_TIME as u64;
    attr.set_sample_id_all(1);
    attr.set_exclude_kernel(1);
    attr.set_mmap_data(1);
    attr.set_mmap2(1);
    let (event, page) = (PerfEvent::open_raw(&attr, 0, None)?, rustix::param::page_size());
    let ring = SharedMemory::map(event.as_fd(), (1 + DATA_PAGES) * page)?;
    event.enable()?;
    drop(InaccessibleMapping::on(file)?);
    let head = ring.word(offset_of!(perf_event_mmap_page, data_head)).load(Ordering::Acquire);
    let words = ring.words()[page / 8..].iter().take(head as usize / 8);
    Ok(words.flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect())
}
