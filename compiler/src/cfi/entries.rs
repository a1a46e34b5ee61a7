//! Follows the chain of lengths through a CFI section, so that a bad entry costs only itself.

/// A CIE or an FDE, not yet parsed.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub offset: usize,
    pub end: usize,
    id_offset: usize,
    id: u32,
}

impl Entry {
    /// The offset of its CIE, or `None` if it is one, by the conventions of `.eh_frame`.
    pub fn eh_frame_cie(&self) -> Option<usize> {
        (self.id != 0).then(|| self.id_offset.wrapping_sub(self.id as usize))
    }

    /// The offset of what follows its id.
    pub fn body(&self) -> usize {
        self.id_offset + 4
    }

    /// Whether it is a CIE, by the conventions of `.eh_frame`.
    pub fn is_eh_frame_cie(&self) -> bool {
        self.id == 0
    }

    /// Whether it is a CIE, by the conventions of `.debug_frame`.
    pub fn is_debug_frame_cie(&self) -> bool {
        self.id == u32::MAX
    }
}

/// The entries up to the first whose length is zero or impossible.
pub(crate) struct Entries<'a> {
    section: &'a [u8],
    offset: usize,
}

impl<'a> Entries<'a> {
    pub fn new(section: &'a [u8]) -> Self {
        Self { section, offset: 0 }
    }

    /// The offset at which the chain stops.
    pub fn end(self) -> usize {
        self.last().map_or(0, |entry| entry.end)
    }

    /// Steps over a terminator, if the chain has stopped at one.
    pub fn skip_terminator(&mut self) -> bool {
        let found = self.bytes(self.offset) == Some([0; 4]);
        if found {
            self.offset += 4;
        }
        found
    }

    /// Whether the chain has stopped before the end of the section.
    pub fn is_broken(&self) -> bool {
        self.section.len() - self.offset >= 4
    }

    fn bytes<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.section.get(offset..)?.first_chunk().copied()
    }
}

impl Iterator for Entries<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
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
        Some(Entry { offset, end, id_offset, id: u32::from_le_bytes(self.bytes(id_offset)?) })
    }
}
