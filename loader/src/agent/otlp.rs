//! Exports profiles over OTLP/HTTP, in binary protobuf.

use anyhow::Result;

use super::http::{Client, Endpoint, Protocol, RequestHeaders};
use super::sink::{Answer, Payload};
use crate::output::otlp::{failure_message, partial_success};

const PROTOCOL: Protocol = Protocol {
    option: "--otlp",
    path: "/v1development/profiles",
    headers: &[("content-type", "application/x-protobuf"), ("content-encoding", "gzip")],
    is_retryable: |status| matches!(status, 429 | 502..=504),
    failure_message,
};

pub struct Otlp(Endpoint);

impl Otlp {
    /// The environment variables that may hold headers. The first that is set is used, as in
    /// OpenTelemetry's own exporters.
    pub const VARIABLES: &[&str] =
        &["OTEL_EXPORTER_OTLP_PROFILES_HEADERS", "OTEL_EXPORTER_OTLP_HEADERS"];

    pub fn new(url: &str, headers: RequestHeaders, client: &Client) -> Result<Self> {
        Endpoint::new(&PROTOCOL, url, headers, client).map(Self)
    }

    pub(super) fn send(&self, payload: &Payload) -> Answer {
        let reply = match self.0.post(&[], &payload.body) {
            Ok(reply) => reply,
            Err(answer) => return answer,
        };
        match partial_success(&reply.body) {
            None => Answer::Accepted(None),
            Some(partial) if partial.rejected_profiles == 0 => {
                Answer::Accepted(Some(reply.quote("warns", &partial.message)))
            }
            Some(partial) => {
                Answer::PartlyAccepted(reply.quote("rejected part of a profile", &partial.message))
            }
        }
    }
}
