//! A stretch of decoded code, and what can be said of each instruction from its surroundings.

use std::collections::BTreeSet;

use super::step::{Effect, Step};

/// The most steps that are looked at before or after one instruction.
const HORIZON: usize = 64;
/// The most steps in a stub that runs on into the next function.
const MAX_STUB_STEPS: usize = 4;
const NO_STEP: u32 = u32::MAX;

/// Steps are identified by their index.
pub(super) struct Listing {
    pub steps: Vec<Step>,
    /// The alignment that compilers give a function. It is a power of two.
    alignment: u64,
    /// For each step, whether a symbol, a call or a linker's filler shows that a function starts.
    is_entry: Vec<bool>,
    is_branch_target: Vec<bool>,
    /// For each byte from the first step on, the index of the step that starts there, or `NO_STEP`.
    indices: Vec<u32>,
    outlooks: Vec<Effect>,
    /// The callees that never return, as a call that ends its function shows.
    no_return: BTreeSet<u64>,
}

impl Listing {
    /// `entries` are the addresses at which functions are known to start.
    pub fn new(steps: Vec<Step>, entries: impl Iterator<Item = u64>, alignment: u64) -> Self {
        let mut outlooks = vec![Effect::Trap; steps.len() + 1];
        for (index, step) in steps.iter().enumerate().rev() {
            outlooks[index] = match step.effect {
                Effect::Plain | Effect::Nop | Effect::Branch(_) => outlooks[index + 1],
                effect => effect,
            };
        }
        let (is_entry, is_branch_target) = (vec![false; steps.len()], vec![false; steps.len()]);
        let no_return = BTreeSet::new();
        let indices = indices(&steps);
        let mut this =
            Self { steps, alignment, is_entry, is_branch_target, indices, outlooks, no_return };
        entries.for_each(|address| this.mark_entry(address));
        let (mut after_stubs, mut jump_targets) = (Vec::new(), Vec::new());
        let mut calls = Vec::new();
        for index in 0..this.steps.len() {
            match this.steps[index].effect {
                Effect::Call(Some(to)) => {
                    this.mark_callee(index, to);
                    calls.push(index);
                }
                Effect::Jump(to) => jump_targets.push(to),
                Effect::Nop if this.follows_stub(index + 1) => after_stubs.push(index + 1),
                Effect::Filler if this.follows_filler(index + 1) => this.is_entry[index + 1] = true,
                Effect::Branch(to) => {
                    if let Some(to) = this.index_of(to) {
                        this.is_branch_target[to] = true;
                    }
                }
                _ => {}
            }
        }
        if !after_stubs.is_empty() {
            jump_targets.sort_unstable();
        }
        for index in after_stubs {
            // A compiler aligns only the code that something jumps to.
            this.is_entry[index] |= !this.is_branch_target[index]
                && jump_targets.binary_search(&this.steps[index].address).is_err();
        }
        let no_return = calls.into_iter().filter_map(|index| this.final_callee(index));
        this.no_return = no_return.collect();
        if this.looks_packed() {
            this.alignment = 1;
        }
        this
    }

    /// Returns whether most functions are not aligned, as in code that is optimized for size. It
    /// judges by the prologues that follow a return.
    fn looks_packed(&self) -> bool {
        let starts =
            (0..self.steps.len()).filter(|&index| self.steps[index].effect == Effect::Leave);
        let starts = starts.filter_map(|index| self.after(index)).filter(|&start| {
            self.steps[start].effect != Effect::Filler
                && !self.is_branch_target[start]
                && self.is_prologue(start)
        });
        starts.map(|start| if self.is_aligned(start) { -1 } else { 1 }).sum::<i64>() > 0
    }

    fn mark_entry(&mut self, address: u64) {
        if let Some(index) = self.index_of(address) {
            self.is_entry[index] = true;
        }
    }

    /// Marks the target of a call as an entry, unless the code before it runs straight into it.
    /// Assembly calls such labels inside its functions, and calls the next instruction to read the
    /// program counter.
    fn mark_callee(&mut self, call: usize, target: u64) {
        let Some(index) = self.index_of(target).filter(|&index| index != call + 1) else { return };
        self.is_entry[index] |=
            self.follows_an_end(index) || self.steps[index - 1].effect.is_padding();
    }

    /// Returns whether code starts at `index`, after the filler that aligns it. One filler alone
    /// may be a trap, and where all code is aligned, zeros are more likely a pool of literals.
    fn follows_filler(&self, index: usize) -> bool {
        let is_filler = |step: &Step| step.effect == Effect::Filler;
        self.aligns_functions()
            && (2..self.steps.len()).contains(&index)
            && self.is_aligned(index)
            && self.steps[index - 2..index].iter().all(is_filler)
            && !matches!(self.outlook(index), Effect::Filler | Effect::Data)
    }

    /// Returns whether a stub runs on through padding into aligned code at `index`, as glibc's
    /// `__memcpy_chk` does into `memcpy`. The stub is a few steps that follow the end of other code.
    fn follows_stub(&self, index: usize) -> bool {
        let is_code = self.steps.get(index).is_some_and(|step| !step.effect.is_padding());
        if !(self.aligns_functions() && is_code && self.is_aligned(index)) {
            return false;
        }
        let before = (0..index).rev().take(HORIZON);
        let stub = before.skip_while(|&at| self.steps[at].effect == Effect::Nop);
        let stub = stub
            .take(MAX_STUB_STEPS)
            .take_while(|&at| matches!(self.steps[at].effect, Effect::Plain | Effect::Branch(_)));
        stub.last().is_some_and(|start| {
            self.is_aligned(start) && self.before(start).is_some_and(|last| !last.falls_through())
        })
    }

    /// Returns the target of the step at `index`, if that is a call that ends its function.
    fn final_callee(&self, index: usize) -> Option<u64> {
        let Effect::Call(callee) = self.steps[index].effect else { return None };
        let next = self.after(index)?;
        callee.filter(|_| self.is_entry[next] || self.steps[next].effect == Effect::Filler)
    }

    pub fn is_entry(&self, index: usize) -> bool {
        self.is_entry[index]
    }

    /// Returns the first effect from `index` on that uses the stack or ends the straight line.
    pub fn outlook(&self, index: usize) -> Effect {
        self.outlooks[index]
    }

    /// Returns the steps from `index` to the end of the straight line, or the first few of them.
    pub fn line_from(&self, index: usize) -> impl Iterator<Item = usize> {
        let goes_on = move |&at: &usize| {
            at == index || self.steps[at - 1].effect.falls_through() && !self.is_entry[at]
        };
        (index..self.steps.len()).take(HORIZON).take_while(goes_on)
    }

    /// Returns whether the step after `index` belongs to the same function, given that the frame
    /// has `height` bytes. After a call that never returns, it may be the next function.
    pub fn runs_on(&self, index: usize, height: u32) -> bool {
        let effect = self.steps[index].effect;
        let Effect::Call(callee) = effect else {
            // A compiler may send a case that can't happen to the padding at the function's end.
            let next = self.steps.get(index + 1).map_or(Effect::Nop, |next| next.effect);
            let is_padding_end = effect == Effect::Nop && next != Effect::Nop;
            let meets_prologue = || self.is_aligned(index + 1) && self.is_prologue(index + 1);
            return effect.falls_through() && !(is_padding_end && height > 0 && meets_prologue());
        };
        let Some(next) = self.after(index) else { return false };
        // Assembly may grow its frame between calls. A function that isn't aligned is taken to do so
        // in its first instruction.
        let may_start = match self.steps[next].effect {
            Effect::Grow(_) => true,
            // Without padding, an aligned address may be chance, so the prologue must come at once.
            _ if next == index + 1 && height > 0 && self.aligns_functions() => {
                self.is_aligned(next) && self.begins_like_function(next)
            }
            _ => self.is_aligned(next),
        };
        let never_returns = callee.is_some_and(|callee| self.no_return.contains(&callee));
        if never_returns || may_start && self.is_prologue(next) {
            return false;
        }
        // Compilers also align the first instruction of a loop.
        let is_at_boundary =
            next > index + 1 && self.is_aligned(next) && !self.is_branch_target[next];
        match self.outlook(next) {
            Effect::Shrink(_) | Effect::Grow(_) => true,
            Effect::Leave => height == 0 && !is_at_boundary,
            Effect::Call(_) if self.aligns_functions() && height > 0 => true,
            Effect::Jump(target) if self.is_aligned(next) => {
                !is_at_boundary && self.index_of(target).is_some_and(|to| !self.is_entry[to])
            }
            _ => !is_at_boundary,
        }
    }

    /// Returns whether the stack grows right after the step at `index`, which may be a landing pad,
    /// or only after a branch, as it does where a fast path needs no frame.
    fn begins_like_function(&self, index: usize) -> bool {
        let mut effects = self.line_from(index).map(|at| self.steps[at].effect).enumerate();
        let first = effects.find(|(_, effect)| *effect != Effect::Plain);
        matches!(first, Some((..=1, Effect::Grow(_)) | (_, Effect::Branch(_))))
    }

    /// Returns whether the code at `index` builds a frame, and doesn't just push a call's arguments.
    pub fn is_prologue(&self, index: usize) -> bool {
        use Effect::*;
        if !matches!(self.outlook(index), Grow(_)) {
            return false;
        }
        let effects = self.line_from(index).map(|at| self.steps[at].effect);
        let mut effects = effects.filter(|effect| !matches!(effect, Plain | Nop));
        let mut rest = effects.by_ref().skip_while(|effect| matches!(effect, Branch(_)));
        let is_call = matches!(rest.find(|effect| !matches!(effect, Grow(_))), Some(Call(_)));
        // Arguments are dropped after the call, and unlike an epilogue, that doesn't end the code.
        let drops_arguments = is_call && matches!(effects.next(), Some(Shrink(_)));
        let then = effects.find(|effect| !matches!(effect, Shrink(_)));
        !(drops_arguments && matches!(then, Some(Call(_) | Branch(_) | Grow(_))))
    }

    /// Returns whether the code before `index` may have ended its function.
    pub fn follows_an_end(&self, index: usize) -> bool {
        self.before(index).is_none_or(|effect| !effect.falls_through()) || self.follows_call(index)
    }

    pub fn follows_call(&self, index: usize) -> bool {
        matches!(self.before(index), Some(Effect::Call(_)))
    }

    /// Returns whether the frame was taken down just before `index`, as it is for a tail call.
    pub fn follows_epilogue(&self, index: usize) -> bool {
        let before = &self.steps[index.saturating_sub(3)..index];
        before.iter().any(|step| matches!(step.effect, Effect::Shrink(_)))
    }

    /// Returns whether functions are aligned more than other instructions.
    pub fn aligns_functions(&self) -> bool {
        self.alignment >= 16
    }

    pub fn is_packed(&self) -> bool {
        self.alignment == 1
    }

    pub fn is_aligned(&self, index: usize) -> bool {
        self.steps[index].address & (self.alignment - 1) == 0
    }

    pub fn index_of(&self, address: u64) -> Option<usize> {
        let offset = address.wrapping_sub(self.steps.first()?.address);
        let index = *self.indices.get(usize::try_from(offset).ok()?)?;
        (index != NO_STEP).then_some(index as usize)
    }

    /// Returns the effect of the last step before `index` that is not a no-op.
    fn before(&self, index: usize) -> Option<Effect> {
        let mut before = self.steps[..index].iter().rev().take(HORIZON).map(|step| step.effect);
        before.find(|&effect| effect != Effect::Nop)
    }

    /// Returns the first step after `index` that is not a no-op.
    fn after(&self, index: usize) -> Option<usize> {
        let mut after = (index + 1..self.steps.len()).take(HORIZON);
        after.find(|&next| self.steps[next].effect != Effect::Nop)
    }
}

fn indices(steps: &[Step]) -> Vec<u32> {
    let (Some(first), Some(last)) = (steps.first(), steps.last()) else { return Vec::new() };
    let offset = |step: &Step| step.address.wrapping_sub(first.address) as usize;
    let mut indices = vec![NO_STEP; offset(last) + 1];
    for (step, index) in steps.iter().zip(0..) {
        indices[offset(step)] = index;
    }
    indices
}
