//! The functions that a binary imports through its GOT, and those that it exports.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use ehbpf_elf::{ElfSymbol, abi};

use crate::binary::Binary;
use crate::machine::MachineSupport;

/// The function that a pointer or a name leads to.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Binding {
    /// The function at this address of the same binary.
    Function(u64),
    /// The function that the IFUNC resolver at this address chooses.
    Resolver(u64),
    /// The first function of this name among the process's binaries.
    Import(String),
}

#[doc(hidden)]
impl Binary {
    /// Returns the function that each of `slots` is bound to. A slot that is an ordinary variable
    /// is left out, because the program may change it.
    pub fn bindings(&self, slots: &BTreeSet<u64>) -> BTreeMap<u64, Binding> {
        let mut bindings = self.relocated(slots).unwrap_or_default();
        // A function that can't be overridden has no relocation: the linker fills in its GOT entry.
        let got = self.elf.section(".got").map_or(0..0, |got| got.addresses());
        for &slot in slots.range(got) {
            bindings.entry(slot).or_insert_with(|| {
                Binding::Function(self.pointers_at(&[slot].into()).pop().unwrap_or(0))
            });
        }
        bindings
    }

    /// Returns the bindings of those `slots` that the dynamic loader fills in.
    fn relocated(&self, slots: &BTreeSet<u64>) -> io::Result<BTreeMap<u64, Binding>> {
        let mut bindings = BTreeMap::new();
        let Some(machine) = MachineSupport::of(&self.elf) else { return Ok(bindings) };
        let symbols = self.elf.dynamic_symbols()?;
        let name = |index| symbols.name(&symbols.get(index).ok()?).ok();
        self.elf.dynamic_relocations(|relocation| {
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

    /// Returns the exported functions that have any of these names, in every symbol version.
    pub fn exports(&self, names: &BTreeSet<&str>) -> Vec<(String, Binding)> {
        let read = || {
            let symbols = self.elf.dynamic_symbols()?;
            let strings = symbols.strings.clone().into_bytes()?;
            // Many symbols can share one long name, so a name is read only as far as it could match.
            let longest = names.iter().map(|name| name.len()).max().unwrap_or(0);
            let export = |symbol: ElfSymbol| {
                let binding = match symbol.kind {
                    _ if symbol.section == abi::SHN_UNDEF || !self.is_code(symbol.address) => None,
                    abi::STT_FUNC | abi::STT_NOTYPE => Some(Binding::Function(symbol.address)),
                    abi::STT_GNU_IFUNC => Some(Binding::Resolver(symbol.address)),
                    _ => None,
                }?;
                let rest = strings.get(symbol.name as usize..)?;
                let length = rest.iter().take(longest + 1).position(|&byte| byte == 0)?;
                let name = names.get(std::str::from_utf8(&rest[..length]).ok()?)?;
                Some(((*name).to_owned(), binding))
            };
            let mut exports = Vec::new();
            symbols.for_each(|symbol| exports.extend(export(symbol))).map(|()| exports)
        };
        read().unwrap_or_default()
    }
}
