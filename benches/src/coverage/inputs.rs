//! The input files for the real programs.

use std::fs;
use std::io::Read;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::recording::output;

/// Lua's sources are on crates.io, where cargo can fetch them.
const LUA_MANIFEST: &str = r#"
package = { name = "fetch", edition = "2021" }
lib.path = "work.rs"
dependencies.lua-src = "=551.1.1"
workspace = {}
"#;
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
    symlink(fetch_lua(directory)?, directory.join("lua"))?;
    let compiler = output(Command::new("gcc").arg("-print-prog-name=cc1"))?;
    let mut data = fs::File::open(compiler.trim())?.take(DATA_BYTES);
    std::io::copy(&mut data, &mut fs::File::create(directory.join("data"))?)?;
    Ok(())
}

fn fetch_lua(directory: &Path) -> Result<PathBuf> {
    fs::write(directory.join("Cargo.toml"), LUA_MANIFEST)?;
    let mut cargo = Command::new("cargo");
    cargo.args(["metadata", "--format-version=1"]);
    let metadata: Value = serde_json::from_str(&output(cargo.current_dir(directory))?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let lua = packages.find(|package| package["name"] == "lua-src");
    let sources = lua.and_then(|lua| Path::new(lua["manifest_path"].as_str()?).parent());
    Ok(sources.context("cargo didn't fetch lua-src")?.to_owned())
}
