//! The DWARF sections of one file.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use gimli::{Reader, RunTimeEndian};

use super::Slice;
use super::entry::StringValue;
use crate::byte_source::SectionData;
use crate::elf_file::ElfFile;
use crate::error::{WarningList, malformed};
use crate::limits::ReadBudget;

#[derive(Clone)]
pub(super) struct DwarfSections {
    pub path: PathBuf,
    pub endian: RunTimeEndian,
    pub info: SectionData,
    pub line: SectionData,
    pub strings: SectionData,
    pub line_strings: SectionData,
    pub string_offsets: SectionData,
    pub abbreviations: WholeSection,
    pub addresses: WholeSection,
    pub ranges: WholeSection,
    pub range_lists: WholeSection,
}

/// A small section that is read whole at its first use, because its parts don't state their length.
#[derive(Clone)]
pub(super) struct WholeSection {
    pub contents: SectionData,
    bytes: Arc<OnceLock<Vec<u8>>>,
}

impl From<SectionData> for WholeSection {
    fn from(contents: SectionData) -> Self {
        let bytes = Arc::default();
        Self { contents, bytes }
    }
}

impl DwarfSections {
    /// Finds the file's DWARF sections. `suffix` ends their names, and is `.dwo` in a split file.
    pub fn load(elf: &ElfFile, suffix: &str, warnings: &mut WarningList) -> Self {
        let mut section = |name| {
            let name = format!(".debug_{name}{suffix}");
            let contents = warnings.check(&elf.path, &name, elf.contents_named(&name));
            contents.unwrap_or_default()
        };
        Self {
            path: elf.path.clone(),
            endian: elf.endian(),
            info: section("info"),
            line: section("line"),
            strings: section("str"),
            line_strings: section("line_str"),
            string_offsets: section("str_offsets"),
            abbreviations: section("abbrev").into(),
            addresses: section("addr").into(),
            ranges: section("ranges").into(),
            range_lists: section("rnglists").into(),
        }
    }

    pub fn held_bytes(&self) -> usize {
        let parts =
            [&self.info, &self.line, &self.strings, &self.line_strings, &self.string_offsets];
        let wholes = [&self.abbreviations, &self.addresses, &self.ranges, &self.range_lists];
        let of_whole = |whole: &WholeSection| {
            whole.contents.held_bytes() + whole.bytes.get().map_or(0, Vec::len)
        };
        parts.map(SectionData::held_bytes).into_iter().chain(wholes.map(of_whole)).sum()
    }

    /// Returns a budget for one pass over the units, or over the entries of one unit.
    pub fn budget(&self) -> ReadBudget {
        let shared = [&self.abbreviations, &self.ranges, &self.range_lists];
        let sizes = shared.map(|whole| whole.contents.len());
        ReadBudget::of(
            sizes.into_iter().chain([self.line.len()]).fold(self.info.len(), u64::saturating_add),
        )
    }

    pub fn slice<'a>(&self, bytes: &'a [u8]) -> Slice<'a> {
        Slice::new(bytes, self.endian)
    }

    /// Returns a section's bytes. A section that can't be read is empty, so that whatever points
    /// into it fails.
    pub fn whole<'a>(&self, section: &'a WholeSection) -> Slice<'a> {
        let read = || section.contents.clone().into_bytes().unwrap_or_default();
        self.slice(section.bytes.get_or_init(read))
    }

    /// Reads a string attribute. It fails for a string that is given by index, which only its unit
    /// can resolve.
    pub fn text(&self, text: &StringValue, supplement: Option<&Self>) -> io::Result<String> {
        match (text, supplement) {
            (StringValue::Inline(text), _) => Ok(text.to_string()),
            (StringValue::Offset(offset), _) => Ok(self.strings.string(*offset)?),
            (StringValue::LineOffset(offset), _) => Ok(self.line_strings.string(*offset)?),
            (StringValue::SupplementOffset(offset), Some(other)) => {
                Ok(other.strings.string(*offset)?)
            }
            // A warning has already said that the supplementary file is missing.
            (StringValue::SupplementOffset(_), None) => Ok(String::new()),
            (StringValue::Index(_), _) => Err(malformed("a string index outside a unit")),
        }
    }

    /// Returns the size of the unit or line program at `offset`, including its length field.
    pub fn record_size(&self, section: &SectionData, offset: u64) -> io::Result<u64> {
        let bytes = section.read_up_to(offset, 12)?;
        let (length, format) = self.slice(&bytes).read_initial_length().map_err(malformed)?;
        let size = (length as u64).saturating_add(format.initial_length_size().into());
        if length == 0 || size > section.len() - offset {
            return Err(malformed("its length is out of bounds"));
        }
        Ok(size)
    }
}
