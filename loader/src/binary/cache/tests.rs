use std::cell::Cell;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, chown, lchown, symlink};
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, fsetxattr};
use tempfile::TempDir;

use super::*;
use crate::binary::fingerprint::COARSEST_TICK;

const OTHER_USER: u32 = 54321;

fn args(directory: &Path) -> CacheOptions {
    CacheOptions { directory: Some(directory.into()), max_bytes: u64::MAX, ..Default::default() }
}

fn scratch() -> TempDir {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap()
}

/// Returns `/bin/true`, with `tag` bytes appended so that each tag has an artifact of its own.
fn binary(tag: usize) -> Vec<u8> {
    [fs::read("/bin/true").unwrap(), vec![0; tag]].concat()
}

fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// Gets an artifact as one run would. Returns the warnings.
fn run(args: &CacheOptions, elf: &[u8]) -> String {
    let warnings = Warnings::default();
    let cache = ArtifactCache::open(args, None, &warnings).unwrap();
    let artifact = cache.artifact(&file_of(elf), None, Analysis::UpFront).unwrap();
    assert_eq!(artifact, ehbpf_compiler::compile(elf).unwrap());
    warnings.take().join("\n")
}

fn holds(args: &CacheOptions, elf: &[u8]) -> bool {
    ArtifactCache::open(args, None, &Warnings::default())
        .unwrap()
        .find(&file_of(elf), None)
        .unwrap()
        .is_some()
}

/// Returns the position of the 8 in the first CIE's `DW_CFA_def_cfa rsp, 8; DW_CFA_offset rip`.
fn first_cfa_offset(elf: &[u8]) -> usize {
    elf.windows(4).position(|bytes| bytes == [0x0c, 7, 8, 0x90]).unwrap() + 2
}

fn files(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_second_run_finds_what_the_first_compiled() {
    let top = scratch();
    let (args, elf) = (args(&top.path().join("new/cache")), binary(0));
    assert!(!holds(&args, &elf));
    assert_eq!(run(&args, &elf), "");
    assert!(holds(&args, &elf));
}

#[test]
fn binaries_that_differ_only_in_their_cfi_are_kept_apart() {
    let top = scratch();
    let (args, elf) = (args(top.path()), binary(0));
    let mut other = elf.clone();
    other[first_cfa_offset(&elf)] = 16;
    run(&args, &elf);
    assert!(!holds(&args, &other));
    run(&args, &other);
    assert!(holds(&args, &elf) && holds(&args, &other));
}

#[test]
fn a_write_that_keeps_a_files_size_and_time_invalidates_its_marker() {
    let top = scratch();
    let (args, elf) = (args(top.path()), binary(0));
    let (file, settle) = (file_of(&elf), || std::thread::sleep(COARSEST_TICK * 11 / 10));
    let is_found = || {
        ArtifactCache::open(&args, None, &Warnings::default())
            .unwrap()
            .find(&file, None)
            .unwrap()
            .is_some()
    };
    run(&args, &elf);
    assert!(MatchMarker::of(&file, None).is_none(), "it may yet be written to in the same tick");
    settle();
    assert!(is_found());
    let artifact = File::open(&files(top.path())[0]).unwrap();
    let has_attributes = fsetxattr(&artifact, "user.test", b"", XattrFlags::empty()).is_ok();
    assert_eq!(MatchMarker::of(&file, None).unwrap().is_on(&artifact), has_attributes);

    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(&[16], first_cfa_offset(&elf) as u64).unwrap();
    file.set_modified(modified).unwrap();
    assert!(!is_found());
    settle();
    assert!(!is_found());
}

#[test]
fn a_damaged_artifact_is_recompiled_with_a_warning() {
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, &str); 4] = [
        (|bytes| bytes[300] ^= 1, "checksum"),
        (|bytes| bytes.truncate(300), "truncated"),
        (|bytes| bytes[8] += 1, "newer"),
        (|bytes| bytes[8] -= 1, "corrupt"),
    ];
    let top = scratch();
    let (args, elf) = (args(top.path()), binary(0));
    run(&args, &elf);
    for (damage, cause) in damages {
        let file = &files(top.path())[0];
        let mut bytes = fs::read(file).unwrap();
        damage(&mut bytes);
        fs::write(file, bytes).unwrap();
        assert!(run(&args, &elf).contains(cause), "{cause}");
        assert_eq!(run(&args, &elf), "");
    }
}

#[test]
fn given_artifacts_are_found_under_any_name() {
    let (top, elf) = (scratch(), binary(0));
    let file = top.path().join("true.unwind");
    fs::write(&file, ehbpf_compiler::compile(&elf).unwrap().to_bytes()).unwrap();
    chmod(&file, 0o644);
    fs::write(top.path().join("README"), "not an artifact").unwrap();
    let mut args = args(top.path());
    args.artifacts.push(top.path().into());
    args.no_cache = true;
    assert!(holds(&args, &elf) && !holds(&args, &binary(1)));
    assert_eq!(run(&args, &binary(1)), "");
    assert_eq!(files(top.path()).len(), 2);
}

#[test]
fn what_others_can_write_is_not_used() {
    let top = scratch();
    let directory = top.path().join("parent/cache");
    let (args, elf) = (args(&directory), binary(0));
    run(&args, &elf);
    let file = files(&directory).remove(0);
    for (path, mode) in [
        (&file, 0o602),
        (&directory, 0o707),
        (&directory, 0o1777),
        (&top.path().join("parent"), 0o777),
    ] {
        chmod(path, mode);
        assert!(run(&args, &elf).contains("other users can write"), "{path:?}");
        chmod(path, 0o700);
    }
    chmod(&top.path().join("parent"), 0o1777);
    assert!(holds(&args, &elf));

    fs::rename(&file, top.path().join("moved")).unwrap();
    symlink("../../moved", &file).unwrap();
    assert!(run(&args, &elf).contains("symbolic link"));
}

#[test]
fn what_others_own_is_not_used() {
    if !ehbpf_verifier_tests::machine::is_root() {
        return;
    }
    let top = scratch();
    let (directory, link) = (top.path().join("cache"), top.path().join("link"));
    fs::create_dir(&directory).unwrap();
    chmod(&directory, 0o755);
    symlink("cache", &link).unwrap();
    let (mut args, elf) = (args(&link), binary(0));
    assert_eq!(run(&args, &elf), "");
    for path in [&files(&directory)[0], &directory, &link] {
        lchown(path, Some(OTHER_USER), None).unwrap();
        assert!(run(&args, &elf).contains("belongs to another user"), "{path:?}");
        lchown(path, Some(0), None).unwrap();
    }

    // Under sudo, the caller's own `--artifacts` are trusted, but the caller's cache is not.
    chown(&directory, Some(OTHER_USER), None).unwrap();
    args.artifacts.push(directory);
    let caller = Caller { uid: OTHER_USER, gid: OTHER_USER, groups: vec![OTHER_USER] };
    let cache = ArtifactCache::open(&args, Some(&caller), &Warnings::default()).unwrap();
    assert!(cache.own.is_none() && cache.find(&file_of(&elf), None).unwrap().is_some());
    assert!(!holds(&args, &elf));
}

#[test]
fn the_least_recently_used_are_evicted_and_nothing_else() {
    let top = scratch();
    let mut args = args(top.path());
    let age = Cell::new(Duration::from_secs(100_000));
    for tag in 0..4 {
        let cache = ArtifactCache::required(&args, None).unwrap();
        let path = cache.insert(&ehbpf_compiler::compile(&binary(tag)).unwrap()).unwrap().unwrap();
        File::open(&path)
            .unwrap()
            .set_modified(SystemTime::now() - age.replace(age.get() / 2))
            .unwrap();
        args.max_bytes = fs::metadata(path).unwrap().len() * 4;
    }
    fs::write(top.path().join("notes.ehbpf"), "not ours").unwrap();
    run(&args, &binary(0));
    run(&args, &binary(4));
    let kept: Vec<_> = (0..5).filter(|&tag| holds(&args, &binary(tag))).collect();
    assert_eq!(kept, [0, 3, 4]);
    assert!(top.path().join("notes.ehbpf").exists());
}

#[test]
fn concurrent_runs_never_see_half_a_file() {
    let top = scratch();
    let mut args = args(top.path());
    args.max_bytes = 3 * ehbpf_compiler::compile(&binary(0)).unwrap().to_bytes().len() as u64;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..20).for_each(|turn| assert_eq!(run(&args, &binary(turn % 5)), "")));
        }
    });
}
