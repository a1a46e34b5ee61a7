//! What a language runtime that knows its own frames needs from the analysis.

use super::paths::{Budget, End, Path, Paths};
use super::state::Value;
use super::{
    CodeSource, Guard, GuardedRule, JitCode, JitRule, LINE_BYTES, Line, epilogue, prologue,
};
use crate::{Arch, FrameAddress, Register};

/// A prologue with its checks has fewer instructions than this.
const MAX_PROLOGUE: u64 = 256;
/// An adapter moves at most 255 arguments, and its branches lead to routines that save every register.
const MAX_ADAPTER: u64 = 1024;

/// A rule that a runtime has given for a frame.
pub enum RuntimeRule {
    /// BPF finds this rule by itself.
    ForThisWalk(JitRule),
    /// BPF is to use this rule at the frame's address, while these lines of code stay the same.
    ForAddress(JitRule, Vec<u64>),
    /// The machine code must give the rule, and the frame pointer is a caller's.
    NotByFramePointer,
}

/// Returns the rule at `pc` and the lines that it depends on, in a function that begins at `start`.
pub fn rule_in_prologue(
    arch: Arch,
    start: u64,
    pc: u64,
    code: &mut dyn CodeSource,
) -> Option<(JitRule, Vec<u64>)> {
    let (rule, path) = prologue::rule_from(code, &mut Budget(MAX_PROLOGUE), arch, start, pc)?;
    Some((rule, path.deciding_lines().to_vec()))
}

/// Returns the same, if a return follows `pc` within `limit` instructions and with no call between.
pub fn rule_in_epilogue(
    arch: Arch,
    pc: u64,
    code: &mut dyn CodeSource,
    limit: u64,
) -> Option<(JitRule, Vec<u64>)> {
    let code = &mut Nearby { code, first_line: pc & !(LINE_BYTES - 1) };
    let mut start = Path::new(arch, pc);
    start.ignores_callees = true;
    let (mut paths, mut budget) = (Paths::new(start), Budget(limit));
    loop {
        let (path, end) =
            paths.next(code, &mut budget, None).filter(|(path, _)| path.calls == 0)?;
        if let End::Return(_) = end {
            return Some((epilogue::rule_at_start(&path, end)?, path.deciding_lines().to_vec()));
        }
    }
}

/// Returns the same, in an adapter that moves its caller's arguments and then jumps to the callee. It
/// hands on the caller's stack pointer in `holder`. If it has put that there already, the rule's is inexact.
pub fn rule_in_adapter(
    arch: Arch,
    pc: u64,
    holder: Register,
    code: &mut dyn CodeSource,
) -> Option<(JitRule, Vec<u64>)> {
    let (mut paths, mut budget) = (Paths::new(Path::new(arch, pc)), Budget(MAX_ADAPTER));
    let (path, End::Jump(_)) =
        paths.next(code, &mut budget, None).filter(|(path, _)| path.calls == 0)?
    else {
        return None;
    };
    let mut rule =
        JitRule { base: arch.sp().0, saved: [JitRule::UNCHANGED; _], ..JitRule::with_flags(0) };
    match path.state.return_address() {
        Value::Saved(base, offset @ 0..) if base == arch.sp() => rule.return_address = offset,
        Value::Initial(register, 0) if register < arch.pc() && register != arch.sp() => {
            (rule.return_address, rule.flags) = (register.0.into(), JitRule::IN_REGISTER)
        }
        _ => return None,
    }
    match path.state.get(holder) {
        Value::Initial(base, offset @ 0..) if base == arch.sp() => rule.sp_offset = offset,
        Value::Initial(same, 0) if same == holder => rule.flags |= JitRule::INEXACT,
        _ => return None,
    }
    Some((rule, path.deciding_lines().to_vec()))
}

/// Two lines of code. A branch in an epilogue may lead to a long routine, which would use up the limit
/// before the return is reached.
struct Nearby<'a> {
    code: &'a mut dyn CodeSource,
    first_line: u64,
}

impl CodeSource for Nearby<'_> {
    fn is_code(&mut self, address: u64) -> bool {
        self.code.is_code(address)
    }

    fn line(&mut self, address: u64) -> Option<Line> {
        (address.wrapping_sub(self.first_line) <= LINE_BYTES).then(|| self.code.line(address))?
    }
}

impl JitCode {
    /// Has BPF use a rule that a runtime has given.
    pub fn publish(
        &mut self,
        frame: FrameAddress,
        rule: JitRule,
        lines: &[u64],
        code: &mut dyn CodeSource,
    ) {
        let (FrameAddress::Pc(pc) | FrameAddress::Return(pc)) = frame;
        let address = frame.lookup_address();
        let guarded = |guard| GuardedRule { address, rule, guard, overrides_guess: true };
        self.used_rules.extend(Guard::new(code, pc, lines).map(guarded));
    }
}
