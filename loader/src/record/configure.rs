//! What the BPF programs of a recording are generated for.

use std::os::fd::AsFd;

use anyhow::Result;
use ehbpf_runtime::{Config, Filter, Namespace, Sizes};

use super::source::Plan;
use super::{Engine, Options, Source, Target};
use crate::attach::{self, sizes};
use crate::kernel;
use crate::sample::GroupBy;

pub fn configure(target: &Target, plan: &Plan, options: &Options) -> Result<Config> {
    let (kernel, cpus) = (kernel::layout()?, kernel::possible_cpus()?);
    let nested = kernel::nested_pid_namespace();
    let namespace = nested.map(|file| attach::introspect(&kernel, file.as_fd())).transpose()?;
    let filter = match target {
        Target::Executable(_, file) => {
            Filter::Executable(attach::introspect(&kernel, file.as_fd())?.inode)
        }
        Target::Cgroup(_) => Filter::Cgroup,
        Target::Command(_) | Target::Processes(..) => Filter::Followed,
        Target::Machine => Filter::None,
    };
    let usual = sizes::usual(cpus, target.is_system_wide());
    let usual = if options.continuous { sizes::continuous(usual) } else { usual };
    let own = Config {
        arch: ehbpf_compiler::Arch::HOST,
        triggers: plan.triggers.clone(),
        weight: plan.weight,
        page_bytes: rustix::param::page_size() as u32,
        pointer_auth_mask: crate::sys::cpu::pointer_auth_mask(),
        is_portable: false,
        own_pid: std::process::id(),
        namespace: namespace
            .map(|own| Namespace { level: own.namespace_level, address: own.namespace }),
        kernel,
        filter,
        cpus,
        max_depth: options.unwinding.max_depth,
        sizes: Sizes {
            chunks: if options.unwinding.engine == Engine::Code { sizes::CHUNKS } else { 0 },
            specs: if plan.points.is_empty() { 1 } else { sizes::SPECS },
            ring_bytes: usual.ring_bytes.max(if plan.points.is_empty() {
                0
            } else {
                sizes::PROBE_RING_BYTES
            }),
            ..usual
        },
        by_thread: options.timeline || options.group_by == GroupBy::Tid,
        by_cgroup: options.group_by == GroupBy::Cgroup || options.labels,
        timeline: options.timeline,
        cross_check: options.unwinding.cross_check,
    };
    let Source::Embedder(object) = &options.source else { return Ok(own) };
    let Config { triggers, own_pid, is_portable, cpus, sizes, .. } = (**object).clone();
    Ok(Config { triggers, own_pid, is_portable, cpus, sizes, ..own })
}
