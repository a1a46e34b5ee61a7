//! Keeps any number of perf events open, whatever `ulimit -n` is.
//!
//! A thread's children get breakpoints only from an event on that thread, so a target that is
//! already running needs an event for each thread. `RLIMIT_NOFILE` applies to each descriptor table
//! separately. So all but a few events are opened and held by *keepers*: threads that each have
//! their own table.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread::JoinHandle;

use foldhash::HashMap;

use crate::host::sys::descriptors::leave_shared_table;
use crate::host::sys::perf::PerfEvent;

/// How many events are kept in the process's own table, so that a small target needs no keeper.
const MAX_SHARED: usize = 64;
const KEEPER_STACK_BYTES: usize = 256 << 10;

static SHARED: AtomicUsize = AtomicUsize::new(0);

/// Perf events, keyed by thread id.
type EventsByThread = HashMap<u32, PerfEvent>;

/// A perf event for each of some threads. Dropping this closes every event before it returns.
#[derive(Default)]
pub struct ThreadEvents {
    shared: EventsByThread,
    keepers: Vec<Keeper>,
    /// The index of the first keeper that may have room for more events.
    first_with_room: usize,
}

impl ThreadEvents {
    /// Opens an event for each thread that still exists.
    pub fn open(
        &mut self,
        mut tids: &[u32],
        open: impl Fn(u32) -> io::Result<PerfEvent> + Copy + Send + 'static,
    ) -> io::Result<()> {
        if SHARED.load(Ordering::Relaxed) + tids.len() <= MAX_SHARED {
            let before = self.shared.len();
            let opened = fill(&mut self.shared, tids, open);
            SHARED.fetch_add(self.shared.len() - before, Ordering::Relaxed);
            tids = &tids[opened?..];
        }
        while !tids.is_empty() {
            let is_new = self.first_with_room == self.keepers.len();
            if is_new {
                self.keepers.push(Keeper::start()?);
            }
            let wanted = tids.to_vec();
            let keeper = &self.keepers[self.first_with_room];
            let opened = keeper.run(move |table| fill(table, &wanted, open))??;
            if is_new && opened == 0 {
                return Err(io::Error::from_raw_os_error(libc::EMFILE));
            }
            tids = &tids[opened..];
            self.first_with_room += usize::from(!tids.is_empty());
        }
        Ok(())
    }

    /// Closes the events of the threads that `is_wanted` rejects, and returns how many events are
    /// left.
    pub fn retain(&mut self, is_wanted: fn(u32) -> bool) -> usize {
        let retain = move |table: &mut EventsByThread| {
            table.retain(|&tid, _| is_wanted(tid));
            table.len()
        };
        let (before, shared) = (self.shared.len(), retain(&mut self.shared));
        SHARED.fetch_sub(before - shared, Ordering::Relaxed);
        self.first_with_room = 0;
        shared + self.keepers.iter().flat_map(|keeper| keeper.run(retain)).sum::<usize>()
    }
}

impl Drop for ThreadEvents {
    fn drop(&mut self) {
        SHARED.fetch_sub(self.shared.len(), Ordering::Relaxed);
    }
}

/// Opens an event for each thread. Returns how many threads were handled before the descriptors ran
/// out.
fn fill(
    table: &mut EventsByThread,
    tids: &[u32],
    open: impl Fn(u32) -> io::Result<PerfEvent>,
) -> io::Result<usize> {
    for (done, &tid) in tids.iter().enumerate() {
        match open(tid) {
            Ok(event) => drop(table.insert(tid, event)),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Ok(done),
            Err(error) => return Err(error),
        }
    }
    Ok(tids.len())
}

/// Work for a keeper. It must neither capture a descriptor nor return one, since the numbers mean
/// nothing in another table.
type Job = Box<dyn FnOnce(&mut EventsByThread) + Send>;

struct Keeper {
    jobs: Option<mpsc::Sender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let builder = std::thread::Builder::new().name("keeper".into());
        let thread = builder.stack_size(KEEPER_STACK_BYTES).spawn(move || {
            let mut table = EventsByThread::default();
            queue.into_iter().for_each(|job| job(&mut table));
        })?;
        let keeper = Self { jobs: Some(jobs), thread: Some(thread) };
        keeper.run(|_| leave_shared_table())??;
        Ok(keeper)
    }

    fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut EventsByThread) -> T + Send + 'static,
    ) -> io::Result<T> {
        let (reply, result) = mpsc::channel();
        if let Some(jobs) = &self.jobs {
            // If this fails, `reply` is dropped, and so the wait for the result fails too.
            let _ = jobs.send(Box::new(move |table| drop(reply.send(job(table)))));
        }
        result.recv().map_err(io::Error::other)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
