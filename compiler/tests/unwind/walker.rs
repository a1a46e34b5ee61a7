//! Whole walks over made-up stacks.

use std::collections::HashMap;

use ehbpf_compiler::FrameAddress::{Pc, Return};
use ehbpf_compiler::arch::x86_64::{FS_BASE, R11, RBP, RBX, RSP};
use ehbpf_compiler::expression::{BinaryOp, Op};
use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{
    Arch, Cfa, Code, Expression, Frame, FrameAddress, Incomplete, Outcome, RegisterRule, Registers,
    Rule, Source, Table, Walker,
};

const BIAS: u64 = 0x40_0000;
const SP: u64 = 0x7000;
const JIT: u64 = 0x90_0000;
const NOT_READY: u64 = 0xa0_0000;
const UNUSABLE: u64 = 0xb0_0000;

// Functions of 16 bytes, by their runtime addresses.
const START: u64 = BIAS + 0x100;
const PLAIN: u64 = START + 0x10;
const SAVES_RBX: u64 = START + 0x20;
const CFA_IN_RBX: u64 = START + 0x30;
const CFA_IN_R11: u64 = START + 0x40;
const TRAMPOLINE: u64 = START + 0x50;
const CLONE: u64 = START + 0x60;
const UNSUPPORTED: u64 = START + 0x70;
const CFA_IN_RBP: u64 = START + 0x80;
const GAP: u64 = START + 0x90;

fn table() -> Table {
    let frame =
        |register, offset| Frame::new(Cfa::Offset(register, offset), RegisterRule::AtCfa(-8));
    let mut signal =
        frame(RSP, 8).with(R11, RegisterRule::AtCfa(0)).with(RSP, RegisterRule::AtCfa(8));
    signal.signal = true;
    let mut clone = frame(RSP, 8);
    let unless_thread = [Op::Register(FS_BASE), Op::Branch(3), Op::Outermost];
    let sum = [Op::Register(RSP), Op::Const(8), Op::Binary(BinaryOp::Add)];
    clone.cfa = Cfa::Expression(Expression([unless_thread, sum].concat()));
    let rules = [
        Rule::Outermost,
        Rule::Frame(frame(RSP, 8)),
        Rule::Frame(frame(RSP, 16).with(RBX, RegisterRule::AtCfa(-16))),
        Rule::Frame(frame(RBX, 8)),
        Rule::Frame(frame(R11, 8)),
        Rule::Frame(signal),
        Rule::Frame(clone),
        Rule::Unsupported,
        Rule::Frame(frame(RBP, 16).with(RBP, RegisterRule::AtCfa(-16))),
    ];
    let mut rows = Rows::default();
    for (start, rule) in (START - BIAS..).step_by(16).zip(rules) {
        let rule = rows.intern(rule);
        rows.push(start..start + 16, rule, Source::Code);
    }
    Table::build(Arch::X86_64, &rows, std::slice::from_ref(&(0..0x1000))).unwrap()
}

/// Walks with `stack` at [`SP`], and `more` elsewhere in memory.
fn walk(registers: Registers, stack: &[u64], more: &[(u64, u64)]) -> (Vec<FrameAddress>, Outcome) {
    let words = (SP..).step_by(8).zip(stack.iter().copied());
    let memory: HashMap<_, _> = words.chain(more.iter().copied()).collect();
    let table = table();
    let code_at = |address: u64| match address & !0xfffff {
        BIAS => Code::Table { table: &table, bias: BIAS },
        JIT => Code::Jit,
        NOT_READY => Code::NotReady,
        UNUSABLE => Code::Unusable,
        _ => Code::Unknown,
    };
    let mut walker = Walker::new(5);
    let stack = walker.walk(&registers, |address| memory.get(&address).copied(), code_at);
    (stack.frames.to_vec(), stack.outcome)
}

fn at(pc: u64) -> Registers {
    Registers::new(pc, SP, 0)
}

#[test]
fn a_return_address_belongs_to_the_call_before_it() {
    // The call is the last instruction of PLAIN.
    let frames = vec![Pc(PLAIN), Return(PLAIN + 16), Return(START + 16)];
    assert_eq!(walk(at(PLAIN), &[PLAIN + 16, START + 16], &[]), (frames, Outcome::Whole));
}

#[test]
fn a_frame_can_need_a_register_that_its_callee_saved() {
    let (frames, outcome) = walk(at(SAVES_RBX), &[0x7800, CFA_IN_RBX + 1], &[(0x7800, START + 1)]);
    assert_eq!((frames.len(), outcome), (3, Outcome::Whole));
}

#[test]
fn a_scratch_register_stays_known_until_a_frame_pointer_step() {
    let with_r11 = |pc| {
        let mut registers = at(pc);
        registers.set(R11, 0x7800);
        registers
    };
    let outer = [(0x7800, START + 1), (0x3100, START + 2)];
    assert_eq!(walk(with_r11(CFA_IN_R11), &[], &outer).1, Outcome::Whole);
    assert_eq!(walk(with_r11(PLAIN), &[CFA_IN_R11 + 1], &outer).1, Outcome::Whole);
    let mut in_jit = with_r11(JIT);
    in_jit.set(RBP, SP);
    assert_eq!(walk(in_jit, &[0, CFA_IN_R11 + 1], &outer).1, Incomplete::LostRegister.into());

    // The handler runs on a higher stack, and the signal came at a function's first byte.
    let stack = [TRAMPOLINE + 1, CFA_IN_R11, 0x3100, 0x3000];
    let frames = vec![Pc(PLAIN), Pc(TRAMPOLINE + 1), Pc(CFA_IN_R11), Return(START + 2)];
    assert_eq!(walk(with_r11(PLAIN), &stack, &outer), (frames, Outcome::Whole));
}

#[test]
fn a_caller_may_be_on_a_lower_stack() {
    let by_rbp = |fp, more: &[_]| walk(Registers::new(CFA_IN_RBP, SP, fp), &[], more);
    let record = |at: u64, fp, pc| [(at, fp), (at + 8, pc)];
    // Down, up to a third stack, and down to a fourth between those.
    let stacks = [
        record(0x1000, 0x9000, CFA_IN_RBP + 1),
        record(0x9000, 0x4000, CFA_IN_RBP + 1),
        record(0x4000, 0, START + 1),
    ];
    let (frames, outcome) = by_rbp(0x1000, stacks.as_flattened());
    assert_eq!((frames.len(), outcome), (4, Outcome::Whole));
    let (frames, outcome) = walk(at(SAVES_RBX), &[0x1000, CFA_IN_RBX + 1], &[(0x1000, START + 1)]);
    assert_eq!((frames.len(), outcome), (3, Outcome::Whole));

    // A dead frame just below the stack pointer is on no other stack.
    let stale = by_rbp(SP - 64, &record(SP - 64, 0, START + 1));
    assert_eq!(stale, (vec![Pc(CFA_IN_RBP)], Incomplete::BadFrame.into()));
    let ring = [record(0x1000, 0x9000, CFA_IN_RBP + 1), record(0x9000, 0x1000, CFA_IN_RBP + 1)];
    let (frames, outcome) = by_rbp(0x1000, ring.as_flattened());
    assert_eq!((frames.len(), outcome), (3, Incomplete::BadFrame.into()));
}

#[test]
fn bytecode_can_end_the_stack() {
    for (thread_pointer, depth) in [(0, 2), (1, 3)] {
        let mut registers = at(PLAIN);
        registers.set(FS_BASE, thread_pointer);
        let (frames, outcome) = walk(registers, &[CLONE + 1, START + 1], &[]);
        assert_eq!((frames.len(), outcome), (depth, Outcome::Whole));
    }
}

#[test]
fn each_failure_has_its_reason() {
    use Incomplete::*;
    let deep = [PLAIN + 1, PLAIN + 1, PLAIN + 1, PLAIN + 1, START + 1];
    let cases: [(&[u64], usize, Incomplete); 9] = [
        (&[GAP + 1], 2, NoCfi),
        (&[UNSUPPORTED + 1], 2, UnsupportedCfi),
        (&deep, 5, TooDeep),
        (&[], 1, UnreadableStack),
        (&[0x1234], 1, UnknownMapping),
        (&[UNUSABLE + 1], 2, BadBinary),
        (&[NOT_READY + 1], 2, NotReady),
        (&[0], 1, BadFrame),
        (&[SAVES_RBX + 1, SP, CFA_IN_RBX + 1], 3, BadFrame),
    ];
    for (stack, depth, reason) in cases {
        let (frames, outcome) = walk(at(PLAIN), stack, &[]);
        assert_eq!((frames.len(), outcome), (depth, reason.into()));
        assert_eq!(Incomplete::from_number(reason as u8), Some(reason));
    }
    assert_eq!(walk(at(PLAIN), &deep[1..], &[]).1, Outcome::Whole);
}

#[test]
fn jit_code_is_walked_by_a_frame_pointer_that_looks_like_one() {
    let stack = [0, 0, 0x7800, START + 1];
    let from = |fp| walk(Registers::new(JIT, SP, fp), &stack, &[]);
    assert_eq!(from(SP + 16), (vec![Pc(JIT), Return(START + 1)], Outcome::Whole));
    for fp in [0, SP - 8, SP + 17, SP + (1 << 30)] {
        assert_eq!(from(fp).1, Incomplete::NoFramePointer.into());
    }
}

#[test]
fn jit_code_keeps_its_caller_in_its_prologue_and_at_its_return() {
    let outer = [(0x7800, 0), (0x7808, START + 1)];
    let cases: [(u64, &[u64]); 3] =
        [(0xe5_89_48_55, &[JIT + 9]), (0xe5_89_48, &[0x7800, JIT + 9]), (0xc3, &[JIT + 9])];
    for (code, stack) in cases {
        let (frames, _) =
            walk(Registers::new(JIT, SP, 0x7800), stack, &[outer[0], outer[1], (JIT, code)]);
        assert_eq!(frames, [Pc(JIT), Return(JIT + 9), Return(START + 1)]);
    }
}

#[test]
fn a_walker_never_takes_one_table_for_another() {
    let mut walker = Walker::new(5);
    let empty = Table::build(Arch::X86_64, &Rows::default(), &[]).unwrap();
    for (table, outcome) in [(table(), Outcome::Whole), (empty, Incomplete::NoCfi.into())] {
        let stack =
            walker.walk(&at(START), |_| None, |_| Code::Table { table: &table, bias: BIAS });
        assert_eq!(stack.outcome, outcome);
    }
}
