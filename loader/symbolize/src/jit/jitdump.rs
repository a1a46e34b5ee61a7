//! Reads `jit-PID.dump`, perf's log of the code that a runtime loads and moves.
//!
//! This is our own parser because the file is untrusted and still being written: it must bound its
//! memory, skip the code in each record, and stop cleanly at a partial record.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use ehbpf_elf::LazyBytes;
use ehbpf_elf::limits::truncate_name;
use foldhash::{HashMap, HashSet};
use gimli::{Reader, RunTimeEndian};

use super::history::RangeHistory;
use crate::byte_source::{ByteSource, Slice};
use crate::error::{Error, malformed};
use crate::frame::Frame;
use crate::limits;

const HEADER_BYTES: u64 = 40;
const RECORD_HEADER_BYTES: u64 = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;
/// The header flag which says that times are the CPU's own counter. Samples have no such time to
/// compare.
const ARCH_TIMESTAMP: u64 = 1;
/// V8 puts this value in the header's padding.
const V8_PADDING: u32 = 0xdead_beef;
/// V8 and LLVM add this to the addresses in their line tables. It is the size of the ELF header
/// that `perf inject` would put before the code.
const LINE_SHIFT: u64 = 0x40;
/// The most that is read of a load or move record. A load record ends with the code, which is not
/// needed.
const MAX_LOAD_BYTES: u64 = 4 << 10;
const MAX_DEBUG_INFO_BYTES: u64 = 64 << 20;

/// The functions of a jitdump file, with the time during which each was at each address.
#[derive(Default)]
pub struct JitDump {
    functions: Vec<JitFunction>,
    /// Sorted by the time at which each began.
    placements: Vec<Placement>,
    history: RangeHistory,
}

struct JitFunction {
    name: Arc<str>,
    /// Sorted by offset.
    lines: Vec<JitLine>,
}

struct JitLine {
    offset: u64,
    line: u32,
    file: Arc<str>,
}

/// The addresses that a function had from the time `from` to the time `until`.
struct Placement {
    start: u64,
    end: u64,
    from: u64,
    until: u64,
    function: usize,
}

impl JitDump {
    /// Returns whether `path` names a jitdump. A runtime maps that file into memory to announce it.
    pub fn is_marker(path: impl AsRef<Path>) -> bool {
        let name = path.as_ref().file_name().and_then(|name| name.to_str());
        let pid = name.and_then(|name| name.strip_prefix("jit-")?.strip_suffix(".dump"));
        pid.is_some_and(|pid| pid.starts_with(|c: char| c.is_ascii_digit()))
    }

    /// Reads the complete records that the file holds now. `path` appears in messages.
    pub fn from_file(file: File, path: impl AsRef<Path>) -> Result<Self, Error> {
        let parsed = super::snapshot(file).and_then(Self::parse);
        parsed.map_err(|error| Error::io(path.as_ref(), error))
    }

    fn parse(source: ByteSource) -> io::Result<Self> {
        let file = LazyBytes::new(source.clone(), source.len());
        let header = file.read_up_to(0, HEADER_BYTES)?;
        let endian = match header.first_chunk() {
            Some(b"DTiJ") => RunTimeEndian::Little,
            Some(b"JiTD") => RunTimeEndian::Big,
            Some(_) => return Err(malformed("not a jitdump file")),
            None => return Ok(Self::default()),
        };
        let Ok((mut offset, mut parser)) = JitDumpParser::new(Slice::new(&header, endian)) else {
            return Ok(Self::default());
        };
        while let Ok(header) = file.read(offset, RECORD_HEADER_BYTES) {
            let (kind, size, time) =
                record_header(Slice::new(&header, endian)).map_err(malformed)?;
            // The rest of the file is not written yet, or is space that the runtime has reserved.
            if size < RECORD_HEADER_BYTES || size > file.len() - offset {
                break;
            }
            let wanted = match kind {
                CODE_LOAD | CODE_MOVE => MAX_LOAD_BYTES,
                DEBUG_INFO => MAX_DEBUG_INFO_BYTES,
                _ => 0,
            };
            let body =
                file.read(offset + RECORD_HEADER_BYTES, wanted.min(size - RECORD_HEADER_BYTES));
            let Ok(body) = body else { break };
            // A malformed record is skipped, and the records after it are still read.
            let _ = parser.add(kind, time, Slice::new(&body, endian));
            // Count every record as if it were a function, so that the limit bounds their number
            // too.
            parser.held_bytes += size_of::<JitFunction>() + size_of::<Placement>();
            limits::check_held(parser.held_bytes)?;
            offset += size;
        }
        let mut dump = parser.dump;
        dump.placements.sort_by_key(|placement| placement.from);
        dump.history = RangeHistory::new(dump.placements.iter().map(|p| p.start..p.end))?;
        Ok(dump)
    }

    /// Returns the function that was at a run-time address at `time`, in nanoseconds of
    /// `CLOCK_MONOTONIC`. With `u64::MAX`, returns the last function that was ever there.
    pub fn lookup(&self, address: u64, time: u64) -> Option<Frame> {
        let loaded = self.placements.partition_point(|placement| placement.from <= time);
        let placement = &self.placements[self.history.last_at(address, loaded)?];
        if placement.until <= time && time != u64::MAX {
            return None;
        }
        let function = &self.functions[placement.function];
        let rows = function.lines.partition_point(|row| row.offset <= address - placement.start);
        let row = function.lines[..rows].last();
        Some(Frame {
            file: row.map(|row| row.file.clone()).filter(|file| !file.is_empty()),
            line: row.map(|row| row.line).filter(|&line| line != 0),
            ..Frame::named(function.name.clone())
        })
    }
}

fn record_header(mut input: Slice) -> gimli::Result<(u32, u64, u64)> {
    Ok((input.read_u32()?, input.read_u32()?.into(), input.read_u64()?))
}

#[derive(Default)]
struct JitDumpParser {
    dump: JitDump,
    has_times: bool,
    is_v8: bool,
    held_bytes: usize,
    /// Line tables that wait for their code, by its address. A table comes before its load record.
    pending_lines: HashMap<u64, Vec<JitLine>>,
    /// The index of the last placement at each start address.
    latest: HashMap<u64, usize>,
    files: HashSet<Arc<str>>,
}

impl JitDumpParser {
    /// Parses the file's header. Returns the offset of the first record, and the parser.
    fn new(mut header: Slice) -> gimli::Result<(u64, Self)> {
        let (_magic, _version, size) = (header.read_u32()?, header.read_u32()?, header.read_u32()?);
        let (_machine, padding, _pid) =
            (header.read_u32()?, header.read_u32()?, header.read_u32()?);
        let (_time, flags) = (header.read_u64()?, header.read_u64()?);
        let parser = Self {
            has_times: flags & ARCH_TIMESTAMP == 0,
            is_v8: padding == V8_PADDING,
            ..Self::default()
        };
        Ok((u64::from(size).max(HEADER_BYTES), parser))
    }

    fn add(&mut self, kind: u32, time: u64, mut body: Slice) -> gimli::Result<()> {
        let time = if self.has_times { time } else { 0 };
        if kind == DEBUG_INFO {
            return self.add_lines(body);
        }
        let (_pid_and_tid, _vma, address) = (body.read_u64()?, body.read_u64()?, body.read_u64()?);
        if kind == CODE_LOAD {
            let (size, _index) = (body.read_u64()?, body.read_u64()?);
            let name = body.read_null_terminated_slice().unwrap_or(body);
            self.held_bytes += name.len();
            self.place(address, size, time, self.dump.functions.len());
            self.dump.functions.push(JitFunction {
                name: name.to_string_lossy().into(),
                lines: self.pending_lines.remove(&address).unwrap_or_default(),
            });
        } else {
            let (new_address, size) = (body.read_u64()?, body.read_u64()?);
            if let Some(old) = self.latest.remove(&address) {
                if self.has_times {
                    self.dump.placements[old].until = time;
                }
                self.place(new_address, size, time, self.dump.placements[old].function);
            }
        }
        Ok(())
    }

    fn place(&mut self, start: u64, size: u64, from: u64, function: usize) {
        self.latest.insert(start, self.dump.placements.len());
        self.dump.placements.push(Placement {
            start,
            end: start.saturating_add(size),
            from,
            until: u64::MAX,
            function,
        });
    }

    fn add_lines(&mut self, mut body: Slice) -> gimli::Result<()> {
        let (code, count) = (body.read_u64()?, body.read_u64()?);
        let (mut rows, mut file) = (Vec::new(), Arc::<str>::default());
        for _ in 0..count {
            let (address, line, _column) = (body.read_u64()?, body.read_u32()?, body.read_u32()?);
            let name = body.read_null_terminated_slice()?;
            // A name of 0xff means the same file as in the previous row.
            if *name != *b"\xff" && *name != *file.as_bytes() {
                let name = truncate_name(&name);
                file = self.files.get(&*name).cloned().unwrap_or_else(|| name.into());
                if self.files.insert(file.clone()) {
                    self.held_bytes += size_of::<JitLine>() + file.len();
                }
            }
            rows.push(JitLine { offset: address.saturating_sub(code), line, file: file.clone() });
        }
        rows.sort_by_key(|row| row.offset);
        // LLVM doesn't mark its files. But its tables have a row for the first instruction, which
        // shows the shift.
        if self.is_v8 || rows.first().is_some_and(|row| row.offset == LINE_SHIFT) {
            rows.iter_mut().for_each(|row| row.offset = row.offset.saturating_sub(LINE_SHIFT));
        }
        self.held_bytes += size_of_val(rows.as_slice());
        self.pending_lines.insert(code, rows);
        Ok(())
    }
}
