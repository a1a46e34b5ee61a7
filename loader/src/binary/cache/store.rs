//! One directory of artifacts.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use ehbpf_compiler::{Artifact, ArtifactKey, Error};
use ehbpf_fs::AtomicFile;
use foldhash::HashMap;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, statat, unlinkat};

use super::trust::{Missing, Refusal, Trusted};

const ENDING: &str = ".ehbpf";
const MAX_ARTIFACT_BYTES: u64 = 2 << 30;
/// A file's time of last use is updated only this often, to save disk writes.
const USE_RESOLUTION: Duration = Duration::from_secs(600);

/// Returns the file name under which an artifact can be found without opening it.
pub fn file_name(artifact: &Artifact) -> String {
    let (key, content) = artifact.keys();
    format!("{key}-{content}{ENDING}")
}

fn key_in(name: &OsStr) -> Option<ArtifactKey> {
    let (key, content) = name.to_str()?.strip_suffix(ENDING)?.split_once('-')?;
    let number = |hex: &str| u64::from_str_radix(hex, 16).ok().filter(|_| hex.len() == 16);
    number(content).and(number(key)).map(ArtifactKey)
}

/// Reads an artifact's file.
pub fn read(file: &File) -> Result<Artifact> {
    if file.metadata()?.len() > MAX_ARTIFACT_BYTES {
        bail!("too large to be an artifact");
    }
    let mut bytes = Vec::new();
    { file }.read_to_end(&mut bytes)?;
    Ok(Artifact::from_bytes(&bytes)?)
}

pub struct Store {
    pub path: PathBuf,
    directory: File,
    trusted: Trusted,
    state: Mutex<StoreState>,
}

#[derive(Default)]
struct StoreState {
    names: HashMap<ArtifactKey, Vec<OsString>>,
    /// The size of the directory when it was last measured, plus what we have written since.
    bytes: Option<u64>,
}

impl Store {
    pub fn open(path: &Path, trusted: Trusted, missing: Missing) -> Result<Self, Refusal> {
        let directory = trusted.open_directory(path, missing)?;
        let store = Self { path: path.into(), directory, trusted, state: Mutex::default() };
        for (name, _) in store.list()? {
            if let Some(key) = key_in(&name) {
                store.index(key, name);
            }
        }
        Ok(store)
    }

    /// Indexes the artifacts whose file names don't give their keys, by reading their headers.
    /// Returns those that can't be used.
    pub fn index_by_content(&self) -> io::Result<Vec<(PathBuf, anyhow::Error)>> {
        let mut unusable = Vec::new();
        for (name, kind) in self.list()? {
            let claims = name.as_bytes().ends_with(ENDING.as_bytes());
            if key_in(&name).is_some()
                || !(claims || matches!(kind, FileType::RegularFile | FileType::Unknown))
            {
                continue;
            }
            // Trust is checked when the file is loaded.
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let mut start = Vec::new();
            let key = openat(&self.directory, &name, flags, Mode::empty())
                .map_err(io::Error::from)
                .and_then(|file| {
                    File::from(file).take(Artifact::HEADER_BYTES as u64).read_to_end(&mut start)
                })
                .map_err(Error::from)
                .and_then(|_| Artifact::peek_key(&start));
            match key {
                Ok(key) => self.index(key, name),
                Err(Error::NotArtifact | Error::Io(_)) if !claims => {}
                Err(error) => unusable.push((self.path.join(name), error.into())),
            }
        }
        Ok(unusable)
    }

    /// Returns the files that may hold the artifact of a binary with this key.
    pub fn candidates(&self, key: ArtifactKey) -> Vec<OsString> {
        self.state().names.get(&key).cloned().unwrap_or_default()
    }

    /// Reads an artifact. Returns `None` if the file is gone, since another run may have evicted
    /// it.
    pub fn load(&self, name: &OsStr) -> Result<Option<(Artifact, File)>> {
        match self.trusted.open_file(&self.directory, name, &self.path.join(name)) {
            Err(Refusal::Io(error)) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(refusal) => Err(refusal.into()),
            Ok(file) => Ok(Some((read(&file)?, file))),
        }
    }

    /// Adds an artifact atomically, and keeps the directory within `limit` bytes. Returns its path,
    /// or `None` if the artifact alone is over the limit.
    pub fn insert(&self, artifact: &Artifact, limit: u64) -> io::Result<Option<PathBuf>> {
        let (name, bytes) = (file_name(artifact), artifact.to_bytes());
        if bytes.len() as u64 > limit {
            return Ok(None);
        }
        let mut temporary =
            AtomicFile::new(self.directory.try_clone()?.into(), Mode::RUSR | Mode::WUSR)?;
        // There is no `fsync`, since the checksum detects a file that a crash has left incomplete.
        temporary.file().write_all(&bytes)?;
        temporary.persist(name.as_ref())?;
        self.index(artifact.keys().0, name.clone().into());

        let mut state = self.state();
        state.bytes = match state.bytes.map(|before| before + bytes.len() as u64) {
            Some(total) if total <= limit => Some(total),
            _ => Some(self.evict(limit, name.as_ref())?),
        };
        Ok(Some(self.path.join(name)))
    }

    pub fn remove(&self, name: &OsStr) {
        // Another run may have removed it already.
        let _ = unlinkat(&self.directory, name, AtFlags::empty());
    }

    /// If the artifacts exceed `limit` bytes, removes the least recently used. Returns the size of
    /// the rest.
    fn evict(&self, limit: u64, newest: &OsStr) -> io::Result<u64> {
        let mut files = Vec::new();
        for (name, _) in self.list()? {
            let Ok(stat) = statat(&self.directory, &name, AtFlags::SYMLINK_NOFOLLOW) else {
                continue;
            };
            if key_in(&name).is_some() {
                files.push((
                    name == newest,
                    stat.st_mtime,
                    stat.st_mtime_nsec,
                    stat.st_size as u64,
                    name,
                ));
            }
        }
        let mut total: u64 = files.iter().map(|file| file.3).sum();
        if total > limit {
            files.sort();
            // Leave some room, so that not every insertion lists the directory.
            for (is_newest, _, _, size, name) in files {
                if is_newest || total <= limit - limit / 8 {
                    break;
                }
                self.remove(&name);
                total -= size;
            }
        }
        Ok(total)
    }

    fn index(&self, key: ArtifactKey, name: OsString) {
        let mut state = self.state();
        let names = state.names.entry(key).or_default();
        if !names.contains(&name) {
            names.push(name);
        }
    }

    fn list(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let entries = Dir::read_from(&self.directory)?.map(|entry| {
            let entry = entry?;
            Ok((OsStr::from_bytes(entry.file_name().to_bytes()).into(), entry.file_type()))
        });
        entries.collect()
    }

    fn state(&self) -> MutexGuard<'_, StoreState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Notes that a cached file was used, so that it is among the last to be evicted.
pub fn mark_used(file: &File) {
    let age = file.metadata().and_then(|m| m.modified()).map(|time| time.elapsed());
    if matches!(age, Ok(Ok(age)) if age > USE_RESOLUTION) {
        // A failure is ignored, since a read-only cache is still useful.
        let _ = file.set_modified(SystemTime::now());
    }
}
