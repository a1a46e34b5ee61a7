//! Evaluates call frame instructions into one row of DWARF's table, and converts that row to a
//! rule.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::SharedSeed;
use foldhash::quality::SeedableRandomState;
use gimli::{CallFrameInstruction as Instruction, Encoding, UnwindExpression};

use super::expression::{readable, translate};
use crate::arch::Arch;
use crate::expression::Op;
use crate::rule::{Cfa, Frame, RegisterRule, Rule};

/// There is one column for each register that the walker tracks. Rules for vector and other
/// registers are ignored, since no frame is found through them.
const COLUMNS: usize = Arch::Aarch64.cfa_cell() as usize;
const MAX_REMEMBERED: usize = 256;

/// The byte range of an expression in the section.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ExpressionRange {
    offset: u32,
    len: u32,
}

impl From<UnwindExpression<usize>> for ExpressionRange {
    fn from(expression: UnwindExpression<usize>) -> Self {
        // A section is far smaller than 4 GiB.
        Self { offset: expression.offset as u32, len: expression.length as u32 }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Default)]
enum Column {
    #[default]
    Unchanged,
    Undefined,
    AtCfa(i64),
    CfaPlus(i64),
    Register(gimli::Register),
    At(ExpressionRange),
    Value(ExpressionRange),
}

/// Everything that determines a rule. States are compared so that equal ones are converted only
/// once.
#[derive(Clone, Copy, Eq)]
pub(super) struct RowState {
    cfa_register: Option<gimli::Register>,
    cfa_offset: i64,
    /// This overrides the register and offset without clearing them. libgcc does the same, and
    /// hand-written CFI relies on it.
    cfa_expression: Option<ExpressionRange>,
    columns: [Column; COLUMNS],
    /// A hash of the columns. It is updated incrementally, since each row changes only a few.
    digest: u64,
    /// A bit for each column that isn't `Unchanged`. Only those need comparing.
    changed: u64,
    return_column: gimli::Register,
    signal: bool,
    arch: Arch,
}

impl PartialEq for RowState {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        let rest = |s: &Self| {
            (s.changed, s.cfa_register, s.cfa_offset, s.cfa_expression, s.return_column, s.signal)
        };
        let mut left = self.changed;
        let mut changed = std::iter::from_fn(|| {
            let column = (left != 0).then(|| left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some(column)
        });
        rest(self) == rest(other)
            && changed.all(|column| self.columns[column] == other.columns[column])
    }
}

impl Hash for RowState {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.cfa_register, self.cfa_offset, self.cfa_expression, self.digest).hash(hasher);
        (self.return_column, self.signal).hash(hasher);
    }
}

/// Executes the call frame instructions that change rules.
pub(super) struct CfiEvaluator {
    pub state: RowState,
    /// What `DW_CFA_restore` goes back to.
    initial: RowState,
    remembered: Vec<RowState>,
    data_alignment: i64,
}

impl CfiEvaluator {
    /// Creates the state in which a CIE's initial instructions start.
    pub fn new(arch: Arch, cie: &gimli::CommonInformationEntry<super::Reader>) -> Self {
        let state = RowState {
            cfa_register: None,
            cfa_offset: 0,
            cfa_expression: None,
            columns: [Column::Unchanged; COLUMNS],
            digest: 0,
            changed: 0,
            return_column: cie.return_address_register(),
            signal: cie.is_signal_trampoline(),
            arch,
        };
        Self::starting_at(state, cie.data_alignment_factor())
    }

    /// Starts from `state`, which for an FDE is the state after its CIE's instructions.
    pub fn starting_at(state: RowState, data_alignment: i64) -> Self {
        Self { state, initial: state, remembered: Vec::new(), data_alignment }
    }

    /// Executes one instruction. Returns `None` if it is invalid or unsupported.
    #[inline]
    pub fn execute(&mut self, instruction: Instruction<usize>) -> Option<()> {
        use Instruction as I;
        let data_alignment = self.data_alignment;
        let scaled = |factored: i64| factored.wrapping_mul(data_alignment);
        let state = &mut self.state;
        match instruction {
            I::DefCfa { register, offset } => state.define_cfa(register, offset as i64),
            I::DefCfaSf { register, factored_offset } => {
                state.define_cfa(register, scaled(factored_offset))
            }
            I::DefCfaRegister { register } => state.define_cfa(register, state.cfa_offset),
            I::DefCfaOffset { offset } => state.cfa_offset = offset as i64,
            I::DefCfaOffsetSf { factored_offset } => state.cfa_offset = scaled(factored_offset),
            I::DefCfaExpression { expression } => state.cfa_expression = Some(expression.into()),
            I::Undefined { register } => state.set(register, Column::Undefined),
            I::SameValue { register } => state.set(register, Column::Unchanged),
            I::Offset { register, factored_offset } => {
                state.set(register, Column::AtCfa(scaled(factored_offset as i64)))
            }
            I::OffsetExtendedSf { register, factored_offset } => {
                state.set(register, Column::AtCfa(scaled(factored_offset)))
            }
            I::ValOffset { register, factored_offset } => {
                state.set(register, Column::CfaPlus(scaled(factored_offset as i64)))
            }
            I::ValOffsetSf { register, factored_offset } => {
                state.set(register, Column::CfaPlus(scaled(factored_offset)))
            }
            I::Register { dest_register, src_register } => {
                state.set(dest_register, Column::Register(src_register))
            }
            I::Expression { register, expression } => {
                state.set(register, Column::At(expression.into()))
            }
            I::ValExpression { register, expression } => {
                state.set(register, Column::Value(expression.into()))
            }
            I::Restore { register } => {
                state.set(register, self.initial.column(register).unwrap_or_default())
            }
            I::RememberState if self.remembered.len() < MAX_REMEMBERED => {
                self.remembered.push(*state)
            }
            I::RestoreState => *state = self.remembered.pop()?,
            // Signing needn't be tracked: every return address is stripped, which does nothing to
            // an unsigned one.
            I::NegateRaState | I::ArgsSize { .. } | I::Nop => {}
            _ => return None,
        }
        Some(())
    }
}

impl RowState {
    fn define_cfa(&mut self, register: gimli::Register, offset: i64) {
        self.cfa_register = Some(register);
        self.cfa_offset = offset;
        self.cfa_expression = None;
    }

    #[inline]
    fn index(&self, register: gimli::Register) -> Option<usize> {
        self.arch.cell(crate::Register(register.0.try_into().ok()?)).map(usize::from)
    }

    fn column(&self, register: gimli::Register) -> Option<Column> {
        Some(self.columns[self.index(register)?])
    }

    fn set(&mut self, register: gimli::Register, rule: Column) {
        if let Some(index) = self.index(register) {
            let column = &mut self.columns[index];
            // The hash key is random, or a crafted file could have columns whose hashes cancel out.
            // All states share the key, so that equal states have equal digests.
            let hasher = SeedableRandomState::with_seed(0, SharedSeed::global_random());
            let hash = |column: Column| hasher.hash_one((index, column));
            self.digest ^= hash(*column) ^ hash(rule);
            *column = rule;
            self.changed &= !(1 << index);
            self.changed |= u64::from(rule != Column::Unchanged) << index;
        }
    }

    pub fn rule(&self, section: &[u8], encoding: Encoding) -> Rule {
        match self.frame(section, encoding) {
            Some(frame) => Rule::Frame(frame),
            None if self.return_rule() == Some(Column::Undefined) => Rule::Outermost,
            None => Rule::Unsupported,
        }
    }

    fn return_rule(&self) -> Option<Column> {
        self.column(self.return_column)
    }

    /// Converts the state to a [`Frame`]. Returns `None` if the caller's pc or stack pointer can't
    /// be computed.
    fn frame(&self, section: &[u8], encoding: Encoding) -> Option<Frame> {
        let arch = self.arch;
        let readable = |register| readable(arch, register);
        let expression = |place: ExpressionRange, prefix: &[Op]| {
            let bytes = section.get(place.offset as usize..)?.get(..place.len as usize)?;
            translate(arch, bytes, encoding, prefix)
        };
        let register_rule = |column: Column| match column {
            Column::Unchanged | Column::Undefined => None,
            Column::AtCfa(offset) => Some(RegisterRule::AtCfa(offset)),
            Column::CfaPlus(offset) => Some(RegisterRule::CfaPlus(offset)),
            Column::Register(register) => readable(register).map(RegisterRule::Register),
            Column::At(place) => expression(place, &[Op::Cfa]).map(RegisterRule::At),
            Column::Value(place) => expression(place, &[Op::Cfa]).map(RegisterRule::Value),
        };

        let return_column = readable(self.return_column)?;
        let return_address = match self.return_rule()? {
            Column::Undefined => RegisterRule::Undefined,
            Column::Unchanged if return_column != arch.pc() => {
                RegisterRule::Register(return_column)
            }
            column => register_rule(column)?,
        };
        let cfa = match self.cfa_expression {
            Some(place) => Cfa::Expression(expression(place, &[])?),
            None => Cfa::Offset(readable(self.cfa_register?)?, self.cfa_offset),
        };
        let mut frame = Frame::new(cfa, return_address);
        frame.signal = self.signal;
        frame.own_column = arch.link().is_some_and(|link| link != return_column)
            && self.return_rule() == Some(Column::Unchanged);
        for cell in (0..arch.cfa_cell()).filter(|&cell| arch.is_restorable(cell)) {
            let (register, column) = (arch.register(cell)?, self.columns[usize::from(cell)]);
            let rule = match column {
                // This column holds the return address, not the value that the caller's link
                // register had before the call.
                _ if register == return_column && arch.link() == Some(register) => continue,
                Column::Unchanged => continue,
                Column::Undefined if register == arch.sp() => continue,
                _ if register == arch.sp() => register_rule(column)?,
                _ => register_rule(column).unwrap_or(RegisterRule::Undefined),
            };
            frame.registers.push((register, rule));
        }
        // This is how `setcontext` and coroutine libraries link one stack to another.
        let loads_cfa = matches!(&frame.cfa, Cfa::Expression(e) if e.0.contains(&Op::Load(8)));
        frame.switches_stack = loads_cfa || frame.register(arch.sp()).is_some();
        Some(frame)
    }
}
