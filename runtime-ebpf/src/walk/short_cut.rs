//! Applies an extended rule on the fast path, if it gets the caller's pc, sp and fp from this frame's
//! sp, fp and thread pointer alone. The rules of signal frames, PLT stubs, realigned stacks and Go's
//! switches of stack do, and so need no replay.

use std::mem::size_of;

use ehbpf_compiler::expression::BinaryOp;
use ehbpf_compiler::layout::{
    BytecodeOp, PLT_MASK, Record, RuleStep, SIGNAL, max_record_steps, opcode, step,
};
use ehbpf_ir::{Builder, Field, FuncId, Helper, Int, Ptr, Width, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot};
use crate::kernel::member;
use crate::walk::extended::has_moved;
use crate::walk::memory::StackReader;
use crate::walk::replay::push_frame;

/// The caller's registers, as far as the steps have got.
#[repr(C)]
pub struct ShortCut {
    cfa: u64,
    pc: u64,
    sp: u64,
    fp: u64,
    /// The value that the current step has got so far.
    value: u64,
}

/// Longer bytecode is left to the replay.
const MAX_OPS: u32 = 20;
const OP: usize = size_of::<BytecodeOp>();
const VALUE: Field = field!(Scratch, short_cut.value);

/// Returns the pc of the walk's next frame.
pub fn next_pc(scratch: Ptr<'_>) -> Int<'_> {
    let (address, depth) =
        (scratch.load(field!(Scratch, walk.address)), scratch.load(field!(Scratch, walk.depth)));
    let is_exact = depth.eq(scratch.load(field!(Scratch, walk.interrupted)));
    scratch.builder().select(is_exact, address, address + 1)
}

/// Appends the walk's next frame, and moves on to a caller with this pc, sp and fp. `is_signal` is 1
/// for a signal trampoline's frame, and otherwise 0. Emits a return of `TooDeep` if the stack is full.
pub fn step_to<'f>(g: &Generator<'_>, scratch: Ptr<'f>, caller: [Int<'f>; 3], is_signal: Int<'f>) {
    let (b, [pc, sp, fp]) = (scratch.builder(), caller);
    // A signal trampoline's frame keeps its exact pc. Nothing called it, so the byte before belongs
    // to another function.
    let frame = b.var(scratch.load(field!(Scratch, walk.address)));
    b.if_(is_signal.ne(0), || frame.set(next_pc(scratch)));
    push_frame(g, scratch, frame.get(), scratch.load(field!(Scratch, walk.sp)));
    let depth = scratch.load(field!(Scratch, walk.depth));
    scratch.store(field!(Scratch, walk.interrupted), depth * is_signal);
    scratch.store(field!(Scratch, walk.address), pc - 1 + is_signal);
    scratch.store(field!(Scratch, walk.sp), sp);
    scratch.store(field!(Scratch, walk.fp), fp);
}

/// Defines `short_cut(slot, record)`, which unwinds the walk's next frame and returns 0, or else returns
/// the walk's `progress`.
pub fn define(g: &Generator<'_>, memory: StackReader) -> FuncId {
    let (arch, run_step) = (g.config.arch, define_step(g, memory));
    let wanted = [arch.cfa_cell(), arch.pc().0, arch.sp().0, arch.fp().0];
    let wanted = wanted.into_iter().fold(0_u64, |cells, cell| cells | 1 << cell);
    g.slot_function("short_cut", 1, |b, ScratchSlot { slot, scratch }| {
        let record = || g.tables(b.param(1));
        scratch.store(field!(Scratch, short_cut.fp), scratch.load(field!(Scratch, walk.fp)));
        b.for_range(0, max_record_steps(arch), |index, steps| {
            steps.break_if(index.ge(record().load(field!(Record, steps))));
            let step = b.param(1) + size_of::<Record>() + index * size_of::<RuleStep>();
            let target = g.tables(step).load(field!(RuleStep, target));
            steps.continue_if(!(b.int(wanted) >> target).any_bits(1));
            b.ret_if(b.call(run_step, (slot, step)).ne(0), progress::REPLAYING);
        });
        let (old, flags) =
            (scratch.load(field!(Scratch, walk.sp)), record().load(field!(Record, flags)));
        let pc = g.stripped(scratch.load(field!(Scratch, short_cut.pc)));
        let sp = g.untagged(scratch.load(field!(Scratch, short_cut.sp)));
        b.ret_if((!has_moved(old, sp, flags)).or(pc.eq(0)), progress::REPLAYING);
        step_to(g, scratch, [pc, sp, scratch.load(field!(Scratch, short_cut.fp))], flags & SIGNAL);
        b.ret(0);
    })
}

/// Defines `short_step(slot, step)`, which returns 0 if it could run the step.
fn define_step(g: &Generator<'_>, memory: StackReader) -> FuncId {
    let (arch, cell) = (g.config.arch, define_cell(g));
    let run_op = define_op(g, cell);
    g.slot_function("short_step", 1, |b, claimed @ ScratchSlot { slot, scratch }| {
        let step = g.tables(b.param(1));
        let (operand, value) = (step.load_signed(field!(RuleStep, operand)), b.var(0));
        let (kind, detail) =
            (step.load(field!(RuleStep, kind)), step.load(field!(RuleStep, detail)));
        b.switch(kind, |kind| {
            kind.case(step::RUN, || {
                let start = scratch.load(field!(Scratch, mapping.table)) + operand;
                b.ret_if(run(g, [cell, run_op], slot, start, detail).ne(0), 1);
                value.set(scratch.load(VALUE));
            });
            b.ret_if(b.call(cell, (slot, step.load(field!(RuleStep, base)))).ne(0), 1);
            value.set(scratch.load(VALUE) + operand);
            kind.case(step::ADD, || {});
            kind.case(step::LOAD, || value.set(memory.read_or_return(claimed, value.get(), 1)));
            kind.case(step::PLT, || {
                b.if_((next_pc(scratch) & PLT_MASK).lt(detail), || value.set(value - operand))
            });
            b.ret(1);
        });
        b.switch(step.load(field!(RuleStep, target)), |target| {
            target.case(arch.pc().0, || scratch.store(field!(Scratch, short_cut.pc), value));
            target.case(arch.fp().0, || scratch.store(field!(Scratch, short_cut.fp), value));
            scratch.store(field!(Scratch, short_cut.sp), value);
            target.case(arch.cfa_cell(), || scratch.store(field!(Scratch, short_cut.cfa), value));
        });
        b.ret(0);
    })
}

/// Defines `short_cell(slot, cell)`, which puts a cell in [`VALUE`] and returns 0, if the fast path knows
/// that cell.
fn define_cell(g: &Generator<'_>) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("short_cell", 1, |b, ScratchSlot { scratch, .. }| {
        b.switch(b.param(1), |cell| {
            for (number, field) in [
                (arch.sp().0, field!(Scratch, walk.sp)),
                (arch.fp().0, field!(Scratch, walk.fp)),
                (arch.cfa_cell(), field!(Scratch, short_cut.cfa)),
            ] {
                cell.case(number, || scratch.store(VALUE, scratch.load(field)));
            }
            cell.case(arch.thread_pointer_cell(), || scratch.store(VALUE, thread_pointer(g, b)));
            b.ret(1);
        });
        b.ret(0);
    })
}

pub fn thread_pointer<'f>(g: &Generator<'_>, b: &'f Builder<'f>) -> Int<'f> {
    g.task_field(b, member!(task_thread_pointer), Width::U64)
}

/// Puts the value of `count` instructions of bytecode in [`VALUE`]. The result is 0 on success. Only a
/// chain of pointers can be run: a cell, and then additions and loads of words. The chain may end in a
/// test that skips one instruction, and another chain then follows.
fn run<'f>(
    g: &Generator<'_>,
    [cell, run_op]: [FuncId; 2],
    slot: Int<'f>,
    start: Int<'f>,
    count: Int<'f>,
) -> Int<'f> {
    let b = slot.builder();
    b.inline(|| {
        let (first, end) = (g.tables(start), start + count * OP);
        b.ret_if(first.load(field!(BytecodeOp, opcode)).ne(opcode::CELL), 1);
        b.ret_if(b.call(cell, (slot, first.load(field!(BytecodeOp, operand)))).ne(0), 1);
        let next = b.var(start + OP);
        b.for_range(0, MAX_OPS, |_, ops| {
            ops.break_if(next.ge(end));
            let used = b.call(run_op, (slot, next, start));
            b.ret_if(used.eq(0), 1);
            next.set(next + used);
        });
        b.ret(next ^ end);
    })
}

/// Defines `short_op(slot, offset, start)`, which runs what follows a cell. It returns how many bytes of
/// instructions it has used, or 0 if it can't. A test uses the next chain's cell too.
fn define_op(g: &Generator<'_>, cell: FuncId) -> FuncId {
    g.slot_function("short_op", 2, |b, ScratchSlot { slot, scratch }| {
        let op = |index: usize| {
            let op = g.tables(b.param(1)) + index * OP;
            (op.load(field!(BytecodeOp, opcode)), op.load(field!(BytecodeOp, operand)))
        };
        let (code, operand) = op(0);
        b.if_(code.eq(opcode::LOAD).and(operand.eq(8)), || {
            // These words are rarely on the stack, so they don't go through its window.
            let address = g.untagged(scratch.load(VALUE));
            let error = b.call(Helper::ProbeReadUser, (scratch.at(VALUE), 8, address));
            b.ret(b.select(error.eq(0), OP, 0));
        });
        b.if_(code.eq(opcode::CONST).and(op(1).0.eq(opcode::BINARY)), || {
            b.switch(op(1).1, |operator| {
                let value = scratch.load(VALUE);
                operator.case(BinaryOp::Add as u8, || scratch.store(VALUE, value + operand));
                operator.case(BinaryOp::Sub as u8, || scratch.store(VALUE, value - operand));
                b.ret(0);
            });
            b.ret(2 * OP);
        });
        let skips_one = (b.param(2) + operand * OP).eq(b.param(1) + 2 * OP);
        b.ret_if(code.ne(opcode::BRANCH).or(!skips_one).or(scratch.load(VALUE).eq(0)), 0);
        b.ret_if(op(2).0.ne(opcode::CELL), 0);
        b.ret(b.select(b.call(cell, (slot, op(2).1)).eq(0), 3 * OP, 0));
    })
}
