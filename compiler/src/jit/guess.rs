//! Checks a step that BPF has taken by the frame pointer, for want of a rule.

use super::rule::{JitFrame, JitRule};
use super::{CodeSource, JitCode};
use crate::Arch;
use crate::walk::{FrameAddress, Registers};

/// BPF reports only the frame's size, so the frame is placed here.
const STACK: u64 = 1 << 32;

/// What BPF has reported of a frame.
#[derive(Clone, Copy)]
pub struct Guess {
    pub frame: FrameAddress,
    /// How far the frame pointer is above the stack pointer.
    pub size: u64,
    pub is_sp_exact: bool,
    /// The return address that the step found.
    pub caller: u64,
    /// Whether the caller's rule has counted from the stack pointer that the step gave.
    pub caller_uses_sp: bool,
    /// For a running frame, the word that is its return address if it has no frame of its own.
    pub link: Option<u64>,
    /// Whether the frame pointer's value is at the top of the stack. If so, `link` is the word above.
    pub has_pushed_fp: bool,
}

pub enum GuessOutcome {
    /// The step was right. If the caller's stack pointer is known, it is this far above the one that
    /// BPF has assumed.
    Right {
        popped: Option<u64>,
    },
    /// The frame pointer belongs to this frame, which the step has skipped.
    Skipped(Guess),
    Wrong,
}

impl JitCode {
    /// Lets BPF go on guessing at an address, since its stacks can be mended.
    pub fn keep_guessing(&mut self, address: u64) {
        self.used_rules.pop_if(|last| last.address == address);
    }

    pub fn check(&mut self, arch: Arch, guess: &Guess, code: &mut dyn CodeSource) -> GuessOutcome {
        let (FrameAddress::Pc(pc) | FrameAddress::Return(pc)) = guess.frame;
        let (fp, link) = (STACK + guess.size, guess.link);
        let mut registers = Registers::of(arch, pc, STACK);
        registers.set(arch.fp(), fp);
        let link_address = STACK + if guess.has_pushed_fp { 8 } else { 0 };
        let register = arch.link().filter(|_| !guess.has_pushed_fp);
        register.zip(link).into_iter().for_each(|(register, link)| registers.set(register, link));
        let mut stack = |address| match address {
            _ if address == fp + 8 => Some(guess.caller),
            STACK if guess.has_pushed_fp => Some(fp),
            _ => link.filter(|_| address == link_address && register.is_none()),
        };
        let is_pc_exact = matches!(guess.frame, FrameAddress::Pc(_));
        let mut frame = JitFrame { registers, is_pc_exact, is_sp_exact: guess.is_sp_exact };
        let rule = self.rule(&frame, &mut stack, code);
        let Some(rule) = rule else {
            self.ask_for_stack(&frame, code);
            return GuessOutcome::Wrong;
        };
        if rule.follows_frame_pointer(arch) {
            let is_known = !rule.has(JitRule::INEXACT | JitRule::SP_FROM_SAVED_SP);
            let popped = u64::try_from(rule.sp_offset - 16).ok().filter(|_| is_known);
            let is_usual =
                popped == Some(0) || rule.has(JitRule::USUAL_SP) || arch.link().is_some();
            if guess.caller_uses_sp && !is_usual {
                self.used_rules.last_mut().into_iter().for_each(|it| it.overrides_guess = true);
                return GuessOutcome::Wrong;
            }
            // BPF's guess costs it less than a rule's guard would.
            self.keep_guessing(frame.lookup_address());
            return GuessOutcome::Right { popped };
        }
        let has_same_fp = rule.apply(&mut frame, &mut stack).is_ok()
            && frame.registers.get(arch.fp()) == Some(fp);
        match fp.checked_sub(frame.registers.sp()).filter(|_| has_same_fp && is_pc_exact) {
            Some(size) => GuessOutcome::Skipped(Guess {
                frame: FrameAddress::Return(frame.registers.pc()),
                size,
                is_sp_exact: frame.is_sp_exact,
                link: None,
                has_pushed_fp: false,
                ..*guess
            }),
            None => GuessOutcome::Wrong,
        }
    }
}
