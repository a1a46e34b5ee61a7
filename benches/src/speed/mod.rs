//! Everything that `docs/internals/performance.md` shows, interleaved and repeated in one run.

mod bpf_time;
mod call_tree;
mod chart;
mod churn;
mod frame_pointer;
pub mod hits;
mod programs;
mod whole_cost;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};

use crate::recording::output;
use crate::series::Series;
#[cfg(target_arch = "x86_64")]
use crate::walker;

const FREQUENCY: u64 = 999;

/// BPF time against frame pointers, whole cost against perf, and the user-space walker
#[derive(clap::Args)]
pub struct Args {
    /// How many times each measurement is taken
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of each run of the synthetic workload
    #[arg(long, default_value_t = 1.5)]
    seconds: f64,
    /// The engines to measure; the first is compared with the other profilers
    #[arg(long, value_delimiter = ',', default_value = "auto,code")]
    engines: Vec<String>,
    /// Only this row of BPF time, such as `cc1` or `gofmt/19`, or only `whole-cost`, `walker`,
    /// `churn` or `start-up`; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// Put the tables into internals/performance.md below this directory, and the chart into it
    #[arg(long, value_name = "DIR", conflicts_with = "only")]
    docs: Option<PathBuf>,
    /// Build the programs in this directory, and keep them for the next run
    #[arg(long, value_name = "DIR")]
    work_dir: Option<PathBuf>,
    #[cfg(target_arch = "x86_64")]
    #[command(flatten)]
    walker: walker::Args,
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|only| only == name)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let directory = args.work_dir.as_deref().unwrap_or(temporary.path());
    fs::create_dir_all(directory)?;
    let directory = &directory.canonicalize()?;
    programs::prepare(directory)?;
    let report = |name: &str, table: String| {
        println!("{table}");
        args.docs.as_ref().map_or(Ok(()), |docs| {
            replace_table(&docs.join("internals/performance.md"), name, &table)
        })
    };

    let rows = bpf_time::measure(args, directory)?;
    if !rows.is_empty() {
        report("bpf-time", bpf_time::table(args, &rows)?)?;
    }
    if let Some(docs) = &args.docs {
        fs::write(docs.join("bpf-time.svg"), chart::svg(&rows)?)?;
    }
    if args.wants("whole-cost") {
        let (_, cc1) = programs::WITHOUT_FRAME_POINTERS[0];
        let words = Vec::from_iter(cc1.split(' ').skip(1).map(str::to_owned));
        report("whole-cost", whole_cost::table(args, &words, directory)?)?;
    }
    #[cfg(target_arch = "x86_64")]
    if args.wants("walker") {
        report("walker", walker::table(&args.walker)?)?;
    }
    if args.wants("churn") {
        report("churn", churn::table(args, directory)?)?;
    }
    if args.wants("start-up") {
        report("start-up", start_up(args, directory)?)?;
    }
    Ok(())
}

/// Returns an `ehbpf record` command whose cache stays warm between runs. The caller adds the
/// output and the target.
pub fn record(engine: &str, frequency: u64, directory: &Path) -> Result<Command> {
    let mut command = Command::new(crate::ehbpf()?.canonicalize()?);
    command.args("record --as-root --no-inlines --cache-dir cache --stats stats.json".split(' '));
    command.args(["--engine", engine, "-F", &frequency.to_string()]).current_dir(directory);
    Ok(command)
}

fn start_up(args: &Args, directory: &Path) -> Result<String> {
    let mut text = "| `ehbpf record -- true` | seconds |\n|---|--:|\n".to_owned();
    for (name, cache) in [("nothing cached", "--no-cache"), ("warm cache", "--cache-dir=cache")] {
        let mut command = Command::new(crate::ehbpf()?.canonicalize()?);
        command.args(["record", "--as-root", cache, "--", "true"]).current_dir(directory);
        output(&mut command)?;
        let timed = |_| {
            let start = Instant::now();
            output(&mut command).map(|_| start.elapsed().as_secs_f64())
        };
        let times = Series((0..5 * args.rounds).map(timed).collect::<Result<_>>()?);
        text += &format!("| {name} | {} |\n", times.show(1.0, 3));
    }
    Ok(text)
}

/// Replaces what stands between `<!-- NAME -->` and `<!-- end -->`.
fn replace_table(page: &Path, name: &str, table: &str) -> Result<()> {
    let (text, marker) = (fs::read_to_string(page)?, format!("<!-- {name} -->\n"));
    let parts = text
        .split_once(&marker)
        .and_then(|(before, rest)| Some((before, rest.split_once("<!-- end -->")?.1)));
    let (before, after) =
        parts.with_context(|| format!("{} has no marker for the table {name}", page.display()))?;
    Ok(fs::write(page, format!("{before}{marker}\n{table}\n<!-- end -->{after}"))?)
}
