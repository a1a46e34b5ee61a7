//! The runtime's `pcHeader`, and the layouts that its magic number selects.

use crate::Error;
use crate::bytes::{u32_at, u64_at};

/// The sizes and offsets that differ between versions of Go.
#[derive(Debug)]
pub(crate) struct VersionLayout {
    /// The size of a `_func` record. Its last four bytes are `funcID`, `flag`, padding and `nfuncdata`.
    pub function_size: usize,
    pub inlined_call_size: usize,
    pub inlined_name_offset: usize,
    pub inlined_parent_pc_offset: usize,
}

const GO_1_18: VersionLayout = VersionLayout {
    function_size: 40,
    inlined_call_size: 20,
    inlined_name_offset: 12,
    inlined_parent_pc_offset: 16,
};

const GO_1_20: VersionLayout = VersionLayout {
    function_size: 44,
    inlined_call_size: 16,
    inlined_name_offset: 4,
    inlined_parent_pc_offset: 8,
};

/// The byte offset of the header's `textStart`, which Go 1.26 leaves at zero.
pub(crate) const TEXT_START_OFFSET: u64 = 24;

/// The size of an entry of the function index. An entry is two `u32`s: the offset of the function's
/// code, and the offset of its `_func` record.
pub(crate) const INDEX_ENTRY_SIZE: usize = 8;

#[derive(Debug, Clone, Copy)]
pub(crate) struct PcHeader<'a> {
    pub layout: &'static VersionLayout,
    /// The magic number, if it is of a later Go than we know. `layout` is then only the latest one.
    pub unknown_magic: Option<u32>,
    pub instruction_quantum: u8,
    pub function_count: usize,
    pub names_offset: u64,
    pub names: &'a [u8],
    pub unit_files: &'a [u8],
    pub file_names: &'a [u8],
    pub pc_values: &'a [u8],
    /// The function index, followed by the `_func` records.
    pub functions: &'a [u8],
}

impl<'a> PcHeader<'a> {
    /// Returns whether a header could start with this word: a supported magic number, two bytes
    /// of padding, any instruction size, and a pointer size of 8.
    pub fn may_start_with(word: u64) -> bool {
        word & 0xff00_ffff_ffff_fffe == 0x0800_0000_ffff_fff0
    }

    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let layout = match u32_at(bytes, 0).ok_or(Error::CorruptHeader)? {
            0xffff_fff0 => &GO_1_18,
            0xffff_fff1 => &GO_1_20,
            // The numbers above these are those of Go 1.17 and earlier.
            magic @ 0xffff_fff2..=0xffff_fff9 => {
                let header = Self::parse_fields(bytes, &GO_1_20);
                let header = header.map(|header| Self { unknown_magic: Some(magic), ..header });
                return header.ok_or(Error::UnsupportedFormat(magic));
            }
            magic => return Err(Error::UnsupportedFormat(magic)),
        };
        Self::parse_fields(bytes, layout).ok_or(Error::CorruptHeader)
    }

    fn parse_fields(bytes: &'a [u8], layout: &'static VersionLayout) -> Option<Self> {
        let &[0, 0, instruction_quantum @ (1 | 2 | 4), 8] = bytes.get(4..8)? else {
            return None;
        };
        let word = |index: usize| usize::try_from(u64_at(bytes, 8 * index)?).ok();
        let part = |index: usize| bytes.get(word(index)?..word(index + 1)?);
        let function_count = word(1)?;
        let functions = bytes.get(word(8)?..)?;
        if function_count == 0 || function_count >= functions.len() / INDEX_ENTRY_SIZE {
            return None;
        }
        Some(PcHeader {
            layout,
            unknown_magic: None,
            instruction_quantum,
            function_count,
            names_offset: word(4)? as u64,
            names: part(4)?,
            unit_files: part(5)?,
            file_names: part(6)?,
            pc_values: part(7)?,
            functions,
        })
    }
}
