//! Fingerprints the compiler's source, so that a cache can tell which artifacts another compiler
//! made.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Everything that affects an artifact: our source, the ELF reader, the BPF back end, the reader of
/// Go's tables, and the decoders' versions. A published crate has only the first, but its version
/// pins the next three.
const INPUTS: [&str; 5] = ["src", "../elf/src", "../ir/src", "../gopclntab/src", "../Cargo.lock"];

pub fn main() -> io::Result<()> {
    let package = Path::new(".");
    println!("cargo::rustc-env=COMPILER_FINGERPRINT={}", fingerprint(package)?);
    for input in inputs(package) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}

fn inputs(package: &Path) -> impl Iterator<Item = PathBuf> {
    INPUTS.into_iter().map(|input| package.join(input)).filter(|path| path.exists())
}

pub fn fingerprint(package: &Path) -> io::Result<u64> {
    let mut hasher = DefaultHasher::new();
    hasher.write(env!("CARGO_PKG_VERSION").as_bytes());
    for input in inputs(package) {
        hash_tree(&input, &mut hasher)?;
    }
    Ok(hasher.finish())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_dir() {
        let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
        let mut paths: Vec<_> = entries.collect::<io::Result<_>>()?;
        paths.sort();
        for path in paths {
            hash_tree(&path, hasher)?;
        }
    } else if path.extension().is_some_and(|ending| ending == "rs" || ending == "lock") {
        hasher.write(&fs::read(path)?);
    }
    Ok(())
}
