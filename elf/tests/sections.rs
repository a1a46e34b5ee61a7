//! Finding sections, and decompressing them.

use std::io::Write;

use ehbpf_elf::{Elf, Error, abi};
use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::handmade::{PLAIN, SHAPES, Shape, USUAL};

/// Bytes that compress badly, so that they span several steps of input and of output.
fn noise() -> Vec<u8> {
    (0..256u64 << 10).map(|at| ((at * at).wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

fn zlib(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Builds a file whose `.debug_info` is `stream`, in the format `kind`, and claims `size` bytes.
pub fn compressed(shape: Shape, kind: u64, size: usize, stream: &[u8]) -> Vec<u8> {
    let padding = if shape.is_64 { &[(4, 0)][..] } else { &[] };
    let header = shape.pack(&[&[(4, kind)], padding, &[(0, size as u64), (0, 1)]].concat());
    let stored = [&header, stream].concat();
    shape.file(&[(".debug_info", abi::SHT_PROGBITS, abi::SHF_COMPRESSED, &stored)])
}

pub fn debug_info(file: &[u8]) -> Result<Vec<u8>, Error> {
    Elf::parse(file)?.contents_named(".debug_info")?.into_bytes()
}

#[test]
fn a_name_matches_whole_and_only_with_data() {
    let bytes = USUAL.file(&[
        (".text.hot", abi::SHT_PROGBITS, PLAIN, b"a"),
        (".text", abi::SHT_NOBITS, PLAIN, b"b"),
        (".text", abi::SHT_PROGBITS, PLAIN, b"c"),
    ]);
    let elf = Elf::parse(&bytes[..]).unwrap();
    assert_eq!(elf.sections_named(".text").count(), 2);
    assert_eq!(elf.contents_named(".text").unwrap().into_bytes().unwrap(), b"c");
    assert!(elf.contents_named(".tex").unwrap().is_empty());
}

#[test]
fn damaged_section_headers_cost_only_the_sections() {
    let mut bytes = USUAL.sample();
    let mut cut = Elf::open(&bytes[..bytes.len() - 1]).unwrap();
    assert!(matches!(cut.read_sections(), Err(Error::BadHeaders { is_truncated: true, .. })));
    assert!(cut.sections().is_empty() && cut.gnu_build_id().is_some());

    // `e_shstrndx` is out of range, or says that there are no names.
    for (index, intact) in [(99, 0), (0, 6)] {
        bytes[62] = index;
        let elf = Elf::parse(&bytes[..]).unwrap();
        assert_eq!((elf.sections().len(), elf.intact_sections().len()), (6, intact));
        assert!(!elf.has_section_names() && elf.symtab().unwrap().is_some());
    }
}

#[test]
fn zlib_sections_of_both_kinds_are_decompressed() {
    let (plain, stream) = (noise(), zlib(&noise()));
    let old = [&b"ZLIB"[..], &(plain.len() as u64).to_be_bytes(), &stream].concat();
    for shape in SHAPES {
        assert!(debug_info(&compressed(shape, 1, plain.len(), &stream)).unwrap() == plain);
        let file = shape.file(&[(".zdebug_info", abi::SHT_PROGBITS, PLAIN, &old)]);
        assert!(debug_info(&file).unwrap() == plain);
    }
}

#[test]
fn only_what_is_asked_for_is_decompressed() {
    let plain = noise();
    let file = compressed(USUAL, 1, plain.len(), &zlib(&plain));
    let contents = Elf::parse(&file[..]).unwrap().contents_named(".debug_info").unwrap();
    assert_eq!(*contents.slice(100, 50).unwrap().read(10, 5).unwrap(), plain[110..115]);
    assert!((115..plain.len() / 2).contains(&contents.held_bytes()));
    assert!(contents.clone().into_bytes().unwrap() == plain);
    assert_eq!(*contents.read_up_to(contents.len() - 2, 9).unwrap(), plain[plain.len() - 2..]);
}

#[test]
fn a_zstd_section_may_be_several_frames() {
    // A frame with one block, which repeats a byte three times.
    let frame = |byte| [&b"\x28\xb5\x2f\xfd\0\x38\x1b\0\0"[..], &[byte]].concat();
    let skippable = b"\x50\x2a\x4d\x18\x02\0\0\0xy".to_vec();
    let stream = [frame(b'a'), skippable, frame(b'b')].concat();
    assert_eq!(debug_info(&compressed(USUAL, 2, 6, &stream)).unwrap(), b"aaabbb");
    assert!(debug_info(&compressed(USUAL, 2, 7, &stream)).is_err());
}

#[test]
fn a_damaged_stream_is_an_error() {
    let (size, mut stream) = (noise().len(), zlib(&noise()));
    assert!(matches!(
        debug_info(&compressed(USUAL, 1, size + 1, &stream)),
        Err(Error::OutOfBounds)
    ));
    assert!(debug_info(&compressed(USUAL, 1, size, &stream[..stream.len() / 2])).is_err());
    assert!(matches!(debug_info(&compressed(USUAL, 7, size, &stream)), Err(Error::Corrupt(_))));
    // The last byte is a part of the checksum.
    *stream.last_mut().unwrap() ^= 1;
    assert!(matches!(debug_info(&compressed(USUAL, 1, size, &stream)), Err(Error::Corrupt(_))));
}
