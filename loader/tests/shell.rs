//! Completions in a real shell, and manual pages through a real `man`.

use std::path::Path;
use std::process::Command;

/// Runs a script with `ehbpf` on its path. It must succeed, and complain of nothing.
fn bash(script: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let programs = Path::new(env!("CARGO_BIN_EXE_ehbpf")).parent().unwrap();
    let output = Command::new("bash")
        .args(["-o", "pipefail", "-ec", script])
        .current_dir(&directory)
        .env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()))
        .envs([("LC_ALL", "C"), ("MANWIDTH", "200")])
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.is_empty(), "{script}: {}\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn bash_completes_commands_options_values_and_files() {
    let complete = |line: &str| {
        bash(&format!(
            r#"source <(ehbpf completions bash)
            compopt() {{ :; }}
            touch saved.folded
            COMP_WORDS=({line}) && COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            function=$(complete -p ehbpf | sed 's/.*-F \([^ ]*\).*/\1/')
            $function ehbpf "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
            echo -n "${{COMPREPLY[*]}}""#
        ))
    };
    assert_eq!(complete("ehbpf rec"), "record");
    assert_eq!(complete("ehbpf record --max-d"), "--max-depth");
    assert_eq!(complete("ehbpf record --engine ''"), "auto table code");
    assert_eq!(complete("ehbpf report --diff sav"), "saved.folded");
}

#[test]
fn other_shells_get_every_command() {
    for shell in ["zsh", "fish", "elvish", "powershell"] {
        let script = bash(&format!("ehbpf completions {shell}"));
        for command in ehbpf::cli::definition().get_subcommands() {
            assert!(script.contains(command.get_name()), "{shell}: {}", command.get_name());
        }
    }
}

#[test]
fn each_page_shows_its_options_and_examples_with_no_warning() {
    let overview = bash("ehbpf manual | man --warnings=w -l -");
    for command in ehbpf::cli::definition().get_subcommands() {
        let name = command.get_name();
        assert!(overview.contains(&format!("ehbpf-{name}(1)")), "{overview}");
        let page = bash(&format!("ehbpf manual -o man1; man --warnings=w -M . ehbpf-{name}"));
        let shown = command.get_arguments().filter(|option| !option.is_hide_set());
        for option in shown.filter_map(clap::Arg::get_long) {
            assert!(page.contains(&format!("--{option}")), "no --{option} in\n{page}");
        }
        let (_, examples) = page.split_once("\nEXAMPLES\n").unwrap();
        assert!(examples.contains(&format!("ehbpf {name}")), "{page}");
    }
}

#[test]
fn an_unknown_page_is_wrong_usage() {
    let said = bash("ehbpf manual recrod 2>&1 || echo status $?");
    assert!(said.contains("choose from record") && said.ends_with("status 2\n"), "{said}");
}
