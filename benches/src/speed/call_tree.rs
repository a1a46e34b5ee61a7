//! A workload with known stacks, of any number and depth.

use std::collections::HashSet;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::recording::output;

/// Each function has one call site. The number must match `call_tree.c`.
const FUNCTION_BITS: u32 = 14;
const FUNCTIONS: u64 = 1 << FUNCTION_BITS;
/// This must match the constant in `call_tree.c`.
const OTHER_FRAMES: u32 = 5;

#[derive(Clone, Copy)]
pub struct TreeShape {
    pub stacks: u64,
    pub depth: u32,
    pub churned_bytes: u32,
}

fn next(state: u64) -> u64 {
    state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407)
}

/// Builds the workload, unless an earlier run has left it in `directory`.
pub fn build(directory: &Path) -> Result<PathBuf> {
    let program = directory.join("call_tree");
    if program.exists() {
        return Ok(program);
    }
    let mut functions = String::new();
    for index in 0..FUNCTIONS {
        // With the return address and padding, frames are 32 to 160 bytes, as in gcc's cc1.
        writeln!(functions, "STEP(step{index}, {})", 16 + 16 * (next(next(index)) >> 61))?;
    }
    let names: Vec<_> = (0..FUNCTIONS).map(|index| format!("step{index}")).collect();
    writeln!(functions, "step *const steps[] = {{{}}};", names.join(", "))?;
    fs::write(directory.join("functions.h"), functions)?;
    fs::write(directory.join("call_tree.c"), include_str!("call_tree.c"))?;
    let flags = "-O1 -fno-optimize-sibling-calls -fno-omit-frame-pointer call_tree.c -o call_tree";
    output(Command::new("gcc").current_dir(directory).args(flags.split(' ')))?;
    Ok(program)
}

impl TreeShape {
    pub fn command(self, program: &Path, seconds: f64) -> Vec<String> {
        let numbers =
            [self.stacks, self.depth.into(), self.churned_bytes.into(), (seconds * 1000.0) as u64];
        [program.display().to_string()]
            .into_iter()
            .chain(numbers.map(|number| number.to_string()))
            .collect()
    }

    /// Fails unless every stack in the leaf is whole and one of the workload's own.
    pub fn check(self, folded: &str) -> Result<()> {
        let path = |number| {
            let states =
                std::iter::successors(Some(next(next(number))), |&state| Some(next(state)));
            let steps = states
                .take((self.depth - OTHER_FRAMES) as usize)
                .map(|state| format!("step{};", state >> (64 - FUNCTION_BITS)));
            steps.collect::<String>()
        };
        let paths: HashSet<String> = (0..self.stacks).map(path).collect();
        let mut checked = 0;
        for (callers, _) in folded.lines().filter_map(|line| line.split_once("leaf")) {
            let (outer, steps) = callers.split_once(";main;").unwrap_or_default();
            ensure!(
                outer.split(';').nth(1) == Some("_start") && paths.contains(steps),
                "a wrong stack: {callers}leaf"
            );
            checked += 1;
        }
        ensure!(checked > 0, "no sample was in the leaf");
        Ok(())
    }
}
