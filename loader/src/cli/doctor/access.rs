//! Checks of what our privileges and limits let us reach.

use std::fs::{self, File};
use std::io::{self, ErrorKind};

use rustix::fs::{Access, AtFlags, CWD};
use rustix::process::{Resource, geteuid, getrlimit};
use rustix::thread::CapabilitySet;

use super::{Args, CheckResult, Problem, problem};
use crate::binary::cache::ArtifactCache;
use crate::host::Caller;
use crate::host::kernel::{self, privileges};
use crate::host::sys::{FileSystem, set_nice};
use crate::host::text::with_commas;
use crate::process::procfs;

const BPFFS: &str = "/sys/fs/bpf";
/// A recording takes a descriptor for each binary, and we ask for room for this many.
const BINARIES: u64 = 256;
/// Each CPU takes a descriptor for its ring, one for its side-band event, and at least two for
/// timers.
const DESCRIPTORS_PER_CPU: u64 = 4;
/// The default frequency of `record`.
const USUAL_FREQUENCY: i64 = crate::cli::record::FREQUENCY as i64;

pub fn capabilities(_: &Args) -> CheckResult {
    let (missing, held) = (privileges::missing(privileges::RECORD), privileges::held());
    let user = geteuid().as_raw();
    if !missing.is_empty() {
        return Err(problem(
            format!("uid {user} lacks {}", privileges::names(missing)),
            privileges::remedy(missing),
        ));
    }
    Ok(if held.contains(privileges::ALL) {
        format!("uid {user} has every capability that we use")
    } else {
        format!("uid {user} has {}", privileges::names(held & privileges::ALL))
    })
}

/// Checks that we may read other users' mappings. The kernel decides that on `open`, so nothing of
/// another process is read.
pub fn other_users(_: &Args) -> CheckResult {
    let is_foreign = |&pid: &u32| {
        procfs::status(pid, "Uid").first().is_some_and(|&uid| uid != geteuid().as_raw())
            // Kernel threads are skipped: they have no memory, so anybody may open their `maps`.
            && !procfs::status(pid, "VmSize").is_empty()
    };
    let foreign = procfs::pids().into_iter().filter(is_foreign);
    let mut tries = foreign.map(|pid| File::open(format!("/proc/{pid}/maps")));
    let tried = tries.find(|opened| opened.as_ref().err().is_none_or(is_denial));
    let (remedy, missing) =
        (privileges::remedy(privileges::OTHER_USERS), privileges::missing(privileges::OTHER_USERS));
    match tried {
        Some(Err(_)) => Err(problem("we can't read other users' mappings", remedy)),
        _ if !missing.is_empty() => Err(problem("we can't read other users' files", remedy)),
        Some(Ok(_)) => Ok("opened the mappings of another user's process".into()),
        None => Ok("we have the capabilities, though no other user has a process".into()),
    }
}

fn is_denial(error: &io::Error) -> bool {
    error.kind() == ErrorKind::PermissionDenied
}

pub fn deleted_files(_: &Args) -> CheckResult {
    let directory = "/proc/self/map_files";
    let first = fs::read_dir(directory).and_then(|mut files| files.next().transpose());
    match first.and_then(|file| file.map(|file| fs::metadata(file.path())).transpose()) {
        Ok(_) => Ok("reached a mapped file without its path".into()),
        Err(error) => Err(problem(
            format!("can't follow {directory}: {error}"),
            privileges::remedy(CapabilitySet::CHECKPOINT_RESTORE),
        )),
    }
}

pub fn kernel_symbols(_: &Args) -> CheckResult {
    match ehbpf_symbolize::Kallsyms::load_head() {
        Ok(list) if list.is_hidden() => {
            Err(problem("the kernel hides its addresses", privileges::kernel_names_remedy()))
        }
        Ok(_) => Ok("/proc/kallsyms shows addresses".into()),
        Err(error) => Err(problem(error.to_string(), "boot a kernel with CONFIG_KALLSYMS")),
    }
}

pub fn bpffs(_: &Args) -> CheckResult {
    if !FileSystem::Bpf.holds_path(BPFFS) {
        let remedy = format!("mount it with `sudo mount -t bpf bpf {BPFFS}`");
        return Err(problem(format!("{BPFFS} is not mounted"), remedy));
    }
    match rustix::fs::accessat(CWD, BPFFS, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS) {
        Ok(()) => Ok(format!("{BPFFS} is mounted, and we may write there")),
        Err(error) => Err(problem(
            format!("can't write in {BPFFS}: {error}"),
            "run this with sudo, or give --pin a directory of your own in a bpffs",
        )),
    }
}

pub fn priority(_: &Args) -> CheckResult {
    let nice = || rustix::process::getpriority_process(None);
    let raise = move || {
        set_nice(crate::host::sys::READER_NICE);
        nice() == Ok(crate::host::sys::READER_NICE)
    };
    if std::thread::spawn(raise).join().unwrap_or(false) {
        Ok("the thread that reads samples can raise its priority".into())
    } else {
        Err(problem("we can't raise our priority", privileges::remedy(CapabilitySet::SYS_NICE)))
    }
}

pub fn limits(_: &Args) -> CheckResult {
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let wanted = BINARIES + DESCRIPTORS_PER_CPU * u64::from(kernel::possible_cpus()?);
    let files = format!("{} open files", with_commas(descriptors));
    if descriptors < wanted {
        let remedy = format!(
            "raise `ulimit -Hn` to {wanted}, which these CPUs and {BINARIES} binaries take"
        );
        return Err(problem(format!("we may have only {files}"), remedy));
    }
    let name = "perf_event_max_sample_rate";
    match kernel::setting(name) {
        Some(rate @ ..USUAL_FREQUENCY) => Err(problem(
            format!("the kernel allows only {rate} samples a second"),
            format!("each will count as several; raise it with `sudo sysctl kernel.{name}=10000`"),
        )),
        Some(rate) => Ok(format!("{files}, and {} samples a second", with_commas(rate as u64))),
        None => Ok(files),
    }
}

pub fn cache(args: &Args) -> CheckResult {
    if args.cache.no_cache {
        return Err(Problem::Unknown("--no-cache is given".into()));
    }
    let refused = |cause| problem(cause, "give --cache-dir a directory that only you can write");
    let cache = ArtifactCache::required(&args.cache.options(), Caller::from_sudo().as_ref())
        .map_err(|error| refused(format!("{error:#}")))?;
    let path = cache.directory().unwrap_or(".".as_ref());
    tempfile::tempfile_in(path)
        .map_err(|error| refused(format!("can't write in {}: {error}", path.display())))?;
    Ok(format!("wrote in {}", path.display()))
}
