//! What we keep of a code object, which may be freed at any time.

use crate::{Layout, line_at};

/// One of the objects that a code object points to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Name,
    File,
    LineTable,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Name, Self::File, Self::LineTable];

    /// Returns the offset of the pointer to this part in a code object.
    pub fn offset(self, layout: &Layout) -> u32 {
        [layout.code.name, layout.code.file, layout.code.line_table][self as usize]
    }

    /// Returns the most characters or bytes of this part that are read.
    pub fn max_length(self) -> u32 {
        if self == Self::LineTable { 256 << 10 } else { 1024 }
    }

    /// Returns the bit of `tp_flags` that this part's type has: that of `bytes`, or of `str`.
    pub fn class_flag(self) -> u64 {
        if self == Self::LineTable { 1 << 27 } else { 1 << 28 }
    }
}

/// The data of a [`Part`].
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    /// The bytes in one character: 1 for Latin-1, 2 for UCS-2 and 4 for UCS-4.
    pub width: u8,
    /// Whether the object is longer than [`Part::max_length`].
    pub is_cut: bool,
}

impl Contents {
    /// Returns the characters. A text that was cut ends in an ellipsis.
    fn text(&self) -> String {
        let character = |unit: &[u8]| {
            let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
            char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        let characters = self.bytes.chunks_exact(self.width.clamp(1, 4).into()).map(character);
        characters.chain(self.is_cut.then_some('…')).collect()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Code {
    pub name: String,
    pub file: String,
    minor: u8,
    first_line: i32,
    line_table: Vec<u8>,
    is_table_cut: bool,
}

impl Code {
    /// `parts` is in the order of [`Part::ALL`].
    pub fn new(layout: &Layout, first_line: i32, [name, file, table]: [Contents; 3]) -> Self {
        Self {
            name: name.text(),
            file: file.text(),
            minor: layout.minor,
            first_line,
            line_table: table.bytes,
            is_table_cut: table.is_cut,
        }
    }

    /// Returns the line of the instruction with this index, if it is known.
    pub fn line(&self, instruction: i32) -> Option<u32> {
        // The table of 3.9 has no end, so what is left of it would give its last line.
        if self.is_table_cut && self.minor == 9 {
            return None;
        }
        line_at(self.minor, &self.line_table, self.first_line, instruction)
    }
}
