//! Measures what a recording costs the processes that it doesn't profile, by timing this process.
//!
//! It needs no C compiler, so it also runs in a guest.
#![allow(unsafe_code)]

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const PAGE: usize = 4096;
const PAGES: usize = 256;
/// A virtual CPU's speed varies by half, so only the fastest span of each kind of work counts. A
/// span is long enough for several ticks at 999 Hz.
const SPAN: Duration = Duration::from_millis(5);
const SPANS: usize = 20;

/// Time page faults, mmap and more, in a process beside a recording and beside none
#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 15)]
    rounds: u32,
}

/// A kind of work: its name, how many operations one call does, and the call.
type Work = (&'static str, usize, fn(&File));

const WORK: [Work; 5] = [
    ("page fault", PAGES, page_faults),
    ("`mmap` and `munmap` of memory", 1, |_| map(libc::PROT_READ, libc::MAP_ANONYMOUS, -1)),
    ("the same of a file", 1, |file| map(libc::PROT_READ, 0, file.as_raw_fd())),
    ("starting a program", 1, start_program),
    ("1,000 additions", 1, |_| (0..1000).for_each(|number| _ = black_box(number))),
];
const RECORDINGS: [&str; 3] = ["-F 19", "-F 999", "--wall"];

pub fn run(args: &Args) -> Result<()> {
    let (directory, file) = (tempfile::tempdir()?, File::open(std::env::current_exe()?)?);
    let measure = |least: &mut [f64; WORK.len()]| {
        for _ in 0..SPANS {
            for (least, work) in least.iter_mut().zip(WORK) {
                *least = least.min(nanoseconds(work, &file));
            }
        }
    };
    let (mut alone, mut beside) =
        ([f64::MAX; WORK.len()], [[f64::MAX; WORK.len()]; RECORDINGS.len()]);
    for _ in 0..args.rounds {
        measure(&mut alone);
        for (options, beside) in RECORDINGS.iter().zip(&mut beside) {
            let mut ehbpf = start_recording(options, directory.path())?;
            measure(beside);
            drop(ehbpf.stdin.take());
            ensure!(ehbpf.wait()?.success(), "ehbpf record {options} failed");
            // The kernel detaches a program some time after its last descriptor is closed.
            std::thread::sleep(Duration::from_millis(300));
        }
    }

    let columns = RECORDINGS.map(|options| format!(" beside `{options}` |")).concat();
    println!("| work | alone, ns |{columns}\n|---|{}", "--:|".repeat(RECORDINGS.len() + 1));
    for (index, (name, ..)) in WORK.iter().enumerate() {
        print!("| {name} | {:.0} |", alone[index]);
        beside.iter().for_each(|beside| print!(" {:.3} |", beside[index] / alone[index]));
        println!();
    }
    Ok(())
}

/// Records a command that waits for the end of its input.
fn start_recording(options: &str, directory: &std::path::Path) -> Result<Child> {
    let mut ehbpf = crate::recording::command(directory)?;
    ehbpf.args(options.split(' ')).args(["-o", "out.folded", "--", "cat"]);
    let mut ehbpf =
        ehbpf.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    ehbpf.stdin.as_mut().context("no input")?.write_all(b"\n")?;
    let echo = ehbpf.stdout.as_mut().context("no output")?.read_exact(&mut [0]);
    echo.context("ehbpf didn't start; run this as root")?;
    // Give ehbpf time to finish handling the command's start.
    std::thread::sleep(Duration::from_millis(300));
    Ok(ehbpf)
}

/// Returns the mean time of one operation.
fn nanoseconds((_, operations, call): Work, file: &File) -> f64 {
    let (started, mut calls) = (Instant::now(), 0);
    while started.elapsed() < SPAN {
        // Call in batches, since reading the clock is slow in a guest.
        let batch = 1 + calls / 8;
        (0..batch).for_each(|_| call(file));
        calls += batch;
    }
    started.elapsed().as_nanos() as f64 / (calls * operations) as f64
}

fn page_faults(_: &File) {
    with_mapping(PAGES, libc::PROT_WRITE, libc::MAP_ANONYMOUS, -1, |start| {
        // SAFETY: each address is in the mapping, which is writable.
        (0..PAGES).for_each(|page| unsafe { start.add(page * PAGE).write_volatile(1) });
    });
}

fn map(protection: i32, flags: i32, file: i32) {
    with_mapping(1, protection, flags, file, |_| {});
}

fn with_mapping(pages: usize, protection: i32, flags: i32, file: i32, work: impl FnOnce(*mut u8)) {
    let (bytes, flags) = (pages * PAGE, flags | libc::MAP_PRIVATE);
    // SAFETY: the kernel picks the address, so nothing of ours is replaced.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, protection, flags, file, 0) };
    assert_ne!(start, libc::MAP_FAILED, "mmap failed");
    work(start.cast());
    // SAFETY: it is our own mapping, and nothing refers to it.
    unsafe { libc::munmap(start, bytes) };
}

fn start_program(_: &File) {
    assert!(Command::new("/bin/true").status().is_ok_and(|status| status.success()));
}
