//! Go's `.gopclntab`, which stripping leaves in place.

use std::io;

use ehbpf_gopclntab::{Location, Positions, Table};

use crate::elf::Elf;
use crate::error::malformed;
use crate::frame::{Frame, InlineStack};
use crate::inspect::{Symbol, SymbolKind};

/// A damaged table can give every function one long name.
const MAX_NAME: usize = 1024;

pub(crate) struct GoTable {
    image: Vec<u8>,
    location: Location,
    /// The start of each function, sorted.
    starts: Vec<u64>,
    /// The start and the positions of the function that was looked up last.
    positions: Option<(u64, Positions)>,
}

impl GoTable {
    pub fn load(elf: &Elf) -> io::Result<Option<Self>> {
        let is_go = Location::telltale_sections().any(|name| elf.section(name).is_some());
        if !is_go && !elf.sections.is_empty() {
            return Ok(None);
        }
        let image = elf.data_image()?;
        let Some(location) = Location::find(&image).map_err(malformed)? else {
            return Ok(None);
        };
        let table = Table::at(&image, &location).map_err(malformed)?;
        let mut starts: Vec<_> = table.functions().map(|f| f.start()).collect();
        starts.sort_unstable();
        Ok(Some(Self { image, location, starts, positions: None }))
    }

    pub fn held_bytes(&self) -> usize {
        self.image.len() + size_of_val(self.starts.as_slice())
    }

    pub fn symbols(&self) -> Vec<Symbol> {
        let functions =
            Table::at(&self.image, &self.location).into_iter().flat_map(|t| t.functions());
        let symbol = |function: ehbpf_gopclntab::Function<'_>| Symbol {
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

    /// The frames at `address`. Lowers `until` to where the answer may change.
    pub fn find(&mut self, address: u64, until: &mut u64) -> Option<InlineStack> {
        let next = self.starts.get(self.starts.partition_point(|&start| start <= address));
        *until = next.map_or(*until, |&next| next.min(*until));
        let function = Table::at(&self.image, &self.location).ok()?.function_at(address)?;
        *until = function.end().min(*until);
        self.positions.take_if(|(start, _)| *start != function.start());
        let decode = || (function.start(), Positions::of(&function));
        let (_, positions) = self.positions.get_or_insert_with(decode);
        *until = positions.next_change(address).map_or(*until, |end| end.min(*until));
        let text = |bytes| String::from_utf8_lossy(bytes).into();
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
