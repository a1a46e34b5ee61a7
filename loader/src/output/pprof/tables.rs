//! A profile converted to pprof's tables. The agent converts each profile once, for all its sinks.

use prost::Message;

use super::{message, write};
use crate::host::text::printable;
use crate::profile::Profile;

pub struct PprofTables(pub(in crate::output) message::Profile);

impl PprofTables {
    pub fn new(profile: &Profile) -> Self {
        let mut sample = Vec::new();
        let tables = write::convert(profile, |one| sample.push(one));
        Self(message::Profile { sample, ..tables })
    }

    /// Returns the protobuf message, with `labels` added to each sample.
    pub fn encode(&self, labels: &[(String, String)]) -> Vec<u8> {
        if labels.is_empty() {
            return self.0.encode_to_vec();
        }
        let mut profile = self.0.clone();
        let mut string = |text: &str| {
            profile.string_table.push(printable(text).into_bytes());
            profile.string_table.len() as u64 - 1
        };
        let label = |(key, text): &(String, String)| message::Label {
            key: string(key),
            text: string(text),
            ..Default::default()
        };
        let labels: Vec<_> = labels.iter().map(label).collect();
        for sample in &mut profile.sample {
            sample.label.extend(&labels);
        }
        profile.encode_to_vec()
    }
}

impl message::Profile {
    /// Returns a string from the table. The profile must be one that we wrote, whose strings are
    /// all UTF-8.
    pub(in crate::output) fn string(&self, index: u64) -> &str {
        str::from_utf8(&self.string_table[index as usize]).unwrap_or_default()
    }
}
