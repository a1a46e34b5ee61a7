//! `ehbpf manual`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use crate::output::{UsageError, create_directory, write_whole};

/// Print a manual page, or write them all
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ehbpf manual record | man -l -                  read one page
  sudo ehbpf manual -o /usr/local/share/man/man1  install them all")]
pub struct Args {
    /// The command whose page is wanted [default: ehbpf itself]
    command: Option<String>,

    /// Write every page into this directory
    #[arg(short, long, value_name = "DIR", conflicts_with = "command")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut root = super::definition().disable_help_subcommand(true);
    root.build();
    let commands = || root.get_subcommands().filter(|command| !command.is_hide_set());
    if let Some(directory) = &args.output {
        create_directory(directory, 0o777)
            .with_context(|| format!("can't make the directory {}", directory.display()))?;
        for command in commands().chain([&root]) {
            let path = directory.join(Man::new(command.clone()).get_filename());
            write_whole(&path, None, |out| render(&root, command, out))?;
        }
        return Ok(ExitCode::SUCCESS);
    }
    let command = match &args.command {
        None => &root,
        Some(name) => root.find_subcommand(name).ok_or_else(|| {
            let names: Vec<_> = commands().map(Command::get_name).collect();
            UsageError(format!("there is no command {name}; choose from {}", names.join(", ")))
        })?,
    };
    write_whole(Path::new("-"), None, |out| render(&root, command, out))?;
    Ok(ExitCode::SUCCESS)
}

fn render(root: &Command, command: &Command, out: &mut dyn Write) -> io::Result<()> {
    // clap_mangen would run the examples together into one paragraph.
    let source = format!("{} {}", root.get_name(), root.get_version().unwrap_or_default());
    let page = Man::new(command.clone().after_help(None).after_long_help(None));
    // An empty date would be dropped from the title line, and the source would then be read as the
    // date.
    page.date(" ").source(source).manual("User Commands").render(out)?;

    let after_help = AfterHelp::of(command);
    let mut roff = Roff::new();
    if !after_help.notes.is_empty() {
        roff.control("SH", ["NOTES"]).text([roman(after_help.notes.join("\n"))]);
    }
    roff.control("SH", ["EXAMPLES"]);
    for Example { line, remark } in after_help.examples {
        roff.control("PP", []).control("nf", []).text([bold(line)]).control("fi", []);
        if !remark.is_empty() {
            roff.control("RS", []).text([roman(remark)]).control("RE", []);
        }
    }
    if command.get_name() != root.get_name() {
        roff.control("SH", ["SEE ALSO"]).text([bold(root.get_name()), roman("(1)")]);
    }
    roff.to_writer(out)
}

/// The text at the end of a command's `--help`.
#[derive(Default)]
struct AfterHelp {
    notes: Vec<String>,
    examples: Vec<Example>,
}

/// An indented line below `Examples:`. Two spaces separate the command from its remark.
struct Example {
    line: String,
    remark: String,
}

impl AfterHelp {
    fn of(command: &Command) -> Self {
        let text = command.get_after_long_help().or(command.get_after_help());
        let mut after_help = Self::default();
        let mut is_in_examples = false;
        for line in text.map(ToString::to_string).unwrap_or_default().lines() {
            if line == "Examples:" {
                is_in_examples = true;
            } else if is_in_examples && line.starts_with(' ') {
                let (line, remark) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
                match after_help.examples.last_mut() {
                    // After a long example, the remark has a line of its own.
                    Some(last) if !line.contains("ehbpf ") => last.remark.push_str(line),
                    _ => (after_help.examples)
                        .push(Example { line: line.into(), remark: remark.trim().into() }),
                }
            } else if !line.is_empty() || !after_help.notes.is_empty() {
                is_in_examples = false;
                after_help.notes.push(line.into());
            }
        }
        after_help.notes.pop_if(|line| line.is_empty());
        after_help
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::definition;

    /// Returns the `ehbpf` command and its arguments from a line of shell.
    fn arguments(line: &str) -> Vec<String> {
        let words = shlex::split(line).unwrap_or_else(|| panic!("bad quotes: {line}"));
        let words = words.into_iter().skip_while(|word| word != "ehbpf");
        words.take_while(|word| !["|", "<", ">", "&", "&&"].contains(&word.as_str())).collect()
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        let root = definition();
        let mut faults = Vec::new();
        for command in root.get_subcommands().chain([&root]) {
            let mut is_shown = false;
            for Example { line, .. } in AfterHelp::of(command).examples {
                match definition().try_get_matches_from(arguments(&line)) {
                    Ok(matches) => {
                        let used = [matches.subcommand_name(), Some(root.get_name())];
                        is_shown |= used.contains(&Some(command.get_name()));
                    }
                    Err(error) => faults.push(format!("{line}\n{error}")),
                }
            }
            if !is_shown {
                faults.push(format!("{} has no example of itself", command.get_name()));
            }
        }
        assert!(faults.is_empty(), "\n{}", faults.join("\n"));
    }
}
