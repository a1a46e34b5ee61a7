//! Short tokens that replace names while a Firefox profile is built.
//!
//! `fxprof-processed-profile` hashes its strings with no key, so crafted names could all collide.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};

use indexmap::IndexSet;
use serde_json::ser::Formatter;

/// The name behind each token. As a JSON [`Formatter`], it writes each name in place of its token.
pub(super) struct NameTokens {
    /// The prefix is random, so no other text of a profile begins with it.
    prefix: String,
    names: IndexSet<String>,
}

impl NameTokens {
    pub fn new() -> Self {
        let prefix = format!("{:016x}", RandomState::new().hash_one(()));
        Self { prefix, names: IndexSet::new() }
    }

    /// Returns the token for a name. Equal names get the same token.
    pub fn of(&mut self, name: String) -> String {
        let (index, _) = self.names.insert_full(name);
        format!("{}{index}", self.prefix)
    }
}

impl Formatter for NameTokens {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        let index = text.strip_prefix(&self.prefix).and_then(|digits| digits.parse().ok());
        let Some(name) = index.and_then(|index| self.names.get_index(index)) else {
            return out.write_all(text.as_bytes());
        };
        let quoted = serde_json::to_vec(name)?;
        out.write_all(&quoted[1..quoted.len() - 1])
    }
}
