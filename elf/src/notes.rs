//! Notes, and the build IDs in them.

use object::elf::{self, FileHeader64};
use object::read::elf::NoteIterator;

use crate::limits::{MAX_NOTE_AREAS, MAX_NOTE_BYTES};
use crate::{Elf, Error, FileOffset, Input, RecordFormat};

/// One note of a note section or segment.
#[derive(Clone, Copy, Debug)]
pub struct ElfNote<'a> {
    /// The name of the note's owner, such as `GNU`, without trailing NULs.
    pub owner: &'a [u8],
    /// The type, whose meaning depends on the owner.
    pub kind: elf::NoteType,
    /// The contents, which the standard calls the descriptor.
    pub data: &'a [u8],
}

/// The IDs that identify one build of a file. An empty ID counts as missing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BuildIds {
    /// The GNU build ID.
    pub gnu: Option<Vec<u8>>,
    /// The build ID that Go's linker writes.
    pub go: Option<Vec<u8>>,
}

impl RecordFormat {
    /// Decodes the notes in a section or segment of this alignment. A damaged note gives an error,
    /// and is the last item.
    pub fn notes(
        self,
        bytes: &[u8],
        align: u64,
    ) -> impl Iterator<Item = Result<ElfNote<'_>, Error>> {
        // Notes are laid out alike in both classes.
        let notes = NoteIterator::<FileHeader64<_>>::new(self.endian, align, bytes);
        let bad_alignment = notes.as_ref().err().copied().map(Err);
        bad_alignment.into_iter().chain(notes.into_iter().flatten()).map(move |note| {
            let note = note.map_err(Error::corrupt)?;
            Ok(ElfNote { owner: note.name(), kind: note.n_type(self.endian), data: note.desc() })
        })
    }
}

impl BuildIds {
    /// Fills in each ID that is still missing from the notes in `bytes`.
    pub fn add_from_notes(&mut self, format: RecordFormat, bytes: &[u8], align: u64) {
        for note in format.notes(bytes, align).flatten().filter(|note| !note.data.is_empty()) {
            let id = match (note.owner, note.kind) {
                (elf::ELF_NOTE_GNU, elf::NT_GNU_BUILD_ID) => &mut self.gnu,
                (elf::ELF_NOTE_GO, elf::NT_GO_BUILD_ID) => &mut self.go,
                _ => continue,
            };
            id.get_or_insert_with(|| note.data.to_vec());
        }
    }
}

impl<I: Input + Clone> Elf<I> {
    /// Returns the build IDs in the note segments, which are the ones that a process has mapped.
    pub fn loaded_build_ids(&self) -> BuildIds {
        let mut ids = BuildIds::default();
        self.note_segments().for_each(|area| self.add_build_ids(&mut ids, area));
        ids
    }

    /// Returns the GNU build ID. Note sections are searched before note segments, because the
    /// program headers of a separate debug file may no longer point at its notes.
    pub fn gnu_build_id(&self) -> Option<Vec<u8>> {
        let sections = self.sections().iter().filter(|section| section.kind == elf::SHT_NOTE);
        let sections =
            sections.map(|s| NoteArea { offset: s.offset, size: s.size, align: s.align });
        sections.take(MAX_NOTE_AREAS).chain(self.note_segments()).find_map(|area| {
            let mut ids = BuildIds::default();
            self.add_build_ids(&mut ids, area);
            ids.gnu
        })
    }

    fn note_segments(&self) -> impl Iterator<Item = NoteArea> {
        let segments = self.segments().iter().filter(|segment| segment.kind == elf::PT_NOTE);
        let areas = segments.map(|s| NoteArea { offset: s.offset, size: s.size, align: s.align });
        areas.take(MAX_NOTE_AREAS)
    }

    /// Notes that can't be read are ignored: they only identify the file, which works without them.
    fn add_build_ids(&self, ids: &mut BuildIds, area: NoteArea) {
        if let Ok(bytes) = self.read(FileOffset(area.offset), area.size.min(MAX_NOTE_BYTES)) {
            ids.add_from_notes(self.format(), &bytes, area.align);
        }
    }
}

/// A note section or a note segment.
struct NoteArea {
    offset: u64,
    size: u64,
    align: u64,
}
