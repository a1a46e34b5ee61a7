//! Starts the profiled command, and interprets its exit status.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{self, Child, ExitStatus};
use std::{env, io};

use anyhow::Result;
use rustix::process::Rlimit;

use crate::host::Caller;
use crate::host::sys::child;

pub struct TargetCommand {
    /// The program, then its arguments.
    pub words: Vec<OsString>,
    /// The user to run the command as, or `None` to run it as ourselves.
    pub caller: Option<Caller>,
    /// Whether our results take standard output, so that the command's must go to standard error.
    pub takes_stdout: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "{0}: command not found; check its name, or give its path, since sudo may have changed PATH"
    )]
    NotFound(String),
    #[error(
        "can't run {0}: {1}; check that it is an executable file, and that its interpreter exists"
    )]
    NotRunnable(String, io::Error),
}

impl StartError {
    /// Returns the exit status that a shell gives for this error.
    pub fn status(&self) -> u8 {
        match self {
            Self::NotRunnable(..) => 126,
            Self::NotFound(_) => 127,
        }
    }
}

impl TargetCommand {
    pub fn spawn(&self, descriptor_limit: Rlimit) -> Result<Child> {
        let program = &self.words[0];
        let mut command = process::Command::new(program);
        command.args(&self.words[1..]);
        if self.takes_stdout {
            command.stdout(io::stderr().as_fd().try_clone_to_owned()?);
        }
        child::limit_descriptors(&mut command, descriptor_limit);
        if let Some(caller) = &self.caller {
            child::run_as(&mut command, caller.uid, caller.gid, caller.groups.clone());
            command.envs(callers_environment(caller));
        }
        child::withhold(&mut command, crate::host::kernel::privileges::ALL);
        command.spawn().map_err(|error| {
            let name = program.to_string_lossy().into_owned();
            if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN)) {
                anyhow::Error::new(error).context(format!("can't start {name}"))
            } else if error.kind() == io::ErrorKind::NotFound && find_program(program).is_none() {
                StartError::NotFound(name).into()
            } else {
                StartError::NotRunnable(name, error).into()
            }
        })
    }

    /// Returns the program and the libraries that the command will most likely map.
    pub fn binaries(&self) -> Vec<PathBuf> {
        find_program(&self.words[0])
            .map(|program| crate::binary::libraries::with_libraries(&program))
            .unwrap_or_default()
    }

    pub fn title(&self) -> String {
        self.words.join(" ".as_ref()).to_string_lossy().into_owned()
    }
}

/// Returns the file that a shell would run for this name.
pub fn find_program(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| path.exists());
    }
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(name)).find(is_program)
}

/// Returns the caller's own values of the environment variables that sudo has set to root's.
fn callers_environment(caller: &Caller) -> Vec<(&'static str, OsString)> {
    let user = env::var_os("SUDO_USER");
    let home = env::var_os("SUDO_HOME").or_else(|| {
        let accounts = std::fs::read_to_string("/etc/passwd").ok()?;
        let mut accounts = accounts.lines().map(|line| line.split(':').collect::<Vec<_>>());
        let account = accounts.find(|fields| fields.get(2) == Some(&&*caller.uid.to_string()))?;
        account.get(5).map(OsString::from)
    });
    let variables = [("USER", user.clone()), ("LOGNAME", user), ("HOME", home)];
    variables.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// Returns the exit status that a shell would report.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default() as u8
}
