//! The options of a symbolizer: how much detail it gives, and where it looks for debug files.

use std::path::PathBuf;

use crate::debug_files::Debuginfod;

/// Options of a [`Symbolizer`](crate::Symbolizer). Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Whether look-ups give inlined frames, files and lines; true by default. Without them a
    /// look-up gives at most one frame, and reads DWARF only where no symbol covers the address.
    pub inlines: bool,
    /// Directories that are searched for debug files, after the binary's root and the host.
    pub debug_dirs: Vec<PathBuf>,
    /// Servers to ask for the debug files that are found nowhere else; none by default.
    pub debuginfod: Option<Debuginfod>,
}

impl Default for Options {
    fn default() -> Self {
        Self { inlines: true, debug_dirs: Vec::new(), debuginfod: None }
    }
}
