//! Finds the code that can run in a call's frame: its target, and whatever that reaches by jumps.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use super::MachineCode;
use super::instruction::transfers;
use crate::synth::analysis::instruction_set::Flow;

/// A body with more code than this is taken to reach anywhere.
const MAX_BODY_BYTES: u64 = 64 << 10;
/// So is a call that leads to more bodies than this.
const MAX_BODIES: usize = 32;
/// The bodies are dropped when they hold this many ranges and exits.
const MAX_KEPT: usize = 500_000;
/// Code with no FDE is read in pieces of this size.
const PIECE_BYTES: u64 = 512;
/// A call that goes no further ahead than this may be to a label of its own function.
const OWN_LABEL_BYTES: u64 = 32;

/// The code of one FDE, or else all the code with no FDE that jumps lead to from one address.
struct Body {
    /// The code, sorted.
    ranges: Box<[Range<u64>]>,
    /// Where jumps out of the body go.
    exits: Box<[u64]>,
}

#[derive(Default)]
pub struct Reach {
    /// The bodies by their starts. `None` stands for one that could jump anywhere.
    bodies: HashMap<u64, Option<Body>>,
    kept: usize,
}

impl Reach {
    /// If a call to `target` can't be running the code at `address`, returns the start of each body
    /// that it could be running.
    pub fn misses(&mut self, code: &MachineCode, target: u64, address: u64) -> Option<Vec<u64>> {
        if self.kept > MAX_KEPT {
            *self = Self::default();
        }
        let start_of = |address| code.function_at(address).map_or(address, |it| it.start);
        let (mut starts, wanted) = (vec![start_of(target)], start_of(address));
        let mut done = 0;
        while let Some(&start) = starts.get(done) {
            let body = self.bodies.entry(start).or_insert_with(|| {
                let body = Body::read(code, start);
                self.kept += body.as_ref().map_or(1, |it| 1 + it.ranges.len() + it.exits.len());
                body
            });
            let body = body.as_ref().filter(|body| !body.contains(address))?;
            for start in body.exits.iter().copied().map(start_of) {
                if !starts.contains(&start) {
                    starts.push(start);
                }
                if start == wanted || starts.len() > MAX_BODIES {
                    return None;
                }
            }
            done += 1;
        }
        Some(starts)
    }
}

impl Body {
    fn read(code: &MachineCode, start: u64) -> Option<Self> {
        let (ranges, mut exits) = match code.function_at(start) {
            Some(function) => (vec![function.clone()], sweep(code, function)?),
            None if code.has_hidden_entries => return None,
            None => traverse(code, start)?,
        };
        exits.sort_unstable();
        exits.dedup();
        Some(Self { ranges: ranges.into(), exits: exits.into() })
    }

    fn contains(&self, address: u64) -> bool {
        let next = self.ranges.partition_point(|range| range.start <= address);
        self.ranges[..next].last().is_some_and(|range| range.contains(&address))
    }
}

/// Returns the exits of an FDE's code. All of it is decoded, since no jump leads to a landing pad.
fn sweep(code: &MachineCode, function: Range<u64>) -> Option<Vec<u64>> {
    let len = Some(function.end - function.start).filter(|&len| len <= MAX_BODY_BYTES)?;
    let bytes = code.read(function.start, len)?;
    let (mut exits, mut end, mut last_flow) = (Vec::new(), function.start, Flow::Next);
    for transfer in transfers(code.arch, &bytes, function.start) {
        match transfer.flow {
            Flow::IndirectJump => return None,
            Flow::Call => {}
            _ => exits.extend(transfer.target.filter(|target| !function.contains(target))),
        }
        end = transfer.next;
        last_flow = if transfer.is_nop { last_flow } else { transfer.flow };
    }
    // Assembly may run on into the next function. A call at the end is one that never returns.
    if last_flow == Flow::Next {
        exits.push(function.end);
    }
    (end == function.end).then_some(exits)
}

/// Follows the jumps from `start` through code with no FDE. Returns the code and its exits.
fn traverse(code: &MachineCode, start: u64) -> Option<(Vec<Range<u64>>, Vec<u64>)> {
    // Each run of instructions that has been decoded, as its start and its end.
    let mut runs = BTreeMap::<u64, u64>::new();
    let (mut waiting, mut exits, mut room) = (vec![start], Vec::new(), MAX_BODY_BYTES);
    while let Some(start) = waiting.pop() {
        if runs.range(..=start).next_back().is_some_and(|(_, &end)| start < end) {
            continue;
        }
        let next_function = code.next_function(start);
        if next_function == start {
            exits.push(start);
            continue;
        }
        let next_run = runs.range(start..).next().map_or(u64::MAX, |(&start, _)| start);
        let bytes = code.read(start, PIECE_BYTES)?;
        let (mut end, mut goes_on) = (start, true);
        for transfer in transfers(code.arch, &bytes, start) {
            end = transfer.next;
            let is_near = |target: &u64| target.wrapping_sub(end) <= OWN_LABEL_BYTES;
            match transfer.flow {
                Flow::IndirectJump => return None,
                Flow::Call => waiting.extend(transfer.target.filter(is_near)),
                _ => waiting.extend(transfer.target),
            }
            goes_on = matches!(transfer.flow, Flow::Next | Flow::Call);
            if !goes_on || end >= next_function.min(next_run) {
                break;
            }
        }
        room = room.checked_sub(Some(end - start).filter(|&len| len > 0)?)?;
        runs.insert(start, end);
        waiting.extend(goes_on.then_some(end));
    }
    Some((runs.into_iter().map(|(start, end)| start..end).collect(), exits))
}
