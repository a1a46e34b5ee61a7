//! Completes `ehbpf.h` with the constants that are defined here in Rust.

use ehbpf_compiler::Incomplete;
use ehbpf_ir::bpf::Library;

use super::results::{Errno, FAILED, STATUS_SHIFT};
use super::state::LAYOUT_VERSION;
use crate::Config;

const TEMPLATE: &str = include_str!("ehbpf.h");

/// Returns the text of `ehbpf.h`. `library` must have been generated with this `config`.
pub fn header(config: &Config, library: &Library) -> String {
    let reasons = Incomplete::ALL.iter().map(|&reason| (reason.token(), reason as u8));
    let statuses = [("whole", 0)].into_iter().chain(reasons).chain([("failed", FAILED)]);
    let (mut status_constants, mut status_names) = (Vec::new(), Vec::new());
    for (token, number) in statuses {
        let name = token.to_uppercase().replace('-', "_");
        status_constants.push(define(&name, number));
        status_names.push(case(&name, token));
    }
    let (mut error_constants, mut error_texts) = (Vec::new(), Vec::new());
    for &(failure, text) in Errno::EXPLAINED {
        let name = format!("{failure:?}");
        error_constants.push(format!("{} /* {text} */", define(&name, failure as u8)));
        error_texts.push(case(&name, text));
    }
    let limits = vec![
        define("LAYOUT_VERSION", LAYOUT_VERSION),
        define("MAX_DEPTH", config.max_depth),
        define("SLOTS", config.slots()),
        define("_STATUS_SHIFT", STATUS_SHIFT),
    ];
    let left =
        vec![define("STACK_LEFT", library.stack_left), define("FRAMES_LEFT", library.frames_left)];
    let parts = [
        ("LIMITS", limits, "\n"),
        ("LEFT", left, "\n"),
        ("STATUSES", status_constants, "\n"),
        ("ERRORS", error_constants, "\n"),
        ("STATUS_NAMES", status_names, "\n\t"),
        ("ERROR_TEXTS", error_texts, "\n\t"),
    ];
    parts.iter().fold(TEMPLATE.to_owned(), |text, (mark, lines, separator)| {
        text.replace(&format!("/* @{mark}@ */"), &lines.join(separator))
    })
}

fn define(name: &str, value: impl std::fmt::Display) -> String {
    format!("#define EHBPF_{name} {value}")
}

fn case(name: &str, text: &str) -> String {
    format!("case EHBPF_{name}: return \"{text}\";")
}
