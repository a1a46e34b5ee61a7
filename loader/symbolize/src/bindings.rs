//! What the dynamic loader puts in a binary's GOT, and what the binary offers to others.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use object::elf;

use crate::binary::Binary;
use crate::elf::Dynamic;
use crate::machine::Machine;

/// The function that a pointer or a name leads to.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    /// The one at this address of the same binary.
    Function(u64),
    /// The one that the IFUNC resolver at this address chooses.
    Resolver(u64),
    /// The first of this name among the process's binaries.
    Import(String),
}

#[doc(hidden)]
impl Binary {
    /// What each of `slots` is bound to. A variable is left out: the program may change it.
    pub fn bindings(&self, slots: &BTreeSet<u64>) -> BTreeMap<u64, Binding> {
        let mut bindings = self.relocated(slots).unwrap_or_default();
        // The linker fills in the GOT's entries for the functions that can't be overridden.
        let got = self.elf.section(".got").map_or(0..0, |got| got.addresses());
        for &slot in slots.range(got) {
            bindings.entry(slot).or_insert_with(|| {
                Binding::Function(self.pointers_at(&[slot].into()).pop().unwrap_or(0))
            });
        }
        bindings
    }

    fn relocated(&self, slots: &BTreeSet<u64>) -> io::Result<BTreeMap<u64, Binding>> {
        let mut bindings = BTreeMap::new();
        let Some(machine) = Machine::of(&self.elf) else { return Ok(bindings) };
        let (dynamic, layout) = (Dynamic::parse(&self.elf)?, self.elf.layout);
        let (tables, size) = (dynamic.symbols()?, layout.symbol_size());
        let name = |index: u32| {
            let symbol = tables.symbols.read(u64::from(index) * size, size).ok()?;
            tables.strings.string(layout.symbols(&symbol).pop()?.name.into()).ok()
        };
        dynamic.relocations(|relocation| {
            let binding = match relocation.kind {
                _ if !slots.contains(&relocation.address) => None,
                _ if bindings.contains_key(&relocation.address) => None,
                kind if kind == machine.indirect => Some(Binding::Resolver(relocation.addend)),
                kind if machine.imports.contains(&kind) => {
                    name(relocation.symbol).map(Binding::Import)
                }
                _ => None,
            };
            bindings.extend(binding.map(|binding| (relocation.address, binding)));
        })?;
        Ok(bindings)
    }

    /// The functions with any of these names that other binaries can import, in every version.
    pub fn exports(&self, names: &BTreeSet<&str>) -> Vec<(String, Binding)> {
        let read = || {
            let tables = Dynamic::parse(&self.elf)?.symbols()?;
            let (symbols, strings) = (tables.symbols.into_bytes()?, tables.strings.into_bytes()?);
            // Symbols can share the bytes of a long name, so no more of one is read than can match.
            let longest = names.iter().map(|name| name.len()).max().unwrap_or(0);
            let exports = self.elf.layout.symbols(&symbols).into_iter().filter_map(|symbol| {
                let binding = match symbol.kind {
                    _ if symbol.section == elf::SHN_UNDEF || !self.is_code(symbol.address) => None,
                    elf::STT_FUNC | elf::STT_NOTYPE => Some(Binding::Function(symbol.address)),
                    elf::STT_GNU_IFUNC => Some(Binding::Resolver(symbol.address)),
                    _ => None,
                }?;
                let rest = strings.get(symbol.name as usize..)?;
                let length = rest.iter().take(longest + 1).position(|&byte| byte == 0)?;
                let name = names.get(std::str::from_utf8(&rest[..length]).ok()?)?;
                Some(((*name).to_owned(), binding))
            });
            io::Result::Ok(exports.collect())
        };
        read().unwrap_or_default()
    }
}
