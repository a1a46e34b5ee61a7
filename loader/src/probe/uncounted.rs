//! What a trace's totals leave out.

use ehbpf_runtime::layout::ProbeCounts;
use serde::Serialize;

use crate::host::text::with_commas;

/// `docs/reference/tracing.md` says what each field means.
#[derive(Serialize)]
pub struct Uncounted {
    pub unseen_returns: u64,
    pub negative_weights: u64,
    pub doubtful_weights: u64,
    pub unread_weights: u64,
}

impl From<ProbeCounts> for Uncounted {
    fn from(counts: ProbeCounts) -> Self {
        Self {
            unseen_returns: counts.calls.saturating_sub(counts.returns),
            negative_weights: counts.negative_weights,
            doubtful_weights: counts.doubtful_weights,
            unread_weights: counts.unread_weights,
        }
    }
}

impl Uncounted {
    /// Returns the lines for the closing summary, each preceded by a newline.
    pub fn remarks(&self) -> String {
        let remarks = [
            (
                self.unseen_returns,
                "call",
                "with no return seen: still running, or left by an exception, a longjmp, \
                 a cancellation, an exit or a jump through a pointer",
            ),
            (self.negative_weights, "weight", "not added: negative"),
            (
                self.doubtful_weights,
                "weight",
                "not added: negative as an int, and the type is unknown; \
                 state it, as in --weight retval:i32 or --weight arg0:u64",
            ),
            (self.unread_weights, "weight", "not added: couldn't be read"),
        ];
        let line = |(count, noun, text): (u64, &str, &str)| {
            format!("\n  {} {noun}{} {text}", with_commas(count), if count == 1 { "" } else { "s" })
        };
        remarks.into_iter().filter(|&(count, ..)| count > 0).map(line).collect()
    }
}
