//! The small binaries that seeds are made from.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

pub struct Binaries(TempDir);

impl Binaries {
    pub fn build() -> Self {
        let folder = TempDir::new().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/seeds/build.sh");
        let status = Command::new(script).arg(folder.path()).status().unwrap();
        assert!(status.success(), "the seeds don't build; scripts/setup test installs the tools");
        Self(folder)
    }

    /// Reads the binaries whose names start with one of these prefixes, in order of name.
    pub fn named(&self, prefixes: &[&str]) -> Vec<Vec<u8>> {
        let entries = fs::read_dir(&self.0).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> =
            names.filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix))).collect();
        names.sort();
        names.iter().map(|name| fs::read(self.0.path().join(name)).unwrap()).collect()
    }
}
