//! The proof refuses each kind of impossible step, and no step that a program can make.

use std::collections::HashMap;

use ehbpf_compiler::{
    Code, FrameAddress, Incomplete, MachineCode, Outcome, Registers, Walker, Witness,
    first_impossible_caller,
};

use super::*;

const BIAS: u64 = 0x7000_0000;

/// Each step is a callee, and a return address that it could have, by their labels in `proof.S`.
const POSSIBLE: &[(&str, &str)] = &[
    ("leaf", "called_leaf"),
    ("other", "called_pointer"),
    ("leaf", "called_tail_caller"),
    ("other", "called_stub"),
    ("other", "called_thunk"),
    ("other", "called_bare_thunk"),
    ("next_door", "called_runs_on"),
    ("cold_part", "called_split"),
    ("landing_pad", "called_split"),
    ("in_bare", "called_bare"),
    ("leaf", "called_bare"),
    ("leaf", "in_trampoline"),
    ("in_trampoline", "no_call"),
    ("leaf", "in_root"),
    ("jumps_far", "called_leaf"),
];
const IMPOSSIBLE: &[(&str, &str)] = &[
    ("leaf", "no_call"),
    ("jumps_far", "no_call"),
    ("other", "called_leaf"),
    ("tail_caller", "called_leaf"),
    ("other", "called_tail_caller"),
    ("other", "called_runs_on"),
    ("other", "called_split"),
    ("other", "called_bare"),
    ("in_bare", "called_leaf"),
    ("after_no_return", "called_no_return"),
];

struct Binary {
    labels: HashMap<String, u64>,
    artifact: ehbpf_compiler::Artifact,
    code: MachineCode,
}

impl Binary {
    fn of(arch: Arch) -> Option<Self> {
        let elf = assemble(arch, "-static", "../proof.S")?;
        let labels = symbols(&elf).into_iter().map(|(name, address)| (name, address + BIAS));
        let (labels, artifact) = (labels.collect(), compile(&elf).unwrap());
        Some(Self { labels, artifact, code: MachineCode::new(elf).unwrap() })
    }

    fn witness(&self) -> Option<Witness<'_>> {
        Some(Witness { code: &self.code, table: self.artifact.table(), bias: BIAS })
    }

    fn refuses(&self, (callee, caller): (&str, &str), read: impl Fn(u64) -> Option<u64>) -> bool {
        let frames =
            [FrameAddress::Pc(self.labels[callee]), FrameAddress::Return(self.labels[caller])];
        first_impossible_caller(frames, read, |_| self.witness()) == Some(1)
    }
}

#[test]
fn only_impossible_steps_are_refused() {
    for &arch in Arch::ALL {
        let Some(binary) = Binary::of(arch) else { continue };
        // The second pass gets the verdicts that the first one kept.
        for (steps, expected) in [(POSSIBLE, false), (IMPOSSIBLE, true)].repeat(2) {
            for &step in steps {
                assert_eq!(binary.refuses(step, |_| None), expected, "{arch}: {step:?}");
            }
        }
    }
}

#[test]
fn a_jump_to_the_callee_does_not_vouch_for_its_rule() {
    let Some(binary) = Binary::of(Arch::X86_64) else { return };
    assert!(binary.refuses(("in_claimed_frame", "called_calls_or_jumps"), |_| None));
}

#[test]
fn code_that_the_process_has_patched_is_no_witness() {
    let Some(binary) = Binary::of(Arch::HOST) else { return };
    let patched_at = |address: u64| move |at| (at == address).then_some(0x1234);
    let refuses = |step, patch| binary.refuses(step, patched_at(patch));
    assert!(!refuses(("other", "called_leaf"), binary.labels["leaf"]));
    assert!(!refuses(("leaf", "no_call"), binary.labels["no_call"] - 8));
    assert!(refuses(("other", "called_leaf"), binary.labels["split"]));
}

#[test]
fn a_stack_keeps_the_frames_inside_its_impossible_step() {
    let Some(binary) = Binary::of(Arch::X86_64) else { return };
    let [leaf, called_leaf, no_call] =
        ["leaf", "called_leaf", "no_call"].map(|it| binary.labels[it]);
    let code = Code::Table { table: binary.artifact.table(), bias: BIAS };
    let read = |address| Some(if address == 0x1000 { called_leaf } else { no_call });
    let mut walker = Walker::new(5);
    let stack = walker.walk(&Registers::of(Arch::X86_64, leaf, 0x1000), read, |_| code);
    assert_eq!(stack.frames.len(), 5);
    let proved = stack.proved(|_| None, |_| binary.witness());
    assert_eq!(proved.frames, [FrameAddress::Pc(leaf), FrameAddress::Return(called_leaf)]);
    assert_eq!(proved.outcome, Outcome::Incomplete(Incomplete::ImpossibleCaller));
}
