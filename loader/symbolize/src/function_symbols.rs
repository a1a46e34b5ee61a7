//! Function symbols from every ELF symbol table of a binary, merged.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ehbpf_elf::{SymbolTable, abi};
use foldhash::HashMap;

use crate::byte_source::{ByteSource, SectionData};
use crate::demangle::demangle;
use crate::elf_file::ElfFile;
use crate::error::WarningList;
use crate::intervals::{AddressInterval, IntervalMap};

/// The most names of one address that are compared. Identical code folding can give an address
/// thousands.
const MAX_ALIASES: usize = 64;

#[derive(Default)]
pub(crate) struct FunctionSymbols {
    /// Sorted by address, and at one address by decreasing size.
    symbols: Vec<FunctionSymbol>,
    /// The string table of each symbol table that was added.
    strings: Vec<SectionData>,
    /// Maps an address to the index in `symbols` of the first alias that covers it.
    extents: IntervalMap<u32>,
    /// The names that have been chosen so far, by index in `symbols`.
    names: HashMap<u32, Option<Arc<str>>>,
    /// The addresses that symbols with a size cover. It is built only if code has to be decoded.
    sized: OnceLock<IntervalMap<()>>,
    /// Whether a local function has a symbol, which shows that the binary is not stripped.
    pub has_locals: bool,
}

struct FunctionSymbol {
    start: u64,
    size: u64,
    name: u32,
    strings: u8,
    rank: SymbolRank,
}

/// How likely a symbol is to be the name that callers use. The likeliest is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SymbolRank {
    Global,
    Weak,
    Local,
    /// An old symbol version that newly linked programs don't use, such as `cfree`.
    Obsolete,
    /// An assembly label.
    Untyped,
}

/// Returns a sort key for the names of one address, by which `malloc` comes before `__libc_malloc`.
pub(crate) fn name_preference(name: &str, rank: SymbolRank) -> impl Ord + use<> {
    let underscores = name.len() - name.trim_start_matches('_').len();
    (rank.max(SymbolRank::Local), underscores, rank, name.len())
}

/// The symbol that covers an address.
#[derive(Clone, Copy)]
pub(crate) struct SymbolMatch {
    pub start: u64,
    /// Whether the symbol has a size. One without is taken to reach the next symbol, or the end of
    /// its section.
    pub has_size: bool,
    index: u32,
}

impl FunctionSymbols {
    /// Reads `.dynsym` of `binary`, and `.symtab` of it and of `others`.
    pub fn load(binary: &ElfFile, others: &[&ElfFile], warnings: &mut WarningList) -> Self {
        let mut table = Self::default();
        let code = binary.code();
        for elf in std::iter::once(&binary).chain(others) {
            let added = elf
                .symtab()
                .and_then(|symtab| symtab.map_or(Ok(()), |symtab| table.add(elf, symtab, code)));
            warnings.check(&elf.path, ".symtab", added);
        }
        let added = binary.dynamic_symbols().and_then(|dynsym| table.add(binary, dynsym, code));
        warnings.check(&binary.path, ".dynsym", added);
        table.symbols.sort_by_key(|s| (s.start, Reverse(s.size)));
        if binary.header().machine == abi::EM_AARCH64 {
            table.drop_mapping_symbols();
        }
        table.has_locals = table.symbols.iter().any(|symbol| symbol.rank == SymbolRank::Local);
        table.extents = table.extents(code);
        table
    }

    pub fn held_bytes(&self) -> usize {
        const USUAL_NAME_BYTES: usize = 128;
        size_of_val(self.symbols.as_slice())
            + size_of_val(self.extents.iter().as_slice())
            + self.sized.get().map_or(0, |sized| size_of_val(sized.iter().as_slice()))
            + self.names.len() * USUAL_NAME_BYTES
    }

    /// Adds the symbols of one of `elf`'s tables that lie in `code`.
    fn add(
        &mut self,
        elf: &ElfFile,
        table: SymbolTable<ByteSource>,
        code: &[Range<u64>],
    ) -> Result<(), ehbpf_elf::Error> {
        let strings_index = self.strings.len() as u8;
        self.strings.push(table.strings.clone());
        table.for_each_versioned(|symbol, version| {
            let rank = match (symbol.kind, symbol.binding) {
                (abi::STT_NOTYPE, _) => SymbolRank::Untyped,
                (kind, _) if kind != abi::STT_FUNC && kind != abi::STT_GNU_IFUNC => return,
                _ if version.is_hidden() => SymbolRank::Obsolete,
                (_, abi::STB_LOCAL) => SymbolRank::Local,
                (_, abi::STB_WEAK) => SymbolRank::Weak,
                _ => SymbolRank::Global,
            };
            let defined = symbol.section != abi::SHN_UNDEF && symbol.section != abi::SHN_ABS;
            // A marker such as `_etext` lies at its section's end, where another section may start.
            let own_section = elf.sections().get(usize::from(symbol.section.0));
            let is_marker = own_section.is_some_and(|s| s.addresses().end == symbol.address);
            let in_code = containing(code, symbol.address).is_some();
            if defined && in_code && !is_marker && symbol.name != 0 {
                self.symbols.push(FunctionSymbol {
                    start: symbol.address,
                    size: symbol.size,
                    name: symbol.name,
                    strings: strings_index,
                    rank,
                });
            }
        })
    }

    /// Removes aarch64's mapping symbols, `$x` and `$d`, which mark where code and data start and
    /// must not end a function that has no size. They outnumber the functions, so a name is read
    /// only if it lies outside every symbol that has a size.
    fn drop_mapping_symbols(&mut self) {
        let mut covered = 0;
        self.symbols.retain(|symbol| {
            covered = covered.max(symbol.start.saturating_add(symbol.size));
            let strings = &self.strings[usize::from(symbol.strings)];
            let is_mapping =
                || strings.read_up_to(symbol.name.into(), 1).is_ok_and(|name| *name == *b"$");
            symbol.rank != SymbolRank::Untyped || symbol.start < covered || !is_mapping()
        });
    }

    /// Builds the map from addresses to symbols. A symbol without a size gets only the addresses
    /// that no other covers, and a nested symbol takes precedence over the one around it.
    fn extents(&self, code: &[Range<u64>]) -> IntervalMap<u32> {
        let (mut sizeless, mut sized) = (Vec::new(), Vec::new());
        let (mut index, mut covered) = (0, 0);
        for aliases in self.symbols.chunk_by(|a, b| a.start == b.start) {
            let FunctionSymbol { start, size, .. } = aliases[0];
            let value = index as u32;
            index += aliases.len();
            if size > 0 {
                let end = start.saturating_add(size);
                covered = covered.max(end);
                sized.push(AddressInterval { start, end, value });
            } else if start >= covered {
                let section_end = containing(code, start).map_or(start, |range| range.end);
                let next = self.symbols.get(index).map_or(u64::MAX, |next| next.start);
                let end = section_end.min(next);
                sizeless.push(AddressInterval { start, end, value });
            }
        }
        sized.append(&mut sizeless);
        IntervalMap::from_layers(&sized)
    }

    /// Returns the symbol at `address`. Lowers `until` to the next address at which the answer
    /// changes.
    pub fn find(&self, address: u64, until: &mut u64) -> Option<SymbolMatch> {
        let index = self.extents.find(address, until)?;
        let symbol = &self.symbols[index as usize];
        Some(SymbolMatch { start: symbol.start, has_size: symbol.size > 0, index })
    }

    /// Narrows `range` to the part around `address` that no symbol with a size covers.
    pub fn between_sized(&self, address: u64, range: Range<u64>) -> Range<u64> {
        let sized = self.sized.get_or_init(|| {
            let sized = self.extents.iter().filter(|it| self.symbols[it.value as usize].size > 0);
            let layers =
                sized.map(|it| AddressInterval { start: it.start, end: it.end, value: () });
            IntervalMap::from_layers(&Vec::from_iter(layers))
        });
        let before = sized.overlapping(&(range.start..address)).last();
        let after = sized.overlapping(&(address..range.end)).first();
        let start = before.map_or(range.start, |before| before.end.min(address));
        start..after.map_or(range.end, |after| after.start.max(address))
    }

    /// Returns the start of each symbol in `range`.
    pub fn starts_in(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let overlapping = self.extents.overlapping(&range).iter();
        overlapping.map(|it| self.symbols[it.value as usize].start)
    }

    /// Returns the size of the largest symbol at address 0, if one there has a size.
    pub fn size_at_zero(&self) -> Option<u64> {
        self.symbols.first().filter(|it| it.start == 0 && it.size > 0).map(|it| it.size)
    }

    pub fn forget_names(&mut self) {
        self.names.clear();
    }

    /// Returns the preferred name among the aliases of `hit`, demangled.
    pub fn name(&mut self, hit: SymbolMatch) -> Option<Arc<str>> {
        let choose = || {
            let rest = self.symbols[hit.index as usize..].iter();
            let aliases = rest.take_while(|s| s.start == hit.start).take(MAX_ALIASES);
            let ranked = aliases.filter_map(|symbol| {
                let strings = &self.strings[usize::from(symbol.strings)];
                let name = strings.string(symbol.name.into()).ok()?;
                // In `.symtab`, the version is a part of the name: `name@OLD` or `name@@DEFAULT`.
                let (bare, rank) = match name.split_once('@') {
                    Some((bare, version)) if version.starts_with('@') => (bare, symbol.rank),
                    Some((bare, _)) => (bare, SymbolRank::Obsolete),
                    None => (name.as_str(), symbol.rank),
                };
                // Mapping symbols such as `$x` mark a change of instruction set, and name no
                // function.
                let is_name = !bare.is_empty() && !bare.starts_with('$');
                is_name.then_some((name_preference(bare, rank), name))
            });
            ranked.min().map(|(_, name)| demangle(&name).into())
        };
        self.names.entry(hit.index).or_insert_with(choose).clone()
    }
}

/// Returns the range that holds `address`, from a sorted list.
pub(crate) fn containing(ranges: &[Range<u64>], address: u64) -> Option<&Range<u64>> {
    let before = &ranges[..ranges.partition_point(|range| range.start <= address)];
    before.last().filter(|range| address < range.end)
}
