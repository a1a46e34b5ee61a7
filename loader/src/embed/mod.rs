//! True user stacks in your own BPF program, with no frame pointers.
//!
//! Link the program with the [`Files`] of `ehbpf embed`. An [`Unwinder`] then keeps its maps filled
//! from within this process, and attaches it to USDT probes. [`Names`] names the addresses.
//!
//! ```no_run
//! use std::os::fd::AsFd;
//!
//! use ehbpf::embed::{Options, Target, Unwinder, UsdtProbe};
//!
//! let unwinder = Unwinder::start(&Target::Processes(vec![1234]), &Options::default())?;
//! let mut bpf = aya::EbpfLoader::new()
//!     .default_map_pin_directory(unwinder.pin_directory())
//!     .load_file("linked.bpf.o")?;
//! let program: &mut aya::programs::UProbe = bpf.program_mut("hit").unwrap().try_into()?;
//! program.load()?;
//! let probe = UsdtProbe::new("python", "gc__start", program.fd()?.as_fd(), 0);
//! let attached = unwinder.attach_usdt("/usr/bin/python3", &[probe])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod files;
pub(crate) mod follower;
mod names;
pub(crate) mod pinned_maps;
pub(crate) mod pins;
mod unwinder;
mod usdt;

pub use ehbpf_compiler::Incomplete;
pub use ehbpf_symbolize::Frame;
pub use error::Error;
pub use files::{Files, Sizes};
pub use names::Names;
pub use unwinder::{Options, Target, Unwinder};
pub use usdt::{AttachedProbes, UsdtProbe};
