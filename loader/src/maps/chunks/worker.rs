//! The thread that compiles and loads chunks. It starts with those that unwind the most frames for
//! their cost.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, PoisonError};

use anyhow::{Context, Result};
use ehbpf_compiler::Artifact;
use ehbpf_compiler::chunk::{Chunk, ChunkPlan, PAGE_SHIFT};
use ehbpf_compiler::elf::Image;
use ehbpf_runtime::{Config, Map};
use foldhash::{HashMap, HashSet};

use super::LoaderShared;
use crate::binary::{BinaryContents, BinaryId, TargetBinary};
use crate::host::sys::bpf::program_info;
use crate::maps::Maps;
use crate::maps::programs;

/// Roughly how much of a table one chunk covers.
const TABLE_BYTES_PER_CHUNK: usize = 192 << 10;

/// The pages of one binary that sampled stacks have passed through.
pub struct Demand {
    source: Arc<ChunkSource>,
    /// How many frames were seen in each page that is not in `done_pages`.
    frames: HashMap<u64, u64>,
    /// The pages that need no more work: their chunk is loaded or has failed, or they have none.
    done_pages: HashSet<u64>,
}

/// What chunks are made from. It holds no lease, so the binary can be evicted meanwhile.
struct ChunkSource {
    id: BinaryId,
    path: PathBuf,
    /// The binary's offset in the directory.
    entry: usize,
    artifact: Arc<Artifact>,
    contents: Option<Arc<BinaryContents>>,
    /// The pages that each chunk covers.
    pages: OnceLock<Vec<Vec<Range<u64>>>>,
}

impl Demand {
    /// Returns an empty demand for a binary.
    pub fn new(binary: &TargetBinary, entry: usize, artifact: Arc<Artifact>) -> Self {
        let source = ChunkSource {
            id: binary.id,
            path: binary.path.clone(),
            entry,
            artifact,
            contents: binary.contents.clone(),
            pages: OnceLock::new(),
        };
        Self {
            source: Arc::new(source),
            frames: HashMap::default(),
            done_pages: HashSet::default(),
        }
    }

    /// Counts a frame in this page, and returns whether the page still needs its chunk.
    pub fn add(&mut self, page: u64) -> bool {
        let is_open = !self.done_pages.contains(&page);
        if is_open {
            *self.frames.entry(page).or_default() += 1;
        }
        is_open
    }

    /// Returns the waiting frames divided by the size of a chunk, which estimates the gain for the
    /// time that a load takes.
    fn priority(&self) -> f64 {
        let bytes = self.source.artifact.table().as_bytes().len().min(TABLE_BYTES_PER_CHUNK);
        self.frames.values().sum::<u64>() as f64 / bytes as f64
    }

    /// Returns the index of the chunk with the most frames, and marks its pages as done.
    fn take_hottest(&mut self, chunks: &[Vec<Range<u64>>]) -> Option<usize> {
        let frames = |pages: &[_]| {
            page_numbers(pages).filter_map(|page| self.frames.get(&page)).sum::<u64>()
        };
        let hottest = chunks.iter().enumerate().map(|(index, pages)| (frames(pages), index)).max();
        let Some((1.., index)) = hottest else {
            self.done_pages.extend(self.frames.drain().map(|(page, _)| page));
            return None;
        };
        self.done_pages.extend(page_numbers(&chunks[index]));
        self.frames.retain(|page, _| !self.done_pages.contains(page));
        Some(index)
    }
}

pub fn page_numbers(pages: &[Range<u64>]) -> impl Iterator<Item = u64> {
    pages.iter().flat_map(|pages| pages.start >> PAGE_SHIFT..pages.end >> PAGE_SHIFT)
}

impl ChunkSource {
    fn pages(&self) -> &[Vec<Range<u64>>] {
        self.pages.get_or_init(|| {
            if let Some(chunks) = self.artifact.chunks() {
                return chunks.iter().map(|chunk| chunk.pages().to_vec()).collect();
            }
            let image = match self.contents.as_deref() {
                Some(BinaryContents::File { file, .. }) => Image::open(file).ok(),
                _ => None,
            };
            ChunkPlan::new(self.artifact.table(), image.as_ref()).pages().to_vec()
        })
    }

    fn chunk(&self, index: usize) -> Result<Chunk> {
        Ok(match self.artifact.chunks() {
            Some(chunks) => chunks[index].clone(),
            None => {
                ChunkPlan::of_pages(self.artifact.table(), self.pages().to_vec()).compile(index)?
            }
        })
    }
}

/// Links a chunk with its driver and its maps, and loads it.
pub struct Linker {
    config: Config,
    maps: Vec<(Map, OwnedFd)>,
}

impl Linker {
    pub fn new(config: &Config, maps: &Maps) -> Result<Self> {
        // The array of tables is not held open, so that it is freed when a larger one replaces it.
        let used = Map::ALL.into_iter().filter(|&map| map != Map::Tables);
        let maps = used
            .map(|map| Ok((map, maps.descriptor(map).try_clone_to_owned()?)))
            .collect::<Result<_>>()?;
        Ok(Self { config: config.clone(), maps })
    }

    pub fn load(&self, chunk: &Chunk, ticket: u32) -> Result<OwnedFd> {
        let object = ehbpf_runtime::chunk(&self.config, chunk, ticket)?;
        let map = |name: &str| {
            self.maps.iter().find(|(map, _)| map.name() == name).map(|(_, map)| map.as_fd())
        };
        Ok(programs::load_object(&object, map)?.pop().context("a chunk has no program")?.descriptor)
    }
}

pub(super) fn run(shared: &LoaderShared, linker: &Linker) {
    for ticket in 1.. {
        let Some(source) = wait_for_demand(shared) else {
            return;
        };
        if let Err(error) = load_hottest(shared, linker, &source, ticket) {
            let warning = format!(
                "some frames of {} were unwound by its table: {error:#}",
                source.path.display()
            );
            shared.warnings.add(warning);
        }
    }
}

fn wait_for_demand(shared: &LoaderShared) -> Option<Arc<ChunkSource>> {
    let mut state = shared.lock();
    while !state.is_over {
        let open = state.demands.values().filter(|demand| !demand.frames.is_empty());
        if let Some(best) = open.max_by(|a, b| a.priority().total_cmp(&b.priority())) {
            return Some(best.source.clone());
        }
        state = shared.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
    }
    None
}

/// Compiles and installs a binary's hottest chunk. The lock is released during each slow step, so
/// the binary may be removed at any of them.
fn load_hottest(
    shared: &LoaderShared,
    linker: &Linker,
    source: &ChunkSource,
    ticket: u32,
) -> Result<()> {
    let pages = source.pages();
    let hottest =
        shared.lock().demands.get_mut(&source.id).and_then(|demand| demand.take_hottest(pages));
    let Some(index) = hottest else { return Ok(()) };
    let chunk = source.chunk(index)?;
    shared.lock().installed.require_room(&chunk)?;
    let program = linker.load(&chunk, ticket)?;
    let verified = program_info(program.as_fd()).ok().map(|info| info.verified_instructions);

    let state = &mut *shared.lock();
    let is_current = |demand: &Demand| std::ptr::eq(&*demand.source, source);
    if state.demands.get(&source.id).is_some_and(is_current) {
        state.installed.add(source.id, source.entry, &chunk, program.as_fd(), ticket)?;
        state.new.push(source.id);
    }
    state.costs.peak_bytes = state.costs.peak_bytes.max(state.installed.bytes());
    state.costs.verified_instructions = state.costs.verified_instructions.max(verified);
    Ok(())
}
