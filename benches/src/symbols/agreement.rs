//! Compares our answers with llvm-symbolizer's.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use ehbpf_symbolize::demangle;
use serde_json::Value;

use super::functions::Functions;

#[derive(Debug)]
struct SourceFrame {
    function: String,
    file: String,
    line: u64,
}

/// How an answer differs from llvm's. Later variants are worse.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Difference {
    /// The peer gave another name of the same function.
    Alias(&'static str),
    Real(&'static str),
}

/// Returns three table cells: the percentage that agrees, the aliases among those, and the real
/// differences.
pub fn tally(
    ours: &str,
    llvm: &str,
    addresses: &[u64],
    functions: &Functions,
    verbose: bool,
) -> Result<String> {
    let total = addresses.len();
    ensure!([ours, llvm].map(|text| text.lines().count()) == [total; 2], "answers are missing");
    let (mut aliases, mut rest) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, usize>::new());
    for ((ours, llvm), &address) in ours.lines().zip(llvm.lines()).zip(addresses) {
        let (ours, llvm): (Value, Value) =
            (serde_json::from_str(ours)?, serde_json::from_str(llvm)?);
        let ours = frames(&ours["frames"], ["function", "file", "line"]);
        let llvm = frames(&llvm["Symbol"], ["FunctionName", "FileName", "Line"]);
        match difference(&ours, &llvm, address, functions) {
            Some(Difference::Alias(kind)) => *aliases.entry(kind).or_default() += 1,
            Some(Difference::Real(kind)) => {
                *rest.entry(kind).or_default() += 1;
                if verbose {
                    eprintln!("{address:#x}: {kind}\n  ours {ours:?}\n  llvm {llvm:?}");
                }
            }
            None => {}
        }
    }
    let share = 100.0 * (total - rest.values().sum::<usize>()) as f64 / total as f64;
    let [aliases, rest] = [aliases, rest].map(|kinds| {
        Vec::from_iter(kinds.iter().map(|(kind, count)| format!("{count} {kind}"))).join("; ")
    });
    Ok(format!("{share:.2}% | {aliases} | {rest}"))
}

fn frames(list: &Value, [function, file, line]: [&str; 3]) -> Vec<SourceFrame> {
    let convert = |frame: &Value| {
        let line = frame[line].as_u64().unwrap_or(0);
        SourceFrame {
            function: demangle(frame[function].as_str().unwrap_or_default()).into_owned(),
            // With no line, llvm gives the file that the symbol table names.
            file: frame[file].as_str().filter(|_| line != 0).unwrap_or_default().to_owned(),
            line,
        }
    };
    list.as_array().into_iter().flatten().map(convert).collect()
}

/// In DWARF 5, llvm writes a relative compilation directory twice.
fn is_same_file(ours: &str, llvm: &str) -> bool {
    llvm.strip_suffix(ours).is_some_and(|extra| ours.starts_with(extra))
}

fn difference(
    ours: &[SourceFrame],
    llvm: &[SourceFrame],
    address: u64,
    functions: &Functions,
) -> Option<Difference> {
    if ours.len() != llvm.len() {
        return Some(Difference::Real("with another number of frames"));
    }
    let compare = |(index, (frame, theirs)): (usize, (&SourceFrame, &SourceFrame))| {
        let (name, their_name) = (frame.function.as_str(), theirs.function.as_str());
        let is_symbol = index + 1 == ours.len() && functions.is_name_at(address, name);
        Some(if !is_same_file(&frame.file, &theirs.file) || frame.line != theirs.line {
            Difference::Real("with another file or line")
        } else if name == their_name {
            return None;
        } else if functions.are_aliases(name, their_name) {
            Difference::Alias("by another symbol of the function")
        } else if is_symbol && !their_name.contains("::") {
            Difference::Alias("by its symbol, where llvm has a bare name or none")
        } else if their_name.strip_prefix("__GI_") == Some(name) {
            Difference::Alias("without glibc's `__GI_`")
        } else if their_name.starts_with("_Z") {
            Difference::Real("by a bare name, as the mangled one doesn't parse")
        } else {
            Difference::Real("with another name")
        })
    };
    ours.iter().zip(llvm).enumerate().filter_map(compare).max()
}
