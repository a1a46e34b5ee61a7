//! Divides each function's samples among its lines and its addresses.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::label::{LabelKey, Position};
use crate::profile::{Location, LocationId, ModuleId, ModuleKind, Profile, TextId};

/// The samples in some code. A recursive stack counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Cost {
    /// The samples with the code in their innermost frame, or in what was inlined into that.
    pub own: u64,
    /// Those, and the samples in what the code calls.
    pub total: u64,
}

/// One function of one module, whether it was inlined or not.
pub(super) struct Function {
    pub key: LabelKey,
    pub module: ModuleId,
    pub cost: Cost,
    /// The files that its lines are in, with the one that has the most samples first.
    pub files: Vec<FileLines>,
    /// The samples in code that has no line.
    pub without_line: Cost,
    pub addresses: BTreeMap<u64, Cost>,
}

pub(super) struct FileLines {
    pub file: TextId,
    /// One of the locations whose line is in this file.
    pub location: Location,
    pub lines: BTreeMap<u32, Cost>,
}

impl FileLines {
    /// Returns the sum of the lines' totals.
    pub fn total(&self) -> u64 {
        self.lines.values().fold(0, |sum, cost| cost.total.saturating_add(sum))
    }

    pub fn last_line(&self) -> u32 {
        self.lines.last_key_value().map_or(0, |(&line, _)| line)
    }
}

/// A part of a function that has a cost of its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Whole,
    Line(Option<Position>),
    Address(u64),
}

struct Cell {
    cost: Cost,
    location: Location,
    /// The number of the last sample that was added to the total.
    last_sample: Option<usize>,
}

/// The cells that a location adds to. Only those of a function's innermost frame there get its own
/// samples, since a function can be inlined into itself.
#[derive(Clone, Default)]
struct Charges {
    own: Vec<usize>,
    total: Vec<usize>,
}

/// Returns what a reader must know about the lines of this kind of module.
pub(super) fn caveat(kind: ModuleKind) -> Option<&'static str> {
    (kind == ModuleKind::Java).then_some(
        "In compiled Java, samples may be on a nearby line unless the JVM has \
         -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints.",
    )
}

/// Returns the functions that `is_wanted` accepts and that have samples, with the costliest first.
pub(super) fn functions(
    profile: &Profile,
    mut is_wanted: impl FnMut(LabelKey) -> bool,
) -> Vec<Function> {
    let mut cells: IndexMap<(ModuleId, LabelKey, Part), Cell, RandomState> = IndexMap::default();
    let mut charges: SecondaryMap<LocationId, Charges> = SecondaryMap::new();
    for (id, &location) in profile.locations() {
        let mut innermost = HashMap::default();
        for (key, position) in LabelKey::placed(profile, id, false) {
            let (key, line) = (key.out_of_line(), position.filter(|&(_, line)| line > 0));
            if is_wanted(key) {
                let indexes =
                    [Part::Whole, Part::Line(line), Part::Address(location.address)].map(|part| {
                        let entry = cells.entry((location.module, key, part));
                        let index = entry.index();
                        entry.or_insert(Cell {
                            cost: Cost::default(),
                            location,
                            last_sample: None,
                        });
                        index
                    });
                charges[id].total.extend(indexes);
                innermost.insert(key, indexes);
            }
        }
        charges[id].own.extend(innermost.into_values().flatten());
    }
    for (number, (_, sample, value)) in profile.samples().enumerate() {
        let locations = &profile[sample.stack].locations;
        // Python's frames lie inside the evaluator's, so the sample is at an instruction of that too.
        let is_python = |id: LocationId| profile[profile[id].module].kind == ModuleKind::Python;
        let evaluator = locations.iter().position(|&id| !is_python(id)).filter(|&depth| depth > 0);
        let innermost =
            locations.first().into_iter().chain(evaluator.map(|depth| &locations[depth]));
        for &index in innermost.flat_map(|&id| &charges[id].own) {
            cells[index].cost.own = cells[index].cost.own.saturating_add(value);
        }
        for &index in locations.iter().flat_map(|&id| &charges[id].total) {
            let cell = &mut cells[index];
            if cell.last_sample.replace(number) != Some(number) {
                cell.cost.total = cell.cost.total.saturating_add(value);
            }
        }
    }
    gather(cells.into_iter().filter(|(_, cell)| cell.cost.total > 0))
}

fn gather(cells: impl Iterator<Item = ((ModuleId, LabelKey, Part), Cell)>) -> Vec<Function> {
    let mut functions: IndexMap<(ModuleId, LabelKey), Function, RandomState> = IndexMap::default();
    let mut file_indexes = HashMap::default();
    for ((module, key, part), Cell { cost, location, .. }) in cells {
        let function = functions.entry((module, key)).or_insert_with(|| Function {
            key,
            module,
            cost: Cost::default(),
            files: Vec::new(),
            without_line: Cost::default(),
            addresses: BTreeMap::new(),
        });
        match part {
            Part::Whole => function.cost = cost,
            Part::Address(address) => drop(function.addresses.insert(address, cost)),
            Part::Line(None) => function.without_line = cost,
            Part::Line(Some((file, line))) => {
                let index = *file_indexes.entry((module, key, file)).or_insert_with(|| {
                    function.files.push(FileLines { file, location, lines: BTreeMap::new() });
                    function.files.len() - 1
                });
                function.files[index].lines.insert(line, cost);
            }
        }
    }
    let mut functions = Vec::from_iter(functions.into_values());
    for function in &mut functions {
        function.files.sort_by_cached_key(|file| Reverse(file.total()));
    }
    functions.sort_by_key(|function| Reverse((function.cost.total, function.cost.own)));
    functions
}
