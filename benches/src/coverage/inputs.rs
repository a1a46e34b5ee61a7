//! The input files for the real programs.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::recording::output;

const DATA_BYTES: u64 = 4 << 20;

/// Gives the name and the text of each of these files in a folder.
macro_rules! files {
    ($folder:literal; $($name:literal),*) => { [$(($name, include_str!(concat!($folder, $name)))),*] };
}
pub(super) use files;

pub fn write(directory: &Path) -> Result<()> {
    for (name, text) in
        files!("programs/"; "large.c", "Makefile", "work.py", "work.rs", "work.js", "Work.java")
    {
        fs::write(directory.join(name), text)?;
    }
    symlink(fetch_crate(directory, "lua-src", "551.1.1")?, directory.join("lua"))?;
    let compiler = output(Command::new("gcc").arg("-print-prog-name=cc1"))?;
    let mut data = fs::File::open(compiler.trim())?.take(DATA_BYTES);
    std::io::copy(&mut data, &mut fs::File::create(directory.join("data"))?)?;
    Ok(())
}

/// Returns the directory of a crate's sources, which cargo fetches. Some crates hold a C program's.
pub fn fetch_crate(directory: &Path, name: &str, version: &str) -> Result<PathBuf> {
    let manifest = format!(
        r#"
        package = {{ name = "fetch", edition = "2021" }}
        lib.path = "work.rs"
        dependencies.{name} = "={version}"
        workspace = {{}}
        "#
    );
    fs::write(directory.join("Cargo.toml"), manifest)?;
    let mut cargo = Command::new("cargo");
    cargo.args(["metadata", "--format-version=1"]);
    let metadata: Value = serde_json::from_str(&output(cargo.current_dir(directory))?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == name);
    let sources = package.and_then(|it| Path::new(it["manifest_path"].as_str()?).parent());
    Ok(sources.with_context(|| format!("cargo didn't fetch {name}"))?.to_owned())
}
