//! The initial sizes of the BPF maps.

use anyhow::{Result, ensure};
use ehbpf_elf::PAGE_SIZES;
use ehbpf_runtime::{Config, MapSizes};

const MIB: u32 = 1 << 20;

/// The least that [`fit`] shrinks the maps to. A ring this small holds one snapshot of a shallow
/// stack.
const SMALLEST: MapSizes = MapSizes {
    processes: 256,
    directory_bytes: 64 << 10,
    tables_bytes: 128 << 10,
    count_slots: 1024,
    ring_bytes: 128 << 10,
    blocks: 1024,
    chunks: 16,
    specs: 1,
};

const _: () = assert!(suits_any_page(SMALLEST.ring_bytes as usize));

/// Returns whether this size is valid for a BPF or perf ring buffer with any page size.
pub const fn suits_any_page(ring_bytes: usize) -> bool {
    ring_bytes.is_power_of_two() && ring_bytes as u64 >= PAGE_SIZES[PAGE_SIZES.len() - 1]
}

/// How many chunks the `code` engine has room for.
pub const CHUNKS: u32 = 512;

/// How many argument specs there is room for in a recording with probes.
pub const SPECS: u32 = 1024;

/// The ring's size in a recording with probes. A probe can be hit thousands of times while a newly
/// loaded library is being compiled, and each hit is then a snapshot.
pub const PROBE_RING_BYTES: u32 = 32 * MIB;

/// Returns the sizes for a command, or for a few processes.
pub fn usual(cpus: u32) -> MapSizes {
    scaled(cpus, 1)
}

pub fn system_wide(cpus: u32) -> MapSizes {
    scaled(cpus, 4)
}

/// Returns the sizes for `scale` times the usual load. Creating a map costs about a millisecond a
/// MiB, so the tables start small and grow on demand.
fn scaled(cpus: u32, scale: u32) -> MapSizes {
    MapSizes {
        processes: 8192 * scale,
        directory_bytes: 2 * MIB * scale,
        tables_bytes: 4 * MIB,
        count_slots: 32_768 * scale,
        // Each CPU may send snapshots while we wait to be scheduled.
        ring_bytes: (cpus.next_power_of_two() * MIB).clamp(8 * MIB, 16 * MIB * scale),
        blocks: 1 << 21,
        chunks: 0,
        specs: 1,
    }
}

/// Returns smaller sizes for a continuous recording, whose rate is low and whose counts are taken
/// often.
pub fn continuous(usual: MapSizes) -> MapSizes {
    MapSizes { count_slots: usual.count_slots / 4, ring_bytes: usual.ring_bytes / 4, ..usual }
}

/// Halves the maps until they take at most half of `ceiling`, which leaves the rest for tables to
/// grow into.
pub fn fit(config: &mut Config, ceiling: u64) -> Result<()> {
    while config.map_bytes() > ceiling / 2 {
        let (sizes, halve) = (config.sizes, |size: u32, smallest| (size / 2).max(smallest));
        config.sizes = MapSizes {
            processes: halve(sizes.processes, SMALLEST.processes),
            directory_bytes: halve(sizes.directory_bytes, SMALLEST.directory_bytes),
            tables_bytes: halve(sizes.tables_bytes, SMALLEST.tables_bytes),
            count_slots: halve(sizes.count_slots, SMALLEST.count_slots),
            ring_bytes: halve(sizes.ring_bytes, SMALLEST.ring_bytes),
            blocks: halve(sizes.blocks, SMALLEST.blocks),
            chunks: halve(sizes.chunks, SMALLEST.chunks).min(sizes.chunks),
            specs: sizes.specs,
        };
        if config.sizes == sizes {
            break;
        }
    }
    let least = config.map_bytes().div_ceil(1 << 10);
    ensure!(
        config.map_bytes() <= ceiling,
        "--max-map-memory is too small for {} CPUs and this --max-depth; give at least {least}K",
        config.cpus
    );
    Ok(())
}
