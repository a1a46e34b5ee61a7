//! Where outputs are written, and who owns them.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use ehbpf::host::Caller;
use ehbpf::output::{Destination, write_whole};
use ehbpf_verifier_tests::machine::is_root;
use rustix::fs::{CWD, Mode, inotify, mkfifoat};

use super::{Scratch, printed};

const LINE: &str = "main;work 3\n";

fn with_input() -> Scratch {
    let scratch = Scratch::new();
    scratch.put("in", LINE);
    scratch
}

#[test]
fn a_file_is_replaced_whole_or_not_at_all() {
    let scratch = with_input();
    let path = scratch.path("in");
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    let failed = write_whole(&path, None, |out| {
        out.write_all(b"half")?;
        out.flush()?;
        // This is what a SIGKILL would leave.
        assert_eq!((scratch.names(), scratch.text("in")), (vec!["in".into()], LINE.into()));
        Err(io::ErrorKind::StorageFull.into())
    });
    assert!(failed.unwrap_err().to_string().contains("no space left"));
    assert_eq!(scratch.text("in"), LINE);

    write_whole(&path, None, |out| out.write_all(b"new")).unwrap();
    assert_eq!((scratch.names(), scratch.text("in")), (vec!["in".into()], "new".into()));
    assert_eq!(fs::metadata(path).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn the_default_profile_keeps_the_one_before() {
    let scratch = with_input();
    scratch.report("in --format pprof");
    scratch.report("ehbpf.pb.gz in --format pprof");
    assert_eq!(scratch.report("ehbpf.old.pb.gz -o -"), LINE);
    assert_eq!(scratch.report("ehbpf.pb.gz -o -"), "main;work 6\n");
}

#[test]
fn bad_outputs_are_refused_before_any_is_written() {
    let scratch = with_input();
    symlink("loop.svg", scratch.path("loop.svg")).unwrap();
    for (output, status, cause) in [
        ("absent/a.svg", 1, "its directory does not exist"),
        (".", 1, "it is a directory"),
        ("new/", 1, "it is a directory"),
        ("in/a.svg", 1, "Not a directory"),
        ("loop.svg", 1, "symbolic links"),
        ("a.png", 2, "or give --format"),
    ] {
        scratch.refuses(&format!("in -o good.svg -o {output}"), status, cause);
    }
    assert_eq!(scratch.names(), ["in", "loop.svg"]);
}

#[test]
fn one_failed_output_costs_only_itself() {
    let scratch = with_input();
    scratch.refuses("in -o /dev/full -o a.FOLDED", 1, "no space left");
    assert_eq!(scratch.text("a.FOLDED"), LINE);
}

#[test]
fn links_devices_and_fifos_stay_what_they_are() {
    let scratch = with_input();
    symlink("target", scratch.path("link.folded")).unwrap();
    mkfifoat(CWD, scratch.path("fifo"), Mode::RWXU).unwrap();
    let fifo = scratch.path("fifo");
    let reader = std::thread::spawn(|| fs::read_to_string(fifo).unwrap());
    assert_eq!(scratch.report("in -o link.folded -o fifo -o /dev/null -o /dev/stdout"), LINE);
    assert_eq!(reader.join().unwrap(), LINE);
    assert_eq!(scratch.text("target"), LINE);
    assert!(scratch.path("link.folded").is_symlink());

    let log = File::options().append(true).open(scratch.path("target")).unwrap();
    printed(scratch.command("in -o /dev/stdout").stdout(log).output().unwrap());
    assert_eq!(scratch.text("target"), LINE.repeat(2));
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let scratch = Scratch::new();
    let lines: Vec<_> = (0..30_000).map(|number| format!("main;f{number} 1\n")).collect();
    scratch.put("in", lines.concat());
    let mut command = scratch.command("in -o -");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
}

#[test]
fn under_sudo_outputs_have_the_callers_rights() {
    if !is_root() {
        return;
    }
    let caller = Caller { uid: 61_000, gid: 61_001, groups: vec![61_001, 61_002] };
    let scratch = with_input();
    fs::set_permissions(scratch.path("."), Permissions::from_mode(0o755)).unwrap();
    for (name, uid, gid, mode) in
        [("home", caller.uid, 0, 0o700), ("team", 0, 61_002, 0o770), ("wheel", 0, 0, 0o770)]
    {
        fs::create_dir(scratch.path(name)).unwrap();
        chown(scratch.path(name), Some(uid), Some(gid)).unwrap();
        fs::set_permissions(scratch.path(name), Permissions::from_mode(mode)).unwrap();
    }
    symlink("../in", scratch.path("home/link")).unwrap();
    symlink("../absent", scratch.path("home/dangling")).unwrap();
    let write = |name| write_whole(&scratch.path(name), Some(&caller), |out| out.write_all(b"x"));

    for name in ["home/a", "home/a", "team/a"] {
        write(name).unwrap();
        let metadata = fs::metadata(scratch.path(name)).unwrap();
        assert_eq!((metadata.uid(), metadata.gid()), (caller.uid, caller.gid));
    }
    for name in ["a", "in", "wheel/a", "home/link", "home/dangling"] {
        assert!(write(name).unwrap_err().to_string().contains("denied to uid 61000"), "{name}");
    }
    assert_eq!(scratch.text("in"), LINE);

    let mut command = scratch.command("in -o home/b.svg");
    printed(command.env("SUDO_UID", "61000").env("SUDO_GID", "61001").output().unwrap());
    assert_eq!(fs::metadata(scratch.path("home/b.svg")).unwrap().uid(), caller.uid);
}

const OTHER: u32 = 61_000;

fn plant(scratch: &Scratch, link: &str, target: &str) {
    symlink(target, scratch.path(link)).unwrap();
    lchown(scratch.path(link), Some(OTHER), None).unwrap();
}

fn embeds_in(scratch: &Scratch, directory: &str) -> bool {
    let mut embed = Command::new(env!("CARGO_BIN_EXE_ehbpf"));
    embed.args(["embed", "-o"]).arg(scratch.path(directory)).env_remove("SUDO_UID");
    embed.output().unwrap().status.success()
}

#[test]
fn another_users_link_leads_root_only_to_that_users_directories() {
    if !is_root() {
        return;
    }
    let scratch = with_input();
    for name in ["home", "home/own", "home/out"] {
        fs::create_dir(scratch.path(name)).unwrap();
        chown(scratch.path(name), Some(OTHER), None).unwrap();
    }
    for (link, target) in [
        ("file", "../in"),
        ("dangling", "../absent"),
        ("up", ".."),
        ("device", "/dev/null"),
        ("standard", "/dev/stdout"),
    ] {
        plant(&scratch, &format!("home/{link}"), target);
    }
    for name in ["file", "dangling", "up/in", "up/absent", "device", "standard"] {
        scratch.refuses(&format!("in --format top -o home/{name}"), 1, "link of uid 61000");
    }
    // A process of the other user has one of root's files open, and may change its directory at any
    // time.
    fs::set_permissions(scratch.path("."), Permissions::from_mode(0o755)).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", "read -r go"]).uid(OTHER);
    shell.current_dir(scratch.path("home/own")).stdin(Stdio::piped());
    let mut shell = shell.stderr(File::open(scratch.path("in")).unwrap()).spawn().unwrap();
    plant(&scratch, "home/open", &format!("/proc/{}/fd/2", shell.id()));
    scratch.refuses("in -o home/open", 1, "link of uid 61000");
    plant(&scratch, "home/moving", &format!("/proc/{}/cwd/in", shell.id()));
    scratch.refuses("in -o home/moving", 1, "link of uid 61000");
    shell.wait().unwrap();

    plant(&scratch, "home/ahead", "own/new");
    assert!(!embeds_in(&scratch, "home/up/new") && !embeds_in(&scratch, "home/ahead"));
    assert!(!scratch.path("home/own/new").exists());

    // The directory is replaced after the check, as a profiled command might do.
    let destination = Destination::prepare(&scratch.path("home/out/in"), None).unwrap();
    fs::remove_dir(scratch.path("home/out")).unwrap();
    plant(&scratch, "home/out", "..");
    assert!(destination.write(|out| out.write_all(b"x")).is_err());
    assert_eq!(
        (scratch.names(), scratch.text("in")),
        (vec!["home".into(), "in".into()], LINE.into())
    );

    plant(&scratch, "home/fair", "own");
    symlink("..", scratch.path("home/roots")).unwrap();
    scratch.report("in -o home/fair/a.folded -o home/roots/b.folded -o /proc/self/cwd/c.folded");
    assert_eq!(
        ["home/own/a.folded", "b.folded", "c.folded"].map(|name| scratch.text(name)),
        [LINE; 3]
    );
}

#[test]
fn root_chooses_the_rest_of_the_way_behind_a_users_link() {
    if !is_root() {
        return;
    }
    let scratch = with_input();
    fs::create_dir_all(scratch.path("home/own/roots")).unwrap();
    for name in ["home", "home/own"] {
        chown(scratch.path(name), Some(OTHER), None).unwrap();
    }
    plant(&scratch, "home/current", "own");
    scratch.report("in -o home/current/roots/a.folded");
    assert_eq!(scratch.text("home/own/roots/a.folded"), LINE);
    assert!(embeds_in(&scratch, "home/current/new/deeper"));
    assert!(scratch.path("home/own/new/deeper/ehbpf.h").exists());
    plant(&scratch, "home/up", "..");
    scratch.report("in -o home/up/home/own/roots/b.folded");
    assert_eq!(scratch.text("home/own/roots/b.folded"), LINE);

    // Here the user has chosen a directory that isn't theirs.
    plant(&scratch, "home/chosen", "own/roots");
    plant(&scratch, "home/nested", "current/roots");
    for name in ["chosen/c.folded", "nested/c.folded", "current/../../c.folded"] {
        scratch.refuses(&format!("in -o home/{name}"), 1, "link of uid 61000");
    }
}

#[test]
fn what_another_user_left_in_a_shared_directory_gives_them_no_profile() {
    if !is_root() {
        return;
    }
    let scratch = with_input();
    fs::set_permissions(scratch.path("."), Permissions::from_mode(0o1777)).unwrap();
    mkfifoat(CWD, scratch.path("fifo"), Mode::RWXU).unwrap();
    scratch.put("left.folded", "");
    for name in ["fifo", "left.folded"] {
        chown(scratch.path(name), Some(OTHER), None).unwrap();
        fs::set_permissions(scratch.path(name), Permissions::from_mode(0o777)).unwrap();
    }
    let _reader = File::options().read(true).write(true).open(scratch.path("fifo")).unwrap();
    scratch.refuses("in -o fifo", 1, "another user's FIFO");
    fs::create_dir(scratch.path("theirs")).unwrap();
    chown(scratch.path("theirs"), Some(OTHER), None).unwrap();
    plant(&scratch, "out", "theirs");
    scratch.refuses("in -o out/a.svg", 1, "another user's symbolic link");
    scratch.report("in -o left.folded -o new.folded");
    let mode = |name| fs::metadata(scratch.path(name)).unwrap().mode();
    assert_eq!(mode("left.folded"), mode("new.folded"));
}

#[test]
fn the_default_profile_never_lacks_its_name() {
    let scratch = with_input();
    scratch.report("in --format pprof");
    let watch = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    let leaving = inotify::WatchFlags::MOVED_FROM | inotify::WatchFlags::DELETE;
    inotify::add_watch(&watch, scratch.path("."), leaving).unwrap();
    scratch.report("in --format pprof");
    let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
    let (mut events, mut left) = (inotify::Reader::new(&watch, &mut buffer), Vec::new());
    while let Ok(event) = events.next() {
        left.push(event.file_name().unwrap().to_string_lossy().into_owned());
    }
    assert!(
        !left.is_empty() && left.iter().all(|name| name.starts_with(".ehbpf-draft-")),
        "{left:?}"
    );
    assert_eq!(scratch.names(), ["ehbpf.old.pb.gz", "ehbpf.pb.gz", "in"]);
}
