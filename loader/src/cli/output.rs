//! The options that say where a profile is written.

use std::path::PathBuf;

use crate::output::{OutputFormat, OutputRequest};

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Write this file; may be repeated. `-` is folded text on standard output
    ///
    /// Unless given, a recording goes to flamegraph.svg and ehbpf.pb.gz, and the profile before
    /// it is kept as ehbpf.old.pb.gz.
    #[arg(short = 'o', long = "output", value_name = "FILE")]
    paths: Vec<PathBuf>,

    /// The format of the outputs, in place of what their endings say
    #[arg(long, value_name = "NAME", value_parser = super::values::format())]
    format: Option<OutputFormat>,
}

impl OutputArgs {
    pub fn request(&self) -> OutputRequest {
        OutputRequest { paths: self.paths.clone(), format: self.format }
    }
}
