//! A process's executable mappings at one moment.

use std::ops::Range;
use std::sync::{Arc, Weak};

use ehbpf_elf::{ElfAddress, FileOffset};

use super::{Bias, RuntimeAddress, StackFrame};
use crate::binary::Lease;

#[derive(Clone)]
pub struct CodeMapping {
    pub addresses: Range<RuntimeAddress>,
    pub code: MappedCode,
}

#[derive(Clone)]
pub enum MappedCode {
    Binary {
        binary: Lease,
        bias: Bias,
    },
    /// Anonymous memory, or a file that isn't ELF.
    Jit,
}

impl CodeMapping {
    /// Returns the mapping of `binary` from `offset` on at `addresses`. If that could be any of
    /// several segments, it is the one that agrees with a mapping in `space`, or else the first.
    pub fn of_binary(
        binary: Lease,
        addresses: Range<RuntimeAddress>,
        offset: FileOffset,
        space: &AddressSpace,
    ) -> Self {
        let start = addresses.start;
        let candidates = binary.mapping_addresses(offset, addresses.end.0 - start.0);
        let first = candidates.first().copied().unwrap_or(ElfAddress(offset.0));
        let agreeing = |mapping: &Self| match &mapping.code {
            MappedCode::Binary { binary: other, bias } if other.id == binary.id => {
                candidates.contains(&bias.elf_address(start)).then_some(*bias)
            }
            _ => None,
        };
        let agreed = (candidates.len() > 1).then(|| space.mappings().iter().find_map(agreeing));
        let bias = agreed.flatten().unwrap_or(Bias::between(start, first));
        Self { addresses, code: MappedCode::Binary { binary, bias } }
    }

    /// Returns whether this maps a binary's data, and none of its code.
    pub(super) fn is_data(&self) -> bool {
        let MappedCode::Binary { binary, bias } = &self.code else { return false };
        let [start, end] =
            [self.addresses.start, self.addresses.end].map(|it| bias.elf_address(it).0);
        let mapped = binary.segments().iter();
        let mapped = mapped.filter(|it| it.addresses().start < end && start < it.addresses().end);
        mapped.map(|segment| !segment.executable).reduce(|a, b| a && b) == Some(true)
    }

    /// Returns the mapped binary, or `None` for JIT code.
    pub fn binary(&self) -> Option<&Lease> {
        match &self.code {
            MappedCode::Binary { binary, .. } => Some(binary),
            MappedCode::Jit => None,
        }
    }
}

/// Recognizes one state of an [`AddressSpace`], and holds no lease on its binaries.
#[derive(Default)]
pub struct SpaceId(Weak<Vec<CodeMapping>>);

/// Sorted mappings that don't overlap. A copy is cheap, and doesn't see later changes.
#[derive(Clone, Default)]
pub struct AddressSpace(Arc<Vec<CodeMapping>>);

impl AddressSpace {
    pub fn mappings(&self) -> &[CodeMapping] {
        &self.0
    }

    pub fn binaries(&self) -> impl Iterator<Item = &Lease> {
        self.0.iter().filter_map(CodeMapping::binary)
    }

    pub fn id(&self) -> SpaceId {
        SpaceId(Arc::downgrade(&self.0))
    }

    /// Returns whether this is an unchanged copy of the space that `id` was taken of.
    pub fn has_id(&self, id: &SpaceId) -> bool {
        std::ptr::eq(Arc::as_ptr(&self.0), id.0.as_ptr())
    }

    pub fn frame(&self, address: RuntimeAddress) -> StackFrame<'_> {
        match self.find(address).map(|mapping| &mapping.code) {
            Some(MappedCode::Binary { binary, bias }) => {
                StackFrame::Native { binary, address: bias.elf_address(address) }
            }
            Some(MappedCode::Jit) => StackFrame::Jit(address),
            None => StackFrame::Unknown(address),
        }
    }

    pub fn find(&self, address: RuntimeAddress) -> Option<&CodeMapping> {
        let next = self.0.partition_point(|mapping| mapping.addresses.end <= address);
        self.0.get(next).filter(|mapping| mapping.addresses.start <= address)
    }

    /// Returns whether this space has each of `other`'s binaries at the same addresses, and has no
    /// binary where `other` has JIT code.
    pub fn has_binaries_of(&self, other: &Self) -> bool {
        let is_here = |mapping: &CodeMapping| {
            let MappedCode::Binary { binary, bias } = &mapping.code else {
                let own = self.overlapping(&mapping.addresses);
                return own.iter().all(|own| matches!(own.code, MappedCode::Jit));
            };
            [mapping.addresses.start, mapping.addresses.end.previous()].into_iter().all(|address| {
                matches!(self.find(address).map(|own| &own.code),
                    Some(MappedCode::Binary { binary: own, bias: own_bias })
                        if own.id == binary.id && own_bias == bias)
            })
        };
        Arc::ptr_eq(&self.0, &other.0) || other.mappings().iter().all(is_here)
    }

    pub fn overlapping(&self, addresses: &Range<RuntimeAddress>) -> &[CodeMapping] {
        &self.0[self.indexes(addresses)]
    }

    /// Adds a mapping, which replaces those parts of others that it overlaps.
    pub fn insert(&mut self, mut new: CodeMapping) {
        if matches!(new.code, MappedCode::Jit) {
            // A JIT maps its code page by page, and repeatedly, so adjacent JIT mappings are
            // merged.
            let Range { start, end } = new.addresses;
            let touching =
                RuntimeAddress(start.0.saturating_sub(1))..RuntimeAddress(end.0.saturating_add(1));
            for old in
                self.overlapping(&touching).iter().filter(|old| matches!(old.code, MappedCode::Jit))
            {
                if old.addresses.start <= new.addresses.start
                    && new.addresses.end <= old.addresses.end
                {
                    return;
                }
                new.addresses.start = new.addresses.start.min(old.addresses.start);
                new.addresses.end = new.addresses.end.max(old.addresses.end);
            }
        }
        let replaced = self.indexes(&new.addresses);
        let part = |old: &CodeMapping, addresses: Range<RuntimeAddress>| {
            (!addresses.is_empty()).then(|| CodeMapping { addresses, code: old.code.clone() })
        };
        let old = &self.0[replaced.clone()];
        let before =
            old.first().and_then(|old| part(old, old.addresses.start..new.addresses.start));
        let after = old.last().and_then(|old| part(old, new.addresses.end..old.addresses.end));
        Arc::make_mut(&mut self.0)
            .splice(replaced, [before, Some(new), after].into_iter().flatten());
    }

    fn indexes(&self, addresses: &Range<RuntimeAddress>) -> Range<usize> {
        let first = self.0.partition_point(|mapping| mapping.addresses.end <= addresses.start);
        let count =
            self.0[first..].partition_point(|mapping| mapping.addresses.start < addresses.end);
        first..first + count
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binary::TargetBinary;

    fn binary() -> Lease {
        Lease::new(Arc::new(TargetBinary::missing("lib".into(), String::new())))
    }

    fn mapping(addresses: &Range<u64>, code: MappedCode) -> CodeMapping {
        CodeMapping {
            addresses: RuntimeAddress(addresses.start)..RuntimeAddress(addresses.end),
            code,
        }
    }

    /// Returns what is mapped after these insertions. Each mapping is a range and a bias, where a
    /// bias of 0 stands for JIT code.
    fn after(inserted: &[(Range<u64>, u64)]) -> Vec<(Range<u64>, u64)> {
        let mut space = AddressSpace::default();
        for (addresses, bias) in inserted.iter().cloned() {
            let code = if bias == 0 {
                MappedCode::Jit
            } else {
                MappedCode::Binary { binary: binary(), bias: Bias(bias) }
            };
            space.insert(mapping(&addresses, code));
        }
        let bias = |code: &MappedCode| {
            if let MappedCode::Binary { bias, .. } = code { bias.0 } else { 0 }
        };
        space
            .mappings()
            .iter()
            .map(|mapping| {
                (mapping.addresses.start.0..mapping.addresses.end.0, bias(&mapping.code))
            })
            .collect()
    }

    #[test]
    fn a_mapping_splits_and_replaces_those_under_it() {
        assert_eq!(after(&[(10..50, 1), (20..30, 2)]), [(10..20, 1), (20..30, 2), (30..50, 1)]);
        assert_eq!(
            after(&[(10..20, 1), (20..30, 2), (40..60, 3), (15..50, 4)]),
            [(10..15, 1), (15..50, 4), (50..60, 3)]
        );
    }

    #[test]
    fn only_more_jit_code_leaves_a_space_with_the_same_binaries() {
        let (first, second) = (binary(), binary());
        let code =
            |binary: &Lease, bias| MappedCode::Binary { binary: binary.clone(), bias: Bias(bias) };
        let mut old = AddressSpace::default();
        old.insert(mapping(&(10..50), code(&first, 1)));
        for (addresses, code, is_there) in [
            (20..30, code(&first, 1), true),
            (60..70, MappedCode::Jit, true),
            (20..30, MappedCode::Jit, false),
            (40..60, code(&first, 1), false),
            (10..50, code(&first, 2), false),
            (10..50, code(&second, 1), false),
        ] {
            let mut new = old.clone();
            new.insert(mapping(&addresses, code));
            assert_eq!(old.has_binaries_of(&new), is_there, "{addresses:?}");
        }
    }

    #[test]
    fn an_id_holds_no_lease_and_fits_no_changed_space() {
        let (binary, mut space) = (binary(), AddressSpace::default());
        let unleased = binary.unleased();
        space.insert(mapping(&(10..20), MappedCode::Binary { binary, bias: Bias(0) }));
        let id = space.id();
        assert!(space.clone().has_id(&id));
        space.insert(mapping(&(10..20), MappedCode::Jit));
        assert!(!space.has_id(&id) && !unleased.is_leased());
    }

    #[test]
    fn only_neighbouring_jit_code_merges() {
        assert_eq!(
            after(&[(0..10, 1), (10..20, 0), (30..40, 0), (20..30, 0), (12..14, 0), (50..60, 0)]),
            [(0..10, 1), (10..40, 0), (50..60, 0)]
        );
    }
}
