//! Split DWARF: a skeleton unit in the binary, and its entries in a `.dwo` file or a `.dwp` package.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use gimli::{DebugCuIndex, IndexSectionId, Reader};

use super::info::DebugInfo;
use super::sections::DwarfSections;
use super::unit::DwarfUnit;
use crate::byte_source::SectionData;
use crate::debug_files::DebugFileSearch;
use crate::elf_file::ElfFile;
use crate::error::{Error, ErrorKind, WarningList, malformed};
use crate::limits::ReadBudget;

pub(super) struct SplitUnits {
    search: DebugFileSearch,
    packages: Option<Vec<DwarfPackage>>,
}

struct DwarfPackage {
    identity: (u64, u64),
    sections: DwarfSections,
    index: Vec<u8>,
}

impl SplitUnits {
    pub fn new(search: DebugFileSearch) -> Self {
        Self { search, packages: None }
    }

    /// Finds the split unit of `skeleton`. Returns `None` if it is not a skeleton, or if its split
    /// unit is missing.
    pub fn find(
        &mut self,
        skeleton: &DwarfUnit,
        main: &DwarfSections,
        budget: &mut ReadBudget,
        warnings: &mut WarningList,
    ) -> Option<(DebugInfo, Arc<DwarfUnit>)> {
        let id = skeleton.root.split_id?;
        let packages = self.packages.get_or_insert_with(|| {
            let files = self.search.packages(warnings);
            files.iter().filter_map(|elf| DwarfPackage::load(elf, warnings)).collect()
        });
        for package in packages {
            budget.extend_once(package.identity, size(&package.sections));
            let unit = package.part(id).and_then(|part| {
                part.map_or(Ok(None), |part| attach(part, skeleton, main, budget))
            });
            if let Some(unit) = warnings.check(&package.sections.path, "a unit", unit).flatten() {
                return Some(unit);
            }
        }
        let text = |text: &Option<_>| skeleton.text(text.as_ref()?, main, None).ok();
        let directory = text(&skeleton.root.directory).unwrap_or_default();
        let name = text(&skeleton.root.split_name)?;
        let found =
            self.search.split_file(directory.as_ref(), name.as_ref(), warnings, |elf, warnings| {
                let sections = dwo_sections(elf, warnings);
                let bytes = size(&sections);
                budget.extend_once(identity(elf), bytes);
                let unit = (budget.spend(bytes as usize).and_then(|()| in_memory(sections)))
                    .and_then(|sections| attach(sections, skeleton, main, budget))
                    .map_err(|error| Error::io(&elf.path, error))?;
                unit.ok_or_else(|| {
                    Error::new(
                        ErrorKind::Mismatch,
                        &elf.path,
                        "skipping a .dwo file of another build",
                    )
                })
            });
        if found.is_none() {
            let message = "split DWARF file not found, so its inlined frames are missing";
            warnings.push(Error::new(
                ErrorKind::NotFound,
                &Path::new(&directory).join(name),
                message,
            ));
        }
        found
    }
}

/// Finds the sections of a `.dwo` file. With `-fdebug-types-section`, gcc gives each type unit a
/// `.debug_info.dwo` of its own, so this picks the one that holds the compilation unit.
fn dwo_sections(elf: &ElfFile, warnings: &mut WarningList) -> DwarfSections {
    let mut sections = DwarfSections::load(elf, ".dwo", warnings);
    let is_type = |info: &SectionData| {
        let header = info.read_up_to(0, 16).unwrap_or_default();
        let mut header = sections.slice(&header);
        header.read_initial_length().is_ok()
            && (header.read_u16(), header.read_u8()) == (Ok(5), Ok(gimli::DW_UT_split_type.0))
    };
    let mut all = elf
        .sections_named(".debug_info.dwo")
        .filter(|info| info.has_data())
        .filter_map(|info| elf.contents(info).ok());
    if let Some(info) = all.find(|info| !is_type(info)) {
        sections.info = info;
    }
    sections
}

/// Returns the file's device and inode.
fn identity(elf: &ElfFile) -> (u64, u64) {
    let metadata = elf.input().file().and_then(|file| file.metadata().ok());
    metadata.map_or((0, 0), |metadata| (metadata.dev(), metadata.ino()))
}

/// Returns the total size of the sections that [`in_memory`] reads.
fn size(sections: &DwarfSections) -> u64 {
    let DwarfSections { info, strings, string_offsets, abbreviations, range_lists, .. } = sections;
    let all = [info, strings, string_offsets, &abbreviations.contents, &range_lists.contents];
    all.into_iter().map(SectionData::len).fold(0, u64::saturating_add)
}

/// Reads a `.dwo` file's sections into memory, so that the file can be closed. A program may have
/// thousands of them.
fn in_memory(mut sections: DwarfSections) -> io::Result<DwarfSections> {
    for contents in [&mut sections.info, &mut sections.strings, &mut sections.string_offsets] {
        *contents = contents.clone().into_memory()?;
    }
    for whole in [&mut sections.abbreviations, &mut sections.range_lists] {
        *whole = whole.contents.clone().into_memory()?.into();
    }
    (sections.line, sections.line_strings) = Default::default();
    Ok(sections)
}

/// Finds the split unit that belongs to `skeleton`, and gives it the addresses and ranges that only
/// the linked binary has.
fn attach(
    mut sections: DwarfSections,
    skeleton: &DwarfUnit,
    main: &DwarfSections,
    budget: &mut ReadBudget,
) -> io::Result<Option<(DebugInfo, Arc<DwarfUnit>)>> {
    sections.addresses = main.addresses.clone();
    sections.ranges = main.ranges.clone();
    budget.spend(sections.info.len() as usize)?;
    let mut offset = 0;
    while offset < sections.info.len() {
        let mut unit = DwarfUnit::parse(&sections, offset, budget)?;
        if unit.root.split_id == skeleton.root.split_id {
            unit.base_address = skeleton.base_address;
            unit.root.address_base = skeleton.root.address_base;
            if unit.encoding.version < 5 {
                unit.ranges_offset = skeleton.root.ranges_base.unwrap_or(0);
            }
            let mut info = DebugInfo::new(sections);
            let unit = info.insert(unit);
            return Ok(Some((info, unit)));
        }
        offset = unit.extent.end;
    }
    Ok(None)
}

impl DwarfPackage {
    fn load(elf: &ElfFile, warnings: &mut WarningList) -> Option<Self> {
        let index = elf.contents_named(".debug_cu_index").and_then(SectionData::into_bytes);
        Some(Self {
            identity: identity(elf),
            index: warnings.check(&elf.path, "the package", index)?,
            sections: DwarfSections::load(elf, ".dwo", warnings),
        })
    }

    /// Returns the parts of the package's sections that came from the `.dwo` file with this ID.
    fn part(&self, id: u64) -> io::Result<Option<DwarfSections>> {
        let index = DebugCuIndex::from(self.sections.slice(&self.index)).index();
        let index = index.map_err(malformed)?;
        let Some(row) = index.find(id) else {
            return Ok(None);
        };
        let mut part = self.sections.clone();
        for column in index.sections(row).map_err(malformed)? {
            let cut = |all: &SectionData| all.slice(column.offset.into(), column.size.into());
            match column.section {
                IndexSectionId::DebugInfo => part.info = cut(&part.info)?,
                IndexSectionId::DebugStrOffsets => part.string_offsets = cut(&part.string_offsets)?,
                IndexSectionId::DebugAbbrev => {
                    part.abbreviations = cut(&part.abbreviations.contents)?.into()
                }
                IndexSectionId::DebugRngLists => {
                    part.range_lists = cut(&part.range_lists.contents)?.into()
                }
                _ => {}
            }
        }
        Ok(Some(part))
    }
}
