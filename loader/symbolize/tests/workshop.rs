//! A scratch directory in which tests build their programs.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use ehbpf_symbolize::{Binary, Frame, Options, Symbolizer};

pub struct Workshop(tempfile::TempDir);

impl Workshop {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs a shell script here and gives its output. `$SRC` holds the test programs.
    pub fn run(&self, script: &str) -> String {
        let programs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../symbolize/tests/programs");
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(self.0.path())
            .env("SRC", programs.canonicalize().unwrap())
            .output()
            .unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "`{script}` failed: {errors}");
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// The address of a label in the disassembly, such as `main` or `puts@plt`.
    pub fn address(&self, binary: &str, label: &str) -> u64 {
        let line = self.run(&format!("objdump -d {binary} | grep -m1 -F '<{label}>:'"));
        u64::from_str_radix(line.split(' ').next().unwrap(), 16).unwrap()
    }

    /// The last byte of the first call to `callee`.
    pub fn call_to(&self, binary: &str, callee: &str) -> u64 {
        let line = self.run(&format!("objdump -d {binary} | grep -m1 'call .*<{callee}>'"));
        u64::from_str_radix(line.split(':').next().unwrap().trim(), 16).unwrap() + 4
    }

    /// The addresses of `.text`.
    pub fn text(&self, binary: &str) -> Range<u64> {
        let line = self.run(&format!("objdump -h {binary} | grep ' .text '"));
        let field = |n| u64::from_str_radix(line.split_whitespace().nth(n).unwrap(), 16).unwrap();
        field(3)..field(3) + field(2)
    }

    /// Builds `program` from `inlined.c`, and gives the address of its inlined call.
    pub fn build_inlined(&self, flags: &str) -> u64 {
        self.run(&format!("gcc -O2 -g {flags} -o program $SRC/leaf.c $SRC/inlined.c"));
        self.call_to("program", "leaf")
    }

    pub fn symbolizer(&self, binary: &str) -> Symbolizer {
        self.symbolizer_with(binary, &Options::default())
    }

    pub fn symbolizer_with(&self, binary: &str, options: &Options) -> Symbolizer {
        Symbolizer::new(Binary::open(self.path(binary)).unwrap(), options)
    }
}

/// What [`describe`] gives for the address from [`Workshop::build_inlined`].
pub const INLINED_CALL: &str = "low inlined.h:6 < high inlined.c:4 < outer inlined.c:8";

pub fn describe(frames: &[Frame]) -> String {
    let described = frames.iter().enumerate().map(|(index, frame)| {
        assert_eq!(frame.inlined, index + 1 < frames.len());
        match (&frame.file, frame.line) {
            (Some(file), Some(line)) => {
                format!("{} {}:{line}", frame.function, file.rsplit('/').next().unwrap())
            }
            _ => frame.function.to_string(),
        }
    });
    Vec::from_iter(described).join(" < ")
}

/// Returns whether the tool is installed. In CI, a missing tool fails the test.
pub fn has_tool(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    can_run(std::env::split_paths(&path).any(|directory| directory.join(name).exists()), name)
}

/// Returns `has_it`. If that is false, reports what the skipped test needs, and fails in CI.
pub fn can_run(has_it: bool, needed: &str) -> bool {
    if !has_it {
        ehbpf_skip::skip(format_args!("it needs {needed}"));
    }
    has_it
}

/// The functions at `address`, innermost first.
pub fn names(symbolizer: &mut Symbolizer, address: u64) -> Vec<String> {
    let frames = symbolizer.lookup(address);
    frames.iter().map(|f| f.function.to_string()).collect()
}
