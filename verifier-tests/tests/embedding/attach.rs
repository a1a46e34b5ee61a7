//! `ehbpf attach`: its directory, and what a program is told when the maps aren't right for it.

use super::{assert_checks, on_host};

#[test]
fn a_program_is_told_why_it_gets_no_stack() {
    let script = "
        mkdir bpf/maps
        conventions bpf/maps unattached
        # libbpf has pinned empty maps, which are replaced.
        ehbpf attach --pin bpf/maps -- conventions bpf/maps version
        # A depth that is one less changes no map's size, so libbpf sees nothing wrong.
        depth=$(sed -n 's/^#define EHBPF_MAX_DEPTH //p' $BUILT/ehbpf.h)
        ehbpf attach --pin bpf/maps --max-depth $((depth - 1)) -- conventions bpf/maps sizes
        ehbpf attach --pin bpf/maps -- conventions bpf/maps killed | cat
        test -e bpf/maps/ehbpf_tables
        ehbpf attach --pin bpf/maps -- true
        rmdir bpf/maps";
    if let Some(printed) = on_host(script) {
        assert_checks(&printed, &[&["nobody attached", "other version", "other sizes", "killed"]]);
    }
}

#[test]
fn a_preloaded_library_is_ready_at_its_first_call() {
    // The script runs a copy of the program. Other tests set probes in the original, which locks
    // each address space that maps it.
    let script = "
        cp $BUILT/conventions own
        ehbpf attach --pin bpf/maps -- ./own bpf/maps not-preloaded
        ehbpf attach --pin bpf/maps --preload $BUILT/librelay.so -- ./own bpf/maps preloaded";
    if let Some(printed) = on_host(script) {
        assert_checks(&printed, &[&["not preloaded", "preloaded"]]);
    }
}

#[test]
fn a_table_with_no_room_is_named_with_the_remedy() {
    let Some(printed) = on_host("ehbpf attach --pin bpf/maps --table-memory 64K -- true") else {
        return;
    };
    let warning = printed.lines().find(|line| line.contains("no room") && line.contains("libc"));
    assert!(warning.is_some_and(|line| line.ends_with("raise --table-memory")), "{printed}");
}

#[test]
fn a_directory_that_will_not_do_is_refused() {
    let script = "
        ehbpf attach --pin plain/maps -p $$ || echo status $?
        test ! -e plain
        ehbpf attach --pin bpf/a/b -- sh -c '
            ehbpf attach --pin bpf/a/b -- echo second || echo status $?
            test -e bpf/a/b/ehbpf_tables'
        test ! -e bpf/a";
    let Some(printed) = on_host(script) else { return };
    let expected = ["mount -t bpf bpf", "status 1", "ready", "another ehbpf", "status 125"];
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines.len(), expected.len(), "{printed}");
    assert!(lines.iter().zip(expected).all(|(line, text)| line.contains(text)), "{printed}");
}
