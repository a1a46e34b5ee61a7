//! The baseline: the usual frame-pointer profiler, `bpf_get_stackid` and a counter in a hash map.

use std::os::fd::{AsFd, OwnedFd};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use ehbpf::attach::{create_map, programs};
use ehbpf::sys::bpf::{ProgramInfo, program_info};
use ehbpf::sys::perf::{Event, Scope};
use ehbpf_compiler::ir::{Field, Helper, MapDef, MapType, Module, ProgramType};

const USER_STACK: u32 = 1 << 8;
const MAX_FRAMES: u32 = 127;
const STACKS: u32 = 16_384;

pub fn profiler(program_type: ProgramType) -> Module {
    let module = Module::new();
    let stacks = module.map(MapDef::new("stacks", MapType::StackTrace, 4, 8 * MAX_FRAMES, STACKS));
    let counts = module.map(MapDef::new("counts", MapType::Hash, 8, 8, STACKS));
    module.program("frame_pointers", program_type, |b, context| {
        let (key, one) = (b.slot(8), b.slot(8));
        key.store32(0, b.call(Helper::GetCurrentPidTgid, ()) >> 32);
        key.store32(4, b.call(Helper::GetStackid, (context, stacks, USER_STACK)));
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

/// A module's one program, in the kernel.
pub struct Loaded {
    pub program: OwnedFd,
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
        Ok(Self { program: program.descriptor })
    }

    /// Runs a command that the program is attached to, and gives the program's figures.
    pub fn run(&self, command: &[String]) -> Result<ProgramInfo> {
        let status =
            Command::new(&command[0]).args(&command[1..]).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "{command:?} failed");
        let info = program_info(self.program.as_fd())?;
        ensure!(info.runs > 0, "the baseline never ran");
        Ok(info)
    }
}

/// Profiles a command, and gives the mean time of the BPF program in nanoseconds.
pub fn time_per_sample(command: &[String], frequency: u64) -> Result<f64> {
    let loaded = Loaded::new(&profiler(ProgramType::PerfEvent))?;
    let period = 1_000_000_000 / frequency;
    let _event = Event::cpu_clock(Scope::NextCommand, None, period, loaded.program.as_fd())?;
    let info = loaded.run(command)?;
    Ok(info.run_time.as_nanos() as f64 / info.runs as f64)
}
