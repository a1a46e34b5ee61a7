//! The weights that BPF has not yet credited to their stacks when a recording ends: unfinished
//! waits and unfreed blocks.

use std::ops::Range;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use ehbpf_runtime::Map;
use ehbpf_runtime::layout::{BlockKey, Blocked, HeapBlock};
use foldhash::HashSet;
use zerocopy::transmute;

use super::{Maps, Waits};

/// Returns pairs of a stack's hash and a weight. The weight is the microseconds of a wait that is
/// unfinished at the end of `recording`, or the size of a block that hasn't been freed.
pub fn read(maps: &Maps, recording: Range<u64>) -> Result<Vec<(u64, u64)>> {
    let waits = Waits::new(maps)?;
    let blocks: HashMap<MapData, [u8; size_of::<BlockKey>()], [u8; size_of::<HeapBlock>()]> =
        maps.typed(Map::Blocks)?;
    let times = waits.all().map(|wait| {
        let Blocked { hash, since } = wait?;
        Ok((hash, (recording.end / 1000).saturating_sub(since.max(recording.start / 1000))))
    });
    let heaps: HashMap<MapData, [u8; size_of::<BlockKey>()], u64> = maps.typed(Map::Heaps)?;
    let heaps = heaps.iter().map(|entry| Ok(entry?.1)).collect::<Result<HashSet<u64>>>()?;
    let sizes = blocks.iter().map(|entry| {
        let HeapBlock { hash, size, heap } = transmute!(entry?.1);
        Ok((hash, if heap == 0 || heaps.contains(&heap) { size } else { 0 }))
    });
    times.chain(sizes).collect()
}
