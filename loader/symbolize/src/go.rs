//! Names for Go code from `.gopclntab`, which stripping leaves in place.

use std::io;

use ehbpf_elf::{Section, abi};
use ehbpf_gopclntab::{GoFunction, PcLineTable, SourcePositions, TableLocation, has_go_sections};

use crate::elf_file::ElfFile;
use crate::error::malformed;
use crate::frame::{Frame, InlineStack};
use crate::inspect::{Symbol, SymbolKind};

/// The length at which a listed name is cut. A damaged table can give every function one long name.
const MAX_NAME: usize = 1024;

pub(crate) struct GoTable {
    /// The file's bytes, without its code and debug information.
    image: Vec<u8>,
    location: TableLocation,
    /// The start of each function, sorted.
    starts: Vec<u64>,
    /// The start address and the decoded tables of the function that was looked up last.
    positions: Option<(u64, SourcePositions)>,
}

impl GoTable {
    /// Returns `None` if the file is not a Go binary.
    pub fn load(elf: &ElfFile) -> io::Result<Option<Self>> {
        if !has_go_sections(elf) && !elf.sections().is_empty() {
            return Ok(None);
        }
        let image = read_data(elf)?;
        let Some(location) = TableLocation::find(&image).map_err(malformed)? else {
            return Ok(None);
        };
        let table = PcLineTable::at(&image, &location).map_err(malformed)?;
        let mut starts: Vec<_> = table.functions().map(|f| f.start()).collect();
        starts.sort_unstable();
        Ok(Some(Self { image, location, starts, positions: None }))
    }

    /// Fails if the table's layout is not confirmed, so that only its functions' names are used.
    pub fn check_layout(&self) -> io::Result<()> {
        let cause = "this version of Go lays out its tables in a way that is not recognized";
        if self.location.is_confirmed() { Ok(()) } else { Err(malformed(cause)) }
    }

    pub fn held_bytes(&self) -> usize {
        self.image.len() + size_of_val(self.starts.as_slice())
    }

    pub fn symbols(&self) -> Vec<Symbol> {
        let functions =
            PcLineTable::at(&self.image, &self.location).into_iter().flat_map(|t| t.functions());
        let symbol = |function: GoFunction<'_>| Symbol {
            name: String::from_utf8_lossy(&function.name()[..function.name().len().min(MAX_NAME)])
                .into(),
            version: None,
            is_obsolete: false,
            kind: SymbolKind::Function,
            address: function.start(),
            size: function.end() - function.start(),
        };
        functions.map(symbol).collect()
    }

    /// Returns the frames at `address`. Lowers `until` to the next address at which they may
    /// differ.
    pub fn find(&mut self, address: u64, until: &mut u64) -> Option<InlineStack> {
        let next = self.starts.get(self.starts.partition_point(|&start| start <= address));
        *until = next.map_or(*until, |&next| next.min(*until));
        let function = PcLineTable::at(&self.image, &self.location).ok()?.function_at(address)?;
        *until = function.end().min(*until);
        let text = |bytes| String::from_utf8_lossy(bytes).into();
        if !self.location.is_confirmed() {
            let frames = vec![Frame::named(text(function.name()))];
            return Some(InlineStack { frames, function_start: function.start() });
        }
        self.positions.take_if(|(start, _)| *start != function.start());
        let decode = || (function.start(), SourcePositions::of(&function));
        let (_, positions) = self.positions.get_or_insert_with(decode);
        *until = positions.next_change(address).map_or(*until, |end| end.min(*until));
        let frames = function.frames_in(positions, address).into_iter().map(|frame| Frame {
            function: text(frame.name),
            file: frame.file.filter(|file| !file.is_empty()).map(text),
            line: frame.line.filter(|&line| line != 0),
            inlined: true,
        });
        let mut frames: Vec<_> = frames.collect();
        frames.last_mut()?.inlined = false;
        Some(InlineStack { frames, function_start: function.start() })
    }
}

/// Reads the whole file, but leaves its code and debug information as zeros, which take no memory.
fn read_data(elf: &ElfFile) -> io::Result<Vec<u8>> {
    let is_data = |section: &Section| {
        section.kind != abi::SHT_PROGBITS
            || section.flags.contains(abi::SHF_ALLOC) && !section.is_executable()
    };
    let skipped = elf.sections().iter().filter(|section| !is_data(section));
    elf.input().read_around(skipped.map(Section::offsets).collect())
}
