//! USDT probes, as `.note.stapsdt` describes them.

use std::cell::OnceCell;

use anyhow::{Context, Result, bail, ensure};
use ehbpf_elf::RecordFormat;
use ehbpf_elf::{ElfAddress, FileOffset};
use ehbpf_runtime::layout::Argument;
use ehbpf_symbolize::{Options, Symbol};

use super::ProbedFile;
use super::arguments::{self, SymbolContext};

const NOTE_TYPE: u32 = 3;

/// One call site of a probe. The addresses are ELF addresses.
pub struct Note {
    pub provider: String,
    pub name: String,
    pub address: u64,
    pub semaphore: Option<u64>,
    pub arguments: String,
}

impl Note {
    pub fn argument_texts(&self) -> impl Iterator<Item = &str> {
        arguments::split(&self.arguments)
    }
}

pub struct Notes<'a> {
    pub sites: Vec<Note>,
    /// Warnings about the notes that were skipped.
    pub warnings: Vec<String>,
    file: &'a ProbedFile,
    options: &'a Options,
    symbols: OnceCell<Vec<Symbol>>,
}

impl<'a> Notes<'a> {
    pub fn read(file: &'a ProbedFile, options: &'a Options) -> Result<Self> {
        let bytes = file.binary.section_bytes(".note.stapsdt")?;
        let base = file.binary.section_address(".stapsdt.base");
        let (mut sites, mut damaged) = (Vec::new(), 0);
        for note in RecordFormat::LITTLE_ENDIAN_64.notes(&bytes, 4) {
            let Ok(note) = note else {
                damaged += 1;
                break;
            };
            if note.owner == b"stapsdt" && note.kind.0 == NOTE_TYPE {
                match parse(note.data, base) {
                    Some(site) if file.binary.is_code(site.address) => sites.push(site),
                    // The linker keeps the notes of functions that it drops.
                    Some(_) => {}
                    None => damaged += 1,
                }
            }
        }
        let warning = || format!("{}: {damaged} USDT notes are damaged", file.path.display());
        let warnings = (damaged > 0).then(warning).into_iter().collect();
        Ok(Self { sites, warnings, file, options, symbols: OnceCell::new() })
    }

    /// Parses where a site's arguments are.
    pub fn arguments(&self, site: &Note) -> Result<Vec<Argument>> {
        let symbols = SymbolContext {
            pc: site.address,
            is_fixed: self.file.binary.has_fixed_addresses(),
            address_of: &|name| self.address_of(name),
        };
        arguments::parse(&site.arguments, self.file.arch, &symbols)
    }

    fn address_of(&self, name: &str) -> Result<u64> {
        let symbols = self.symbols.get_or_init(|| {
            let mut symbols = self.file.binary.symbols(self.options);
            symbols.sort_unstable_by(|a, b| (&a.name, a.address).cmp(&(&b.name, b.address)));
            symbols
        });
        let from = &symbols[symbols.partition_point(|symbol| &*symbol.name < name)..];
        let named = &from[..from.partition_point(|symbol| symbol.name == name)];
        let Some((first, last)) = named.first().zip(named.last()) else {
            bail!("the file has no symbol '{name}'")
        };
        ensure!(first.address == last.address, "several symbols are '{name}'");
        Ok(first.address)
    }

    /// Returns the file offset of a site's semaphore, if it has one.
    pub(super) fn semaphore_offset(&self, site: &Note) -> Result<Option<FileOffset>> {
        let offset =
            site.semaphore.map(|address| self.file.offset(ElfAddress(address))).transpose();
        offset.context("the kernel can't raise its semaphore, which belongs in the section .probes")
    }
}

/// Parses one note. A tool that moves a linked file's code moves `.stapsdt.base` too, but leaves
/// the notes alone, so their addresses are adjusted by as much.
fn parse(note: &[u8], actual_base: Option<u64>) -> Option<Note> {
    let (words, text) = note.split_at_checked(24)?;
    let word = |index: usize| u64::from_le_bytes(words.as_chunks().0[index]);
    let (address, base, semaphore) = (word(0), word(1), word(2));
    let moved = actual_base.filter(|_| base != 0).map_or(0, |actual| actual.wrapping_sub(base));
    let mut strings = text.split_inclusive(|&byte| byte == 0);
    let mut string = || Some(String::from_utf8_lossy(strings.next()?.strip_suffix(&[0])?).into());
    Some(Note {
        provider: string()?,
        name: string()?,
        arguments: string().unwrap_or_default(),
        address: address.wrapping_add(moved),
        semaphore: (semaphore != 0).then(|| semaphore.wrapping_add(moved)),
    })
}
