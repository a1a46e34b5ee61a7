//! A binary as the analysis sees it: its bytes, its rules so far, and where functions start.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::linkage::{Dynamic, Imports};
use super::memory::SegmentCache;
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rows::{Rows, RuleId};
use crate::rule::{Rule, Source};

/// The work budget, in decoded instructions. It is this much for each byte of code, clamped to
/// `BUDGET`.
const BUDGET_PER_BYTE: u64 = 16;
const BUDGET: Range<u64> = 1 << 20..1 << 27;

/// The most rules that may be created. Every `OPERATIONS_PER_RULE` operations in a rule's
/// expressions count as one more rule.
const MAX_RULES: usize = 1 << 16;
const OPERATIONS_PER_RULE: usize = 32;
/// The memory that a new row uses until the table is built.
const ROW_BYTES: u64 = 64;

/// The value of each pointer that a relative relocation sets, once those have been read. Programs of
/// one binary can share it.
pub type Relocations = Arc<OnceLock<HashMap<u64, u64>>>;

pub struct Program<'a> {
    pub image: &'a Image<'a>,
    pub memory: SegmentCache<'a>,
    known: &'a CallFrames,
    /// The code that may get new rules, sorted.
    gaps: Vec<Range<u64>>,
    /// The new rows, as a map from the start address to the end address and a rule in `rules`.
    claims: BTreeMap<u64, (u64, RuleId)>,
    pub rules: Rows,
    /// The likely function starts, sorted. No call returns to one of these.
    boundaries: Vec<u64>,
    /// The boundaries that some instruction seems to call, sorted.
    called: Vec<u64>,
    /// Recognizes more such boundaries by the code around them, where no sweep has listed them.
    pub is_sure_start: fn(&Program, u64) -> bool,
    imports: OnceCell<Imports>,
    pub relocations: Relocations,
    budget: Cell<u64>,
    rules_made: Cell<usize>,
}

impl<'a> Program<'a> {
    pub fn new(image: &'a Image<'a>, known: &'a CallFrames, gaps: Vec<Range<u64>>) -> Self {
        let bytes = gaps.iter().map(|gap| gap.end - gap.start).sum::<u64>();
        let budget = bytes.saturating_mul(BUDGET_PER_BYTE);
        Self {
            image,
            memory: SegmentCache::new(image),
            known,
            gaps,
            claims: BTreeMap::new(),
            rules: Rows::default(),
            boundaries: Vec::new(),
            called: Vec::new(),
            is_sure_start: |_, _| false,
            imports: OnceCell::new(),
            relocations: Relocations::default(),
            budget: Cell::new(budget.clamp(BUDGET.start, BUDGET.end)),
            rules_made: Cell::new(0),
        }
    }

    /// Allows this much work from now on, and as many new rules as at first.
    pub fn set_budget(&self, work: u64) {
        self.budget.set(work);
        self.rules_made.set(0);
    }

    pub fn budget(&self) -> u64 {
        self.budget.get()
    }

    /// Takes work from the budget. Returns whether there was enough.
    pub fn spend(&self, work: u64) -> bool {
        self.budget.set(self.budget.get().saturating_sub(work));
        if self.budget.get() == 0 || self.memory.is_full() {
            self.give_up();
        }
        self.budget.get() > 0
    }

    fn give_up(&self) {
        self.budget.set(0);
        self.note_limit();
    }

    /// Records that a limit has left some code without rules.
    pub fn note_limit(&self) {
        self.known.is_cut_short.set(true);
    }

    /// Counts a new rule against [`MAX_RULES`], and ends the analysis if there are too many.
    pub fn count_rule(&self, rule: &Rule) {
        self.rules_made.update(|made| made + 1 + rule.operations() / OPERATIONS_PER_RULE);
        if self.rules_made.get() > MAX_RULES {
            self.give_up();
        }
    }

    /// Counts a row against the limit on memory.
    pub fn count_row(&self) {
        self.memory.take_room(ROW_BYTES);
        if self.memory.is_full() {
            self.give_up();
        }
    }

    /// Counts `rule` with [`Self::count_rule`], and returns the row unchanged.
    pub fn counted(&self, range: Range<u64>, rule: Rule) -> (Range<u64>, Rule) {
        self.count_rule(&rule);
        (range, rule)
    }

    pub fn import(&self, slot: u64) -> Option<Vec<u8>> {
        let read = || Dynamic::read(self.image).imports().unwrap_or_default();
        self.imports.get_or_init(read).name(self.image, slot)
    }

    /// Reads the pointer at `address`. lld leaves zero there, and puts the value in a relocation.
    pub fn pointer(&self, address: u64) -> Option<u64> {
        let read = || Dynamic::read(self.image).relative_relocations();
        match u64::from_le_bytes(self.memory.data(address)?) {
            0 => self.relocations.get_or_init(read).get(&address).copied(),
            pointer => Some(pointer),
        }
    }

    pub fn set_boundaries(&mut self, mut starts: Vec<u64>, mut called: Vec<u64>) {
        starts.extend(&called);
        for addresses in [&mut starts, &mut called] {
            addresses.sort_unstable();
            addresses.dedup();
        }
        (self.boundaries, self.called) = (starts, called);
    }

    pub fn is_boundary(&self, address: u64) -> bool {
        self.boundaries.binary_search(&address).is_ok() || (self.is_sure_start)(self, address)
    }

    pub fn is_called(&self, address: u64) -> bool {
        self.called.binary_search(&address).is_ok() || (self.is_sure_start)(self, address)
    }

    /// Returns the range between the boundaries on either side of `address`, limited to its gap.
    pub fn between_boundaries(&self, address: u64) -> Range<u64> {
        let split = self.boundaries.partition_point(|&start| start <= address);
        let (before, after) = self.boundaries.split_at(split);
        let gap = self.gap_at(address).unwrap_or(address..address);
        let start = before.last().map_or(gap.start, |&b| b.max(gap.start));
        start..after.first().map_or(gap.end, |&b| b.min(gap.end))
    }

    /// Returns the range of the FDE that contains `address`, or an empty range if there is none.
    pub fn function_at(&self, address: u64) -> Range<u64> {
        let functions = &self.known.functions;
        let before = &functions[..functions.partition_point(|f| f.start <= address)];
        let function = before.last().filter(|f| f.contains(&address));
        function.cloned().unwrap_or(address..address)
    }

    /// Returns the CFI rows whose rule passes `test`. This is quick if no rule does.
    pub fn known_rows_where(&self, test: fn(&Rule) -> bool) -> impl Iterator<Item = Range<u64>> {
        let rows = &self.known.rows;
        let is_wanted: Vec<bool> = rows.rules().iter().map(test).collect();
        let rows = if is_wanted.contains(&true) { rows.rows() } else { &[] };
        let wanted = rows.iter().filter(move |row| is_wanted[row.rule.0 as usize]);
        wanted.map(|row| row.start..row.end)
    }

    /// Returns the functions whose CFI is this one rule throughout.
    pub fn functions_with_only(&self, rule: Rule) -> impl Iterator<Item = Range<u64>> {
        let wanted = self.known.rows.rules().iter().position(|known| *known == rule);
        let mut rows = self.known.rows.rows().iter().peekable();
        let functions = self.known.functions.iter().filter(move |function| {
            while rows.next_if(|row| row.end <= function.start).is_some() {}
            rows.peek().is_some_and(|row| {
                Some(row.rule.0 as usize) == wanted
                    && row.start <= function.start
                    && function.end <= row.end
            })
        });
        functions.cloned()
    }

    pub fn gaps(&self) -> &[Range<u64>] {
        &self.gaps
    }

    /// Keeps `code`, which is sorted, from getting any rule.
    pub fn leave_out(&mut self, code: &[Range<u64>]) {
        if !code.is_empty() {
            self.gaps = super::subtract(&self.gaps, code);
        }
    }

    pub fn gap_at(&self, address: u64) -> Option<Range<u64>> {
        let index = self.gaps.partition_point(|gap| gap.end <= address);
        let gap = self.gaps.get(index).filter(|gap| gap.start <= address);
        gap.cloned()
    }

    /// Returns the first address at or after `address` that needs no new rule.
    pub fn next_covered(&self, address: u64) -> u64 {
        match self.gap_at(address) {
            Some(gap) if self.claim_at(address).is_none() => {
                let mut claims = self.claims.range(address..gap.end);
                claims.next().map_or(gap.end, |(&start, _)| start)
            }
            _ => address,
        }
    }

    /// Returns the end address and the rule of the new row at `address`.
    pub fn claim_at(&self, address: u64) -> Option<(u64, RuleId)> {
        let (_, &(end, rule)) = self.claims.range(..=address).next_back()?;
        (address < end).then_some((end, rule))
    }

    pub fn rule_at(&self, address: u64) -> Option<&Rule> {
        match self.claim_at(address) {
            Some((_, rule)) => Some(self.rules.rule(rule)),
            None => match self.known.rows.rule(self.known.rows.find(address)?.rule) {
                rule if rule.is_outermost() => Some(&Rule::Outermost),
                rule => Some(rule),
            },
        }
    }

    /// Gives a rule to `range`, stopping at the first address that already has one.
    pub fn claim(&mut self, range: Range<u64>, rule: RuleId) {
        let end = range.end.min(self.next_covered(range.start));
        if range.start < end {
            self.claims.insert(range.start, (end, rule));
        }
    }

    pub fn into_claims(mut self) -> Rows {
        for (start, (end, rule)) in self.claims {
            self.rules.push(start..end, rule, Source::Code);
        }
        self.rules
    }
}
