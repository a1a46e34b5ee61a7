//! Where `compile` puts its artifacts.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ehbpf_compiler::Artifact;

use crate::binary::cache::{self, ArtifactCache};
use crate::cli::cache::CacheArgs;
use crate::host::Caller;
use crate::output::{Destination, UsageError, as_caller, create_directory};

pub enum ArtifactSink {
    File(Destination),
    Directory(PathBuf, Option<Caller>),
    Cache(ArtifactCache),
    Nowhere,
}

impl ArtifactSink {
    /// Checks that the output can be written, before any work is done.
    pub fn prepare(
        output: Option<&Path>,
        inputs: &[PathBuf],
        cache: &CacheArgs,
        caller: Option<Caller>,
    ) -> Result<Self> {
        let Some(path) = output else {
            return Ok(if cache.no_cache {
                Self::Nowhere
            } else {
                Self::Cache(ArtifactCache::required(&cache.options(), caller.as_ref())?)
            });
        };
        let is_single = matches!(inputs, [input] if !input.is_dir());
        if is_single && !path.is_dir() && !path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            if path
                .canonicalize()
                .is_ok_and(|path| inputs[0].canonicalize().is_ok_and(|input| input == path))
            {
                return Err(UsageError(format!(
                    "-o '{}' would replace the binary itself",
                    path.display()
                ))
                .into());
            }
            return Ok(Self::File(destination(path, caller.as_ref())?));
        }
        if path == Path::new("-") || path.is_file() {
            return Err(UsageError(format!(
                "-o '{}' must be a directory, to hold an artifact for each binary",
                path.display()
            ))
            .into());
        }
        as_caller(caller.as_ref(), || create_directory(path, 0o755))
            .with_context(|| format!("cannot create '{}'", path.display()))?;
        Destination::prepare(&path.join("*.ehbpf"), caller.as_ref())?;
        Ok(Self::Directory(path.into(), caller))
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self, Self::File(destination) if destination.is_stdout())
    }

    /// Stores an artifact, and returns its path.
    pub fn put(&self, artifact: &Artifact) -> Result<Option<PathBuf>> {
        let fill = |out: &mut dyn std::io::Write| out.write_all(&artifact.to_bytes());
        match self {
            Self::File(destination) => {
                destination.write(fill).map(|()| Some(destination.path().into()))
            }
            Self::Directory(directory, caller) => {
                let path = directory.join(cache::file_name(artifact));
                destination(&path, caller.as_ref())?.write(fill).map(|()| Some(path))
            }
            Self::Cache(cache) => cache
                .insert(artifact)?
                .context("its artifact is larger than --max-cache-size")
                .map(Some),
            Self::Nowhere => Ok(None),
        }
    }
}

/// Prepares a file that only its owner can write, since a recording refuses an artifact that
/// another user could have written.
fn destination(path: &Path, caller: Option<&Caller>) -> Result<Destination> {
    Destination::prepare(path, caller).map(Destination::writable_only_by_owner)
}
