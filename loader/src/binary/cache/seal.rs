//! Remembers which files a cached artifact was last found to match, so that they aren't hashed again.
//!
//! The seal is an extended attribute of the artifact, and so goes when that does. Where it can't be
//! kept or doesn't fit, the files are hashed.

use std::fs::File;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use zerocopy::IntoBytes;

use crate::binary::stamp::Stamp;

const ATTRIBUTE: &str = "user.ehbpf.matched.1";

pub struct Seal(Vec<Stamp>);

impl Seal {
    pub fn of(elf: &File, debug_file: Option<&File>) -> Option<Self> {
        let stamp = |file: &File| Stamp::of(file, &file.metadata().ok()?);
        std::iter::once(elf).chain(debug_file).map(stamp).collect::<Option<_>>().map(Self)
    }

    pub fn is_on(&self, artifact: &File) -> bool {
        let mut found = [0; 2 * size_of::<Stamp>()];
        let length = fgetxattr(artifact, ATTRIBUTE, &mut found[..]);
        length.is_ok_and(|length| found[..length] == *self.0.as_bytes())
    }

    pub fn put_on(&self, artifact: &File) {
        let _ = fsetxattr(artifact, ATTRIBUTE, self.0.as_bytes(), XattrFlags::empty());
    }
}
