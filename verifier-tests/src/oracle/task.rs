//! One traced thread: follows each instruction in the shadow stack, and judges the walker there.

use std::io;

use ehbpf_compiler::{FrameAddress, Outcome, Registers, Walker};

use super::arch::{self, PUSHED_BY_CALL, SIGNAL_FRAME_PC, SYSTEM_CALL_BYTES, SYSTEM_CALL_NUMBER};
use super::ptrace::{self, Pid};
use super::report::{Report, Verdict};
use super::shadow::{Flow, ShadowStack};
use super::space::{Binaries, Mappings, Memory};

/// The state that all tasks share.
pub struct Judge {
    pub walker: Walker,
    pub binaries: Binaries,
    /// Counts the system calls that may have mapped code.
    pub generation: u64,
    pub report: Report,
}

pub struct Task {
    id: Pid,
    memory: Memory,
    mappings: Mappings,
    generation: Option<u64>,
    shadow: ShadowStack,
    /// The registers at the last stop, and the kind of instruction that was about to run.
    before: Option<(Registers, Flow)>,
    #[cfg(target_arch = "aarch64")]
    monitor: arch::ExclusiveMonitor,
    pub is_taking_signal: bool,
    /// Walks that differ from the shadow stack. `longjmp` and its like name their destination as
    /// their caller before they get there, so these wait until control leaves the function.
    mismatches: Vec<Mismatch>,
}

struct Mismatch {
    frames: Vec<FrameAddress>,
    outcome: Outcome,
    /// How many of the frames the proof keeps.
    proved: usize,
    truth: Vec<u64>,
}

impl Task {
    pub fn new(id: Pid) -> io::Result<Self> {
        Ok(Self {
            id,
            memory: Memory::open(id)?,
            mappings: Mappings::default(),
            generation: None,
            shadow: ShadowStack::default(),
            before: None,
            #[cfg(target_arch = "aarch64")]
            monitor: Default::default(),
            is_taking_signal: false,
            mismatches: Vec::new(),
        })
    }

    /// Returns the stack pointer and the shadow stack. A child that is created now inherits the
    /// shadow stack if it has that stack pointer.
    pub fn inheritance(&self) -> (u64, ShadowStack) {
        let sp = self.before.map_or(0, |(registers, _)| registers.sp());
        (sp, self.shadow.clone())
    }

    pub fn inherit(&mut self, (sp, shadow): (u64, ShadowStack)) -> io::Result<()> {
        if arch::registers(&ptrace::registers(self.id)?).sp() == sp {
            self.shadow = shadow;
        }
        Ok(())
    }

    pub fn examine(&mut self, judge: &mut Judge) -> io::Result<()> {
        let now = arch::registers(&ptrace::registers(self.id)?);
        self.memory.clear_cache();
        if let Some((before, flow)) = self.before {
            self.follow(judge, &before, flow, &now);
        }
        if self.generation.replace(judge.generation) != Some(judge.generation) {
            self.mappings = Mappings::read(self.id, &self.memory, &mut judge.binaries)?;
        }
        self.walk(judge, &now);
        let flow = arch::flow(now.pc(), &self.memory);
        self.before = Some((now, flow));
        #[cfg(target_arch = "aarch64")]
        if flow == Flow::Exclusive && self.monitor.intercept(self.id, &mut self.memory)? {
            return self.examine(judge);
        }
        Ok(())
    }

    fn follow(&mut self, judge: &mut Judge, before: &Registers, flow: Flow, now: &Registers) {
        let (memory, pc, sp) = (&mut self.memory, now.pc(), now.sp());
        if std::mem::take(&mut self.is_taking_signal) && sp != before.sp() {
            // A system call that will be restarted is rewound.
            let interrupted = memory.word(sp + SIGNAL_FRAME_PC).unwrap_or(0);
            if [before.pc(), before.pc() - SYSTEM_CALL_BYTES].contains(&interrupted) {
                self.shadow.push(interrupted, before.sp());
                self.shadow.push(arch::return_address(now, memory), sp + PUSHED_BY_CALL);
                return;
            }
        }
        match flow {
            _ if (pc, sp) == (before.pc(), before.sp()) => return,
            Flow::SystemCall => {
                match before.get(SYSTEM_CALL_NUMBER).unwrap_or_default() as i64 {
                    libc::SYS_rt_sigreturn => self.shadow.pop(),
                    libc::SYS_mmap | libc::SYS_mprotect => judge.generation += 1,
                    _ => {}
                }
                return;
            }
            Flow::Call { returns_to } => return self.shadow.push(returns_to, before.sp()),
            Flow::Return | Flow::IndirectJump => {
                // A return may pop the arguments too.
                let sp = if flow == Flow::Return { before.sp() + PUSHED_BY_CALL } else { sp };
                self.shadow.arrived(flow, pc, sp, || arch::return_address(now, memory));
            }
            _ => return,
        }
        let destination = self.truth(now.pc());
        self.resolve_mismatches(&mut judge.report, &destination);
    }

    fn truth(&self, pc: u64) -> Vec<u64> {
        std::iter::once(pc).chain(self.shadow.callers()).collect()
    }

    fn walk(&mut self, judge: &mut Judge, now: &Registers) {
        let (memory, mappings) = (&mut self.memory, &self.mappings);
        let read = |address| memory.word(address);
        let stack = (judge.walker).walk(now, read, |at| mappings.code_at(at));
        let proved = stack.proved(|at| memory.word(at), |at| mappings.witness_at(at)).frames.len();
        let mut truth = self.truth(now.pc());
        // The code that a context returns to may go on by a jump, and still be in the link register.
        if truth.len() == 1 && stack.frames.len() > 1 {
            let link = arch::return_address(now, &mut self.memory);
            truth.extend(self.shadow.root.filter(|&root| root == link));
        }
        if !agrees(stack.frames, stack.outcome, &truth) {
            let (frames, outcome) = (stack.frames.to_vec(), stack.outcome);
            self.mismatches.push(Mismatch { frames, outcome, proved, truth });
        } else if let Some(caller) = stack.frames.get(proved) {
            let [caller, callee] =
                [caller, &stack.frames[proved - 1]].map(|it| self.mappings.describe(address(*it)));
            judge
                .report
                .add(Verdict::Wrong, || format!("the proof denies that {caller} called {callee}"));
        } else if let Outcome::Incomplete(reason) = stack.outcome {
            let last = stack.frames.last().map_or(0, |f| f.lookup_address());
            let place = format!("{reason} at {}", self.mappings.describe(last));
            judge.report.add(Verdict::Incomplete, || place);
        } else {
            judge.report.add(Verdict::Whole, String::new);
        }
    }

    /// Judges the mismatched walks, now that control has gone to the stack `destination`.
    pub fn resolve_mismatches(&mut self, report: &mut Report, destination: &[u64]) {
        for Mismatch { frames, outcome, proved, truth } in self.mismatches.drain(..) {
            let common = frames.iter().zip(&truth);
            let common = common.take_while(|&(&frame, &pc)| address(frame) == pc);
            let right = &frames[..common.count()];
            let verdict = if proved < frames.len() && proved <= right.len() {
                Verdict::Disproved
            } else if frames.len() > 1 && agrees(&frames[1..], outcome, destination) {
                Verdict::Ahead
            } else {
                Verdict::Wrong
            };
            let last_right = right.last().map_or(0, |frame| frame.lookup_address());
            report.add(verdict, || {
                let name =
                    |pc: Option<u64>| pc.map_or("nothing".into(), |pc| self.mappings.describe(pc));
                format!(
                    "after {} came {} for {}",
                    self.mappings.describe(last_right),
                    name(frames.get(right.len()).copied().map(address)),
                    name(truth.get(right.len()).copied()),
                )
            });
        }
    }
}

/// A whole stack must equal the true stack, and an incomplete one must be a prefix of it.
fn agrees(frames: &[FrameAddress], outcome: Outcome, truth: &[u64]) -> bool {
    let length = match outcome {
        Outcome::Whole => truth.len(),
        Outcome::Incomplete(_) => frames.len(),
    };
    let pcs = frames.iter().copied().map(address);
    pcs.eq(truth.iter().copied().take(length))
}

fn address(frame: FrameAddress) -> u64 {
    let (FrameAddress::Pc(address) | FrameAddress::Return(address)) = frame;
    address
}
