//! Prints the stacks at which a Python process collects garbage: `gc_stacks linked.bpf.o PID`.

use std::error::Error;
use std::os::fd::AsFd;
use std::time::Duration;

use aya::EbpfLoader;
use aya::maps::HashMap;
use aya::programs::UProbe;
use ehbpf::embed::{Names, Options, Target, Unwinder, UsdtProbe};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [object, pid] = &arguments[..] else {
        return Err("usage: gc_stacks OBJECT PID".into());
    };
    let pid: u32 = pid.parse()?;

    // Start the unwinder first, so that the BPF object can reuse its maps.
    let unwinder = Unwinder::start(&Target::Processes(vec![pid]), &Options::default())?;
    let mut bpf =
        EbpfLoader::new().default_map_pin_directory(unwinder.pin_directory()).load_file(object)?;
    let program: &mut UProbe = bpf.program_mut("hit").ok_or("no program `hit`")?.try_into()?;
    program.load()?;

    let probe = UsdtProbe::new("python", "gc__start", program.fd()?.as_fd(), 0);
    let attached = unwinder.attach_usdt("/usr/bin/python3", &[probe])?;
    std::thread::sleep(Duration::from_secs(5));
    drop(attached);

    let mut names = Names::open(pid)?;
    let stacks: HashMap<_, u32, [u64; 127]> =
        bpf.map("stacks").ok_or("no map `stacks`")?.try_into()?;
    for entry in stacks.iter() {
        let (id, addresses) = entry?;
        println!("stack {id}:");
        for (address, frames) in names.stack(&addresses) {
            let functions: Vec<&str> = frames.iter().map(|frame| &*frame.function).collect();
            println!("  {address:#x} {functions:?}");
        }
    }
    Ok(())
}
