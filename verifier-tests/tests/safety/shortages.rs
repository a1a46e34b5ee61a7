//! A full disk, and few descriptors. `recording/privileges.sh` tests the limit on locked memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Output;

use super::{PLAIN, kept_in, recorder};
use crate::agent::folded_total;
use crate::recording::recorder::Recorder;

/// Runs a script that alone sees `full`, a file system that is filled by `full/filler`.
fn with_full_disk(recorder: &Recorder, script: &str) -> (Output, String) {
    let setup = "mkdir -p full spare; mount -t tmpfs -o size=1m,mode=755 none full
        cat /dev/zero >full/filler 2>/dev/null; export TMPDIR=$PWD/spare";
    fs::write(recorder.path("script"), format!("{setup}\n{script}")).unwrap();
    let output = recorder.run("timeout -s KILL 300 unshare --mount sh script");
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    (output, stderr)
}

#[test]
fn a_profile_that_has_no_room_is_kept_elsewhere() {
    let Some(recorder) = recorder() else { return };
    // In the second run `$TMPDIR` is full too, so the profile goes to `/tmp`.
    for (variables, directory) in [("", recorder.path("spare")), ("TMPDIR=full", "/tmp".into())] {
        let script = format!("{variables} $RECORD -o full/out.svg -- ./plain 100");
        let (output, stderr) =
            with_full_disk(&recorder, &format!("{script}; status=$?; ls -A full; exit $status"));
        let recorded = recorder.read(output, 125);
        recorded.assert_stderr_has("cannot write 'full/out.svg': there is no space left");
        assert_eq!(recorded.stdout, "filler\n");
        let kept = std::path::Path::new(kept_in(&stderr));
        assert!(kept.parent() == Some(&directory) && kept.metadata().unwrap().mode() & 0o77 == 0);
        let folded = recorder.succeed(&format!("$EHBPF report {0} -o -; rm {0}", kept.display()));
        assert!(folded.contains(PLAIN) && folded_total(&folded) == recorded.count(|_| true));
    }
}

#[test]
fn a_full_cache_costs_a_recording_only_a_warning() {
    let Some(recorder) = recorder() else { return };
    let script = "$EHBPF compile plain --cache-dir full/cache 2>&1; echo status $?
        $RECORD --cache-dir full/cache -- ./plain 100 && rmdir full/cache";
    let recorded = recorder.read(with_full_disk(&recorder, script).0, 0);
    let cause = "cannot write to the cache 'full/cache': No space left";
    recorded.assert_stderr_has(cause);
    assert!(recorded.stdout.contains(cause) && recorded.stdout.ends_with("status 1\n"));
    recorded.assert_whole(&[("plain;MAIN;outer;inner", 50)]);
}

#[test]
fn the_agent_holds_its_profiles_until_there_is_room_or_it_ends() {
    let Some(recorder) = recorder() else { return };
    let relief = "rm full/filler; until grep -q 'exporting again' stderr; do sleep 0.05; done";
    for relief in [relief, ""] {
        let script = format!(
            "rm -f stderr; $EHBPF agent -F 499 --interval 100ms --output-dir full/out --metrics-addr off \\
                --export-timeout 1m --stats stats.json -- ./plain 600000 2>stderr &
            until grep -qs 'no space left' stderr; do sleep 0.05; done
            {relief}
            kill $!; wait $!; cat stderr >&2; ls -d full/out/* spare/*/* 2>/dev/null | xargs $EHBPF report -o -"
        );
        let (output, stderr) = with_full_disk(&recorder, &script);
        let stats: serde_json::Value =
            serde_json::from_slice(&fs::read(recorder.path("stats.json")).unwrap()).unwrap();
        let folded = String::from_utf8(output.stdout).unwrap();
        assert!(folded_total(&folded) > 0 && stats["samples"] == folded_total(&folded), "{stderr}");
        assert!(!stderr.contains("dropped"), "{stderr}");
        if relief.is_empty() {
            assert!(std::path::Path::new(kept_in(&stderr)).is_dir());
        }
    }
}

#[test]
fn at_any_limit_on_descriptors_it_records_or_says_why_not() {
    let Some(recorder) = recorder() else { return };
    let mut whole = 0;
    // The dynamic loader needs one beyond those that we inherit.
    let starts =
        |limit: &u32| recorder.run(&format!("prlimit -n{limit} $EHBPF -V")).status.success();
    for limit in (4..500).step_by(2).skip_while(|limit| !starts(limit)) {
        let output = recorder.run(&format!(
            "rm -f ran; exec prlimit -n{limit} $RECORD -- sh -c 'touch ran; ./plain 50'"
        ));
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        if !recorder.path("ran").exists() {
            assert!(
                output.status.code() == Some(125) && stderr.contains("ulimit -n"),
                "{limit}: {stderr}"
            );
            assert!(
                !stderr.contains("boot a kernel") && !stderr.contains("report"),
                "{limit}: {stderr}"
            );
            continue;
        }
        let recorded = recorder.read(output, 0);
        let is_whole = recorded.count_with(PLAIN.trim_end()) > 0 && !stderr.contains("warning");
        assert!(is_whole || stderr.contains("ulimit -n"), "{limit}: {stderr}");
        whole += u32::from(is_whole);
        if whole == 2 {
            return;
        }
    }
    panic!("no limit was enough");
}
