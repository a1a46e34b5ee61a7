//! Finds the instructions of one file that `--leaks` probes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use ehbpf_compiler::Arch;
use ehbpf_compiler::elf::Headers;
use ehbpf_elf::{ElfAddress, FileOffset};
use ehbpf_runtime::layout::{Action, AllocatorSignature};
use ehbpf_symbolize::{Symbol, SymbolKind};

use super::signatures::entry_points;
use crate::binary::libraries::Needs;
use crate::probe::exits::{self, FollowedFunction, TailCallSite};
use crate::probe::functions::Functions;
use crate::probe::{ProbedFile, TargetFiles};

/// The dynamic loaders of glibc and musl call this for a debugger, before any new code has run.
const LOADER_HOOK: &str = "_dl_debug_state";
/// The functions at which a thread is held, because new code is about to run.
const HOLDS: [(&str, Action); 6] = [
    (LOADER_HOOK, Action::Load),
    ("execve", Action::Exec),
    ("execveat", Action::ExecAt),
    ("fexecve", Action::ExecDescriptor),
    ("syscall.Exec", Action::GoExec),
    ("syscall.forkExec", Action::GoExec),
];
/// `calloc` often ends by tail-calling one of these, which return their first argument. The jump is
/// probed instead of their returns, which would trap on each of the program's own calls too.
const MEMORY_FUNCTIONS: [&str; 3] = ["memset", "memcpy", "memmove"];
/// Each allocator's name, a string that it always contains, and a function that it always has.
const FINGERPRINTS: [(&str, &str, &str); 3] = [
    ("jemalloc", "<jemalloc>: ", "sdallocx"),
    ("tcmalloc", "src/tcmalloc.cc", "tc_free"),
    ("mimalloc", "mimalloc: error: ", "mi_free"),
];
/// How much of a stripped program is searched for those strings.
const MAX_SEARCHED_BYTES: u64 = 1 << 30;
const PIECE_BYTES: u64 = 1 << 20;

const REMEDY: &str = "give its symbols with --debug-dir";

#[derive(Clone)]
pub struct AllocatorSite {
    /// The file that the instruction is in. A call may return in another file than the one that it
    /// began in.
    pub file: Arc<ProbedFile>,
    pub offset: FileOffset,
    pub signature: AllocatorSignature,
}

/// What `--leaks` has found in one file.
#[derive(Clone, Default)]
pub struct FileAnalysis {
    pub sites: Vec<AllocatorSite>,
    /// Why an allocator in the file can't be probed, if one can't.
    pub blind_spot: Option<String>,
    pub is_program: bool,
}

impl FileAnalysis {
    pub fn of(file: &Arc<ProbedFile>, target_files: &TargetFiles) -> Self {
        let failed = |error| Self { blind_spot: Some(format!("{error:#}")), ..Self::default() };
        analyze(file, target_files).unwrap_or_else(failed)
    }

    pub fn has(&self, action: Action) -> bool {
        self.sites.iter().any(|site| site.signature.action == action)
    }
}

fn analyze(file: &Arc<ProbedFile>, target_files: &TargetFiles) -> Result<FileAnalysis> {
    if file.arch != Arch::HOST {
        return Ok(FileAnalysis::default());
    }
    let (headers, symbols) =
        (Headers::read(&file.file)?, file.binary.symbols(&target_files.options));
    let by_name = functions_by_name(&symbols);
    let address = |name: &str| Some(by_name.get(name)?.first()?.address);
    let mut wanted = entry_points(by_name.keys().copied(), address);
    let is_program = address("_start") == Some(headers.entry) || file.binary.is_go();
    let is_static = headers.interpreter.is_none()
        && file.file.try_clone().ok().and_then(Needs::read).is_some_and(|it| it.names.is_empty());
    let blind_spot = if is_program {
        None
    } else if is_static && by_name.is_empty() && file.binary.is_code(headers.entry) {
        Some(format!("found no malloc in this static and stripped program; {REMEDY}"))
    } else {
        let hidden = headers.interpreter.and_then(|_| hidden_allocator(file, &headers, &by_name));
        hidden.map(|name| format!("it has {name} built in, and is stripped; {REMEDY}"))
    };
    // Before glibc 2.32, the dynamic loader has a minimal `malloc` of its own, which it uses until
    // the C library is loaded.
    let is_only_loader =
        address(LOADER_HOOK).is_some() && address("execve").or(address("main")).is_none();
    // A stripped program may export its `malloc`, but not every function that frees those blocks.
    if is_only_loader || blind_spot.is_some() {
        wanted.clear();
    }

    let start =
        (!wanted.is_empty() && is_program && is_static).then_some(("_start", Action::Start));
    for (name, action) in HOLDS.into_iter().chain(start) {
        let signature = AllocatorSignature { action, ..AllocatorSignature::default() };
        wanted.extend(address(name).map(|_| (name.to_owned(), signature)));
    }
    if wanted.is_empty() {
        return Ok(FileAnalysis { sites: Vec::new(), blind_spot, is_program });
    }

    let mut functions = Functions::read(file, &target_files.options);
    let mut starts = BTreeMap::new();
    for (name, signature) in &wanted {
        for symbol in &by_name[name.as_str()] {
            let addresses = match symbol.kind {
                SymbolKind::Indirect => functions.implementations(symbol.address),
                _ => BTreeSet::from([symbol.address]),
            };
            for address in addresses {
                // A function may throw if any one of its aliases may.
                let (_, known) = starts.entry(address).or_insert((name, *signature));
                known.flags |= signature.flags & AllocatorSignature::MAY_THROW;
            }
        }
    }
    let allocating =
        starts.iter().filter(|(_, (_, signature))| signature.action == Action::Allocate);
    let allocating: Vec<u64> = allocating.map(|(&start, _)| start).collect();
    let (returns, unsure) = returns(file, &allocating, target_files)?;

    let mut sites = Vec::new();
    for (start, (name, mut signature)) in starts {
        let entry = functions.probe_address(start);
        // With only some of an allocator's functions probed, blocks would seem never to be freed.
        let entry = entry.with_context(|| format!("the kernel can't probe the start of {name}"))?;
        if unsure.contains(&start) {
            signature.flags |= AllocatorSignature::MAY_RETURN_UNSEEN;
        }
        sites.push(AllocatorSite {
            file: file.clone(),
            offset: file.offset(ElfAddress(entry))?,
            signature,
        });
    }
    sites.extend(returns);
    Ok(FileAnalysis { sites, blind_spot, is_program })
}

fn functions_by_name(symbols: &[Symbol]) -> HashMap<&str, Vec<&Symbol>> {
    let mut by_name: HashMap<&str, Vec<&Symbol>> = HashMap::new();
    for symbol in symbols.iter().filter(|symbol| symbol.kind != SymbolKind::Data) {
        // Link-time optimization renames the functions that it makes local.
        let endings = ["@", ".llvm.", ".lto_priv."];
        let end = endings.iter().filter_map(|ending| symbol.name.find(ending)).min();
        by_name.entry(&symbol.name[..end.unwrap_or(symbol.name.len())]).or_default().push(symbol);
    }
    by_name
}

/// Returns the sites at which calls of these functions end, and the functions whose calls may also
/// end unseen.
fn returns(
    file: &Arc<ProbedFile>,
    starts: &[u64],
    target_files: &TargetFiles,
) -> Result<(Vec<AllocatorSite>, BTreeSet<u64>)> {
    let (mut sites, mut unsure) = (Vec::new(), BTreeSet::new());
    if starts.is_empty() {
        return Ok((sites, unsure));
    }
    let functions = exits::follow(file, starts, target_files)?;
    let is_memory_function = memory_functions(&functions, starts.len(), target_files);
    let filling_jump = |call: &TailCallSite| {
        let fills =
            call.otherwise.is_none() && call.callees.iter().all(|&at| is_memory_function[at]);
        call.jump.filter(|_| fills)
    };
    let mut is_probed = vec![false; functions.len()];
    for (first, &start) in starts.iter().enumerate() {
        let (mut pending, mut reached) = (vec![first], BTreeSet::from([first]));
        while let Some(index) = pending.pop() {
            let FollowedFunction { file, returns, tail_calls, has_unseen_exit, .. } =
                &functions[index];
            unsure.extend(has_unseen_exit.then_some(start));
            let followed = tail_calls.iter().filter(|call| filling_jump(call).is_none());
            let callees = followed.flat_map(|call| call.callees.iter().copied());
            pending.extend(callees.filter(|&callee| reached.insert(callee)));
            if std::mem::replace(&mut is_probed[index], true) {
                continue;
            }
            let jumps = tail_calls.iter().filter_map(filling_jump).map(|jump| (jump, 1));
            for (address, place) in returns.iter().map(|&address| (address, 0)).chain(jumps) {
                let signature = AllocatorSignature { place, ..AllocatorSignature::default() };
                sites.push(AllocatorSite {
                    file: file.clone(),
                    offset: file.offset(ElfAddress(address))?,
                    signature,
                });
            }
        }
    }
    Ok((sites, unsure))
}

/// Returns whether each function is one of [`MEMORY_FUNCTIONS`]. The first `asked` functions never
/// count as one.
fn memory_functions(
    functions: &[FollowedFunction],
    asked: usize,
    target_files: &TargetFiles,
) -> Vec<bool> {
    let mut by_file = HashMap::new();
    let mut is_memory_function = |function: &FollowedFunction| {
        let starts = by_file.entry(Arc::as_ptr(&function.file)).or_insert_with(|| {
            let mut functions = Functions::read(&function.file, &target_files.options);
            let starts =
                MEMORY_FUNCTIONS.iter().flat_map(|name| functions.starts(name).unwrap_or_default());
            BTreeSet::from_iter(starts)
        });
        starts.contains(&function.start)
    };
    let numbered = functions.iter().enumerate();
    numbered.map(|(index, function)| index >= asked && is_memory_function(function)).collect()
}

/// Returns the name of an allocator whose strings are in a stripped program, but whose symbols are
/// not.
fn hidden_allocator(
    file: &ProbedFile,
    headers: &Headers,
    by_name: &HashMap<&str, Vec<&Symbol>>,
) -> Option<&'static str> {
    let mut unnamed = FINGERPRINTS.to_vec();
    unnamed.retain(|(_, _, function)| !by_name.keys().any(|name| name.ends_with(function)));
    let overlap = FINGERPRINTS.iter().map(|(_, text, _)| text.len()).max()?;
    let end = headers.segments.iter().map(|segment| segment.offsets().end).max()?;
    let mut piece = vec![0; PIECE_BYTES as usize + overlap];
    for offset in (0..end.min(MAX_SEARCHED_BYTES)).step_by(PIECE_BYTES as usize) {
        let length = file.file.read_at(&mut piece, offset).ok().filter(|&length| length > 0)?;
        let has = |text: &str| memchr::memmem::find(&piece[..length], text.as_bytes()).is_some();
        if let Some((name, ..)) = unnamed.iter().find(|(_, text, _)| has(text)) {
            return Some(name);
        }
    }
    None
}
