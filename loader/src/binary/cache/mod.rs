//! Gets a binary's artifact: from `--artifacts`, from the cache, or by compiling it.

mod marker;
mod store;
#[cfg(test)]
mod tests;
mod trust;

use std::env;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use ehbpf_compiler::elf::Input;
use ehbpf_compiler::{Analysis, Artifact, ArtifactKey, Error, compile_with};
use rustix::process::geteuid;

use crate::host::{Caller, Warnings, quantities};
use marker::MatchMarker;
use store::Store;
pub use store::{file_name, read};
use trust::{Missing, Refusal, Trusted};

/// Where root's cache is when the environment still describes the user who ran sudo.
const ROOT_CACHE: &str = "/root/.cache/ehbpf";

/// The cache's size limit, unless the user gives another.
pub const DEFAULT_SIZE: &str = "1G";

/// Where artifacts are looked for and kept.
#[derive(Clone, Debug)]
pub struct CacheOptions {
    /// Directories of artifacts that are searched first, and never written to.
    pub artifacts: Vec<PathBuf>,
    /// The cache's directory, if it is not `$XDG_CACHE_HOME/ehbpf`.
    pub directory: Option<PathBuf>,
    pub no_cache: bool,
    pub max_bytes: u64,
}

impl Default for CacheOptions {
    fn default() -> Self {
        let max_bytes = quantities::size(DEFAULT_SIZE).expect("the default is a size");
        Self { artifacts: Vec::new(), directory: None, no_cache: false, max_bytes }
    }
}

/// The cache's directory and those of `--artifacts`. Several threads, and several processes, may
/// use them at once.
pub struct ArtifactCache {
    given: Vec<Store>,
    own: Option<Store>,
    limit: u64,
    warnings: Warnings,
}

impl ArtifactCache {
    /// Opens the directories. It fails only if a directory of `--artifacts` can't be read. An
    /// untrusted directory, or any trouble with the cache, is only a warning.
    pub fn open(
        options: &CacheOptions,
        caller: Option<&Caller>,
        warnings: &Warnings,
    ) -> Result<Self> {
        let mut cache = Self::with(None, options, warnings);
        // The user who ran sudo is trusted too: `sudo ehbpf compile -o DIR` writes as that user,
        // who also chose DIR.
        let trusted =
            Trusted([geteuid().as_raw()].into_iter().chain(caller.map(|c| c.uid)).collect());
        for path in &options.artifacts {
            let shown = path.display();
            match Store::open(path, trusted.clone(), Missing::Fail) {
                Ok(store) => {
                    for (path, error) in store.index_by_content()? {
                        cache.ignoring(&path, &error);
                    }
                    cache.given.push(store);
                }
                Err(Refusal::Io(error)) => bail!("cannot read the artifacts in '{shown}': {error}"),
                Err(refusal) => {
                    warnings.add(format!("ignoring the artifacts in '{shown}': {refusal}"))
                }
            }
        }
        if !options.no_cache {
            match own_store(options, caller) {
                Ok(store) => cache.own = Some(store),
                Err(error) => warnings.add(format!("{error:#}; going on without it")),
            }
        }
        Ok(cache)
    }

    /// Opens only the cache, in order to fill it. Unlike [`Self::open`], it fails if the cache
    /// can't be used.
    pub fn required(options: &CacheOptions, caller: Option<&Caller>) -> Result<Self> {
        Ok(Self::with(Some(own_store(options, caller)?), options, &Warnings::default()))
    }

    fn with(own: Option<Store>, options: &CacheOptions, warnings: &Warnings) -> Self {
        Self { given: Vec::new(), own, limit: options.max_bytes, warnings: warnings.clone() }
    }

    /// Returns a binary's artifact, which may lack chunks. It compiles the binary if no artifact is
    /// stored. An error always comes from the binary, and never from the cache.
    pub fn artifact(
        &self,
        elf: &File,
        debug_file: Option<&File>,
        analysis: Analysis,
    ) -> Result<Artifact, Error> {
        if let Some(artifact) = self.find(elf, debug_file)? {
            return Ok(artifact);
        }
        let artifact = compile_with(elf, debug_file.map(|file| file as _), analysis)?;
        // Those who can't analyse on demand must not find an artifact that has left work for that.
        if analysis == Analysis::UpFront || !artifact.summary().is_cut_short {
            self.keep(&artifact);
        }
        Ok(artifact)
    }

    /// Puts an artifact in the cache, if there is one. A failure is a warning.
    pub fn keep(&self, artifact: &Artifact) {
        if let Err(error) = self.insert(artifact) {
            self.warnings.add(format!("{error:#}"));
        }
    }

    /// Puts an artifact in the cache, and returns its path. Returns `None` if there is no cache, or
    /// no room in it.
    pub fn insert(&self, artifact: &Artifact) -> Result<Option<PathBuf>> {
        let Some(store) = &self.own else {
            return Ok(None);
        };
        let inserted = store.insert(artifact, self.limit);
        inserted.with_context(|| format!("cannot write to the cache '{}'", store.path.display()))
    }

    /// Returns the cache's directory, if there is a cache.
    pub fn directory(&self) -> Option<&Path> {
        self.own.as_ref().map(|store| &*store.path)
    }

    fn find(&self, elf: &File, debug_file: Option<&File>) -> Result<Option<Artifact>, Error> {
        let (marker, key) = (MatchMarker::of(elf, debug_file), ArtifactKey::of(elf)?);
        let debug_file = debug_file.map(|file| file as &dyn Input);
        for store in &self.given {
            for name in store.candidates(key) {
                match store.load(&name) {
                    Ok(Some((found, _))) if found.matches(elf, debug_file)? => {
                        return Ok(Some(found));
                    }
                    Ok(_) => {}
                    Err(error) => self.ignoring(&store.path.join(name), &error),
                }
            }
        }
        let Some(store) = &self.own else {
            return Ok(None);
        };
        let matches = |found: &Artifact, file: &File| -> Result<bool, Error> {
            if marker.as_ref().is_some_and(|marker| marker.is_on(file)) {
                return Ok(true);
            }
            let matches = found.matches(elf, debug_file)?;
            marker.iter().filter(|_| matches).for_each(|marker| marker.put_on(file));
            Ok(matches)
        };
        for name in store.candidates(key) {
            match store.load(&name) {
                // Another version of the compiler made this artifact. Ours may do better, and its
                // artifact may get another name, so the old file is removed.
                Ok(Some((found, _))) if !found.is_current() => store.remove(&name),
                Ok(Some((found, file))) if matches(&found, &file)? => {
                    store::mark_used(&file);
                    return Ok(Some(found));
                }
                Ok(_) => {}
                Err(error) => {
                    self.ignoring(&store.path.join(&name), &error);
                    store.remove(&name);
                }
            }
        }
        Ok(None)
    }

    fn ignoring(&self, path: &Path, error: &anyhow::Error) {
        self.warnings.add(format!("ignoring '{}' and recompiling: {error:#}", path.display()));
    }
}

fn own_store(options: &CacheOptions, caller: Option<&Caller>) -> Result<Store> {
    let open = |path: &Path| Store::open(path, Trusted(vec![geteuid().as_raw()]), Missing::Create);
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let default = || absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let path = options.directory.clone().or_else(|| Some(default()?.join("ehbpf")));
    let path = path.or_else(|| geteuid().is_root().then(|| ROOT_CACHE.into()));
    let path =
        path.context("there is no cache: set XDG_CACHE_HOME or HOME, or give --cache-dir")?;
    let opened = match open(&path) {
        Err(Refusal::Owner(_, uid))
            if options.directory.is_none() && caller.is_some_and(|c| c.uid == uid) =>
        {
            open(ROOT_CACHE.as_ref())
        }
        opened => opened,
    };
    opened.map_err(|refusal| anyhow!("cannot use the cache '{}': {refusal}", path.display()))
}
