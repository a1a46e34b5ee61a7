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

use super::recorded::{Parse, Recorded};

pub static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    // A guest has no compiler, so `EHBPF_PROGRAMS` names the programs that were built for it.
    let built = std::env::var_os("EHBPF_PROGRAMS").map(PathBuf::from);
    built.unwrap_or_else(|| build("recording", None))
});
pub static AARCH64_PROGRAMS: LazyLock<PathBuf> =
    LazyLock::new(|| build("recording", Some(arm64_root())));

/// Builds `tests/SUITE/programs` if a source has changed, and returns the directory of the
/// programs.
pub fn build(suite: &str, arm64_root: Option<PathBuf>) -> PathBuf {
    let machine = if arm64_root.is_some() { "-aarch64" } else { "" };
    let (directory, _lock) = locked_directory(&format!("{suite}-programs{machine}"));
    let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/{suite}/programs"));
    let stamp = directory.with_extension("built");
    let changed = |path: PathBuf| path.metadata().and_then(|file| file.modified()).ok();
    if changed(stamp.clone()) < files_in(&sources).filter_map(changed).max() {
        let mut build = Command::new(sources.join("build.sh"));
        assert!(build.args(arm64_root).current_dir(&directory).status().unwrap().success());
        fs::write(stamp, suite).unwrap();
    }
    directory
}

pub fn files_in(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().path())
}

/// Returns the path of `program` in each installation in `directory`, and then the system's.
pub fn installed(directory: &Path, program: &str, system: &str) -> Vec<String> {
    let prefixes = directory.exists().then(|| files_in(directory)).into_iter().flatten();
    let programs = prefixes.map(|prefix| prefix.join(program).display().to_string());
    programs.chain([system.to_owned()]).collect()
}

pub struct Recorder {
    directory: TempDir,
}

impl Recorder {
    /// Copies the programs to a new directory, or skips the test if we aren't root.
    pub fn new() -> Option<Self> {
        Self::with(&PROGRAMS)
    }

    /// Like [`Self::new`], with other programs.
    pub fn with(programs: &LazyLock<PathBuf>) -> Option<Self> {
        let directory = is_root().then(|| tempfile::tempdir().unwrap())?;
        fs::set_permissions(&directory, Permissions::from_mode(0o777)).unwrap();
        for program in files_in(programs) {
            let name = program.file_name().unwrap();
            // `cp` makes the copy. If we did, other tests' children could inherit the descriptor
            // that is open for writing, and running the copy would fail with ETXTBSY.
            let mut copy = Command::new("cp");
            let copied = copy.arg(&program).arg(directory.path().join(name)).status();
            assert!(copied.unwrap().success());
        }
        Some(Self { directory })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// In the script, `$EHBPF` is the program and `$RECORD` or `$TRACE` starts a command that
    /// [`Self::read`] can read the outputs of.
    pub fn shell(&self, script: &str) -> Command {
        let program = ehbpf().canonicalize().unwrap();
        let [record, trace] = ["record", "trace"]
            .map(|mode| format!("{} {mode} -o out.folded --stats out.json", program.display()));
        let mut shell = Command::new("sh");
        shell
            .args(["-c", script])
            .current_dir(&self.directory)
            .env("EHBPF", program)
            .env("RECORD", record)
            .env("TRACE", trace)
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

    /// Returns the standard output of a script, none of whose commands may fail.
    #[track_caller]
    pub fn succeed(&self, script: &str) -> String {
        let output = self.run(&format!("set -e; {script}"));
        let [printed, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
        assert!(output.status.success(), "{script}: {printed}{stderr}");
        printed
    }

    /// Closes the directory to other users, so that a cache or artifacts in it are trusted.
    #[must_use]
    pub fn trusted(self) -> Self {
        fs::set_permissions(&self.directory, Permissions::from_mode(0o755)).unwrap();
        self
    }

    /// Starts a script, and waits for its first line of output.
    pub fn start_until_ready(&self, script: &str) -> Child {
        let mut child = self.shell(script).spawn().unwrap();
        let output = child.stdout.as_mut().unwrap();
        output.read_exact(&mut [0]).unwrap();
        child
    }

    /// Starts a recording of running processes, and waits until they are being sampled.
    pub fn attach(&self, arguments: &str) -> Child {
        self.start_until_stderr_has(&format!("exec $RECORD {arguments}"), "recording")
    }

    /// Starts a script, and waits for the first line of its standard error, which has `word`.
    pub fn start_until_stderr_has(&self, script: &str, word: &str) -> Child {
        let mut child = self.shell(script).spawn().unwrap();
        let mut stderr = String::new();
        let mut errors = BufReader::with_capacity(1, child.stderr.as_mut().unwrap());
        errors.read_line(&mut stderr).unwrap();
        assert!(stderr.contains(word), "{stderr}");
        child
    }

    /// Runs `ehbpf record`, which must succeed, and reads its outputs.
    pub fn record(&self, arguments: &str) -> Recorded {
        self.read(self.run(&format!("$RECORD {arguments}")), 0)
    }

    pub fn read(&self, output: Output, status: i32) -> Recorded {
        self.read_as(output, status, Recorded::new)
    }

    pub fn read_as(&self, output: Output, status: i32, parse: Parse) -> Recorded {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{stderr}");
        let [folded, stats] = ["out.folded", "out.json"].map(|name| {
            let text = fs::read_to_string(self.path(name)).unwrap();
            fs::remove_file(self.path(name)).unwrap();
            text
        });
        let mut recorded = parse(&folded, &stats, &stderr);
        recorded.stdout = String::from_utf8(output.stdout).unwrap();
        recorded
    }

    #[track_caller]
    pub fn assert_fails(&self, script: &str, status: i32, message: &str) {
        let output = self.run(script);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{script}: {stderr}");
        assert!(stderr.contains(message), "{script}: {stderr}");
    }
}
