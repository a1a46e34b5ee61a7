//! Replays a frame that has an extended rule: a list of steps, each of which computes one register.

use std::mem::size_of;

use ehbpf_compiler::Arch;
use ehbpf_compiler::layout::{MAY_KEEP_SP, MAY_SWITCH_STACK, PLT_MASK, Record, RuleStep, step};
use ehbpf_ir::{Cond, FuncId, Int, Ptr, field};

use crate::generator::scratch::{Scratch, progress};
use crate::generator::{Generator, ScratchSlot};
use crate::walk::bytecode;
use crate::walk::memory::StackReader;
use crate::walk::replay::{
    BAD_FRAME, DONE, FrameRegisters, LOST_REGISTER, UNREADABLE, advance_replay, descend_or_return,
    is_signal,
};

/// Starts replaying the extended rule at offset `record`. Returns the walk's `progress`.
pub fn begin<'f>(arch: Arch, scratch: Ptr<'f>, record: Int<'f>) -> Int<'f> {
    let (b, frame, caller) =
        (scratch.builder(), FrameRegisters::current(scratch), FrameRegisters::caller(scratch));
    caller.copy_from(arch, frame);
    caller.keep_only(b.int(arch.preserved_cells()));
    frame.put(b.int(arch.bias_cell()), scratch.load(field!(Scratch, mapping.bias)));
    scratch.store(field!(Scratch, replay.record), record);
    scratch.store(field!(Scratch, replay.step), record + size_of::<Record>());
    b.int(progress::EXTENDING)
}

/// Returns whether a rule with these flags may take the stack pointer from `old` to `new` with no
/// further check.
pub fn has_moved<'f>(old: Int<'f>, new: Int<'f>, flags: Int<'f>) -> Cond {
    new.gt(old)
        .or(flags.any_bits(MAY_SWITCH_STACK))
        .or(new.eq(old).and(flags.any_bits(MAY_KEEP_SP)))
}

/// Defines the functions that run one step of a rule and one bytecode instruction, and returns them
/// in that order.
pub fn define(g: &Generator<'_>, memory: StackReader) -> (FuncId, FuncId) {
    let arch = g.config.arch;
    let (compute, accept) = (define_compute(g, memory), define_accept(g));
    let step = g.slot_function("extended_step", 0, |b, ScratchSlot { slot, scratch }| {
        let (record, step) = (
            scratch.load(field!(Scratch, replay.record)),
            scratch.load(field!(Scratch, replay.step)),
        );
        let steps = g.tables(record).load(field!(Record, steps));
        b.if_(step.lt(record + size_of::<Record>() + steps * size_of::<RuleStep>()), || {
            b.ret(b.call(accept, (slot, b.call(compute, (slot, step)))))
        });
        let (frame, caller) = (FrameRegisters::current(scratch), FrameRegisters::caller(scratch));
        caller.set(arch.sp(), g.untagged(caller.get(arch.sp())));
        let (old, new, flags) = (
            frame.get(arch.sp()),
            caller.get(arch.sp()),
            g.tables(record).load(field!(Record, flags)),
        );
        let moved = has_moved(old, new, flags);
        caller.set(arch.pc(), g.stripped(caller.get(arch.pc())));
        b.if_((!moved).unlikely(), || descend_or_return(scratch, old, new));
        b.ret_if(caller.get(arch.pc()).eq(0), BAD_FRAME);
        frame.copy_from(arch, caller);
        b.ret(advance_replay(arch, scratch, b.select(is_signal(g, record), 1, 0)));
    });
    let execute = bytecode::define_execute(g, memory);
    let instruction = g.slot_function("interpret", 0, |b, ScratchSlot { slot, .. }| {
        b.ret(b.call(accept, (slot, b.call(execute, (slot,)))))
    });
    (step, instruction)
}

/// Defines `accept_step(slot, result)`, which applies the current step's result to the caller's
/// registers, unless its bytecode is still running. It returns the walk's `progress`.
fn define_accept(g: &Generator<'_>) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("accept_step", 1, |b, ScratchSlot { scratch, .. }| {
        let (frame, caller, result) =
            (FrameRegisters::current(scratch), FrameRegisters::caller(scratch), b.param(1));
        b.ret_if(result.eq(progress::INTERPRETING), result);
        let step = scratch.load(field!(Scratch, replay.step));
        scratch.store(field!(Scratch, replay.step), step + size_of::<RuleStep>());
        let (target, value) = (
            g.tables(step).load(field!(RuleStep, target)),
            scratch.load(field!(Scratch, replay.value)),
        );
        b.switch(target, |cases| {
            cases.when(result.ne(DONE), || {
                let is_essential = target
                    .eq(arch.cfa_cell())
                    .or(target.eq(arch.sp().0))
                    .or(target.eq(arch.pc().0));
                b.ret_if(result.eq(progress::WHOLE).or(is_essential), result);
                caller.lose(target);
            });
            cases.case(arch.cfa_cell(), || {
                frame.put(b.int(arch.cfa_cell()), value);
                caller.set(arch.sp(), value);
            });
            caller.put(target, value);
        });
        b.ret(progress::EXTENDING);
    })
}

/// Defines `compute_step(slot, step)`, which puts the step's value in `ReplayState::value`, or
/// starts the interpreter on its bytecode.
fn define_compute(g: &Generator<'_>, memory: StackReader) -> FuncId {
    g.slot_function("compute_step", 1, |b, claimed| {
        let (frame, step) = (FrameRegisters::current(claimed.scratch), g.tables(b.param(1)));
        let (base, detail, operand) = (
            step.load(field!(RuleStep, base)),
            step.load(field!(RuleStep, detail)),
            step.load_signed(field!(RuleStep, operand)),
        );
        b.ret_if(!frame.knows(base), LOST_REGISTER);
        let value = b.var(frame.cell(base) + operand);
        b.switch(step.load(field!(RuleStep, kind)), |kind| {
            kind.case(step::ADD, || {});
            kind.case(step::LOAD, || {
                value.set(memory.read_or_return(claimed, value.get(), UNREADABLE))
            });
            kind.case(step::PLT, || {
                b.if_((frame.get(g.config.arch.pc()) & PLT_MASK).lt(detail), || {
                    value.set(value - operand)
                })
            });
            kind.case(step::RUN, || {
                let start = claimed.scratch.load(field!(Scratch, mapping.table)) + operand;
                bytecode::begin(claimed.scratch, start, detail);
                b.ret(progress::INTERPRETING);
            });
            b.ret(LOST_REGISTER);
        });
        claimed.scratch.store(field!(Scratch, replay.value), value);
        b.ret(DONE);
    })
}
