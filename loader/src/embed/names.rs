//! Names for the addresses of a running process.

use ehbpf_symbolize::{Debuginfod, Frame, Options};

use super::Error;
use crate::host::Warnings;
use crate::names::ProcessSymbolizer;
use crate::process::RuntimeAddress;

/// Names the addresses of one running process, as `ehbpf symbolize -p` does.
///
/// Each call answers for the code that is at an address at that moment, so it follows `dlclose`,
/// `dlopen`, `exec` and a JIT's new code. It reads each file when an address first needs it. Once
/// the process has exited, it answers from the mappings and files that it saw last.
pub struct Names {
    symbolizer: ProcessSymbolizer,
    warnings: Warnings,
}

impl Names {
    /// Opens a running process. Debug files are looked for in the usual places, and on the servers
    /// in `DEBUGINFOD_URLS`.
    pub fn open(pid: u32) -> Result<Self, Error> {
        let warnings = Warnings::default();
        let symbolizer =
            ProcessSymbolizer::open(pid, default_options(), &warnings).map_err(Error)?;
        Ok(Self { symbolizer, warnings })
    }

    /// Returns each address of a stack with its functions. The stack must have been taken with no
    /// frame skipped.
    ///
    /// The stack ends at its first zero. All but the first address are return addresses, so they
    /// are looked up one byte back, in the call.
    pub fn stack(&mut self, addresses: &[u64]) -> Vec<(u64, Vec<Frame>)> {
        self.symbolizer.start_batch();
        let named = |(depth, &address): (usize, &u64)| {
            (address, self.symbolizer.lookup(RuntimeAddress(address - u64::from(depth > 0))))
        };
        addresses.iter().take_while(|&&address| address != 0).enumerate().map(named).collect()
    }

    /// Returns the problems since the last call that kept names from being found, such as an
    /// unreadable file. A problem that recurs is returned only once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings.take()
    }

    /// Returns the functions at an address, inlined ones first. It is empty if the address has no
    /// name.
    pub fn lookup(&mut self, address: u64) -> Vec<Frame> {
        self.symbolizer.start_batch();
        self.symbolizer.lookup(RuntimeAddress(address))
    }
}

/// Returns options that look for debug files in the usual places, and print nothing.
pub(super) fn default_options() -> Options {
    let mut options = Options::default();
    options.debuginfod = Debuginfod::from_env();
    options
}
