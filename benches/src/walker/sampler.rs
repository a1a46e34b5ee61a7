//! Interrupts this process, which has one thread, with a timer on its CPU time.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

type Handler<'a> = &'a mut dyn FnMut(&libc::ucontext_t);

static HANDLER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// Runs `work`, and interrupts it with `handler` at every tick. `handler` must not allocate.
pub fn sample<T>(mut handler: Handler, work: impl FnOnce() -> T) -> T {
    struct Stop;
    impl Drop for Stop {
        fn drop(&mut self) {
            HANDLER.store(null_mut(), Ordering::SeqCst);
            set_timer(0);
        }
    }
    HANDLER.store((&raw mut handler).cast(), Ordering::SeqCst);
    let _stop = Stop;
    // SAFETY: zeros are a valid `sigaction`, and `on_signal` has the signature that SA_SIGINFO asks
    // for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_signal as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        libc::sigaction(libc::SIGPROF, &action, null_mut());
    }
    set_timer(1000);
    work()
}

fn set_timer(microseconds: i64) {
    let period = libc::timeval { tv_sec: 0, tv_usec: microseconds };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the new value is valid, and the old isn't asked for.
    unsafe { libc::setitimer(libc::ITIMER_PROF, &timer, null_mut()) };
}

extern "C" fn on_signal(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the pointer is set only while `sample` holds the handler, the signal is blocked while
    // this runs, and the kernel passes a `ucontext_t`.
    unsafe {
        if let Some(handler) = HANDLER.load(Ordering::SeqCst).cast::<Handler>().as_mut() {
            handler(&*context.cast());
        }
    }
}

/// Reads the interrupted stack in place, from its red zone up to `top`.
pub fn stack_reader(context: &libc::ucontext_t, top: u64) -> impl Fn(u64) -> Option<u64> + Copy {
    let bottom = context.uc_mcontext.gregs[libc::REG_RSP as usize] as u64 - 128;
    move |address| {
        (bottom..=top - 8)
            .contains(&address)
            // SAFETY: all of that range is mapped, and nothing writes to it while the handler runs.
            .then(|| unsafe { (address as *const u64).read_unaligned() })
    }
}
