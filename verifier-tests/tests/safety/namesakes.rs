//! An exited process mapped a different file than the one that we find at the same path and inode
//! number.

use ehbpf_verifier_tests::guest::{Guest, KERNELS};
use ehbpf_verifier_tests::machine::skip;

use crate::recording::recorded::Recorded;
use crate::recording::recorder::{PROGRAMS, Recorder};

/// `ours/lib.so` is red and `theirs/lib.so` is blue. The stranger sees the latter at the former's
/// path. Both processes run while ehbpf is stopped, so it finds them gone.
const RECORD: &str = r#"
    test $(stat -c %i ours/lib.so) = $(stat -c %i theirs/lib.so)
    cp mappings native; cp mappings stranger
    echo 'mount --bind theirs ours; exec ./stranger libraries $PWD/ours/lib.so' >strange
    ehbpf record -F 97 --no-cache -o out.folded --stats out.json -- sh -c '
        kill -STOP $PPID; ./native libraries $PWD/ours/lib.so; unshare -m sh -e strange; kill -CONT $PPID
    ' 2>out.stderr || cat out.stderr
    for part in out.folded out.json out.stderr; do echo "==== $part"; cat $part; done"#;

/// Each layer is a new tmpfs, which numbers its inodes from the start.
const OVERLAYS: &str = r#"
    overlay() {
        mkdir $1 $1.lower $1.upper; mount -t tmpfs none $1.lower; mount -t tmpfs none $1.upper
        cp $2 $1.lower/lib.so; mkdir $1.upper/files $1.upper/work
        mount -t overlay -o lowerdir=$1.lower,upperdir=$1.upper/files,workdir=$1.upper/work none $1
    }
    overlay ours red.so; overlay theirs blue.so"#;

/// Runs `setup` and then [`RECORD`], in a mount namespace of their own.
fn record(setup: &str) -> Option<Recorded> {
    let recorder = Recorder::new()?;
    let script = format!("ehbpf() {{ \"$EHBPF\" \"$@\"; }}\n{setup}\n{RECORD}");
    std::fs::write(recorder.path("script"), script).unwrap();
    Some(Recorded::from_guest(&recorder.succeed("unshare -m sh -e script"), "out", Recorded::new))
}

fn record_on_btrfs(setup: &str) -> Option<Recorded> {
    let has_tools = std::process::Command::new("mkfs.btrfs").arg("-V").output().is_ok();
    if !has_tools || !std::path::Path::new("/dev/loop-control").exists() {
        skip("it needs mkfs.btrfs and loop devices");
        return None;
    }
    record(&format!(
        "disk() {{ truncate -s 128M $1.img; mkfs.btrfs -q $1.img; mkdir $1; mount -o loop $1.img $1; }}
        mkdir ours theirs; disk a; btrfs -q subvolume create a/ours; cp red.so a/ours/lib.so; {setup}
        mount --bind a/ours ours; mount --bind */theirs theirs"
    ))
}

fn count(recorded: &Recorded, root: &str, frame: &str) -> u64 {
    recorded.count(|stack| stack.starts_with(root) && stack.contains(frame))
}

#[track_caller]
fn assert_stranger_is_marked(recorded: &Recorded) {
    assert_eq!(count(recorded, "stranger;", ";red;"), 0, "{:?}", recorded.stacks);
    assert!(
        count(recorded, "stranger;[incomplete: bad-binary]", ";burn") > 0,
        "{:?}",
        recorded.stacks
    );
}

#[track_caller]
fn assert_told_apart(recorded: &Recorded) {
    assert_stranger_is_marked(recorded);
    assert!(count(recorded, "native;_start;", ";libraries;red;") > 0, "{:?}", recorded.stacks);
}

#[test]
fn on_overlayfs() {
    record(OVERLAYS).inspect(assert_told_apart);
}

/// Kernels differ in whether a mapping's record has the overlay's inode or the layer's.
#[test]
fn on_the_overlayfs_of_the_stock_kernels() {
    for guest in KERNELS.into_iter().filter_map(Guest::new) {
        let files = ["mappings", "red.so", "blue.so"].map(|name| PROGRAMS.join(name));
        let guest = files.iter().fold(guest, Guest::file).with_ehbpf().with_overlay_module();
        let printed = guest.run(&format!("insmod ./*overlay.ko\n{OVERLAYS}\n{RECORD}"));
        assert_told_apart(&Recorded::from_guest(&printed, "out", Recorded::new));
    }
}

#[test]
fn on_two_btrfs_file_systems() {
    let setup = "disk b; btrfs -q subvolume create b/theirs; cp blue.so b/theirs/lib.so";
    record_on_btrfs(setup).inspect(assert_told_apart);
}

#[test]
fn in_two_subvolumes() {
    for setup in [
        "btrfs -q subvolume create a/theirs; cp blue.so a/theirs/lib.so",
        "btrfs -q subvolume snapshot a/ours a/theirs; cat blue.so >a/theirs/lib.so",
    ] {
        record_on_btrfs(setup).inspect(assert_stranger_is_marked);
    }
}

#[test]
fn a_snapshot_of_the_same_file_costs_nothing() {
    let Some(recorded) = record_on_btrfs("btrfs -q subvolume snapshot a/ours a/theirs") else {
        return;
    };
    recorded
        .assert_whole(&[("native;MAIN;libraries;red", 10), ("stranger;MAIN;libraries;red", 10)]);
}
