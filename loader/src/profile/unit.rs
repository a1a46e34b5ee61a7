//! What a profile's values count.

use std::borrow::Cow;
use std::fmt;

/// What the values count, in pprof's terms, so that a foreign profile keeps its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unit {
    /// What is measured, such as `off_cpu`.
    pub quantity: Cow<'static, str>,
    /// What it is measured in, such as `microseconds`.
    pub measure: Cow<'static, str>,
}

impl Unit {
    pub const SAMPLES: Self = Self::new("samples", "count");
    pub const THREADS: Self = Self::new("threads", "count");
    pub const HITS: Self = Self::new("hits", "count");
    /// The sum of `--weight`.
    pub const WEIGHT: Self = Self::new("weight", "count");
    pub const LEAKED_BYTES: Self = Self::new("inuse_space", "bytes");
    pub const OFF_CPU: Self = Self::new("off_cpu", "microseconds");
    pub const WALL: Self = Self::new("wall", "microseconds");
    /// CPU time, which samples are converted to when profiles with different rates are merged.
    pub const CPU_TIME: Self = Self::new("cpu", "nanoseconds");
    /// The unit of folded text, which doesn't say what it counts.
    pub const UNSTATED: Self = Self::new("counts", "count");

    const fn new(quantity: &'static str, measure: &'static str) -> Self {
        Self { quantity: Cow::Borrowed(quantity), measure: Cow::Borrowed(measure) }
    }

    /// Returns the word that follows a number, such as `samples` or `bytes`.
    pub fn noun(&self) -> &str {
        if self.measure == "count" { &self.quantity } else { &self.measure }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.measure == "count" {
            f.write_str(&self.quantity)
        } else {
            write!(f, "{} {}", self.quantity, self.measure)
        }
    }
}
