//! Runs chunks in the BPF interpreter, so that they can be checked against their table.

use std::mem::offset_of;
use std::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use super::{Chunk, Chunks, EntryPoint, StepState, Stepped, callee};
use crate::layout::RuleWord;
use crate::{Outcome, Registers};
use ehbpf_ir::bpf::Insn;
use ehbpf_ir::bpf::interpret::{self, BpfMemory, Trap};
use ehbpf_ir::{Helper, Width};

const EFAULT: i64 = 14;

pub struct Runner {
    /// The covered ranges, sorted, each with the index of its chunk.
    pages: Vec<(Range<u64>, usize)>,
    /// Each chunk's `find` and `step`, linked.
    programs: Vec<[Vec<Insn>; 2]>,
}

impl Chunks {
    pub fn runner(&self) -> Runner {
        let mut pages = Vec::new();
        for (index, chunk) in self.iter().enumerate() {
            pages.extend(chunk.pages.iter().map(|pages| (pages.clone(), index)));
        }
        pages.sort_by_key(|(pages, _)| pages.start);
        let programs = self
            .iter()
            .map(|chunk| [EntryPoint::Find, EntryPoint::Step].map(|role| chunk.linked(role)));
        Runner { pages, programs: programs.collect() }
    }
}

impl Chunk {
    /// Links an entry point with the functions that it may call, which follow it.
    fn linked(&self, role: EntryPoint) -> Vec<Insn> {
        let mut insns = Vec::new();
        let mut starts = vec![0; self.functions.len()];
        for (index, (_, code)) in
            self.functions.iter().enumerate().rev().filter(|(_, f)| f.0 == role)
        {
            starts[index] = insns.len();
            insns.extend(code);
        }
        for (at, insn) in insns.iter_mut().enumerate() {
            if let Some(callee) = callee(*insn) {
                insn.imm = starts[callee] as i32 - at as i32 - 1;
            }
        }
        insns
    }
}

impl Runner {
    /// Runs `find` on an ELF address. An address that no chunk covers has no CFI.
    pub fn word_at(&self, address: u64) -> Result<RuleWord, Trap> {
        let Some([find, _]) = self.programs_at(address) else {
            return Ok(RuleWord::NO_CFI);
        };
        let helpers = &mut |helper, _: &[u64], _: &mut BpfMemory| Err(Trap::NoHelper(helper));
        interpret::run(find, &[address], &mut BpfMemory::default(), helpers, find.len() as u64)
            .map(RuleWord)
    }

    /// Applies the extended rule at an ELF address, as `Table::step` does. Returns `None` for
    /// [`Stepped::Declined`].
    pub fn step(
        &self,
        address: u64,
        bias: u64,
        registers: &mut Registers,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Result<Option<Result<bool, Outcome>>, Trap> {
        let Some([_, step]) = self.programs_at(address) else {
            return Ok(None);
        };
        let (arch, mut state) = (registers.arch(), StepState::new_zeroed());
        state.address_mask = !registers.stripped;
        for cell in 0..arch.cfa_cell() {
            state.frame.values[usize::from(cell)] = registers.cell(cell).unwrap_or(0);
            state.frame.known |= u64::from(registers.cell(cell).is_some()) << cell;
        }
        state.frame.values[usize::from(arch.bias_cell())] = bias;
        let mut memory = BpfMemory::default();
        let state = memory.add(state.as_bytes());

        let helpers = &mut |helper, args: &[u64], memory: &mut BpfMemory| match (helper, args) {
            (Helper::ProbeReadUser, &[buffer, 8, address]) => {
                let word = read(address);
                memory.store(buffer, Width::U64, word.unwrap_or(0))?;
                Ok(word.map_or(-EFAULT as u64, |_| 0))
            }
            _ => Err(Trap::NoHelper(helper)),
        };
        let args = [self.word_at(address)?.operand(), state];
        let exact = match interpret::run(step, &args, &mut memory, helpers, step.len() as u64)? {
            result if result == Stepped::Caller as u64 => false,
            result if result == Stepped::Interrupted as u64 => true,
            result if result == Stepped::Outermost as u64 => return Ok(Some(Err(Outcome::Whole))),
            _ => return Ok(None),
        };
        let mut load = |offset: usize| memory.load(state + offset as u64, Width::U64);
        let known = load(offset_of!(StepState, frame.known))?;
        for cell in 0..arch.cfa_cell() {
            let value = load(offset_of!(StepState, frame.values) + 8 * usize::from(cell))?;
            registers.put(cell, (known >> cell & 1 != 0).then_some(value));
        }
        Ok(Some(Ok(exact)))
    }

    fn programs_at(&self, address: u64) -> Option<&[Vec<Insn>; 2]> {
        let (pages, chunk) =
            self.pages.get(self.pages.partition_point(|(pages, _)| pages.end <= address))?;
        pages.contains(&address).then(|| &self.programs[*chunk])
    }
}
