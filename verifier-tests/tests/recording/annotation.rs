//! `report --annotate` on recordings of programs whose hot line is known.

use std::collections::BTreeMap;

use super::recorder::Recorder;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recording/hot_line");

/// Builds and records one of the programs, and returns the annotation of its function `work`.
fn annotate(recorder: &Recorder, build: &str, program: &str) -> String {
    recorder.succeed(&format!(
        "cp {SOURCES}/* .; export GOCACHE=$PWD/go; {build}
         $EHBPF record -o a.pb.gz -- {program} 8000000; $EHBPF report a.pb.gz --annotate work"
    ))
}

/// Returns the share in the column that begins at `start`, which is 0 if the row has none.
fn share_at(row: &str, start: usize) -> f64 {
    let number = row.get(start..start + 7).and_then(|cell| cell.strip_suffix('%'));
    number.and_then(|it| it.trim().parse().ok()).unwrap_or(0.0)
}

/// Returns the total share of each row, with the row.
fn shares(text: &str) -> Vec<(f64, &str)> {
    text.lines().map(|row| (share_at(row, 15), row)).collect()
}

#[track_caller]
fn assert_hot_line(source: &str) {
    let is_hot = |&(share, row): &(f64, &str)| share > 75.0 && row.ends_with(" hot");
    assert!(shares(source).iter().any(is_hot) && !source.contains(" not "), "{source}");
}

#[test]
fn the_hot_line_and_instruction_are_found_in_each_compiled_language() {
    let Some(recorder) = Recorder::new() else { return };
    for build in [
        "gcc -O2 -g -o hot hot.c",
        "clang++ -x c++ -O2 -g -o hot hot.c",
        "rustc -O -g -o hot hot.rs",
        "go build -o hot hot.go",
        "go build -ldflags=-s -o hot hot.go",
    ] {
        let text = annotate(&recorder, build, "./hot");
        let (source, code) = text.split_once("\nMachine code\n").expect(&text);
        assert_hot_line(source);
        // A timer's interrupt is taken at a slow instruction or just after it.
        let rows = shares(code);
        let divides =
            |&(_, row): &(f64, &str)| row.contains(" div ") && row.ends_with("divide_[i]");
        let near = rows.windows(3).filter(|rows| rows.iter().any(divides));
        assert!(near.map(|rows| rows[2].0).sum::<f64>() > 70.0, "{build}: {text}");
    }
}

#[test]
fn the_hot_line_is_found_in_python() {
    let Some(recorder) = Recorder::new() else { return };
    assert_hot_line(&annotate(&recorder, "true", "/usr/bin/python3 hot.py"));
}

/// An instruction that calls nothing has all of its samples as its own, except those of interrupts.
#[test]
fn the_evaluators_instructions_keep_their_samples_under_pythons_frames() {
    let Some(recorder) = Recorder::new() else { return };
    let text = recorder.succeed(
        "$EHBPF record -o a.pb.gz -- /usr/bin/python3 -c 'for i in range(10**7): pass'
         $EHBPF report a.pb.gz --annotate _PyEval_EvalFrameDefault",
    );
    let (_, code) = text.split_once("\nMachine code\n").expect(&text);
    let (mut own, mut total) = (0.0, 0.0);
    for (share, row) in shares(code).into_iter().filter(|(_, row)| !row.contains(" call")) {
        total += share;
        own += share_at(row, 0);
    }
    assert!(total > 5.0 && own > 0.8 * total, "{own} of {total}: {text}");
}

/// pprof's listing also charges inlined code to its caller's line, in its second column.
#[test]
fn a_real_programs_lines_agree_with_pprofs() {
    let Some(recorder) = Recorder::new() else { return };
    let function = "go/scanner.(*Scanner).Scan";
    let text = recorder.succeed(&format!(
        "root=$(go env GOROOT); $EHBPF record -F 4999 -o a.pb.gz -- $root/bin/gofmt -l $root/src/net/ >&2
         $EHBPF report a.pb.gz --annotate '{function}' | sed '/^Machine code/,$d'; echo ====
         HOME=$PWD go tool pprof -symbolize=none -sample_index=samples -list 'Scanner..Scan$' a.pb.gz"
    ));
    let (ours, theirs) = text.split_once("====\n").unwrap();
    let number = |word: &str| word.trim_end_matches(':').parse::<u64>().ok();
    let sampled = shares(ours).into_iter().filter(|&(share, _)| share > 0.0);
    let ours = BTreeMap::from_iter(sampled.filter_map(|(_, row)| {
        let mut words = row[22..].split_whitespace().map(number);
        let (total, line) = (words.next()??, words.next()??);
        Some((line, total))
    }));
    let theirs = BTreeMap::from_iter(theirs.lines().filter_map(|row| {
        let mut words = row.split_once(':')?.0.split_whitespace().skip(1).map(number);
        let (total, line) = (words.next()??, words.next()??);
        Some((line, total))
    }));
    assert!(ours.len() >= 5, "{text}");
    assert_eq!(ours, theirs, "{text}");
}
