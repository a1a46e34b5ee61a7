//! Exports profiles to Pyroscope's `/ingest`, with pprof as the body. Pyroscope makes series from
//! the samples' own labels.

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;

use super::http::{Client, Endpoint, Protocol, RequestHeaders};
use super::labels::{AgentLabels, plain};
use super::sink::{Answer, Payload};
use crate::host::text::printable;

const PROTOCOL: Protocol = Protocol {
    option: "--pyroscope",
    path: "/ingest",
    headers: &[("content-type", "application/octet-stream")],
    // Pyroscope's API doesn't say what to retry. This is the rule of Grafana's own client, Alloy.
    is_retryable: |status| matches!(status, 408 | 429 | 500..),
    failure_message: |_| None,
};

const SERVICE_KEY: &str = "service_name";

pub struct Pyroscope {
    endpoint: Endpoint,
    series: String,
    frequency: u32,
}

impl Pyroscope {
    pub const VARIABLES: &[&str] = &["EHBPF_PYROSCOPE_HEADERS"];

    pub fn new(
        url: &str,
        headers: RequestHeaders,
        client: &Client,
        labels: &AgentLabels,
        frequency: u32,
    ) -> Result<Self> {
        let endpoint = Endpoint::new(&PROTOCOL, url, headers, client)?;
        Ok(Self { endpoint, series: series(labels), frequency })
    }

    pub(super) fn send(&self, payload: &Payload) -> Answer {
        let seconds = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().to_string()
        };
        let query = [
            ("name", self.series.clone()),
            ("from", seconds(payload.span.start)),
            ("until", seconds(payload.span.start + payload.span.duration)),
            ("format", "pprof".to_owned()),
            ("sampleRate", self.frequency.to_string()),
            ("spyName", "ehbpf".to_owned()),
        ];
        self.endpoint.post(&query, &payload.body).err().unwrap_or(Answer::Accepted(None))
    }
}

/// Returns the series name, `service{key=value,...}`. The syntax has no escapes, so each delimiter
/// in a value becomes `_`.
fn series(labels: &AgentLabels) -> String {
    let (mut service, mut pairs) = ("ehbpf".to_owned(), Vec::new());
    for (key, value) in labels.iter().map(|(key, value)| (plain(key), value)) {
        if key == SERVICE_KEY {
            service =
                value.replace(|c: char| !c.is_ascii_alphanumeric() && !"-./".contains(c), "_");
        } else {
            pairs.push(format!("{key}={}", printable(value).replace([',', '{', '}', '='], "_")));
        }
    }
    format!("{service}{{{}}}", pairs.join(","))
}
