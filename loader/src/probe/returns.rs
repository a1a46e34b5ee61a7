//! Implements a uretprobe as plain uprobes: one on each step that a call takes to its return.

use std::sync::Arc;

use anyhow::{Result, ensure};
use ehbpf_compiler::synth::calls::Language;
use ehbpf_elf::{ElfAddress, FileOffset};
use ehbpf_runtime::layout::{CallStep, Spec};
use indexmap::IndexMap;

use super::exits::{self, FollowedFunction};
use super::{ProbeSite, ProbedFile, TargetFiles};
use crate::binary::FileId;

/// The steps that happen at each instruction. Two events at one address would run in an unknown
/// order, so each instruction gets one event for all its steps.
#[derive(Default)]
pub struct Steps(IndexMap<(FileId, FileOffset), (ProbeSite, CallStep, Option<Spec>)>);

impl Steps {
    /// Adds the steps of the functions at `starts`, which must all be different. `specs` say how to
    /// read their results. Returns how many of the functions can't be probed.
    pub fn add(
        &mut self,
        file: &Arc<ProbedFile>,
        starts: &[u64],
        specs: &[Option<Spec>],
        target_files: &TargetFiles,
    ) -> Result<usize> {
        let functions = exits::follow(file, starts, target_files)?;
        let asked = || functions.iter().zip(specs);
        let left_out = asked().filter(|(function, _)| function.entry.is_none()).count();
        ensure!(left_out < starts.len(), "the kernel can't probe the first instruction");
        for (function, &spec) in asked() {
            // Go's assembly most often leaves its results on the stack.
            let spec = spec.filter(|_| function.language != Language::GoAssembly);
            self.mark(function, function.entry, CallStep::BEGINS, spec)?;
        }
        for (index, function) in functions.iter().enumerate() {
            for &address in &function.returns {
                self.mark(function, Some(address), CallStep::RETURNS, None)?;
            }
            for call in &function.tail_calls {
                let step = if call.callees == [index] { CallStep::LOOPS } else { CallStep::JUMPS };
                self.mark(function, call.jump, step, None)?;
                self.mark(function, call.jump.and(call.otherwise), CallStep::STAYS, None)?;
                for callee in call.callees.iter().map(|&callee| &functions[callee]) {
                    self.mark(callee, callee.entry, CallStep::CONTINUES, None)?;
                }
            }
        }
        Ok(left_out)
    }

    fn mark(
        &mut self,
        function: &FollowedFunction,
        address: Option<u64>,
        step: CallStep,
        spec: Option<Spec>,
    ) -> Result<()> {
        let Some(address) = address else { return Ok(()) };
        let (file, offset) = (&function.file, function.file.offset(ElfAddress(address))?);
        let site = ProbeSite::Instruction { file: file.clone(), offset, semaphore: None };
        let place = (FileId::of(&file.file.metadata()?), offset);
        let (_, steps, result) = self.0.entry(place).or_insert((site, CallStep::NONE, None));
        let stack =
            if function.language == Language::Go { CallStep::IN_GO } else { CallStep::NONE };
        (*steps, *result) = (*steps | step | stack, result.or(spec));
        Ok(())
    }

    pub fn into_sites(self) -> impl Iterator<Item = (ProbeSite, CallStep, Option<Spec>)> {
        self.0.into_values().map(|(site, step, spec)| (site, simplest(step), spec))
    }
}

/// Removes the flags that have no effect, since each distinct step needs an event of its own.
fn simplest(step: CallStep) -> CallStep {
    let others = step.without(CallStep::STAYS);
    let step = if others.without(CallStep::IN_GO) == CallStep::NONE { step } else { others };
    // A jump to the function's own start is also found as a tail call of its cold part, but it is
    // only a loop.
    if step.has(CallStep::LOOPS) { step.without(CallStep::JUMPS) } else { step }
}
