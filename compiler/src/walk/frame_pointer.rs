//! The checked frame-pointer step, for code that has no table.
//!
//! On aarch64 the frame record that x29 points to may be anywhere in its frame, so the step yields
//! only a lower bound for the caller's sp. The next frame that has a table recovers sp from x29.

use super::{Incomplete, Registers};
use crate::arch::MAX_FRAME_POINTER_DISTANCE;
use crate::table::layout::RuleWord;

/// Replaces `registers` with the caller's. `exact` says that the pc is not a return address, so it
/// may be in a prologue or epilogue.
pub(super) fn step(
    registers: &mut Registers,
    exact: bool,
    read: &mut impl FnMut(u64) -> Option<u64>,
) -> Result<(), Incomplete> {
    let arch = registers.arch();
    let mut fp = registers.get(arch.fp());
    let code = if exact { read(registers.pc()) } else { None };
    let edge = code.and_then(|code| arch.frame_edges().iter().find(|e| code & e.mask == e.bytes));
    let cfa = match edge {
        // In a prologue or epilogue, the frame pointer is already the caller's.
        Some(edge) => registers.sp().wrapping_add(edge.cfa_offset),
        None => {
            let base = plausible_fp(registers)?;
            fp = Some(read(base).ok_or(Incomplete::UnreadableStack)?);
            base.wrapping_add(16)
        }
    };
    let pc = match (edge, arch.link()) {
        (Some(_), Some(link)) => registers.get(link).ok_or(Incomplete::LostRegister)?,
        _ => read(cfa.wrapping_sub(8)).ok_or(Incomplete::UnreadableStack)?,
    } & !registers.stripped;
    if pc == 0 {
        return Err(Incomplete::BadFrame);
    }
    registers.known &= arch.frame_pointer_cells();
    registers.put(arch.fp().0, fp);
    registers.put(arch.sp().0, Some(cfa));
    registers.put(arch.pc().0, Some(pc));
    if arch.link().is_some() {
        registers.known &= !(1 << arch.sp().0);
    }
    Ok(())
}

/// Recovers sp from fp, for a frame whose rule `word` is based on sp when only a lower bound for
/// that is known.
pub(super) fn recover_sp(registers: &Registers, word: RuleWord) -> Result<u64, Incomplete> {
    let arch = registers.arch();
    let pair =
        word.fp_depth(arch).filter(|depth| word.return_depth(arch) == Some(depth.wrapping_sub(8)));
    let cfa = plausible_fp(registers)?.wrapping_add(pair.ok_or(Incomplete::NoFramePointer)?);
    let sp = cfa.wrapping_sub(word.operand());
    (sp >= registers.sp()).then_some(sp).ok_or(Incomplete::NoFramePointer)
}

fn plausible_fp(registers: &Registers) -> Result<u64, Incomplete> {
    let fp = registers.get(registers.arch().fp()).ok_or(Incomplete::LostRegister)?;
    let fp = fp & !registers.arch().tag_mask();
    let is_near = fp.wrapping_sub(registers.sp()) <= MAX_FRAME_POINTER_DISTANCE;
    (fp.is_multiple_of(8) && is_near).then_some(fp).ok_or(Incomplete::NoFramePointer)
}
