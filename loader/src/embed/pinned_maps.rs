//! Pins a follower's maps for other loaders, and tells their programs that the maps are being kept
//! up to date.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use ehbpf_runtime::Hook;
use ehbpf_runtime::embed::{MAPS, OPEN, WATCH, state_map, state_programs};

use super::follower::Follower;
use super::pins::Pins;
use crate::host::sys::bpf::{attach_raw_tracepoint, run_raw_tracepoint};
use crate::maps::programs::{self, LoadedProgram};
use crate::maps::{create_map, find};

/// The pinned maps. They count as filled for as long as both this value and the thread that made it
/// live.
pub struct PinnedMaps {
    pub follower: Follower,
    pins: Pins,
    programs: Vec<LoadedProgram>,
    _watch: OwnedFd,
}

impl PinnedMaps {
    pub fn new(follower: Follower, mut pins: Pins) -> Result<Self> {
        let (unwinder, definition) = (follower.unwinder(), state_map());
        let state = create_map(&definition)?;
        let state: BorrowedFd<'_> = state.fd().as_fd();
        let programs = programs::load(&state_programs(unwinder.config()), |_| Some(state))?;
        let _watch = attach_raw_tracepoint(find(&programs, WATCH), Hook::Exit.tracepoint())
            .context("can't attach to the tracepoint of exits")?;
        for map in MAPS {
            pins.pin(map.name(), unwinder.map(map))?;
        }
        pins.pin(&definition.name, state)?;
        let pinned_maps = Self { follower, pins, programs, _watch };
        pinned_maps.set_filled(true).context("can't run a BPF program")?;
        Ok(pinned_maps)
    }

    pub fn pin_directory(&self) -> &Path {
        self.pins.directory()
    }

    fn set_filled(&self, is_filled: bool) -> std::io::Result<u32> {
        run_raw_tracepoint(find(&self.programs, OPEN), &[is_filled.into()])
    }
}

impl Drop for PinnedMaps {
    /// Marks the maps as no longer filled. This must come before the hooks are detached, or a
    /// program could take a frame from a mapping that has been replaced.
    fn drop(&mut self) {
        // The program has run before, and there is no remedy if it fails now.
        let _ = self.set_filled(false);
    }
}
