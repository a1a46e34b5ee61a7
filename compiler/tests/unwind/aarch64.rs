//! aarch64's rules, and walks over made-up stacks by them.

use std::sync::LazyLock;

use ehbpf_compiler::arch::aarch64::{VG, X29, X30, x};
use ehbpf_compiler::layout::RuleKind;
use ehbpf_compiler::{Arch, Artifact, Code, Incomplete, Outcome, Registers, Walker};

use super::handmade::{CODE, EhFrame, uleb};
use super::toolchain::{BuildDir, cfi_rows, checked};

static LIBRARY: LazyLock<Artifact> = LazyLock::new(|| {
    let build_dir = BuildDir::with("a.S", include_str!("aarch64.S"));
    build_dir.run("aarch64-linux-gnu-gcc -nostdlib -static -Wl,-Ttext=0x10000,-e,start a.S");
    checked(&build_dir.read("a.out"))
});

// The return address of each function's call.
const START: u64 = 0x10004;
const SIGNED_A: u64 = 0x10030;
const SIGNED_B: u64 = 0x10058;
const HUGE: u64 = 0x1006c;
const BY_X19: u64 = 0x1007c;
const SCALABLE: u64 = 0x1008c;
const BY_X15: u64 = 0x10094;
const LEAF: u64 = 0x10010;
const JIT: u64 = 0x90_0000;
const SP: u64 = 0x7000;
const SIGNATURE: u64 = 0x5a << 48;

fn at(pc: u64, sp: u64, link: u64) -> Registers {
    let mut registers = Registers::of(Arch::Aarch64, pc, sp);
    registers.set(X30, link);
    registers
}

fn with(mut registers: Registers, register: ehbpf_compiler::Register, value: u64) -> Registers {
    registers.set(register, value);
    registers
}

/// Walks a stack, and returns the callers. `stack` has pairs of an offset from [`SP`] and a value,
/// and all other words are zero.
fn walk(registers: Registers, stack: &[(u64, u64)]) -> (Vec<u64>, Outcome) {
    let read = |address: u64| {
        let word = stack.iter().find(|word| SP + word.0 == address).map_or(0, |word| word.1);
        (address >> 32 == 0).then_some(word)
    };
    let code_at = |address: u64| match address & !0xffff {
        0x10000 => Code::Table { table: LIBRARY.table(), bias: 0 },
        JIT => Code::Jit,
        _ => Code::Unknown,
    };
    let mut walker = Walker::new(8);
    let stack = walker.walk(&registers, read, code_at);
    (stack.frames[1..].iter().map(|frame| frame.lookup_address() + 1).collect(), stack.outcome)
}

fn whole(callers: &[u64]) -> (Vec<u64>, Outcome) {
    (callers.to_vec(), Outcome::Whole)
}

#[test]
fn rows() {
    insta::assert_snapshot!(cfi_rows(&LIBRARY));
    assert_eq!(Artifact::from_bytes(&LIBRARY.to_bytes()).unwrap().arch(), Arch::Aarch64);
}

#[test]
fn leaves_and_pairs_are_simple_rules() {
    let kinds =
        [LEAF + 4, SIGNED_A, SIGNED_B, HUGE].map(|pc| LIBRARY.table().word_at(pc - 1).kind());
    assert_eq!(kinds, [RuleKind::Sp, RuleKind::Sp, RuleKind::Fp, RuleKind::Sp]);
}

#[test]
fn rules_too_many_to_share_words() {
    const ROWS: u64 = 5000;
    let row = |n| [vec![0x0e], uleb(n << 14), vec![0x41]].concat();
    let instructions: Vec<u8> = (1..ROWS).chain([0]).flat_map(row).collect();
    let frames = EhFrame::aarch64("", 4, 30).fde(CODE, 4 * ROWS, &instructions);
    assert_eq!(checked(&frames.elf_with(&[CODE], 4 * ROWS as usize)).summary().rules, ROWS);
}

#[test]
fn signatures_and_tags_are_stripped() {
    let stack = [(8, HUGE | SIGNATURE), (56, START | 0xf0 << 56)];
    for sp in [SP, SP | 0x2a << 56] {
        let registers = at(LEAF, sp, SIGNED_A | SIGNATURE);
        assert_eq!(walk(registers, &stack), whole(&[SIGNED_A, HUGE, START]));
    }
    // Only the inner frames' sp has a tag, or only x29.
    for (sp_tag, fp_tag) in [(0x3c << 56, 0), (0, 0x3c << 56)] {
        let registers = with(at(LEAF, SP | sp_tag, SIGNED_B), X29, SP | fp_tag);
        let stack = [(0, SP + 48), (8, SIGNED_B), (56, START)];
        assert_eq!(walk(registers, &stack), whole(&[SIGNED_B, SIGNED_B, START]));
    }
    // With 52-bit addresses, bits 48 to 51 are not part of the signature.
    let mut registers = at(LEAF, SP, START | SIGNATURE);
    registers.set_pointer_auth_mask(0x70 << 48);
    assert_eq!(walk(registers, &[]), (vec![], Incomplete::UnknownMapping.into()));
}

#[test]
fn only_the_first_frame_has_a_link_register() {
    let lost = Incomplete::LostRegister.into();
    assert_eq!(walk(at(LEAF, SP, LEAF + 4), &[]), (vec![LEAF + 4], lost));
    assert_eq!(walk(Registers::of(Arch::Aarch64, LEAF, SP), &[]), (vec![], lost));
    assert_eq!(walk(with(at(LEAF, SP, BY_X15), x(15), START), &[]), whole(&[BY_X15, START]));
}

#[test]
fn a_callee_gives_back_the_register_that_holds_the_cfa() {
    let registers = with(at(LEAF, SP, SIGNED_B), X29, SP + 64);
    let stack = [(72, BY_X19), (104, SP + 256), (264, START)];
    assert_eq!(walk(registers, &stack), whole(&[SIGNED_B, BY_X19, START]));
}

#[test]
fn the_vector_length_sizes_a_frame() {
    for vg in [2, 8] {
        let registers = with(at(LEAF, SP, SCALABLE), VG, vg);
        assert_eq!(walk(registers, &[(16 * vg + 8, START)]), whole(&[SCALABLE, START]));
    }
    assert_eq!(
        walk(at(LEAF, SP, SCALABLE), &[]),
        (vec![SCALABLE], Incomplete::LostRegister.into())
    );
}

#[test]
fn the_frame_pointer_leads_out_of_generated_code() {
    // The JIT frame has 48 bytes above its frame record, which the walker can't know.
    let stack = |caller| [(0, SP + 64), (8, caller | SIGNATURE), (24, HUGE), (72, START)];
    let registers = with(at(JIT, SP, 0), X29, SP);
    assert_eq!(walk(registers, &stack(SIGNED_A)), whole(&[SIGNED_A, START]));
    assert_eq!(
        walk(registers, &stack(SCALABLE)),
        (vec![SCALABLE], Incomplete::LostRegister.into())
    );

    let on_ret = [(JIT - SP, 0xd65f_03c0), (8, START)];
    assert_eq!(walk(with(at(JIT, SP, SIGNED_A), X29, SP), &on_ret), whole(&[SIGNED_A, START]));
}

#[test]
fn a_table_of_another_machine_is_not_followed() {
    let registers = Registers::of(Arch::X86_64, LEAF, SP);
    assert_eq!(walk(registers, &[(0, START)]), (vec![], Incomplete::BadBinary.into()));
}
