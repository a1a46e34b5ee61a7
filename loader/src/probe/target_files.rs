//! Resolves the PATH of a probe to files, as the target sees them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use ehbpf_compiler::Arch;
use ehbpf_fs::Root;
use ehbpf_symbolize::Options;

use super::ProbedFile;
use super::names::suggest;
use crate::binary::FileId;
use crate::binary::libraries::{system_directories, with_libraries};
use crate::process::open::{display_path, mapped_file, root_of};
use crate::process::procfs;
use crate::process::region::Region;
use crate::process::target::{Target, find_program};

const MAX_CACHE_BYTES: u64 = 16 << 20;
const PROGRAM_DIRECTORIES: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

/// The target's root directories, and the files that it uses in each.
pub struct TargetFiles {
    roots: Vec<RootFiles>,
    /// Where to look for those files' debug files.
    pub options: Options,
}

/// A root directory, and the files that the target uses in it.
struct RootFiles {
    root: Root,
    identity: Option<FileId>,
    used: Vec<UsedFile>,
}

struct UsedFile {
    path: PathBuf,
    /// A thread that maps the file, and its mapping.
    mapping: Option<(u32, Region)>,
}

impl TargetFiles {
    /// Lists a target's files. `options` says where to look for their debug files.
    pub(crate) fn of_target(target: &Target, options: Options) -> Self {
        let target_files = match target {
            Target::Command(command) => {
                find_program(&command.words[0]).map_or_else(Self::host, |path| Self::program(&path))
            }
            Target::Processes(pids, _) => Self::processes(&procfs::with_descendants(pids)),
            Target::Executable(path, _) if target.present_pids().is_empty() => Self::program(path),
            Target::Executable(..) | Target::Cgroup(_) | Target::Machine => {
                Self::processes(&target.present_pids())
            }
        };
        Self { options, ..target_files }
    }

    /// Returns only our own root directory, for a target of which nothing is known.
    pub fn host() -> Self {
        let root_files = RootFiles { root: Root::host(), identity: None, used: Vec::new() };
        Self { roots: vec![root_files], options: Options::default() }
    }

    /// Lists the files of a program that is yet to run in our own root.
    pub fn program(program: &Path) -> Self {
        let mut target_files = Self::host();
        let used = with_libraries(program).into_iter().map(|path| UsedFile { path, mapping: None });
        target_files.roots[0].used.extend(used);
        target_files
    }

    /// Lists the root directories of these processes, and the files that they map now.
    pub fn processes(pids: &[u32]) -> Self {
        let (mut roots, mut seen) = (Vec::<RootFiles>::new(), HashSet::new());
        for (tid, regions) in pids.iter().filter_map(|&pid| procfs::regions(pid).ok()) {
            let Ok(root) = std::fs::metadata(format!("/proc/{tid}/root")) else { continue };
            let root = FileId::of(&root);
            let index = roots.iter().position(|root_files| root_files.identity == Some(root));
            let index = index.unwrap_or_else(|| {
                roots.push(RootFiles {
                    root: root_of(tid),
                    identity: Some(root),
                    used: Vec::new(),
                });
                roots.len() - 1
            });
            for region in regions {
                if region.file.is_some_and(|file| seen.insert((index, file))) {
                    let path = display_path(&region, None);
                    roots[index].used.push(UsedFile { path, mapping: Some((tid, region)) });
                }
            }
        }
        if roots.is_empty() { Self::host() } else { Self { roots, options: Options::default() } }
    }

    /// Returns the files that a path or a short name refers to. Each appears once, and there is at
    /// least one.
    pub fn find(&self, path: &Path) -> Result<Vec<ProbedFile>> {
        let is_short = !path.as_os_str().as_bytes().contains(&b'/');
        let (mut files, mut cause) = (Vec::new(), None);
        for root_files in &self.roots {
            match if is_short { root_files.by_short_name(path) } else { root_files.by_path(path) } {
                Ok(found) => files.extend(found),
                Err(error) => cause = cause.or(Some(error)),
            }
        }
        if files.is_empty() {
            // The user may name a container's file by its path on the host. But a host file that
            // the target doesn't map is refused, since its probe would never be hit.
            let is_meant = |file: &ProbedFile| {
                let id = file.file.metadata().ok().map(|file| FileId::of(&file));
                let mut mappings = self
                    .roots
                    .iter()
                    .flat_map(|root_files| &root_files.used)
                    .flat_map(|used| &used.mapping);
                path.is_relative()
                    || path.starts_with("/proc")
                    || mappings.any(|(_, region)| region.file == id)
            };
            match (open(&Root::host(), path), cause) {
                (Ok(file), Some(cause)) if !is_meant(&file) => {
                    return Err(cause.context("in the target's root"));
                }
                (Ok(file), _) => files.push(file),
                (Err(error), cause) if !is_short => return Err(cause.unwrap_or(error)),
                (Err(error), _) if path.is_file() => return Err(error),
                _ => {
                    let name = path.to_string_lossy();
                    let paths = self.roots.iter().flat_map(|root_files| {
                        root_files
                            .used
                            .iter()
                            .map(|used| used.path.clone())
                            .chain(root_files.installed())
                    });
                    let names = paths.filter_map(|path| {
                        Some(path.file_name()?.to_str()?.split(".so").next()?.to_owned())
                    });
                    bail!(
                        "the target has no library or program '{name}': give its path{}",
                        suggest(&name, names)
                    );
                }
            }
        }
        Ok(each_once(files))
    }

    /// Returns the files that the target is known to use, followed by the C library that its
    /// children may use. The number says how many are of the first kind.
    pub fn used_and_libc(&self) -> (Vec<ProbedFile>, usize) {
        let mut files = each_once(
            self.roots.iter().flat_map(|root_files| root_files.used_files(|_| true)).collect(),
        );
        let used = files.len();
        files.extend(self.find("libc".as_ref()).unwrap_or_default());
        (each_once(files), used)
    }
}

fn each_once(mut files: Vec<ProbedFile>) -> Vec<ProbedFile> {
    let mut seen = HashSet::new();
    files.retain(|file| seen.insert(file.file.metadata().ok().map(|file| FileId::of(&file))));
    files
}

impl RootFiles {
    /// Returns the file that is at `path` now, and any that was there when the target mapped it.
    fn by_path(&self, path: &Path) -> Result<Vec<ProbedFile>> {
        let present = open(&self.root, path);
        let real = present.as_ref().map_or(path, |file| &file.path);
        let mut files = self.used_files(|used| used == real);
        match present {
            Ok(file) => files.push(file),
            Err(error) if files.is_empty() => return Err(error),
            Err(_) => {}
        }
        Ok(files)
    }

    fn by_short_name(&self, name: &Path) -> Result<Vec<ProbedFile>> {
        let name = name.as_os_str();
        let mut library = OsStr::new("lib").to_owned();
        library.push(name);
        let names = [name, &library];
        // An exact match wins: if the target has both `server` and `server.so`, `server` means only
        // the first.
        let exact = self.used_files(|path| path.file_name() == Some(name));
        let versioned = names.map(|name| self.used_files(|path| is_named(path, name)));
        if let Some(files) = [exact].into_iter().chain(versioned).find(|files| !files.is_empty()) {
            return Ok(files);
        }
        let installed = self.installed();
        let libraries = |name| installed.iter().filter(move |path| is_named(path, name)).cloned();
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let programs = std::env::split_paths(&search_path)
            .chain(PROGRAM_DIRECTORIES.map(PathBuf::from))
            .map(|directory| directory.join(name));
        let native =
            |path: PathBuf| open(&self.root, &path).ok().filter(|file| file.arch == Arch::HOST);
        // Which version of a library will be loaded is not known, so each is probed.
        let mut files: Vec<_> = libraries(name).filter_map(native).collect();
        if files.is_empty() {
            let others = [name.into()].into_iter().chain(programs).chain(libraries(&library));
            files.extend(others.filter_map(native).next());
        }
        Ok(files)
    }

    fn used_files(&self, is_wanted: impl Fn(&Path) -> bool) -> Vec<ProbedFile> {
        let open = |used: &UsedFile| {
            let file = match &used.mapping {
                Some((tid, region)) => {
                    mapped_file(*tid, crate::host::sys::monotonic_ns(), region, region.file?)
                        .ok()?
                        .0
                }
                None => self.root.open_file(&used.path).ok()?,
            };
            ProbedFile::new(file, used.path.clone(), &self.root).ok()
        };
        self.used.iter().filter(|used| is_wanted(&used.path)).filter_map(open).collect()
    }

    /// Returns the libraries that the target may load later.
    fn installed(&self) -> Vec<PathBuf> {
        let mut directories: Vec<PathBuf> =
            self.used.iter().filter_map(|used| Some(used.path.parent()?.to_owned())).collect();
        directories.extend(system_directories());
        directories.sort();
        directories.dedup();
        let mut paths = cached_libraries(&self.root).unwrap_or_default();
        for directory in directories {
            let names = self.root.list(&directory).unwrap_or_default();
            paths.extend(names.iter().map(|name| directory.join(name)));
        }
        paths.retain(|path| path.file_name().is_some_and(|n| n.to_string_lossy().contains(".so")));
        paths
    }
}

/// Returns the paths in `ld.so.cache`. Every format of that file ends with them, as C strings.
fn cached_libraries(root: &Root) -> io::Result<Vec<PathBuf>> {
    let mut bytes = Vec::new();
    root.open_file("/etc/ld.so.cache")?.take(MAX_CACHE_BYTES).read_to_end(&mut bytes)?;
    let paths = bytes.split(|&byte| byte == 0).filter(|text| text.starts_with(b"/"));
    Ok(paths.map(|path| OsStr::from_bytes(path).into()).collect())
}

/// Returns whether `name` is a short name for this file: `libc` for `libc.so.6` or `libc-2.31.so`,
/// and `python3` for `python3.11`.
fn is_named(path: &Path, name: &OsStr) -> bool {
    let own = path.file_name().unwrap_or_default().as_bytes();
    // musl's C library is its dynamic loader.
    if name == "libc" && own.starts_with(b"ld-musl-") {
        return true;
    }
    matches!(
        own.strip_prefix(name.as_bytes()),
        Some([] | b".so" | [b'.', b's', b'o', b'.', ..] | [b'.' | b'-', b'0'..=b'9', ..])
    )
}

fn open(root: &Root, path: &Path) -> Result<ProbedFile> {
    let file: File =
        root.open_file(path).map_err(|error| anyhow!("can't open {}: {error}", path.display()))?;
    let real = if root.is_host() { path.canonicalize().ok() } else { root.resolve(path) };
    ProbedFile::new(file, real.unwrap_or_else(|| path.to_owned()), root)
}
