//! Splits a CFI section into entries by their length fields, so that one bad entry doesn't lose the
//! rest.

/// A CIE or an FDE, not yet parsed.
#[derive(Clone, Copy)]
pub(crate) struct RawEntry {
    pub offset: usize,
    pub end: usize,
    id_offset: usize,
    id: u32,
}

impl RawEntry {
    /// Returns the offset of this FDE's CIE in `.eh_frame`, or `None` if the entry is itself a CIE.
    pub fn eh_frame_cie(&self) -> Option<usize> {
        (self.id != 0).then(|| self.id_offset.wrapping_sub(self.id as usize))
    }

    /// Returns the offset of the first byte after the entry's CIE id or CIE pointer.
    pub fn body(&self) -> usize {
        self.id_offset + 4
    }

    /// Returns whether the entry is a CIE, by the conventions of `.eh_frame`.
    pub fn is_eh_frame_cie(&self) -> bool {
        self.id == 0
    }

    /// Returns whether the entry is a CIE, by the conventions of `.debug_frame`.
    pub fn is_debug_frame_cie(&self) -> bool {
        self.id == u32::MAX
    }
}

/// An iterator over entries. It stops at the first whose length is zero or invalid.
pub(crate) struct Entries<'a> {
    section: &'a [u8],
    offset: usize,
}

impl<'a> Entries<'a> {
    pub fn new(section: &'a [u8]) -> Self {
        Self { section, offset: 0 }
    }

    /// Returns the offset at which iteration stops.
    pub fn end(self) -> usize {
        self.last().map_or(0, |entry| entry.end)
    }

    /// Skips a zero terminator, if iteration has stopped at one. Returns whether it did.
    pub fn skip_terminator(&mut self) -> bool {
        let found = self.bytes(self.offset) == Some([0; 4]);
        if found {
            self.offset += 4;
        }
        found
    }

    /// Returns whether iteration has stopped before the end of the section.
    pub fn is_broken(&self) -> bool {
        self.section.len() - self.offset >= 4
    }

    fn bytes<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.section.get(offset..)?.first_chunk().copied()
    }
}

impl Iterator for Entries<'_> {
    type Item = RawEntry;

    fn next(&mut self) -> Option<RawEntry> {
        let offset = self.offset;
        let (len, id_offset) = match u32::from_le_bytes(self.bytes(offset)?) {
            u32::MAX => (u64::from_le_bytes(self.bytes(offset + 4)?), offset + 12),
            len => (len.into(), offset + 4),
        };
        let end = id_offset.checked_add(usize::try_from(len).ok()?)?;
        if len < 4 || end > self.section.len() {
            return None;
        }
        self.offset = end;
        Some(RawEntry { offset, end, id_offset, id: u32::from_le_bytes(self.bytes(id_offset)?) })
    }
}
