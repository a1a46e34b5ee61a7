//! Picks stacks by the names of their frames.

use std::str::FromStr;

use cranelift_entity::SecondaryMap;
use foldhash::HashMap;
use regex_lite::Regex;

use super::label::{FrameKind, FrameLabel, LabelKey};
use crate::profile::{LocationId, Profile, SampleId};

/// A regular expression that is matched against one frame: against its name, or its folded text
/// with the suffix.
#[derive(Clone, Debug)]
pub struct Focus(Regex);

impl FromStr for Focus {
    type Err = regex_lite::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Regex::new(text).map(Self)
    }
}

impl Focus {
    /// Returns whether each sample has a frame that matches. The root frame and the `[incomplete]`
    /// mark count as frames.
    pub fn select(&self, profile: &Profile) -> SecondaryMap<SampleId, bool> {
        let mut known = HashMap::default();
        let mut matches =
            |key: LabelKey| *known.entry(key).or_insert_with(|| self.matches(&key.label(profile)));
        let mut hits: SecondaryMap<LocationId, bool> = SecondaryMap::new();
        for (id, _) in profile.locations() {
            hits[id] = LabelKey::all(profile, id).any(&mut matches);
        }
        let mut selected = SecondaryMap::new();
        for (id, sample, _) in profile.samples() {
            let stack = &profile[sample.stack];
            selected[id] = stack.locations.iter().any(|&location| hits[location])
                || sample.root.is_some_and(|root| matches(LabelKey::Named(root, FrameKind::User)))
                || stack.incomplete.is_some_and(|reason| matches(LabelKey::Mark(reason)));
        }
        selected
    }

    fn matches(&self, label: &FrameLabel) -> bool {
        self.0.is_match(&label.name) || self.0.is_match(&label.folded())
    }
}
