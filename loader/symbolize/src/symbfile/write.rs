//! Writes a symbfile as a stream.

use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use prost::Message;
use prost::encoding::encode_varint;

use super::{BUILD_ID_PREFIX, MAGIC, MAX_RECORD_BYTES, messages};
use crate::error::malformed;
use crate::range::{Range, ReturnPad};
use crate::symbolizer::Symbolizer;

/// The size of a batch. A string table must precede the records that use it, so records are held
/// back until they and their strings take this much.
const BATCH_BYTES: usize = 1 << 20;

/// The kind of record that a symbfile is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Records {
    /// [`Range`]s, which name every address.
    Ranges,
    /// [`ReturnPad`]s, which name only callers.
    ReturnPads,
}

impl Symbolizer {
    /// Writes the binary's ranges or return pads as a symbfile, and returns how many it wrote.
    pub fn write_symbfile(&mut self, records: Records, mut output: impl Write) -> io::Result<u64> {
        let mut writer = SymbfileWriter::new(&mut output, self.search.binary.build_id())?;
        match records {
            Records::Ranges => self.ranges(|range| writer.range(&range))?,
            Records::ReturnPads => self.return_pads(|pad| writer.return_pad(&pad))?,
        }
        writer.flush()?;
        Ok(writer.count)
    }
}

struct SymbfileWriter<'a> {
    output: &'a mut dyn Write,
    indexes: HashMap<Arc<str>, u32>,
    table: messages::StringTableRecord,
    string_bytes: usize,
    batch: Vec<u8>,
    previous_address: Option<u64>,
    count: u64,
}

impl<'a> SymbfileWriter<'a> {
    fn new(output: &'a mut dyn Write, build_id: Option<&[u8]>) -> io::Result<Self> {
        let mut header = MAGIC.to_vec();
        append(&mut header, messages::HEADER, &())?;
        output.write_all(&header)?;
        let mut writer = Self {
            output,
            indexes: HashMap::default(),
            table: messages::StringTableRecord::default(),
            string_bytes: 0,
            batch: Vec::new(),
            previous_address: None,
            count: 0,
        };
        writer
            .table
            .strings
            .extend(build_id.map(|id| format!("{BUILD_ID_PREFIX}{}", hex::encode(id))));
        Ok(writer)
    }

    fn index(&mut self, text: &Arc<str>) -> u32 {
        if let Some(&index) = self.indexes.get(text) {
            return index;
        }
        let index = self.table.strings.len() as u32;
        self.indexes.insert(text.clone(), index);
        self.table.strings.push(text.to_string());
        self.string_bytes += text.len();
        index
    }

    /// Returns the index of a file's name. An unknown file is written as an empty string, because
    /// readers take a missing call file to be the caller's file.
    fn file_index(&mut self, file: &Option<Arc<str>>) -> u32 {
        self.index(&file.clone().unwrap_or_default())
    }

    /// Returns the two address fields of a record: the delta from the previous address if that
    /// fits, or else the absolute address.
    fn address(&mut self, address: u64) -> (Option<i64>, Option<u64>) {
        let previous = self.previous_address.replace(address);
        let delta = previous.and_then(|previous| address.checked_signed_diff(previous));
        (delta, delta.is_none().then_some(address))
    }

    fn range(&mut self, range: &Range) -> io::Result<()> {
        let (address_delta, address) = self.address(range.address);
        let mut line_table = messages::LineColumns::default();
        let mut previous = 0;
        for row in &range.lines {
            line_table.offset_deltas.push(row.offset - previous);
            line_table.lines.push(row.line);
            previous = row.offset;
        }
        let message = messages::RangeRecord {
            address_delta,
            address,
            length: range.length.into(),
            function_index: Some(self.index(&range.function)),
            file_index: range.file.as_ref().map(|file| self.index(file)),
            call_line: range.call_line.unwrap_or(0),
            call_file_index: (range.depth > 0).then(|| self.file_index(&range.call_file)),
            depth: range.depth,
            line_table: (!range.lines.is_empty()).then_some(line_table),
            ..Default::default()
        };
        self.push(messages::RANGE, &message)
    }

    fn return_pad(&mut self, pad: &ReturnPad) -> io::Result<()> {
        let mut message = messages::ReturnPadRecord::default();
        (message.address_delta, message.address) = self.address(pad.address);
        for frame in pad.frames.iter().rev() {
            message.function_indexes.push(self.index(&frame.function));
            message.file_indexes.push(self.file_index(&frame.file));
            message.lines.push(frame.line.unwrap_or(0));
        }
        self.push(messages::RETURN_PAD, &message)
    }

    fn push(&mut self, kind: u64, message: &impl Message) -> io::Result<()> {
        append(&mut self.batch, kind, message)?;
        self.count += 1;
        if self.batch.len() + self.string_bytes >= BATCH_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut table = Vec::new();
        append(&mut table, messages::STRING_TABLE, &std::mem::take(&mut self.table))?;
        self.output.write_all(&table)?;
        self.output.write_all(&self.batch)?;
        self.batch.clear();
        self.indexes.clear();
        self.string_bytes = 0;
        self.output.flush()
    }
}

fn append(buffer: &mut Vec<u8>, kind: u64, message: &impl Message) -> io::Result<()> {
    let length = message.encoded_len() as u64;
    if length > MAX_RECORD_BYTES {
        return Err(malformed("names too long for a symbfile record"));
    }
    encode_varint(length, buffer);
    encode_varint(kind, buffer);
    message.encode(buffer).map_err(io::Error::other)
}
