//! Seeded random programs, each with an answer worked out in plain Rust. They keep more values
//! alive than BPF has registers, and they loop, call, and break out of several levels.
//!
//! A program's state is a one-entry array of [`WORDS`] words. `verifier-tests` uses this file too.

use ehbpf_ir::bpf;
use ehbpf_ir::bpf::interpret::{self, BpfMemory, Trap};
use ehbpf_ir::{
    BinaryOp, Builder, Compare, Cond, Field, FuncId, Int, Linkage, Loop, MapDef, MapId, Module,
    Param, ProgramType, Ptr, Var, Width,
};
use zerocopy::IntoBytes;

use crate::random::Generator;

pub const WORDS: usize = 16;
const VARIABLES: usize = 13;
const SLOT_BYTES: usize = 32;

enum Expr {
    Constant(u64),
    Variable(usize),
    Binary(BinaryOp, Box<[Expr; 2]>),
    Negate(Box<Expr>),
    Low32(Box<Expr>),
    SignExtend(u32, Box<Expr>),
    Load(Spot),
    /// A call of [`mix`], as a static or a global function.
    Call(usize, Box<[Expr; 3]>),
}

#[derive(Clone, Copy)]
struct Spot {
    on_stack: bool,
    offset: usize,
    width: Width,
}

enum Test {
    Compare(Compare, [Expr; 2]),
    Not(Box<Test>),
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
    Unlikely(Box<Test>),
}

#[derive(Clone, Copy)]
enum Atomic {
    Add,
    FetchAdd,
    Exchange,
    CompareExchange,
}

enum Statement {
    Set(usize, Expr),
    /// Swaps two variables, which creates cycles in the parallel moves at joins.
    Swap(usize, usize),
    Store(Spot, Expr),
    Atomic(Atomic, Spot, usize, Expr),
    If(Test, Vec<Statement>, Vec<Statement>),
    Repeat(u64, usize, Vec<Statement>),
    /// Adds each turn's number to the first word, by `bpf_loop`.
    Callback(u64),
    Leave(Test, Exit),
}

/// A jump out of a loop or the program. Loops are numbered from the outermost.
#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Break(usize),
    Continue(usize),
    Return,
}

fn mix(a: u64, b: u64, c: u64) -> u64 {
    (a ^ b.rotate_left(7)).wrapping_sub(c)
}

impl Generator {
    fn spot(&mut self, widths: &[Width], on_stack: bool) -> Spot {
        let width = self.pick(widths);
        Spot { on_stack, offset: self.below(SLOT_BYTES / width.bytes()) * width.bytes(), width }
    }

    fn any_spot(&mut self) -> Spot {
        let on_stack = self.below(2) == 0;
        self.spot(&Width::ALL, on_stack)
    }

    fn expr(&mut self, depth: usize) -> Expr {
        match self.below(if depth == 0 { 6 } else { 16 }) {
            0 | 1 => Expr::Constant(self.number()),
            2..=4 => Expr::Variable(self.below(VARIABLES)),
            5 => Expr::Load(self.any_spot()),
            6 => Expr::Negate(self.expr(depth - 1).into()),
            7 => Expr::Low32(self.expr(depth - 1).into()),
            8 => Expr::SignExtend(self.pick(&[8, 16, 32]), self.expr(depth - 1).into()),
            9 => Expr::Call(self.below(2), [(); 3].map(|()| self.expr(depth - 1)).into()),
            _ => Expr::Binary(
                self.pick(&BinaryOp::ALL),
                [(); 2].map(|()| self.expr(depth - 1)).into(),
            ),
        }
    }

    fn test(&mut self) -> Test {
        match self.below(12) {
            0 => Test::Not(self.test().into()),
            1 => Test::And([self.test(), self.test()].into()),
            2 => Test::Or([self.test(), self.test()].into()),
            3 | 4 => Test::Unlikely(self.test().into()),
            _ => Test::Compare(self.pick(&Compare::ALL), [self.expr(1), self.expr(1)]),
        }
    }

    fn statements(&mut self, depth: usize, loops: usize) -> Vec<Statement> {
        (0..self.below(4) + depth).map(|_| self.statement(depth, loops)).collect()
    }

    fn statement(&mut self, depth: usize, loops: usize) -> Statement {
        let variable = self.below(VARIABLES);
        match self.below(if depth == 0 { 11 } else { 16 }) {
            0 | 1 => Statement::Swap(variable, self.below(VARIABLES)),
            2 => Statement::Store(self.any_spot(), self.expr(2)),
            3 => {
                let op = self.pick(&[
                    Atomic::Add,
                    Atomic::FetchAdd,
                    Atomic::Exchange,
                    Atomic::CompareExchange,
                ]);
                Statement::Atomic(
                    op,
                    self.spot(&[Width::U32, Width::U64], false),
                    variable,
                    self.expr(1),
                )
            }
            4 | 5 if loops > 0 => {
                let level = self.below(loops);
                Statement::Leave(
                    self.test(),
                    self.pick(&[Exit::Break(level), Exit::Continue(level)]),
                )
            }
            6 if self.below(6) == 0 => Statement::Leave(self.test(), Exit::Return),
            7 if loops == 0 => Statement::Callback(self.below(4) as u64),
            11..=13 => Statement::If(
                self.test(),
                self.statements(depth - 1, loops),
                self.statements(depth - 1, loops),
            ),
            14 | 15 => Statement::Repeat(
                self.below(4) as u64,
                variable,
                self.statements(depth - 1, loops + 1),
            ),
            _ => Statement::Set(variable, self.expr(3)),
        }
    }
}

pub struct RandomProgram {
    pub input: [u64; WORDS],
    body: Vec<Statement>,
}

impl RandomProgram {
    /// Generates a program whose statements nest `depth` deep.
    pub fn new(seed: u64, depth: usize) -> Self {
        let mut generator = Generator(seed);
        Self {
            input: [(); WORDS].map(|()| generator.number()),
            body: generator.statements(depth, 0),
        }
    }

    /// Computes the expected return value and final state.
    pub fn evaluate(&self) -> (u64, [u64; WORDS]) {
        let mut state = Evaluator {
            variables: std::array::from_fn(|index| self.input[index]),
            array: self.input,
            slot: [0; WORDS],
        };
        if state.run(&self.body, 0).is_err() {
            return (1, state.array);
        }
        for (word, value) in state.array.iter_mut().rev().zip(state.variables) {
            *word ^= value;
        }
        (0, state.array)
    }

    /// Runs the program's bytecode in the interpreter, and returns the same as [`Self::evaluate`].
    pub fn interpret(&self) -> Result<(u64, [u64; WORDS]), Trap> {
        let linked = bpf::link(&bpf::object(&self.module()).unwrap(), |_| Some(0)).unwrap();
        let mut memory = BpfMemory::default();
        let state = memory.add(self.input.as_bytes());
        let helpers = &mut |helper, _: &[u64], _: &mut BpfMemory| Err(Trap::NoHelper(helper));
        let result =
            interpret::run(&linked.programs[0].insns, &[0], &mut memory, helpers, 100_000)?;
        let word = |index| memory.load(state + 8 * index as u64, Width::U64).unwrap();
        Ok((result, std::array::from_fn(word)))
    }

    /// A module with one map and one program.
    pub fn module(&self) -> Module {
        let module = Module::new();
        let array = module.map(MapDef::array("state", 8 * WORDS as u32, 1));
        let mixers = [("mix_static", Linkage::Static), ("mix_global", Linkage::Global)].map(
            |(name, linkage)| {
                module.function(name, linkage, &[Param::Int; 3], |b| {
                    b.ret((b.param(0) ^ b.param(1).rotate_left(7)) - b.param(2));
                })
            },
        );
        module.program("random", ProgramType::RawTracepoint, |b, _| {
            let state = b.map_value(array);
            let variables = std::array::from_fn(|index| b.var(state.load64(8 * index)));
            let writer = ProgramWriter { b, array, slot: b.slot(SLOT_BYTES), variables, mixers };
            writer.slot.zero(SLOT_BYTES);
            writer.statements(&self.body, &[]);
            for (word, variable) in (0..WORDS).rev().zip(variables) {
                state.store64(8 * word, state.load64(8 * word) ^ variable);
            }
            b.ret(0);
        });
        module
    }
}

struct Evaluator {
    variables: [u64; VARIABLES],
    array: [u64; WORDS],
    slot: [u64; WORDS],
}

impl Evaluator {
    /// The word that holds a spot, and the spot's shift and mask in it.
    fn word(&mut self, spot: Spot) -> (&mut u64, usize, u64) {
        let words = if spot.on_stack { &mut self.slot } else { &mut self.array };
        (&mut words[spot.offset / 8], spot.offset % 8 * 8, u64::MAX >> (64 - spot.width.bits()))
    }

    fn load(&mut self, spot: Spot) -> u64 {
        let (word, shift, mask) = self.word(spot);
        *word >> shift & mask
    }

    fn store(&mut self, spot: Spot, value: u64) {
        let (word, shift, mask) = self.word(spot);
        *word = *word & !(mask << shift) | (value & mask) << shift;
    }

    fn expr(&mut self, expr: &Expr) -> u64 {
        match expr {
            Expr::Constant(value) => *value,
            Expr::Variable(index) => self.variables[*index],
            Expr::Binary(op, sides) => op.apply(self.expr(&sides[0]), self.expr(&sides[1])),
            Expr::Negate(inner) => self.expr(inner).wrapping_neg(),
            Expr::Low32(inner) => self.expr(inner) & 0xffff_ffff,
            Expr::SignExtend(8, inner) => self.expr(inner) as i8 as u64,
            Expr::SignExtend(16, inner) => self.expr(inner) as i16 as u64,
            Expr::SignExtend(_, inner) => self.expr(inner) as i32 as u64,
            Expr::Load(spot) => self.load(*spot),
            Expr::Call(_, args) => {
                mix(self.expr(&args[0]), self.expr(&args[1]), self.expr(&args[2]))
            }
        }
    }

    fn test(&mut self, test: &Test) -> bool {
        match test {
            Test::Compare(compare, [lhs, rhs]) => compare.holds(self.expr(lhs), self.expr(rhs)),
            Test::Not(inner) => !self.test(inner),
            Test::And(tests) => tests.iter().all(|test| self.test(test)),
            Test::Or(tests) => tests.iter().any(|test| self.test(test)),
            Test::Unlikely(inner) => self.test(inner),
        }
    }

    fn run(&mut self, statements: &[Statement], loops: usize) -> Result<(), Exit> {
        statements.iter().try_for_each(|statement| self.statement(statement, loops))
    }

    fn statement(&mut self, statement: &Statement, loops: usize) -> Result<(), Exit> {
        match *statement {
            Statement::Set(index, ref expr) => self.variables[index] = self.expr(expr),
            Statement::Swap(a, b) => self.variables.swap(a, b),
            Statement::Store(spot, ref expr) => {
                let value = self.expr(expr);
                self.store(spot, value);
            }
            Statement::Atomic(op, spot, index, ref expr) => {
                let (value, old) = (self.expr(expr), self.load(spot));
                let expected = self.variables[index] & self.word(spot).2;
                let new = match op {
                    Atomic::Add | Atomic::FetchAdd => old.wrapping_add(value),
                    Atomic::CompareExchange if old != expected => old,
                    Atomic::Exchange | Atomic::CompareExchange => value,
                };
                self.store(spot, new);
                if !matches!(op, Atomic::Add) {
                    self.variables[index] = old;
                }
            }
            Statement::If(ref test, ref then, ref otherwise) => {
                let taken = if self.test(test) { then } else { otherwise };
                self.run(taken, loops)?;
            }
            Statement::Repeat(turns, index, ref body) => {
                for turn in 0..turns {
                    self.variables[index] ^= turn;
                    match self.run(body, loops + 1) {
                        Err(exit) if exit == Exit::Break(loops) => break,
                        Err(exit) if exit == Exit::Continue(loops) => {}
                        other => other?,
                    }
                }
            }
            Statement::Callback(turns) => {
                self.array[0] = self.array[0].wrapping_add((0..turns).sum())
            }
            Statement::Leave(ref test, exit) if self.test(test) => return Err(exit),
            Statement::Leave(..) => {}
        }
        Ok(())
    }
}

struct ProgramWriter<'f> {
    b: &'f Builder<'f>,
    array: MapId,
    slot: Ptr<'f>,
    variables: [Var<'f>; VARIABLES],
    mixers: [FuncId; 2],
}

impl<'f> ProgramWriter<'f> {
    fn place(&self, spot: Spot) -> (Ptr<'f>, Field) {
        let base = if spot.on_stack { self.slot } else { self.b.map_value(self.array) };
        (base, Field::new(spot.offset, spot.width.bytes()))
    }

    fn expr(&self, expr: &Expr) -> Int<'f> {
        match expr {
            Expr::Constant(value) => self.b.int(*value),
            Expr::Variable(index) => self.variables[*index].get(),
            Expr::Binary(op, sides) => {
                let (lhs, rhs) = (self.expr(&sides[0]), self.expr(&sides[1]));
                lhs.binary(*op, rhs)
            }
            Expr::Negate(inner) => -self.expr(inner),
            Expr::Low32(inner) => self.expr(inner).low32(),
            Expr::SignExtend(bits, inner) => self.expr(inner).sign_extend(*bits),
            Expr::Load(spot) => {
                let (base, field) = self.place(*spot);
                base.load(field)
            }
            Expr::Call(which, args) => {
                let [a, b, c] = args.each_ref().map(|arg| self.expr(arg));
                self.b.call(self.mixers[*which], (a, b, c))
            }
        }
    }

    fn test(&self, test: &Test) -> Cond {
        match test {
            Test::Compare(compare, [lhs, rhs]) => self.expr(lhs).compare(*compare, self.expr(rhs)),
            Test::Not(inner) => !self.test(inner),
            Test::And(tests) => self.test(&tests[0]).and(self.test(&tests[1])),
            Test::Or(tests) => self.test(&tests[0]).or(self.test(&tests[1])),
            Test::Unlikely(inner) => self.test(inner).unlikely(),
        }
    }

    fn statements(&self, statements: &[Statement], loops: &[Loop<'f>]) {
        statements.iter().for_each(|statement| self.statement(statement, loops));
    }

    fn statement(&self, statement: &Statement, loops: &[Loop<'f>]) {
        let b = self.b;
        match *statement {
            Statement::Set(index, ref expr) => self.variables[index].set(self.expr(expr)),
            Statement::Swap(first, second) => {
                let old = self.variables[first].get();
                self.variables[first].set(self.variables[second]);
                self.variables[second].set(old);
            }
            Statement::Store(spot, ref expr) => {
                let (base, field) = self.place(spot);
                base.store(field, self.expr(expr));
            }
            Statement::Atomic(op, spot, index, ref expr) => {
                let ((base, field), variable, value) =
                    (self.place(spot), self.variables[index], self.expr(expr));
                match op {
                    Atomic::Add => base.atomic_add(field, value),
                    Atomic::FetchAdd => variable.set(base.fetch_add(field, value)),
                    Atomic::Exchange => variable.set(base.exchange(field, value)),
                    Atomic::CompareExchange => {
                        variable.set(base.compare_exchange(field, variable, value))
                    }
                }
            }
            Statement::If(ref test, ref then, ref otherwise) => {
                b.if_else(
                    self.test(test),
                    || self.statements(then, loops),
                    || self.statements(otherwise, loops),
                );
            }
            Statement::Repeat(turns, index, ref body) => b.for_range(0, turns, |turn, inner| {
                self.variables[index].set(self.variables[index] ^ turn);
                self.statements(body, &[loops, &[inner]].concat());
            }),
            Statement::Callback(turns) => {
                let name = format!("turn{}", b.module().functions().len());
                b.bpf_loop(&name, turns, self.slot, |b, turn, _| {
                    let state = b.map_value(self.array);
                    state.store64(0, state.load64(0) + turn);
                    b.ret(0);
                });
            }
            Statement::Leave(ref test, exit) => match exit {
                Exit::Break(level) => loops[level].break_if(self.test(test)),
                Exit::Continue(level) => loops[level].continue_if(self.test(test)),
                Exit::Return => b.ret_if(self.test(test), 1),
            },
        }
    }
}
