//! This crate's programs, and those of the tests, built for aarch64.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::guest::arm64_root;
use crate::machine::{locked_directory, skip, source};

/// The status with which `scripts/cross` says that there is no toolchain to be had.
const NO_TOOLCHAIN: i32 = 3;

/// `EHBPF_AARCH64_DIR` names a directory that has the programs already.
static PROGRAMS: LazyLock<Result<PathBuf, String>> = LazyLock::new(|| {
    if let Some(directory) = env::var_os("EHBPF_AARCH64_DIR") {
        return Ok(directory.into());
    }
    let (directory, _lock) = locked_directory("aarch64");
    let output = Command::new(source("../scripts/cross")).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    if output.status.code() == Some(NO_TOOLCHAIN) {
        return Err(stderr);
    }
    assert!(output.status.success(), "the cross build failed:\n{stderr}");
    Ok(directory.join("aarch64-unknown-linux-gnu/guest"))
});

/// Returns the path of a cross-built program, or skips the test if there is no Rust for aarch64.
pub fn program(name: &str) -> Option<PathBuf> {
    PROGRAMS.as_ref().map_err(skip).ok().map(|directory| directory.join(name))
}

/// Returns a command that runs `gcc`, `g++`, `clang`, `clang++` or `musl-gcc` for aarch64.
pub fn compiler(name: &str) -> Command {
    let mut command = Command::new(source("vm/arm64-cc"));
    command.arg(arm64_root()).arg(name);
    command
}
