//! `/proc/kallsyms`: lines of `ADDRESS TYPE NAME`, with `\t[MODULE]` outside the kernel image.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use crate::error::Error;
use crate::function_symbols::{SymbolRank, name_preference};

const PATH: &str = "/proc/kallsyms";

/// The most that one function may span. The list has no sizes, so a function is otherwise taken to
/// reach the next symbol.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;

/// How many functions [`Kallsyms::load_head`] reads. `_text` is among the first few, which all have
/// the same address.
const HEAD_FUNCTIONS: usize = 32;

/// The functions of the running kernel, its modules and its BPF programs.
#[derive(Default)]
pub struct Kallsyms {
    names: String,
    symbols: Vec<KallsymsEntry>,
    text: Option<u64>,
    text_end: Option<u64>,
}

struct KallsymsEntry {
    address: u64,
    name: u32,
    /// The length of the name. It is zero for data and for end markers, which are kept only because
    /// they end the function before them.
    length: u16,
    rank: SymbolRank,
}

impl Kallsyms {
    /// Reads `/proc/kallsyms`. The kernel takes tens of milliseconds to print it.
    pub fn load() -> Result<Self, Error> {
        File::open(PATH)
            .and_then(|file| Self::parse(BufReader::with_capacity(64 << 10, file)))
            .map_err(|error| Error::io(Path::new(PATH), error))
    }

    /// Reads only as far as the first functions, which is enough for [`Self::is_hidden`] and
    /// [`Self::text_address`].
    #[doc(hidden)]
    pub fn load_head() -> Result<Self, Error> {
        File::open(PATH)
            .and_then(|file| Self::parse_some(BufReader::new(file), HEAD_FUNCTIONS))
            .map_err(|error| Error::io(Path::new(PATH), error))
    }

    /// Reads text in the format of `/proc/kallsyms` or `System.map`, skipping other lines.
    pub fn parse(input: impl BufRead) -> io::Result<Self> {
        Self::parse_some(input, usize::MAX)
    }

    fn parse_some(mut input: impl BufRead, mut functions: usize) -> io::Result<Self> {
        let mut table = Self::default();
        let mut line = Vec::new();
        while functions > 0 && input.read_until(b'\n', &mut line)? > 0 {
            // Before Linux 6.15, the offsets of per-CPU variables come first.
            functions -= usize::from(line.split(|&byte| byte == b' ').nth(1) == Some(b"T"));
            table.add(&line);
            line.clear();
        }
        table.symbols.sort_by_key(|symbol| symbol.address);
        Ok(table)
    }

    fn add(&mut self, line: &[u8]) -> Option<()> {
        let (digits, rest) = line.split_at(memchr::memchr(b' ', line)?);
        let digit =
            |value: u64, &byte| Some(value << 4 | u64::from(char::from(byte).to_digit(16)?));
        let address = digits.iter().try_fold(0, digit).filter(|&a| a != 0)?;
        let [_, kind, b' ', rest @ ..] = rest else {
            return None;
        };
        let name = rest[..memchr::memchr(b'\t', rest).unwrap_or(rest.len())].trim_ascii_end();
        if name == b"_text" {
            self.text = Some(address);
        } else if name == b"_etext" {
            self.text_end = Some(address);
        }
        let (name, rank) = match (kind, name) {
            (_, b"_etext" | b"_einittext") => ("", SymbolRank::Untyped),
            (_, b"_text" | b"_stext" | b"_sinittext") => {
                (str::from_utf8(name).ok()?, SymbolRank::Untyped)
            }
            (b'T', _) => (str::from_utf8(name).ok()?, SymbolRank::Global),
            (b'W' | b'w', _) => (str::from_utf8(name).ok()?, SymbolRank::Weak),
            (b't', _) => (str::from_utf8(name).ok()?, SymbolRank::Local),
            _ => ("", SymbolRank::Untyped),
        };
        self.symbols.push(KallsymsEntry {
            address,
            name: self.names.len().try_into().ok()?,
            length: name.len().try_into().ok()?,
            rank,
        });
        self.names.push_str(name);
        Some(())
    }

    /// Returns whether every address was zero, as it is when `kernel.kptr_restrict` or a lack of
    /// `CAP_SYSLOG` hides them.
    pub fn is_hidden(&self) -> bool {
        self.symbols.is_empty()
    }

    /// The address of `_text`, which tells where KASLR put the kernel.
    pub fn text_address(&self) -> Option<u64> {
        self.text
    }

    /// The address of `_etext`, where the code of the kernel's own image ends.
    #[doc(hidden)]
    pub fn text_end(&self) -> Option<u64> {
        self.text_end
    }

    /// The name of the function at a run-time address. It is mangled if the function is in Rust.
    pub fn lookup(&self, address: u64) -> Option<&str> {
        let before = &self.symbols[..self.symbols.partition_point(|s| s.address <= address)];
        let start = before.last()?.address;
        if address - start >= MAX_FUNCTION_BYTES {
            return None;
        }
        let aliases = before.iter().rev().take_while(|s| s.address == start);
        let named = aliases.filter(|symbol| symbol.length > 0).map(|symbol| {
            let name = &self.names[symbol.name as usize..][..symbol.length.into()];
            (name_preference(name, symbol.rank), name)
        });
        named.min().map(|(_, name)| name)
    }
}

#[cfg(test)]
mod tests {
    use super::Kallsyms;

    #[test]
    fn names_the_image_modules_and_bpf_programs() {
        let text = "ffffffff81000000 T _stext\nffffffff81000000 T _text\n\
            ffffffff81000000 T startup_64\nffffffff81000100 t __do_sys_getppid\n\
            ffffffff81000100 T __x64_sys_getppid\nffffffff81000200 T _etext\n\
            ffffffffc0002000 t fuse_open\t[fuse]\nffffffffc0002100 d fuse_table\t[fuse]\n\
            ffffffffc0001000 t bpf_prog_0123_walk\t[bpf]\nffffffffc0100000 t last\t[bpf]\n";
        let table = Kallsyms::parse(text.as_bytes()).unwrap();
        assert!(!table.is_hidden());
        assert_eq!(table.text_address(), Some(0xffffffff81000000));
        assert_eq!(table.text_end(), Some(0xffffffff81000200));
        for (address, name) in [
            (0xffffffff80000000, None),
            (0xffffffff81000010, Some("startup_64")),
            (0xffffffff810001ff, Some("__x64_sys_getppid")),
            (0xffffffff81000200, None),
            (0xffffffffc0001010, Some("bpf_prog_0123_walk")),
            (0xffffffffc0002010, Some("fuse_open")),
            (0xffffffffc0002110, None),
            (0xffffffffc0900000, None),
        ] {
            assert_eq!(table.lookup(address), name);
        }
    }

    #[test]
    fn tells_when_addresses_are_hidden() {
        let table = Kallsyms::parse(&b"0000000000000000 T _text\n"[..]).unwrap();
        assert!(table.is_hidden());
        assert_eq!((table.text_address(), table.lookup(0)), (None, None));
    }
}
