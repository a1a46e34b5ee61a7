//! Where a command looks for debug files.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;

use ehbpf_symbolize::{Debuginfod, Download, Options};

use crate::host::messages::{ERASE_LINE, say};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct DebugFileArgs {
    /// Also look here for debug files; may be repeated. After these come the servers in
    /// DEBUGINFOD_URLS
    #[arg(long = "debug-dir", value_name = "DIR")]
    pub debug_dirs: Vec<PathBuf>,
}

impl DebugFileArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.debug_dirs.clone_from(&self.debug_dirs);
        options.debuginfod = Debuginfod::from_env().map(|client| client.with_progress(show));
        options
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let missing = self.debug_dirs.iter().filter(|path| !path.is_dir());
        missing.map(|path| {
            let cause = match path.exists() {
                true => "this is a file; give the directory that holds it",
                false => "no such directory",
            };
            format!("--debug-dir {}: {cause}", path.display())
        })
    }
}

fn show(download: &Download) {
    let mut terminal = std::io::stderr();
    if download.received == 0 && !download.is_finished {
        say(format_args!("downloading {}", download.url));
    } else if terminal.is_terminal() {
        let mebibytes = |bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        let progress = match download.total {
            _ if download.is_finished => String::new(),
            Some(total) => format!("{} of {}", mebibytes(download.received), mebibytes(total)),
            None => mebibytes(download.received),
        };
        let _ = write!(terminal, "{ERASE_LINE}{progress}");
    }
}
