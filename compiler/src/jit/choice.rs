//! Chooses a frame's rule. The code proposes rules, and the stack must bear one out.

use super::code::{CodeSource, follows_call};
use super::paths::{Budget, Path, Paths};
use super::rule::{JitFrame, JitRule};
use super::state::{FrameUse, Value};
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
        /// Whether the code or the stack shows the rule. If not, it is only the process's habit.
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
        let JitFrame { registers, is_pc_exact, .. } = *self.frame;
        let (arch, start) = (registers.arch(), Path::new(registers.arch(), registers.pc()));
        let rule = JitRule::frame_pointer(arch);
        let fits = self.judge(&rule, false) == Verdict::Fits;
        let by_frame_pointer = |is_shown| Choice::Found { rule, lines: Vec::new(), is_shown };

        let mut paths = Paths::new(if is_pc_exact { start } else { start.after_call() });
        // In such a process nearly every call has this rule, so the first sign of it will do.
        paths.stops_at_frame_use = fits && !is_pc_exact && self.habits.keeps_frame_pointers();
        if let Some(choice) = self.choose_by_epilogue(&mut paths) {
            return choice;
        }
        if let Some(path) = paths.first_record.take().filter(|_| is_pc_exact)
            && let Some(rule) = epilogue::rule_before_record(&path)
            && self.judge(&rule, false) == Verdict::Fits
        {
            return Choice::Found { rule, lines: path.deciding_lines().to_vec(), is_shown: true };
        }
        // An interpreter's handler uses the locals of the frame that has called it, but it builds its
        // own before it makes a call.
        let least_use = if is_pc_exact { FrameUse::StackPointer } else { FrameUse::Locals };
        if fits && (paths.frame_use >= least_use || self.skipped_words() == Verdict::Fits) {
            return by_frame_pointer(true);
        }
        let choice = self.choose_by_prologue().or_else(|| {
            let may_pass = arch.link().is_none() && paths.pass_jumps();
            may_pass.then(|| self.choose_by_epilogue(&mut paths))?
        });
        if let Some(choice) = choice {
            return choice;
        }
        let has_grounds = self.habits.keeps_frame_pointers()
            || paths.frame_use == FrameUse::Locals && arch.link().is_none();
        if fits && has_grounds && self.budget.0 > 0 && !self.has_just_been_called() {
            return by_frame_pointer(false);
        }
        if !fits && !is_pc_exact {
            self.habits.note_frame(false);
        }
        Choice::None
    }

    fn choose_by_epilogue(&mut self, paths: &mut Paths) -> Option<Choice> {
        let (arch, mut tried) = (self.frame.registers.arch(), Vec::new());
        while tried.len() < MAX_PROPOSALS {
            let (path, end) = paths.next(self.code, self.budget, None)?;
            let rule = epilogue::rule_at_start(&path, end).filter(|rule| !tried.contains(rule));
            let Some(rule) = rule else { continue };
            tried.push(rule);
            if path.passed_jump.is_some_and(|sp| !self.is_inside_frame(sp, &rule)) {
                continue;
            }
            let rule = if path.sets_frame_pointer { rule } else { self.settle_frame_record(rule) };
            let lines = match rule.follows_frame_pointer(arch) {
                // Most frames have this rule, so its guard is kept cheap.
                true => path.last_line().into_iter().collect(),
                false => path.deciding_lines().to_vec(),
            };
            let is_unusual = rule.has(JitRule::IN_REGISTER) && arch.link().is_none();
            match self.judge(&rule, is_unusual || path.passed_jump.is_some()) {
                Verdict::Fits => return Some(Choice::Found { rule, lines, is_shown: true }),
                Verdict::Unknown if path.passed_jump.is_none() => {
                    return Some(Choice::Unconfirmed(rule, lines));
                }
                _ => {}
            }
        }
        None
    }

    /// Returns whether an indirect jump with this stack pointer is inside the frame that `rule` takes
    /// down. A tail call would have a return address at the top of the stack.
    fn is_inside_frame(&mut self, sp: Value, rule: &JitRule) -> bool {
        let registers = &self.frame.registers;
        let Value::Initial(base, offset) = sp else { return false };
        base == registers.arch().sp()
            && rule.base == base.0
            && !rule.has(JitRule::IN_REGISTER)
            && rule.return_address > offset
            && (offset < 0
                || (self.stack)(registers.sp().wrapping_add_signed(offset.into()))
                    .is_some_and(|top| !self.code.is_code(top)))
    }

    fn choose_by_prologue(&mut self) -> Option<Choice> {
        let (arch, pc) = (self.frame.registers.arch(), self.frame.registers.pc());
        let mut last = self.frame.lookup_address();
        for _ in 0..MAX_STARTS {
            let start = prologue::start_before(self.code, self.budget, arch, pc, last)?;
            last = start.address - 1;
            let found = prologue::rule_from(self.code, self.budget, arch, start.address, pc);
            let Some((rule, path)) = found else { continue };
            let lines = path.deciding_lines().to_vec();
            // The link register nearly always holds some old return address, so it confirms nothing.
            if rule.has(JitRule::IN_REGISTER) && !start.is_likely {
                continue;
            }
            match self.judge(&rule, !rule.follows_frame_pointer(arch)) {
                Verdict::Fits => return Some(Choice::Found { rule, lines, is_shown: true }),
                Verdict::Unknown if start.is_likely => {
                    return Some(Choice::Unconfirmed(rule, lines));
                }
                _ => {}
            }
        }
        None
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

    /// Returns whether the frame is running and has a return address at its top. Anywhere else in a
    /// frame, one is likely to be stale.
    fn has_just_been_called(&mut self) -> bool {
        let (registers, arch) = (&self.frame.registers, self.frame.registers.arch());
        let is_running = self.frame.is_pc_exact && arch.link().is_none();
        let top = is_running.then(|| (self.stack)(registers.sp())).flatten();
        top.is_some_and(|top| follows_call(self.code, arch, top))
    }
}
