//! Prints the rule at an address: `cargo run --example rule_at BINARY [ADDRESS]`.

use std::error::Error;
use std::fs::File;

use ehbpf_compiler::compile_from;
use ehbpf_compiler::elf::Headers;

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let file = File::open(args.next().ok_or("usage: rule_at BINARY [ADDRESS]")?)?;
    let address = match args.next() {
        Some(hex) => u64::from_str_radix(hex.trim_start_matches("0x"), 16)?,
        None => Headers::read(&file)?.entry,
    };
    let artifact = compile_from(&file, None)?;
    match artifact.table().lookup(address) {
        Some(rule) => println!("{address:#x}: {:#}", rule.display(artifact.arch())),
        None => println!("{address:#x}: no rule"),
    }
    Ok(())
}
