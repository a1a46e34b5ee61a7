//! The binaries that processes have mapped: each opened once, compiled once, and let go when idle.

mod compile;
mod contents;
mod identity;
pub mod libraries;
mod name_digest;
pub mod open;
pub mod outcome;
mod registry;
pub mod stamp;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ehbpf_compiler::Artifact;
use ehbpf_compiler::elf::Headers;
use ehbpf_symbolize::Root;

pub use contents::{Contents, Version};
pub use registry::Binaries;

use crate::process::region::Region;
use crate::process::{AddressSpace, Code, Mapping};

/// The warning for [`ehbpf_compiler::Summary::is_cut_short`].
pub const CUT_SHORT: &str = "its code with no CFI is past the limits of our analysis, so some may \
    have no rules; build it with -fasynchronous-unwind-tables";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId(u64);

pub struct Binary {
    pub id: BinaryId,
    /// As the first process that mapped it saw it.
    pub path: PathBuf,
    /// `None` if it couldn't be opened.
    pub contents: Option<Arc<Contents>>,
    headers: Option<Headers>,
    /// Once it is compiled: the artifact, or why there is none.
    compiled: OnceLock<Result<Arc<Artifact>, String>>,
}

/// GNU's, or else Go's.
fn any_build_id(headers: &Headers) -> Option<&[u8]> {
    (headers.build_id.as_deref()).or(headers.go_build_id.as_deref())
}

impl Binary {
    /// If `region` could be any of several segments, it is the one that agrees with a mapping in
    /// `space`, or else the one that a loader maps first.
    fn bias(&self, region: &Region, space: &AddressSpace) -> u64 {
        let (start, length) =
            (region.addresses.start, region.addresses.end - region.addresses.start);
        let addresses =
            self.headers.iter().flat_map(|h| h.mapping_addresses(region.offset, length));
        let mut biases = addresses.map(|address| start.wrapping_sub(address));
        let Some(first) = biases.next() else { return start.wrapping_sub(region.offset) };
        let others: Vec<u64> = biases.collect();
        if others.is_empty() {
            return first;
        }
        let agreeing = |mapping: &Mapping| match &mapping.code {
            Code::Binary { binary, bias } if binary.id == self.id => {
                (*bias == first || others.contains(bias)).then_some(*bias)
            }
            _ => None,
        };
        space.mappings().iter().find_map(agreeing).unwrap_or(first)
    }

    fn new(path: PathBuf, contents: Option<Contents>, headers: Result<Headers, String>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: BinaryId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            path,
            contents: contents.map(Arc::new),
            compiled: headers
                .as_ref()
                .err()
                .map_or_else(OnceLock::new, |cause| Err(cause.clone()).into()),
            headers: headers.ok(),
        }
    }

    pub fn missing(path: PathBuf, cause: String) -> Self {
        Self::new(path, None, Err(cause))
    }

    fn learn_root(&self, find: impl FnOnce() -> Option<Root>) {
        if let Some(contents) = &self.contents {
            contents.learn_root(find);
        }
    }

    pub fn compiled(&self) -> Option<&Result<Arc<Artifact>, String>> {
        self.compiled.get()
    }

    /// The warning that is due if it was compiled, and not all of it could be.
    pub fn fault(&self) -> Option<String> {
        let path = self.path.display();
        match self.compiled()? {
            Ok(artifact) if artifact.summary().bad_entries > 0 => Some(format!(
                "part of the unwind information in {path} is corrupt, and was skipped; rebuild or reinstall it"
            )),
            Ok(artifact) => artifact.summary().is_cut_short.then(|| format!("{path}: {CUT_SHORT}")),
            Err(cause) => {
                let remedy = if self.contents.is_some() {
                    "rebuild or reinstall it"
                } else {
                    "keep it in place while it is profiled, and keep `ulimit -n` above the number of binaries"
                };
                Some(format!(
                    "skipped {path}: {cause}; stacks end where they reach it, so {remedy}"
                ))
            }
        }
    }

    /// The offsets of its code in the file, and what to add to one for its ELF address. `None`
    /// unless that is the same for all.
    pub fn code(&self) -> Option<(Range<u64>, u64)> {
        let mut segments =
            self.headers.as_ref()?.segments.iter().filter(|segment| segment.executable);
        let first = segments.next()?;
        let shift = first.address.wrapping_sub(first.offset);
        let offsets = segments.try_fold(first.offsets(), |all, next| {
            let offsets = all.start.min(next.offset)..all.end.max(next.offsets().end);
            (next.address.wrapping_sub(next.offset) == shift).then_some(offsets)
        })?;
        Some((offsets, shift))
    }

    /// Empty if it has none.
    pub fn build_id(&self) -> &[u8] {
        let id = self.headers.as_ref().and_then(any_build_id);
        id.unwrap_or_default()
    }
}
