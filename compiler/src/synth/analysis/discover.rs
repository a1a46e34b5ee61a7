//! Finds the function entries in a binary's gaps (its code without CFI), and gives rules to the
//! code that they reach.

use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::computed_jumps::ComputedJumps;
use super::eh_return::while_handler_is_installed;
use super::fibers::RootCandidates;
use super::instruction_set::{Flow, Instruction, InstructionSet};
use super::layout::FrameLayout;
use super::padding::{FUNCTION_ALIGNMENT, skip_nops, skip_padding};
use super::state::State;
use super::sweep::{GapSweep, holds_v8_builtins};
use super::trace::{Trace, TraceScope, Tracer};
use super::trampolines::Trampoline;
use super::unconfirmed::Unconfirmed;
use super::undescribed::undescribed_frames;
use crate::rows::{Rows, RuleId};
use crate::rule::{Row, Rule, Source};
use crate::synth::linkage::{Dynamic, function_symbols};
use crate::synth::program::Program;

/// Up to this size, all of the code may be read, which takes about a millisecond.
const SMALL_CODE: u64 = 4 << 20;
/// Up to this size, the code may be searched for callers of functions that nothing else confirms.
const SEARCHABLE_CODE: u64 = 16 << 20;

/// The largest alignment that compilers and BOLT give a function.
const MAX_ALIGNMENT: u64 = 64;

pub struct Discovery<'a, S: InstructionSet> {
    pub program: Program<'a>,
    pub tracer: Tracer<S>,
    pub unconfirmed: Vec<Unconfirmed>,
    pub computed_jumps: ComputedJumps<S>,
    pub roots: RootCandidates,
    /// Whether the callees of an accepted function are traced too.
    pub follows_calls: bool,
    /// Maps a layout to its index in `rules`.
    layouts: HashMap<FrameLayout, usize>,
    rules: Vec<RuleId>,
    /// Rows that replace existing ones.
    replacements: Vec<Row>,
    tried_callees: HashSet<u64>,
    /// Instructions that a trace reached after the return address was lost. They must not be tried
    /// as entries: they would seem valid, since a `ret` goes to any address that it is given.
    lost: HashSet<u64>,
}

/// Infers rules for the gaps in `code`, which is sorted. Returns the new rows, a few of which
/// overlap existing ones.
pub fn discover<S: InstructionSet>(program: Program, code: &[Range<u64>]) -> Rows {
    let size: u64 = code.iter().map(|range| range.end - range.start).sum();
    let mut symbols = function_symbols(program.image);
    symbols.retain(|&symbol| program.gap_at(symbol).is_some());
    symbols.sort_unstable();
    symbols.dedup();
    let dynamic = Dynamic::read(program.image);
    let mut gaps = unexplained_gaps::<S>(&program, size);
    let mut discovery = Discovery::<S>::new(program);

    for gap in
        Vec::from_iter(gaps.extract_if(.., |gap| holds_v8_builtins::<S>(&discovery.program, gap)))
    {
        let rule = discovery.program.rules.intern(Rule::FramePointer);
        discovery.program.claim(gap, rule);
    }
    let mut sweep = GapSweep::default();
    gaps.iter().for_each(|gap| sweep.add::<S>(&discovery.program, gap));
    discovery.program.set_boundaries(symbols.clone(), sweep.called);
    for Trampoline { start, bytes, rule } in sweep.signal_trampolines {
        let claimed = discovery.program.rules.intern(rule.clone());
        discovery.program.claim(start..bytes.end, claimed);
        discovery.replace(bytes, rule);
    }
    // A library's entry point is often just the start of its code, so trust only an executable's or
    // the dynamic loader's.
    if dynamic.is_self_contained() || discovery.program.image.headers.interpreter.is_some() {
        discovery.claim_outermost(discovery.program.image.headers.entry);
    }
    let may_be_libc =
        dynamic.is_self_contained() || (size <= SMALL_CODE && dynamic.mentions(b"makecontext"));
    let libc = if may_be_libc { code } else { &[] };
    for range in libc {
        discovery.claim_context_trampolines(range.clone());
    }
    for &symbol in &symbols {
        discovery.try_entry(symbol);
    }
    for gap in &gaps {
        discovery.guess_entries(gap.clone());
    }
    if size <= SEARCHABLE_CODE {
        sweep.taken.sort_unstable();
        discovery.settle_unconfirmed(code, &symbols, &sweep.taken);
    }
    discovery.claim_fiber_roots(if size <= SEARCHABLE_CODE { code } else { &[] }, &symbols);
    let mut corrections = S::corrections(&discovery.program, &gaps, libc);
    corrections.extend(while_handler_is_installed::<S>(&discovery.program));
    let may_read_all = size <= SMALL_CODE || may_be_libc;
    corrections.extend(undescribed_frames(&discovery.program, &mut discovery.tracer, may_read_all));
    for (bytes, rule) in corrections {
        // A correction may replace the end of a function that was marked as outermost.
        for row in &mut discovery.replacements {
            if row.rule == Rule::Outermost && row.start < bytes.start && row.end == bytes.end {
                row.end = bytes.start;
            }
        }
        discovery.replace(bytes, rule);
    }
    let mut rows = discovery.program.into_claims();
    rows.overlay(&discovery.replacements.into_iter().collect());
    rows
}

/// Returns the gaps that hold more than padding.
fn unexplained_gaps<S: InstructionSet>(program: &Program, code_size: u64) -> Vec<Range<u64>> {
    let gaps = program.gaps().iter().filter(|gap| {
        let length = gap.end - gap.start;
        let looks_like_padding = length < MAX_ALIGNMENT
            && gap.end.is_multiple_of((length + 1).next_power_of_two().max(FUNCTION_ALIGNMENT));
        (code_size <= SMALL_CODE || !looks_like_padding)
            && skip_padding::<S>(program, gap.start, gap.end) < gap.end
    });
    gaps.cloned().collect()
}

impl<'a, S: InstructionSet> Discovery<'a, S> {
    pub fn new(program: Program<'a>) -> Self {
        Self {
            program,
            tracer: Tracer::default(),
            unconfirmed: Vec::new(),
            computed_jumps: ComputedJumps::default(),
            roots: RootCandidates::default(),
            follows_calls: true,
            layouts: HashMap::default(),
            rules: Vec::new(),
            replacements: Vec::new(),
            tried_callees: HashSet::default(),
            lost: HashSet::default(),
        }
    }

    /// Guesses function entries in a gap. It tries the first instruction after each range that has
    /// a rule or that failed to trace.
    pub fn guess_entries(&mut self, gap: Range<u64>) {
        let mut address = gap.start;
        while address < gap.end && self.program.spend(1) {
            if let Some((end, _)) = self.program.claim_at(address) {
                address = end;
                continue;
            }
            let limit = self.program.next_covered(address);
            let entry = skip_padding::<S>(&self.program, address, limit);
            if entry < limit && !self.try_entry(entry) {
                address = self.next_guess(entry, limit);
                continue;
            }
            // The last no-ops before the entry may belong to the function, so they get its rule.
            if let Some((_, rule)) = self.program.claim_at(entry).filter(|_| entry < limit) {
                self.program.claim(address..entry, rule);
            }
            address = entry.max(address + S::INSTRUCTION_ALIGNMENT);
        }
    }

    /// Returns the next address after a failed guess at which a function may start, or else
    /// `limit`.
    pub fn next_guess(&self, failed: u64, limit: u64) -> u64 {
        let boundary = self.program.between_boundaries(failed).end.min(limit);
        for instruction in S::instructions(&self.program, failed) {
            let next = instruction.next_ip();
            if instruction.is_implausible() {
                break;
            }
            let is_call = instruction.flow() == Flow::Call;
            if next >= boundary || is_call || !instruction.falls_through() {
                return next.min(boundary);
            }
        }
        // This is data. Code resumes at an aligned address.
        let first = (failed + 1).next_multiple_of(S::ENTRY_ALIGNMENT);
        let mut aligned = (first..boundary).step_by(S::ENTRY_ALIGNMENT as usize);
        aligned.find(|&at| S::may_follow_data(&self.program, at)).unwrap_or(boundary)
    }

    /// Traces from a possible function entry. Returns whether `entry` now has a rule.
    fn try_entry(&mut self, entry: u64) -> bool {
        if self.program.next_covered(entry) == entry {
            return true;
        }
        let scope = match self.program.is_called(entry) {
            true => TraceScope::Proved,
            false if self.lost.contains(&entry) => return false,
            false => TraceScope::Candidate,
        };
        let state = S::state_at_entry(&self.program, entry);
        let Some(trace) = self.tracer.trace(&self.program, entry, &state, &scope) else {
            self.consider_as_root(entry);
            return false;
        };
        if scope == TraceScope::Proved || trace.shows_function() || self.has_case(&trace) {
            self.accept(trace);
        } else {
            self.consider_as_root(entry);
            let only_loops = !trace.has_open_exit && !trace.is_confirmed;
            self.unconfirmed.push(Unconfirmed { entry, only_loops });
        }
        self.program.claim_at(entry).is_some()
    }

    pub fn accept(&mut self, trace: Trace<S>) {
        self.claim(&trace);
        let mut callees = trace.callees;
        self.follow_computed_jumps(&mut callees);
        if self.follows_calls {
            self.accept_callees(callees);
        }
    }

    pub fn accept_callees(&mut self, mut pending: Vec<u64>) {
        let state = State::entry();
        while let Some(entry) = pending.pop() {
            if self.program.next_covered(entry) > entry
                && self.tried_callees.insert(entry)
                && let Some(trace) =
                    self.tracer.trace(&self.program, entry, &state, &TraceScope::Proved)
            {
                self.claim(&trace);
                pending.extend(trace.callees);
                self.follow_computed_jumps(&mut pending);
            }
        }
    }

    /// Gives a rule to each run of a trace's instructions that share a layout. Padding inside the
    /// trace joins the run before it.
    pub fn claim(&mut self, trace: &Trace<S>) {
        let program = &self.program;
        let mut runs: Vec<(Range<u64>, usize)> = Vec::new();
        let (mut last_layout, mut new_rules) = (None, Vec::new());
        self.tracer.replay(program, trace, |instruction, state| {
            let start = instruction.ip();
            if !trace.open_jumps.is_empty() {
                self.computed_jumps.add(program, trace, instruction, state);
            } else if trace.serves_caller {
                self.roots.note_taken_address::<S>(program, instruction);
            }
            let Some(layout) = FrameLayout::of(&state.during(instruction)) else {
                self.lost.insert(start);
                return;
            };
            let is_alike = last_layout.replace(layout) == Some(layout);
            if let Some((last, _)) = runs.last_mut() {
                if last.end < start && skip_nops::<S>(program, last.end) == start {
                    last.end = start;
                }
                if last.end == start && is_alike {
                    last.end = instruction.next_ip();
                    return;
                }
            }
            let next_number = self.layouts.len();
            let number = self.layouts.entry(layout).or_insert_with(|| {
                let rule = layout.rule::<S>();
                program.count_rule(&rule);
                new_rules.push(rule);
                next_number
            });
            program.count_row();
            runs.push((start..instruction.next_ip(), *number));
        });
        self.rules.extend(new_rules.into_iter().map(|rule| self.program.rules.intern(rule)));
        for (range, number) in runs {
            self.program.claim(range, self.rules[number]);
        }
    }

    pub fn replace(&mut self, range: Range<u64>, rule: Rule) {
        self.replacements.push(Row {
            start: range.start,
            end: range.end,
            rule,
            source: Source::Code,
        });
    }
}
