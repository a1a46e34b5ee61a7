//! Interprets the bytecode of a DWARF expression. Tables are validated before they are loaded, so
//! the stack depth is right on every path, and only the number of steps needs limiting here.

use std::mem::size_of;

use ehbpf_compiler::Incomplete;
use ehbpf_compiler::expression::{BinaryOp, MAX_STACK, MAX_STEPS};
use ehbpf_compiler::layout::{BytecodeOp, opcode};
use ehbpf_ir::{Builder, FuncId, Int, Ptr, field};

use crate::generator::Generator;
use crate::generator::scratch::{Scratch, progress};
use crate::walk::memory::StackReader;
use crate::walk::replay::{DONE, FrameRegisters};

const INVALID: u32 = Incomplete::UnsupportedCfi as u32;

/// Points the interpreter at the `count` instructions at offset `start` in the `tables` map.
pub fn begin<'f>(scratch: Ptr<'f>, start: Int<'f>, count: Int<'f>) {
    scratch.store(field!(Scratch, interpreter.start), start);
    scratch.store(field!(Scratch, interpreter.next), start);
    scratch.store(field!(Scratch, interpreter.end), start + count * size_of::<BytecodeOp>());
    scratch.store(field!(Scratch, interpreter.height), 0);
    scratch.store(field!(Scratch, interpreter.executed), 0);
}

/// Defines `execute(slot)`, which runs one instruction. It returns `INTERPRETING` if more remain,
/// [`DONE`] with the value in `ReplayState::value`, or the reason why the walk ends.
pub fn define_execute(g: &Generator<'_>, memory: StackReader) -> FuncId {
    g.slot_function("execute", 0, |b, claimed| {
        let scratch = claimed.scratch;
        let (next, height) = (
            scratch.load(field!(Scratch, interpreter.next)),
            scratch.load(field!(Scratch, interpreter.height)),
        );
        let operand = g.tables(next).load(field!(BytecodeOp, operand));
        scratch.store(field!(Scratch, interpreter.next), next + size_of::<BytecodeOp>());

        let below_top = |depth| {
            scratch.element(
                field!(Scratch, interpreter.stack[0]),
                (height - 1 - depth) & (MAX_STACK - 1),
            )
        };
        let get = |depth: i32| below_top(b.int(depth)).load64(0);
        let set = |depth: i32, value| below_top(b.int(depth)).store64(0, value);
        let grow = |by: i32| scratch.store(field!(Scratch, interpreter.height), height + by);
        let push = |value| {
            set(-1, value);
            grow(1);
        };
        b.switch(g.tables(next).load(field!(BytecodeOp, opcode)), |op| {
            op.case(opcode::CONST, || push(operand));
            op.case(opcode::CELL, || {
                let frame = FrameRegisters::current(scratch);
                b.ret_if(!frame.knows(operand), Incomplete::LostRegister as u32);
                push(frame.cell(operand));
            });
            op.case(opcode::LOAD, || {
                let word =
                    memory.read_or_return(claimed, get(0), Incomplete::UnreadableStack as u32);
                set(0, word & b.int(u64::MAX) >> (b.int(64) - operand * 8));
            });
            op.case(opcode::BINARY, || {
                set(1, binary(b, operand, get(1), get(0)));
                grow(-1);
            });
            op.case(opcode::PICK, || push(below_top(operand).load64(0)));
            op.case(opcode::DROP, || grow(-1));
            op.case(opcode::SWAP, || {
                for (depth, value) in [(0, get(1)), (1, get(0))] {
                    set(depth, value);
                }
            });
            op.case(opcode::ROTATE, || {
                for (depth, value) in [(0, get(1)), (1, get(2)), (2, get(0))] {
                    set(depth, value);
                }
            });
            op.case(opcode::BRANCH, || {
                let target = scratch.load(field!(Scratch, interpreter.start))
                    + operand * size_of::<BytecodeOp>();
                b.if_(get(0).ne(0), || scratch.store(field!(Scratch, interpreter.next), target));
                grow(-1);
            });
            op.case(opcode::OUTERMOST, || b.ret(progress::WHOLE));
            b.ret(INVALID);
        });
        let load = |field| scratch.load(field);
        b.if_(
            load(field!(Scratch, interpreter.next)).lt(load(field!(Scratch, interpreter.end))),
            || {
                let executed = load(field!(Scratch, interpreter.executed)) + 1;
                scratch.store(field!(Scratch, interpreter.executed), executed);
                b.ret(b.select(executed.lt(MAX_STEPS), progress::INTERPRETING, INVALID));
            },
        );
        let top = (load(field!(Scratch, interpreter.height)) - 1) & (MAX_STACK - 1);
        let value = scratch.element(field!(Scratch, interpreter.stack[0]), top).load64(0);
        scratch.store(field!(Scratch, replay.value), value);
        b.ret(DONE);
    })
}

/// The IR version of [`BinaryOp::apply`]. Emits a return for a division by zero.
fn binary<'f>(b: &'f Builder<'f>, operator: Int<'f>, x: Int<'f>, y: Int<'f>) -> Int<'f> {
    let result = b.var(0);
    // BPF has no signed division before instruction set v4.
    let with_sign = |value: Int<'f>, sign: Int<'f>| (value ^ sign.sar(63)) - sign.sar(63);
    b.switch(operator, |cases| {
        for op in BinaryOp::ALL {
            cases.case(op as u8, || {
                if matches!(op, BinaryOp::Div | BinaryOp::Rem) {
                    b.ret_if(y.eq(0), INVALID);
                }
                result.set(match op {
                    BinaryOp::Add => x + y,
                    BinaryOp::Sub => x - y,
                    BinaryOp::Mul => x * y,
                    BinaryOp::Div => with_sign(with_sign(x, x) / with_sign(y, y), x ^ y),
                    BinaryOp::Rem => x % y,
                    BinaryOp::And => x & y,
                    BinaryOp::Or => x | y,
                    BinaryOp::Xor => x ^ y,
                    BinaryOp::Shl => b.select(y.lt(64), x << y, 0),
                    BinaryOp::Shr => b.select(y.lt(64), x >> y, 0),
                    BinaryOp::Sar => x.sar(b.select(y.lt(64), y, 63)),
                    BinaryOp::Eq => b.select(x.eq(y), 1, 0),
                    BinaryOp::Lt => b.select(x.slt(y), 1, 0),
                });
            });
        }
    });
    result.get()
}
