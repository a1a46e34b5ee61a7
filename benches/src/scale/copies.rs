//! Hundreds of different binaries, without hundreds of runs of the linker.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::recording::output;

const BUILD_ID: u128 = 0x0123_4567_89ab_cdef_0123_4567_89ab_cdef;
/// The encoding of `member.c`'s `.cfi_def_cfa_offset 0x1ffff8`, which each copy changes.
const MARKED_RULE: [u8; 4] = [0x0e, 0xf8, 0xff, 0x7f];

/// Writes `copy0` and so on. No two have the same build ID or the same table.
pub fn write(directory: &Path, count: u16) -> Result<()> {
    fs::write(directory.join("member.c"), include_str!("member.c"))?;
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "member.c", "-o", "member"]);
    output(gcc.arg(format!("-Wl,--build-id=0x{BUILD_ID:032x}")).current_dir(directory))?;
    let mut bytes = fs::read(directory.join("member"))?;
    let find = |wanted: &[u8]| {
        let place = bytes.windows(wanted.len()).rposition(|found| found == wanted);
        place.context("the build of member.c lacks the build ID or CFI to patch")
    };
    let (id, rule) = (find(&BUILD_ID.to_be_bytes())?, find(&MARKED_RULE)?);
    for copy in 0..count {
        bytes[id..id + 2].copy_from_slice(&copy.to_be_bytes());
        bytes[rule + 2] = 0x80 | copy as u8;
        bytes[rule + 3] = 1 + (copy >> 7) as u8;
        let mut options = OpenOptions::new();
        options.write(true).create_new(true).mode(0o755);
        options.open(directory.join(format!("copy{copy}")))?.write_all(&bytes)?;
    }
    Ok(())
}
