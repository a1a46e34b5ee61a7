//! Finds the table in a binary, and the two addresses that the table's offsets count from.

use std::ops::Range;

use ehbpf_elf::{Elf, Input, RecordFormat, Section};

use crate::bytes::u32_at;
use crate::header::{PcHeader, TEXT_START_OFFSET};
use crate::memory::LoadedMemory;
use crate::{Error, PcLineTable, confirm};

/// The names that the table's own section may have.
const TABLE_SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
/// Other sections that only Go binaries have. An external linker may merge the table into
/// `.data.rel.ro`, but it keeps these.
const MARKER_SECTIONS: [&str; 3] = [".go.buildinfo", ".note.go.buildid", ".noptrdata"];

/// The index of the word in the runtime's `moduledata` that points to the function names.
const MODULE_NAMES_WORD: u64 = 1;
/// The index of the word in the runtime's `moduledata` that holds the start of the code.
const MODULE_TEXT_WORD: u64 = 22;
/// The index of the word in `moduledata` that holds the start of the first function.
const MODULE_MIN_PC_WORD: u64 = 20;
/// The words of `moduledata` among which `gofunc` is looked for. It is word 38 in Go 1.18, word 40
/// in Go 1.20, and word 43 in Go 1.27.
const MODULE_FUNCDATA_WORDS: Range<u64> = 32..64;

/// The most candidates for the table, or for the module data, that are checked. Each check may scan
/// the whole file.
const MAX_CANDIDATES: usize = 8;

/// Returns whether the file has a section that only Go binaries have. A file that has sections,
/// but none of those, need not be searched for a table.
pub fn has_go_sections<I: Input + Clone>(elf: &Elf<I>) -> bool {
    TABLE_SECTIONS.iter().chain(&MARKER_SECTIONS).any(|name| elf.section(name).is_some())
}

/// Returns the section that holds the table, unless the linker has merged it into another.
pub fn table_section<I: Input + Clone>(elf: &Elf<I>) -> Option<&Section> {
    TABLE_SECTIONS.iter().find_map(|name| elf.section(name))
}

/// Where a file's table is. It borrows nothing, so it can be kept beside the file's bytes and
/// turned into a [`PcLineTable`](crate::PcLineTable) cheaply for each look-up.
#[derive(Debug, Clone)]
pub struct TableLocation {
    pub(crate) table: Range<usize>,
    pub(crate) text_start: u64,
    /// The file offsets of the symbol `go:func.*`, which holds the inline trees.
    pub(crate) funcdata: Option<Range<usize>>,
    is_confirmed: bool,
}

impl TableLocation {
    /// Searches an ELF file for the table. Returns `None` if the file is not a Go binary.
    pub fn find(bytes: &[u8]) -> Result<Option<Self>, Error> {
        let elf = Elf::parse(bytes).ok();
        let Some(elf) = elf.filter(|elf| elf.format() == RecordFormat::LITTLE_ENDIAN_64) else {
            return Ok(None);
        };
        let memory = LoadedMemory::of(&elf);
        if let Some(section) = table_section(&elf) {
            return Self::at(&memory, section.address).map(Some);
        }
        if elf.has_section_names() && !has_go_sections(&elf) {
            return Ok(None);
        }
        // A program may embed another Go binary, so only a table that module data points to counts.
        Ok(memory
            .words()
            .filter(|&(_, word)| PcHeader::may_start_with(word))
            .filter_map(|(address, _)| Some((address, header_at(&memory, address).ok()?.1)))
            .take(MAX_CANDIDATES)
            .find(|(address, header)| find_module(&memory, *address, header).is_some())
            .and_then(|(address, _)| Self::at(&memory, address).ok()))
    }

    /// Returns whether the table's contents confirm its layout. If they don't, only the functions'
    /// names and addresses can be trusted: a line may be that of an inlined function.
    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    fn at(memory: &LoadedMemory, address: u64) -> Result<Self, Error> {
        let (table, header) = header_at(memory, address)?;
        let module = find_module(memory, address, &header);
        let field = |word: u64| memory.pointer_at(module?.checked_add(8 * word)?);
        let first_offset = u64::from(u32_at(header.functions, 0).unwrap_or(0));
        let text_start = field(MODULE_TEXT_WORD)
            .filter(|text| Some(text.wrapping_add(first_offset)) == field(MODULE_MIN_PC_WORD))
            .or_else(|| memory.pointer_at(address + TEXT_START_OFFSET))
            .ok_or(Error::NoTextStart)?;
        let mut location = Self { table, text_start, funcdata: None, is_confirmed: false };
        let table = PcLineTable::at(memory.bytes, &location)?;
        if let Some(magic) = header.unknown_magic {
            let has_names = confirm::has_valid_names(&table);
            return if has_names { Ok(location) } else { Err(Error::UnsupportedFormat(magic)) };
        }
        let sample = confirm::with_inlined_calls(&table);
        location.funcdata = MODULE_FUNCDATA_WORDS
            .filter_map(|word| memory.file_range_from(field(word)?))
            .find(|range| confirm::holds_inline_trees(&memory.bytes[range.clone()], &sample));
        location.is_confirmed = location.funcdata.is_some() || sample.is_empty();
        Ok(location)
    }
}

fn header_at<'a>(
    memory: &LoadedMemory<'a>,
    address: u64,
) -> Result<(Range<usize>, PcHeader<'a>), Error> {
    let range = memory.file_range_from(address).ok_or(Error::CorruptHeader)?;
    Ok((range.clone(), PcHeader::parse(&memory.bytes[range])?))
}

/// Finds `runtime.firstmoduledata`, which starts with pointers to the table and to its function names.
fn find_module(memory: &LoadedMemory, table: u64, header: &PcHeader) -> Option<u64> {
    let names = table.checked_add(header.names_offset)?;
    let mut candidates = memory.addresses_holding(table).take(MAX_CANDIDATES);
    candidates.find(|at| memory.pointer_at(at.wrapping_add(8 * MODULE_NAMES_WORD)) == Some(names))
}
