//! The walk with all registers, which knows every kind of rule. It mirrors the compiler's
//! user-space walker check for check.
//!
//! It runs only when `walk` meets a frame that it can't take. It then catches up from where it
//! last stood, takes that frame, and hands back, so no frame is walked more than twice.

use ehbpf_compiler::ir::{Cond, Field, FuncId, Int, Ptr, field};
use ehbpf_compiler::layout::{
    FP_MASK, FP_SHIFT, FRAME_POINTER_CELLS, KIND_MASK, Kind, OPERAND_SHIFT, PRESERVED_CELLS,
    Record, SAVED, SAVED_LOST, SAVED_MASK, SIGNAL,
};
use ehbpf_compiler::{Incomplete, Register};

use crate::count::mix;
use crate::extended;
use crate::generator::{Cpu, Generator};
use crate::lookup::{NO_TABLE, is_bare};
use crate::memory::Memory;
use crate::scratch::{Cells, Scratch, progress};
use crate::x86_64::{FP, FRAME_EDGES, MAX_FRAME_POINTER_DISTANCE, PC, SP};

/// What a step, or a part of one, gives when the walk goes on. Else it gives how the walk ends.
pub const DONE: u32 = progress::REPLAYING;

pub const BAD_FRAME: u32 = Incomplete::BadFrame as u32;
pub const LOST_REGISTER: u32 = Incomplete::LostRegister as u32;
pub const UNREADABLE: u32 = Incomplete::UnreadableStack as u32;

/// The registers of a frame, each known or not.
#[derive(Clone, Copy)]
pub struct Frame<'f>(Ptr<'f>);

impl<'f> Frame<'f> {
    pub fn current(scratch: Ptr<'f>) -> Self {
        Self(scratch.at(field!(Scratch, replay.frame)))
    }

    pub fn caller(scratch: Ptr<'f>) -> Self {
        Self(scratch.at(field!(Scratch, replay.caller)))
    }

    pub fn copy_from(self, other: Self) {
        self.0.copy_from(other.0, Cells::USED_BYTES);
    }

    fn place(self, cell: Int<'f>) -> Ptr<'f> {
        self.0.element(field!(Cells, values[0]), cell & (field!(Cells, values).size / 8 - 1))
    }

    pub fn cell(self, cell: Int<'f>) -> Int<'f> {
        self.place(cell).load64(0)
    }

    pub fn knows(self, cell: Int<'f>) -> Cond {
        (self.0.load(field!(Cells, known)) >> cell).any_bits(1)
    }

    pub fn put(self, cell: Int<'f>, value: Int<'f>) {
        self.place(cell).store64(0, value);
        self.0.store(
            field!(Cells, known),
            self.0.load(field!(Cells, known)) | self.0.builder().int(1) << cell,
        );
    }

    pub fn keep_only(self, cells: Int<'f>) {
        self.0.store(field!(Cells, known), self.0.load(field!(Cells, known)) & cells);
    }

    fn number(self, register: Register) -> Int<'f> {
        self.0.builder().int(register.0)
    }

    pub fn get(self, register: Register) -> Int<'f> {
        self.cell(self.number(register))
    }

    pub fn has(self, register: Register) -> Cond {
        self.knows(self.number(register))
    }

    pub fn set(self, register: Register, value: Int<'f>) {
        self.put(self.number(register), value);
    }

    pub fn lose(self, cell: Int<'f>) {
        self.keep_only(!(self.0.builder().int(1) << cell));
    }

    /// Becomes its own caller, with the registers that a call preserves.
    fn leave(self, pc: Int<'f>, sp: Int<'f>) {
        self.keep_only(self.0.builder().int(PRESERVED_CELLS));
        self.set(PC, pc);
        self.set(SP, sp);
    }
}

/// Each is a function of a slot, and gives the walk's progress.
pub struct Replay {
    /// Takes one frame, or begins on its extended rule.
    pub frame: FuncId,
    /// Takes one step of that rule, or ends it.
    pub step: FuncId,
    /// Runs one instruction of a step's bytecode.
    pub instruction: FuncId,
}

impl Replay {
    pub fn define(
        g: &Generator<'_>,
        memory: Memory,
        find_rule: FuncId,
        real_return: FuncId,
    ) -> Self {
        let (step, instruction) = extended::define(g, memory);
        Self { frame: define_frame(g, memory, find_rule, real_return), step, instruction }
    }
}

fn define_frame(
    g: &Generator<'_>,
    memory: Memory,
    find_rule: FuncId,
    real_return: FuncId,
) -> FuncId {
    let simple = define_simple(g, memory);
    let frame_pointer = define_frame_pointer(g, memory);
    g.on_cpu("replay", 0, |b, Cpu { slot, scratch }| {
        let load = |field: Field| scratch.load(field);
        let (frame, depth, exact) = (
            Frame::current(scratch),
            load(field!(Scratch, replay.depth)),
            load(field!(Scratch, replay.exact)),
        );
        b.ret_if(depth.ge(g.config.max_depth), Incomplete::TooDeep as u32);
        let address = b.var(frame.get(PC) - 1 + exact);
        let word = b.call(find_rule, (slot, address));
        b.if_(is_bare(word), || {
            let real = b.call(real_return, (frame.get(PC), frame.get(SP)));
            b.if_(real.ne(frame.get(PC)), || {
                frame.set(PC, real);
                scratch.store(field!(Scratch, replay.exact), 0);
                b.ret(progress::REPLAYING);
            });
        });
        let (kind, operand) = (word & KIND_MASK, word >> OPERAND_SHIFT);
        let record = load(field!(Scratch, code.table)) + operand;

        // Nothing called a signal's trampoline, so the byte before it has another name.
        b.if_(kind.eq(Kind::Extended as u8).and(is_signal(g, record)), || {
            address.set(frame.get(PC))
        });
        let is_garbage =
            kind.eq(NO_TABLE).and(operand.eq(Incomplete::UnknownMapping as u8)).and(exact.eq(0));
        b.ret_if(is_garbage, operand);
        b.if_(depth.eq(load(field!(Scratch, walk.depth))), || {
            keep_frame(g, scratch, address.get())
        });

        let result = b.var(Incomplete::UnsupportedCfi as u32);
        b.switch(kind, |rule| {
            rule.when(kind.eq(Kind::Sp as u8).or(kind.eq(Kind::Fp as u8)), || {
                result.set(b.call(simple, (slot, word)))
            });
            rule.case(Kind::FramePointer as u8, || result.set(b.call(frame_pointer, (slot,))));
            rule.case(Kind::Extended as u8, || b.ret(extended::begin(scratch, record)));
            rule.case(Kind::Outermost as u8, || result.set(progress::WHOLE));
            rule.case(Kind::NoCfi as u8, || result.set(Incomplete::NoCfi as u32));
            rule.case(NO_TABLE, || result.set(operand));
        });
        b.ret_if(result.ne(DONE), result);
        b.ret(go_on(scratch, b.int(0)));
    })
}

pub fn is_signal(g: &Generator<'_>, record: Int<'_>) -> Cond {
    g.tables(record).load(field!(Record, flags)).any_bits(SIGNAL)
}

/// Adds a frame to the walk's. If it is one too many, the function returns that.
pub fn keep_frame<'f>(g: &Generator<'_>, scratch: Ptr<'f>, address: Int<'f>) {
    let (depth, hash) = (scratch.load(field!(Scratch, walk.depth)), field!(Scratch, walk.hash));
    scratch.builder().ret_if(depth.ge(g.config.max_depth).unlikely(), Incomplete::TooDeep as u32);
    scratch.element(field!(Scratch, frames[0]), depth).store64(0, address);
    scratch.store(hash, mix(scratch.load(hash), address));
    scratch.store(field!(Scratch, walk.depth), depth + 1);
}

/// The frame has become its caller, whose pc is `exact` (1) or a return address (0). Once the
/// replay has caught up, the common path takes over again.
pub fn go_on<'f>(scratch: Ptr<'f>, exact: Int<'f>) -> Int<'f> {
    let (b, frame) = (scratch.builder(), Frame::current(scratch));
    let (depth, progress) =
        (scratch.load(field!(Scratch, replay.depth)) + 1, b.var(progress::REPLAYING));
    scratch.store(field!(Scratch, replay.exact), exact);
    scratch.store(field!(Scratch, replay.depth), depth);
    b.if_(depth.eq(scratch.load(field!(Scratch, walk.depth))).and(frame.has(FP)), || {
        scratch.store(field!(Scratch, walk.address), frame.get(PC) - 1 + exact);
        scratch.store(field!(Scratch, walk.sp), frame.get(SP));
        scratch.store(field!(Scratch, walk.fp), frame.get(FP));
        progress.set(progress::WALKING);
    });
    progress.get()
}

/// `(slot, word)`
fn define_simple(g: &Generator<'_>, memory: Memory) -> FuncId {
    g.on_cpu("simple_step", 1, |b, cpu| {
        let (frame, word) = (Frame::current(cpu.scratch), b.param(1));
        let base = b.var(frame.get(SP));
        b.if_((word & KIND_MASK).eq(Kind::Fp as u8), || {
            b.ret_if(!frame.has(FP), LOST_REGISTER);
            base.set(frame.get(FP));
        });
        let cfa = base + (word >> OPERAND_SHIFT);
        b.ret_if(cfa.le(frame.get(SP)), BAD_FRAME);
        // The window reaches upward, so the return address comes last.
        for (register, shift) in SAVED.into_iter().rev() {
            let field = word >> shift & SAVED_MASK;
            b.if_(field.ne(0), || frame.lose(b.int(register.0)));
            b.if_(field.ne(0).and(field.ne(SAVED_LOST)), || {
                b.if_(memory.try_read(cpu, cfa - field * 8).eq(0), || {
                    frame.set(register, cpu.scratch.load(field!(Scratch, replay.value)))
                });
            });
        }
        let field = word >> FP_SHIFT & FP_MASK;
        b.if_(field.ne(0), || frame.set(FP, memory.read_or(cpu, cfa - field * 8, UNREADABLE)));
        let pc = memory.read_or(cpu, cfa - 8, UNREADABLE);
        b.ret_if(pc.eq(0), BAD_FRAME);
        frame.leave(pc, cfa);
        b.ret(DONE);
    })
}

/// `(slot)`
fn define_frame_pointer(g: &Generator<'_>, memory: Memory) -> FuncId {
    g.on_cpu("frame_pointer_step", 0, |b, cpu| {
        let (frame, cfa) = (Frame::current(cpu.scratch), b.var(0));
        cpu.scratch.store(field!(Scratch, walk.has_jit_frames), 1);
        b.block(|found| {
            b.if_(cpu.scratch.load(field!(Scratch, replay.exact)).ne(0), || {
                b.if_(memory.try_read(cpu, frame.get(PC)).eq(0), || {
                    let code = cpu.scratch.load(field!(Scratch, replay.value));
                    for edge in FRAME_EDGES {
                        b.if_((code & edge.mask).eq(edge.bytes), || {
                            cfa.set(frame.get(SP) + edge.cfa_offset);
                            found.break_();
                        });
                    }
                });
            });
            b.ret_if(!frame.has(FP), LOST_REGISTER);
            let base = frame.get(FP);
            let is_far = (base - frame.get(SP)).gt(MAX_FRAME_POINTER_DISTANCE);
            b.ret_if(base.any_bits(7).or(is_far), Incomplete::NoFramePointer as u32);
            frame.set(FP, memory.read_or(cpu, base, UNREADABLE));
            cfa.set(base + 16);
        });
        let pc = memory.read_or(cpu, cfa - 8, UNREADABLE);
        b.ret_if(pc.eq(0), BAD_FRAME);
        frame.keep_only(b.int(FRAME_POINTER_CELLS));
        frame.leave(pc, cfa.get());
        b.ret(DONE);
    })
}
