//! What an earlier ehbpf stored opens, whole, in this one. Each directory of `sets/` was made by
//! `make`, and never changes: see docs/internals/testing.md.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ehbpf::output::{FileSpan, read_profile};
use ehbpf_compiler::{Artifact, check};
use ehbpf_verifier_tests::machine::ehbpf;

use crate::agent::folded_total;
use crate::recording::recorder::{Recorder, files_in};

const MACHINES: [&str; 2] = ["x86_64", "aarch64"];
const CHAIN: &str = "_start;outer;middle;leaf;count_down_[i] ";

fn sets() -> Vec<PathBuf> {
    let sets =
        Vec::from_iter(files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/sets")));
    assert!(!sets.is_empty());
    sets
}

/// Runs a command that must succeed with no warning, and returns its output. Its arguments are
/// split at spaces.
#[track_caller]
fn run(set: &Path, arguments: &str) -> String {
    let mut command = Command::new(ehbpf().canonicalize().unwrap());
    let ran = command.args(arguments.split(' ')).current_dir(set).env_clear().output().unwrap();
    let stderr = String::from_utf8_lossy(&ran.stderr);
    assert!(ran.status.success() && !stderr.contains("warning"), "{arguments}: {stderr}");
    String::from_utf8(ran.stdout).unwrap()
}

fn text(set: &Path, name: &str) -> String {
    fs::read_to_string(set.join(name)).unwrap()
}

#[test]
fn artifacts_and_cache_entries_have_their_rows_and_working_code() {
    for set in sets() {
        for machine in MACHINES {
            let elf = fs::read(set.join(format!("tiny-{machine}"))).unwrap();
            let open = |path: &Path| Artifact::from_bytes(&fs::read(path).unwrap()).unwrap();
            let is_for_it = |path: &PathBuf| open(path).matches(&&elf[..], None).unwrap();
            let shipped = set.join(format!("tiny-{machine}.ehbpf"));
            let cached = files_in(&set.join("cache")).find(is_for_it).unwrap();
            assert!(is_for_it(&shipped) && open(&shipped).chunks().is_some());
            for path in [shipped, cached] {
                let rows = run(
                    &set,
                    &format!("dump --rows {}", path.strip_prefix(&set).unwrap().display()),
                );
                assert_eq!(rows, text(&set, &format!("tiny-{machine}.rows")));
                let artifact = open(&path);
                assert_eq!((artifact.summary().fdes, artifact.build_id().unwrap().len()), (4, 20));
                // This runs its chunks as today's runtime would call them.
                let findings = check(&artifact, &&elf[..], None).unwrap().findings;
                assert!(findings.is_empty(), "{findings:?}");
            }
        }
    }
}

#[test]
fn a_recording_uses_the_artifacts_and_bears_the_cache() {
    let tiny = format!("set/tiny-{}", std::env::consts::ARCH);
    for set in sets() {
        let Some(recorder) = Recorder::new().map(Recorder::trusted) else { return };
        recorder.succeed(&format!("cp -r '{}' set; chmod -R go-w set", set.display()));
        let record = |options: &str| {
            let recorded = recorder.record(&format!("--group-by none {options} -- {tiny}"));
            assert!(!recorded.stderr.contains("warning"), "{}", recorded.stderr);
            assert_eq!(recorded.stat("complete"), recorded.stat("samples"));
            assert!(recorded.count(|stack| stack == CHAIN.trim_end()) > 0, "{:?}", recorded.stacks);
        };
        record("--artifacts set --cache-dir new");
        assert_eq!(files_in(&recorder.path("new")).count(), 0, "it was compiled again");
        record("--cache-dir set/cache");
        assert_eq!(files_in(&recorder.path("set/cache")).count(), MACHINES.len());
    }
}

#[test]
fn recordings_have_their_stacks_times_and_labels() {
    for set in sets() {
        let report = |arguments: &str| run(&set, &format!("report -o - {arguments}"));
        for (arguments, expected) in [
            ("named.pb.gz", "named.folded"),
            ("named.folded", "named.folded"),
            ("unnamed.pb.gz --debug-dir .", "unnamed.folded"),
            ("unnamed.pb.gz --symbfile ranges.symbfile", "unnamed.folded"),
            ("agent", "agent.folded"),
        ] {
            let folded = report(arguments);
            assert!(folded.contains(CHAIN), "{arguments}: {folded}");
            assert_eq!(folded, text(&set, expected), "{arguments}");
        }
        assert!(report("trace.pb.gz").ends_with(";_start;outer;middle 100\n"));
        assert_eq!(report("trace.pb.gz"), text(&set, "trace.folded"));

        let named = read_profile(&set.join("named.pb.gz")).unwrap();
        assert!(named.title.starts_with("./tiny-") && named.start.is_some());
        assert_eq!(named.period, Some(Duration::from_secs(1) / 199));
        let middle = format!("{}ms", named.duration.as_millis() / 2);
        let halves = ["to", "from"]
            .map(|end| folded_total(&report(&format!("named.pb.gz --{end} {middle}"))));
        assert!(halves[0] > 0 && halves[1] > 0 && halves[0] + halves[1] == named.total());

        for path in files_in(&set.join("agent")) {
            let (span, profile) = (FileSpan::of_file(&path).unwrap(), read_profile(&path).unwrap());
            assert_eq!(
                span,
                FileSpan { start: profile.start.unwrap(), duration: profile.duration }.rounded()
            );
        }
    }
}

#[test]
fn symbfiles_give_the_names_that_their_binary_gave() {
    for set in sets() {
        for kind in ["ranges", "return-pads"] {
            let expected = text(&set, &format!("{kind}.names"));
            let addresses = expected.split_whitespace().filter(|word| word.starts_with("0x"));
            let mut addresses = Vec::from_iter(addresses);
            addresses.dedup();
            assert!(expected.contains("middle") && expected.contains("tiny.c:"));
            assert_eq!(
                run(&set, &format!("symbolize {kind}.symbfile {}", addresses.join(" "))),
                expected
            );
        }
    }
}

/// The version of each format in these files.
fn versions(artifact: &Path, profile: &Path, symbfile: &Path) -> [(&'static str, u64); 5] {
    let artifact = fs::read(artifact).unwrap();
    let number = |at: usize, bytes: usize| {
        artifact[at..at + bytes].iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    };
    // In both formats, a string follows its length.
    let after = |bytes: &[u8], marker: &str| {
        let at = bytes.windows(marker.len()).position(|part| part == marker.as_bytes()).unwrap();
        let rest = str::from_utf8(&bytes[at..][marker.len()..bytes[at - 1].into()]).unwrap();
        rest.split(':').next().unwrap().parse().unwrap()
    };
    let mut pprof = Vec::new();
    flate2::read::GzDecoder::new(fs::File::open(profile).unwrap()).read_to_end(&mut pprof).unwrap();
    // The table is the first section and the chunks are the last.
    let chunks = artifact.len() - number(176, 8) as usize;
    [
        ("artifact", number(8, 4)),
        ("table", number(Artifact::HEADER_BYTES, 2)),
        ("chunks", number(chunks, 8)),
        ("pprof", after(&pprof, "ehbpf format ")),
        ("symbfile", after(&fs::read(symbfile).unwrap(), "ehbpf-build-id-v")),
    ]
}

#[test]
fn every_version_of_every_format_has_a_fixture() {
    let of = |set: &Path| {
        let [artifact, profile, symbfile] =
            ["tiny-x86_64.ehbpf", "named.pb.gz", "ranges.symbfile"].map(|name| set.join(name));
        versions(&artifact, &profile, &symbfile)
    };
    let stored = BTreeSet::from_iter(sets().iter().flat_map(|set| of(set)));
    let today = tempfile::tempdir().unwrap();
    for name in ["tiny-x86_64", "named.folded"] {
        fs::copy(sets()[0].join(name), today.path().join(name)).unwrap();
    }
    run(today.path(), "compile tiny-x86_64 -o tiny-x86_64.ehbpf");
    run(today.path(), "symbols --ranges tiny-x86_64 -o ranges.symbfile");
    run(today.path(), "report named.folded -o named.pb.gz");
    for (format, newest) in of(today.path()) {
        for version in 1..=newest {
            let remedy = "docs/internals/testing.md says how to add one";
            assert!(
                stored.contains(&(format, version)),
                "no {format} of version {version}: {remedy}"
            );
        }
    }
}
