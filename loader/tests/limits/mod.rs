//! Input past the main limits of `docs/reference/limits.md`, given to the command under caps on
//! memory and CPU time.

mod binaries;
mod code;
#[expect(dead_code)]
#[path = "../../../compiler/tests/unwind/handmade.rs"]
mod handmade;
mod names;
mod profiles;

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use ehbpf_verifier_tests::machine::skip;
use tempfile::TempDir;

const CPU_SECONDS: u32 = 30;

/// A file named `input`.
struct Input {
    directory: TempDir,
    file: File,
    mebibytes: u64,
}

impl Input {
    fn of(bytes: &[u8]) -> Self {
        let directory = TempDir::new().unwrap();
        let mut file = File::create(directory.path().join("input")).unwrap();
        file.write_all(bytes).unwrap();
        Self { directory, file, mebibytes: 512 }
    }

    /// Builds a program with no C library for `machine`. Returns `None` if the test is skipped for
    /// lack of that machine's gcc.
    fn assembled(machine: &str, options: &[&str], source: &Path) -> Option<Self> {
        let (tool, input) = (format!("{machine}-linux-gnu-gcc"), Self::of(b""));
        let mut assemble = Command::new(&tool);
        assemble.args(["-nostdlib", "-static", "-o", "input"]).args(options).arg(source);
        let status = assemble.current_dir(&input.directory).status();
        assert!(status.map_err(|error| skip(format_args!("{tool}: {error}"))).ok()?.success());
        Some(input)
    }

    /// Extends the file to this length, with a hole that takes no room on the disk.
    fn grown_to(self, bytes: u64) -> Self {
        self.file.set_len(bytes).unwrap();
        self
    }

    /// Runs `ehbpf ARGUMENTS`, and returns its status and all that it prints. It panics if a signal
    /// ends the command.
    #[track_caller]
    fn run(&self, arguments: &str) -> (i32, String) {
        let output = Command::new("prlimit")
            .args([format!("--as={}", self.mebibytes << 20), format!("--cpu={CPU_SECONDS}")])
            .args(["--core=0", env!("CARGO_BIN_EXE_ehbpf")])
            .args(arguments.split(' '))
            .current_dir(&self.directory)
            // Each thread's malloc arena would count as 64 MiB against the limit on address space.
            .env("MALLOC_ARENA_MAX", "1")
            .env("XDG_CACHE_HOME", self.directory.path().join("cache"))
            .env_remove("SUDO_UID")
            .env_remove("DEBUGINFOD_URLS")
            .output()
            .unwrap();
        let said = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        (output.status.code().unwrap_or_else(|| panic!("{}: {said}", output.status)), said)
    }

    /// Asserts the status, and a line that names the file and the cause.
    #[track_caller]
    fn says(&self, arguments: &str, status: i32, cause: &str) {
        let (actual, said) = self.run(arguments);
        assert!(said.lines().any(|line| line.contains("input") && line.contains(cause)), "{said}");
        assert_eq!(actual, status, "{said}");
    }
}
