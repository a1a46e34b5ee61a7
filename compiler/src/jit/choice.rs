//! Chooses a frame's rule. The code proposes rules, and the stack must bear one out.

use super::code::{CodeSource, follows_call};
use super::paths::{Budget, Path, Paths};
use super::rule::{JitFrame, JitRule};
use super::{Habits, epilogue, prologue};
use crate::walk::Incomplete;

/// How many rules of each analysis are tried.
const MAX_PROPOSALS: usize = 4;
/// How many addresses are tried as a function's start.
const MAX_STARTS: usize = 16;
/// A larger frame is not searched for return addresses.
const MAX_SEARCHED_WORDS: u64 = 512;

pub enum Choice {
    Found {
        rule: JitRule,
        /// The lines of code that the rule depends on.
        lines: Vec<u64>,
        /// Whether the code shows the rule. If not, it is the frame pointer's, as a last resort.
        is_shown: bool,
    },
    /// The code gives this rule, but this stack can't confirm it.
    Unconfirmed(JitRule, Vec<u64>),
    None,
}

/// What a stack says of a rule.
#[derive(PartialEq)]
enum Verdict {
    Fits,
    Unknown,
    Wrong,
}

pub struct Chooser<'a> {
    pub frame: &'a JitFrame,
    pub stack: &'a mut dyn FnMut(u64) -> Option<u64>,
    pub code: &'a mut dyn CodeSource,
    pub budget: &'a mut Budget,
    pub habits: &'a mut Habits,
}

impl Chooser<'_> {
    pub fn choose(&mut self) -> Choice {
        let (arch, pc) = (self.frame.registers.arch(), self.frame.registers.pc());
        let start = Path::new(arch, pc);
        let mut paths = Paths::new(if self.frame.is_pc_exact { start } else { start.after_call() });
        let mut tried = Vec::new();
        while tried.len() < MAX_PROPOSALS
            && let Some((path, end)) = paths.next(self.code, self.budget, None)
        {
            let rule = epilogue::rule_at_start(&path, end).filter(|rule| !tried.contains(rule));
            let Some(rule) = rule else { continue };
            tried.push(rule);
            let rule = if path.sets_frame_pointer { rule } else { self.settle_frame_record(rule) };
            let lines = match rule.follows_frame_pointer(arch) {
                // Most frames have this rule, so its guard is kept cheap.
                true => path.last_line().into_iter().collect(),
                false => path.deciding_lines().to_vec(),
            };
            match self.judge(&rule, rule.has(JitRule::IN_REGISTER) && arch.link().is_none()) {
                Verdict::Fits => return Choice::Found { rule, lines, is_shown: true },
                Verdict::Unknown => return Choice::Unconfirmed(rule, lines),
                Verdict::Wrong => {}
            }
        }

        let rule = JitRule::frame_pointer(arch);
        let last_resort = Choice::Found { rule, lines: Vec::new(), is_shown: false };
        let fits = self.judge(&rule, false) == Verdict::Fits;
        if fits && (paths.takes_sp_from_frame || self.skipped_words() == Verdict::Fits) {
            return last_resort;
        }
        match self.choose_by_prologue() {
            Choice::None if fits && self.budget.0 > 0 && self.may_trust_frame_pointer() => {
                last_resort
            }
            choice => choice,
        }
    }

    fn choose_by_prologue(&mut self) -> Choice {
        let (arch, pc) = (self.frame.registers.arch(), self.frame.registers.pc());
        let mut last = self.frame.lookup_address();
        for _ in 0..MAX_STARTS {
            let Some(start) = prologue::start_before(self.code, self.budget, arch, pc, last) else {
                break;
            };
            last = start.address - 1;
            let found = prologue::rule_from(self.code, self.budget, arch, start.address, pc);
            let Some((rule, path)) = found else { continue };
            let lines = path.deciding_lines().to_vec();
            // The link register nearly always holds some old return address, so it confirms nothing.
            if rule.has(JitRule::IN_REGISTER) && !start.is_likely {
                continue;
            }
            match self.judge(&rule, !rule.follows_frame_pointer(arch)) {
                Verdict::Fits => return Choice::Found { rule, lines, is_shown: true },
                Verdict::Unknown if start.is_likely => return Choice::Unconfirmed(rule, lines),
                _ => {}
            }
        }
        Choice::None
    }

    /// An epilogue that pops a frame record doesn't show whether the frame pointer points to it.
    /// Returns the rule in terms of the frame pointer if it does, since the stack pointer isn't always
    /// known.
    fn settle_frame_record(&mut self, rule: JitRule) -> JitRule {
        let (registers, arch) = (&self.frame.registers, self.frame.registers.arch());
        let Some(offset) = rule.frame_record().filter(|_| rule.base == arch.sp().0) else {
            return rule;
        };
        let is_pointed_to = match registers.get(arch.fp()) {
            Some(fp) if self.frame.is_sp_exact => {
                let record = registers.sp().wrapping_add_signed(offset.into());
                self.habits.note_frame_record(fp & !arch.tag_mask() == record)
            }
            _ => self.habits.points_to_frame_records(),
        };
        if is_pointed_to { rule.based_on_frame_pointer(arch, offset) } else { rule }
    }

    /// A caller's pc must be in code. It needn't follow a call, since an interpreter may push its
    /// own return addresses, but `needs_call` asks for that too.
    fn judge(&mut self, rule: &JitRule, needs_call: bool) -> Verdict {
        let (mut caller, arch) = (*self.frame, self.frame.registers.arch());
        match rule.apply(&mut caller, self.stack) {
            Ok(()) => {
                let pc = caller.registers.pc();
                let fits = self.code.is_code(pc.wrapping_sub(1))
                    && (!needs_call || follows_call(self.code, arch, pc));
                if fits { Verdict::Fits } else { Verdict::Wrong }
            }
            Err(Incomplete::UnreadableStack) => Verdict::Unknown,
            Err(_) if rule.base == arch.sp().0 && !self.frame.is_sp_exact => Verdict::Unknown,
            Err(_) => Verdict::Wrong,
        }
    }

    /// Judges the step by the frame pointer by the words that it steps over. If the frame pointer is
    /// a caller's, this frame's return address is among them, or in the link register.
    fn skipped_words(&mut self) -> Verdict {
        let (registers, arch) = (&self.frame.registers, self.frame.registers.arch());
        let Some(fp) = registers.get(arch.fp()).map(|fp| fp & !arch.tag_mask()) else {
            return Verdict::Wrong;
        };
        let words = fp.wrapping_sub(registers.sp()) / 8;
        let mut verdict = if words > MAX_SEARCHED_WORDS { Verdict::Unknown } else { Verdict::Fits };
        for index in 0..words.min(MAX_SEARCHED_WORDS) {
            match (self.stack)(registers.sp().wrapping_add(8 * index)) {
                None => return Verdict::Unknown,
                // An adapter that has moved the arguments leaves a copy of the callee's return
                // address.
                Some(word) if word == registers.pc() => {}
                Some(word) if self.code.is_code(word & !registers.stripped) => {
                    return Verdict::Wrong;
                }
                Some(_) => {}
            }
        }
        if let Some(link) = arch.link().and_then(|link| registers.get(link))
            && (self.stack)(fp.wrapping_add(8)) != Some(link)
            && self.code.is_code(link & !registers.stripped)
        {
            verdict = Verdict::Unknown;
        }
        verdict
    }

    /// In a process that keeps frame pointers, a return address in a frame is likely to be a stale
    /// one. That isn't so at the top of a running frame, where a call has just left its own.
    fn may_trust_frame_pointer(&mut self) -> bool {
        let (registers, arch) = (&self.frame.registers, self.frame.registers.arch());
        let is_running = self.frame.is_pc_exact && arch.link().is_none();
        let top = is_running.then(|| (self.stack)(registers.sp())).flatten();
        self.habits.keeps_frame_pointers()
            && !top.is_some_and(|top| follows_call(self.code, arch, top))
    }
}
