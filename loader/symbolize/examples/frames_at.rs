//! Prints the frames at an ELF address: `cargo run --example frames_at BINARY ADDRESS`.

use std::error::Error;

use ehbpf_symbolize::{Binary, Options, Symbolizer};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, hex] = &arguments[..] else {
        return Err("usage: frames_at BINARY ADDRESS".into());
    };
    let address = u64::from_str_radix(hex.trim_start_matches("0x"), 16)?;

    let mut symbolizer = Symbolizer::new(Binary::open(path)?, &Options::default());
    for frame in symbolizer.lookup(address) {
        let file = frame.file.as_deref().unwrap_or("??");
        println!("{} at {file}:{}", frame.function, frame.line.unwrap_or(0));
    }
    for warning in symbolizer.take_warnings() {
        eprintln!("warning: {warning}");
    }
    Ok(())
}
