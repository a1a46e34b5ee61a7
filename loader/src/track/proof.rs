//! Checks each new stack against the machine code, and cuts it at an impossible caller.

use std::cell::LazyCell;

use ehbpf_compiler::{FrameAddress, Incomplete, Witness, first_impossible_caller};

use super::WalkedStack;
use crate::process::{AddressSpace, MappedCode, RuntimeAddress, StackFrame, procfs};

pub fn prove(stack: &mut WalkedStack) {
    // A lookup address doesn't say whether a signal interrupted its frame. The proof sees that from
    // the rule of the frame before.
    let frames = stack.user.iter().map(|address| FrameAddress::Return(address.0.wrapping_add(1)));
    let memory = LazyCell::new(|| procfs::Memory::open(stack.sample.tid).ok());
    let read = |address| memory.as_ref()?.word(RuntimeAddress(address));
    let witness_at = |address| witness(&stack.space, RuntimeAddress(address));
    if let Some(kept) = first_impossible_caller(frames, read, witness_at)
        && is_intact(stack.space.frame(stack.user[kept]))
    {
        stack.user.truncate(kept);
        stack.incomplete = Some(Incomplete::ImpossibleCaller);
    }
}

fn witness(space: &AddressSpace, address: RuntimeAddress) -> Option<Witness<'_>> {
    let MappedCode::Binary { binary, bias } = &space.find(address)?.code else { return None };
    let table = binary.compiled()?.as_ref().ok()?.table();
    Some(Witness { code: binary.machine_code()?, table, bias: bias.0 })
}

/// Returns whether the frame's file still holds the code that was mapped.
fn is_intact(frame: StackFrame) -> bool {
    let StackFrame::Native { binary, .. } = frame else { return false };
    binary.contents.as_ref().is_some_and(|contents| contents.is_intact())
}
