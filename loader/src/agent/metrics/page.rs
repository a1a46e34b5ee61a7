//! Writes Prometheus's text format.
//!
//! The Prometheus client crates keep a registry of their own counters. Ours are already counted
//! elsewhere, and only need printing.

use std::fmt::{Display, Write};

use crate::host::text::printable;

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// The name of the metric family that is being written.
    name: String,
}

impl Page {
    /// Starts a metric family. By convention, one whose name ends in `_total` is a counter.
    pub fn family(&mut self, name: &str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.name = format!("ehbpf_{name}");
        let _ = writeln!(self.text, "# HELP {0} {help}\n# TYPE {0} {kind}", self.name);
        self
    }

    pub fn value(&mut self, labels: &[(&str, &str)], value: impl Display) -> &mut Self {
        let pair = |(key, text): &(&str, &str)| {
            format!("{key}=\"{}\"", printable(text).replace('\\', r"\\").replace('"', "\\\""))
        };
        let pairs = labels.iter().map(pair).collect::<Vec<_>>().join(",");
        let pairs = if labels.is_empty() { pairs } else { format!("{{{pairs}}}") };
        let _ = writeln!(self.text, "{}{pairs} {value}", self.name);
        self
    }
}
