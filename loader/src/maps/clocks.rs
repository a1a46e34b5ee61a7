//! The sampling clock of each CPU. Its ticks must not be correlated with anything that the target
//! does.
//!
//! - A per-thread timer would first fire a whole period after the thread starts, so short-lived
//!   threads would get no samples. So the timers are per CPU.
//! - One timer with a fixed period would keep in step with a program that has a timer too. A tick
//!   also expires any timeout that is within its timer slack, and the woken thread would then run
//!   for a whole period with no tick. So a clock is made of many slower timers, each with a random
//!   period and phase.
//!
//! Some of that second bias can't be removed with perf's timers. The kernel expires a timeout at
//! the last tick within its slack, so there is never a tick between the wake-up and the slack's
//! end.

use std::cmp::Reverse;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ehbpf_runtime::Clock;
use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};

use crate::host::sys::perf::{Idle, PerfEvent, Ring};

/// The approximate period of each timer, which is many times the usual slack of a timeout. The last
/// timer starts up to this long after the first.
const TIMER_PERIOD_NS: u64 = 50_000_000;
/// The most timers on one CPU. With this many, a tick is 97% as likely just after another as at any
/// other time.
const MAX_TIMERS: u64 = 32;
const MIN_TIMERS: u64 = 2;
/// The most timers on all CPUs together.
const MAX_EVENTS: u64 = 4096;
/// How many descriptors are reserved for other uses. The timers take at most half of the rest.
const OTHER_DESCRIPTORS: u64 = 128;
/// How far a timer's rate may be from the mean, as a fraction of the mean.
const SPREAD: f64 = 0.25;

/// Returns how many timers each CPU should have for this mean time between ticks.
pub fn timers_per_cpu(tick_ns: u64, cpus: u32) -> u32 {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let events = (descriptors.saturating_sub(OTHER_DESCRIPTORS) / 2).min(MAX_EVENTS);
    let wanted = TIMER_PERIOD_NS.div_ceil(tick_ns).min(events / u64::from(cpus));
    wanted.clamp(MIN_TIMERS, MAX_TIMERS) as u32
}

/// Timers that are being started on another thread.
pub struct StartingClocks(JoinHandle<io::Result<Timers>>);

struct Timers {
    clock: Clock,
    idle: Idle,
    by_cpu: HashMap<u32, Vec<Timer>>,
}

struct Timer {
    event: PerfEvent,
    /// The timer's phase: how long it should have been running by the time that all are started.
    age: Duration,
}

/// Every CPU's clock. The clocks tick until this is dropped.
pub struct Clocks {
    timers: Timers,
    program: OwnedFd,
}

impl StartingClocks {
    /// Starts the timers on a new thread. A timer first fires a whole period after it is enabled,
    /// so giving each its phase takes that long. The BPF programs can be loaded meanwhile.
    pub fn new(clock: Clock, idle: Idle, cpus: Vec<u32>) -> io::Result<Self> {
        let mut timers = Timers { clock, idle, by_cpu: HashMap::default() };
        let start = move || {
            cpus.into_iter().try_for_each(|cpu| timers.open(cpu))?;
            timers.enable_in_turn().map(|()| timers)
        };
        thread::Builder::new().name("ehbpf-clocks".into()).spawn(start).map(Self)
    }

    /// Waits until all timers have started, and attaches `program` to them. From then on, a tick is
    /// equally likely at any moment.
    pub fn finish(self, program: OwnedFd, rings: &[Ring]) -> io::Result<Clocks> {
        let timers = self.0.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let clocks = Clocks { timers, program };
        rings.iter().try_for_each(|ring| clocks.connect(ring))?;
        Ok(clocks)
    }
}

impl Clocks {
    /// Opens new timers for a CPU that has come back online, since its old ones stay stopped.
    pub fn revive(&mut self, ring: &Ring) -> io::Result<()> {
        self.timers.open(ring.cpu())?;
        self.connect(ring)?;
        self.timers.of(ring.cpu()).iter().try_for_each(|timer| timer.event.enable())
    }

    fn connect(&self, ring: &Ring) -> io::Result<()> {
        self.timers.of(ring.cpu()).iter().try_for_each(|timer| {
            timer.event.run(self.program.as_fd())?;
            timer.event.report_to(ring)
        })
    }
}

impl Timers {
    fn of(&self, cpu: u32) -> &[Timer] {
        self.by_cpu.get(&cpu).map_or(&[], Vec::as_slice)
    }

    /// Opens a CPU's timers, unless it is offline.
    fn open(&mut self, cpu: u32) -> io::Result<()> {
        self.by_cpu.remove(&cpu);
        let open = |(index, period_ns): (u32, u64)| {
            // Each timer draws its phase from its own slice of the period, which keeps their first
            // ticks apart.
            let phase = (f64::from(index) + random()) / f64::from(self.clock.timers);
            let age = Duration::from_nanos(period_ns).mul_f64(phase);
            PerfEvent::cpu_timer(cpu, period_ns, self.idle).map(|event| Timer { event, age })
        };
        match (0..).zip(periods_ns(self.clock)).map(open).collect() {
            Ok(timers) => drop(self.by_cpu.insert(cpu, timers)),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Enables the timers one by one, so that each is at a random point of its period when this
    /// returns.
    fn enable_in_turn(&self) -> io::Result<()> {
        let mut timers = Vec::from_iter(self.by_cpu.values().flatten());
        timers.sort_unstable_by_key(|timer| Reverse(timer.age));
        let end = Instant::now() + timers.first().map_or(Duration::ZERO, |timer| timer.age);
        for timer in timers {
            thread::sleep((end - timer.age).saturating_duration_since(Instant::now()));
            timer.event.enable()?;
        }
        thread::sleep(end.saturating_duration_since(Instant::now()));
        Ok(())
    }
}

/// Returns random periods whose rates add up to the clock's rate.
fn periods_ns(clock: Clock) -> Vec<u64> {
    let rates = Vec::from_iter((0..clock.timers).map(|_| 1.0 + SPREAD * (2.0 * random() - 1.0)));
    let all: f64 = rates.iter().sum();
    rates.iter().map(|rate| (clock.tick_ns() as f64 * all / rate).round() as u64).collect()
}

/// Returns a random number from 0 to 1.
fn random() -> f64 {
    RandomState::new().hash_one(0) as f64 / u64::MAX as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timers_differ_and_add_up_to_the_rate() {
        for timers in [2, 32] {
            let periods = periods_ns(Clock { period_ns: 1_001_001, periods_per_tick: 1, timers });
            let rate: f64 = periods.iter().map(|&period| 1e9 / period as f64).sum();
            assert!((rate - 999.0).abs() < 0.01 && periods[0] != periods[1], "{periods:?}");
        }
    }
}
