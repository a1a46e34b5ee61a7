//! Files that claim too much, that are damaged, or that change while they are read.

use std::borrow::Cow;
use std::io::{self, Write};

use ehbpf_elf::limits::{MAX_NAME_BYTES, MAX_READ_BYTES, max_expanded_size};
use ehbpf_elf::{Elf, Error, FileOffset, Input, LazyBytes, abi};

use crate::handmade::{DATA, SHAPES, USUAL};
use crate::sections::{compressed, debug_info};

/// A file of a terabyte that starts with these bytes. It panics if much of it is read at once.
struct Huge(Vec<u8>);

impl Input for Huge {
    fn size(&self) -> io::Result<u64> {
        Ok(1 << 40)
    }

    fn bytes_at(&self, offset: u64, len: usize) -> io::Result<Cow<'_, [u8]>> {
        assert!(len <= 1 << 20, "a read of {len} bytes");
        let stored = self.0.iter().copied().skip(offset as usize);
        Ok(stored.chain(std::iter::repeat(0)).take(len).collect())
    }
}

#[test]
fn too_many_headers_are_refused_before_they_are_read() {
    let mut bytes = USUAL.sample();
    bytes[56..58].copy_from_slice(&1025u16.to_le_bytes());
    let error = Elf::open(&Huge(bytes) as &dyn Input).err().unwrap();
    assert_eq!(error.to_string(), "it has more program headers than the limit of 1024");

    // If `e_shnum` is 0, the count is the size of the first section.
    let mut bytes = USUAL.sample();
    let first = bytes.len() - 6 * 64;
    bytes[60] = 0;
    bytes[first + 32..][..4].copy_from_slice(&(1u32 << 30).to_le_bytes());
    let huge = Huge(bytes);
    let error = Elf::open(&huge as &dyn Input).unwrap().read_sections().unwrap_err();
    assert_eq!(error.to_string(), "it has more sections than the limit of 1048576");
}

#[test]
fn huge_parts_are_refused_or_read_in_part() {
    let mut bytes = USUAL.sample();
    // `p_filesz` of each of the three segments, and `sh_size` of `.symtab`.
    for at in [64 + 32, 120 + 32, 176 + 32, bytes.len() - 5 * 64 + 32] {
        bytes[at..][..8].copy_from_slice(&(1u64 << 39).to_le_bytes());
    }
    let huge = Huge(bytes);
    let elf = Elf::parse(&huge as &dyn Input).unwrap();
    assert_eq!(elf.dynamic_section().unwrap().value(abi::DT_NEEDED), Some(6));
    assert_eq!(elf.loaded_build_ids().gnu, Some(vec![1, 2, 3, 4]));
    assert!(matches!(elf.symtab().unwrap().unwrap().for_each(drop), Err(Error::TooLarge)));
    assert!(matches!(elf.contents_named(".symtab").unwrap().into_bytes(), Err(Error::TooLarge)));
    assert!(matches!(elf.read(FileOffset(0), MAX_READ_BYTES + 1), Err(Error::TooLarge)));
    assert!(matches!(elf.read(FileOffset(u64::MAX), 2), Err(Error::OutOfBounds)));
}

#[test]
fn a_section_may_claim_only_so_much_expansion() {
    let limit = max_expanded_size(4) as usize;
    let claim = |size| debug_info(&compressed(USUAL, 1, size, &[0; 4])).unwrap_err();
    assert!(matches!(claim(limit), Error::Corrupt(_)));
    assert!(matches!(claim(limit + 1), Error::ExpandsTooMuch { .. }));
}

#[test]
fn a_long_string_is_cut() {
    let string = |bytes: &[u8]| LazyBytes::new(bytes, bytes.len() as u64).string(0);
    let longest = "x".repeat(MAX_NAME_BYTES);
    assert!(string(format!("{longest}\0").as_bytes()).unwrap() == longest);
    assert!(string(format!("{longest}x\0").as_bytes()).unwrap() == format!("{longest}…"));
    assert!(string(b"no end").is_err());
}

#[test]
fn a_file_that_shrinks_gives_errors() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&USUAL.sample()).unwrap();
    let mut elf = Elf::parse(&file as &dyn Input).unwrap();
    let symbols = elf.symtab().unwrap().unwrap();
    file.set_len(DATA).unwrap();
    assert!(matches!(symbols.get(0), Err(Error::Io(_))));
    assert!(matches!(elf.dynamic_section(), Err(Error::Io(_))));
    assert!(matches!(elf.read_sections(), Err(Error::Io(_))));
    assert_eq!(elf.gnu_build_id(), None);
}

#[test]
fn no_damaged_word_causes_a_panic() {
    let (mut opened, mut refused) = (0, 0);
    for good in SHAPES.map(|shape| shape.sample()) {
        for (at, byte) in (0..good.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|byte| (at, byte))) {
            for width in [1, 8] {
                let mut bytes = good.clone();
                bytes[at..].iter_mut().take(width).for_each(|old| *old = byte);
                match Elf::parse(&bytes[..]) {
                    Ok(elf) => {
                        read_everything(&elf);
                        opened += 1;
                    }
                    Err(_) => refused += 1,
                }
            }
        }
    }
    assert!(opened > refused && refused > 100, "{opened} opened, {refused} refused");
}

fn read_everything(elf: &Elf<&[u8]>) {
    let _ = (elf.gnu_build_id(), elf.loaded_build_ids(), elf.interpreter(), elf.version_names());
    let _ = elf.dynamic_section().map(|dynamic| elf.dynamic_string(&dynamic, 6));
    let _ =
        (elf.dynamic_relocations(drop), elf.loads().mapping_addresses(FileOffset(0), 1).count());
    for section in elf.sections() {
        let _ = elf.contents(section).and_then(LazyBytes::into_bytes);
    }
    for symbols in [elf.symtab().ok().flatten(), elf.dynamic_symbols().ok()].iter().flatten() {
        let _ = symbols.for_each_versioned(|symbol, _| drop(symbols.name(&symbol)));
    }
}
