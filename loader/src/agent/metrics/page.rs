//! Prometheus's text format.

use std::fmt::{Display, Write};

use crate::host::text::printable;

#[derive(Default)]
pub struct Page {
    pub text: String,
    /// That of the family being written.
    name: String,
}

impl Page {
    /// Starts a family. As is the custom, one whose name ends in `_total` is a counter.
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
