//! Holds names and lines against `StackWalker`'s.

use std::collections::BTreeMap;

use ehbpf::profile::ModuleKind;

use super::{javas, recorder};

const CHAINS: usize = 500;

fn check(options: &str) {
    let Some(recorder) = recorder() else { return };
    for (seed, java) in javas().iter().enumerate() {
        let command = format!("{java} {options} -cp . Oracle {seed} {CHAINS}");
        let script =
            format!("$TRACE -e uprobe:libc:sched_yield --no-symbols -o out.pb.gz -- {command}");
        let traced = recorder.read(recorder.run(&script), 0);
        assert_eq!(traced.stdout.lines().count(), CHAINS);
        let mut balance = BTreeMap::<String, i64>::new();
        traced.stdout.lines().for_each(|stack| *balance.entry(stack.into()).or_default() -= 1);

        let profile = ehbpf::output::read_profile(&recorder.path("out.pb.gz")).unwrap();
        for (_, sample, count) in profile.samples() {
            let stack = &profile[sample.stack];
            let own = stack
                .locations
                .iter()
                .filter(|&&it| profile[profile[it].module].kind == ModuleKind::Java);
            let frames = own.map(|&location| profile.names(location).frames[0]);
            let frames = frames.map(|it| format!("{}:{}", &profile[it.function], it.line));
            let frames = Vec::from_iter(frames.filter(|it| it != "call_stub:0"));
            // The JVM also yields for its own reasons.
            if frames.first().is_some_and(|it| it.starts_with("java.lang.Thread.yield"))
                && let Some(probe) = frames.iter().position(|it| it.starts_with("Oracle.probe:"))
            {
                assert_eq!(
                    stack.incomplete.map(|reason| &profile[reason]),
                    None,
                    "{command}: {frames:?}"
                );
                *balance.entry(frames[probe..].join(" ")).or_default() += count as i64;
            }
        }
        let [missing, extra] =
            [-1, 1].map(|sign| balance.iter().find(|(_, count)| count.signum() == sign));
        assert!(
            missing.or(extra).is_none(),
            "{command}\nmissing: {missing:?}\nextra: {extra:?}\n{}",
            traced.stderr
        );
    }
}

#[test]
fn in_the_interpreter() {
    check("-Xint");
}

#[test]
fn in_the_first_compilers_code() {
    check("-Xbatch -XX:TieredStopAtLevel=1");
}

#[test]
fn in_the_second_compilers_code() {
    check("-Xbatch -XX:-TieredCompilation -XX:CompileThreshold=300");
}
