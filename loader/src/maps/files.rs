//! Tells BPF which file each table belongs to, so that it can unwind a process whose mappings have
//! not been published.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use ehbpf_runtime::Map;
use ehbpf_runtime::layout::{FileCode, FileKey};
use zerocopy::transmute;

use super::Maps;
use crate::binary::{BinaryContents, TargetBinary};
use crate::host::sys::bpf::run_raw_tracepoint;
use crate::host::sys::memory::InaccessibleMapping;

/// How often BPF's look-up of our mapping is tried. It fails while another of our threads is
/// changing our mappings, or is waiting to. On a busy machine that thread may need milliseconds to
/// get a CPU, and yielding doesn't give it ours.
const ATTEMPTS: usize = 2000;
const PAUSE: Duration = Duration::from_micros(100);

pub struct FileIndex(HashMap<MapData, [u8; size_of::<FileKey>()], [u8; size_of::<FileCode>()]>);

impl FileIndex {
    pub fn new(maps: &Maps) -> Result<Self> {
        maps.typed(Map::Files).map(Self)
    }

    /// Adds a binary's file to the map. `program` is the runtime's `ADD_FILE`, and `entry` is the
    /// binary's offset in the directory. A failure is not an error: the binary's frames then only
    /// have to wait for published mappings.
    pub fn add(
        &mut self,
        program: BorrowedFd<'_>,
        binary: &TargetBinary,
        entry: usize,
    ) -> Option<()> {
        let contents = binary.contents.as_deref()?;
        let BinaryContents::File { file, .. } = contents else { return None };
        let ((offsets, shift), window) =
            (binary.code()?, InaccessibleMapping::on(file.as_fd()).ok()?);
        let (start, end) = (offsets.start.0, offsets.end.0);
        let code = FileCode { binary: entry as u64, start, end, shift };
        let code: [u64; size_of::<FileCode>() / 8] = transmute!(code);
        let arguments = [&[window.address()][..], &code].concat();
        for _ in 0..ATTEMPTS {
            if run_raw_tracepoint(program, &arguments).ok()? == 0 {
                break;
            }
            std::thread::sleep(PAUSE);
        }
        // The key describes the file as it is now, so it is wrong if the file has been rewritten.
        if !contents.is_intact() {
            self.remove(&[entry]);
        }
        Some(())
    }

    pub fn remove(&mut self, entries: &[usize]) {
        if entries.is_empty() {
            return;
        }
        for (key, code) in self.0.iter().flatten().collect::<Vec<_>>() {
            let code: FileCode = transmute!(code);
            if entries.contains(&(code.binary as usize)) {
                let _ = self.0.remove(&key);
            }
        }
    }
}
