//! Encodes OpenTelemetry's profiles. They are converted from our pprof tables, so that the two
//! always agree.

mod dictionary;
mod message;

use std::hash::{BuildHasher, RandomState};

use indexmap::IndexMap;
use prost::Message;

use super::pprof::{PprofTables, key};
use crate::host::text::printable;
use dictionary::DictionaryBuilder;
pub use message::PartialSuccess;
use message::Value;

/// Each label's key in pprof, and in OpenTelemetry's semantic conventions.
const OF_RESOURCES: [(&str, &str); 4] = [
    (key::HOST, "host.name"),
    (key::CGROUP, "process.linux.cgroup"),
    (key::CONTAINER, "container.id"),
    (key::UNIT, "systemd.unit"),
];
const OF_SAMPLES: [(&str, &str); 4] = [
    (key::PID, "process.pid"),
    (key::PROCESS, "process.executable.name"),
    (key::TID, "thread.id"),
    (key::THREAD, "thread.name"),
];

type Ordered<K, V> = IndexMap<K, V, foldhash::fast::RandomState>;

/// Encodes an `ExportProfilesServiceRequest`. Each cgroup becomes a resource, which also gets
/// `labels` as attributes.
pub fn encode(tables: &PprofTables, labels: &[(String, String)]) -> Vec<u8> {
    let pprof = &tables.0;
    let mut dictionary = DictionaryBuilder::new(pprof);
    let mut resources = Ordered::<Vec<(&str, u64)>, Ordered<(u32, Vec<u32>), i64>>::default();
    for sample in &pprof.sample {
        let (mut resource, mut attributes) = (Vec::new(), Vec::new());
        for label in &sample.label {
            let key = pprof.string(label.key);
            if let Some(key) = renamed(&OF_RESOURCES, key) {
                resource.push((key, label.text));
            } else if let Some(key) = renamed(&OF_SAMPLES, key) {
                let value = match label.number {
                    0 => Value::Text(pprof.string(label.text).to_owned()),
                    number => Value::Number(number),
                };
                attributes.push(dictionary.attribute(key, value));
            }
        }
        let identity = (dictionary.stack(&sample.location_id), attributes);
        let value = resources.entry(resource).or_default().entry(identity).or_default();
        *value = value.saturating_add(sample.value[0]);
    }

    let resource_profiles = resources.into_iter().map(|(own, samples)| {
        let shared = labels.iter().map(|(key, value)| {
            key_value(renamed(&OF_RESOURCES, key).unwrap_or(key), printable(value))
        });
        let own = own.into_iter().map(|(key, text)| key_value(key, pprof.string(text).to_owned()));
        let samples = samples.into_iter().map(|((stack, attributes), value)| message::Sample {
            stack,
            attributes,
            values: vec![value],
        });
        let profile = message::Profile {
            sample_type: pprof.sample_type.first().map(|kind| dictionary.value_type(kind)),
            samples: samples.collect(),
            time_unix_nano: pprof.time_nanos.unsigned_abs(),
            duration_nano: pprof.duration_nanos.unsigned_abs(),
            period_type: pprof.period_type.map(|kind| dictionary.value_type(&kind)),
            period: pprof.period,
            // The id lets a receiver recognize a request that is sent again.
            profile_id: [0, 1].map(|half| RandomState::new().hash_one(half).to_ne_bytes()).concat(),
        };
        let scope =
            message::Scope { name: "ehbpf".into(), version: env!("CARGO_PKG_VERSION").into() };
        message::ResourceProfiles {
            resource: Some(message::Resource { attributes: shared.chain(own).collect() }),
            scope_profiles: vec![message::ScopeProfiles {
                scope: Some(scope),
                profiles: vec![profile],
            }],
        }
    });
    let resource_profiles = resource_profiles.collect();
    message::Request { resource_profiles, dictionary: Some(dictionary.finish()) }.encode_to_vec()
}

/// Returns the pprof label key for an OpenTelemetry attribute, if it is one that we set ourselves.
pub fn pprof_key(attribute: &str) -> Option<&'static str> {
    let mut keys = OF_RESOURCES.iter().chain(&OF_SAMPLES);
    keys.find(|&&(_, theirs)| theirs == attribute).map(|&(ours, _)| ours)
}

/// Returns the rejection or warning in the body of a `200 OK`, if there is one.
pub fn partial_success(body: &[u8]) -> Option<PartialSuccess> {
    let partial = message::Response::decode(body).ok()?.partial_success;
    partial.filter(|partial| *partial != PartialSuccess::default())
}

/// Returns the message in the body of an error response.
pub fn failure_message(body: &[u8]) -> Option<String> {
    message::Status::decode(body).ok().map(|status| status.message)
}

fn renamed(keys: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    keys.iter().find(|&&(ours, _)| ours == key).map(|&(_, theirs)| theirs)
}

fn key_value(key: &str, text: String) -> message::KeyValue {
    let value = message::AnyValue { value: Some(Value::Text(text)) };
    message::KeyValue { key: key.to_owned(), value: Some(value) }
}
