//! Finds a rule by following the code forward to a return. What it pops on the way is the frame, so
//! the function's start needn't be known.

use super::paths::{End, Path};
use super::rule::JitRule;
use super::state::{State, Value};

/// Returns the rule at the start of a path, if the path ends by leaving its function.
pub fn rule_at_start(path: &Path, end: End) -> Option<JitRule> {
    let (state, arch) = (&path.state, path.state.arch);
    let top = state.return_address();
    // An adapter copies its return address when it moves the arguments.
    let is_carried = path.last_call.is_none()
        && top == Value::Saved(arch.sp(), 0)
        && state.stored_at(top) == Some(state.sp());
    match end {
        End::Return(target) => rule_of(path, state, target),
        End::Jump(target) if is_return(state, target) => rule_of(path, state, target),
        // Any other jump may be within the function, unless its frame record has been popped.
        End::Jump(_) if is_carried || is_above_saved_fp(state, top) => {
            let mut state = state.clone();
            if arch.link().is_none() {
                state.pop();
            }
            rule_of(path, &state, top)
        }
        End::Jump(_) | End::Goal => None,
    }
}

/// Returns the rule at the start of a path that has just built a frame record, by taking the record
/// apart again. The code may have moved its return address first, so the new sp is inexact.
pub fn rule_before_record(path: &Path) -> Option<JitRule> {
    let (mut state, arch) = (path.state.clone(), path.state.arch);
    let return_address = state.load(state.get(arch.fp()).plus(8));
    state.set(arch.fp(), Value::Initial(arch.fp(), 0));
    state.set(arch.sp(), Value::Unknown);
    rule_of(path, &state, return_address)
}

/// `state` is the one that the caller is left with.
fn rule_of(path: &Path, state: &State, return_address: Value) -> Option<JitRule> {
    let (arch, sp) = (state.arch, state.sp());
    let mut rule = JitRule::with_flags(0);
    let (base, lowest_sp) = match (return_address, sp) {
        (Value::Saved(base, offset), _) => {
            // After a call that never returns, the path has run through the next function.
            if path.last_call == Some((Value::Initial(base, offset), true)) && arch.link().is_none()
            {
                return None;
            }
            rule.return_address = offset;
            (base, offset + 8)
        }
        (Value::Initial(holder, 0), _) if holder < arch.pc() && holder != arch.sp() => {
            (rule.return_address, rule.flags) = (holder.0.into(), JitRule::IN_REGISTER);
            match sp {
                Value::Initial(base, 0..) if state.is_frame_base(base) => (base, 0),
                _ => (arch.sp(), 0),
            }
        }
        _ => return None,
    };
    if base == arch.sp() && rule.return_address < 0 {
        return None;
    }
    rule.base = base.0;
    match sp {
        Value::Initial(same, offset @ 0..) if same == base => rule.sp_offset = offset,
        _ => (rule.sp_offset, rule.flags) = (lowest_sp.max(0), rule.flags | JitRule::INEXACT),
    }
    for (place, &register) in rule.saved.iter_mut().zip(arch.callee_saved()) {
        *place = match state.get(register) {
            Value::Initial(same, 0) if same == register => JitRule::UNCHANGED,
            Value::Saved(same, offset) if same == base => JitRule::slot(offset),
            _ => JitRule::LOST,
        };
    }
    Some(rule)
}

/// Returns whether a jump goes to the word that has just been popped, or to the return address in a
/// frame record.
fn is_return(state: &State, target: Value) -> bool {
    let is_popped = |base, offset| state.sp() == Value::Initial(base, offset + 8);
    matches!(target, Value::Saved(base, offset) if is_popped(base, offset))
        || is_above_saved_fp(state, target)
}

/// Returns whether `value` is the word above the one that the frame pointer has been restored from.
fn is_above_saved_fp(state: &State, value: Value) -> bool {
    matches!(state.get(state.arch.fp()),
        Value::Saved(base, offset) if value == Value::Saved(base, offset + 8))
}
