//! What Python's frames cost, and how they compare with py-spy's.

mod frame_cost;
mod peers;
mod real_work;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::recording::output;

const PROGRAMS: [(&str, &str); 3] = [
    ("frames.py", include_str!("programs/frames.py")),
    ("jobs.py", include_str!("programs/jobs.py")),
    ("web.py", include_str!("programs/web.py")),
];
const PACKAGES: [&str; 4] = ["py-spy", "flask", "gunicorn", "pandas"];

/// Python's frames: their BPF time, the whole cost against py-spy, and real programs
#[derive(clap::Args)]
pub struct Args {
    /// An interpreter; may be repeated. The first runs the programs that py-spy profiles too
    #[arg(long = "python", value_name = "PATH", default_value = "/usr/bin/python3")]
    pythons: Vec<PathBuf>,
    /// How many times each cost is measured
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Only this table
    #[arg(long, value_parser = ["frames", "peers", "real"])]
    only: Option<String>,
    /// Install the packages in this directory, and keep them for the next run
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let directory = args.work_dir.as_deref().unwrap_or(temporary.path());
    fs::create_dir_all(directory)?;
    let directory = &directory.canonicalize()?;
    PROGRAMS.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?;
    let _statistics = ehbpf::host::sys::bpf::enable_run_time_statistics()
        .context("can't time BPF programs; run as root")?;

    let wants = |table| args.only.as_deref().is_none_or(|only| only == table);
    if wants("frames") {
        println!("{}", frame_cost::table(args, directory)?);
    }
    if wants("peers") {
        println!("{}", peers::table(args, &install(args, directory)?, directory)?);
    }
    if wants("real") {
        println!("{}", real_work::table(&install(args, directory)?, directory)?);
    }
    Ok(())
}

/// Makes a virtual environment with the [`PACKAGES`], and returns the directory of its programs.
fn install(args: &Args, directory: &Path) -> Result<PathBuf> {
    let bin = directory.join("venv/bin");
    if !bin.join("py-spy").exists() {
        output(Command::new(&args.pythons[0]).args(["-m", "venv", "venv"]).current_dir(directory))?;
        let pip = || Command::new(bin.join("pip"));
        output(
            pip().args(["download", "--no-deps", "-d", "wheels", "django"]).current_dir(directory),
        )?;
        output(pip().arg("install").args(PACKAGES))?;
    }
    Ok(bin)
}
