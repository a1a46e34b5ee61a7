//! Seeded random inputs.

use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{Arch, Code, Registers, Rule, Source, Table, Walker, check, compile};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use super::handmade::{CODE, EhFrame, sleb, uleb, with_expression};
use super::toolchain::checked;

fn number() -> impl Strategy<Value = i64> {
    prop_oneof![6 => 0..20i64, 2 => -300..300i64, 1 => any::<i32>().prop_map(i64::from), 1 => any::<i64>()]
}

const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];

fn register(arch: Arch) -> impl Strategy<Value = u8> {
    let common: &[u8] = match arch {
        Arch::Aarch64 => &[19, 20, 21, 28, 29, 29, 30, 30, 31, 46],
        _ => &[3, 6, 7, 12, 15, 16],
    };
    // Column 34 is `RA_SIGN_STATE`. It is left out because gimli rejects mixing ordinary rules for
    // it with `DW_CFA_negate_ra_state`.
    prop_oneof![select(common), 0..(arch.pc().0 + 3).min(34)]
}

/// A DWARF expression that pushes one value.
fn expression(arch: Arch) -> impl Strategy<Value = Vec<u8>> {
    let leaf = prop_oneof![
        number().prop_map(|n| [vec![0x11], sleb(n)].concat()),
        (prop_oneof![9 => 0..=arch.pc().0, 1 => Just(arch.thread_pointer().0)], number())
            .prop_map(|(r, n)| [vec![0x92, r], sleb(n)].concat()),
        Just(vec![0x92, arch.pc().0, 0, 0x3f, 0x1a]),
    ];
    let unary: &[&[u8]] =
        &[&[0x06], &[0x06], &[0x94, 2], &[0x19], &[0x1f], &[0x20], &[0x23, 8], &[0x12, 0x1e]];
    let binary = [
        0x13, 0x1a, 0x1b, 0x1c, 0x1d, 0x1e, 0x21, 0x22, 0x22, 0x22, 0x24, 0x25, 0x26, 0x27, 0x29,
        0x2a, 0x2b, 0x2c, 0x2d, 0x2e,
    ];
    leaf.prop_recursive(3, 6, 3, move |inner| {
        let three = (inner.clone(), inner.clone(), inner.clone());
        prop_oneof![
            2 => (inner.clone(), select(unary)).prop_map(|(a, op)| [&a, op].concat()),
            4 => (inner.clone(), inner, select(binary.to_vec())).prop_map(|(a, b, op)| [a, b, vec![op]].concat()),
            1 => three.clone().prop_map(|(a, b, c)| [a, b, c, vec![0x17, 0x1c, 0x16, 0x1c]].concat()),
            1 => three.prop_map(|(condition, no, yes)| {
                let (bra, skip) = (vec![0x28, no.len() as u8 + 3, 0], vec![0x2f, yes.len() as u8, 0]);
                [condition, bra, no, skip, yes].concat()
            }),
        ]
    })
    .prop_filter("branches stay short", |bytes| bytes.len() < 64)
}

fn instruction(arch: Arch) -> impl Strategy<Value = Vec<u8>> {
    let small = || 0..40i64;
    prop_oneof![
        8 => (0..64u8).prop_map(|delta| vec![0x40 + delta]),
        3 => (register(arch), number()).prop_map(|(r, n)| [vec![0x0c, r], uleb(n as u64)].concat()),
        3 => (select(vec![arch.fp().0, arch.sp().0]), small()).prop_map(|(r, n)| [vec![0x12, r], sleb(-n)].concat()),
        4 => (register(arch), small()).prop_map(|(r, n)| vec![0x80 + r, n as u8]),
        1 => (select(&[0x11, 0x15][..]), register(arch), -300..300i64).prop_map(|(op, r, n)| [vec![op, r], sleb(n)].concat()),
        2 => (select(&[0x06, 0x06, 0x07, 0x08][..]), register(arch)).prop_map(|(op, r)| vec![op, r]),
        1 => (register(arch), register(arch)).prop_map(|(a, b)| vec![0x09, a, b]),
        1 => select(&[0x0a, 0x0a, 0x0b][..]).prop_map(|op| vec![op]),
        1 => expression(arch).prop_map(|e| with_expression(&[0x0f], &e)),
        2 => (select(&[0x10, 0x16][..]), register(arch), expression(arch), any::<bool>()).prop_map(|(op, r, e, add_cfa)| {
            with_expression(&[op, r], &[e, Vec::from_iter(add_cfa.then_some(0x22))].concat())
        }),
    ]
}

/// CFI that saves registers side by side, as aarch64's compilers do, or nearly so.
fn saves() -> impl Strategy<Value = Vec<u8>> {
    let step = prop_oneof![8 => Just(1), 1 => 0..3i64];
    (vec((any::<bool>(), step), 12), 0..12usize, any::<bool>(), 26..300i64, 0..200i64).prop_map(
        |(saves, first, is_upward, mut depth, below)| {
            let mut bytes = [vec![0x0e], uleb(8 * (depth + below) as u64)].concat();
            for (index, (_, step)) in saves.into_iter().enumerate().filter(|(_, save)| save.0) {
                let register = 19 + (index + if first < 8 { 10 } else { first }) as u8 % 12;
                bytes.extend([vec![0x80 + register], uleb(depth as u64)].concat());
                depth += if is_upward { -step } else { step };
            }
            bytes
        },
    )
}

fn functions(arch: Arch) -> impl Strategy<Value = Vec<(u64, u64, Vec<Vec<u8>>)>> {
    let instruction = match arch {
        Arch::Aarch64 => {
            prop_oneof![6 => instruction(arch), 3 => saves(), 1 => Just(vec![0x2d]), 6 => Just(vec![0x41])].boxed()
        }
        _ => instruction(arch).boxed(),
    };
    vec((0..20u64, 1..400u64, vec(instruction, 0..24)), 1..8)
}

fn library() -> impl Strategy<Value = Vec<u8>> {
    let x86_64 = prop::bool::weighted(0.2)
        .prop_map(|signal| if signal { EhFrame::signal() } else { EhFrame::new() });
    let aarch64 = (
        select(&["", "", "B", "BG", "SB"][..]),
        select(&[4, 4, 1][..]),
        select(&[30, 30, 30, 15, 32][..]),
    )
        .prop_map(|(letters, alignment, column)| EhFrame::aarch64(letters, alignment, column));
    let [on_x86_64, on_aarch64] = ARCHES.map(functions);
    prop_oneof![(x86_64, on_x86_64), (aarch64, on_aarch64)].prop_map(|(mut frames, functions)| {
        let mut address = CODE;
        for (gap, len, instructions) in functions {
            frames = frames.fde(address + gap, len, &instructions.concat());
            address += gap + len;
        }
        frames.elf()
    })
}

fn damage() -> impl Strategy<Value = Vec<(Index, u8)>> {
    vec((any::<Index>(), prop_oneof![Just(0), Just(0xff), any::<u8>()]), 1..12)
}

/// Decodes every row, and walks from each.
fn exercise(table: &Table) {
    table.to_string();
    let mut walker = Walker::new(8);
    for (range, _) in table.ranges() {
        let mut registers = Registers::of(table.arch(), range.start, 0x8000);
        registers.set(table.arch().fp(), 0x8100);
        let stack =
            walker.walk(&registers, |_| Some(range.end), |_| Code::Table { table, bias: 0 });
        assert!((1..=8).contains(&stack.frames.len()));
    }
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_walker_and_gimli_agree_on_random_cfi(elf in library()) {
        let artifact = checked(&elf);
        prop_assert_eq!(&Table::from_bytes(artifact.table().as_bytes()).unwrap(), artifact.table());
    }

    #[test]
    fn a_damaged_binary_gives_an_error_or_a_valid_table(
        damage in damage(),
        region in 0..4usize,
        keep in prop::option::weighted(0.1, any::<Index>()),
        strip in any::<bool>(),
    ) {
        let mut elf = std::fs::read("/bin/true").unwrap();
        let cfi = ehbpf_compiler::elf::Headers::read(&&elf[..]).unwrap().eh_frame_hdr.unwrap().offset as usize;
        let region = [0..0x400, cfi..cfi + 0x800, elf.len() - 0x800..elf.len(), 0..elf.len()][region].clone();
        if strip {
            elf[0x28..0x30].fill(0);
        }
        for (at, byte) in damage {
            elf[region.start + at.index(region.len())] = byte;
        }
        elf.truncate(keep.map_or(elf.len(), |keep| keep.index(elf.len())));
        if let Ok(artifact) = compile(&elf) {
            exercise(&Table::from_bytes(artifact.table().as_bytes()).unwrap());
            let _ = check(&artifact, &&elf[..], None);
        }
    }

    #[test]
    fn layers_of_rows_combine_byte_by_byte(layers in [vec(0..3u8, 0..40), vec(0..3u8, 0..40)]) {
        let of_bytes = |bytes: &[u8]| {
            let mut rows = Rows::default();
            let rules = [Rule::Outermost, Rule::FramePointer].map(|rule| rows.intern(rule));
            for (at, &byte) in (0..).zip(bytes).filter(|(_, byte)| **byte != 0) {
                rows.push(at..at + 1, rules[usize::from(byte) - 1], Source::Code);
            }
            rows
        };
        let byte_at = |at| layers.iter().filter_map(|layer| layer.get(at)).find(|&&byte| byte != 0);
        let expected = of_bytes(&Vec::from_iter((0..40).map(|at| byte_at(at).map_or(0, |&byte| byte))));
        let [upper, lower] = [of_bytes(&layers[0]), of_bytes(&layers[1])];
        let (mut filled, mut overlaid) = (upper.clone(), lower.clone());
        filled.fill(&lower);
        overlaid.overlay(&upper);
        prop_assert_eq!([filled.rows(), overlaid.rows()], [expected.rows(); 2]);
    }

    #[test]
    fn a_damaged_table_is_refused_or_harmless(elf in library(), damage in damage()) {
        let mut bytes = compile(&elf).unwrap().table().as_bytes().to_vec();
        for (at, byte) in damage.into_iter().take(2) {
            *at.get_mut(&mut bytes) = byte;
        }
        if let Ok(table) = Table::from_bytes(&bytes) {
            exercise(&table);
        }
    }
}
