//! Looks up the names of the running kernel's addresses.
//!
//! Reading all of `/proc/kallsyms` takes about 60 ms, whereas a BPF program can have the kernel
//! name one address in a few microseconds. So the list is only the fallback.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use ehbpf_runtime::symbol::{ANSWER_BYTES, FORMAT, answer_map, format_map, program};
use ehbpf_symbolize::Kallsyms;

use super::{create_map, programs};
use crate::host::kernel::privileges;
use crate::host::sys::bpf::{freeze, run_raw_tracepoint};
use crate::process::RuntimeAddress;

pub struct KernelSymbols {
    text: u64,
    source: SymbolSource,
}

enum SymbolSource {
    Kernel(BpfLookup),
    List(Kallsyms),
}

/// A kernel function's name, and addresses that have this name. A Rust function's name is mangled.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelSymbol {
    pub name: String,
    pub addresses: Range<u64>,
    /// Whether the function is known to lie outside the kernel's own image.
    pub is_in_module: bool,
}

impl KernelSymbols {
    pub fn open() -> Result<Self> {
        // The BPF look-up would work even so, but whoever hid the addresses meant them to stay
        // unknown.
        let head = Kallsyms::load_head()?;
        ensure!(
            !head.is_hidden(),
            "the kernel hides their addresses; {}",
            privileges::kernel_names_remedy()
        );
        let source = match BpfLookup::load() {
            Ok(bpf_lookup) => SymbolSource::Kernel(bpf_lookup),
            Err(_) => SymbolSource::List(Kallsyms::load()?),
        };
        Ok(Self { text: head.text_address().unwrap_or_default(), source })
    }

    /// Returns the address of `_text`, or 0 if the kernel doesn't list it.
    pub fn text_address(&self) -> u64 {
        self.text
    }

    /// Returns whether look-ups also find the modules and BPF programs that are loaded later.
    pub fn stays_current(&self) -> bool {
        matches!(self.source, SymbolSource::Kernel(_))
    }

    pub fn find(&mut self, RuntimeAddress(address): RuntimeAddress) -> Option<KernelSymbol> {
        match &mut self.source {
            SymbolSource::Kernel(bpf_lookup) => bpf_lookup.lookup(address),
            SymbolSource::List(list) => Some(KernelSymbol {
                name: list.lookup(address)?.to_owned(),
                addresses: address..address.saturating_add(1),
                is_in_module: list.text_end().is_some_and(|end| address >= end),
            }),
        }
    }
}

struct BpfLookup {
    program: OwnedFd,
    answer: Array<MapData, [u8; ANSWER_BYTES]>,
}

impl BpfLookup {
    fn load() -> Result<Self> {
        let (format, answer) = (create_map(&format_map())?, create_map(&answer_map())?);
        let format_descriptor = format.fd().as_fd().try_clone_to_owned()?;
        Array::<_, [u8; FORMAT.len()]>::try_from(Map::Array(format))?.set(0, FORMAT, 0)?;
        freeze(format_descriptor.as_fd())?;
        let mut programs = programs::load(&program(), |name| {
            let is_format = name == format_map().name;
            Some(if is_format { format_descriptor.as_fd() } else { answer.fd().as_fd() })
        })?;
        let program = programs.pop().context("the module has no program")?.descriptor;
        Ok(Self { program, answer: Map::Array(answer).try_into()? })
    }

    fn lookup(&mut self, address: u64) -> Option<KernelSymbol> {
        let length = run_raw_tracepoint(self.program.as_fd(), &[address]).ok()? as usize;
        let answer = self.answer.get(&0, 0).ok()?;
        // The length includes the final NUL. An error code reads as a length past the buffer's end.
        parse(str::from_utf8(answer.get(..length.checked_sub(1)?)?).ok()?, address)
    }
}

fn parse(answer: &str, address: u64) -> Option<KernelSymbol> {
    let (name, place) = answer.split(' ').next()?.rsplit_once("+0x")?;
    let (offset, size) = place.split_once("/0x")?;
    let start = address.checked_sub(u64::from_str_radix(offset, 16).ok()?)?;
    let end = start.checked_add(u64::from_str_radix(size, 16).ok()?)?;
    Some(KernelSymbol {
        name: name.to_owned(),
        addresses: start..end,
        is_in_module: answer.ends_with(']'),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_kernels_answers() {
        let symbol = |name: &str, is_in_module| {
            Some(KernelSymbol { name: name.into(), addresses: 0x100..0x180, is_in_module })
        };
        assert_eq!(parse("vfs_read+0x10/0x80", 0x110), symbol("vfs_read", false));
        assert_eq!(parse("fuse_open.cold+0x0/0x80 [fuse]", 0x100), symbol("fuse_open.cold", true));
        assert_eq!(parse("0xffffffffc0001234", 0xffffffffc0001234), None);
    }
}
