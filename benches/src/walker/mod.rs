//! The user-space walker beside framehop and libunwind, on the same live stacks.
//!
//! A timer interrupts this program while it compiles itself. In the signal handler each walker
//! walks the interrupted stack once, as a profiler would, and then again and again with its caches
//! warm.

mod libunwind;
mod modules;
mod sampler;

use std::fmt::Write;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use anyhow::{Result, ensure};
use ehbpf_compiler::{FrameAddress, Outcome, Registers, Walker};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64};
use framehop::{MustNotAllocateDuringUnwind, Unwinder};

use libunwind::Libunwind;
use modules::Modules;

const NAMES: [&str; 4] =
    ["ehbpf", "framehop", "libunwind, `unw_step`", "libunwind, `unw_backtrace`"];
const MAX_DEPTH: usize = 256;
const REPEATS: u32 = 16;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many stacks the user-space walkers are timed on
    #[arg(long, default_value_t = 1500)]
    samples: usize,
}

/// Each walker's nanoseconds per frame, for its first walk and for repeated walks.
type Times = [[f64; 2]; NAMES.len()];

struct Walkers {
    modules: Modules,
    ours: Walker,
    framehop: CacheX86_64<MustNotAllocateDuringUnwind>,
    libunwind: Libunwind,
}

pub fn table(args: &Args) -> Result<String> {
    let mut walkers = Walkers {
        libunwind: Libunwind::load()?,
        modules: Modules::of_this_process()?,
        ours: Walker::new(MAX_DEPTH),
        framehop: CacheX86_64::new_in(),
    };
    // libunwind initialises itself on its first call, which must not happen in a signal handler.
    walkers.libunwind.backtrace(&mut [0; MAX_DEPTH]);
    let elf = std::fs::read(std::env::current_exe()?)?;
    let mut agreed = Vec::with_capacity(args.samples);
    let mut differing = [0; NAMES.len()];
    let taken = AtomicUsize::new(0);

    let mut handler = |context: &libc::ucontext_t| {
        let turn = taken.fetch_add(1, Ordering::Relaxed);
        if turn < args.samples {
            match walkers.race(context, turn) {
                Ok(sample) => agreed.push(sample),
                Err(walker) => differing[walker] += 1,
            }
        }
    };
    sampler::sample(&mut handler, || -> Result<()> {
        while taken.load(Ordering::Relaxed) < args.samples {
            ehbpf_compiler::compile(&elf)?.generate_chunks(&&elf[..])?;
        }
        Ok(())
    })?;
    ensure!(
        differing[0] == 0,
        "{} of our stacks were incomplete or differed from libunwind's",
        differing[0]
    );
    ensure!(!agreed.is_empty(), "the walkers never agreed");

    let median = |walker: usize, pass: usize| {
        let mut times: Vec<f64> =
            agreed.iter().map(|(_, times): &(usize, Times)| times[walker][pass]).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    let depth = agreed.iter().map(|sample| sample.0).sum::<usize>() / agreed.len();
    let mut text = String::new();
    writeln!(
        text,
        "Medians over the {} stacks on which all agree, of {depth} frames on average.\n",
        agreed.len()
    )?;
    writeln!(
        text,
        "| walker | first walk, ns a frame | to framehop | repeated, ns a frame | to framehop | stacks that differ |"
    )?;
    writeln!(text, "|---|--:|--:|--:|--:|--:|")?;
    for (walker, name) in NAMES.iter().enumerate() {
        let [first, again] = [0, 1].map(|pass| {
            format!("{:.1} | {:.2}", median(walker, pass), median(walker, pass) / median(1, pass))
        });
        writeln!(text, "| {name} | {first} | {again} | {} |", differing[walker])?;
    }
    Ok(text)
}

impl Walkers {
    /// Times every walker on one stack. Returns the depth and the times, or the index of the first
    /// walker that disagrees with `unw_step`.
    fn race(&mut self, context: &libc::ucontext_t, turn: usize) -> Result<(usize, Times), usize> {
        let mut times = Times::default();
        let mut stacks = [([0; MAX_DEPTH], 0); NAMES.len()];
        // The first walker brings the stack into the CPU's cache for the others, so they take turns
        // to go first.
        for walker in (0..NAMES.len()).map(|place| (place + turn) % NAMES.len()) {
            let (frames, depth) = &mut stacks[walker];
            for (time, walks) in times[walker].iter_mut().zip([1, REPEATS]) {
                let start = Instant::now();
                for _ in 0..walks {
                    *depth = black_box(self.walk(walker, black_box(context), frames));
                }
                *time = start.elapsed().as_nanos() as f64 / f64::from(walks) / *depth as f64;
            }
        }
        let [ours, framehop, stepped, traced] =
            stacks.each_ref().map(|(frames, depth)| &frames[..*depth]);
        // `unw_backtrace` also has the frames of this handler.
        let same = [ours == stepped, framehop == stepped, true, traced.ends_with(stepped)];
        same.iter().position(|same| !same).map_or(Ok((stepped.len(), times)), Err)
    }

    #[inline(never)]
    fn walk(
        &mut self,
        walker: usize,
        context: &libc::ucontext_t,
        frames: &mut [u64; MAX_DEPTH],
    ) -> usize {
        let [pc, sp, fp] = [libc::REG_RIP, libc::REG_RSP, libc::REG_RBP]
            .map(|r| context.uc_mcontext.gregs[r as usize] as u64);
        let read = sampler::stack_reader(context, self.modules.stack_top);
        match walker {
            0 => {
                let stack = self
                    .ours
                    .walk(&Registers::new(pc, sp, fp), read, |at| self.modules.code_at(at));
                for (slot, &(FrameAddress::Pc(address) | FrameAddress::Return(address))) in
                    frames.iter_mut().zip(stack.frames)
                {
                    *slot = address;
                }
                if stack.outcome == Outcome::Whole { stack.frames.len() } else { 0 }
            }
            1 => {
                let mut read = |address| read(address).ok_or(());
                let registers = UnwindRegsX86_64::new(pc, sp, fp);
                let mut walk =
                    self.modules.framehop.iter_frames(pc, registers, &mut self.framehop, &mut read);
                let mut depth = 0;
                while let (Some(slot), Ok(Some(frame))) = (frames.get_mut(depth), walk.next()) {
                    *slot = frame.address();
                    depth += 1;
                }
                depth
            }
            2 => self.libunwind.step_through(context, frames),
            _ => self.libunwind.backtrace(frames),
        }
    }
}
