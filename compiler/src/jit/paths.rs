//! Follows the paths through code from one address.
//!
//! A jump is certain, but a call may never return, and then the code after it is unrelated. So the
//! paths that pass the fewest calls come first. Each instruction is on only one path.

use std::collections::VecDeque;

use foldhash::HashSet;
use iced_x86::InstructionInfoFactory;

use super::code::{CodeSource, Window};
use super::guard::RecentLines;
use super::state::{Control, State, Value};
use super::{aarch64, x86_64};
use crate::Arch;

/// The most instructions that are followed from one address.
const MAX_INSTRUCTIONS: usize = 16_384;

#[derive(Clone)]
pub struct Path {
    address: u64,
    pub state: State,
    lines: RecentLines,
    /// The lines with an instruction that moves the stack pointer or the frame pointer.
    frame_lines: RecentLines,
    /// The stack pointer at the last call, and whether it has been lower since.
    pub last_call: Option<(Value, bool)>,
    /// Whether the frame pointer has been pointed at the stack.
    pub sets_frame_pointer: bool,
}

impl Path {
    /// Returns a path that starts at the next instruction to run.
    pub fn new(arch: Arch, address: u64) -> Self {
        Self {
            address,
            state: State::new(arch),
            lines: RecentLines::default(),
            frame_lines: RecentLines::default(),
            last_call: None,
            sets_frame_pointer: false,
        }
    }

    /// Notes that a call has just returned.
    pub fn after_call(mut self) -> Self {
        self.state.clobber_by_call();
        self.last_call = Some((self.state.sp(), false));
        self
    }

    /// Returns the lines to guard a rule by: all of a short path, or else the last that move the
    /// frame.
    pub fn deciding_lines(&self) -> &[u64] {
        if self.lines.has_dropped_some { self.frame_lines.numbers() } else { self.lines.numbers() }
    }

    pub fn last_line(&self) -> Option<u64> {
        self.frame_lines.numbers().last().copied()
    }
}

/// How a path ends.
#[derive(Clone, Copy)]
pub enum End {
    Return(Value),
    /// It jumps to an address that isn't a constant.
    Jump(Value),
    /// It has reached the address that was asked for.
    Goal,
}

/// The work that analyses may still do, in instructions.
pub struct Budget(pub u64);

pub struct Paths {
    ready: Vec<Path>,
    after_calls: VecDeque<Path>,
    seen: HashSet<u64>,
    window: Window,
    info: InstructionInfoFactory,
    /// Whether some path takes its stack pointer from the frame that the frame pointer points to.
    pub takes_sp_from_frame: bool,
}

impl Paths {
    pub fn new(start: Path) -> Self {
        Self {
            ready: vec![start],
            after_calls: VecDeque::new(),
            seen: HashSet::default(),
            window: Window::new(),
            info: InstructionInfoFactory::new(),
            takes_sp_from_frame: false,
        }
    }

    /// Returns the next path that leaves the code or reaches `goal`.
    pub fn next(
        &mut self,
        code: &mut dyn CodeSource,
        budget: &mut Budget,
        goal: Option<u64>,
    ) -> Option<(Path, End)> {
        loop {
            let mut path = self.ready.pop().or_else(|| self.after_calls.pop_front())?;
            loop {
                if goal == Some(path.address) {
                    return Some((path, End::Goal));
                }
                if self.seen.len() == MAX_INSTRUCTIONS {
                    return None;
                }
                if !self.seen.insert(path.address) {
                    break;
                }
                budget.0 = budget.0.checked_sub(1)?;
                match self.step(code, &mut path) {
                    Control::Next => {}
                    Control::Branch(address) => self.ready.push(Path { address, ..path.clone() }),
                    Control::Jump(Value::Const(target)) => path.address = target,
                    Control::Jump(target) => return Some((path, End::Jump(target))),
                    Control::Return(target) => return Some((path, End::Return(target))),
                    Control::Call => break self.after_calls.push_back(path.after_call()),
                    Control::Stop => break,
                }
            }
        }
    }

    fn step(&mut self, code: &mut dyn CodeSource, path: &mut Path) -> Control {
        let (address, state) = (path.address, &mut path.state);
        let (arch, bytes) = (state.arch, self.window.at(code, address));
        let (old_sp, old_fp) = (state.sp(), state.get(arch.fp()));
        let (length, control) = match arch {
            _ if bytes.is_empty() => return Control::Stop,
            Arch::X86_64 => x86_64::execute(&mut self.info, state, bytes, address),
            Arch::Aarch64 => aarch64::execute(state, bytes, address),
        };
        path.address += length;
        path.lines.add(address, path.address);
        let (sp, fp) = (state.sp(), state.get(arch.fp()));
        let leaves = matches!(control, Control::Return(_) | Control::Jump(Value::Saved(..)));
        if (sp, fp) != (old_sp, old_fp) || leaves {
            path.frame_lines.add(address, path.address);
        }
        path.sets_frame_pointer |= fp != old_fp && matches!(fp, Value::Initial(..));
        self.takes_sp_from_frame |= state.has_taken_sp_from_frame;
        if let (Some((Value::Initial(base, height), is_lower)), Value::Initial(same, now)) =
            (&mut path.last_call, sp)
        {
            *is_lower |= *base == same && now < *height;
        }
        control
    }
}
