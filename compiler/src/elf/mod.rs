//! Reads the parts of an ELF file that unwinding needs, and refuses files that can't be unwound.

mod eh_frame;
mod error;
mod headers;
mod image;

pub(crate) use eh_frame::{EhFrame, find_eh_frame};
pub use ehbpf_elf::Input;
pub(crate) use ehbpf_elf::limits::MAX_COMPILER_READ_BYTES as MAX_READ;
pub use headers::Headers;
#[doc(hidden)]
pub use headers::open_loadable;
#[doc(hidden)]
pub use image::Image;
pub(crate) use image::MAX_CODE_BYTES;
