//! A binary's rows, with each rule stored once.

use std::ops::Range;

use foldhash::HashMap;

use crate::rule::{Row, Rule, Source};

/// The number of a rule within one [`Rows`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuleId(pub u32);

/// A row whose rule is held by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedRow {
    pub start: u64,
    pub end: u64,
    pub rule: RuleId,
    pub source: Source,
}

impl PackedRow {
    /// Returns the part of this row after `last`. Returns `None` if that is empty, or if `last` was
    /// extended to cover it.
    #[inline]
    fn after(mut self, last: Option<&mut Self>) -> Option<Self> {
        if let Some(last) = last {
            self.start = self.start.max(last.end);
            if (last.end, last.rule, last.source) == (self.start, self.rule, self.source) {
                last.end = last.end.max(self.end);
                return None;
            }
        }
        (self.start < self.end).then_some(self)
    }
}

/// Rows that are sorted and don't overlap, with equal neighbours merged.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    rows: Vec<PackedRow>,
    rules: Vec<Rule>,
    ids: HashMap<Rule, RuleId>,
}

impl Rows {
    pub fn rows(&self) -> &[PackedRow] {
        &self.rows
    }

    /// Returns the rules, indexed by [`RuleId`]. Some may not be used by any row.
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    pub fn rule(&self, id: RuleId) -> &Rule {
        &self.rules[id.0 as usize]
    }

    /// Returns the row that contains an address.
    pub fn find(&self, address: u64) -> Option<&PackedRow> {
        let index = self.rows.partition_point(|row| row.end <= address);
        self.rows.get(index).filter(|row| row.start <= address)
    }

    /// Returns the parts of `within` that no row covers.
    pub fn gaps(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.rows.partition_point(|row| row.end <= within.start);
        let end = within.end;
        let rows = self.rows[first..].iter().map(|row| row.start..row.end);
        let mut at = within.start;
        rows.take_while(move |row| row.start < end)
            .chain(std::iter::once(end..end))
            .map(move |row| std::mem::replace(&mut at, row.end)..row.start)
            .filter(|gap| !gap.is_empty())
    }

    pub fn intern(&mut self, rule: Rule) -> RuleId {
        *self.ids.entry(rule).or_insert_with_key(|rule| {
            self.rules.push(rule.clone());
            RuleId(self.rules.len() as u32 - 1)
        })
    }

    /// Appends the part of `range` that lies after the last row.
    #[inline]
    pub fn push(&mut self, range: Range<u64>, rule: RuleId, source: Source) {
        let row = PackedRow { start: range.start, end: range.end, rule, source };
        if let Some(row) = row.after(self.rows.last_mut()) {
            self.rows.push(row);
        }
    }

    /// Adds the rows of `other`, but only in the gaps between ours.
    pub fn fill(&mut self, other: &Rows) {
        let mut missing = other.clone();
        missing.clip(&self.gaps(0..u64::MAX).collect::<Vec<_>>());
        self.overlay(&missing);
    }

    /// Adds the rows of `other`, replacing ours where they overlap.
    pub fn overlay(&mut self, other: &Rows) {
        let upper = self.adopt(other);
        let Some(&filler) = upper.first() else { return };
        // Merge in place, since copying a large binary's rows would cost more than the merge. Each
        // new row adds at most two, so writing never overtakes reading.
        let slack = 2 * upper.len();
        self.rows.splice(..0, std::iter::repeat_n(filler, slack));
        let mut upper = upper.into_iter().peekable();
        let mut len = 0;
        let write = |rows: &mut [PackedRow], len: &mut usize, row: PackedRow| {
            if let Some(row) = row.after(rows[..*len].last_mut()) {
                rows[*len] = row;
                *len += 1;
            }
        };
        let mut next = slack;
        while let Some(&low) = self.rows.get(next) {
            while let Some(up) = upper.next_if(|up| up.start < low.end) {
                write(&mut self.rows, &mut len, PackedRow { end: up.start, ..low });
                write(&mut self.rows, &mut len, up);
            }
            write(&mut self.rows, &mut len, low);
            next += 1;
            // Once a row is unchanged, so are all those before the next new row. Copy them in bulk.
            if self.rows[..len].last() == Some(&low) {
                let limit = upper.peek().map_or(u64::MAX, |up| up.start);
                let untouched = self.rows[next..].partition_point(|row| row.end <= limit);
                self.rows.copy_within(next..next + untouched, len);
                (next, len) = (next + untouched, len + untouched);
            }
        }
        upper.for_each(|up| write(&mut self.rows, &mut len, up));
        self.rows.truncate(len);
    }

    /// Like [`Rows::overlay`], except that where the new rule is [`Rule::Outermost`], an existing
    /// frame rule is kept and marked as outermost.
    pub fn overrule(&mut self, mut other: Rows) {
        let mut marked = Rows::default();
        for new in other.rows.iter().filter(|row| *other.rule(row.rule) == Rule::Outermost) {
            let first = self.rows.partition_point(|row| row.end <= new.start);
            for old in self.rows[first..].iter().take_while(|row| row.start < new.end) {
                let mut rule = self.rule(old.rule).clone();
                if let (false, Rule::Frame(frame)) = (rule.is_outermost(), &mut rule) {
                    frame.outermost = true;
                }
                if rule.is_outermost() {
                    let rule = marked.intern(rule);
                    marked.push(old.start.max(new.start)..old.end.min(new.end), rule, old.source);
                }
            }
        }
        other.overlay(&marked);
        self.overlay(&other);
    }

    /// Keeps only what lies in `ranges`, which are sorted.
    pub fn clip(&mut self, ranges: &[Range<u64>]) {
        for row in std::mem::take(&mut self.rows) {
            let first = ranges.partition_point(|range| range.end <= row.start);
            for range in ranges[first..].iter().take_while(|r| r.start < row.end) {
                let common = row.start.max(range.start)..row.end.min(range.end);
                self.push(common, row.rule, row.source);
            }
        }
    }

    /// Removes the rows that have `rule`, and returns their ranges.
    pub fn take(&mut self, rule: &Rule) -> Vec<Range<u64>> {
        let id = self.ids.get(rule).copied();
        let taken = self.rows.extract_if(.., |row| Some(row.rule) == id);
        taken.map(|row| row.start..row.end).collect()
    }

    /// Returns rows that give `rule` to `ranges`, which are sorted.
    pub fn uniform(ranges: &[Range<u64>], rule: Rule) -> Self {
        let mut rows = Self::default();
        let rule = rows.intern(rule);
        ranges.iter().for_each(|range| rows.push(range.clone(), rule, Source::Code));
        rows
    }

    /// Interns the rules of `other`, and returns its rows with our rule numbers.
    fn adopt(&mut self, other: &Rows) -> Vec<PackedRow> {
        let ids: Vec<_> = other.rules.iter().map(|r| self.intern(r.clone())).collect();
        let renumber = |row: &PackedRow| PackedRow { rule: ids[row.rule.0 as usize], ..*row };
        other.rows.iter().map(renumber).collect()
    }
}

/// The rows may come in any order. Of two that overlap, the one that starts first wins.
impl FromIterator<Row> for Rows {
    fn from_iter<I: IntoIterator<Item = Row>>(unsorted: I) -> Self {
        let mut rows = Self::default();
        let pack = |row: Row| (row.start..row.end, rows.intern(row.rule), row.source);
        let mut packed: Vec<_> = unsorted.into_iter().map(pack).collect();
        packed.sort_by_key(|(range, ..)| range.start);
        for (range, rule, source) in packed {
            rows.push(range, rule, source);
        }
        rows
    }
}
