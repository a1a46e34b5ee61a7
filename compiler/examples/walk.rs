//! Walks the stack of a sleeping child, from what `/proc` shows of it: `cargo run --example walk`.

use std::error::Error;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Duration;

use ehbpf_compiler::elf::Headers;
use ehbpf_compiler::{Arch, Artifact, Code, Registers, Walker, compile_from};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Mapping {
    addresses: Range<u64>,
    bias: u64,
    path: String,
    artifact: Artifact,
}

fn main() -> Result<()> {
    let mut child = Command::new("sleep").arg("2").spawn()?;
    std::thread::sleep(Duration::from_millis(200));
    let walked = print_stack(&format!("/proc/{}", child.id()));
    child.kill()?;
    child.wait()?;
    walked
}

fn print_stack(process: &str) -> Result<()> {
    let mappings = mappings(process)?;
    let mapping_at = |address| mappings.iter().find(|m| m.addresses.contains(&address));
    let memory = File::open(format!("{process}/mem"))?;

    // The line ends with the stack pointer and the pc. It has no frame pointer, but the walk finds
    // one as soon as a frame has saved it.
    let call = fs::read_to_string(format!("{process}/syscall"))?;
    let [.., sp, pc] = call.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err("the child is not asleep".into());
    };
    let registers = Registers::of(Arch::HOST, hex(pc)?, hex(sp)?);

    let read = |address| {
        let mut word = [0; 8];
        memory.read_exact_at(&mut word, address).ok()?;
        Some(u64::from_le_bytes(word))
    };
    let code_at = |address| match mapping_at(address) {
        Some(mapping) => Code::Table { table: mapping.artifact.table(), bias: mapping.bias },
        None => Code::Unknown,
    };
    let mut walker = Walker::new(128);
    let stack = walker.walk(&registers, read, code_at);

    for address in stack.frames.iter().map(|frame| frame.lookup_address()) {
        match mapping_at(address) {
            Some(mapping) => println!("{}+{:#x}", mapping.path, address - mapping.bias),
            None => println!("{address:#x}"),
        }
    }
    println!("{:?}", stack.outcome);
    Ok(())
}

fn mappings(process: &str) -> Result<Vec<Mapping>> {
    let mut mappings = Vec::new();
    for line in fs::read_to_string(format!("{process}/maps"))?.lines() {
        let fields: Vec<_> = line.splitn(6, ' ').map(str::trim).collect();
        if let [addresses, "r-xp", offset, _, _, path] = fields[..]
            && let Some((start, end)) = addresses.split_once('-')
            && path.starts_with('/')
        {
            let (start, end, file) = (hex(start)?, hex(end)?, File::open(path)?);
            let address = Headers::read(&file)?.mapping_address(hex(offset)?, end - start);
            mappings.push(Mapping {
                addresses: start..end,
                bias: start - address.ok_or("a mapping outside every segment")?,
                path: path.into(),
                artifact: compile_from(&file, None)?,
            });
        }
    }
    Ok(mappings)
}

fn hex(text: &str) -> Result<u64> {
    Ok(u64::from_str_radix(text.trim_start_matches("0x"), 16)?)
}
