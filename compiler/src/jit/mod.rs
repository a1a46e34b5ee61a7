//! Gives JIT code its rules, one address at a time, from its machine code.
//!
//! `docs/internals/jit.md` describes the method and its limits.

mod aarch64;
mod choice;
mod code;
mod epilogue;
mod functions;
mod guard;
mod guess;
mod habits;
mod paths;
mod prologue;
mod rule;
mod state;
mod x86_64;

use foldhash::HashMap;

pub use code::{CodeSource, LINE_BYTES, Line};
pub use guard::{Guard, MIX_FACTOR, MIX_SHIFT, OTHER_LINES, mix};
pub use guess::{Guess, Verdict};
pub(crate) use rule::JitFrame;
pub use rule::JitRule;

use crate::{Arch, FrameAddress};
use choice::{Choice, Chooser};
use functions::Functions;
use habits::Habits;
use paths::{Budget, Path, Paths};

/// The most instructions that one process's analyses may decode between two calls of
/// [`JitCode::refill`].
const BUDGET: u64 = 2 << 20;
/// All rules are dropped when there are this many.
const MAX_RULES: usize = 1 << 15;
/// An address is given up on when this many stacks have failed to settle its rule.
const MAX_DOUBTS: u8 = 8;

/// Returns the rule that the nearest return gives, if that is within `limit` instructions. Nothing
/// has confirmed it. Also returns whether the frame pointer is set on the way.
pub(crate) fn rule_by_nearest_return(
    arch: Arch,
    frame: FrameAddress,
    code: &mut dyn CodeSource,
    limit: u64,
) -> Option<(JitRule, bool)> {
    let mut paths = Paths::new(match frame {
        FrameAddress::Pc(pc) => Path::new(arch, pc),
        FrameAddress::Return(pc) => Path::new(arch, pc).after_call(),
    });
    let mut budget = Budget(limit);
    loop {
        let (path, end) = paths.next(code, &mut budget, None)?;
        if let Some(rule) = epilogue::rule_at_start(&path, end) {
            return Some((rule, path.sets_frame_pointer));
        }
    }
}

/// A rule for BPF to use from now on.
pub struct Lesson {
    /// The pc, less one if it is a return address.
    pub address: u64,
    pub rule: JitRule,
    pub guard: Guard,
}

/// What has been learnt of one process's JIT code.
pub struct JitCode {
    /// The rules by their lookup addresses.
    rules: HashMap<u64, Known>,
    doubts: HashMap<u64, u8>,
    habits: Habits,
    functions: Functions,
    budget: Budget,
    /// The rules that walks have used. The owner takes them.
    pub lessons: Vec<Lesson>,
}

struct Known {
    pc: u64,
    rule: JitRule,
    guard: Guard,
    has_function: bool,
}

impl Default for JitCode {
    fn default() -> Self {
        Self {
            rules: HashMap::default(),
            doubts: HashMap::default(),
            habits: Habits::default(),
            functions: Functions::default(),
            budget: Budget(BUDGET),
            lessons: Vec::new(),
        }
    }
}

impl JitCode {
    /// Allows another [`BUDGET`] of work.
    pub fn refill(&mut self) {
        self.budget = Budget(BUDGET);
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    /// Returns whether so much of the code has frame pointers that BPF may guess that the rest does.
    /// Each such step must be passed to [`Self::check`].
    pub fn keeps_frame_pointers(&self) -> bool {
        self.habits.keeps_frame_pointers()
    }

    /// Returns the start of the function around a lookup address that has a rule. For each rule, only
    /// the first call returns it.
    pub fn new_function_start(
        &mut self,
        arch: Arch,
        address: u64,
        code: &mut dyn CodeSource,
    ) -> Option<u64> {
        let known = self.rules.get_mut(&address).filter(|known| !known.has_function)?;
        known.has_function = true;
        // Rules come first, so this search leaves them most of the budget.
        let reserved = BUDGET / 4 * 3;
        let mut spare = Budget(self.budget.0.checked_sub(reserved)?);
        let start = self.functions.start_of(code, &mut spare, arch, known.pc, &known.rule);
        self.budget.0 = spare.0 + reserved;
        start
    }

    /// Returns a frame's rule, if its code gives one that `stack` bears out.
    pub(crate) fn rule(
        &mut self,
        frame: &JitFrame,
        stack: &mut dyn FnMut(u64) -> Option<u64>,
        code: &mut dyn CodeSource,
    ) -> Option<JitRule> {
        let (address, pc) = (frame.lookup_address(), frame.registers.pc());
        if let Some(&Known { rule, guard, .. }) = self.rules.get(&address)
            && guard.holds(code, pc)
        {
            self.lessons.push(Lesson { address, rule, guard });
            return Some(rule);
        }
        let (budget, habits) = (&mut self.budget, &mut self.habits);
        let choice = Chooser { frame, stack, code, budget, habits }.choose();
        let (rule, lines, is_shown) = match choice {
            Choice::Found { rule, lines, is_shown } => (rule, lines, is_shown),
            _ if self.budget.0 == 0 || !self.has_run_out_of_doubts(address) => return None,
            Choice::Unconfirmed(rule, lines) if !frame.is_sp_exact => (rule, lines, true),
            _ => (JitRule::with_flags(JitRule::MISSING), Vec::new(), false),
        };
        let guard = Guard::new(code, pc, &lines);
        let has_frame_pointer = rule.follows_frame_pointer(frame.registers.arch());
        if is_shown && (has_frame_pointer || !frame.is_pc_exact) {
            let had_habit = self.keeps_frame_pointers();
            self.habits.note_frame(has_frame_pointer);
            if self.keeps_frame_pointers() && !had_habit {
                self.reconsider_missing_rules();
            }
        }
        if let Some(guard) = guard {
            if self.rules.len() == MAX_RULES {
                (self.rules, self.functions) = Default::default();
            }
            self.rules.insert(address, Known { pc, rule, guard, has_function: false });
            self.lessons.push(Lesson { address, rule, guard });
        }
        Some(rule)
    }

    fn reconsider_missing_rules(&mut self) {
        let missing = self.rules.extract_if(|_, known| known.rule.has(JitRule::MISSING));
        let rule = JitRule::with_flags(JitRule::UNDECIDED);
        self.lessons.extend(missing.map(|(address, it)| Lesson { address, rule, guard: it.guard }));
    }

    fn has_run_out_of_doubts(&mut self, address: u64) -> bool {
        if self.doubts.len() == MAX_RULES {
            self.doubts.clear();
        }
        let doubts = self.doubts.entry(address).or_default();
        *doubts = (*doubts + 1) % MAX_DOUBTS;
        *doubts == 0
    }

    /// Has BPF send a copy of the stack when it next meets this frame, instead of guessing.
    fn ask_for_stack(&mut self, frame: &JitFrame, code: &mut dyn CodeSource) {
        let (address, rule) = (frame.lookup_address(), JitRule::with_flags(JitRule::UNDECIDED));
        let guard = Guard::new(code, frame.registers.pc(), &[]);
        self.lessons.extend(guard.map(|guard| Lesson { address, rule, guard }));
    }
}
