//! One function: the runtime's `_func` record and the tables that it points to.

use std::ops::Range;

use crate::bytes::{string_at, u32_at};
use crate::{PcLineTable, PcValues, SourcePositions};

// The byte offsets of fields in a `_func` record.
const ENTRY: usize = 0;
const NAME: usize = 4;
const PCSP: usize = 16;
const PCFILE: usize = 20;
const PCLN: usize = 24;
const PCDATA_COUNT: usize = 28;
const UNIT: usize = 32;

const FLAG_TOP_FRAME: u8 = 1;
const FLAG_SP_WRITE: u8 = 2;
const FLAG_ASSEMBLY: u8 = 4;

const PCDATA_INLINE_INDEX: usize = 2;
const FUNCDATA_INLINE_TREE: usize = 3;

/// A function of a [`PcLineTable`].
#[derive(Debug, Clone)]
pub struct GoFunction<'a> {
    table: PcLineTable<'a>,
    record: &'a [u8],
    addresses: Range<u64>,
}

/// A node of a function's inline tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct InlinedCall<'a> {
    /// The function that was inlined.
    pub name: &'a [u8],
    /// An address whose file, line and inline index are those of the call site.
    pub call_site: u64,
}

/// A function, inlined or not, and a position in its source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct GoFrame<'a> {
    /// The function's name.
    pub name: &'a [u8],
    /// The path of its file.
    pub file: Option<&'a [u8]>,
    /// The line in that file.
    pub line: Option<u32>,
}

impl<'a> GoFunction<'a> {
    pub(crate) fn new(
        table: PcLineTable<'a>,
        record: &'a [u8],
        addresses: Range<u64>,
    ) -> Option<Self> {
        let is_whole = record.len() >= table.header.layout.function_size;
        (is_whole && !addresses.is_empty()).then_some(GoFunction { table, record, addresses })
    }

    /// The address of the first instruction.
    pub fn start(&self) -> u64 {
        self.addresses.start
    }

    /// The end of the function, which is the start of the next one and so includes any padding.
    pub fn end(&self) -> u64 {
        self.addresses.end
    }

    /// The name, such as `net/http.(*Server).Serve`. It is empty if the record is corrupt.
    pub fn name(&self) -> &'a [u8] {
        string_at(self.table.header.names, self.field(NAME)).unwrap_or_default()
    }

    /// Whether the runtime's tracebacks end here.
    pub fn is_top_frame(&self) -> bool {
        self.flags() & FLAG_TOP_FRAME != 0
    }

    /// Whether the function changes the stack pointer in a way that [`Self::stack_heights`] doesn't show.
    pub fn writes_stack_pointer(&self) -> bool {
        self.flags() & FLAG_SP_WRITE != 0
    }

    /// Whether the function is written in assembly.
    pub fn is_assembly(&self) -> bool {
        self.flags() & FLAG_ASSEMBLY != 0
    }

    /// How far the stack pointer is below its value at the entry, in bytes (`pcsp`).
    pub fn stack_heights(&self) -> PcValues<'a> {
        self.pc_values(self.field(PCSP))
    }

    /// The line at each address. In inlined code, it is a line of the innermost inlined function.
    pub fn lines(&self) -> PcValues<'a> {
        self.pc_values(self.field(PCLN))
    }

    /// The file of each address's line, as an index to pass to [`Self::file_name`].
    pub fn file_indexes(&self) -> PcValues<'a> {
        self.pc_values(self.field(PCFILE))
    }

    /// The path that a value of [`Self::file_indexes`] stands for.
    pub fn file_name(&self, index: i32) -> Option<&'a [u8]> {
        let header = &self.table.header;
        let slot = self.field(UNIT).checked_add(u32::try_from(index).ok()?)?;
        let offset = u32_at(header.unit_files, (slot as usize).checked_mul(4)?)?;
        string_at(header.file_names, offset)
    }

    /// The innermost inlined call at each address, as an index to pass to [`Self::inlined_call`].
    /// The index is negative where the code is not inlined.
    pub fn inline_indexes(&self) -> PcValues<'a> {
        let is_present = PCDATA_INLINE_INDEX < self.field(PCDATA_COUNT) as usize;
        let offset = self.trailer(PCDATA_INLINE_INDEX).filter(|_| is_present);
        self.pc_values(offset.unwrap_or(0))
    }

    /// The call that a value of [`Self::inline_indexes`] stands for.
    pub fn inlined_call(&self, index: i32) -> Option<InlinedCall<'a>> {
        let (name, call_site) = self.inline_node(self.table.funcdata, index)?;
        Some(InlinedCall { name: string_at(self.table.header.names, name)?, call_site })
    }

    /// Returns whether the record is that of the function's address, and has a whole name.
    pub(crate) fn has_valid_record(&self) -> bool {
        let name = self.field(NAME);
        self.table.text_start.checked_add(self.field(ENTRY).into()) == Some(self.start())
            && (name == 0 || self.follows_a_name(name))
    }

    /// Returns whether a node of the inline tree makes sense if the tree is in `funcdata`. It must
    /// have a whole name, and a call site in this function.
    pub(crate) fn has_valid_inlined_call(&self, funcdata: &[u8], index: i32) -> bool {
        let is_valid = |(name, site)| self.follows_a_name(name) && self.addresses.contains(&site);
        self.inline_node(funcdata, index).is_some_and(is_valid)
    }

    /// Returns whether one name ends right before this offset, and another starts at it.
    fn follows_a_name(&self, offset: u32) -> bool {
        let before = (offset as usize).checked_sub(1);
        matches!(before.and_then(|at| self.table.header.names.get(at..)), Some([0, 1..=255, ..]))
    }

    /// Returns the offset of an inlined call's name, and the address of its call site.
    fn inline_node(&self, funcdata: &[u8], index: i32) -> Option<(u32, u64)> {
        let layout = self.table.header.layout;
        if usize::from(self.record[layout.function_size - 1]) <= FUNCDATA_INLINE_TREE {
            return None;
        }
        let slot = (self.field(PCDATA_COUNT) as usize).checked_add(FUNCDATA_INLINE_TREE)?;
        let tree = funcdata.get(self.trailer(slot)? as usize..)?;
        let index = usize::try_from(index).ok()?;
        let node = tree.get(index.checked_mul(layout.inlined_call_size)?..)?;
        let name = u32_at(node, layout.inlined_name_offset)?;
        let call_site = u32_at(node, layout.inlined_parent_pc_offset)?;
        Some((name, self.start().checked_add(call_site.into())?))
    }

    /// The source frames at `address`, innermost first. All but the last are inlined.
    pub fn frames_at(&self, address: u64) -> Vec<GoFrame<'a>> {
        self.frames_in(&SourcePositions::of(self), address)
    }

    /// Like [`Self::frames_at`], with this function's `positions` decoded once for many look-ups.
    pub fn frames_in(&self, positions: &SourcePositions, mut address: u64) -> Vec<GoFrame<'a>> {
        const MAX_INLINE_DEPTH: usize = 256;
        let frame = |name, address| GoFrame {
            name,
            file: positions.files.at(address).and_then(|index| self.file_name(index)),
            line: positions.lines.at(address).and_then(|line| u32::try_from(line).ok()),
        };
        let mut frames = Vec::new();
        let mut limit = i32::MAX;
        // A parent comes before its children in the tree, which rules out cycles.
        while let Some(index) = positions.inlines.at(address).filter(|&i| i < limit)
            && let Some(call) = self.inlined_call(index)
            && frames.len() < MAX_INLINE_DEPTH
        {
            frames.push(frame(call.name, address));
            (address, limit) = (call.call_site, index);
        }
        frames.push(frame(self.name(), address));
        frames
    }

    fn field(&self, offset: usize) -> u32 {
        u32_at(self.record, offset).unwrap_or(0)
    }

    fn flags(&self) -> u8 {
        self.record[self.table.header.layout.function_size - 3]
    }

    /// Reads an element of the array that follows the record: first the `pcdata` offsets, and then
    /// the `funcdata` offsets.
    fn trailer(&self, index: usize) -> Option<u32> {
        let trailer = &self.record[self.table.header.layout.function_size..];
        u32_at(trailer, index.checked_mul(4)?)
    }

    fn pc_values(&self, offset: u32) -> PcValues<'a> {
        let header = &self.table.header;
        let bytes = header.pc_values.get(offset as usize..);
        let bytes = bytes.filter(|_| offset != 0).unwrap_or_default();
        PcValues::new(bytes, self.addresses.clone(), header.instruction_quantum)
    }
}
