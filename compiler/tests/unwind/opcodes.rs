//! Each instruction and each operator that DWARF allows in CFI.

use ehbpf_compiler::arch::x86_64::{FS_BASE, RBX};
use ehbpf_compiler::{Artifact, Registers};

use super::handmade::{CODE, EhFrame, sleb, uleb, with_expression};
use super::toolchain::{cfi_rows, checked};

#[test]
fn instructions() {
    let set_loc = [&[0x01][..], &(CODE + 5).to_le_bytes(), &[0x0e, 16]].concat();
    let cases: &[(&str, &[u8])] = &[
        ("nop", &[0x00]),
        ("advance_loc", &[0x43, 0x0e, 16]),
        ("advance_loc1", &[0x02, 0x80, 0x0e, 16]),
        ("advance_loc2", &[0x03, 0x01, 0x01, 0x0e, 16]),
        ("advance_loc4", &[0x04, 0x02, 0x02, 0, 0, 0x0e, 16]),
        ("set_loc", &set_loc),
        ("def_cfa", &[0x0c, 6, 16]),
        ("def_cfa_sf", &[0x12, 3, 0x7c]),
        ("def_cfa_register", &[0x0d, 11]),
        ("def_cfa_offset", &[0x0e, 0x88, 0x80, 0x40]),
        ("def_cfa_offset past 32 bits", &[0x0e, 0x80, 0x80, 0x80, 0x80, 0x20]),
        ("def_cfa_offset_sf", &[0x13, 0x7d]),
        ("def_cfa_expression", &[0x0f, 3, 0x76, 0x78, 0x06]),
        ("def_cfa_register after an expression", &[0x0f, 3, 0x76, 0x78, 0x06, 0x41, 0x0d, 7]),
        ("undefined rbx", &[0x07, 3]),
        ("undefined rbp", &[0x07, 6]),
        ("undefined return address", &[0x07, 16]),
        ("same_value", &[0x86, 2, 0x41, 0x08, 6]),
        ("offset", &[0x86, 2, 0x83, 3, 0x8c, 4, 0x8d, 5, 0x8e, 6, 0x8f, 7]),
        ("offset, far from the CFA", &[0x83, 15, 0x41, 0xc3, 0x86, 0x80, 2]),
        ("offset of a scratch or vector register", &[0x85, 2, 0x91, 4]),
        ("offset_extended", &[0x05, 3, 2]),
        ("offset_extended_sf", &[0x11, 6, 0x7e]),
        ("val_offset", &[0x14, 6, 2]),
        ("val_offset_sf", &[0x15, 7, 0x7f]),
        ("register", &[0x09, 16, 5, 0x0e, 0]),
        ("expression", &[0x10, 6, 2, 0x76, 0]),
        ("val_expression", &[0x16, 3, 2, 0x77, 8]),
        ("restore", &[0x90, 2, 0x86, 3, 0x41, 0xd0, 0xc6]),
        ("restore_extended", &[0x83, 2, 0x41, 0x06, 3]),
        (
            "remember_state, restore_state",
            &[0x0a, 0x0e, 16, 0x86, 2, 0x41, 0x0a, 0x0e, 24, 0x41, 0x0b, 0x41, 0x0b],
        ),
        ("GNU_args_size", &[0x41, 0x2e, 16]),
        ("restore_state with none remembered", &[0x41, 0x0b]),
        ("an unknown instruction", &[0x41, 0x3f]),
        ("a CFA in a vector register", &[0x0d, 17]),
    ];
    let mut text = String::new();
    for (name, instructions) in cases {
        let artifact = checked(&EhFrame::new().fde(CODE, 0x400, instructions).elf());
        text += &format!("{name}\n{}\n", cfi_rows(&artifact));
    }
    insta::assert_snapshot!(text);
}

#[test]
fn what_a_cie_can_change() {
    let frames = EhFrame::signal()
        .fde(CODE, 8, &[0x85, 2])
        .cie("", 4, 16, &[0x0c, 7, 8, 0x90, 1])
        .fde(CODE + 8, 16, &[0x42, 0x0e, 16])
        .cie("", 1, 2, &[0x0c, 7, 0])
        .fde(CODE + 24, 8, &[0x41, 0x0e, 8, 0x82, 1]);
    insta::assert_snapshot!(cfi_rows(&checked(&frames.elf())), @r"
    1000..1008 cfa=rsp+8 ra=c-8 rbp=u rdi=c-16 rule=signal
    1008..1010 cfa=rsp+8 ra=c-8 rbp=u
    1010..1018 cfa=rsp+16 ra=c-8 rbp=u
    1018..1019 cfa=rsp+0 ra=r2 rbp=u
    1019..1020 cfa=rsp+8 ra=c-8 rbp=u rcx=c-8
    ");
}

const SP: u64 = 0x7000;
const BIAS: u64 = 0x10_0000;

/// Returns the caller's rbx, if the only rule of `artifact` recovers it.
fn rbx(artifact: &Artifact) -> Option<i64> {
    let mut registers = Registers::new(CODE + BIAS, SP, 0x7100);
    registers.set(FS_BASE, 0xf000);
    let mut read = |address: u64| Some(0x0102_0304_0506_0000 + address);
    let table = artifact.table();
    table.step(table.word_at(CODE), BIAS, &mut registers, true, &mut read).unwrap();
    registers.get(RBX).map(|value| value as i64)
}

#[test]
fn operators() {
    let on = |a: i64, b: i64, ops: &[u8]| [&[0x11][..], &sleb(a), &[0x11], &sleb(b), ops].concat();
    let cases: Vec<(&str, Vec<u8>, Option<i64>)> = vec![
        ("the CFA is pushed first", vec![], Some(0x7008)),
        ("addr", [&[0x03][..], &0x20u64.to_le_bytes()].concat(), Some(0x10_0020)),
        ("lit31", vec![0x4f], Some(31)),
        ("const1u", vec![0x08, 0xff], Some(0xff)),
        ("const1s", vec![0x09, 0xff], Some(-1)),
        ("const2u", vec![0x0a, 0, 0xff], Some(0xff00)),
        ("const2s", vec![0x0b, 0, 0xff], Some(-256)),
        ("const4u", vec![0x0c, 0, 0, 0, 0x80], Some(1 << 31)),
        ("const4s", vec![0x0d, 0, 0, 0, 0x80], Some(-1 << 31)),
        ("const8u", vec![0x0e, 1, 0, 0, 0, 0, 0, 0, 1], Some(1 << 56 | 1)),
        ("const8s", vec![0x0f, 0, 0, 0, 0, 0, 0, 0, 0x80], Some(i64::MIN)),
        ("constu", [vec![0x10], uleb(1 << 40)].concat(), Some(1 << 40)),
        ("consts", [vec![0x11], sleb(-300)].concat(), Some(-300)),
        ("breg6", vec![0x76, 0x78], Some(0x70f8)),
        ("breg16", vec![0x80, 1], Some(0x10_1001)),
        ("bregx", vec![0x92, 58, 16], Some(0xf010)),
        ("reg6", vec![0x56], Some(0x7100)),
        ("regx", vec![0x90, 7], Some(0x7000)),
        ("deref", vec![0x77, 0, 0x06], Some(0x0102_0304_0506_7000)),
        ("deref_size", vec![0x77, 0, 0x94, 3], Some(0x06_7000)),
        ("dup", on(2, 3, &[0x12, 0x22]), Some(6)),
        ("drop", on(2, 3, &[0x13]), Some(2)),
        ("over", on(2, 3, &[0x14]), Some(2)),
        ("pick", on(2, 3, &[0x15, 2]), Some(0x7008)),
        ("swap", on(2, 3, &[0x16, 0x1c]), Some(1)),
        ("rot", on(2, 3, &[0x17, 0x1c, 0x1c]), Some(3 - (0x7008 - 2))),
        ("abs", on(-5, 7, &[0x19, 0x16, 0x19, 0x22]), Some(12)),
        ("and", on(6, 3, &[0x1a]), Some(2)),
        ("div", on(-7, 2, &[0x1b]), Some(-3)),
        ("minus", on(2, 3, &[0x1c]), Some(-1)),
        ("mod", on(-1, 10, &[0x1d]), Some(5)),
        ("mul", on(-2, 3, &[0x1e]), Some(-6)),
        ("neg", vec![0x33, 0x1f], Some(-3)),
        ("not", vec![0x33, 0x20], Some(-4)),
        ("or", on(6, 3, &[0x21]), Some(7)),
        ("plus", on(6, 3, &[0x22]), Some(9)),
        ("plus_uconst", vec![0x23, 8], Some(0x7010)),
        ("shl", on(3, 4, &[0x24]), Some(48)),
        ("shl by 64", on(3, 64, &[0x24]), Some(0)),
        ("shr", on(-1, 60, &[0x25]), Some(15)),
        ("shra", on(-32, 4, &[0x26]), Some(-2)),
        ("xor", on(6, 3, &[0x27]), Some(5)),
        ("eq", on(3, 3, &[0x29]), Some(1)),
        ("ge", on(-1, 1, &[0x2a]), Some(0)),
        ("gt", on(1, -1, &[0x2b]), Some(1)),
        ("le", on(3, 3, &[0x2c]), Some(1)),
        ("lt", on(-1, 1, &[0x2d]), Some(1)),
        ("ne", on(3, 3, &[0x2e]), Some(0)),
        ("bra, taken", on(5, 1, &[0x28, 1, 0, 0x1f]), Some(5)),
        ("bra, not taken", on(5, 0, &[0x28, 1, 0, 0x1f]), Some(-5)),
        (
            "bra, as a loop",
            on(1, 5, &[0x16, 0x12, 0x22, 0x16, 0x31, 0x1c, 0x12, 0x28, 0xf6, 0xff, 0x13]),
            Some(32),
        ),
        ("skip", vec![0x31, 0x2f, 1, 0, 0x32], Some(1)),
        ("nop", vec![0x31, 0x96], Some(1)),
        ("a division by zero", on(1, 0, &[0x1b]), None),
        ("an endless loop", vec![0x2f, 0xfd, 0xff], None),
        ("an empty stack", vec![0x13], None),
        ("a register that isn't known", vec![0x70, 0], None),
        ("fbreg, which has no meaning here", vec![0x91, 0], None),
    ];
    let mut text = String::new();
    for (name, expression, value) in cases {
        let instruction = with_expression(&[0x16, RBX.0], &expression);
        let artifact = checked(&EhFrame::new().fde(CODE, 1, &instruction).elf());
        assert_eq!(rbx(&artifact), value, "{name}");
        let row = cfi_rows(&artifact);
        text += &format!("{name}: {}", row.split_once("rbx=").unwrap().1);
    }
    insta::assert_snapshot!(text);
}

/// gimli refuses this, which must not make `check` blame the table.
#[test]
fn a_register_in_the_middle_of_an_expression_is_its_value() {
    let instruction = with_expression(&[0x16, RBX.0], &[0x56, 0x23, 8]);
    let artifact = checked(&EhFrame::new().fde(CODE, 1, &instruction).elf());
    assert_eq!(rbx(&artifact), Some(0x7108));
}
