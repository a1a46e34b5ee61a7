//! Reads a symbfile, and looks addresses up in it.

use std::cmp::Reverse;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use ehbpf_fs::Root;
use foldhash::{HashMap, HashSet};
use prost::Message;

use super::{BUILD_ID_PREFIX, MAGIC, MAX_RECORD_BYTES, messages};
use crate::demangle::demangle_mangled;
use crate::error::{Error, malformed};
use crate::frame::{Frame, MAX_INLINE_DEPTH};
use crate::intervals::{AddressInterval, IntervalMap};
use crate::limits;
use crate::range::Line;

/// The ranges and return pads of a symbfile, which stand in for a binary.
#[derive(Default)]
pub struct Symbfile {
    build_id: Option<Vec<u8>>,
    nodes: Vec<StoredRange>,
    innermost: IntervalMap<u32>,
    return_pads: HashMap<u64, Box<[Frame]>>,
}

/// A range, with the index of the one that it is inlined into.
struct StoredRange {
    address: u64,
    function: Arc<str>,
    file: Option<Arc<str>>,
    call_file: Option<Arc<str>>,
    call_line: u32,
    caller: Option<u32>,
    lines: Box<[Line]>,
}

impl Symbfile {
    /// Reads the symbfile at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = Root::host().open_file(path);
        let file = file.and_then(|file| limits::check_file(file.metadata()?.len()).map(|()| file));
        Self::from_reader(file.map_err(|error| Error::io(path, error))?, path)
    }

    /// Reads a symbfile from a stream. `name` appears in messages.
    pub fn from_reader(input: impl Read, name: impl AsRef<Path>) -> Result<Self, Error> {
        let parsed = SymbfileParser::default().parse(&mut BufReader::new(input));
        parsed.map_err(|error| Error::io(name.as_ref(), error))
    }

    /// Returns whether the file at `path` starts with a symbfile's magic word.
    #[doc(hidden)]
    pub fn is_at(path: impl AsRef<Path>) -> bool {
        Root::host().open_file(path).is_ok_and(|mut file| has_magic(&mut file))
    }

    /// The binary's GNU build ID. Only symbfiles that this library wrote carry it.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.build_id.as_deref()
    }

    /// Returns the frames at an ELF address, innermost first. A return pad matches only its own
    /// address, which is the return address minus one.
    pub fn lookup(&self, address: u64) -> Vec<Frame> {
        if let Some(frames) = self.return_pads.get(&address) {
            return frames.to_vec();
        }
        let mut frames = Vec::new();
        let Some(mut node) = self.innermost.get(address).map(|i| &self.nodes[i as usize]) else {
            return frames;
        };
        let rows =
            node.lines.partition_point(|row| u64::from(row.offset) <= address - node.address);
        let (mut file, mut line) =
            (&node.file, node.lines[..rows].last().map_or(0, |row| row.line));
        loop {
            frames.push(frame(&node.function, file.as_ref(), line, node.caller.is_some()));
            let Some(caller) = node.caller.map(|index| &self.nodes[index as usize]) else {
                return frames;
            };
            file = if node.call_file.is_some() { &node.call_file } else { &caller.file };
            (line, node) = (node.call_line, caller);
        }
    }
}

fn frame(function: &Arc<str>, file: Option<&Arc<str>>, line: u32, inlined: bool) -> Frame {
    Frame {
        function: function.clone(),
        file: file.filter(|file| !file.is_empty()).cloned(),
        line: Some(line).filter(|&line| line != 0),
        inlined,
    }
}

fn has_magic(input: &mut dyn Read) -> bool {
    let mut magic = [0; MAGIC.len()];
    input.read_exact(&mut magic).is_ok() && magic == *MAGIC
}

#[derive(Default)]
struct SymbfileParser {
    file: Symbfile,
    table: Vec<Arc<str>>,
    strings: HashSet<Arc<str>>,
    /// The bytes in `strings`, which demangling can make far longer than they were.
    held_bytes: usize,
    previous_address: Option<u64>,
    /// The index of the latest range at each depth.
    open: Vec<u32>,
    /// The addresses of each range, with the index of its outermost caller.
    layers: Vec<(u32, AddressInterval<u32>)>,
}

impl SymbfileParser {
    fn parse(mut self, input: &mut dyn BufRead) -> io::Result<Symbfile> {
        if !has_magic(input) {
            return Err(malformed("not a symbfile"));
        }
        let (mut payload, mut number) = (Vec::new(), 0);
        while number == 0 || !input.fill_buf()?.is_empty() {
            number += 1;
            let added = read_record(input, &mut payload).and_then(|kind| match kind {
                _ if number == 1 && kind != messages::HEADER => Err(malformed("not a header")),
                messages::RANGE => self.range(decode(&payload)?),
                messages::RETURN_PAD => self.return_pad(decode(&payload)?),
                messages::STRING_TABLE => self.string_table(decode(&payload)?),
                // Skip the types of record that later versions of the format may add.
                _ => Ok(()),
            });
            added.map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => malformed(format!("truncated in record {number}")),
                kind => io::Error::new(kind, format!("record {number}: {error}")),
            })?;
        }
        // A writer puts its best source of names first, so of two functions at an address the first
        // wins.
        self.layers.sort_by_key(|&(outermost, _)| Reverse(outermost));
        let layers = Vec::from_iter(self.layers.into_iter().map(|(_, layer)| layer));
        self.file.innermost = IntervalMap::from_layers(&layers);
        Ok(self.file)
    }

    fn string_table(&mut self, table: messages::StringTableRecord) -> io::Result<()> {
        let id = table.strings.first().and_then(|first| first.strip_prefix(BUILD_ID_PREFIX));
        if let Some(digits) = id {
            self.file.build_id = hex::decode(digits).ok();
        }
        self.table =
            table.strings.iter().map(|text| self.intern(text)).collect::<io::Result<_>>()?;
        Ok(())
    }

    fn intern(&mut self, text: &str) -> io::Result<Arc<str>> {
        let demangled = demangle_mangled(text);
        let text = demangled.as_deref().unwrap_or(text);
        if let Some(known) = self.strings.get(text) {
            return Ok(known.clone());
        }
        self.held_bytes += text.len();
        limits::check_held(self.held_bytes)?;
        let text = Arc::<str>::from(text);
        self.strings.insert(text.clone());
        Ok(text)
    }

    fn indexed(&self, index: u32) -> io::Result<&Arc<str>> {
        let text = self.table.get(index as usize);
        text.ok_or_else(|| malformed(format!("string {index} is not in the table")))
    }

    fn string(&mut self, text: Option<String>, index: Option<u32>) -> io::Result<Option<Arc<str>>> {
        match index {
            Some(index) => Ok(Some(self.indexed(index)?.clone())),
            None => text.map(|text| self.intern(&text)).transpose(),
        }
    }

    fn address(&mut self, absolute: Option<u64>, delta: Option<i64>) -> io::Result<u64> {
        let relative = || Some(self.previous_address.unwrap_or(0).wrapping_add_signed(delta?));
        self.previous_address = absolute.or_else(relative);
        self.previous_address.ok_or_else(|| malformed("it has no address"))
    }

    fn range(&mut self, range: messages::RangeRecord) -> io::Result<()> {
        let start = self.address(range.address, range.address_delta)?;
        let depth = range.depth as usize;
        check_frames(depth + 1)?;
        if depth > self.open.len() {
            return Err(malformed(format!("a range of depth {depth} has no caller")));
        }
        self.open.truncate(depth);
        let table = range.line_table.unwrap_or_default();
        if table.offset_deltas.len() != table.lines.len() {
            return Err(malformed("its line table's columns differ in length"));
        }
        let mut offset = 0u32;
        let rows = table.offset_deltas.into_iter().zip(table.lines).map(|(delta, line)| {
            offset = offset.saturating_add(delta);
            Line { offset, line }
        });
        let function = self.string(range.function, range.function_index)?;
        let node = StoredRange {
            address: start,
            function: function.ok_or_else(|| malformed("it has no function"))?,
            file: self.string(range.file, range.file_index)?,
            call_file: self.string(range.call_file, range.call_file_index)?,
            call_line: range.call_line,
            caller: self.open.last().copied(),
            lines: rows.collect(),
        };
        let value = u32::try_from(self.file.nodes.len()).map_err(malformed)?;
        let end = start.saturating_add(range.length);
        self.file.nodes.push(node);
        self.open.push(value);
        self.layers.push((self.open[0], AddressInterval { start, end, value }));
        Ok(())
    }

    fn return_pad(&mut self, pad: messages::ReturnPadRecord) -> io::Result<()> {
        let address = self.address(pad.address, pad.address_delta)?;
        let count = pad.function_indexes.len();
        check_frames(count)?;
        if pad.file_indexes.len() != count || pad.lines.len() != count {
            return Err(malformed("its columns differ in length"));
        }
        let frames = (0..count).rev().map(|depth| {
            let function = self.indexed(pad.function_indexes[depth])?;
            let file = self.indexed(pad.file_indexes[depth])?;
            Ok(frame(function, Some(file), pad.lines[depth], depth > 0))
        });
        let frames = frames.collect::<io::Result<_>>()?;
        self.file.return_pads.insert(address, frames);
        Ok(())
    }
}

fn check_frames(count: usize) -> io::Result<()> {
    if count > MAX_INLINE_DEPTH {
        return Err(malformed(format!("an address has more than {MAX_INLINE_DEPTH} frames")));
    }
    Ok(())
}

fn decode<M: Message + Default>(payload: &[u8]) -> io::Result<M> {
    M::decode(payload).map_err(malformed)
}

/// Reads a record's payload, and returns the record's type.
fn read_record(input: &mut dyn Read, payload: &mut Vec<u8>) -> io::Result<u64> {
    let (length, kind) = (read_varint(input)?, read_varint(input)?);
    if length > MAX_RECORD_BYTES {
        return Err(malformed(format!("longer than {} MiB", MAX_RECORD_BYTES >> 20)));
    }
    payload.resize(length as usize, 0);
    input.read_exact(payload)?;
    Ok(kind)
}

/// Reads a protobuf varint. prost's decoder is not used, because it needs a buffer and this is a
/// stream.
fn read_varint(input: &mut dyn Read) -> io::Result<u64> {
    let (mut value, mut byte) = (0, [0]);
    for shift in (0..64).step_by(7) {
        input.read_exact(&mut byte)?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(value);
        }
    }
    Err(malformed("a varint is longer than 10 bytes"))
}
