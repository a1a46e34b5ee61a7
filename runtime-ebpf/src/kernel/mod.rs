//! Reads the running kernel's structs, using offsets from its BTF.

pub mod abi;
pub mod symbol;
pub mod task;

use ehbpf_ir::{Builder, Field, Helper, Int, IntoInt, Ptr, Width, field};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::generator::Generator;
use crate::layout::Control;

const CGROUP_ID_PATH: [(&str, &str); 4] =
    [("task_struct", "cgroups"), ("css_set", "dfl_cgrp"), ("cgroup", "kn"), ("kernfs_node", "id")];

macro_rules! kernel_layout {
    ($($name:ident = $structure:ident $($path:literal)|+,)* ; $($optional:ident = $owner:ident $place:literal,)*) => {
        /// Byte offsets in the kernel's structs.
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct KernelLayout {
            $(pub(crate) $name: u64,)*
            $(pub(crate) $optional: u64,)*
            /// Which argument of `mmap_lock_released` says that the lock was held for writing.
            pub(crate) write_argument: u64,
            /// The offset of the byte of `task_struct` that holds `in_execve`, and the mask of that
            /// bit.
            pub(crate) task_in_exec: u64,
            pub(crate) in_exec_mask: u64,
            /// The offset of `thread_info.status`, which exists only on x86-64.
            pub(crate) task_status: u64,
            /// The offset of the SVE vector length in bytes, which exists only on aarch64.
            pub(crate) task_vector_bytes: u64,
            /// This is zero in a uniprocessor kernel.
            pub(crate) task_on_cpu: u64,
            /// The chain of offsets from a task to its cgroup's id. All are zero in a kernel with
            /// no cgroups.
            pub(crate) cgroup_id_path: [u64; 4],
        }

        impl KernelLayout {
            /// Builds the layout. `bit_offset` returns the offset in bits of a struct's field, and
            /// `arguments` returns a tracepoint's number of arguments.
            pub fn new<E>(
                bit_offset: impl Fn(&str, &str) -> Result<u32, E>,
                arguments: impl Fn(&str) -> Result<u32, E>,
            ) -> Result<Self, E> {
                // A field may have had other names in older kernels.
                let offset = |structure, paths: &[&str]| {
                    let found = paths.iter().map(|path| bit_offset(structure, path));
                    found.reduce(Result::or).expect("a path").map(|bits| u64::from(bits / 8))
                };
                let in_exec = bit_offset("task_struct", "in_execve")?;
                let required = Self {
                    $($name: offset(stringify!($structure), &[$($path),+])?,)*
                    write_argument: arguments("mmap_lock_released")?.saturating_sub(1).into(),
                    task_in_exec: (in_exec / 8).into(),
                    in_exec_mask: 1 << (in_exec % 8),
                    task_status: offset("task_struct", &["thread_info.status"]).unwrap_or(0),
                    task_vector_bytes: offset("task_struct", &["thread.vl"]).unwrap_or(0),
                    task_on_cpu: offset("task_struct", &["on_cpu"]).unwrap_or(0),
                    cgroup_id_path: CGROUP_ID_PATH
                        .map(|(structure, field)| offset(structure, &[field]).unwrap_or(0)),
                    ..Self::default()
                };
                let with_uprobes =
                    || Some(Self { $($optional: offset(stringify!($owner), &[$place]).ok()?,)* ..required });
                Ok(with_uprobes().unwrap_or(required))
            }
        }
    };
}

kernel_layout! {
    task_flags = task_struct "flags",
    task_state = task_struct "__state",
    task_exit_state = task_struct "exit_state",
    task_runtime = task_struct "se.sum_exec_runtime",
    task_voluntary_switches = task_struct "nvcsw",
    task_forced_switches = task_struct "nivcsw",
    task_pid = task_struct "pid",
    task_tgid = task_struct "tgid",
    task_start_time = task_struct "start_time",
    task_execs = task_struct "self_exec_id",
    task_comm = task_struct "comm",
    task_mm = task_struct "mm",
    task_files = task_struct "files",
    task_signal = task_struct "signal",
    task_group_leader = task_struct "group_leader",
    task_thread_pid = task_struct "thread_pid",
    task_thread_pointer = task_struct "thread.fsbase" | "thread.uw.tp_value",
    task_signal_stack = task_struct "sas_ss_sp",
    task_signal_stack_size = task_struct "sas_ss_size",
    signal_live = signal_struct "live",
    mm_start_code = mm_struct "start_code",
    mm_start_stack = mm_struct "start_stack",
    mm_arguments_start = mm_struct "arg_start",
    mm_arguments_end = mm_struct "arg_end",
    mm_environment_end = mm_struct "env_end",
    mm_exe_file = mm_struct "exe_file",
    vma_start = vm_area_struct "vm_start",
    vma_end = vm_area_struct "vm_end",
    vma_file = vm_area_struct "vm_file",
    vma_page_offset = vm_area_struct "vm_pgoff",
    files_table = files_struct "fdt",
    table_files = fdtable "fd",
    file_inode = file "f_inode",
    inode_size = inode "i_size",
    inode_modified = inode "i_mtime_nsec" | "__i_mtime.tv_nsec" | "i_mtime.tv_nsec",
    pid_level = pid "level",
    pid_numbers = pid "numbers",
    upid_number = upid "nr",
    upid_namespace = upid "ns",
    ;
    // The following are all zero in a kernel with no uprobes.
    task_uprobes = task_struct "utask",
    uprobes_returns = uprobe_task "return_instances",
    uprobes_probed = uprobe_task "vaddr",
    uprobes_copy = uprobe_task "xol_vaddr",
    uprobe_offset = trace_uprobe "offset",
    return_sp = return_instance "stack",
    return_address = return_instance "orig_ret_vaddr",
    return_next = return_instance "next",
    mm_uprobe_area = mm_struct "uprobes_state.xol_area",
    area_trampoline = xol_area "vaddr",
}

/// Names one of [`KernelLayout`]'s offsets, for [`Generator::offset`].
macro_rules! member {
    ($name:ident) => {
        ehbpf_ir::field!($crate::KernelLayout, $name)
    };
}
pub(crate) use member;

impl KernelLayout {
    /// Whether `mmap_lock_released` has a cgroup's path among its arguments. The kernel then builds
    /// that under a global lock, for every process, before any program on the tracepoint runs.
    pub fn has_costly_lock_tracepoint(&self) -> bool {
        self.write_argument > 1
    }

    pub(crate) fn get(&self, member: Field) -> u64 {
        u64::read_from_prefix(&self.as_bytes()[member.offset..]).expect("a field of the layout").0
    }
}

impl Generator<'_> {
    /// Returns the offset of a kernel struct's member. It is a constant, except in portable code,
    /// which loads it from `Control`.
    pub fn offset<'f>(&self, b: &'f Builder<'f>, member: Field) -> Int<'f> {
        if self.config.is_portable {
            return self.control(b).load(field!(Control, kernel).then(member));
        }
        b.int(self.config.kernel.get(member))
    }

    /// Follows a chain of pointers from the kernel struct at `address`. Returns the last word read,
    /// or 0 if a read fails.
    pub fn follow<'f, const N: usize>(&self, address: Int<'f>, path: [Field; N]) -> Int<'f> {
        let b = address.builder();
        path.into_iter().fold(address, |address, next| read_kernel(address, self.offset(b, next)))
    }

    /// Reads a field of the current task. The verifier allows a direct load only at a constant
    /// offset, so portable code uses a helper.
    pub fn task_field<'f>(&self, b: &'f Builder<'f>, member: Field, width: Width) -> Int<'f> {
        if self.config.is_portable {
            let word = self.follow(current_task(b), [member]);
            return word & (u64::MAX >> (64 - width.bits()));
        }
        (b.call_ptr(Helper::GetCurrentTaskBtf, ()) + self.offset(b, member)).load_width(width)
    }
}

pub fn current_task<'f>(b: &'f Builder<'f>) -> Int<'f> {
    b.call(Helper::GetCurrentTask, ())
}

/// Returns a pointer's address as a value that the verifier takes for a plain number.
pub fn as_scalar(pointer: Ptr<'_>) -> Int<'_> {
    let (b, copy) = (pointer.builder(), pointer.builder().slot(8));
    b.temp_word().store64(0, pointer);
    b.call(Helper::ProbeReadKernel, (copy, 8, b.temp_word()));
    copy.load64(0)
}

/// Reads eight bytes of kernel memory at `address + offset`. Returns 0 on failure.
pub fn read_kernel<'f>(address: Int<'f>, offset: impl IntoInt<'f>) -> Int<'f> {
    read(Helper::ProbeReadKernel, address + offset)
}

/// Reads eight bytes of the current process's memory. Returns 0 on failure.
pub fn read_user(address: Int<'_>) -> Int<'_> {
    read(Helper::ProbeReadUser, address)
}

/// Both helpers zero their buffer on failure, so their result needn't be checked.
fn read(helper: Helper, address: Int<'_>) -> Int<'_> {
    let b = address.builder();
    let value = b.temp_word();
    b.call(helper, (value, 8, address));
    value.load64(0)
}
