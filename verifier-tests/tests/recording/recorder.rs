//! Runs `ehbpf record` in a fresh directory that holds the programs of `programs/`.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;

use ehbpf_verifier_tests::guest::arm64_root;
use ehbpf_verifier_tests::machine::{ehbpf, is_root, locked_directory};
use tempfile::TempDir;

use super::recorded::Recorded;

/// In a guest, which has no compiler, `EHBPF_PROGRAMS` names those that were built for it.
pub static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let built = std::env::var_os("EHBPF_PROGRAMS").map(PathBuf::from);
    built.unwrap_or_else(|| build("recording-programs", None))
});
pub static AARCH64_PROGRAMS: LazyLock<PathBuf> =
    LazyLock::new(|| build("recording-programs-aarch64", Some(arm64_root())));

fn build(name: &str, arm64_root: Option<PathBuf>) -> PathBuf {
    let (directory, _lock) = locked_directory(name);
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recording/programs");
    let changed = |path: PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    let newest = files_in(&sources).filter_map(changed).max();
    if changed(directory.join("foreign")) < newest {
        let mut build = Command::new(sources.join("build.sh"));
        assert!(build.args(arm64_root).current_dir(&directory).status().unwrap().success());
    }
    directory
}

pub fn files_in(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().path())
}

pub struct Recorder {
    directory: TempDir,
}

impl Recorder {
    /// `None`, with the test reported as skipped, if we aren't root.
    pub fn new() -> Option<Self> {
        let directory = is_root().then(|| tempfile::tempdir().unwrap())?;
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        for program in files_in(&PROGRAMS) {
            let name = program.file_name().unwrap();
            // Not by us: a descriptor open for writing would leak into other tests' children.
            let mut copy = Command::new("cp");
            let copied = copy.arg(&program).arg(directory.path().join(name)).status();
            assert!(copied.unwrap().success());
        }
        Some(Self { directory })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// In the script, `$EHBPF` is the program and `$RECORD` starts a command that [`Self::read`]
    /// can read the outputs of.
    pub fn shell(&self, script: &str) -> Command {
        let program = ehbpf().canonicalize().unwrap();
        let record = format!("{} record -o out.folded --stats out.json", program.display());
        let mut shell = Command::new("sh");
        shell
            .args(["-c", script])
            .current_dir(&self.directory)
            .env("EHBPF", program)
            .env("RECORD", record)
            .env("XDG_CACHE_HOME", self.path("cache"))
            .env_remove("SUDO_UID")
            .env_remove("DEBUGINFOD_URLS")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        shell
    }

    pub fn run(&self, script: &str) -> Output {
        self.shell(script).output().unwrap()
    }

    /// Starts a script, and waits for its first line of output.
    pub fn start_until_ready(&self, script: &str) -> Child {
        let mut child = self.shell(script).spawn().unwrap();
        let output = child.stdout.as_mut().unwrap();
        output.read_exact(&mut [0]).unwrap();
        child
    }

    /// Starts on running processes, and waits until they are being sampled.
    pub fn attach(&self, arguments: &str) -> Child {
        let script = format!("exec $RECORD {arguments}");
        let mut child = self.shell(&script).spawn().unwrap();
        let mut said = String::new();
        let mut errors = BufReader::with_capacity(1, child.stderr.as_mut().unwrap());
        errors.read_line(&mut said).unwrap();
        assert!(said.contains("recording"), "{said}");
        child
    }

    /// A recording that must succeed.
    pub fn record(&self, arguments: &str) -> Recorded {
        self.read(self.run(&format!("$RECORD {arguments}")), 0)
    }

    pub fn read(&self, output: Output, status: i32) -> Recorded {
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{said}");
        let [folded, stats] = ["out.folded", "out.json"].map(|name| {
            let text = fs::read_to_string(self.path(name)).unwrap();
            fs::remove_file(self.path(name)).unwrap();
            text
        });
        let mut recorded = Recorded::new(&folded, &stats, &said);
        recorded.printed = String::from_utf8(output.stdout).unwrap();
        recorded
    }

    #[track_caller]
    pub fn assert_fails(&self, script: &str, status: i32, message: &str) {
        let output = self.run(script);
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{script}: {said}");
        assert!(said.contains(message), "{script}: {said}");
    }
}
