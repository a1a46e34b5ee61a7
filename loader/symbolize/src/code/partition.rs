//! Divides a stretch of decoded code into functions.
//!
//! Code belongs to a function if the function's control flow reaches it, and no other function
//! starts in between. The first instruction that is not reached starts the next function, unless
//! something suggests that it is a part of an earlier one. Then its function is unknown.

use super::listing::Listing;
use super::step::Effect;

/// How often an instruction may be visited, on average. Many functions can share one long tail.
const MAX_VISITS: usize = 8;

/// What is known of the function at an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Owner {
    /// The start of the last function that was found at or before the address.
    pub start: Option<u64>,
    /// Whether the address is shown to be a part of that function.
    pub is_certain: bool,
}

/// Where a listing starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Start {
    /// No function runs on into its first step.
    BetweenFunctions,
    Anywhere,
}

/// Returns each address at which the owner changes, with the new owner.
pub(super) fn partition(code: &Listing, start: Start) -> Vec<(u64, Owner)> {
    let mut partition = Partition {
        code,
        reached_by: vec![None; code.steps.len()],
        function: None,
        has_hidden_edges: start == Start::Anywhere,
        visits_left: MAX_VISITS * code.steps.len(),
    };
    let mut changes: Vec<(u64, Owner)> = Vec::new();
    for (index, step) in code.steps.iter().enumerate() {
        if code.is_entry(index) || !step.effect.is_padding() {
            let owner = partition.owner(index);
            if changes.last().is_none_or(|last| last.1 != owner) {
                changes.push((step.address, owner));
            }
        }
    }
    changes
}

/// Identifies a function, or some code whose function is unknown, by the index of its first step.
type TraceId = usize;

struct Partition<'a> {
    code: &'a Listing,
    /// For each step, the last trace that reached it.
    reached_by: Vec<Option<TraceId>>,
    /// The last function that was found.
    function: Option<Function>,
    /// Whether the code may go on in ways that no trace follows: after a computed jump, after data,
    /// or at the start of the listing.
    has_hidden_edges: bool,
    visits_left: usize,
}

#[derive(Clone, Copy)]
struct Function {
    first: TraceId,
    /// The size of the frame at the function's computed jump, if it has one.
    height_at_switch: Option<u32>,
    /// Whether all the code so far since its start is a part of it.
    is_unbroken: bool,
}

impl Partition<'_> {
    /// Decides whose the step at `index` is. It must be called for the steps in order.
    fn owner(&mut self, index: usize) -> Owner {
        if self.visits_left == 0 {
            return Owner::default();
        }
        let is_reached = self.reached_by[index].is_some();
        if self.code.is_entry(index) || !is_reached && self.starts_function(index) {
            self.function =
                Some(Function { first: index, height_at_switch: None, is_unbroken: true });
            self.has_hidden_edges = false;
            self.trace(index, index, 0);
        } else if !is_reached {
            let (id, height) = self.switch_to(index).unwrap_or((index, 0));
            self.trace(id, index, height);
        }
        self.has_hidden_edges |= self.code.steps[index].effect == Effect::Data;
        let Some(function) = &mut self.function else { return Owner::default() };
        let is_certain = self.reached_by[index] == Some(function.first);
        function.is_unbroken &= is_certain;
        Owner { start: Some(self.code.steps[function.first].address), is_certain }
    }

    /// Returns whether a function starts at a step that nothing has reached.
    fn starts_function(&self, index: usize) -> bool {
        let code = self.code;
        let (is_aligned, follows_call) = (code.is_aligned(index), code.follows_call(index));
        if index == 0 && self.has_hidden_edges {
            return false;
        }
        if code.is_prologue(index) && !self.rejoins_function(index) {
            return is_aligned || !self.has_hidden_edges && !follows_call;
        }
        let may_start = match code.outlook(index) {
            Effect::Shrink(_) | Effect::Data => false,
            Effect::Leave => true,
            // Only assembly calls without a frame, and it aligns its functions.
            Effect::Call(_) => code.aligns_functions() && is_aligned && !follows_call,
            _ => is_aligned && !code.is_packed(),
        };
        may_start && !self.has_hidden_edges && !self.rejoins_function(index)
    }

    /// If a step that nothing has reached is a target of the function's computed jump, returns the
    /// function and the height of its frame. Such a case uses the frame, or rejoins the function.
    fn switch_to(&self, index: usize) -> Option<(TraceId, u32)> {
        let function = self.function?;
        let height = function.height_at_switch?;
        let uses_frame = matches!(self.code.outlook(index), Effect::Shrink(_) | Effect::Call(_));
        let is_case =
            uses_frame && height > 0 && function.is_unbroken || self.rejoins_function(index);
        is_case.then_some((function.first, height))
    }

    /// Returns whether the straight line from `index` leads into the middle of the function.
    fn rejoins_function(&self, index: usize) -> bool {
        let Some(Function { first, .. }) = self.function else { return false };
        let is_inside = |at: usize| at != first && self.reached_by[at] == Some(first);
        self.code.line_from(index).any(|at| match self.code.steps[at].effect {
            _ if is_inside(at) => true,
            Effect::Branch(to) | Effect::Jump(to) => self.code.index_of(to).is_some_and(is_inside),
            _ => false,
        })
    }

    /// Marks the steps that control reaches from `from`, where the frame has `height` bytes.
    fn trace(&mut self, id: TraceId, from: usize, height: u32) {
        let (code, own) = (self.code, self.function.map(|function| function.first));
        let mut pending = vec![(from, height)];
        while let Some((index, mut height)) = pending.pop() {
            let is_new = self.reached_by[index].is_none_or(|by| by != id && Some(by) != own);
            let is_other_function = index < id || index != from && code.is_entry(index);
            if !is_new || is_other_function || self.visits_left == 0 {
                continue;
            }
            self.visits_left -= 1;
            self.reached_by[index] = Some(id);
            match code.steps[index].effect {
                Effect::Grow(bytes) => height = height.saturating_add(bytes),
                Effect::Shrink(bytes) => height = height.saturating_sub(bytes),
                Effect::Branch(to) => pending.extend(code.index_of(to).map(|to| (to, height))),
                Effect::Jump(to) => {
                    // With no frame, a jump to where a function could start may be a tail call.
                    let to = code.index_of(to).filter(|&to| height > 0 || !code.follows_an_end(to));
                    pending.extend(to.map(|to| (to, height)));
                }
                Effect::ComputedJump if height > 0 || !code.follows_epilogue(index) => {
                    self.has_hidden_edges = true;
                    if let Some(function) = self.function.as_mut().filter(|it| it.first == id) {
                        function.height_at_switch = function.height_at_switch.max(Some(height));
                    }
                }
                _ => {}
            }
            let is_plain = code.steps[index].effect == Effect::Plain;
            if index + 1 < code.steps.len() && (is_plain || code.runs_on(index, height)) {
                pending.push((index + 1, height));
            }
        }
    }
}
