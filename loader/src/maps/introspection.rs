//! Asks the kernel for facts that only BPF can read.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use aya::maps::Array;
use ehbpf_runtime::{Introspection, KernelLayout};

use super::{create_map, programs};
use crate::host::sys::bpf::run_raw_tracepoint;

/// Asks the kernel about our PID namespace, and about one of our open files.
pub fn introspect(kernel: &KernelLayout, file: BorrowedFd<'_>) -> Result<Introspection> {
    let module = ehbpf_runtime::introspection(kernel);
    let answer = create_map(module.maps().values().next().context("the program has no map")?)?;
    let programs = programs::load(&module, |_| Some(answer.fd().as_fd()))?;
    for program in programs {
        run_raw_tracepoint(program.descriptor.as_fd(), &[file.as_raw_fd() as u64])
            .context("can't run a BPF program")?;
    }
    let answer: Array<_, [u8; size_of::<Introspection>()]> =
        aya::maps::Map::Array(answer).try_into()?;
    Ok(zerocopy::transmute!(answer.get(&0, 0)?))
}
