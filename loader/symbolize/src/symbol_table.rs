//! Function symbols from every ELF symbol table of a binary, merged.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use object::{Endian, elf};

use crate::demangle::demangle;
use crate::elf::{Contents, Dynamic, Elf};
use crate::error::Warnings;
use crate::intervals::{Interval, Intervals};

/// Identical code folding can give one address thousands of names. These many are ranked.
const MAX_ALIASES: usize = 64;

#[derive(Default)]
pub(crate) struct SymbolTable {
    /// By address, and the largest first.
    symbols: Vec<Symbol>,
    strings: Vec<Contents>,
    /// The index of the first symbol of each group of aliases.
    extents: Intervals<u32>,
    names: HashMap<u32, Option<Arc<str>>>,
}

struct Symbol {
    start: u64,
    size: u64,
    name: u32,
    strings: u8,
    standing: Standing,
}

/// How likely a symbol is to be the name that callers use. The likeliest is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    Global,
    Weak,
    Local,
    /// An old version that only old binaries link to, as `cfree` is.
    Obsolete,
    /// An assembly label.
    Untyped,
}

/// Orders the names of one address so that `malloc` comes before `__libc_malloc`.
pub(crate) fn familiarity(name: &str, standing: Standing) -> impl Ord + use<> {
    let underscores = name.len() - name.trim_start_matches('_').len();
    (standing.max(Standing::Local), underscores, standing, name.len())
}

/// The symbol that covers an address.
#[derive(Clone, Copy)]
pub(crate) struct Hit {
    pub start: u64,
    /// If not, the symbol was taken to reach the next symbol or the end of its section.
    pub has_size: bool,
    index: u32,
}

impl SymbolTable {
    /// Reads `.dynsym` of `binary`, and `.symtab` of it and of `others`.
    pub fn load(binary: &Elf, others: &[&Elf], warnings: &mut Warnings) -> Self {
        let mut table = Self::default();
        let code = binary.code();
        for elf in std::iter::once(&binary).chain(others) {
            let added = table.add_symtab(elf, code);
            warnings.check(&elf.path, ".symtab", added);
        }
        let added = table.add_dynsym(binary, code);
        warnings.check(&binary.path, ".dynsym", added);
        table.symbols.sort_by_key(|s| (s.start, Reverse(s.size)));
        if binary.machine == elf::EM_AARCH64 {
            table.drop_mapping_symbols();
        }
        table.extents = table.extents(code);
        table
    }

    pub fn held_bytes(&self) -> usize {
        const USUAL_NAME_BYTES: usize = 128;
        size_of_val(self.symbols.as_slice())
            + size_of_val(self.extents.iter().as_slice())
            + self.names.len() * USUAL_NAME_BYTES
    }

    fn add_symtab(&mut self, elf: &Elf, code: &[Range<u64>]) -> io::Result<()> {
        let Some(section) = elf.section_of_kind(elf::SHT_SYMTAB) else {
            return Ok(());
        };
        let (symbols, strings) = (elf.contents(section)?, elf.linked_contents(section)?);
        self.add(elf, symbols, strings, &[], code)
    }

    fn add_dynsym(&mut self, elf: &Elf, code: &[Range<u64>]) -> io::Result<()> {
        let tables = Dynamic::parse(elf)?.symbols()?;
        let versions = tables.versions.into_bytes()?;
        self.add(elf, tables.symbols, tables.strings, &versions, code)
    }

    fn add(
        &mut self,
        elf: &Elf,
        symbols: Contents,
        strings: Contents,
        versions: &[u8],
        code: &[Range<u64>],
    ) -> io::Result<()> {
        let symbols = symbols.within_limit()?;
        let strings_index = self.strings.len() as u8;
        self.strings.push(strings);
        let mut versions = versions.as_chunks().0.iter();
        let batch = elf.layout.symbol_size() * 4096;
        for offset in (0..symbols.len()).step_by(batch as usize) {
            for symbol in elf.layout.symbols(&symbols.read_up_to(offset, batch)?) {
                let version = versions.next().map(|&v| elf.layout.endian.read_u16(v));
                let standing = match (symbol.kind, symbol.binding) {
                    (elf::STT_NOTYPE, _) => Standing::Untyped,
                    (kind, _) if kind != elf::STT_FUNC && kind != elf::STT_GNU_IFUNC => continue,
                    _ if elf::VersymIndex(version.unwrap_or(0)).is_hidden() => Standing::Obsolete,
                    (_, elf::STB_LOCAL) => Standing::Local,
                    (_, elf::STB_WEAK) => Standing::Weak,
                    _ => Standing::Global,
                };
                let defined = symbol.section != elf::SHN_UNDEF && symbol.section != elf::SHN_ABS;
                // A marker such as `_etext` lies at its section's end, where another may start.
                let own_section = elf.sections.get(usize::from(symbol.section.0));
                let is_marker = own_section.is_some_and(|s| s.addresses().end == symbol.address);
                let in_code = containing(code, symbol.address).is_some();
                if defined && in_code && !is_marker && symbol.name != 0 {
                    self.symbols.push(Symbol {
                        start: symbol.address,
                        size: symbol.size,
                        name: symbol.name,
                        strings: strings_index,
                        standing,
                    });
                }
            }
        }
        Ok(())
    }

    /// `$x` and `$d` mark where code and data start, and must not end a symbol that has no size.
    /// There are more of them than functions, so only those outside all sized symbols are read.
    fn drop_mapping_symbols(&mut self) {
        let mut covered = 0;
        self.symbols.retain(|symbol| {
            covered = covered.max(symbol.start.saturating_add(symbol.size));
            let strings = &self.strings[usize::from(symbol.strings)];
            let is_mapping =
                || strings.read_up_to(symbol.name.into(), 1).is_ok_and(|name| *name == *b"$");
            symbol.standing != Standing::Untyped || symbol.start < covered || !is_mapping()
        });
    }

    /// Symbols with a size lie over those without, and a nested one over the one around it.
    fn extents(&self, code: &[Range<u64>]) -> Intervals<u32> {
        let (mut sizeless, mut sized) = (Vec::new(), Vec::new());
        let (mut index, mut covered) = (0, 0);
        for aliases in self.symbols.chunk_by(|a, b| a.start == b.start) {
            let Symbol { start, size, .. } = aliases[0];
            let value = index as u32;
            index += aliases.len();
            if size > 0 {
                let end = start.saturating_add(size);
                covered = covered.max(end);
                sized.push(Interval { start, end, value });
            } else if start >= covered {
                let section_end = containing(code, start).map_or(start, |range| range.end);
                let next = self.symbols.get(index).map_or(u64::MAX, |next| next.start);
                let end = section_end.min(next);
                sizeless.push(Interval { start, end, value });
            }
        }
        sized.append(&mut sizeless);
        Intervals::paint(&sized)
    }

    /// The symbol at `address`. Lowers `until` to where the answer changes.
    pub fn find(&self, address: u64, until: &mut u64) -> Option<Hit> {
        let index = self.extents.find(address, until)?;
        let symbol = &self.symbols[index as usize];
        Some(Hit { start: symbol.start, has_size: symbol.size > 0, index })
    }

    pub fn forget_names(&mut self) {
        self.names.clear();
    }

    /// The most familiar of the names at the start of `hit`, demangled.
    pub fn name(&mut self, hit: Hit) -> Option<Arc<str>> {
        let choose = || {
            let rest = self.symbols[hit.index as usize..].iter();
            let aliases = rest.take_while(|s| s.start == hit.start).take(MAX_ALIASES);
            let ranked = aliases.filter_map(|symbol| {
                let strings = &self.strings[usize::from(symbol.strings)];
                let name = strings.string(symbol.name.into()).ok()?;
                // `.symtab` spells versions out: `name@OLD` and `name@@DEFAULT`.
                let (bare, standing) = match name.split_once('@') {
                    Some((bare, version)) if version.starts_with('@') => (bare, symbol.standing),
                    Some((bare, _)) => (bare, Standing::Obsolete),
                    None => (name.as_str(), symbol.standing),
                };
                // `$x` and its like mark a change of instruction set.
                let is_name = !bare.is_empty() && !bare.starts_with('$');
                let rank = familiarity(bare, standing);
                is_name.then_some((rank, name))
            });
            ranked.min().map(|(_, name)| demangle(&name).into())
        };
        self.names.entry(hit.index).or_insert_with(choose).clone()
    }
}

/// The one of the sorted `ranges` that holds `address`.
pub(crate) fn containing(ranges: &[Range<u64>], address: u64) -> Option<&Range<u64>> {
    let before = &ranges[..ranges.partition_point(|range| range.start <= address)];
    before.last().filter(|range| address < range.end)
}
