//! The TARGET of each command that follows processes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::host::Caller;
use crate::host::kernel::cgroup;
use crate::output::UsageError;
use crate::process::target::{StartError, Target, TargetCommand};

/// Our exit status when we fail while running a command. Lower statuses are the command's own.
const OWN_FAILURE: u8 = 125;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
#[command(next_help_heading = "Target")]
pub struct TargetArgs {
    /// Running processes, with their threads and descendants
    #[arg(short, long, value_name = "PID", value_delimiter = ',')]
    pid: Vec<u32>,

    /// Every process that runs this file, now or later
    #[arg(long, value_name = "PATH")]
    exe: Option<PathBuf>,

    /// A v2 cgroup and those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,

    /// A container, by its id or the start of it
    #[arg(long, value_name = "ID")]
    container: Option<String>,

    /// The whole machine
    #[arg(short, long)]
    all: bool,

    /// A command to run, with its threads and descendants
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl TargetArgs {
    pub fn is_command(&self) -> bool {
        !self.command.is_empty()
    }

    /// Resolves the target. If it is a command, it will run as `caller`.
    pub fn find(&self, caller: Option<Caller>) -> Result<Target> {
        Ok(match self {
            Self { all: true, .. } => Target::Machine,
            Self { exe: Some(path), .. } => Target::executable(path)?,
            Self { cgroup: Some(path), .. } => Target::Cgroup(cgroup::by_path(path)?),
            Self { container: Some(id), .. } => Target::Cgroup(cgroup::by_container(id)?),
            Self { pid, .. } if !pid.is_empty() => Target::processes(pid)?,
            Self { command, .. } => Target::Command(TargetCommand {
                words: command.clone(),
                caller,
                takes_stdout: false,
            }),
        })
    }

    /// Converts our failure to a high exit status if the target is a command, since the low
    /// statuses are then the command's own.
    pub fn exit(&self, result: Result<ExitCode>) -> Result<ExitCode> {
        match result {
            Err(error) if self.is_command() && !error.is::<UsageError>() => {
                crate::host::messages::fail(&error);
                Ok(error.downcast_ref().map_or(OWN_FAILURE, StartError::status).into())
            }
            result => result,
        }
    }
}
