//! Checks a frame's own rule against its code, where its caller's code can't vouch for the step.
//!
//! A quick look at the nearest return comes first. If that disagrees with the rule, the whole function
//! is analysed, and only that analysis can refuse a step.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::MachineCode;
use crate::jit::{CodeSource, JitRule, Line, rule_by_nearest_return};
use crate::layout::RuleKind;
use crate::rows::Rows;
use crate::synth::Correction;
use crate::{FrameAddress, Row, Source, Table, synth};

/// How many instructions the quick look may decode.
const LOOK_AHEAD: u64 = 128;
/// The quick look reads code in pieces of this size.
const PIECE_BYTES: u64 = 1024;
/// A larger function is not analysed.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;
/// How many instructions all analyses of one binary may decode.
const BUDGET: u64 = 32 << 20;
/// A function with no return nearby is analysed too, within these two limits. Compilers' large
/// functions often have none, and analysing them all takes seconds.
const MAX_UNSUSPECTED_BYTES: u64 = 4 << 10;
const UNSUSPECTED_BUDGET: u64 = 32 << 10;
/// How many looks may find no return, for one function under one caller.
const MAX_LOOKS: u8 = 3;
/// The addresses that have had their look are forgotten when there are this many.
const MAX_ADDRESSES: usize = 200_000;

#[derive(Default)]
pub struct Audits {
    looked_at: HashSet<u64>,
    /// How many looks a function has had under a caller, by its start and the return address. Once one
    /// agrees, that caller vouches for the function as a direct call would.
    looks: HashMap<(u64, u64), u8>,
    /// The starts of the functions that have been analysed.
    analysed: HashSet<u64>,
    work: u64,
    /// The instructions with wrong CFI, by their addresses.
    corrections: BTreeMap<u64, Correction>,
    /// The corrections that haven't been taken yet.
    repairs: Vec<Row>,
}

impl Audits {
    /// Analyses a frame's function if a quick look casts doubt on its rule.
    pub fn look_at(&mut self, code: &MachineCode, table: &Table, frame: FrameAddress, caller: u64) {
        if self.looked_at.len().max(self.looks.len()) >= MAX_ADDRESSES {
            (self.looked_at, self.looks) = Default::default();
        }
        let address = frame.lookup_address();
        if self.looked_at.contains(&address) {
            return;
        }
        let function = code.function_at(address).filter(|it| !self.analysed.contains(&it.start));
        let Some(function) = function else { return };
        let looks = self.looks.entry((function.start, caller)).or_default();
        if *looks == MAX_LOOKS {
            return;
        }
        self.looked_at.insert(address);
        let is_contradicted = contradicts_nearest_return(code, table, frame);
        *looks = if is_contradicted.is_some() { MAX_LOOKS } else { *looks + 1 };
        let is_cheap = function.end - function.start <= MAX_UNSUSPECTED_BYTES
            && self.work < UNSUSPECTED_BUDGET;
        if is_contradicted.unwrap_or(is_cheap) {
            self.analyse(code, table, address);
        }
    }

    /// Analyses the function around `address`, unless that has been done.
    pub fn analyse(&mut self, code: &MachineCode, table: &Table, address: u64) {
        let function = code.function_at(address).filter(|function| {
            function.end - function.start <= MAX_FUNCTION_BYTES
                && self.work < BUDGET
                && self.analysed.insert(function.start)
        });
        let Some((function, image)) = function.and_then(|it| Some((it, code.image()?))) else {
            return;
        };
        let mut left = BUDGET - self.work;
        for correction in synth::corrections(&image, table, &function, &mut left) {
            let (start, end) = (correction.code.start, correction.code.end);
            self.repairs.push(Row {
                start,
                end,
                rule: correction.rule.clone(),
                source: Source::Code,
            });
            self.corrections.insert(start, correction);
        }
        self.work = BUDGET - left;
    }

    /// Returns whether the table's rule at `address` has been found to miss the return address.
    pub fn is_wrong(&self, table: &Table, address: u64) -> bool {
        self.corrections.range(..=address).next_back().is_some_and(|(_, correction)| {
            correction.code.contains(&address)
                && correction.moves_caller
                && table.lookup(address).as_ref() == Some(&correction.wrong)
        })
    }

    pub fn take_repairs(&mut self) -> Option<Rows> {
        (!self.repairs.is_empty()).then(|| self.repairs.drain(..).collect())
    }
}

/// Returns `None` if no return is near.
fn contradicts_nearest_return(
    code: &MachineCode,
    table: &Table,
    frame: FrameAddress,
) -> Option<bool> {
    let (arch, word) = (table.arch(), table.word_at(frame.lookup_address()));
    let base = match word.kind() {
        RuleKind::Sp => arch.sp(),
        RuleKind::Fp => arch.fp(),
        kind => return Some(kind == RuleKind::Extended),
    };
    let mut file = FileCode { code, start: 0, piece: Cow::Borrowed(&[]) };
    let (shown, sets_fp) = rule_by_nearest_return(arch, frame, &mut file, LOOK_AHEAD)?;
    let described = word.return_depth(arch).map(|depth| word.operand().wrapping_sub(depth) as i64);
    let offset = (!shown.has(JitRule::IN_REGISTER)).then_some(shown.return_address.into());
    Some(match (shown.base == base.0 && !shown.has(JitRule::USES_SAVED_SP), base == arch.fp()) {
        (true, _) => described != offset,
        // An epilogue needn't use the frame pointer, but it must restore it.
        (false, true) => sets_fp || shown.frame_record().is_none(),
        // On aarch64, CFI counts from the stack pointer even in a frame that has a frame pointer.
        (false, false) => arch.link().is_none(),
    })
}

struct FileCode<'a> {
    code: &'a MachineCode,
    start: u64,
    piece: Cow<'a, [u8]>,
}

impl CodeSource for FileCode<'_> {
    fn is_code(&mut self, address: u64) -> bool {
        self.code.read(address, 1).is_some()
    }

    fn line(&mut self, address: u64) -> Option<Line> {
        if address.wrapping_sub(self.start) >= self.piece.len() as u64 {
            (self.start, self.piece) = (address, self.code.read(address, PIECE_BYTES)?);
        }
        // The segment's last line is filled up with zeros.
        let (mut line, bytes): (Line, _) = ([0; _], &self.piece[(address - self.start) as usize..]);
        line.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        Some(line)
    }
}
