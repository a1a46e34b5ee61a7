//! The tests of the command that load no BPF. They are one binary, since each binary is slow to
//! link.

mod compiling;
mod limits;
mod outputs;
mod shell;

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
