//! Builds small ELF files byte by byte, independently of the code that reads them.

use ehbpf_elf::{Elf, ElfAddress, Error, FileHeader, FileOffset, abi, has_magic};

/// The address at which the whole file is loaded.
pub const BASE: u64 = 0x40_0000;
/// The file offset of the first section's bytes.
pub const DATA: u64 = 0x200;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub is_64: bool,
    pub is_little_endian: bool,
}

pub const USUAL: Shape = Shape { is_64: true, is_little_endian: true };
pub const SHAPES: [Shape; 4] = [
    USUAL,
    Shape { is_64: true, is_little_endian: false },
    Shape { is_64: false, is_little_endian: true },
    Shape { is_64: false, is_little_endian: false },
];

/// A section's name, type, flags and bytes. Each section links to the one after it.
pub type SectionSpec<'a> = (&'a str, abi::SectionType, abi::SectionFlags, &'a [u8]);

pub const PLAIN: abi::SectionFlags = abi::SectionFlags(0);

impl Shape {
    /// Encodes numbers of the given sizes in bytes, where 0 is the size of an address.
    pub fn pack(self, fields: &[(usize, u64)]) -> Vec<u8> {
        let field = |&(size, value): &(usize, u64)| {
            let size = if size == 0 { 4 << usize::from(self.is_64) } else { size };
            let mut bytes = value.to_le_bytes()[..size].to_vec();
            if !self.is_little_endian {
                bytes.reverse();
            }
            bytes
        };
        fields.iter().flat_map(field).collect()
    }

    /// Builds a shared library. A section of type `SHT_DYNAMIC` or `SHT_NOTE` also gets a segment.
    pub fn file(self, sections: &[SectionSpec]) -> Vec<u8> {
        let (header_size, segment_size, section_size) =
            if self.is_64 { (64, 56, 64) } else { (52, 32, 40) };
        let segment = |kind: abi::ProgramType, offset: u64, size: u64| {
            let (kind, flags) = ((4, kind.0.into()), (4, 5));
            let place = [(0, offset), (0, BASE + offset), (0, 0), (0, size), (0, size)];
            match self.is_64 {
                true => self.pack(&[&[kind, flags][..], &place, &[(0, 4)]].concat()),
                false => self.pack(&[&[kind][..], &place, &[flags, (0, 4)]].concat()),
            }
        };
        let mut names = b"\0".to_vec();
        let name_table = (".shstrtab", abi::SHT_STRTAB, PLAIN, &[][..]);
        let all = [sections, &[name_table]].concat();
        let (mut file, mut segments) = (vec![0; DATA as usize], Vec::new());
        let mut table = vec![0; section_size as usize];
        for (index, (name, kind, flags, bytes)) in (1..).zip(all) {
            let (name_offset, offset) = (names.len() as u64, file.len() as u64);
            names.extend(name.bytes().chain([0]));
            file.extend(if name == name_table.0 { &names } else { bytes });
            let size = file.len() as u64 - offset;
            table.extend(self.pack(&[(4, name_offset), (4, kind.0.into()), (0, flags.0)]));
            table.extend(self.pack(&[(0, BASE + offset), (0, offset), (0, size), (4, index + 1)]));
            table.extend(self.pack(&[(4, 0), (0, 4), (0, 0)]));
            match kind {
                abi::SHT_DYNAMIC => segments.push(segment(abi::PT_DYNAMIC, offset, size)),
                abi::SHT_NOTE => segments.push(segment(abi::PT_NOTE, offset, size)),
                _ => {}
            }
        }
        let (table_offset, count) = (file.len() as u64, sections.len() as u64 + 2);
        segments.push(segment(abi::PT_LOAD, 0, table_offset));
        let (class, order) = (1 + u8::from(self.is_64), 2 - u8::from(self.is_little_endian));
        let front = [
            [&b"\x7fELF"[..], &[class, order, 1], &[0; 9]].concat(),
            self.pack(&[(2, 3), (2, 62), (4, 1), (0, BASE + DATA), (0, header_size)]),
            self.pack(&[(0, table_offset), (4, 0), (2, header_size), (2, segment_size)]),
            self.pack(&[(2, segments.len() as u64), (2, section_size), (2, count), (2, count - 1)]),
            segments.concat(),
        ];
        file.splice(..front.concat().len(), front.concat());
        [file, table].concat()
    }

    /// A file with a symbol, a dynamic section and a build ID.
    pub fn sample(self) -> Vec<u8> {
        const STRINGS: &[u8] = b"\0main\0libc.so\0\0\0";
        let symbol = match self.is_64 {
            true => self.pack(&[(4, 1), (1, 0x12), (1, 0), (2, 1), (0, 0x1234), (0, 9)]),
            false => self.pack(&[(4, 1), (0, 0x1234), (0, 9), (1, 0x12), (1, 0), (2, 1)]),
        };
        let strings = BASE + DATA + symbol.len() as u64;
        // `DT_NEEDED`, `DT_STRTAB`, `DT_NULL`, and a `DT_NEEDED` that must not be seen.
        let dynamic = self.pack(&[1, 6, 5, strings, 0, 0, 1, 1].map(|word| (0, word)));
        let note = [&self.pack(&[(4, 4), (4, 4), (4, 3)])[..], b"GNU\0\x01\x02\x03\x04"].concat();
        self.file(&[
            (".symtab", abi::SHT_SYMTAB, PLAIN, &symbol),
            (".strtab", abi::SHT_STRTAB, PLAIN, STRINGS),
            (".dynamic", abi::SHT_DYNAMIC, PLAIN, &dynamic),
            (".note", abi::SHT_NOTE, PLAIN, &note),
        ])
    }
}

#[test]
fn every_class_and_byte_order_reads_alike() {
    for shape in SHAPES {
        let bytes = shape.sample();
        let elf = Elf::parse(&bytes[..]).unwrap();
        assert_eq!((elf.header().machine, elf.header().entry), (abi::EM_X86_64, BASE + DATA));
        assert_eq!(elf.format().address_size(), if shape.is_64 { 8 } else { 4 });
        assert_eq!(elf.gnu_build_id(), Some(vec![1, 2, 3, 4]), "{shape:?}");
        assert_eq!(elf.loaded_build_ids().gnu, elf.gnu_build_id());

        let symbols = elf.symtab().unwrap().unwrap();
        let main = symbols.get(0).unwrap();
        assert_eq!((main.kind, main.address, main.size), (abi::STT_FUNC, 0x1234, 9));
        assert_eq!(symbols.name(&main).unwrap(), "main");
        assert!(matches!(symbols.get(1), Err(Error::OutOfBounds)));

        let dynamic = elf.dynamic_section().unwrap();
        let needed = dynamic.values(abi::DT_NEEDED).map(|at| elf.dynamic_string(&dynamic, at));
        assert_eq!(Vec::from_iter(needed), [Some(b"libc.so".to_vec())]);
    }
}

#[test]
fn addresses_and_offsets_convert_only_within_a_segment() {
    let bytes = USUAL.sample();
    let elf = Elf::parse(&bytes[..]).unwrap();
    let (loads, end) = (elf.loads(), elf.loads()[0].size);
    assert_eq!(loads.address_of(FileOffset(end - 1)), Some(ElfAddress(BASE + end - 1)));
    assert_eq!(loads.offset_of(ElfAddress(BASE + end - 1)), Some(FileOffset(end - 1)));
    assert_eq!(loads.address_of(FileOffset(end)), None);
    assert_eq!([BASE - 1, BASE + end].map(|at| loads.offset_of(ElfAddress(at))), [None; 2]);
    assert_eq!(Vec::from_iter(loads.mapping_addresses(FileOffset(0), 4096)), [ElfAddress(BASE)]);
    let error = elf.contents_from(ElfAddress(0x10)).err().unwrap();
    assert_eq!(error.to_string(), "no segment holds address 0x10");
    assert_eq!(format!("{:?} {:x}", ElfAddress(255), FileOffset(255)), "ElfAddress(0xff) ff");
}

#[test]
fn the_dynamic_section_is_found_by_its_address() {
    let mut bytes = USUAL.sample();
    // `p_offset` of the first program header, which is `PT_DYNAMIC`.
    bytes[64 + 8..][..8].fill(0xff);
    let dynamic = Elf::parse(&bytes[..]).unwrap().dynamic_section().unwrap();
    assert_eq!(dynamic.value(abi::DT_NEEDED), Some(6));
}

#[test]
fn bad_headers_are_told_apart() {
    let good = USUAL.sample();
    let patched = |at: usize, byte| [&good[..at], &[byte], &good[at + 1..]].concat();
    let problem = |bytes: &[u8]| match Elf::open(bytes).err().unwrap() {
        Error::BadHeaders { part, is_truncated, .. } => format!("{part}, cut: {is_truncated}"),
        other => other.to_string(),
    };
    assert!(has_magic(&good) && !has_magic(&&good[..3]) && !has_magic(&patched(1, 0)));
    assert_eq!(problem(b""), "not an ELF file");
    assert_eq!(problem(&patched(4, 3)), "not an ELF file");
    assert_eq!(problem(&good[..63]), "ELF header, cut: true");
    assert_eq!(problem(&good[..100]), "program headers, cut: true");
    assert_eq!(problem(&patched(54, 1)), "program headers, cut: false");

    // The kernel runs a file of any version, so a caller may choose to accept it.
    let odd = patched(6, 9);
    assert_eq!(problem(&odd), "ELF header, cut: false");
    assert!(Elf::with_header(&odd[..], FileHeader::read(&odd).unwrap()).is_ok());
}
