//! Symbols and relocations, decoded to a form that is the same for every class and byte order.

use object::read::elf::{Rela, Sym};
use object::{Endianness, Pod, elf};

/// A file's class and byte order, which decide how each of its records is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordFormat {
    pub(crate) is_64: bool,
    pub(crate) endian: Endianness,
}

/// An entry of a symbol table.
#[derive(Clone, Copy, Debug)]
pub struct ElfSymbol {
    /// The offset of the name in the table's strings.
    pub name: u32,
    /// The type, such as `STT_FUNC`.
    pub kind: elf::SymbolType,
    /// The binding, such as `STB_WEAK`.
    pub binding: elf::SymbolBind,
    /// The index of the section that defines the symbol, or a special value such as `SHN_UNDEF`.
    pub section: elf::SymbolSection,
    /// The value, which for a function or a variable is its ELF address.
    pub address: u64,
    /// The size in bytes, or 0 if it is unknown.
    pub size: u64,
}

/// A relocation with an explicit addend.
#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    /// The ELF address of the word that is relocated.
    pub address: u64,
    /// The type, whose meaning depends on the machine.
    pub kind: elf::RelocationType,
    /// The index of the symbol in `.dynsym`, or 0 for none.
    pub symbol: u32,
    /// The addend, in two's complement.
    pub addend: u64,
}

/// Evaluates `$body` with `$record` as the type that the file's class uses.
macro_rules! by_class {
    ($format:expr, $record:ident = $narrow:ident | $wide:ident, $body:expr) => {
        if $format.is_64 {
            type $record = object::elf::$wide<object::Endianness>;
            $body
        } else {
            type $record = object::elf::$narrow<object::Endianness>;
            $body
        }
    };
}
pub(crate) use by_class;

impl RecordFormat {
    /// The format of x86-64 and aarch64.
    pub const LITTLE_ENDIAN_64: Self = Self { is_64: true, endian: Endianness::Little };

    /// The format of the machine that this code runs on.
    pub const NATIVE: Self = Self {
        is_64: cfg!(target_pointer_width = "64"),
        endian: if cfg!(target_endian = "little") { Endianness::Little } else { Endianness::Big },
    };

    /// Returns the size of an address in bytes.
    pub fn address_size(self) -> u8 {
        if self.is_64 { 8 } else { 4 }
    }

    /// Returns whether the least significant byte comes first.
    pub fn is_little_endian(self) -> bool {
        self.endian == Endianness::Little
    }

    /// Returns the size of an entry of a symbol table.
    pub fn symbol_size(self) -> u64 {
        by_class!(self, Record = Sym32 | Sym64, size_of::<Record>() as u64)
    }

    pub(crate) fn relocation_size(self) -> u64 {
        by_class!(self, Record = Rela32 | Rela64, size_of::<Record>() as u64)
    }

    /// Decodes a symbol table. An incomplete entry at the end is ignored.
    #[inline]
    pub fn symbols(self, bytes: &[u8]) -> impl Iterator<Item = ElfSymbol> {
        fn decode<S: Sym>(symbol: &S, endian: S::Endian) -> ElfSymbol {
            ElfSymbol {
                name: symbol.st_name(endian),
                kind: symbol.st_type(),
                binding: symbol.st_bind(),
                section: symbol.st_shndx(endian),
                address: symbol.st_value(endian).into(),
                size: symbol.st_size(endian).into(),
            }
        }
        let (narrow, wide) = self.records::<elf::Sym32<_>, elf::Sym64<_>>(bytes);
        let narrow = narrow.iter().map(move |symbol| decode(symbol, self.endian));
        narrow.chain(wide.iter().map(move |symbol| decode(symbol, self.endian)))
    }

    /// Decodes a table of relocations with addends. An incomplete entry at the end is ignored.
    #[inline]
    pub fn relocations(self, bytes: &[u8]) -> impl Iterator<Item = Relocation> {
        fn decode<R: Rela>(rela: &R, endian: R::Endian) -> Relocation {
            Relocation {
                address: rela.r_offset(endian).into(),
                kind: rela.r_type(endian, false),
                symbol: rela.r_sym(endian, false),
                addend: rela.r_addend(endian).into() as u64,
            }
        }
        let (narrow, wide) = self.records::<elf::Rela32<_>, elf::Rela64<_>>(bytes);
        let narrow = narrow.iter().map(move |rela| decode(rela, self.endian));
        narrow.chain(wide.iter().map(move |rela| decode(rela, self.endian)))
    }

    /// Views `bytes` as records of the file's class. The slice for the other class is empty.
    fn records<Narrow: Pod, Wide: Pod>(self, bytes: &[u8]) -> (&[Narrow], &[Wide]) {
        if self.is_64 { (&[], whole_records(bytes)) } else { (whole_records(bytes), &[]) }
    }
}

/// Views `bytes` as an array of records, and ignores an incomplete record at the end.
pub(crate) fn whole_records<T: Pod>(bytes: &[u8]) -> &[T] {
    let records = object::slice_from_bytes(bytes, bytes.len() / size_of::<T>());
    records.map_or(&[], |(records, _)| records)
}

/// Converts a word of either class to 64 bits.
pub(crate) fn widen(word: impl Into<u64>) -> u64 {
    word.into()
}
