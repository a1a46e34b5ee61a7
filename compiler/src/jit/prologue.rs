//! Finds a rule by following the code from its function's start. That serves where no path leads to
//! a return, as in an endless loop or an interpreter's handler. The start is only a guess.

use super::code::{CodeSource, LINE_BYTES, Window};
use super::paths::{Budget, End, Path, Paths};
use super::rule::JitRule;
use super::state::{State, Value};
use crate::Arch;
use crate::rule::Register;

/// A function's start is looked for this far back.
const MAX_FUNCTION_BYTES: u64 = 32 << 10;
/// The byte that many JITs fill the space between functions with, on any architecture.
const TRAP_FILLER: u8 = 0xcc;

/// An address at which a function may start.
#[derive(Clone, Copy)]
pub struct Start {
    pub address: u64,
    /// Whether it follows filler that traps, or is the first code of its mapping.
    pub is_likely: bool,
}

/// Returns the nearest address at or below `last` that follows padding, data or a return. The search
/// ends [`MAX_FUNCTION_BYTES`] below `pc`.
pub fn start_before(
    code: &mut dyn CodeSource,
    budget: &mut Budget,
    arch: Arch,
    pc: u64,
    last: u64,
) -> Option<Start> {
    let (mut window, step) = (Window::new(), 1 << arch.instruction_shift());
    let lowest = pc.saturating_sub(MAX_FUNCTION_BYTES).max(LINE_BYTES);
    for address in (lowest..=last & !(step - 1)).rev().step_by(step as usize) {
        if address.is_multiple_of(LINE_BYTES) {
            budget.0 = budget.0.checked_sub(4)?;
        }
        let Some((before, after)) = window.at(code, address - 4).split_first_chunk() else {
            match window.at(code, address) {
                [] => return None,
                _ if address.is_multiple_of(LINE_BYTES) => {
                    return Some(Start { address, is_likely: true });
                }
                _ => continue,
            }
        };
        if may_start(arch, address, *before, after) {
            let is_likely = before[3] == TRAP_FILLER && address.is_multiple_of(16);
            return Some(Start { address, is_likely });
        }
    }
    None
}

fn may_start(arch: Arch, address: u64, before: [u8; 4], after: &[u8]) -> bool {
    const NOP: u32 = 0xd503_201f;
    const RET: u32 = 0xd65f_03c0;
    let is_after_data = before == [0; 4] && address.is_multiple_of(8);
    match (arch, after) {
        (_, [] | [0, 0, ..] | [TRAP_FILLER, ..]) => false,
        (Arch::Aarch64, _) => {
            let word = u32::from_le_bytes(before);
            [0, RET].contains(&word)
                || before == [TRAP_FILLER; 4]
                || word == NOP && address.is_multiple_of(16)
        }
        (Arch::X86_64, _) => {
            // These are a push, `endbr64` and `sub rsp`.
            let is_prologue = matches!(
                after,
                [0x50..=0x57, ..]
                    | [0x41, 0x50..=0x57, ..]
                    | [0xf3, 0x0f, 0x1e, 0xfa, ..]
                    | [0x48, 0x81 | 0x83, 0xec, ..]
            );
            let is_aligned = address.is_multiple_of(16);
            match before[3] {
                // These are `ret`, `int3`, `hlt`, `nop`, and the end of a longer no-op.
                0xc3 | TRAP_FILLER => is_aligned || is_prologue,
                0xf4 | 0x90 => is_aligned,
                0 => is_after_data || is_aligned && is_prologue,
                _ => false,
            }
        }
    }
}

/// Returns the rule at `pc` and the path to it, if a function that starts at `start` gets there.
pub fn rule_from(
    code: &mut dyn CodeSource,
    budget: &mut Budget,
    arch: Arch,
    start: u64,
    pc: u64,
) -> Option<(JitRule, Path)> {
    let mut paths = Paths::new(Path::new(arch, start));
    loop {
        if let (path, End::Goal) = paths.next(code, budget, Some(pc))?
            && let Some(rule) = rule_of(&path.state)
        {
            return Some((rule, path));
        }
    }
}

/// Returns the rule for a state that is in terms of the registers at its function's entry.
fn rule_of(state: &State) -> Option<JitRule> {
    let arch = state.arch;
    let from_entry_sp = |value| match value {
        Value::Initial(base, offset) if base == arch.sp() => Some(offset),
        _ => None,
    };
    let stored_fp = state.stored_at(Value::Initial(arch.fp(), 0));
    let base = if stored_fp == Some(state.get(arch.fp())) { arch.fp() } else { arch.sp() };
    let depth = from_entry_sp(state.get(base))?.checked_neg().filter(|&depth| depth >= 0)?;
    let offset_of = |register: Register| {
        Some(from_entry_sp(state.stored_at(Value::Initial(register, 0))?)? + depth)
    };
    let mut rule = JitRule { base: base.0, sp_offset: depth, ..JitRule::with_flags(0) };
    match arch.link() {
        None if state.load(Value::Initial(arch.sp(), 0)) != Value::Saved(arch.sp(), 0) => {
            return None;
        }
        None => (rule.return_address, rule.sp_offset) = (depth, depth + 8),
        Some(link) if state.get(link) == Value::Initial(link, 0) && base == arch.sp() => {
            (rule.return_address, rule.flags) = (link.0.into(), JitRule::IN_REGISTER);
        }
        Some(link) => rule.return_address = offset_of(link)?,
    }
    for (place, &register) in rule.saved.iter_mut().zip(arch.callee_saved()) {
        *place = match state.get(register) {
            Value::Initial(same, 0) if same == register => JitRule::UNCHANGED,
            _ => offset_of(register).map_or(JitRule::LOST, JitRule::slot),
        };
    }
    Some(rule)
}
