//! Decides which pages each chunk covers, and builds each chunk's IR.

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::EntityRef;

use super::cluster::cluster;
use super::{Chunk, ELSEWHERE, EntryPoint, PAGE_SHIFT, aarch64, cost, record, tree, x86_64};
use crate::elf::Image;
use crate::layout::{RuleKind, RuleWord};
use crate::{Arch, Table};
use ehbpf_ir::Module;
use ehbpf_ir::bpf::{self, RelocationTarget};

/// How much code is decoded at a time.
const SWEEP_BYTES: u64 = 1 << 20;

/// A table cut into chunks, which can be compiled in any order.
pub struct ChunkPlan<'t> {
    table: &'t Table,
    rows: Vec<(Range<u64>, u32)>,
    pages: Vec<Vec<Range<u64>>>,
}

impl<'t> ChunkPlan<'t> {
    /// Splits a table into chunks. `image` is read only if more than one chunk is needed.
    pub fn new(table: &'t Table, image: Option<&Image<'_>>) -> Self {
        let mut plan = Self::of_pages(table, Vec::new());
        let (numbers, costs) = plan.page_costs();
        let fits = costs.iter().sum::<usize>() <= cost::VERIFIER_BUDGET;
        let calls = image.filter(|_| !fits).map_or(Vec::new(), |image| calls(image, &numbers));
        for members in cluster(&costs, calls, cost::VERIFIER_BUDGET) {
            let runs = members.chunk_by(|&a, &b| numbers[a] + 1 == numbers[b]);
            let addresses = |run: &[usize]| {
                let start = numbers[run[0]] << PAGE_SHIFT;
                start..start.saturating_add((run.len() as u64) << PAGE_SHIFT)
            };
            plan.pages.push(runs.map(addresses).collect());
        }
        plan
    }

    /// Creates a plan with these [`pages`](Self::pages).
    pub fn of_pages(table: &'t Table, pages: Vec<Vec<Range<u64>>>) -> Self {
        Self { table, rows: table.ranges().collect(), pages }
    }

    /// The ELF addresses that each chunk covers.
    pub fn pages(&self) -> &[Vec<Range<u64>>] {
        &self.pages
    }

    pub fn modules(&self) -> impl Iterator<Item = Module> {
        (0..self.pages.len()).map(|index| self.module(index))
    }

    pub fn compile(&self, index: usize) -> Result<Chunk, bpf::Error> {
        let module = self.module(index);
        let mut functions = Vec::new();
        for (id, mut code) in bpf::compile(&module)? {
            for (at, symbol) in code.references {
                if let RelocationTarget::Function(callee) = symbol {
                    code.insns[at].imm = callee.index() as i32;
                }
            }
            let finds = module.functions()[id].params == EntryPoint::Find.params();
            functions.push((if finds { EntryPoint::Find } else { EntryPoint::Step }, code.insns));
        }
        Ok(Chunk { pages: self.pages[index].clone(), functions })
    }

    fn module(&self, index: usize) -> Module {
        let leaves = self.leaves(&self.pages[index]);
        let extended = leaves.iter().filter(|(_, word)| word.kind() == RuleKind::Extended);
        let extended: BTreeSet<_> = extended.map(|(_, word)| word.0).collect();
        let module = Module::new();
        tree::find(&module, &leaves);
        record::step(&module, self.table, extended.into_iter().map(RuleWord));
        module
    }

    /// Returns each address at which the result of `find` changes, starting from 0.
    fn leaves(&self, pages: &[Range<u64>]) -> Vec<(u64, RuleWord)> {
        let mut leaves = vec![(0, ELSEWHERE)];
        let mut from = |start: u64, word: RuleWord| {
            leaves.pop_if(|last| last.0 == start);
            if leaves.last().is_none_or(|last| last.1 != word) {
                leaves.push((start, word));
            }
        };
        for pages in pages {
            from(pages.start, RuleWord::NO_CFI);
            let first = self.rows.partition_point(|(row, _)| row.end <= pages.start);
            for (row, number) in
                self.rows[first..].iter().take_while(|(row, _)| row.start < pages.end)
            {
                from(row.start.max(pages.start), self.table.words()[*number as usize]);
                from(row.end.min(pages.end), RuleWord::NO_CFI);
            }
            from(pages.end, ELSEWHERE);
        }
        leaves
    }

    /// Returns the number of each page that has rows, and an upper bound on each one's cost.
    fn page_costs(&self) -> (Vec<u64>, Vec<usize>) {
        let words = self.table.words().iter();
        let records: Vec<_> = words
            .map(|&word| {
                (word.kind() == RuleKind::Extended)
                    .then(|| cost::record(self.table, word))
                    .flatten()
            })
            .collect();
        let mut last_charged = vec![None; records.len()];
        let (mut numbers, mut costs, mut previous_end) = (Vec::new(), Vec::new(), 0);
        for (row, number) in &self.rows {
            let gap = usize::from(std::mem::replace(&mut previous_end, row.end) != row.start);
            for page in row.start >> PAGE_SHIFT..=(row.end - 1) >> PAGE_SHIFT {
                if numbers.last() != Some(&page) {
                    numbers.push(page);
                    // A page may need two extra leaves: one for a gap at its end, and one for where
                    // another chunk begins.
                    costs.push(2 * cost::ROW);
                }
                let is_new = last_charged[*number as usize].replace(page) != Some(page);
                let record = records[*number as usize].filter(|_| is_new).unwrap_or(0);
                costs[numbers.len() - 1] += (1 + gap) * cost::ROW + record;
            }
        }
        (numbers, costs)
    }
}

/// Returns the callee's and the caller's index in `pages` for each direct call.
fn calls(image: &Image<'_>, pages: &[u64]) -> Vec<(u32, u32)> {
    let index = |address: u64| Some(pages.binary_search(&(address >> PAGE_SHIFT)).ok()? as u32);
    let mut calls = Vec::new();
    for code in image.headers.code() {
        for start in code.clone().step_by(SWEEP_BYTES as usize) {
            // Unreadable code is not an error: its calls are just missing from the graph.
            let bytes = image.read(start, SWEEP_BYTES.min(code.end - start)).unwrap_or_default();
            let visit = |site, target| calls.extend(index(target).zip(index(site)));
            match image.headers.arch {
                Arch::X86_64 => x86_64::calls(&bytes, start, visit),
                Arch::Aarch64 => aarch64::calls(&bytes, start, visit),
            }
        }
    }
    calls
}
