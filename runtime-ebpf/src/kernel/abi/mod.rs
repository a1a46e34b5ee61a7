//! What the kernel saves of a thread, and where, on each machine.

mod aarch64;
mod x86_64;

use ehbpf_compiler::{Arch, Register};
use ehbpf_ir::{Cond, Field, Int, Ptr, field};

use crate::generator::Generator;
use crate::layout::Control;

/// Code may keep data this far below the stack pointer: in x86-64's red zone, or as Go does.
pub const RED_ZONE: u32 = 128;

/// Offsets in the `ucontext_t` of a signal frame, which is aligned to 16.
pub const SIGNAL_STACK: u32 = 16;
pub const SIGNAL_STACK_SIZE: u32 = 32;

/// Each `Ptr` is to a `struct pt_regs`, which a perf event's context starts with too.
pub struct Abi {
    /// The word of that struct for each register, by DWARF number up to the pc's.
    words: &'static [u8],
    /// The number of the system call that the thread is in, or else negative. It is signed.
    pub system_call: Field,
    pub arguments: [Register; 4],
    /// Where Go code keeps the address of its goroutine's `g`.
    pub goroutine: Register,
    pub calls: SystemCalls,
    /// In `thread_info.status`: the system call is a 32-bit one, or an exec of a 32-bit program.
    pub in_foreign_call: Option<u32>,
    /// A call pushes this much.
    pub return_address_bytes: u32,
    /// The one byte of a breakpoint, if that leaves the pc after itself.
    pub passed_breakpoint: Option<u8>,
    /// The length of every instruction, if they have one.
    pub instruction_bytes: Option<u32>,
    /// The offset of sp in a signal frame's `ucontext_t`.
    pub signal_sp: u32,
    /// The most that lies between that struct and the top of a signal stack.
    pub signal_depth: u32,
    /// Whether a load may give an older value than one that came before it.
    pub reorders_loads: bool,
    pub is_user_mode: fn(Ptr<'_>) -> Cond,
    pub is_native: fn(Ptr<'_>) -> Cond,
    /// The pc of a thread that is in the kernel. A signal trampoline ends with its system call, so
    /// while that runs, the saved pc is already past the trampoline's rule.
    pub pc_in_kernel: fn(Ptr<'_>) -> Int<'_>,
}

pub struct SystemCalls {
    pub mmap: u32,
    pub mprotect: u32,
    pub pkey_mprotect: u32,
    pub mremap: u32,
    pub shmat: u32,
    pub execve: u32,
    pub execveat: u32,
}

impl Abi {
    pub fn of(arch: Arch) -> &'static Self {
        match arch {
            Arch::X86_64 => &x86_64::ABI,
            Arch::Aarch64 => &aarch64::ABI,
            other => unreachable!("the compiler has {other}, and the runtime doesn't"),
        }
    }

    /// Where a general register or the pc is in the kernel's saved registers.
    pub fn saved(&self, register: Register) -> Field {
        word(self.words[usize::from(register.0)] as usize)
    }
}

const fn word(index: usize) -> Field {
    Field::new(8 * index, 8)
}

impl Generator<'_> {
    pub fn abi(&self) -> &'static Abi {
        Abi::of(self.config.arch)
    }

    /// A pointer without its tag, which the kernel's helpers don't ignore as the processor does.
    pub fn untagged<'f>(&self, pointer: Int<'f>) -> Int<'f> {
        match self.config.arch.tag_mask() {
            0 => pointer,
            tag => pointer & !tag,
        }
    }

    /// Whether the place of a signature is known only at run time.
    pub fn reads_address_bits(&self) -> bool {
        self.config.is_portable && self.config.arch.usual_pointer_auth_mask() != 0
    }

    /// A return address without its signature.
    pub fn stripped<'f>(&self, address: Int<'f>) -> Int<'f> {
        let (b, arch) = (address.builder(), self.config.arch);
        if arch.usual_pointer_auth_mask() == 0 {
            address
        } else if self.config.is_portable {
            self.untagged(address) & !self.control(b).load(field!(Control, pointer_auth_mask))
        } else {
            address & !(self.config.pointer_auth_mask | arch.tag_mask())
        }
    }
}
