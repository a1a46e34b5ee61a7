//! No file that a process plants in its own root can make ehbpf read or write a file outside that
//! root.
//!
//! The directory `root` stands for a container, and all around it for the host. Each file outside
//! would give names if it were read, as the first test shows.

use super::recorder;
use crate::recording::recorder::Recorder;

const NAMES: [&str; 3] = ["only_in_debug_file", "only_in_dwo", "only_in_map"];

/// The program is in `root$PWD`, so its path in there is that of the files outside.
fn container() -> Option<Recorder> {
    let recorder = recorder()?;
    recorder.succeed(
        "mkdir -p root$PWD/.debug root/tmp root/usr/lib/debug$PWD; mv planter root$PWD
        mkfifo ready; echo '10000000 100 only_in_map' >map",
    );
    Some(recorder)
}

/// Returns which of [`NAMES`] the recording has, and its standard error. In the script, `$inside`
/// is the program's directory.
#[track_caller]
fn record(recorder: &Recorder, setup: &str, arguments: &str) -> ([bool; 3], String) {
    let output = recorder.run(&format!(
        "set -e; inside=root$PWD; rm -f root/tmp/perf-* root/tmp/jit-*; {setup}
        {{ read -r _ <ready; sleep 0.2; }} | timeout -s KILL 120 \\
            $RECORD -- chroot root $PWD/planter {arguments} >ready"
    ));
    let recorded = recorder.read(output, 0);
    assert!(recorded.count(|stack| stack.starts_with("planter;")) > 30, "{}", recorded.stderr);
    (NAMES.map(|name| recorded.count_with(name) > 0), recorded.stderr)
}

#[test]
fn its_own_files_give_names() {
    let Some(recorder) = container() else { return };
    let setup = "cp planter.debug planter.dwo root; cp map root/tmp
        ln -s /planter.debug /planter.dwo $inside";
    assert_eq!(record(&recorder, setup, "move=/tmp/map").0, [true; 3]);
}

#[test]
fn neither_its_paths_nor_its_links_are_followed_on_the_host() {
    let Some(recorder) = container() else { return };
    assert_eq!(record(&recorder, "", "").0, [false; 3]);

    let setup = "mkdir secret; mv planter.debug planter.dwo map secret; up=../../../../../../../..
        ln -s $PWD/secret/planter.debug $PWD/secret/planter.dwo $inside
        ln -s $up$PWD/secret/planter.debug $inside/.debug
        ln -s /proc/self/root$PWD/secret/planter.debug root/usr/lib/debug$PWD";
    assert_eq!(record(&recorder, setup, "link=$PWD/secret/map").0, [false; 3]);

    // The program gets its debug file, so that ehbpf goes on to look for split DWARF.
    let setup = "cp --remove-destination secret/planter.debug $inside; cp secret/planter.dwo .";
    assert_eq!(record(&recorder, setup, "").0, [true, false, false]);
}

#[test]
fn a_directory_that_it_shares_with_the_host_leads_no_further() {
    let Some(recorder) = container() else { return };
    assert_eq!(record(&recorder, "ln $inside/planter .", "").0, [true, true, false]);
    let setup = "mkdir secret; mv planter.debug secret
        ln -s $PWD/secret/planter.debug .";
    assert_eq!(record(&recorder, setup, "").0, [false; 3]);
}

#[test]
fn a_perf_map_is_never_a_link() {
    let Some(recorder) = container() else { return };
    let (names, stderr) = record(&recorder, "cp map root; chmod 600 root/map", "link=/map");
    assert!(!names[2] && stderr.contains("a symbolic link, which is not followed"), "{stderr}");
}

/// The process may have been in a container, and anybody may have written the file.
#[test]
fn a_process_that_is_gone_gets_no_names_from_the_hosts_perf_map() {
    let Some(recorder) = recorder() else { return };
    let script = "echo '10000000 100 only_in_map' >map
        echo 'echo $$ >pid; cp map /tmp/perf-$$.map; exec ./planter </dev/null' >run
        $RECORD -- sh -c 'kill -STOP $PPID; sh run; kill -CONT $PPID' && rm /tmp/perf-$(cat pid).map";
    let recorded = recorder.read(recorder.run(script), 0);
    recorded.assert_stderr_has("exited before we saw it");
    assert!(recorded.count_with("only_in_debug_file") > 0 && recorded.count_with(NAMES[2]) == 0);
}

#[test]
fn fifos_devices_and_the_kernels_files_are_not_opened() {
    let Some(recorder) = container() else { return };
    // The device 1:5 is /dev/zero.
    for make in ["mkfifo $1", "mknod $1 c 1 5"] {
        let setup = format!(
            "plant() {{ rm -f $1; {make}; }}
            for name in planter.debug .debug/planter.dwo planter.dwo planter.dwp; do plant $inside/$name; done
            cp planter.debug $inside/.debug; plant root/tmp/planted"
        );
        let (names, stderr) = record(&recorder, &setup, "move=/tmp/planted");
        assert_eq!(names, [true, false, false], "{stderr}");
        for name in ["planter.debug", "planter.dwo", "planter.dwp", ".map"] {
            assert!(stderr.contains(&format!("{name}: not a regular file")), "{name}: {stderr}");
        }
        // A jitdump is the file that was mapped, whatever has its name now.
        let (_, stderr) = record(&recorder, &setup, "dump=/tmp/planted");
        assert!(!stderr.contains("jit-1.dump"), "{stderr}");
    }
    let stderr = recorder.succeed(
        "cp root$PWD/planter .; ln -sf /proc/self/status planter.debug
        $EHBPF symbolize planter 0 2>&1",
    );
    assert!(stderr.contains("one of the kernel's"), "{stderr}");
}

#[test]
fn nothing_is_written_through_a_link_or_a_fifo_in_the_cache() {
    let Some(recorder) = recorder() else { return };
    recorder.succeed(
        "$EHBPF compile plain --cache-dir cache; ls cache/* >entry; echo precious >victim",
    );
    for plant in ["ln -s ../victim $entry", "mkfifo $entry", "ln -s ../new $entry"] {
        let script = format!(
            "entry=$(cat entry); rm $entry; {plant}
            timeout -s KILL 120 $RECORD --cache-dir cache -- ./plain 50"
        );
        recorder.read(recorder.run(&script), 0).assert_stderr_has("and recompiling");
        recorder
            .succeed("test ! -e new; grep -qx precious victim; test -z $(find cache/* ! -type f)");
    }
    // Another user has put a link where the cache would be made.
    let script = "mkdir -m 1777 shared; mkdir elsewhere; ln -s ../elsewhere shared/cache
        chown -h 65534 shared/cache; $RECORD --cache-dir shared/cache -- ./plain 50";
    recorder.read(recorder.run(script), 0).assert_stderr_has("belongs to another user");
    recorder.succeed("rmdir elsewhere");
}
