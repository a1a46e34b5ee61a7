//! Holds names and lines against the interpreter's own.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use ehbpf::profile::ModuleKind;

use super::{PROGRAMS, pythons, recorder, trace};

/// The name, the file and the line of each frame, innermost first.
type Stack = Vec<(String, String, u32)>;

/// Checks that a saved profile has exactly the stacks that `oracle.py` has printed.
fn check(saved: &Path, printed: &str, python: &str) {
    let mut balance = BTreeMap::<Stack, i64>::new();
    let expected: Vec<Stack> = serde_json::from_str(printed).unwrap();
    assert!(expected.len() > 100);
    expected.into_iter().for_each(|stack| *balance.entry(stack).or_default() -= 1);

    let profile = ehbpf::output::read_profile(saved).unwrap();
    for (_, sample, count) in profile.samples() {
        let stack = &profile[sample.stack];
        assert_eq!(stack.incomplete.map(|reason| &profile[reason]), None, "{python}");
        let own = stack
            .locations
            .iter()
            .filter(|&&it| profile[profile[it].module].kind == ModuleKind::Python);
        let frames = own.map(|&location| profile.names(location).frames[0]);
        let frames = frames
            .map(|it| (profile[it.function].into(), profile[it.file.unwrap()].into(), it.line));
        *balance.entry(frames.collect()).or_default() += count as i64;
    }
    let [missing, extra] =
        [-1, 1].map(|sign| balance.iter().find(|(_, count)| count.signum() == sign));
    assert!(missing.or(extra).is_none(), "{python}\nmissing: {missing:?}\nextra: {extra:?}");
}

#[test]
fn the_stack_at_a_probed_call_is_the_interpreters_own() {
    let Some(recorder) = recorder() else { return };
    for (seed, python) in pythons().iter().enumerate() {
        let traced = trace(
            &recorder,
            &format!("--no-symbols -o out.pb.gz -- {python} oracle.py {seed} 100"),
        );
        check(&recorder.path("out.pb.gz"), &traced.stdout, python);
    }
}

#[test]
fn each_instruction_has_the_interpreters_own_line() {
    type Table = (String, i32, Vec<Option<u32>>);
    for python in pythons() {
        let output = Command::new(&python).arg(PROGRAMS.join("lines.py")).output().unwrap();
        let (minor, tables): (u8, Vec<Table>) = serde_json::from_slice(&output.stdout).unwrap();
        assert!(tables.iter().map(|(_, _, lines)| lines.len()).sum::<usize>() > 30_000);
        for (table, first_line, lines) in tables {
            let table = hex::decode(table).unwrap();
            let line = |index| ehbpf_cpython::line_at(minor, &table, first_line, index);
            assert_eq!(
                Vec::from_iter((0..lines.len() as i32).map(line)),
                lines,
                "{python}, line {first_line}"
            );
        }
    }
}
