//! Opens a saved profile, and tells its format from its content.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;

use super::{OutputFormat, folded, pprof};
use crate::profile::Profile;

/// The most frames in one stack, inlined ones included.
pub(super) const MAX_FRAMES: usize = 1 << 20;
const MAX_BYTES: u64 = 2 << 30;
/// How many times gzip data may expand, beyond its first [`FREE_BYTES`]. Deep recursion on a
/// timeline reaches about 150, and a gzip bomb about 1,000.
const MAX_EXPANSION: usize = 256;
const FREE_BYTES: usize = 32 << 20;
const STEP_BYTES: u64 = 1 << 20;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// Reads pprof or folded text, gzipped or not. `-` is standard input.
pub fn read_profile(path: &Path) -> Result<Profile> {
    let read = || {
        if path == Path::new("-") {
            return decode(read_all(io::stdin().lock())?);
        }
        let file = File::open(path)?;
        check_size(file.metadata()?.len())?;
        decode(read_all(file)?)
    };
    read().with_context(|| format!("cannot read '{}'", path.display()))
}

pub(crate) fn decode(mut bytes: Vec<u8>) -> Result<Profile> {
    if bytes.starts_with(GZIP_MAGIC) {
        bytes = gunzip(&bytes)?;
    }
    parse(&bytes)
}

/// Returns the files that a path stands for: itself, or the pprof and folded files of a directory.
pub fn profiles_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let list = || {
        let mut paths = Vec::new();
        for entry in fs::read_dir(path)? {
            let path = entry?.path();
            let format = OutputFormat::by_ending(&path);
            if matches!(format, Some(OutputFormat::Pprof | OutputFormat::Folded)) && path.is_file()
            {
                paths.push(path);
            }
        }
        ensure!(!paths.is_empty(), "it holds no .pb.gz or .folded file");
        paths.sort();
        Ok(paths)
    };
    list().with_context(|| format!("cannot read '{}'", path.display()))
}

fn read_all(mut input: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while read_more(&mut input, &mut bytes)? {}
    Ok(bytes)
}

fn gunzip(compressed: &[u8]) -> Result<Vec<u8>> {
    let mut decoder = MultiGzDecoder::new(compressed);
    let mut bytes = Vec::new();
    loop {
        match read_more(&mut decoder, &mut bytes) {
            Ok(true) => {}
            Ok(false) => return Ok(bytes),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                bail!("it is truncated: its gzip data ends too early")
            }
            Err(error) if error.kind() == ErrorKind::Other => bail!(error),
            Err(error) => bail!("its gzip data is corrupt ({error})"),
        }
        let consumed = compressed.len() - decoder.get_ref().len();
        ensure!(
            bytes.len() <= FREE_BYTES + MAX_EXPANSION * consumed,
            "it expands over {MAX_EXPANSION} times, as a gzip bomb does; \
             if you trust it, gunzip it first"
        );
    }
}

/// Appends up to [`STEP_BYTES`] of input, and returns whether there was any.
fn read_more(input: &mut impl Read, bytes: &mut Vec<u8>) -> io::Result<bool> {
    let added = input.take(STEP_BYTES).read_to_end(bytes)?;
    check_size(bytes.len() as u64)?;
    if bytes.starts_with(b"\x7fELF") || bytes.starts_with(&[0; 4]) {
        return Err(io::Error::other("it is neither a pprof profile nor folded text"));
    }
    Ok(added > 0)
}

fn check_size(bytes: u64) -> io::Result<()> {
    if bytes > MAX_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {} GiB", MAX_BYTES >> 30)));
    }
    Ok(())
}

fn parse(bytes: &[u8]) -> Result<Profile> {
    ensure!(!bytes.is_empty(), "it is empty");
    ensure!(!bytes.starts_with(b"PERFILE2"), "it is perf's own format; convert it to folded text");
    // A pprof profile always has an empty string, and so a NUL byte. UTF-16 text, which PowerShell
    // saves, has NULs too, but starts with a byte-order mark.
    let decode = || UTF_8.decode(bytes).0;
    if bytes.contains(&0) && Encoding::for_bom(bytes).is_none() {
        return pprof::decode(bytes).or_else(|error| folded::read(&decode()).map_err(|_| error));
    }
    let text = decode();
    folded::read(&text).map_err(|error| {
        let remedy = "which is only an output; give the .pb.gz or .folded file";
        if text.starts_with("<?xml") || text.starts_with("<svg") {
            anyhow!("it is a picture, {remedy}")
        } else if text.starts_with("{\"") {
            anyhow!("it is JSON, {remedy}")
        } else if bytes.iter().take(16).any(|byte| (1..=8).contains(byte)) {
            anyhow!("it is not folded text, and as pprof it is truncated or corrupt")
        } else {
            error
        }
    })
}
