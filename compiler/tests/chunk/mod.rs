//! Checks that chunks agree with their table.

mod random_table;

use ehbpf_compiler::arch::x86_64::{RBP, RBX, RIP, RSP};
use ehbpf_compiler::chunk::{ChunkPlan, Chunks};
use ehbpf_compiler::elf::Image;
use ehbpf_compiler::expression::{BinaryOp, Op};
use ehbpf_compiler::layout::RuleKind;
use ehbpf_compiler::{Arch, Cfa, Expression, Frame, Outcome, RegisterRule, Registers, Rule, Table};

use crate::random::Generator;
use random_table::{extended_table, frame_of_size, simple_table, table_of};

fn by_expression(ops: &[Op]) -> Frame {
    Frame::new(Cfa::Expression(Expression(ops.to_vec())), RegisterRule::AtCfa(-8))
}

/// Builds a table with a frame-pointer function, a gap, a PLT, code that realigns its stack, and an
/// entry point.
fn small_table() -> Table {
    use BinaryOp::*;
    use Op::{Binary, Const, Load, Register};
    let with_fp = Frame::new(Cfa::Offset(RBP, 16), RegisterRule::AtCfa(-8))
        .with(RBP, RegisterRule::AtCfa(-16));
    let in_entry =
        [Const(10), Register(RIP), Const(15), Binary(And), Binary(Lt), Const(3), Binary(Shl)];
    let plt = by_expression(
        &[&[Register(RSP), Const(8), Binary(Add)], &in_entry[..], &[Binary(Add)]].concat(),
    );
    let realigned = by_expression(&[Register(RBX), Const(-64), Binary(And), Load(8)])
        .with(RBP, RegisterRule::AtCfa(-16));
    let rules = [
        (1, Some(frame_of_size(8))),
        (3, Some(frame_of_size(16))),
        (40, Some(Rule::Frame(with_fp))),
        (1, Some(frame_of_size(8))),
        (3, None),
        (32, Some(Rule::Frame(plt))),
        (16, Some(Rule::Frame(realigned))),
        (16, Some(Rule::Outermost)),
    ];
    table_of(0x1000, rules)
}

fn assert_finds_every_row(table: &Table, chunks: &Chunks) {
    let runner = chunks.runner();
    for (row, _) in table.ranges() {
        for address in [row.start - 1, row.start, row.end - 1, row.end] {
            assert_eq!(runner.word_at(address), Ok(table.word_at(address)), "{address:#x}");
        }
    }
}

/// Returns how many steps found a caller, were declined, and ended the stack.
fn compare_steps(table: &Table, tries: usize) -> [usize; 3] {
    let runner = Chunks::compile(table, None).unwrap().runner();
    let mut random = Generator(7);
    let mut read = |address: u64| Some(Generator(address).word()).filter(|word| word % 8 != 0);
    let arch = table.arch();
    let names = || (0..arch.cfa_cell()).flat_map(|cell| arch.register(cell));
    let mut counts = [0; 3];
    for (row, number) in table.ranges() {
        let word = table.words()[number as usize];
        for _ in (0..tries).filter(|_| word.kind() == RuleKind::Extended) {
            let (address, bias) =
                (row.start + random.word() % (row.end - row.start), random.word() << 12);
            let mut expected = Registers::of(arch, 0, random.number());
            for register in names() {
                if random.below(8) != 0 {
                    expected.set(register, random.number());
                }
            }
            expected.set(arch.pc(), address.wrapping_add(bias));
            let mut actual = expected;
            let wanted =
                table.step(word, bias, &mut expected, true, &mut |at| read(at & !arch.tag_mask()));
            let is_signal = matches!(table.decode(word), Some(Rule::Frame(frame)) if frame.signal);
            // A chunk leaves a step down to another stack to the table walker.
            let may_switch = is_signal
                || matches!(table.decode(word), Some(Rule::Frame(frame)) if frame.switches_stack);
            let descends = wanted.is_ok() && expected.sp() < actual.sp() && !may_switch;
            let wanted = Some(wanted)
                .filter(|_| !descends)
                .filter(|&step| step.is_ok() || step == Err(Outcome::Whole) && !is_signal);
            assert_eq!(
                runner.step(address, bias, &mut actual, &mut read),
                Ok(wanted),
                "{:?}",
                table.decode(word)
            );
            if let Some(Ok(_)) = wanted {
                let same = names().all(|register| actual.get(register) == expected.get(register));
                assert!(same, "{:?}\n{actual:x?}\n{expected:x?}", table.decode(word));
            }
            counts[wanted.map_or(1, |step| if step.is_ok() { 0 } else { 2 })] += 1;
        }
    }
    counts
}

#[test]
fn ir_and_bytecode() {
    let table = small_table();
    let chunks = Chunks::compile(&table, None).unwrap();
    let ir: String = chunks.plan(&table).modules().map(|module| module.to_string()).collect();
    insta::assert_snapshot!("ir", ir);
    insta::assert_snapshot!("bytecode", chunks.listing());
}

#[test]
fn common_shapes_step_as_the_table_does() {
    assert!(compare_steps(&small_table(), 200)[0] > 100);
}

#[test]
fn random_rules_step_as_the_table_does() {
    for (seed, &arch) in (0..6).zip(Arch::ALL.iter().cycle()) {
        let counts = compare_steps(&extended_table(arch, seed, 150), 12);
        assert!(counts[0] > 400 && counts[1] > 100 && counts[2] > 0, "{counts:?}");
    }
}

#[test]
fn a_loop_is_left_to_the_table_walker() {
    use Op::*;
    let until_odd = [Register(RBX), Load(8), Pick(0), Const(1), Binary(BinaryOp::And), Branch(1)];
    let table = table_of(0x1000, [(8, Some(Rule::Frame(by_expression(&until_odd))))]);
    let registers = &mut Registers::new(0x1000, 8, 0);
    registers.set(RBX, 0);
    let (runner, read) = (Chunks::compile(&table, None).unwrap().runner(), &mut |_| Some(64));
    assert_eq!(runner.step(0x1000, 0, registers, read), Ok(None));
    assert_eq!(table.step(table.word_at(0x1000), 0, registers, true, read), Ok(false));
}

#[test]
fn many_rows_make_several_chunks() {
    let table = simple_table(1, 0x40_0000, 85_000, 300);
    let chunks = Chunks::compile(&table, None).unwrap();
    assert_eq!(chunks.len(), 2);
    assert_finds_every_row(&table, &chunks);
}

#[test]
fn addresses_may_be_high() {
    for start in [0x7fff_f000, 0xffff_ffff_ff70_0000] {
        let table = simple_table(2, start, 3000, 5);
        assert_finds_every_row(&table, &Chunks::compile(&table, None).unwrap());
    }
}

#[test]
fn the_call_graph_changes_only_how_pages_are_shared_out() {
    let program = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let input = &program[..];
    let image = Image::open(&input).unwrap();
    let code = image.headers.code().remove(0);
    let rows = (0..(code.end - code.start) / 8)
        .map(|row| (8, Some(frame_of_size(8 + 8 * (row as i64 % 2)))));
    let table = table_of(code.start, rows);
    let [clustered, again, in_order] =
        [Some(&image), Some(&image), None].map(|image| ChunkPlan::new(&table, image));
    assert_eq!(clustered.pages(), again.pages());
    assert_ne!(clustered.pages(), in_order.pages());
    let [clustered, in_order] = [clustered, in_order].map(|plan| {
        let mut pages: Vec<_> =
            plan.pages().concat().into_iter().flat_map(|pages| pages.step_by(4096)).collect();
        pages.sort_unstable();
        pages
    });
    assert_eq!(clustered, in_order);
}

#[test]
fn bytes_round_trip_and_damage_is_refused_or_harmless() {
    let table = small_table();
    let chunks = Chunks::compile(&table, None).unwrap();
    let bytes = chunks.to_bytes();
    assert_eq!(Chunks::from_bytes(&bytes).unwrap(), chunks);
    for at in 0..bytes.len() {
        assert!(Chunks::from_bytes(&bytes[..at]).is_err());
        let mut damaged = bytes.clone();
        damaged[at] ^= 0x85;
        if let Ok(other) = Chunks::from_bytes(&damaged) {
            assert_ne!(other, chunks);
            let _ = other.runner().step(0x1030, 0, &mut Registers::new(1, 2, 3), &mut Some);
            let _ = other.listing();
        }
    }

    let read_user = [0x85, 0, 0, 0, 112, 0, 0, 0];
    let call = bytes.windows(8).position(|insn| insn == read_user).unwrap();
    let mut writes_memory = bytes;
    writes_memory[call + 4] = 36;
    assert!(Chunks::from_bytes(&writes_memory).is_err());
}
