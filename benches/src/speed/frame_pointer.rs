//! The baseline: the usual frame-pointer profiler, as bcc's `profile` is. It gets an id for each of
//! the two stacks from `bpf_get_stackid`, and increments a counter in a hash map.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData};
use ehbpf::host::sys::bpf::{ProgramInfo, program_info};
use ehbpf::host::sys::perf::{Idle, PerfEvent};
use ehbpf::maps::{create_map, programs};
use ehbpf_ir::{Field, Helper, MapDef, MapType, Module, ProgramType};

const USER_STACK: u32 = 1 << 8;
/// The most frames that `bpf_get_stackid` returns.
pub const MAX_FRAMES: u32 = 127;
const STACKS: u32 = 16_384;
/// The pid and the two stacks' ids, padded to a word, and the thread's name.
const KEY_BYTES: u32 = 32;
/// The target runs in this group, which no other process has. That tells its descendants from other
/// processes as cheaply as a pid would tell one process.
const TARGET_GROUP: u32 = 0x7eb9_f000;

/// Generates the baseline profiler. At a perf event it returns at once outside the target, and takes
/// the kernel's stack too.
pub fn profiler(program_type: ProgramType) -> Module {
    let module = Module::new();
    let stacks = module.map(MapDef::new("stacks", MapType::StackTrace, 4, 8 * MAX_FRAMES, STACKS));
    let counts = module.map(MapDef::new("counts", MapType::Hash, KEY_BYTES, 8, 2 * STACKS));
    module.program("frame_pointers", program_type, |b, context| {
        let (key, one) = (b.slot(KEY_BYTES as usize), b.slot(8));
        key.zero(KEY_BYTES as usize);
        if program_type == ProgramType::PerfEvent {
            b.ret_if((b.call(Helper::GetCurrentUidGid, ()) >> 32).ne(TARGET_GROUP), 0);
            key.store32(8, b.call(Helper::GetStackid, (context, stacks, 0)));
        }
        key.store32(0, b.call(Helper::GetCurrentPidTgid, ()) >> 32);
        key.store32(4, b.call(Helper::GetStackid, (context, stacks, USER_STACK)));
        b.call(Helper::GetCurrentComm, (key + 16, 16));
        let count = b.lookup(counts, key);
        b.if_(!count.is_null(), || {
            count.atomic_add(Field::new(0, 8), 1);
            b.ret(0);
        });
        one.store64(0, 1);
        b.call(Helper::MapUpdateElem, (counts, key, one, 0));
        b.ret(0);
    });
    module
}

/// A module's only program, loaded into the kernel.
pub struct Loaded {
    pub program: OwnedFd,
    maps: Vec<(String, MapData)>,
}

impl Loaded {
    pub fn new(module: &Module) -> Result<Self> {
        let maps = module
            .maps()
            .values()
            .map(|map| Ok((map.name.clone(), create_map(map)?)))
            .collect::<Result<Vec<_>>>()?;
        let descriptor =
            |name: &str| maps.iter().find(|map| map.0 == name).map(|map| map.1.fd().as_fd());
        let program = programs::load(module, descriptor)?.pop().context("no program")?;
        Ok(Self { program: program.descriptor, maps })
    }

    /// Runs a command that the program is attached to, and returns the program's statistics.
    pub fn run(&self, command: &[String]) -> Result<ProgramInfo> {
        let status =
            Command::new(&command[0]).args(&command[1..]).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "{command:?} failed");
        let info = program_info(self.program.as_fd())?;
        ensure!(info.runs > 0, "the baseline never ran");
        Ok(info)
    }
}

/// Profiles a command and its descendants with per-CPU clocks, as ehbpf does. Returns the BPF time per
/// sample, in nanoseconds.
pub fn time_per_sample(command: &[String], frequency: u64, directory: &Path) -> Result<f64> {
    let Loaded { program, mut maps } = Loaded::new(&profiler(ProgramType::PerfEvent))?;
    let mut clocks = Vec::new();
    for cpu in ehbpf::host::kernel::online_cpus()? {
        let clock = PerfEvent::cpu_timer(cpu, 1_000_000_000 / frequency, Idle::Skipped)?;
        clock.run(program.as_fd())?;
        clock.enable()?;
        clocks.push(clock);
    }
    let mut target = Command::new(&command[0]);
    target.args(&command[1..]).current_dir(directory).gid(TARGET_GROUP).stdout(Stdio::null());
    ensure!(target.status()?.success(), "{command:?} failed");
    drop(clocks);
    let (_, counts) = maps.pop().context("no counts")?;
    let counts: HashMap<_, [u8; KEY_BYTES as usize], u64> = Map::HashMap(counts).try_into()?;
    let samples: u64 = counts.iter().flatten().map(|(_, count)| count).sum();
    ensure!(samples > 0, "the baseline took no sample");
    Ok(program_info(program.as_fd())?.run_time.as_nanos() as f64 / samples as f64)
}
