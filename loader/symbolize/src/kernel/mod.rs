//! Names for the kernel's addresses.

mod kallsyms;
mod vmlinux;

use ehbpf_elf::{BuildIds, RecordFormat};

pub use kallsyms::Kallsyms;
pub use vmlinux::Vmlinux;

/// Returns the build ID of the running kernel, which is empty if the kernel has none.
pub fn kernel_build_id() -> Vec<u8> {
    let notes = std::fs::read("/sys/kernel/notes").unwrap_or_default();
    let mut ids = BuildIds::default();
    ids.add_from_notes(RecordFormat::NATIVE, &notes, 4);
    ids.gnu.unwrap_or_default()
}
