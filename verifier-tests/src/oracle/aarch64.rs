//! What the oracle knows of aarch64.

use std::io;
use std::sync::LazyLock;

use ehbpf_compiler::arch::aarch64::{VG, X30, x};
use ehbpf_compiler::{Arch, Register, Registers};

use super::ptrace::{self, Pid, UserRegisters};
use super::shadow::Flow;
use super::space::Memory;

/// Where a handler finds the interrupted pc, from its stack pointer on entry: past the
/// `siginfo_t`, the start of the `ucontext_t`, the fault address, x0 to x30 and sp.
pub const SIGNAL_FRAME_PC: u64 = 128 + 176 + 8 + 32 * 8;
pub const SYSTEM_CALL_BYTES: u64 = 4;
pub const SYSTEM_CALL_NUMBER: Register = x(8);
/// How far a call moves the stack pointer.
pub const PUSHED_BY_CALL: u64 = 0;

/// The SVE vector length of this thread, which the traced program inherits.
static VECTOR_BYTES: LazyLock<Option<u64>> = LazyLock::new(ptrace::vector_bytes);

pub fn registers(r: &UserRegisters) -> Registers {
    let mut registers = Registers::new(r.pc, r.sp, r.regs[29]);
    for (number, value) in (0..).zip(r.regs) {
        registers.set(x(number), value);
    }
    if let Some(bytes) = *VECTOR_BYTES {
        registers.set(VG, bytes / 8);
    }
    registers
}

/// Returns the return address of a thread that is at a function's first instruction.
pub fn return_address(registers: &Registers, _: &mut Memory) -> u64 {
    // `retab` leaves the pointer's signature in the link register.
    registers.get(X30).unwrap_or(0) & !Arch::Aarch64.usual_pointer_auth_mask()
}

pub fn flow(pc: u64, memory: &Memory) -> Flow {
    let word = u32::from_le_bytes(memory.instruction(pc));
    // Bit 24 picks the forms that authenticate with a register; others do so by bits 10 and 11.
    match word {
        _ if word & 0xffe0_001f == 0xd400_0001 => Flow::SystemCall,
        _ if word & 0xfc00_0000 == 0x9400_0000 => Flow::Call { returns_to: pc + 4 },
        _ if word & 0xfeff_f000 == 0xd63f_0000 => Flow::Call { returns_to: pc + 4 },
        _ if word & 0xffff_f000 == 0xd65f_0000 => Flow::Return,
        _ if word & 0xfeff_f000 == 0xd61f_0000 => Flow::IndirectJump,
        _ if word & 0x3fa0_7c00 == 0x0800_7c00 => Flow::Exclusive,
        _ => Flow::Other,
    }
}

/// Each stop makes the CPU forget an exclusive load, so that the store which pairs with it would
/// fail for ever. This remembers the load, and does the store for the task.
#[derive(Default)]
pub struct ExclusiveMonitor {
    /// The address of the last exclusive load, and the value that it read.
    loaded: Option<(u64, Option<u64>)>,
}

impl ExclusiveMonitor {
    /// Handles the exclusive load or store that the task is at. Returns whether it was emulated.
    pub fn intercept(&mut self, task: Pid, memory: &mut Memory) -> io::Result<bool> {
        let mut r = ptrace::registers(task)?;
        let word = u32::from_le_bytes(memory.instruction(r.pc));
        let [source, base, status] = [0, 5, 16].map(|shift| (word >> shift & 31) as usize);
        let address = r.regs.get(base).copied().unwrap_or(r.sp);
        let mut contents = || Some((address, memory.word(address & !7)));
        match word & 0x3fe0_7c00 {
            0x0840_7c00 => self.loaded = contents(),
            0x0800_7c00 if self.loaded.take() == contents() => {
                let value = r.regs.get(source).copied().unwrap_or(0);
                memory.write(address, &value.to_le_bytes()[..1 << (word >> 30)])?;
                if let Some(status) = r.regs.get_mut(status) {
                    *status = 0;
                }
                r.pc += 4;
                ptrace::set_registers(task, r)?;
                return Ok(true);
            }
            _ => {}
        }
        Ok(false)
    }
}
