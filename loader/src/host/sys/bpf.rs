//! The parts of `bpf(2)` that aya leaves out.

use std::fs::File;
use std::io::{self, Read};
use std::mem::{size_of, zeroed};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use aya_obj::generated::{BPF_F_SLEEPABLE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_info};

use super::{adopt, checked};

/// The size of the buffer for the verifier's log. Of a longer log, Linux 6.4 and later keep the
/// end, and older kernels keep the beginning.
const LOG_BYTES: usize = 64 << 20;
const INSTRUCTION_BYTES: usize = 8;
const FUNC_INFO_BYTES: usize = 8;

/// A linked program, ready for the verifier.
pub struct ProgramImage<'a> {
    pub name: &'a str,
    pub program_type: u32,
    pub may_sleep: bool,
    pub license: &'a std::ffi::CStr,
    pub instructions: &'a [u8],
    pub func_info: &'a [u8],
    pub btf: BorrowedFd<'a>,
    pub target: Option<TracingTarget>,
}

/// Where a tracing program will be attached, which the verifier must know. Each variant holds the
/// id of a function in the kernel's BTF.
#[derive(Clone, Copy, Debug)]
pub enum TracingTarget {
    FunctionExit(u32),
    /// An iterator, whose program may sleep.
    Iterator(u32),
}

/// What the kernel has measured about a loaded program.
#[derive(Clone, Copy, Debug)]
pub struct ProgramInfo {
    pub verified_instructions: u32,
    /// The total time that the program has run. Like `runs`, it is zero unless run-time statistics
    /// are on.
    pub run_time: Duration,
    pub runs: u64,
}

fn blank() -> bpf_attr {
    // SAFETY: every member of the union is made of integers.
    unsafe { zeroed() }
}

/// # Safety
/// Each address in `attr` points to live memory of the size that `command` expects.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<libc::c_long> {
    // SAFETY: the caller guarantees that the addresses in `attr` are valid.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command as u32, attr, size_of::<bpf_attr>()) })
}

/// # Safety
/// As for [`bpf`], and `command` returns a descriptor.
unsafe fn open(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    loop {
        // SAFETY: the caller guarantees that the addresses in `attr` are valid.
        match unsafe { bpf(command, attr) } {
            // The verifier gives up when a signal arrives.
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => {}
            // SAFETY: the call made this descriptor.
            result => return result.map(|descriptor| unsafe { adopt(descriptor) }),
        }
    }
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.__bindgen_anon_7.btf = btf.as_ptr() as u64;
    attr.__bindgen_anon_7.btf_size = btf.len() as u32;
    // SAFETY: `btf` outlives the call.
    unsafe { open(bpf_cmd::BPF_BTF_LOAD, &mut attr) }
}

pub fn load_program(image: &ProgramImage<'_>) -> io::Result<OwnedFd> {
    load_with_log(image, &mut [])
}

/// Loads the program again with logging on, and returns the verifier's log.
pub fn verifier_log(image: &ProgramImage<'_>) -> String {
    let mut log = vec![0; LOG_BYTES];
    // Only the log is wanted.
    let _ = load_with_log(image, &mut log);
    let end = log.iter().position(|&byte| byte == 0).unwrap_or(log.len());
    String::from_utf8_lossy(&log[..end]).into_owned()
}

fn load_with_log(image: &ProgramImage<'_>, log: &mut [u8]) -> io::Result<OwnedFd> {
    let mut attr = blank();
    // SAFETY: every member of the union is made of integers.
    let load = unsafe { &mut attr.__bindgen_anon_3 };
    load.prog_type = image.program_type;
    load.prog_flags = if image.may_sleep { BPF_F_SLEEPABLE } else { 0 };
    load.insns = image.instructions.as_ptr() as u64;
    load.insn_cnt = (image.instructions.len() / INSTRUCTION_BYTES) as u32;
    load.license = image.license.as_ptr() as u64;
    load.prog_btf_fd = image.btf.as_raw_fd() as u32;
    load.func_info = image.func_info.as_ptr() as u64;
    load.func_info_rec_size = FUNC_INFO_BYTES as u32;
    load.func_info_cnt = (image.func_info.len() / FUNC_INFO_BYTES) as u32;
    match image.target {
        Some(TracingTarget::FunctionExit(function)) => {
            load.expected_attach_type = bpf_attach_type::BPF_TRACE_FEXIT as u32;
            load.attach_btf_id = function;
        }
        Some(TracingTarget::Iterator(function)) => {
            load.expected_attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
            load.attach_btf_id = function;
        }
        None => {}
    }
    let room = load.prog_name.len() - 1;
    for (slot, byte) in load.prog_name.iter_mut().zip(image.name.bytes().take(room)) {
        *slot = byte as libc::c_char;
    }
    if !log.is_empty() {
        load.log_level = 1;
        load.log_buf = log.as_mut_ptr() as u64;
        load.log_size = log.len() as u32;
    }
    // SAFETY: `image` and `log` outlive the call, and the counts come from their lengths.
    unsafe { open(bpf_cmd::BPF_PROG_LOAD, &mut attr) }
}

pub fn program_info(program: BorrowedFd<'_>) -> io::Result<ProgramInfo> {
    // SAFETY: the struct is made of integers.
    let mut info: bpf_prog_info = unsafe { zeroed() };
    let mut attr = blank();
    attr.info.bpf_fd = program.as_raw_fd() as u32;
    attr.info.info = &raw mut info as u64;
    attr.info.info_len = size_of::<bpf_prog_info>() as u32;
    // SAFETY: `info` outlives the call, and its own pointers are null.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
    Ok(ProgramInfo {
        verified_instructions: info.verified_insns,
        run_time: Duration::from_nanos(info.run_time_ns),
        runs: info.run_cnt,
    })
}

/// Makes the kernel time every BPF program, until the returned descriptor is closed.
pub fn enable_run_time_statistics() -> io::Result<OwnedFd> {
    // SAFETY: the command takes no address.
    unsafe { open(bpf_cmd::BPF_ENABLE_STATS, &mut blank()) }
}

pub fn attach_raw_tracepoint(
    program: BorrowedFd<'_>,
    name: &std::ffi::CStr,
) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.raw_tracepoint.name = name.as_ptr() as u64;
    attr.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: `name` outlives the call.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attr) }
}

/// Attaches a program to the [`TracingTarget::FunctionExit`] that it was loaded for.
pub fn attach_function_exit(program: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the command gets no address.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attr) }
}

/// A task iterator's link, which can be run any number of times.
pub struct TaskIterator(OwnedFd);

impl TaskIterator {
    /// Links an iterator program to the thread `tid` or, with `None`, to every thread in our PID
    /// namespace.
    pub fn new(program: BorrowedFd<'_>, tid: Option<u32>) -> io::Result<Self> {
        // The `task` case of `union bpf_iter_link_info`: a tid, a pid and a pidfd.
        let tasks = [tid.unwrap_or(0), 0, 0];
        let mut attr = blank();
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.attach_type = bpf_attach_type::BPF_TRACE_ITER as u32;
        attr.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info = tasks.as_ptr() as u64;
        attr.link_create.__bindgen_anon_3.__bindgen_anon_1.iter_info_len =
            size_of_val(&tasks) as u32;
        // SAFETY: `tasks` outlives the call.
        unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut attr) }.map(Self)
    }

    /// Runs the program for each task, and returns what it wrote.
    pub fn run(&self) -> io::Result<Vec<u8>> {
        let mut attr = blank();
        attr.iter_create.link_fd = self.0.as_raw_fd() as u32;
        // SAFETY: the command takes no address.
        let mut output = File::from(unsafe { open(bpf_cmd::BPF_ITER_CREATE, &mut attr) }?);
        let mut bytes = Vec::new();
        loop {
            match output.read_to_end(&mut bytes) {
                // The kernel returns `EAGAIN` after a million tasks with no output.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map(|_| bytes),
            }
        }
    }
}

/// Attaches a program to a perf event until the returned link is closed. The program gets `cookie`
/// from `bpf_get_attach_cookie`.
pub fn link_perf_event(
    program: BorrowedFd<'_>,
    event: BorrowedFd<'_>,
    cookie: u64,
) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    attr.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
    attr.link_create.attach_type = bpf_attach_type::BPF_PERF_EVENT as u32;
    attr.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    // SAFETY: the command takes no address.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, &mut attr) }
}

/// Runs a raw tracepoint program once, on this thread, and returns its result.
pub fn run_raw_tracepoint(program: BorrowedFd<'_>, arguments: &[u64]) -> io::Result<u32> {
    let mut attr = blank();
    attr.test.prog_fd = program.as_raw_fd() as u32;
    if !arguments.is_empty() {
        attr.test.ctx_in = arguments.as_ptr() as u64;
        attr.test.ctx_size_in = size_of_val(arguments) as u32;
    }
    // SAFETY: `arguments` outlives the call.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr) }?;
    // SAFETY: every member of the union is made of integers.
    Ok(unsafe { attr.test.retval })
}

/// Forbids further changes to a map by system calls.
pub fn freeze(map: BorrowedFd<'_>) -> io::Result<()> {
    let mut attr = blank();
    attr.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    // SAFETY: the command takes no address.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut attr) }.map(drop)
}

/// Puts a descriptor into a program array or a cgroup array, or with `None` empties the slot.
pub fn set_slot(
    array: BorrowedFd<'_>,
    index: u32,
    value: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let descriptor = value.map(|value| value.as_raw_fd());
    let mut attr = blank();
    attr.__bindgen_anon_2.map_fd = array.as_raw_fd() as u32;
    attr.__bindgen_anon_2.key = &raw const index as u64;
    let command = match &descriptor {
        Some(descriptor) => {
            attr.__bindgen_anon_2.__bindgen_anon_1.value = std::ptr::from_ref(descriptor) as u64;
            bpf_cmd::BPF_MAP_UPDATE_ELEM
        }
        None => bpf_cmd::BPF_MAP_DELETE_ELEM,
    };
    // SAFETY: both kinds of array have four-byte keys and values, which outlive the call.
    unsafe { bpf(command, &mut attr) }.map(drop)
}
