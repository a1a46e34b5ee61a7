//! Counts the hits of a process's USDT probes by stack until it is interrupted. It needs no
//! `ehbpf attach`: the maps are filled from within this process.
//!
//! ```text
//! usdt-stacks usdt_stacks.linked.o 1234 /usr/bin/python3 python:gc__start python:gc__done
//! ```

use std::error::Error;
use std::os::fd::AsFd;

use aya::maps::HashMap;
use aya::programs::UProbe;
use aya::{Ebpf, EbpfLoader};
use ehbpf::embed::{Incomplete, Names, Options, Target, Unwinder, UsdtProbe};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use zerocopy::{FromBytes, transmute};

const DEPTH: usize = 127;

#[derive(FromBytes)]
#[repr(C)]
struct Site {
    probe: u32,
    status: u32,
    stack: i64,
}

#[derive(FromBytes)]
#[repr(C)]
struct Total {
    hits: u64,
    sum: i64,
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [object, pid, binary, probes @ ..] = &arguments[..] else {
        return Err("usage: usdt-stacks OBJECT PID BINARY PROVIDER:NAME...".into());
    };
    let pid = pid.parse()?;

    let unwinder = Unwinder::start(&Target::Processes(vec![pid]), &Options::default())?;
    let mut bpf =
        EbpfLoader::new().default_map_pin_directory(unwinder.pin_directory()).load_file(object)?;
    let program: &mut UProbe = bpf.program_mut("hit").ok_or("no program `hit`")?.try_into()?;
    program.load()?;

    // One program serves every probe, and tells them apart by their cookies.
    let mut wanted = Vec::new();
    for (cookie, probe) in (0..).zip(probes) {
        let (provider, name) = probe.split_once(':').ok_or("a probe is PROVIDER:NAME")?;
        wanted.push(UsdtProbe::new(provider, name, program.fd()?.as_fd(), cookie));
    }
    let attached = unwinder.attach_usdt(binary, &wanted)?;
    unwinder.take_warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));

    let mut endings = Signals::new([SIGINT, SIGTERM])?;
    eprintln!("tracing; press Ctrl-C to stop");
    endings.forever().next();
    drop(attached);
    print_totals(&bpf, Names::open(pid)?, probes)
}

/// Prints a line for each stack, outermost frame first.
fn print_totals(bpf: &Ebpf, mut names: Names, probes: &[String]) -> Result<(), Box<dyn Error>> {
    let map = |name| bpf.map(name).ok_or("the object lacks a map");
    let stacks: HashMap<_, u32, [u64; DEPTH]> = map("stacks")?.try_into()?;
    let totals: HashMap<_, [u8; size_of::<Site>()], [u8; size_of::<Total>()]> =
        map("totals")?.try_into()?;
    for entry in totals.iter() {
        let (site, total) = entry?;
        let (site, Total { hits, sum }): (Site, _) = (transmute!(site), transmute!(total));
        let mut line = Vec::new();
        if let Ok(id) = u32::try_from(site.stack) {
            for (address, frames) in names.stack(&stacks.get(&id, 0)?) {
                line.extend(frames.is_empty().then(|| format!("{address:#x}")));
                line.extend(frames.iter().map(|frame| frame.function.escape_debug().to_string()));
            }
            let reason = Incomplete::from_number(site.status as u8);
            line.extend(reason.map(|reason| format!("[incomplete: {reason}]")));
        } else {
            line.push(format!("[error {}]", site.stack));
        }
        line.reverse();
        println!("{} {} hits={hits} sum={sum}", probes[site.probe as usize], line.join(";"));
    }
    Ok(())
}
