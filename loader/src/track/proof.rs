//! Checks each new stack against the machine code, cuts it at an impossible caller, and has the wrong
//! CFI that led there repaired.

use std::cell::LazyCell;

use ehbpf_compiler::{FrameAddress, Incomplete, Witness, first_impossible_caller};

use super::{StackOrigin, WalkedStack};
use crate::binary::Amendments;
use crate::process::{MappedCode, RuntimeAddress, StackFrame, procfs};

/// A walk may pass a stale return address or two before it fails, so this many frames are suspects.
const SUSPECTS: usize = 3;

pub fn prove(stack: &mut WalkedStack, amendments: &mut Amendments) {
    // A lookup address doesn't say whether a signal interrupted its frame. The proof sees that from
    // the rule of the frame before.
    let frames = stack.user.iter().enumerate().map(|(index, address)| match index {
        0 => FrameAddress::Pc(address.0),
        _ => FrameAddress::Return(address.0.wrapping_add(1)),
    });
    let memory = LazyCell::new(|| procfs::Memory::open(stack.sample.tid).ok());
    let read = |address| memory.as_ref()?.word(RuntimeAddress(address));
    let witness_at = |address| witness(stack, amendments, RuntimeAddress(address));
    if let Some(kept) = first_impossible_caller(frames, read, witness_at)
        && is_intact(stack.space.frame(stack.user[kept]))
    {
        stack.user.truncate(kept);
        stack.incomplete = Some(Incomplete::ImpossibleCaller);
    }

    use Incomplete::{BadFrame, ImpossibleCaller, UnknownMapping, UnreadableStack};
    if !matches!(
        stack.incomplete,
        Some(BadFrame | ImpossibleCaller | UnknownMapping | UnreadableStack)
    ) {
        return;
    }
    for &address in stack.user.iter().rev().take(SUSPECTS) {
        let StackFrame::Native { binary, address: suspect } = stack.space.frame(address) else {
            continue;
        };
        let repairs =
            witness(stack, amendments, address).and_then(|Witness { code, table, .. }| {
                code.audit(table, suspect.0);
                code.take_repairs()
            });
        repairs.into_iter().for_each(|repairs| amendments.request_repair(binary, &repairs));
    }
}

fn witness<'a>(
    stack: &'a WalkedStack,
    amendments: &'a Amendments,
    address: RuntimeAddress,
) -> Option<Witness<'a>> {
    let MappedCode::Binary { binary, bias } = &stack.space.find(address)?.code else { return None };
    let table = match stack.origin {
        StackOrigin::Bpf => amendments.table_at(binary, stack.sample.time)?,
        _ => amendments.table(binary)?,
    };
    Some(Witness { code: binary.machine_code()?, table, bias: bias.0 })
}

/// Returns whether the frame's file still holds the code that was mapped.
fn is_intact(frame: StackFrame) -> bool {
    let StackFrame::Native { binary, .. } = frame else { return true };
    binary.contents.as_ref().is_some_and(|contents| contents.is_intact())
}
