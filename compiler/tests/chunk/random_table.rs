//! Seeded random tables, with rules that no compiler would write. `verifier-tests` uses this file
//! too.

use ehbpf_compiler::arch::x86_64::RSP;
use ehbpf_compiler::expression::{BinaryOp, Op};
use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{Arch, Cfa, Expression, Frame, Register, RegisterRule, Rule, Source, Table};

use crate::random::Generator;

/// Builds a table from consecutive rows with these lengths and rules. `None` makes a gap.
pub fn table_of(start: u64, rules: impl IntoIterator<Item = (u64, Option<Rule>)>) -> Table {
    table_for(Arch::X86_64, start, rules)
}

fn table_for(
    arch: Arch,
    start: u64,
    rules: impl IntoIterator<Item = (u64, Option<Rule>)>,
) -> Table {
    let mut rows = Rows::default();
    let mut end = start;
    for (len, rule) in rules {
        if let Some(rule) = rule {
            let rule = rows.intern(rule);
            rows.push(end..end + len, rule, Source::EhFrame);
        }
        end += len;
    }
    Table::build(arch, &rows, std::slice::from_ref(&(start..end))).unwrap()
}

pub fn frame_of_size(bytes: i64) -> Rule {
    Rule::Frame(Frame::new(Cfa::Offset(RSP, bytes), RegisterRule::AtCfa(-8)))
}

/// Builds a table of short rows with `sizes` different simple rules, some gaps, and a few rows that
/// span pages.
pub fn simple_table(seed: u64, start: u64, rows: usize, sizes: usize) -> Table {
    let mut random = Generator(seed);
    let row = |_| {
        let longest = if random.below(500) == 0 { 20_000 } else { 40 };
        let rule = frame_of_size(8 + 8 * random.below(sizes) as i64);
        (1 + random.below(longest) as u64, (random.below(10) != 0).then_some(rule))
    };
    table_of(start, (0..rows).map(row))
}

/// Builds a table of 16-byte rows from 0x1000, each with its own extended rule.
pub fn extended_table(arch: Arch, seed: u64, rows: usize) -> Table {
    let mut random = Generator(seed);
    table_for(arch, 0x1000, (0..rows).map(|_| (16, Some(random.rule(arch)))))
}

impl Generator {
    fn register(&mut self, arch: Arch) -> Register {
        let any = arch.register(self.below(arch.cfa_cell().into()) as u8).unwrap();
        self.pick(&[arch.sp(), arch.fp(), any, any, arch.thread_pointer()])
    }

    /// Appends operations that push one value. They may copy any of the `depth` values already on
    /// the stack.
    fn push_value(&mut self, arch: Arch, ops: &mut Vec<Op>, depth: usize, nesting: usize, cfa: Op) {
        let mut operands = |random: &mut Self, count: usize| {
            (0..count)
                .for_each(|above| random.push_value(arch, ops, depth + above, nesting - 1, cfa));
        };
        match self.below(if nesting == 0 { 6 } else { 16 }) {
            0 | 1 => ops.push(Op::Const(self.number() as i64)),
            2 => ops.push(self.pick(&[Op::Bias, cfa])),
            3 if depth > 0 => ops.push(Op::Pick(self.below(depth) as u8)),
            3..=5 => ops.push(Op::Register(self.register(arch))),
            6 => {
                operands(self, 1);
                ops.push(Op::Load(1 + self.below(8) as u8));
            }
            7 => {
                operands(self, 3);
                ops.extend([Op::Rotate, Op::Binary(BinaryOp::Sub), Op::Swap, Op::Drop]);
            }
            8 | 9 => {
                operands(self, 1);
                ops.extend([
                    Op::Const(self.pick(&[1, 8, 0x70])),
                    Op::Binary(BinaryOp::And),
                    Op::Drop,
                ]);
                let test = ops.len() - 1;
                self.push_value(arch, ops, depth, nesting - 1, cfa);
                ops.extend([Op::Const(1), Op::Drop]);
                let skip = ops.len() - 1;
                ops[test] = Op::Branch(ops.len() as u16);
                match self.below(8) {
                    0 => ops.push(Op::Outermost),
                    _ => self.push_value(arch, ops, depth, nesting - 1, cfa),
                }
                ops[skip] = Op::Branch(ops.len() as u16);
            }
            _ => {
                operands(self, 2);
                ops.push(Op::Binary(self.pick(&BinaryOp::ALL)));
            }
        }
    }

    fn expression(&mut self, arch: Arch, cfa: Op) -> Expression {
        let mut ops = Vec::new();
        self.push_value(arch, &mut ops, 0, 3, cfa);
        Expression(ops)
    }

    fn register_rule(&mut self, arch: Arch) -> RegisterRule {
        let offset = self.below(4000) as i64 - 3000;
        match self.below(7) {
            0 => RegisterRule::Undefined,
            1 => RegisterRule::AtCfa(offset),
            2 => RegisterRule::CfaPlus(offset),
            3 => RegisterRule::Register(self.register(arch)),
            4 => RegisterRule::At(self.expression(arch, Op::Cfa)),
            _ => RegisterRule::Value(self.expression(arch, Op::Cfa)),
        }
    }

    fn rule(&mut self, arch: Arch) -> Rule {
        let cfa = match self.below(3) {
            0 => Cfa::Expression(self.expression(arch, Op::Bias)),
            _ => Cfa::Offset(self.register(arch), self.below(3) as i64 * 8),
        };
        let mut frame = Frame::new(cfa, self.register_rule(arch));
        for _ in 0..self.below(4) {
            let any = Register(self.below(arch.pc().0.into()) as u8);
            let saved = self.pick(arch.callee_saved());
            frame = frame.with(self.pick(&[any, saved]), self.register_rule(arch));
        }
        frame.signal = self.below(8) == 0;
        frame.switches_stack = self.below(2) == 0;
        Rule::Frame(frame)
    }
}
