//! The table's index of functions, which is sorted by address.

use crate::bytes::u32_at;
use crate::header::{INDEX_ENTRY_SIZE, PcHeader};
use crate::{Error, GoFunction, TableLocation};

/// A Go binary's `.gopclntab`.
#[derive(Debug, Clone, Copy)]
pub struct PcLineTable<'a> {
    pub(crate) header: PcHeader<'a>,
    pub(crate) funcdata: &'a [u8],
    pub(crate) text_start: u64,
}

impl<'a> PcLineTable<'a> {
    /// Finds and opens the table of an ELF file. Returns `None` if it is not a Go binary.
    /// Unlike [`Self::at`], it refuses a format of which only the names can be read.
    pub fn parse(elf: &'a [u8]) -> Result<Option<Self>, Error> {
        let table = TableLocation::find(elf)?.map(|at| Self::at(elf, &at)).transpose()?;
        let unknown_magic = table.and_then(|table| table.header.unknown_magic);
        unknown_magic.map_or(Ok(table), |magic| Err(Error::UnsupportedFormat(magic)))
    }

    /// Opens the table that [`TableLocation::find`] found in the same bytes.
    pub fn at(elf: &'a [u8], location: &TableLocation) -> Result<Self, Error> {
        let table = elf.get(location.table.clone()).unwrap_or_default();
        let funcdata = location.funcdata.clone().and_then(|range| elf.get(range));
        Ok(PcLineTable {
            header: PcHeader::parse(table)?,
            funcdata: funcdata.unwrap_or_default(),
            text_start: location.text_start,
        })
    }

    /// All functions, in ascending order and without overlap. Corrupt ones are left out.
    pub fn functions(&self) -> impl Iterator<Item = GoFunction<'a>> + use<'a> {
        let table = *self;
        let mut end = 0;
        (0..table.header.function_count).filter_map(move |index| {
            let function = table.function(index).filter(|f| f.start() >= end)?;
            end = function.end();
            Some(function)
        })
    }

    /// The function that holds `address`.
    pub fn function_at(&self, address: u64) -> Option<GoFunction<'a>> {
        let (mut low, mut high) = (0, self.header.function_count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            if self.start_of(middle)? <= address {
                low = middle;
            } else {
                high = middle;
            }
        }
        let function = self.function(low)?;
        (function.start() <= address && address < function.end()).then_some(function)
    }

    fn start_of(&self, index: usize) -> Option<u64> {
        let offset = u32_at(self.header.functions, index * INDEX_ENTRY_SIZE)?;
        self.text_start.checked_add(offset.into())
    }

    fn function(&self, index: usize) -> Option<GoFunction<'a>> {
        let offset = u32_at(self.header.functions, index * INDEX_ENTRY_SIZE + 4)?;
        let record = self.header.functions.get(offset as usize..)?;
        GoFunction::new(*self, record, self.start_of(index)?..self.start_of(index + 1)?)
    }
}
