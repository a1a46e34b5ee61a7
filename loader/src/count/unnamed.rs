//! A counted profile that is ready to be named, and the sources of its names.

use std::sync::Arc;

use crate::binary::BinaryContents;
use crate::process::{JitFiles, RuntimeAddress};
use crate::profile::{ModuleId, Profile};

/// A profile, and the open files that hold its names.
pub struct Unnamed {
    pub profile: Profile,
    pub sources: Vec<(ModuleId, NameSource)>,
}

/// Where a module's names are. Each list has one entry for each of the module's locations, in
/// order.
pub enum NameSource {
    File(Arc<BinaryContents>),
    /// A JIT reuses addresses, so `times` says when each location ran, if the JIT keeps a history.
    Jit {
        files: JitFiles,
        times: Vec<Option<u64>>,
    },
    /// The kernel's real addresses are kept out of the profile, since any one of them undoes KASLR.
    Kernel {
        addresses: Vec<RuntimeAddress>,
    },
}

/// A module that will get no more locations, and whose files can't be held until the profile ends.
pub struct Retired {
    pub module: ModuleId,
    /// The module's [excerpt](Profile::excerpt).
    pub excerpt: Unnamed,
}

impl Retired {
    pub(super) fn new(profile: &Profile, module: ModuleId, source: NameSource) -> Self {
        let (profile, copy) = profile.excerpt(module);
        Self { module, excerpt: Unnamed { profile, sources: vec![(copy, source)] } }
    }
}
