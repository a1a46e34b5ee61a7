//! A function's lines, files and inlined calls, decoded once so that look-ups can use binary search.

use std::ops::Range;

use crate::{GoFunction, PcValues};

/// The most runs that are kept from one table. Only a function of several megabytes has so many.
const MAX_RUNS: usize = 1 << 20;

/// The decoded tables of one function's lines, files and inlined calls.
#[derive(Debug)]
pub struct SourcePositions {
    pub(crate) lines: Runs,
    pub(crate) files: Runs,
    pub(crate) inlines: Runs,
}

/// Sorted address ranges, each with the value that holds throughout it.
#[derive(Debug)]
pub(crate) struct Runs(Vec<(Range<u64>, i32)>);

impl SourcePositions {
    /// Decodes the tables of `function`.
    pub fn of(function: &GoFunction) -> Self {
        let runs = |values: PcValues| Runs(values.take(MAX_RUNS).collect());
        Self {
            lines: runs(function.lines()),
            files: runs(function.file_indexes()),
            inlines: runs(function.inline_indexes()),
        }
    }

    /// Returns the first address after `address` at which the line, the file or the inlined call changes.
    pub fn next_change(&self, address: u64) -> Option<u64> {
        let all = [&self.lines, &self.files, &self.inlines];
        all.into_iter().filter_map(|runs| Some(runs.ending_after(address)?.0.end)).min()
    }
}

impl Runs {
    pub fn at(&self, address: u64) -> Option<i32> {
        self.ending_after(address).filter(|run| run.0.start <= address).map(|run| run.1)
    }

    fn ending_after(&self, address: u64) -> Option<&(Range<u64>, i32)> {
        self.0.get(self.0.partition_point(|run| run.0.end <= address))
    }
}
