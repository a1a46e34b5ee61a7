//! Checks a walked stack against the machine code.
//!
//! A walk trusts its rules, so a wrong rule gives a wrong caller. The code is an independent
//! witness: a return address follows a call, and a direct call leads to the callee. Only a step that
//! is impossible is refused. `docs/internals/proof.md` lists the exceptions.

mod aarch64;
mod audit;
mod functions;
mod instruction;
mod machine_code;
mod reach;
mod x86_64;

pub use machine_code::MachineCode;

use crate::expression::Op;
use crate::rule::{Cfa, Frame, RegisterRule, Rule};
use crate::table::Table;
use crate::walk::{FrameAddress, Incomplete, Stack};
use instruction::CallSite;

/// A binary as it is mapped into a process.
#[derive(Clone, Copy)]
pub struct Witness<'a> {
    /// The binary's code.
    pub code: &'a MachineCode,
    /// The table that the stack was walked by.
    pub table: &'a Table,
    /// The load bias: a runtime address minus its ELF address, wrapping.
    pub bias: u64,
}

/// Finds the first step from a frame to its caller that the machine code rules out, and returns how
/// many frames come before that caller. `frames` is innermost first.
///
/// `witness_at` returns the binary at an address. A step into any other code is accepted. `read`
/// returns the eight bytes at an address of the process. It is called only before a step is refused,
/// to see whether the process has patched its code, and may return `None`.
pub fn first_impossible_caller<'a>(
    frames: impl IntoIterator<Item = FrameAddress>,
    mut read: impl FnMut(u64) -> Option<u64>,
    mut witness_at: impl FnMut(u64) -> Option<Witness<'a>>,
) -> Option<usize> {
    let mut frames = frames.into_iter();
    let mut callee = frames.next()?;
    let mut callee_witness = witness_at(callee.lookup_address());
    for (index, frame) in (1..).zip(frames) {
        let (address, caller) = (callee.lookup_address(), witness_at(frame.lookup_address()));
        let evidence = match (frame, caller) {
            (FrameAddress::Return(to), Some(caller)) => caller.call_evidence(to, address),
            _ => CallEvidence::None,
        };
        let is_refused = match (&evidence, frame, caller) {
            (CallEvidence::Against(objection), FrameAddress::Return(to), Some(caller)) => {
                !caller.is_entered_without_a_call(frame.lookup_address())
                    && !callee_witness.is_some_and(|witness| witness.excuses(address, objection))
                    && !caller.is_patched(to, objection, &mut read)
            }
            _ => false,
        };
        if is_refused
            || callee_witness.is_some_and(|it| it.has_wrong_rule(callee, frame, &evidence))
        {
            return Some(index);
        }
        (callee, callee_witness) = (frame, caller);
    }
    None
}

impl Stack<'_> {
    /// Returns this stack, cut before its first impossible caller and marked if it has one. See
    /// [`first_impossible_caller`] for the arguments.
    #[must_use]
    pub fn proved<'a>(
        self,
        read: impl FnMut(u64) -> Option<u64>,
        witness_at: impl FnMut(u64) -> Option<Witness<'a>>,
    ) -> Self {
        match first_impossible_caller(self.frames.iter().copied(), read, witness_at) {
            Some(kept) => {
                Self { frames: &self.frames[..kept], outcome: Incomplete::ImpossibleCaller.into() }
            }
            None => self,
        }
    }
}

/// Returns whether `bytes`, which end at the address `end`, end in a call.
pub(crate) fn is_after_call(arch: crate::Arch, bytes: &[u8], end: u64) -> bool {
    instruction::call_before(arch, bytes, end) != CallSite::None
}

/// What the caller's code says of a step.
enum CallEvidence {
    /// Its call goes straight to the callee's function.
    Direct,
    None,
    Against(Objection),
}

/// What the caller's code has against a step.
enum Objection {
    /// The return address follows no call.
    NoCall,
    /// The call leads only to the code that starts at these ELF addresses, and the callee is not in
    /// that code.
    OtherTarget(Vec<u64>),
}

impl Witness<'_> {
    fn call_evidence(&self, return_address: u64, callee: u64) -> CallEvidence {
        let [return_address, callee] = [return_address, callee].map(|it| self.elf_address(it));
        let mut verdicts = self.code.verdicts();
        match verdicts.call_before(self.code, return_address) {
            CallSite::None => CallEvidence::Against(Objection::NoCall),
            CallSite::ToAnywhere => CallEvidence::None,
            CallSite::To { function, .. } if function.contains(&callee) => CallEvidence::Direct,
            CallSite::To { target, .. } => match verdicts.reach.misses(self.code, target, callee) {
                Some(starts) => CallEvidence::Against(Objection::OtherTarget(starts)),
                None => CallEvidence::None,
            },
        }
    }

    /// Returns whether a frame's own code contradicts its rule.
    fn has_wrong_rule(
        &self,
        frame: FrameAddress,
        caller: FrameAddress,
        evidence: &CallEvidence,
    ) -> bool {
        let frame = match frame {
            FrameAddress::Pc(pc) => FrameAddress::Pc(self.elf_address(pc)),
            FrameAddress::Return(pc) => FrameAddress::Return(self.elf_address(pc)),
        };
        let audits = &mut self.code.verdicts().audits;
        if !matches!(evidence, CallEvidence::Direct) {
            audits.look_at(self.code, self.table, frame, caller.lookup_address());
        }
        audits.is_wrong(self.table, frame.lookup_address())
    }

    /// Returns whether the code at `address` is a signal trampoline, the root of a stack or a JIT's. The
    /// kernel or a runtime writes such a return address by hand.
    fn is_entered_without_a_call(&self, address: u64) -> bool {
        // A root that follows another function's `ret` shares a rule with it, which tests the pc.
        let may_be_root =
            |cfa: &Cfa| matches!(cfa, Cfa::Expression(it) if it.0.contains(&Op::Outermost));
        self.table.lookup(self.elf_address(address)).is_some_and(|rule| {
            rule.is_outermost()
                || rule == Rule::FramePointer
                || matches!(rule, Rule::Frame(it) if it.signal || may_be_root(&it.cfa))
        })
    }

    /// Returns whether the callee is of a kind that its caller need not have called.
    fn excuses(&self, callee: u64, objection: &Objection) -> bool {
        let (callee, arch) = (self.elf_address(callee), self.table.arch());
        let Some(Rule::Frame(frame)) = self.table.lookup(callee) else { return false };
        if frame.signal || frame.switches_stack {
            return true;
        }
        // `longjmp` and its like give their destination as their caller.
        let is_plain = |frame: &Frame| match frame.return_address {
            RegisterRule::AtCfa(_) => frame.register(arch.sp()).is_none(),
            RegisterRule::Register(holder) => Some(holder) == arch.link(),
            _ => false,
        };
        // Code that starts inside a frame is a part of another function. If it holds landing pads,
        // no jump need lead to it.
        let is_part = || {
            let start = self.code.function_at(callee).map(|function| function.start);
            let entry: Cfa = Frame::at_entry(arch).cfa;
            matches!(start.and_then(|it| self.table.lookup(it)), Some(Rule::Frame(it)) if it.cfa != entry)
        };
        matches!(objection, Objection::OtherTarget(_)) && (!is_plain(&frame) || is_part())
    }

    /// Returns whether the process's code differs from the file's, at the call or at the start of a
    /// function that it leads to. Those are the places that tracers and live patches write to.
    fn is_patched(
        &self,
        return_address: u64,
        objection: &Objection,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> bool {
        let starts = match objection {
            Objection::NoCall => &[][..],
            Objection::OtherTarget(starts) => starts,
        };
        let prologues = starts.iter().flat_map(|&start| [start, start + 8]);
        let call = self.elf_address(return_address).wrapping_sub(8);
        prologues.chain([call]).any(|address| {
            let live = read(address.wrapping_add(self.bias));
            live.zip(self.code.word_at(address)).is_some_and(|(live, stored)| live != stored)
        })
    }

    fn elf_address(&self, address: u64) -> u64 {
        address.wrapping_sub(self.bias)
    }
}
