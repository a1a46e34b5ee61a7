//! Remembers which files a cached artifact was last found to match, so that they aren't hashed
//! again.
//!
//! The marker is an extended attribute of the artifact's file, and so is deleted with it. If it
//! can't be stored, or no longer matches, the files are hashed.

use std::fs::File;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use zerocopy::IntoBytes;

use crate::binary::fingerprint::StatFingerprint;

const ATTRIBUTE: &str = "user.ehbpf.matched.1";

pub struct MatchMarker(Vec<StatFingerprint>);

impl MatchMarker {
    pub fn of(elf: &File, debug_file: Option<&File>) -> Option<Self> {
        let fingerprint = |file: &File| StatFingerprint::of(file, &file.metadata().ok()?);
        std::iter::once(elf).chain(debug_file).map(fingerprint).collect::<Option<_>>().map(Self)
    }

    pub fn is_on(&self, artifact: &File) -> bool {
        let mut found = [0; 2 * size_of::<StatFingerprint>()];
        let length = fgetxattr(artifact, ATTRIBUTE, &mut found[..]);
        length.is_ok_and(|length| found[..length] == *self.0.as_bytes())
    }

    pub fn put_on(&self, artifact: &File) {
        let _ = fsetxattr(artifact, ATTRIBUTE, self.0.as_bytes(), XattrFlags::empty());
    }
}
