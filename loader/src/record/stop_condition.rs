//! What ends a recording: its target's exit, its duration or a signal.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use crate::host::messages::{self, say_if_slow, warn};
use crate::host::sys::signals::{Arrivals, note_arrivals};
use crate::host::sys::{monotonic_ns, wait};
use crate::maps::Members;
use crate::process::target::shell_status;

/// How long a command gets to act on SIGTERM.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(3);
/// Signals this close together count as one: `timeout` sends its signal to us and then to our whole
/// process group.
const SAME_SIGNAL_NS: u64 = 100_000_000;
const GROUP_DELIVERY_NS: u64 = 10_000_000;

pub struct StopCondition {
    signals: SignalDelivery<UnixStream, SignalOnly>,
    arrivals: Arc<Arrivals>,
    /// A signal that arrives after this time tells us to stop waiting, even if it is the first
    /// signal.
    interruptible_from: u64,
    /// Once this is set, a signal takes its default action and ends the process.
    is_released: Arc<AtomicBool>,
    /// A pidfd for each of the target's processes that still runs, or `None` if the target can't
    /// exit.
    running: Option<Vec<OwnedFd>>,
    command: Option<RunningCommand>,
    cause: Option<StopCause>,
}

struct RunningCommand {
    child: Child,
    members: Members,
    /// The signal that has told the command to stop, if any has.
    stopped_by: Option<Signal>,
}

#[derive(Clone, Copy, PartialEq)]
enum StopCause {
    Exit,
    Duration,
    Signal(i32),
}

impl StopCondition {
    /// Installs the signal handlers. From now on, a signal stops the recording but lets us write
    /// what we have.
    pub fn new() -> Result<Self> {
        let (read, write) = UnixStream::pair()?;
        // Under nohup, SIGHUP must stay ignored, by the command too.
        let signals = [SIGINT, SIGTERM, SIGHUP]
            .into_iter()
            .filter(|&signal| signal != SIGHUP || !is_ignored(signal));
        let is_released = Arc::<AtomicBool>::default();
        let arrivals = Arc::<Arrivals>::default();
        for signal in signals.clone() {
            note_arrivals(signal, arrivals.clone())?;
            flag::register_conditional_default(signal, is_released.clone())?;
            flag::register(signal, messages::start_buffering())?;
        }
        let signals = SignalDelivery::with_pipe(read, write, SignalOnly, signals)?;
        Ok(Self {
            signals,
            arrivals,
            interruptible_from: 0,
            is_released,
            running: None,
            command: None,
            cause: None,
        })
    }

    /// Returns a function that restores the signals' default actions. Call it once a signal could
    /// no longer lose the profile.
    pub fn signal_release(&self) -> impl FnOnce() + Send + use<> {
        let is_released = self.is_released.clone();
        move || is_released.store(true, Ordering::SeqCst)
    }

    pub fn end_with_processes(&mut self, processes: Vec<OwnedFd>) {
        self.running = Some(processes);
    }

    pub fn end_with_child(&mut self, child: Child, members: Members) -> Result<()> {
        let process = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
            .context("can't watch the command")?;
        self.running = Some(vec![process]);
        self.command = Some(RunningCommand { child, members, stopped_by: None });
        Ok(())
    }

    /// Returns the descriptors that become readable when [`Self::is_over`] may have changed.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.running.iter().flatten().map(OwnedFd::as_fd).chain([self.signal_descriptor()])
    }

    /// Returns a descriptor that becomes readable when [`Self::is_interrupted`] may have changed.
    pub fn signal_descriptor(&self) -> BorrowedFd<'_> {
        self.signals.get_read().as_fd()
    }

    pub fn has_command(&self) -> bool {
        self.command.is_some()
    }

    pub fn time_is_up(&mut self) {
        self.end(StopCause::Duration);
    }

    fn end(&mut self, cause: StopCause) {
        if self.cause.is_none() {
            self.cause = Some(cause);
            // A Ctrl-C may end the command a moment before it reaches us.
            self.interruptible_from = monotonic_ns() + SAME_SIGNAL_NS;
        }
    }

    pub fn is_over(&mut self) -> bool {
        // Every loop that follows a target calls this, so buffered messages are written here.
        messages::catch_up();
        if let Some(running) = &mut self.running {
            if wait(running.iter().map(OwnedFd::as_fd), Duration::ZERO) {
                running.retain(|process| !wait([process.as_fd()], Duration::ZERO));
            }
            if running.is_empty() {
                self.end(StopCause::Exit);
            }
        }
        if let Some(signal) = self.signals.pending().last() {
            self.end(StopCause::Signal(signal));
        }
        self.cause.is_some()
    }

    /// Returns whether the user wants no more waiting. That is so after any signal but the one that
    /// stopped the recording, and after a signal that came before the recording began.
    pub fn is_interrupted(&mut self) -> bool {
        let is_starting = self.cause.is_none();
        self.is_over();
        let (first, last) = (&self.arrivals.first, &self.arrivals.last);
        let (first, last) = (first.load(Ordering::SeqCst), last.load(Ordering::SeqCst));
        if (is_starting && last != 0) || last > first + SAME_SIGNAL_NS {
            self.interruptible_from = 0;
        }
        last > self.interruptible_from
    }

    /// Sends SIGTERM to our command if it still runs, unless the user's Ctrl-C has reached it too.
    pub fn stop_command(&mut self) {
        let Some(command) = self.command.as_mut().filter(|command| command.stopped_by.is_none())
        else {
            return;
        };
        if self.cause == Some(StopCause::Signal(SIGINT)) {
            let ours = self.arrivals.first.load(Ordering::SeqCst);
            // A signal to a group reaches its processes one after another.
            let delay = (ours + GROUP_DELIVERY_NS).saturating_sub(monotonic_ns());
            std::thread::sleep(Duration::from_nanos(delay));
            if command.members.command_interrupted() + SAME_SIGNAL_NS > ours {
                command.stopped_by = Some(Signal::INT);
                return;
            }
        }
        command.stopped_by = Some(Signal::TERM);
        for process in self.running.iter().flatten() {
            // It may have exited this instant.
            let _ = pidfd_send_signal(process, Signal::TERM);
        }
    }

    /// Gives a command time to stop, and returns our exit status.
    pub fn status(mut self) -> u8 {
        self.stop_command();
        let Some(RunningCommand { mut child, stopped_by, .. }) = self.command.take() else {
            return 0;
        };
        let (signal, timeout) = match stopped_by {
            Some(Signal::INT) => ("your Ctrl-C", Duration::MAX),
            _ => ("SIGTERM", TERMINATION_TIMEOUT),
        };
        let pid = child.id();
        let message = format!("waiting for the command (pid {pid}) to exit; Ctrl-C stops waiting");
        let has_exited = say_if_slow(Some(&message), || self.wait_for_exit(timeout));
        let status = has_exited.then(|| child.wait().ok()).flatten();
        if status.is_none() {
            warn(format_args!("the command (pid {pid}) has had {signal}, and still runs"));
        }
        match (self.cause, status) {
            (Some(StopCause::Duration), _) => 0,
            (_, Some(status)) => shell_status(status),
            (Some(StopCause::Signal(signal)), None) => 128 + signal as u8,
            (_, None) => 0,
        }
    }

    /// Waits for the command, and returns whether it has exited.
    fn wait_for_exit(&mut self, timeout: Duration) -> bool {
        let began = Instant::now();
        loop {
            let gives_up = self.is_interrupted() || began.elapsed() >= timeout;
            let has_exited = self.running.as_ref().is_none_or(Vec::is_empty);
            if has_exited || gives_up {
                return has_exited;
            }
            wait(self.descriptors(), timeout.saturating_sub(began.elapsed()));
        }
    }
}

impl Drop for StopCondition {
    /// Stops the command, so that our own failure doesn't leave it running.
    fn drop(&mut self) {
        self.stop_command();
    }
}

pub fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
