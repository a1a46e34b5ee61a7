//! Code that is made to be hard on the analysis.

use ehbpf_compiler::elf::Image;
use ehbpf_compiler::{Artifact, CallFrames, compile, synth};
use object::elf::{EM_AARCH64, EM_X86_64, Machine};

pub const ADDRESS: u64 = 0x40_0000;
pub const HEADERS: usize = 128;

/// An executable with one segment and no sections.
pub fn executable(machine: Machine, code: &[u8]) -> Vec<u8> {
    let size = (HEADERS + code.len()) as u64;
    let mut elf = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\0\0\x01\0\0\0".to_vec();
    elf[18..20].copy_from_slice(&machine.0.to_le_bytes());
    elf.extend([ADDRESS + HEADERS as u64, 64, 0].map(u64::to_le_bytes).concat());
    elf.extend([0, 0, 64, 56, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    elf.extend([1 | 5 << 32, 0, ADDRESS, ADDRESS, size, size, 4096].map(u64::to_le_bytes).concat());
    elf.resize(HEADERS, 0);
    elf.extend(code);
    elf
}

#[test]
fn random_code_gives_rows_within_it() {
    const PIECES: [&[u8]; 20] = [
        b"\x55",
        b"\x5d",
        b"\xc3",
        b"\xc9",
        b"\x90",
        b"\x48\x89\xe5",
        b"\x48\x83\xec",
        b"\x48\x81\xc4\xff\xff\xff\x7f",
        b"\x48\x81\xec\xff\xff\xff\x7f",
        b"\x48\x83\xe4\xf0",
        b"\x48\x94",
        b"\x74",
        b"\xeb",
        b"\xe8\x10\0\0\0",
        b"\xe8\xe0\xff\xff\xff",
        b"\xff\x24\xc5\x80\0\x40\0",
        b"\xb8\x38\0\0\0\x0f\x05",
        b"\xb8\x0f\0\0\0\x0f\x05",
        b"\x85\xc0",
        b"\x48\x89\xdc\x48\x8b\x3c\x24\x48\x85\xff\x74",
    ];
    compile_random(EM_X86_64, &PIECES, 1);
}

#[test]
fn random_aarch64_code_gives_rows_within_it() {
    const WORDS: [u32; 28] = [
        0xa9bf_7bfd, // stp x29, x30, [sp, #-16]!
        0xa8c1_7bfd, // ldp x29, x30, [sp], #16
        0xd65f_03c0, // ret
        0xd503_201f, // nop
        0x9100_03fd, // mov x29, sp
        0x9100_03bf, // mov sp, x29
        0xd17f_ffff, // sub sp, sp, #0xfff000
        0xcb20_63ff, // sub sp, sp, x0
        0xd2b0_0000, // mov x0, #0x80000000
        0xd2f0_0000, // mov x0, #0x8000000000000000
        0x043f_541f, // addvl sp, sp, #-32
        0x5400_0068, // b.hi .+12
        0xb4ff_ffa0, // cbz x0, .-12
        0x1400_0005, // b .+20
        0x9400_0009, // bl .+36
        0x97ff_fff9, // bl .-28
        0x7100_fc1f, // cmp w0, #63
        0x1000_0001, // adr x1, .
        0x3860_4820, // ldrb w0, [x1, w0, uxtw]
        0xb8a0_7820, // ldrsw x0, [x1, x0, lsl #2]
        0x8b00_fc20, // add x0, x1, x0, lsl #63
        0x8b20_8820, // add x0, x1, w0, sxtb #2
        0xd61f_0000, // br x0
        0x5800_0040, // ldr x0, .+8
        0xd280_1b88, // mov x8, #220
        0xd280_1168, // mov x8, #139
        0xd400_0001, // svc #0
        0xaa13_03e0, // mov x0, x19
    ];
    let words = WORDS.map(u32::to_le_bytes);
    compile_random(EM_AARCH64, &words.each_ref().map(|word| &word[..]), 4);
}

/// Compiles random mixes of `pieces` with increasing amounts of noise, in units of `unit` bytes.
fn compile_random(machine: Machine, pieces: &[&[u8]], unit: usize) {
    let mut seed = 1u64;
    let mut rows = 0;
    for round in 0..60 {
        let mut code = Vec::new();
        while code.len() < 2000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            match pieces.get((seed >> 33) as usize % (pieces.len() + round % 40)) {
                Some(piece) => code.extend(*piece),
                None => code.extend(&(seed >> 24).to_le_bytes()[..unit]),
            }
        }
        let elf = executable(machine, &code);
        for row in compile(&elf).unwrap().rows() {
            assert!(ADDRESS <= row.start && row.end <= ADDRESS + elf.len() as u64);
            rows += 1;
        }
    }
    assert!(rows > 200);
}

#[test]
fn code_that_no_process_could_map_gets_no_rows() {
    for (machine, word) in [(EM_X86_64, *b"\x55\x5d\x90\xc3"), (EM_AARCH64, *b"\xc0\x03\x5f\xd6")] {
        let mut elf = executable(machine, &word.repeat(256));
        assert!(compile(&elf).unwrap().rows().count() > 0);
        for below_top in [11, 199, 1151, 1159, (1 << 25) - 1] {
            elf[64 + 16..][..8].copy_from_slice(&(u64::MAX - below_top).to_le_bytes());
            assert_eq!(compile(&elf).unwrap().rows().count(), 0);
        }
    }
}

/// Every block is a candidate that runs to the end before it fails, which is quadratic if
/// unbounded.
#[test]
fn work_is_bounded() {
    let mut code = b"\xeb\x00".repeat(60_000);
    code.extend(b"\x5d\xc3");
    let elf = executable(EM_X86_64, &code);
    let bytes = &elf[..];
    let mut cfi = CallFrames::default();
    synth::complete(&Image::open(&bytes).unwrap(), &mut cfi);
    assert!(cfi.rows.find(ADDRESS + HEADERS as u64 + 1000).is_none());
    let stored = compile(bytes).unwrap().to_bytes();
    assert!(Artifact::from_bytes(&stored).unwrap().summary().is_cut_short);
}
