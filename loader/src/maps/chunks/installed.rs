//! The chunks that are loaded in the kernel: their slots in the program array, and the routes from
//! pages of code to those slots.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use ehbpf_compiler::chunk::Chunk;
use ehbpf_runtime::layout::{Route, RouteKey};
use ehbpf_runtime::{Config, Map, WALKER_SLOT};
use zerocopy::transmute;

use super::worker::page_numbers;
use crate::binary::BinaryId;
use crate::host::sys::bpf::set_slot;
use crate::maps::Maps;

/// The estimated memory for each instruction. The kernel keeps two copies of it, plus its machine
/// code.
const BYTES_PER_INSTRUCTION: u64 = 24;
/// The estimated fixed memory for each chunk: its driver, and the rounding of each function up to
/// whole pages.
const BYTES_PER_CHUNK: u64 = 128 << 10;
const NO_ROOM: &str = "there is no room for more chunks; raise --max-map-memory";

type RouteKeyBytes = [u8; size_of::<RouteKey>()];

pub struct Installed {
    programs: OwnedFd,
    routes: HashMap<MapData, RouteKeyBytes, [u8; size_of::<Route>()]>,
    free_slots: Vec<u32>,
    chunks: Vec<InstalledChunk>,
    allowance: u64,
}

struct InstalledChunk {
    binary: BinaryId,
    slot: u32,
    routes: Vec<RouteKeyBytes>,
    bytes: u64,
}

fn bytes(chunk: &Chunk) -> u64 {
    BYTES_PER_CHUNK + BYTES_PER_INSTRUCTION * chunk.instructions() as u64
}

impl Installed {
    pub fn new(config: &Config, maps: &Maps, allowance: u64) -> Result<Self> {
        Ok(Self {
            programs: maps.descriptor(Map::Programs).try_clone_to_owned()?,
            routes: maps.typed(Map::Routes)?,
            free_slots: (0..=config.sizes.chunks)
                .rev()
                .filter(|&slot| slot != WALKER_SLOT)
                .collect(),
            chunks: Vec::new(),
            allowance,
        })
    }

    pub fn bytes(&self) -> u64 {
        self.chunks.iter().map(|installed| installed.bytes).sum()
    }

    pub fn require_room(&self, chunk: &Chunk) -> Result<()> {
        ensure!(
            !self.free_slots.is_empty() && self.bytes() + bytes(chunk) <= self.allowance,
            NO_ROOM
        );
        Ok(())
    }

    /// Installs a loaded chunk, and routes its pages to it. `entry` is the binary's offset in the
    /// directory, and `ticket` is the number that `program` was linked with.
    pub fn add(
        &mut self,
        binary: BinaryId,
        entry: usize,
        chunk: &Chunk,
        program: BorrowedFd<'_>,
        ticket: u32,
    ) -> Result<()> {
        let slot = *self.free_slots.last().context(NO_ROOM)?;
        set_slot(self.programs.as_fd(), slot, Some(program)).context("can't install a chunk")?;
        self.free_slots.pop();
        let key = |page| transmute!(RouteKey { binary: entry as u64, page });
        let routes: Vec<RouteKeyBytes> = page_numbers(chunk.pages()).map(key).collect();
        let route: [u8; size_of::<Route>()] = transmute!(Route { slot, ticket });
        // If a route can't be added, the table walker still unwinds that page.
        let added = routes.iter().try_for_each(|key| self.routes.insert(key, route, 0));
        self.chunks.push(InstalledChunk { binary, slot, routes, bytes: bytes(chunk) });
        added.ok().context(NO_ROOM)
    }

    pub fn remove(&mut self, binary: BinaryId) {
        for installed in self.chunks.extract_if(.., |installed| installed.binary == binary) {
            // These fail only for a route that was never added.
            installed.routes.iter().for_each(|key| drop(self.routes.remove(key)));
            let _ = set_slot(self.programs.as_fd(), installed.slot, None);
            self.free_slots.push(installed.slot);
        }
    }
}
