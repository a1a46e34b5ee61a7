//! Extracts all of a binary's ranges or return pads. It sweeps the code with the same look-up that
//! answers single addresses, so the two can't disagree.

use std::io;

use ehbpf_elf::ElfAddress;

use crate::error::malformed;
use crate::intervals::{AddressInterval, IntervalMap};
use crate::machine::MachineSupport;
use crate::range::{Range, RangeBuilder, ReturnPad};
use crate::symbolizer::Symbolizer;

/// Stands in for a unit's offset where no DWARF unit covers the code.
const NO_UNIT: u64 = u64::MAX;

impl Symbolizer {
    /// Visits every range, until `visit` fails. The ranges of a function come together, in
    /// depth-first pre-order; functions come in no particular order. Only one DWARF unit is held
    /// in memory at a time.
    pub fn ranges<E>(&mut self, mut visit: impl FnMut(Range) -> Result<(), E>) -> Result<(), E> {
        self.sweep(|_, function| function.into_iter().try_for_each(&mut visit))
    }

    /// Visits the frames at every call instruction of a named function, until `visit` fails.
    pub fn return_pads<E>(
        &mut self,
        mut visit: impl FnMut(ReturnPad) -> Result<(), E>,
    ) -> Result<(), E> {
        let path = self.search.binary.path().to_owned();
        self.sweep(|this, function| {
            let found = this.return_addresses(&function[0]);
            for after in this.warnings.check(&path, "return pads", found).unwrap_or_default() {
                let address = after - 1;
                let frames = this.lookup(address);
                visit(ReturnPad { address, frames })?;
            }
            Ok(())
        })
    }

    fn return_addresses(&self, function: &Range) -> io::Result<Vec<u64>> {
        let elf = &self.search.binary.elf;
        let machine = MachineSupport::of(elf)
            .ok_or_else(|| malformed("only x86-64 and aarch64 code can be disassembled"))?;
        let code = elf
            .contents_from(ElfAddress(function.address))
            .map_err(|_| malformed("the code is not in this file"))?;
        let code = code.read_up_to(0, function.length.into())?;
        Ok((machine.return_addresses)(&code, function.address))
    }

    /// Passes the ranges of each function to `visit`, and finishes one DWARF unit before it starts
    /// the next.
    fn sweep<E>(
        &mut self,
        mut visit: impl FnMut(&mut Self, Vec<Range>) -> Result<(), E>,
    ) -> Result<(), E> {
        let units = self.unit_coverage();
        let code = self.search.binary.elf.code().iter().map(|range| AddressInterval {
            start: range.start,
            end: range.end,
            value: NO_UNIT,
        });
        let mut layers = Vec::from_iter(code.chain(units));
        // A range's length has 32 bits. Without this cut, a corrupt size would give billions of
        // ranges.
        for layer in &mut layers {
            layer.end = layer.end.min(layer.start.saturating_add(u32::MAX.into()));
        }
        let mut pieces = Vec::from_iter(IntervalMap::from_layers(&layers).iter().copied());
        drop(layers);
        pieces.sort_by_key(|piece| piece.value);
        let mut tree = RangeBuilder::default();
        let mut finish = |this: &mut Self, function: Vec<Range>| {
            if !function.is_empty() {
                visit(this, function)?;
                this.forget_symbol_names();
            }
            Ok(())
        };
        for unit in pieces.chunk_by(|a, b| a.value == b.value) {
            for piece in unit {
                let mut address = piece.start;
                while address < piece.end {
                    let mut until = piece.end;
                    let stack = self.find(address, &mut until);
                    finish(self, tree.add(address, until, &stack))?;
                    address = until.max(address + 1);
                }
            }
            finish(self, tree.take())?;
            self.forget_units();
        }
        Ok(())
    }
}
