//! The destinations that the agent exports profiles to.

use std::time::{Duration, UNIX_EPOCH};

use super::directory::OutputDirectory;
use super::{AgentLabels, Otlp, Pyroscope};
use crate::output::pprof::PprofTables;
use crate::output::{FileSpan, gzip};
use crate::profile::Profile;

pub enum Sink {
    Otlp(Otlp),
    Pyroscope(Pyroscope),
    Directory(OutputDirectory),
}

/// A profile, encoded for one sink.
pub struct Payload {
    /// The encoded profile, gzipped.
    pub body: Box<[u8]>,
    pub span: FileSpan,
    pub samples: u64,
}

/// The result of one attempt to deliver a payload. The strings are for the log.
pub enum Answer {
    /// The profile was accepted, perhaps with a warning from the back end.
    Accepted(Option<String>),
    PartlyAccepted(String),
    /// The profile was refused, and a retry would not help.
    Refused(String),
    /// The back end asks us to try later, and may say when.
    Busy(String, Option<Duration>),
    /// No answer came, or the file couldn't be written.
    Failed(String),
}

impl Answer {
    pub const TOKENS: [&str; 5] = ["accepted", "partly-accepted", "refused", "busy", "failed"];

    /// Returns this answer's index in [`Self::TOKENS`].
    pub fn index(&self) -> usize {
        match self {
            Self::Accepted(_) => 0,
            Self::PartlyAccepted(_) => 1,
            Self::Refused(_) => 2,
            Self::Busy(..) => 3,
            Self::Failed(_) => 4,
        }
    }
}

impl Sink {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Otlp(_) => "otlp",
            Self::Pyroscope(_) => "pyroscope",
            Self::Directory(_) => "directory",
        }
    }

    pub(super) fn encode(
        &self,
        profile: &Profile,
        tables: &PprofTables,
        labels: &AgentLabels,
    ) -> Payload {
        let message = match self {
            Self::Otlp(_) => crate::output::otlp::encode(tables, labels),
            // Pyroscope takes the agent's labels in the URL.
            Self::Pyroscope(_) => tables.encode(&[]),
            Self::Directory(_) => tables.encode(labels),
        };
        let mut body = Vec::new();
        gzip(&mut body, |out| out.write_all(&message)).expect("a vector takes every write");
        let span =
            FileSpan { start: profile.start.unwrap_or(UNIX_EPOCH), duration: profile.duration };
        Payload { body: body.into(), span, samples: profile.total() }
    }

    pub(super) fn send(&self, payload: &Payload) -> Answer {
        match self {
            Self::Otlp(otlp) => otlp.send(payload),
            Self::Pyroscope(pyroscope) => pyroscope.send(payload),
            Self::Directory(directory) => directory
                .write(payload)
                .map_or_else(|error| Answer::Failed(format!("{error:#}")), Answer::Accepted),
        }
    }

    /// Saves a profile that couldn't be written before the agent's exit in a temporary directory.
    /// Only a directory sink does this.
    pub(super) fn rescue(&self, payload: &Payload) -> Option<Answer> {
        let Self::Directory(directory) = self else { return None };
        Some(Answer::Accepted(Some(format!(
            "the last profiles can't be written, so they are kept in {}, for `ehbpf report`",
            directory.rescue(payload)?.display()
        ))))
    }
}
