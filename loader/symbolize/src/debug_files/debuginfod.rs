//! A debuginfod client that shares its cache and its variables with elfutils' client.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fmt};

use rustix::fs::{Dir, Mode, OFlags};

use super::http::Response;
use super::links;
use crate::draft::Draft;
use crate::elf::{Elf, Source};
use crate::error::{Error, ErrorKind, Warnings};
use crate::root::Root;
use crate::way::{self, ForeignLinks};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
/// A server that doesn't answer is passed over for this long, so that it costs one timeout and
/// not one for each binary.
const SILENT_SERVER_REST: Duration = Duration::from_mins(10);
/// In the cache's directory for a build ID.
const FILE: &str = "debuginfo";
const DEFAULT_MISS_SECONDS: u64 = 600;
const DEFAULT_MAX_BYTES: u64 = 16 << 30;

/// Servers that give debug files by build ID. Clones share what they learn of the servers.
#[derive(Clone)]
pub struct Debuginfod {
    servers: Arc<Mutex<Vec<Server>>>,
    cache: PathBuf,
    timeout: Duration,
    max_bytes: u64,
    progress: Arc<dyn Fn(&Download) + Send + Sync>,
}

/// A server's URL, and when it last gave no answer.
type Server = (String, Option<Instant>);

/// How far a download has come.
#[derive(Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// What is being fetched.
    pub url: &'a str,
    /// The bytes so far. It is zero in the first report.
    pub received: u64,
    /// The size, if the server told it.
    pub total: Option<u64>,
    /// Whether this is the last report, be it of success or not.
    pub is_finished: bool,
}

impl Debuginfod {
    /// A client of the servers at `urls`, which keeps its files in `cache`.
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>, cache: impl Into<PathBuf>) -> Self {
        let normal = |url: &str| {
            let scheme = if url.contains("://") { "" } else { "http://" };
            format!("{scheme}{}", url.trim_end_matches('/'))
        };
        let servers = urls.into_iter().map(|url| (normal(url.as_ref()), None));
        Self {
            servers: Mutex::new(servers.collect()).into(),
            cache: cache.into(),
            timeout: DEFAULT_TIMEOUT,
            max_bytes: DEFAULT_MAX_BYTES,
            progress: Arc::new(|_| ()),
        }
    }

    /// The client that `DEBUGINFOD_URLS` asks for, if any. It also heeds `DEBUGINFOD_CACHE_PATH`,
    /// `DEBUGINFOD_TIMEOUT` and `DEBUGINFOD_MAXSIZE`.
    pub fn from_env() -> Option<Self> {
        let urls = env::var("DEBUGINFOD_URLS").ok()?;
        // Words such as `ima:enforcing` are directives to elfutils.
        let urls = urls.split_whitespace().filter(|word| !word.starts_with("ima:"));
        let urls = Some(Vec::from_iter(urls)).filter(|urls| !urls.is_empty())?;
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let cache = path("DEBUGINFOD_CACHE_PATH")
            .or_else(|| {
                Some(path("HOME")?.join(".debuginfod_client_cache")).filter(|old| old.is_dir())
            })
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("debuginfod_client")))
            .or_else(|| Some(env::home_dir()?.join(".cache/debuginfod_client")))?;
        let limit = |name| {
            let number: i64 = env::var(name).ok()?.trim().parse().ok()?;
            // To elfutils, zero or less means that there is none.
            Some(if number > 0 { number as u64 } else { u64::MAX })
        };
        let mut client = Self::new(urls, cache);
        client.timeout = limit("DEBUGINFOD_TIMEOUT").map_or(client.timeout, Duration::from_secs);
        client.max_bytes = limit("DEBUGINFOD_MAXSIZE").unwrap_or(client.max_bytes);
        Some(client)
    }

    /// Gives a server up when it sends less than 100 KiB in this time; 90 s by default.
    #[doc(hidden)]
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Reports each download as it goes.
    #[doc(hidden)]
    #[must_use]
    pub fn with_progress(mut self, report: impl Fn(&Download) + Send + Sync + 'static) -> Self {
        self.progress = Arc::new(report);
        self
    }

    /// The path of the debug file with this build ID in the cache, after fetching it if need be.
    /// `None` if no server has it.
    pub fn fetch(&self, build_id: &[u8]) -> Result<Option<PathBuf>, Error> {
        let mut failures = Warnings::default();
        match (self.debug_file(build_id, &mut failures), failures.take().pop()) {
            (None, Some(failure)) => Err(failure),
            (path, _) => Ok(path),
        }
    }

    pub(crate) fn debug_file(&self, build_id: &[u8], warnings: &mut Warnings) -> Option<PathBuf> {
        let id = Some(hex::encode(build_id)).filter(|id| (2..=128).contains(&id.len()))?;
        let path = self.cache.join(&id).join(FILE);
        // An empty file records a miss.
        match fs::metadata(&path) {
            Ok(miss) if miss.len() == 0 && self.is_recent(&miss) => return None,
            Ok(file)
                if file.len() > 0 && verify(Elf::open(&Root::host(), &path), build_id).is_ok() =>
            {
                return Some(path);
            }
            _ => {}
        }
        let servers = || self.servers.lock().unwrap_or_else(PoisonError::into_inner);
        let asked = servers().clone();
        let (mut misses, mut has_failed) = (0, false);
        for (index, (server, failed)) in asked.iter().enumerate() {
            if failed.is_some_and(|then| then.elapsed() < SILENT_SERVER_REST) {
                continue;
            }
            let url = format!("{server}/buildid/{id}/debuginfo");
            let fetched = match Response::get(&url, self.timeout) {
                Ok(Ok(response)) => self.store(response, &url, &path, build_id),
                Ok(Err(404)) => {
                    misses += 1;
                    continue;
                }
                Ok(Err(status)) => {
                    Err(Error::new(ErrorKind::Io, url.as_ref(), format!("HTTP status {status}")))
                }
                Err(error) => {
                    servers()[index].1 = Some(Instant::now());
                    Err(Error::new(
                        ErrorKind::Io,
                        server.as_ref(),
                        format!("passing over this debuginfod server for a while: {error}"),
                    ))
                }
            };
            match fetched {
                Ok(()) => return Some(path),
                Err(error) => warnings.push(error),
            }
            has_failed = true;
        }
        if misses > 0 && !has_failed {
            let recorded = draft_beside(&path).and_then(|mut empty| empty.publish(FILE.as_ref()));
            warnings.check(&path, "the debuginfod cache", recorded);
        }
        None
    }

    fn is_recent(&self, miss: &fs::Metadata) -> bool {
        let setting =
            Root::host().open_file(self.cache.join("cache_miss_s")).and_then(io::read_to_string);
        let seconds = setting.ok().and_then(|text| text.trim().parse().ok());
        let age = miss.modified().ok().and_then(|time| time.elapsed().ok());
        age.unwrap_or_default() < Duration::from_secs(seconds.unwrap_or(DEFAULT_MISS_SECONDS))
    }

    /// A file enters the cache only when it is whole and has the right ID.
    fn store(
        &self,
        mut response: Response,
        url: &str,
        path: &Path,
        build_id: &[u8],
    ) -> Result<(), Error> {
        let mut draft = draft_beside(path).map_err(|error| Error::io(path, error))?;
        let mut download = Download { url, received: 0, total: response.size, is_finished: false };
        let copied = self.copy(&mut response, draft.file(), &mut download);
        download.is_finished = true;
        (self.progress)(&download);
        let source = copied.and_then(|()| Source::from_file(draft.file().try_clone()?));
        let source = source.map_err(|error| Error::new(ErrorKind::Io, url.as_ref(), error))?;
        verify(Elf::parse(source, url.as_ref()), build_id)?;
        draft.publish(FILE.as_ref()).map_err(|error| Error::io(path, error))
    }

    fn copy(
        &self,
        response: &mut Response,
        mut file: &File,
        download: &mut Download,
    ) -> io::Result<()> {
        loop {
            if download.received.max(download.total.unwrap_or(0)) > self.max_bytes {
                let limit = self.max_bytes;
                return Err(io::Error::other(format!(
                    "larger than {limit} bytes (DEBUGINFOD_MAXSIZE)"
                )));
            }
            (self.progress)(download);
            let Some(block) = response.next_block()? else {
                return Ok(());
            };
            file.write_all(&block)?;
            download.received += block.len() as u64;
        }
    }
}

fn verify(elf: Result<Elf, Error>, build_id: &[u8]) -> Result<(), Error> {
    let elf = elf?;
    links::require_supplement_id(&elf, build_id)?;
    elf.section_error.map_or(Ok(()), Err)
}

/// Creates what is missing of its directory. Under sudo the cache may be the user's, so what is
/// added to it goes to its owner if we have the right to arrange that.
fn draft_beside(path: &Path) -> io::Result<Draft> {
    let directory =
        ForeignLinks::default().open_to_write(path.parent().unwrap_or(path), |parent, name| {
            way::make_directory(parent, name, 0o777)?;
            let made = way::open_in(parent, name, OFlags::DIRECTORY)?;
            // One with more than `.` and `..` has been moved here meanwhile.
            if Dir::read_from(&made)?.nth(2).is_none() {
                give_to_owner(parent, made);
            }
            Ok(())
        })?;
    let draft = Draft::new(directory.try_clone()?.into(), Mode::RUSR | Mode::WUSR)?;
    give_to_owner(&directory, draft.file());
    Ok(draft)
}

fn give_to_owner(directory: &File, added: impl AsFd) {
    let _ = directory.metadata().and_then(|it| fchown(added, Some(it.uid()), Some(it.gid())));
}

impl fmt::Debug for Debuginfod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Debuginfod")
            .field("servers", &self.servers)
            .field("cache", &self.cache)
            .finish_non_exhaustive()
    }
}
