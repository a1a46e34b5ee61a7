//! A synthetic machine state, in which every register and every word of memory has a different
//! value.

use std::fmt;
use std::ops::Range;

use crate::arch::Arch;
use crate::table::Table;
use crate::table::layout::CELLS;
use crate::walk::{Incomplete, Outcome, Registers};

const STACK: u64 = 0x7000_0000_0000;
const EXPRESSION_ADDRESSES: usize = 32;
const EXPRESSION_ROUNDS: u64 = 2;

pub(super) struct SyntheticState {
    pub address: u64,
    pub registers: Registers,
    seed: u64,
}

/// The result of unwinding one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub(super) enum StepResult {
    Caller {
        /// The caller's registers, indexed by cell number.
        registers: [Option<u64>; CELLS],
        signal: bool,
    },
    Outermost,
    /// The rule couldn't be evaluated.
    Failed,
    /// The walker rejected the caller that the rule computed.
    Refused,
    NoRule,
}

impl SyntheticState {
    pub const BIAS: u64 = 0x5555_0000_0000;

    /// Creates a state at an ELF address. All values lie above the stack pointer, so that a CFA
    /// computed from any of them is plausible.
    pub fn new(arch: Arch, address: u64, round: u64) -> Self {
        let seed = mix(address ^ mix(round));
        let mut registers =
            Registers::of(arch, address.wrapping_add(Self::BIAS), STACK + (seed & 0xfff8));
        for register in
            (0..arch.cfa_cell()).filter(|&c| !arch.is_vital(c)).flat_map(|c| arch.register(c))
        {
            registers.set(register, above_stack(seed.wrapping_add(register.0.into())));
        }
        if let Some(link) = arch.link() {
            let signature = seed & arch.usual_pointer_auth_mask();
            registers.set(link, above_stack(!seed) | signature);
        }
        Self { address, registers, seed }
    }

    /// Returns extra states for a row with an expression, which may depend on the pc, as a PLT's
    /// does, or branch on any value.
    pub fn for_expression(arch: Arch, row: Range<u64>) -> impl Iterator<Item = Self> {
        let rounds =
            move |address| (0..EXPRESSION_ROUNDS).map(move |round| Self::new(arch, address, round));
        row.step_by(1 << arch.instruction_shift()).take(EXPRESSION_ADDRESSES).flat_map(rounds)
    }

    pub fn memory(&self, address: u64) -> u64 {
        above_stack(address & !self.registers.arch().tag_mask() ^ self.seed)
    }

    /// Unwinds one frame with the table.
    pub fn step(&self, table: &Table) -> StepResult {
        let mut registers = self.registers;
        let mut read = |address| Some(self.memory(address));
        let result =
            table.step(table.word_at(self.address), Self::BIAS, &mut registers, false, &mut read);
        StepResult::of(result, &registers)
    }

    /// Returns whether a walker may reject this step, because it is valid CFI but impossible on a
    /// real stack.
    pub fn is_implausible(&self, step: &StepResult) -> bool {
        let StepResult::Caller { registers, signal } = step else {
            return false;
        };
        let arch = self.registers.arch();
        let [pc, sp] = [arch.pc(), arch.sp()].map(|register| registers[usize::from(register.0)]);
        pc == Some(0) || (!signal && sp <= Some(self.registers.sp()))
    }
}

impl StepResult {
    pub fn caller(registers: &Registers, signal: bool) -> Self {
        let arch = registers.arch();
        let is_compared = |&cell: &u8| arch.is_restorable(cell) || cell == arch.pc().0;
        let registers =
            std::array::from_fn(|cell| registers.cell(Some(cell as u8).filter(is_compared)?));
        Self::Caller { registers, signal }
    }

    pub fn of(result: Result<bool, Outcome>, registers: &Registers) -> Self {
        match result {
            Ok(signal) => Self::caller(registers, signal),
            Err(Outcome::Whole) => Self::Outermost,
            Err(Outcome::Incomplete(Incomplete::NoCfi)) => Self::NoRule,
            Err(Outcome::Incomplete(Incomplete::BadFrame)) => Self::Refused,
            Err(Outcome::Incomplete(_)) => Self::Failed,
        }
    }

    /// Says how this differs from what was expected.
    pub fn difference(&self, arch: Arch, expected: &Self) -> String {
        if let (Self::Caller { registers: got, .. }, Self::Caller { registers: wanted, .. }) =
            (self, expected)
            && let Some(number) = (0..CELLS).rfind(|&number| got[number] != wanted[number])
            && let Some(register) = arch.register(number as u8)
        {
            let text =
                |value: Option<u64>| value.map_or("unknown".into(), |value| format!("{value:#x}"));
            let register = register.display(arch);
            return format!(
                "{register} = {} in place of {}",
                text(got[number]),
                text(wanted[number])
            );
        }
        format!("{self} in place of {expected}")
    }
}

impl fmt::Display for StepResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Caller { signal: false, .. } => "a caller",
            Self::Caller { signal: true, .. } => "an interrupted frame",
            Self::Outermost => "the outermost frame",
            Self::Failed => "an unusable rule",
            Self::Refused => "an impossible caller",
            Self::NoRule => "no rule",
        })
    }
}

fn above_stack(seed: u64) -> u64 {
    STACK + (1 << 40) + (mix(seed) >> 24)
}

/// The finalizer of SplitMix64.
fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}
