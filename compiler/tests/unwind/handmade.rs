//! Builds ELF files from raw CFI, so that a test controls every byte. `gimli::write` would refuse
//! or normalise the invalid and unusual encodings that the tests need.

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, pod};

pub const CODE: u64 = 0x1000;
const EH_FRAME: u64 = 0x200;
/// `DW_CFA_def_cfa rsp, 8; DW_CFA_offset rip, -8`
const AT_ENTRY: [u8; 5] = [0x0c, 7, 8, 0x90, 1];

/// An `.eh_frame` whose FDEs hold absolute addresses.
#[derive(Clone, Debug, Default)]
pub struct EhFrame {
    pub bytes: Vec<u8>,
    cie: usize,
    is_aarch64: bool,
    others: Vec<(&'static str, SectionHeader64<LE>, Vec<u8>)>,
}

impl EhFrame {
    /// Starts with the usual CIE.
    pub fn new() -> Self {
        Self::default().cie("", 1, 16, &AT_ENTRY)
    }

    pub fn signal() -> Self {
        Self::default().cie("S", 1, 16, &AT_ENTRY)
    }

    /// Starts with `DW_CFA_def_cfa sp, 0`.
    pub fn aarch64(augmentation: &str, code_alignment: u8, return_column: u8) -> Self {
        let empty = Self { is_aarch64: true, ..Self::default() };
        empty.cie(augmentation, code_alignment, return_column, &[0x0c, 31, 0])
    }

    pub fn cie(
        mut self,
        augmentation: &str,
        code_alignment: u8,
        return_column: u8,
        instructions: &[u8],
    ) -> Self {
        self.cie = self.bytes.len();
        let factors = [0, code_alignment, 0x78, return_column, 0];
        self.entry(&[b"\0\0\0\0\x01z", augmentation.as_bytes(), &factors, instructions])
    }

    pub fn fde(self, start: u64, len: u64, instructions: &[u8]) -> Self {
        let cie = (self.bytes.len() + 4 - self.cie) as u32;
        self.entry(&[
            &cie.to_le_bytes(),
            &start.to_le_bytes(),
            &len.to_le_bytes(),
            &[0],
            instructions,
        ])
    }

    /// Adds another section to the file. It links to the one that is added next.
    pub fn section(
        mut self,
        name: &'static str,
        kind: elf::SectionType,
        flags: elf::SectionFlags,
        bytes: Vec<u8>,
    ) -> Self {
        let mut header = zeroed::<SectionHeader64<LE>>();
        header.sh_type.set(LE, kind);
        header.sh_flags.set(LE, flags);
        header.sh_link.set(LE, self.others.len() as u32 + 4);
        self.others.push((name, header, bytes));
        self
    }

    fn entry(mut self, parts: &[&[u8]]) -> Self {
        let body = parts.concat();
        self.bytes.extend((body.len() as u32).to_le_bytes());
        self.bytes.extend(body);
        self
    }

    /// Builds a shared library with `code_len` bytes of `int3` at each of `segments`.
    pub fn elf_with(&self, segments: &[u64], code_len: usize) -> Vec<u8> {
        let mut file = vec![0; (EH_FRAME as usize).max(64 * (1 + segments.len()))];
        let mut append = |bytes: &[u8]| {
            file.extend(bytes);
            (file.len() - bytes.len()) as u64
        };
        let mut sections = vec![zeroed::<SectionHeader64<LE>>(); 3];
        let mut names = b"\0.eh_frame\0".to_vec();
        sections[1].sh_name.set(LE, 1);
        sections[1..].iter_mut().for_each(|section| section.sh_type.set(LE, elf::SHT_PROGBITS));
        for &(name, mut header, _) in &self.others {
            header.sh_name.set(LE, names.len() as u32);
            names.extend(name.bytes().chain([0]));
            sections.push(header);
        }
        let contents = [&self.bytes, &names].into_iter().chain(self.others.iter().map(|o| &o.2));
        for (section, bytes) in sections[1..].iter_mut().zip(contents) {
            section.sh_offset.set(LE, append(bytes));
            section.sh_size.set(LE, bytes.len() as u64);
        }
        let code = append(&vec![0xcc; code_len]);
        let program = |&address| {
            let mut program = zeroed::<ProgramHeader64<LE>>();
            program.p_type.set(LE, elf::PT_LOAD);
            program.p_flags.set(LE, elf::PF_X);
            program.p_offset.set(LE, code);
            program.p_vaddr.set(LE, address);
            program.p_filesz.set(LE, code_len as u64);
            program.p_memsz.set(LE, code_len as u64);
            program
        };
        let programs: Vec<_> = segments.iter().map(program).collect();

        let mut header = zeroed::<FileHeader64<LE>>();
        header.e_ident.magic = elf::ELFMAG;
        header.e_ident.class = elf::ELFCLASS64;
        header.e_ident.data = elf::ELFDATA2LSB;
        header.e_ident.version = elf::EV_CURRENT;
        header.e_type.set(LE, elf::ET_DYN);
        header.e_machine.set(LE, if self.is_aarch64 { elf::EM_AARCH64 } else { elf::EM_X86_64 });
        header.e_phoff.set(LE, size_of_val(&header) as u64);
        header.e_phentsize.set(LE, size_of::<ProgramHeader64<LE>>() as u16);
        header.e_phnum.set(LE, programs.len() as u16);
        header.e_shoff.set(LE, append(pod::bytes_of_slice(&sections)));
        header.e_shentsize.set(LE, size_of::<SectionHeader64<LE>>() as u16);
        header.e_shnum.set(LE, sections.len() as u16);
        header.e_shstrndx.set(LE, elf::SymbolSection(2));
        let front = [pod::bytes_of(&header), pod::bytes_of_slice(&programs)].concat();
        file[..front.len()].copy_from_slice(&front);
        file
    }

    pub fn elf(&self) -> Vec<u8> {
        self.elf_with(&[CODE], 0x1000)
    }
}

fn zeroed<T: pod::Pod>() -> T {
    *pod::from_bytes(&[0; 64]).unwrap().0
}

pub fn uleb(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

pub fn sleb(mut value: i64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while !(-0x40..0x40).contains(&value) {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8 & 0x7f);
    bytes
}

/// Encodes a CFI instruction whose last operand is an expression.
pub fn with_expression(instruction: &[u8], expression: &[u8]) -> Vec<u8> {
    [instruction, &uleb(expression.len() as u64), expression].concat()
}
