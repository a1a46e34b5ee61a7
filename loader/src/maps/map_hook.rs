//! Attaches the BPF program that detects new executable mappings, at the hook that costs other
//! processes least.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, anyhow};
use ehbpf_ir::ProgramType;
use ehbpf_ir::bpf;
use ehbpf_runtime::{Config, Filter, MAP_HOOK, map_hook};

use super::Maps;
use super::find;
use super::programs::{self, LoadedProgram};
use crate::host::Warnings;
use crate::host::kernel::{self, KernelFunction};
use crate::host::sys::bpf::{TracingTarget, attach_function_exit, attach_raw_tracepoint};
use crate::host::sys::perf::PerfEvent;

/// The attached programs. Dropping this detaches them.
#[derive(Default)]
pub struct MapHook {
    pub programs: Vec<LoadedProgram>,
    links: Vec<OwnedFd>,
    _kretprobes: Vec<PerfEvent>,
}

impl MapHook {
    pub fn attach(config: &Config, maps: &Maps, warnings: &Warnings) -> Result<Self> {
        let functions = &kernel::types()?.map_functions;
        if functions.is_empty() {
            return Self::at_tracepoint(config, maps);
        }
        // Linux 6.1 on aarch64 has no trampolines for fexit.
        let at_functions = Self::by_fexit(config, maps, functions)
            .or_else(|_| Self::by_kretprobes(config, maps, functions));
        at_functions.or_else(|error| {
            let warning = format!(
                "page faults and mmap are slower in every process while ehbpf runs, since this \
                 kernel allows neither fexit nor kprobes ({error:#}); boot one with CONFIG_KPROBE_EVENTS"
            );
            Self::at_tracepoint(config, maps).inspect(|_| warnings.add(warning))
        })
    }

    fn at_tracepoint(config: &Config, maps: &Maps) -> Result<Self> {
        let module = map_hook(config, ProgramType::RawTracepoint);
        let programs = programs::load(&module, |name| maps.named(name))?;
        let link = attach_raw_tracepoint(find(&programs, MAP_HOOK), c"mmap_lock_released")
            .map_err(|error| programs::tracepoint_error(c"mmap_lock_released", &error))?;
        Ok(Self { programs, links: vec![link], ..Self::default() })
    }

    fn by_fexit(config: &Config, maps: &Maps, functions: &[KernelFunction]) -> Result<Self> {
        let mut hook = Self::default();
        hook.add_exits(config, maps, functions)?;
        if config.filter == Filter::Followed {
            // The program wakes us, and we may then preempt it. The kernel skips the program on
            // that CPU until it resumes, so a second copy that wakes nobody covers that time. The
            // last one attached runs first.
            let silent = Config { filter: Filter::None, ..config.clone() };
            hook.add_exits(&silent, maps, &functions[..1])?;
        }
        Ok(hook)
    }

    fn add_exits(
        &mut self,
        config: &Config,
        maps: &Maps,
        functions: &[KernelFunction],
    ) -> Result<()> {
        let object = bpf::object(&map_hook(config, ProgramType::FunctionExit))?;
        for function in functions {
            let target = TracingTarget::FunctionExit(function.id.context("BTF lacks a function")?);
            for program in programs::load_for(Some(target), &object, |name| maps.named(name))? {
                self.links.push(attach_function_exit(program.descriptor.as_fd())?);
                self.programs.push(program);
            }
        }
        Ok(())
    }

    fn by_kretprobes(config: &Config, maps: &Maps, functions: &[KernelFunction]) -> Result<Self> {
        let module = map_hook(config, ProgramType::Kprobe);
        let programs = programs::load(&module, |name| maps.named(name))?;
        let attach = |KernelFunction { name, .. }: &KernelFunction| {
            PerfEvent::kernel_return(name, find(&programs, MAP_HOOK))
                .map_err(|error| anyhow!("can't probe {name:?}: {error}"))
        };
        let _kretprobes = functions.iter().map(attach).collect::<Result<_>>()?;
        Ok(Self { programs, _kretprobes, ..Self::default() })
    }
}
