//! The true stack of a task, kept from its calls, returns and signals. It knows nothing of CFI.

use std::collections::HashMap;
use std::rc::Rc;

use super::arch::PUSHED_BY_CALL;

/// What an instruction can do to the stack.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Call {
        returns_to: u64,
    },
    Return,
    IndirectJump,
    SystemCall,
    /// An exclusive load or store, which leaves the stack alone but can't be single-stepped.
    #[cfg(target_arch = "aarch64")]
    Exclusive,
    Other,
}

struct Frame {
    /// The return address. `sp` is the caller's stack pointer after the return.
    pc: u64,
    sp: u64,
    callers: Callers,
}

type Callers = Option<Rc<Frame>>;

#[derive(Clone, Default)]
pub struct ShadowStack {
    top: Callers,
    /// Where the outermost function of a context returned to.
    pub root: Option<u64>,
    /// The callers at each return address and stack pointer seen so far. `longjmp` and `setcontext`
    /// jump to one of these.
    resume_points: HashMap<(u64, u64), Callers>,
}

impl ShadowStack {
    /// The pcs of the callers, innermost first.
    pub fn callers(&self) -> impl Iterator<Item = u64> {
        self.frames().map(|frame| frame.pc)
    }

    fn frames(&self) -> impl Iterator<Item = &Frame> {
        std::iter::successors(self.top.as_deref(), |frame| frame.callers.as_deref())
    }

    pub fn push(&mut self, pc: u64, sp: u64) {
        let callers = self.top.take();
        self.resume_points.insert((pc, sp), callers.clone());
        self.top = Some(Rc::new(Frame { pc, sp, callers }));
    }

    pub fn pop(&mut self) {
        self.top = self.top.take().and_then(|frame| frame.callers.clone());
    }

    /// Follows a return or an indirect jump. `return_address` is asked for if that starts a new context.
    pub fn arrived(&mut self, by: Flow, pc: u64, sp: u64, return_address: impl FnOnce() -> u64) {
        let is_within_frame = self.top.as_ref().is_none_or(|top| {
            (top.pc, top.sp) != (pc, sp)
                && (PUSHED_BY_CALL..MAX_FRAME).contains(&top.sp.wrapping_sub(sp))
        });
        if by == Flow::IndirectJump && is_within_frame {
            return;
        }
        let is_far = self.top.as_ref().is_some_and(|top| top.sp.abs_diff(sp) > MAX_STACK);
        if let Some(callers) = self.resume_points.get(&(pc, sp)) {
            self.top = callers.clone();
            self.root = self.top.is_none().then_some(pc);
        } else if (by == Flow::Return || is_far) && self.frames().all(|frame| frame.sp != sp) {
            self.top = None;
            // The root of a fiber has no return address.
            match return_address() {
                0 => {}
                address => self.push(address, sp + PUSHED_BY_CALL),
            }
        } else {
            // The jump is to an exception's landing pad, so the frames below it are gone.
            while self.top.as_ref().is_some_and(|frame| frame.sp <= sp) {
                self.pop();
            }
        }
    }
}

/// A stack pointer further than this below its frame may be on another stack.
const MAX_FRAME: u64 = 16 << 10;
/// A stack pointer further than this from its frame is certainly on another stack.
const MAX_STACK: u64 = 8 << 20;
