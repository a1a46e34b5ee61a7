//! The slow path of a walk, which tracks all registers and handles every kind of rule. It mirrors
//! the compiler's user-space walker check for check.
//!
//! It runs only when the fast path meets a frame that it can't unwind. It then replays the frames
//! since it last ran, unwinds that frame, and hands back, so no frame is walked more than twice.

use ehbpf_compiler::arch::MIN_STACK_BYTES;
use ehbpf_compiler::layout::{KIND_MASK, OPERAND_SHIFT, Record, RuleKind, SIGNAL};
use ehbpf_compiler::{Arch, Incomplete, Register};
use ehbpf_ir::{Cond, Field, FuncId, Int, Ptr, Var, field};

use crate::generator::scratch::{RegisterFile, Scratch, progress};
use crate::generator::{Generator, ScratchSlot};
use crate::record::count::mix;
use crate::walk::extended;
use crate::walk::frame_pointer::{self, recover_sp};
use crate::walk::lookup::NO_TABLE;
use crate::walk::memory::StackReader;
use crate::walk::simple::{FrameRecord, for_each_saved, is_in_link};
use crate::walk::uprobes::define_real_return;
use crate::walk::{guess, jit};

/// A step, or a part of one, returns this on success. Any other result says how the walk ends.
pub const DONE: u32 = progress::REPLAYING;

pub const BAD_FRAME: u32 = Incomplete::BadFrame as u32;
pub const LOST_REGISTER: u32 = Incomplete::LostRegister as u32;
pub const UNREADABLE: u32 = Incomplete::UnreadableStack as u32;

/// A pointer to one frame's registers, each of which is either known or unknown.
#[derive(Clone, Copy)]
pub struct FrameRegisters<'f>(Ptr<'f>);

impl<'f> FrameRegisters<'f> {
    pub fn current(scratch: Ptr<'f>) -> Self {
        Self(scratch.at(field!(Scratch, replay.frame)))
    }

    pub fn caller(scratch: Ptr<'f>) -> Self {
        Self(scratch.at(field!(Scratch, replay.caller)))
    }

    pub fn copy_from(self, arch: Arch, other: Self) {
        self.0.copy_from(other.0, field!(RegisterFile, values[arch.cells()]).offset);
    }

    fn place(self, cell: Int<'f>) -> Ptr<'f> {
        self.0.element(
            field!(RegisterFile, values[0]),
            cell & (field!(RegisterFile, values).size / 8 - 1),
        )
    }

    pub fn cell(self, cell: Int<'f>) -> Int<'f> {
        self.place(cell).load64(0)
    }

    pub fn knows(self, cell: Int<'f>) -> Cond {
        (self.0.load(field!(RegisterFile, known)) >> cell).any_bits(1)
    }

    pub fn put(self, cell: Int<'f>, value: Int<'f>) {
        self.place(cell).store64(0, value);
        self.0.store(
            field!(RegisterFile, known),
            self.0.load(field!(RegisterFile, known)) | self.0.builder().int(1) << cell,
        );
    }

    pub fn keep_only(self, cells: Int<'f>) {
        self.0.store(field!(RegisterFile, known), self.0.load(field!(RegisterFile, known)) & cells);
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

    /// Replaces these registers with the caller's, keeping only those that a call preserves. Emits
    /// a return of `BAD_FRAME` if `pc` is 0.
    pub fn leave(self, g: &Generator<'_>, pc: Int<'f>, sp: Int<'f>) {
        let (b, arch, pc) = (pc.builder(), g.config.arch, g.stripped(pc));
        b.ret_if(pc.eq(0), BAD_FRAME);
        self.keep_only(b.int(arch.preserved_cells()));
        self.set(arch.pc(), pc);
        self.set(arch.sp(), sp);
    }
}

/// The BPF functions of the slow path. Each takes a slot and returns the walk's `progress`.
pub struct ReplayFunctions {
    /// Unwinds one frame, or starts its extended rule.
    pub frame: FuncId,
    /// Runs one step of an extended rule, or finishes the rule.
    pub step: FuncId,
    /// Runs one instruction of a step's bytecode.
    pub instruction: FuncId,
}

impl ReplayFunctions {
    pub fn define(g: &Generator<'_>, memory: StackReader, find_rule: FuncId) -> Self {
        let (step, instruction) = extended::define(g, memory);
        Self { frame: define_frame(g, memory, find_rule), step, instruction }
    }
}

fn define_frame(g: &Generator<'_>, memory: StackReader, find_rule: FuncId) -> FuncId {
    let arch = g.config.arch;
    let (simple, real_return) = (define_simple(g, memory), define_real_return(g, "real_return"));
    // An embedder's walk sends no snapshots, so nothing would teach it rules for JIT code.
    let jit_step = match g.trigger {
        Some(_) => jit::define_step(g, memory),
        None => frame_pointer::define(g, memory),
    };
    g.slot_function("replay", 0, |b, ScratchSlot { slot, scratch }| {
        let load = |field: Field| scratch.load(field);
        let (frame, depth, exact) = (
            FrameRegisters::current(scratch),
            load(field!(Scratch, replay.depth)),
            load(field!(Scratch, replay.exact)),
        );
        b.ret_if(depth.ge(g.config.max_depth), Incomplete::TooDeep as u32);
        let address = b.var(frame.get(arch.pc()) - 1 + exact);
        let word = b.call(find_rule, (slot, address, 0));
        b.if_(lacks_cfi(word), || {
            let real = b.call(real_return, (frame.get(arch.pc()), frame.get(arch.sp())));
            b.if_(real.ne(frame.get(arch.pc())), || {
                frame.set(arch.pc(), real);
                scratch.store(field!(Scratch, replay.exact), 0);
                b.ret(progress::REPLAYING);
            });
        });
        let (kind, operand) = (word & KIND_MASK, word >> OPERAND_SHIFT);
        let record = load(field!(Scratch, mapping.table)) + operand;

        // A signal trampoline's frame keeps its exact pc. Nothing called it, so the byte before
        // belongs to another function.
        b.if_(kind.eq(RuleKind::Extended as u8).and(is_signal(g, record)), || {
            address.set(frame.get(arch.pc()))
        });
        let is_garbage =
            kind.eq(NO_TABLE).and(operand.eq(Incomplete::UnknownMapping as u8)).and(exact.eq(0));
        b.ret_if(is_garbage, operand);
        b.if_(depth.eq(load(field!(Scratch, walk.depth))), || {
            push_frame(g, scratch, address.get(), frame.get(arch.sp()))
        });

        let result = b.var(Incomplete::UnsupportedCfi as u32);
        b.switch(kind, |rule| {
            rule.when(kind.eq(RuleKind::Sp as u8).or(kind.eq(RuleKind::Fp as u8)), || {
                result.set(b.call(simple, (slot, word)))
            });
            rule.case(RuleKind::FramePointer as u8, || result.set(b.call(jit_step, (slot,))));
            rule.case(RuleKind::Extended as u8, || b.ret(extended::begin(arch, scratch, record)));
            rule.case(RuleKind::Outermost as u8, || result.set(progress::WHOLE));
            rule.case(RuleKind::NoCfi as u8, || result.set(Incomplete::NoCfi as u32));
            rule.case(RuleKind::Pending as u8, || result.set(Incomplete::NotReady as u32));
            rule.case(NO_TABLE, || result.set(operand));
        });
        b.ret_if(result.ne(DONE), result);
        let next = advance_replay(arch, scratch, b.int(0));
        // JIT code is mostly called by more of it, which the fast path can leave only by guessing.
        b.if_(kind.eq(RuleKind::FramePointer as u8), || match g.config.follows_chains() {
            true => b.ret_if(!guess::is_allowed(g, scratch), progress::REPLAYING),
            false => b.ret(progress::REPLAYING),
        });
        b.ret(next);
    })
}

pub fn is_signal(g: &Generator<'_>, record: Int<'_>) -> Cond {
    g.tables(record).load(field!(Record, flags)).any_bits(SIGNAL)
}

/// Stores a frame at its place in `Scratch::frames`. A runtime's frames are paired with native ones by
/// their stack pointers, which go `max_depth` words further on.
pub fn store_frame<'f>(g: &Generator<'_>, place: Ptr<'f>, address: Int<'f>, sp: Int<'f>) {
    place.store64(0, address);
    if g.config.reads_runtimes {
        place.store64(8 * g.config.max_depth, sp);
    }
}

/// Appends a frame to the stack. Emits a return of `TooDeep` if the stack is full.
pub fn push_frame<'f>(g: &Generator<'_>, scratch: Ptr<'f>, address: Int<'f>, sp: Int<'f>) {
    let (depth, hash) = (scratch.load(field!(Scratch, walk.depth)), field!(Scratch, walk.hash));
    scratch.builder().ret_if(depth.ge(g.config.max_depth).unlikely(), Incomplete::TooDeep as u32);
    store_frame(g, scratch.element(field!(Scratch, frames[0]), depth), address, sp);
    scratch.store(hash, mix(scratch.load(hash), address));
    scratch.store(field!(Scratch, walk.depth), depth + 1);
}

/// Advances the replay once the registers are the caller's. `exact` is 1 if their pc is exact, or 0
/// if it is a return address. Returns the walk's `progress`: once the replay has caught up, the
/// fast path takes over again.
pub fn advance_replay<'f>(arch: Arch, scratch: Ptr<'f>, exact: Int<'f>) -> Int<'f> {
    let (b, frame) = (scratch.builder(), FrameRegisters::current(scratch));
    let (depth, progress) =
        (scratch.load(field!(Scratch, replay.depth)) + 1, b.var(progress::REPLAYING));
    scratch.store(field!(Scratch, replay.exact), exact);
    scratch.store(field!(Scratch, replay.depth), depth);
    b.if_(
        depth
            .eq(scratch.load(field!(Scratch, walk.depth)))
            .and(frame.has(arch.fp()))
            .and(frame.has(arch.sp())),
        || {
            scratch.store(field!(Scratch, walk.address), frame.get(arch.pc()) - 1 + exact);
            scratch.store(field!(Scratch, walk.sp), frame.get(arch.sp()));
            scratch.store(field!(Scratch, walk.fp), frame.get(arch.fp()));
            scratch.store(field!(Scratch, walk.interrupted), depth * exact);
            progress.set(progress::WALKING);
        },
    );
    progress.get()
}

/// Records a step from `old` to a stack pointer that is no higher. Emits a return of `BAD_FRAME` if
/// that can't be on another stack, or if the walk has been there before. The fast path and the
/// chunks take such a step only by a rule that may switch stacks, which needs no check.
pub fn descend_or_return<'f>(scratch: Ptr<'f>, old: Int<'f>, new: Int<'f>) {
    let (descents, landmark) = (field!(Scratch, replay.descents), field!(Scratch, replay.landmark));
    let (b, earlier) = (scratch.builder(), scratch.load(descents));
    b.ret_if((old - new).lt(MIN_STACK_BYTES).or(new.eq(scratch.load(landmark))), BAD_FRAME);
    scratch.store(descents, earlier + 1);
    b.if_((earlier & (earlier + 1)).eq(0), || scratch.store(landmark, new));
}

/// Defines `simple_step(slot, word)`, which applies an sp- or fp-based rule to all registers.
fn define_simple(g: &Generator<'_>, memory: StackReader) -> FuncId {
    let arch = g.config.arch;
    g.slot_function("simple_step", 1, |b, claimed| {
        let (frame, word) = (FrameRegisters::current(claimed.scratch), b.param(1));
        let base = b.var(frame.get(arch.sp()));
        b.if_else(
            (word & KIND_MASK).eq(RuleKind::Fp as u8),
            || {
                b.ret_if(!frame.has(arch.fp()), LOST_REGISTER);
                base.set(frame.get(arch.fp()));
            },
            || {
                b.if_(!frame.has(arch.sp()), || match arch.link() {
                    Some(_) => base.set(recover_sp(g, frame, word)),
                    None => b.ret(Incomplete::NoFramePointer as u32),
                });
            },
        );
        let cfa = g.untagged(base + (word >> OPERAND_SHIFT));
        let sp = frame.get(arch.sp());
        let descends = match arch.link() {
            None => cfa.le(sp),
            Some(_) => cfa.lt(sp).or(cfa.eq(sp).and(!is_in_link(word))),
        };
        b.if_(descends.unlikely(), || {
            b.ret_if((word & KIND_MASK).eq(RuleKind::Sp as u8), BAD_FRAME);
            descend_or_return(claimed.scratch, sp, cfa);
        });
        if let Some(link) = arch.link() {
            b.ret_if(is_in_link(word).and(!frame.has(link)), LOST_REGISTER);
        }
        for_each_saved(arch, word, cfa, |_, register, place| {
            frame.lose(b.int(register.0));
            b.if_(memory.try_read(claimed, place).eq(0), || {
                frame.set(register, claimed.scratch.load(field!(Scratch, replay.value)))
            });
        });
        let pc = read_frame_record_or_return(g, memory, claimed, word, cfa, UNREADABLE, |fp| {
            frame.set(arch.fp(), fp)
        });
        if let Some(link) = arch.link() {
            b.if_(is_in_link(word), || pc.set(frame.get(link)));
        }
        frame.leave(g, pc.get(), cfa);
        b.ret(DONE);
    })
}

/// Reads the saved frame pointer and return address. Calls `set_fp` with the caller's fp if the
/// rule saved it, and returns the unstripped return address, or 0 if that is in the link register.
/// Emits a return of `failure` if a read fails.
pub fn read_frame_record_or_return<'f>(
    g: &Generator<'_>,
    memory: StackReader,
    claimed: ScratchSlot<'f>,
    word: Int<'f>,
    cfa: Int<'f>,
    failure: u32,
    set_fp: impl FnOnce(Int<'f>),
) -> Var<'f> {
    let (b, arch) = (word.builder(), g.config.arch);
    let pair = FrameRecord::of(arch, word, word >> OPERAND_SHIFT);
    let end = pair.end(arch, cfa);
    // The stack window extends upward, so read the lower address first.
    b.if_(pair.fp_depth.ne(0), || {
        set_fp(memory.read_or_return(claimed, end - pair.fp_depth, failure))
    });
    let pc = b.var(0);
    let read = || pc.set(memory.read_or_return(claimed, end - 8, failure));
    if arch.link().is_some() {
        b.if_(!is_in_link(word), read)
    } else {
        read()
    }
    pc
}

/// Returns whether no CFI covers the address. That is the case for the byte before the uretprobe
/// trampoline, which is at the start of a page that the kernel maps.
fn lacks_cfi(word: Int<'_>) -> Cond {
    let kind = word & KIND_MASK;
    kind.eq(NO_TABLE).or(kind.eq(RuleKind::NoCfi as u8)).or(kind.eq(RuleKind::FramePointer as u8))
}
