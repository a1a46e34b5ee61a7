//! Each way to install ehbpf gives a program that records, outside the checkout.
//!
//! The builds share `target/installing`, which starts with a copy of the dependencies that cargo
//! built for these tests. Only our own crates are built again, and without optimization.

use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use ehbpf_verifier_tests::machine::{ehbpf, is_root, locked_directory, profile_dir};
use ehbpf_verifier_tests::workloads;
use tempfile::TempDir;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Prepares the target directory. Cargo reuses a dependency only if its profile is the same, and a
/// packaged crate has no profiles, so `${profiles[@]}` passes the workspace's as options.
const PREPARE: &str = r#"
    if [ ! -e target/debug ]; then
        mkdir -p target/debug
        (cd "$BUILT" && cp -a --parents .fingerprint build deps/lib* deps/*.d "$CARGO_TARGET_DIR/debug")
    fi
    # Our own crates come from a new path each time, and would pile up.
    rm -rf target/debug/{deps,.fingerprint}/*ehbpf*
    sed -n '/^\[profile/,$p' "$PROJECT/Cargo.toml" >workspace.toml
    sed -n 's/^name = "\(ehbpf.*\)"/profile.dev.package.\1 = { opt-level = 0, codegen-units = 16 }/p' \
        "$PROJECT/Cargo.lock" >unoptimized.toml
    # These are built again too, since the tests turn on more features of their dependencies.
    printf 'profile.dev.package.%s.opt-level = 0\n' aya graviola rustls{,-graviola} ureq >>unoptimized.toml
    profiles=(--config "$PWD/workspace.toml" --config "$PWD/unoptimized.toml")"#;

/// Runs a script, which must succeed, with the checkout in `$PROJECT`.
#[track_caller]
fn run(mut bash: Command, directory: &Path, script: &str) -> String {
    let project = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let script = format!("set -euo pipefail\nPROJECT=$0 VERSION={VERSION}\n{script}");
    let output = bash.arg("-c").arg(&script).arg(project).current_dir(directory).output().unwrap();
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{script}\n{printed}\n{errors}");
    printed.into_owned()
}

/// Runs a script that builds and installs into `$ROOT`, and returns that directory.
#[track_caller]
fn build(script: &str) -> TempDir {
    let (directory, _lock) = locked_directory("installing");
    let root = tempfile::tempdir().unwrap();
    // Cargo runs as the owner of its home, so that sudo leaves no files of root's there.
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(env::home_dir).unwrap();
    let owner = home.metadata().unwrap();
    for path in [&directory, root.path()] {
        lchown(path, Some(owner.uid()), Some(owner.gid())).unwrap();
    }
    let mut bash = Command::new("bash");
    bash.uid(owner.uid()).gid(owner.gid()).env("ROOT", root.path());
    bash.env("BUILT", profile_dir()).env("CARGO_TARGET_DIR", directory.join("target")).envs([
        ("CARGO_INCREMENTAL", "0"),
        // This is the default of `cargo install`. With it, `cargo rustc` picks the same versions.
        ("CARGO_RESOLVER_INCOMPATIBLE_RUST_VERSIONS", "allow"),
    ]);
    run(bash, &directory, &format!("{PREPARE}\n{script}"));
    root
}

/// Checks that the program records with an empty environment, in an empty directory.
#[track_caller]
fn assert_records(program: &Path) {
    let directory = tempfile::tempdir().unwrap();
    let mut record = Command::new(program);
    record.args(["record", "--no-cache", "-F", "199", "-o", "-", "-o", "out.svg", "--"]);
    record.arg(workloads::path("plain")).arg("300").env_clear().current_dir(&directory);
    let output = record.output().unwrap();
    let [folded, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert!(output.status.success(), "{stderr}");
    let is_whole = |line: &str| {
        line.starts_with("plain;_start;") && line.contains(";main;outer;inner;burn;spin")
    };
    assert!(folded.lines().any(is_whole), "{folded}\n{stderr}");
    let graph = fs::read_to_string(directory.path().join("out.svg")).unwrap();
    assert!(graph.contains("<script") && graph.contains("inner"));
}

#[test]
fn from_a_git_url() {
    if !is_root() {
        return;
    }
    // The checkout itself may be shallow, or hold changes that are not committed yet.
    let root = build(
        r#"rm -rf clone.git
        export GIT_DIR=$PWD/clone.git GIT_CONFIG_GLOBAL=/dev/null
        export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test,DATE='2001-01-01T00:00:00Z'}
        git init -q --bare
        git --work-tree="$PROJECT" add -A
        git --work-tree="$PROJECT" commit -qm snapshot
        unset GIT_DIR
        cargo install --locked --git "file://$PWD/clone.git" ehbpf --debug "${profiles[@]}" --root "$ROOT""#,
    );
    let installed = fs::read_dir(root.path().join("bin")).unwrap();
    assert_eq!(installed.map(|file| file.unwrap().file_name()).collect::<Vec<_>>(), ["ehbpf"]);
    assert_records(&root.path().join("bin/ehbpf"));
}

#[test]
fn from_the_packaged_crates_and_as_a_static_binary() {
    if !is_root() {
        return;
    }
    // The archives are unpacked outside the checkout, and stand in for the registry's copies.
    let root = build(
        r#"rm -f "$CARGO_TARGET_DIR"/package/*.crate
        cargo package --manifest-path "$PROJECT/Cargo.toml" --workspace --allow-dirty --no-verify
        patches=()
        for archive in "$CARGO_TARGET_DIR"/package/*.crate; do
            tar -xf "$archive" -C "$ROOT"
            crate=$(basename "$archive" "-$VERSION.crate") && unpacked=$ROOT/$crate-$VERSION
            if grep -qx 'publish = false' "$unpacked/Cargo.toml"; then continue; fi
            grep -q '^description = ' "$unpacked/Cargo.toml"
            grep -q "^# $crate$" "$unpacked/README.md"
            for licence in LICENSE-MIT LICENSE-APACHE; do cmp {"$PROJECT","$unpacked"}/$licence; done
            rm "$unpacked/Cargo.lock"
            [ "$crate" = ehbpf ] || patches+=(--config "patch.crates-io.$crate.path='$unpacked'")
        done
        cargo install --path "$ROOT/ehbpf-$VERSION" "${patches[@]}" --debug "${profiles[@]}" --root "$ROOT"
        "$PROJECT/scripts/package-static" "$ROOT/static/ehbpf" \
            --manifest-path "$ROOT/ehbpf-$VERSION/Cargo.toml" "${patches[@]}" "${profiles[@]}"
        rm -r "$ROOT"/ehbpf*-"$VERSION""#,
    );
    assert_records(&root.path().join("bin/ehbpf"));
    assert_records(&root.path().join("static/ehbpf"));
    // There is no library in this root, nor anything else.
    let printed = run(Command::new("bash"), root.path(), "chroot static /ehbpf --version");
    assert_eq!(printed, format!("ehbpf {VERSION}\n"));
}

#[test]
fn from_a_debian_package() {
    if !is_root() {
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let shell = |script: &str| {
        let mut bash = Command::new("bash");
        bash.env("BINARY", ehbpf()).env_remove("EHBPF");
        let dpkg =
            r#"in_root() { dpkg --root="$PWD/root" --log=log --force-script-chrootless "$@"; }"#;
        run(bash, directory.path(), &format!("{dpkg}\n{script}"))
    };
    // This machine's own list of packages lets dpkg check the dependencies.
    shell(
        r#"mkdir -p root/var/lib/dpkg/{info,updates}
        dpkg-query -s libc6 libgcc-s1 | sed '/^Conffiles:/d; /^ \//d' >root/var/lib/dpkg/status
        in_root -i "$("$PROJECT/scripts/package-deb" "$BINARY" out)""#,
    );
    assert_records(&directory.path().join("root/usr/bin/ehbpf"));
    let state = shell("in_root --verify ehbpf; in_root -s ehbpf");
    for line in ["Status: install ok installed", "Depends: libc6 (>= 2.", "Version: "] {
        assert!(state.starts_with("Package: ehbpf") && state.contains(line), "{state}");
    }
    assert!(shell("man -M root/usr/share/man ehbpf-record").contains("--frequency"));
    shell(
        r#"source root/usr/share/bash-completion/completions/ehbpf; complete -p ehbpf
        test -s root/usr/share/zsh/vendor-completions/_ehbpf
        test -s root/usr/share/fish/vendor_completions.d/ehbpf.fish
        grep -q 'Apache License' root/usr/share/doc/ehbpf/copyright
        grep -q '^ExecStart=/usr/bin/ehbpf agent' root/lib/systemd/system/ehbpf-agent.service"#,
    );
    assert_eq!(shell("find root -name '*.wants'"), "", "the agent is enabled");
    assert_eq!(shell("in_root --purge ehbpf >log; find root -name '*ehbpf*'"), "");
}
