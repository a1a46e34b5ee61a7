//! The entry points of the allocators that are known, and what their arguments mean.

use std::collections::BTreeSet;

use ehbpf_runtime::layout::{Action, AllocatorSignature, ResultKind};

const NONE: AllocatorSignature = AllocatorSignature {
    action: Action::Return,
    outcome: ResultKind::Address,
    size: 0,
    count: 0,
    old: 0,
    place: 0,
    heap: 0,
    flags: 0,
};

// Each signature is named for its leading arguments. Later ones, such as an alignment, don't
// matter.
const SIZE: AllocatorSignature = AllocatorSignature { action: Action::Allocate, size: 1, ..NONE };
const COUNT_SIZE: AllocatorSignature = AllocatorSignature { count: 1, size: 2, ..SIZE };
const ALIGNMENT_SIZE: AllocatorSignature = AllocatorSignature { size: 2, ..SIZE };
const OLD_SIZE: AllocatorSignature = AllocatorSignature { old: 1, size: 2, ..SIZE };
const OLD_COUNT_SIZE: AllocatorSignature = AllocatorSignature { old: 1, count: 2, size: 3, ..SIZE };
const PLACE_ALIGNMENT_SIZE: AllocatorSignature =
    AllocatorSignature { outcome: ResultKind::Status, place: 1, size: 3, ..SIZE };
const TEXT: AllocatorSignature = AllocatorSignature { outcome: ResultKind::Text, size: 0, ..SIZE };
const OLD: AllocatorSignature = AllocatorSignature { action: Action::Free, old: 1, ..NONE };

const fn throwing(signature: AllocatorSignature) -> AllocatorSignature {
    AllocatorSignature { flags: AllocatorSignature::MAY_THROW, ..signature }
}

/// Each signature with its functions' names, which are separated by spaces and lack their family's
/// prefix.
type SignatureTable = &'static [(AllocatorSignature, &'static str)];

/// The C library's functions, which every family may have.
const STANDARD: SignatureTable = &[
    (SIZE, "malloc valloc pvalloc"),
    (COUNT_SIZE, "calloc"),
    (ALIGNMENT_SIZE, "aligned_alloc memalign _aligned_malloc"),
    (PLACE_ALIGNMENT_SIZE, "posix_memalign __posix_memalign"),
    (OLD_SIZE, "realloc"),
    (AllocatorSignature { flags: AllocatorSignature::FREES_ON_FAILURE, ..OLD_SIZE }, "reallocf"),
    (OLD_COUNT_SIZE, "reallocarray"),
    (AllocatorSignature { outcome: ResultKind::Status, ..OLD_COUNT_SIZE }, "reallocarr"),
    (OLD, "free cfree vfree free_sized free_aligned_sized"),
];

const JEMALLOC: SignatureTable = &[
    (AllocatorSignature { heap: 2, flags: AllocatorSignature::HAS_ARENA, ..SIZE }, "mallocx"),
    (AllocatorSignature { heap: 3, flags: AllocatorSignature::HAS_ARENA, ..OLD_SIZE }, "rallocx"),
    (AllocatorSignature { outcome: ResultKind::Size, count: 3, ..OLD_SIZE }, "xallocx"),
    (OLD, "dallocx sdallocx sdallocx_noflags"),
    (AllocatorSignature { action: Action::ControlArena, heap: 1, ..NONE }, "mallctl"),
];

const TCMALLOC: SignatureTable = &[
    (SIZE, "malloc_skip_new_handler new_nothrow newarray_nothrow"),
    (SIZE, "new_aligned_nothrow newarray_aligned_nothrow"),
    (throwing(SIZE), "new newarray new_aligned newarray_aligned"),
    (OLD, "delete delete_sized delete_nothrow delete_aligned delete_sized_aligned"),
    (OLD, "deletearray deletearray_sized deletearray_nothrow deletearray_aligned"),
    (OLD, "deletearray_sized_aligned delete_aligned_nothrow deletearray_aligned_nothrow"),
];

/// mimalloc's functions. Each that allocates may also have a `heap_` variant, whose first argument
/// is a heap.
const MIMALLOC: SignatureTable = &[
    (SIZE, "zalloc malloc_small zalloc_small new_nothrow new_aligned_nothrow"),
    (SIZE, "malloc_aligned malloc_aligned_at zalloc_aligned zalloc_aligned_at"),
    (SIZE, "umalloc umalloc_small uzalloc_small umalloc_aligned uzalloc_aligned"),
    (throwing(SIZE), "new new_aligned alloc_new"),
    (COUNT_SIZE, "mallocn calloc_aligned calloc_aligned_at ucalloc"),
    (throwing(COUNT_SIZE), "new_n alloc_new_n"),
    (OLD_SIZE, "expand _expand rezalloc urealloc realloc_aligned realloc_aligned_at"),
    (OLD_SIZE, "rezalloc_aligned rezalloc_aligned_at"),
    (throwing(OLD_SIZE), "new_realloc"),
    (OLD_COUNT_SIZE, "reallocn recalloc recalloc_aligned recalloc_aligned_at"),
    (OLD_COUNT_SIZE, "aligned_recalloc aligned_offset_recalloc"),
    (throwing(OLD_COUNT_SIZE), "new_reallocn"),
    (TEXT, "strdup strndup mbsdup"),
    (AllocatorSignature { place: 2, ..TEXT }, "realpath"),
    (OLD, "free_size free_size_aligned free_aligned free_small ufree"),
    (AllocatorSignature { action: Action::SetDefaultHeap, heap: 1, ..NONE }, "heap_set_default"),
    (AllocatorSignature { action: Action::DeleteHeap, heap: 1, ..NONE }, "heap_delete"),
    (AllocatorSignature { action: Action::DestroyHeap, heap: 1, ..NONE }, "heap_destroy"),
];

const SANITIZER: SignatureTable = &[(TEXT, "strdup strndup __strdup __strndup")];

/// jemalloc's usual prefixes. It may be built with any other, which is found from the names of its
/// own entry points.
const JEMALLOC_PREFIXES: [&str; 3] = ["", "je_", "_rjem_"];
/// The entry points that reveal jemalloc's prefix. `sdallocx` comes first, since it ends in
/// `dallocx`.
const JEMALLOC_ENDINGS: [&str; 3] = ["sdallocx", "dallocx", "mallocx"];

/// Returns the allocator entry points in a file. `names` is all of its functions, and `address`
/// returns where one is.
///
/// A family counts only if the file has both an allocating and a freeing function of it: anybody
/// may name a function `mi_new`, and a lone `malloc` is only a wrapper.
pub fn entry_points<'a>(
    names: impl Iterator<Item = &'a str>,
    address: impl Fn(&str) -> Option<u64>,
) -> Vec<(String, AllocatorSignature)> {
    let has = |name: &str| address(name).is_some();
    let family = |mut functions: Vec<(String, AllocatorSignature)>| {
        functions.retain(|(name, _)| has(name));
        let can = |action| functions.iter().any(|(_, signature)| signature.action == action);
        if can(Action::Allocate) && can(Action::Free) { functions } else { Vec::new() }
    };
    let prefix = |name: &'a str| JEMALLOC_ENDINGS.iter().find_map(|end| name.strip_suffix(end));
    let prefixes: BTreeSet<&str> = names.filter_map(prefix).chain(JEMALLOC_PREFIXES).collect();

    let mut found = family(mimalloc());
    let mimalloc_functions = found.len();
    found.extend(family(expand("tc_", &[STANDARD, TCMALLOC])));
    for prefix in prefixes {
        found.extend(family(expand(prefix, &[STANDARD, JEMALLOC])));
    }
    found.extend(family(expand("__libc_", &[STANDARD])));
    // A sanitizer's `strdup` takes memory from its allocator without calling `malloc`.
    if !found.is_empty() && has("__sanitizer_get_allocated_size") {
        found.extend(expand("", &[SANITIZER]).into_iter().filter(|(name, _)| has(name)));
    }

    // With the C library's own allocator, the C++ library's `new` only calls `malloc`.
    let is_c_library = ["_int_malloc", "__libc_malloc_impl"].into_iter().any(has);
    if !found.is_empty() && !is_c_library {
        found.extend(operators().into_iter().filter(|(name, _)| has(name)));
    }
    let is_all_mimalloc = address("free").is_some() && address("free") == address("mi_free");
    let of_mimalloc = if is_all_mimalloc { found.len() } else { mimalloc_functions };
    if has("mi_heap_set_default") {
        for (_, signature) in &mut found[..of_mimalloc] {
            signature.flags |= AllocatorSignature::HAS_DEFAULT_HEAP;
        }
    }
    found
}

fn expand(prefix: &str, tables: &[SignatureTable]) -> Vec<(String, AllocatorSignature)> {
    let named = |&(signature, names): &(AllocatorSignature, &'static str)| {
        names.split(' ').map(move |name| (format!("{prefix}{name}"), signature))
    };
    tables.iter().copied().flatten().flat_map(named).collect()
}

fn mimalloc() -> Vec<(String, AllocatorSignature)> {
    let mut twins = expand("mi_heap_", &[STANDARD, MIMALLOC]);
    twins.retain(|(_, signature)| signature.action == Action::Allocate);
    for (_, signature) in &mut twins {
        let AllocatorSignature { size, count, old, place, .. } = signature;
        [size, count, old, place].into_iter().for_each(|number| *number += u8::from(*number > 0));
        signature.heap = 1;
    }
    [expand("mi_", &[STANDARD, MIMALLOC]), twins].concat()
}

/// Returns C++'s `new` and `delete` operators, for objects and for arrays, in each overload.
fn operators() -> Vec<(String, AllocatorSignature)> {
    const NOTHROW: &str = "RKSt9nothrow_t";
    let mut functions = Vec::new();
    for alignment in ["", "St11align_val_t"] {
        for (nothrow, new) in [("", throwing(SIZE)), (NOTHROW, SIZE)] {
            // tcmalloc takes a hint of how often the block will be used.
            for hint in ["", "12__hot_cold_t", "N8tcmalloc10hot_cold_tE"] {
                let named = |operator| (format!("{operator}{alignment}{nothrow}{hint}"), new);
                functions.extend(["_Znwm", "_Znam"].map(named));
            }
            let named = |operator| (format!("{operator}{alignment}{nothrow}"), OLD);
            functions.extend(["_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm"].map(named));
        }
    }
    for ending in ["", "_aligned", "_hot_cold", "_aligned_hot_cold"] {
        functions.push((format!("__size_returning_new{ending}"), throwing(SIZE)));
    }
    functions
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(names: &str) -> Vec<(String, AllocatorSignature)> {
        let address = |name: &str| names.split(' ').position(|own| own == name).map(|at| at as u64);
        entry_points(names.split(' '), address)
    }

    fn names_found(names: &str) -> String {
        Vec::from_iter(found(names).into_iter().map(|(name, _)| name)).join(" ")
    }

    #[test]
    fn jemalloc_may_have_any_prefix() {
        assert_eq!(names_found("db_sdallocx db_malloc xmalloc xfree"), "db_malloc db_sdallocx");
    }

    #[test]
    fn only_a_sanitizers_strdup_is_an_entry_point() {
        assert_eq!(names_found("malloc free strdup"), "malloc free");
        let sanitizer = "malloc free strdup __sanitizer_get_allocated_size";
        assert_eq!(names_found(sanitizer), "malloc free strdup");
    }

    #[test]
    fn half_a_family_is_no_allocator() {
        assert_eq!(names_found("mi_new mi_open malloc _Znwm _ZdlPv"), "");
    }

    #[test]
    fn new_is_left_to_the_c_librarys_own_malloc() {
        assert_eq!(names_found("malloc free _Znwm _int_malloc"), "malloc free");
        assert_eq!(names_found("malloc free _Znwm _ZnwmPv"), "malloc free _Znwm");
    }

    #[test]
    fn a_heap_moves_the_other_arguments_on() {
        let signature = AllocatorSignature { heap: 1, old: 2, count: 3, size: 4, ..SIZE };
        assert!(
            found("mi_free mi_heap_recalloc").contains(&("mi_heap_recalloc".into(), signature))
        );
    }
}
