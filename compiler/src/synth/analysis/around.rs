//! Gives rules to the functions around some addresses, and reads no other code but their callees'.

use super::discover::Discovery;
use super::instruction_set::InstructionSet;
use super::padding::FUNCTION_ALIGNMENT;
use super::state::State;
use super::trace::TraceScope;
use super::trampolines::Trampoline;
use crate::Arch;
use crate::rows::Rows;
use crate::rule::Rule;
use crate::synth::program::Program;

/// How far before an address a function is looked for, at each attempt.
const REACHES: [u64; 4] = [2 << 10, 16 << 10, 128 << 10, 1 << 20];
/// The work budget for one address, in instructions.
const BUDGET: u64 = 4 << 20;
const MAX_SEARCHED_AHEAD: u64 = 64 << 10;
const MAX_TRAMPOLINE_BYTES: u64 = 9;
/// If an address gets no rule, the code this close to it is given up on too.
const GIVEN_UP_BYTES: u64 = 2 << 10;

/// `symbols` is sorted. Each address in a gap gets a rule: if the analysis proves none, it is treated
/// as JIT code is, for which a sampled stack can settle what the code leaves open.
pub fn discover_around<S: InstructionSet>(
    program: Program,
    symbols: &[u64],
    addresses: &[u64],
) -> Rows {
    let mut discovery = Discovery::<S>::new(program);
    discovery.program.is_sure_start = is_sure_start::<S>;
    discovery.follows_calls = false;
    let like_jit_code = discovery.program.rules.intern(Rule::FramePointer);
    for &address in addresses {
        let Some(gap) = discovery.program.gap_at(address) else { continue };
        discovery.program.set_budget(BUDGET);
        discovery.claim_signal_trampoline(address);
        let mut first = None;
        for reach in REACHES {
            if first.is_none() && discovery.program.claim_at(address).is_none() {
                first = discovery.function_before(address, reach, symbols);
            }
        }
        first.into_iter().for_each(|first| discovery.guess_entries(first..address + 1));
        if discovery.program.claim_at(address).is_none() {
            discovery.claim_fiber_roots(&[], symbols);
        }

        let program = &mut discovery.program;
        if program.claim_at(address).is_none() {
            let function = program.between_boundaries(address);
            let mut start = function.start.max(address.saturating_sub(GIVEN_UP_BYTES));
            let end = function.end.min(address + GIVEN_UP_BYTES).min(gap.end);
            while start <= address {
                program.claim(start..end, like_jit_code);
                start = program.claim_at(start).map_or(end, |(end, _)| end);
            }
        }
    }
    discovery.program.into_claims()
}

impl<S: InstructionSet> Discovery<'_, S> {
    /// A handler's return address is the start of its trampoline, so `address` may be the byte before.
    fn claim_signal_trampoline(&mut self, address: u64) {
        let near = address.saturating_sub(MAX_TRAMPOLINE_BYTES)..=address + 1;
        let aligned = near.filter(|start| start.is_multiple_of(S::INSTRUCTION_ALIGNMENT));
        if let Some(Trampoline { start, bytes, rule }) =
            aligned.rev().find_map(|start| S::signal_trampoline(&self.program, start))
        {
            let rule = self.program.rules.intern(rule);
            self.program.claim(bytes.start..start, rule);
            self.program.claim(start..bytes.end, rule);
        }
    }

    /// Returns an address within `reach` before `address` from which functions can be guessed in
    /// order. Sets the boundaries around `address` too.
    fn function_before(&mut self, address: u64, reach: u64, symbols: &[u64]) -> Option<u64> {
        let (program, step) = (&self.program, FUNCTION_ALIGNMENT as usize);
        let gap = program.gap_at(address)?;
        let near = gap.start.max(address.saturating_sub(reach))..gap.end.min(address + reach);
        let (earlier, later) = symbols.split_at(symbols.partition_point(|&it| it <= address));
        let symbols = earlier.last().into_iter().chain(later.first()).copied();
        let symbols = Vec::from_iter(symbols.filter(|symbol| near.contains(symbol)));

        let aligned = address & !(FUNCTION_ALIGNMENT - 1);
        let is_start = |&entry: &u64| is_sure_start::<S>(program, entry);
        let before = (near.start..=aligned).rev().step_by(step).find(is_start);
        let later = aligned + FUNCTION_ALIGNMENT..gap.end.min(address + MAX_SEARCHED_AHEAD);
        let after = before.and_then(|_| later.step_by(step).find(is_start));
        let known = before.into_iter().chain(symbols.iter().copied().filter(|&it| it <= address));
        let known = known.max().or((near.start == gap.start).then_some(gap.start));
        self.program.set_boundaries(symbols, before.into_iter().chain(after).collect());
        known.or_else(|| self.first_whole_function(near.start, address))
    }

    /// Returns the first address in the range that is sure to start a function, because the code
    /// builds a frame, makes a call and returns.
    fn first_whole_function(&mut self, start: u64, last: u64) -> Option<u64> {
        let program = &self.program;
        let aligned = start.next_multiple_of(S::ENTRY_ALIGNMENT)..=last;
        aligned.step_by(S::ENTRY_ALIGNMENT as usize).find(|&entry| {
            let mut trace =
                || self.tracer.trace(program, entry, &State::entry(), &TraceScope::Candidate);
            program.claim_at(entry).is_some()
                || S::may_follow_data(program, entry)
                    && trace().is_some_and(|trace| trace.serves_caller && trace.has_aligned_call)
        })
    }
}

/// Returns whether aligned code follows the filler that a linker puts between functions, or sets up a
/// frame pointer right after a trap or a return. A single byte of filler may be the end of an
/// instruction.
fn is_sure_start<S: InstructionSet>(program: &Program, entry: u64) -> bool {
    const FILLER: u8 = 0xcc;
    const RET: u8 = 0xc3;
    const UD2: [u8; 2] = [0x0f, 0x0b];
    const PROLOGUE: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
    let is_aligned = S::ARCH == Arch::X86_64 && entry.is_multiple_of(FUNCTION_ALIGNMENT);
    match is_aligned.then(|| program.memory.data::<6>(entry.wrapping_sub(2))).flatten() {
        Some([RET | FILLER, FILLER, first, ..]) => first != FILLER,
        Some([a, b, code @ ..]) => {
            code == PROLOGUE && ([a, b] == UD2 || [RET, FILLER].contains(&b))
        }
        None => false,
    }
}
