//! Runs the system's compiler and binutils for a test.

use std::path::PathBuf;
use std::process::Command;

use ehbpf_compiler::{Artifact, Fault, Source, check};
use tempfile::TempDir;

/// A directory to build in.
pub struct BuildDir(TempDir);

impl BuildDir {
    pub fn with(name: &str, source: &str) -> Self {
        let build_dir = Self(TempDir::new().unwrap());
        std::fs::write(build_dir.path(name), source).unwrap();
        build_dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// Runs a shell script there, and returns its output.
    pub fn run(&self, script: &str) -> String {
        let output =
            Command::new("sh").args(["-ec", script]).current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8_lossy(&output.stdout).into()
    }
}

/// Compiles a binary, and checks the result against gimli.
pub fn checked(elf: &[u8]) -> Artifact {
    let mut artifact = ehbpf_compiler::compile(elf).unwrap();
    artifact.generate_chunks(&elf).unwrap();
    let mut findings = check(&artifact, &elf, None).unwrap().findings;
    findings.retain(|finding| matches!(finding.fault, Fault::Table | Fault::Chunk));
    assert_eq!(findings, []);
    artifact
}

/// Formats the rows that come from CFI, one per line, with their expressions spelled out.
pub fn cfi_rows(artifact: &Artifact) -> String {
    let rows =
        artifact.rows().filter(|row| matches!(row.source, Source::EhFrame | Source::DebugFrame));
    rows.map(|row| {
        format!("{:x}..{:x} {:#}\n", row.start, row.end, row.rule.display(artifact.arch()))
    })
    .collect()
}
