//! Finishes in user space a walk that BPF couldn't, from the registers and stack that it sent.

use std::sync::Arc;

use ehbpf_compiler::{Arch, Incomplete, Outcome, Walker};
use ehbpf_runtime::layout::{PendingReturn, Registers, Sample};

use crate::binary::Binary;
use crate::process::{AddressSpace, Code};
use crate::sys::cpu::pointer_auth_mask;

pub struct Snapshot {
    pub sample: Sample,
    /// Innermost first.
    pub kernel: Vec<u64>,
    registers: ehbpf_compiler::Registers,
    /// Stretches of memory, each with its address.
    memory: Vec<(u64, Vec<u8>)>,
    returns: Returns,
}

/// The return addresses that uretprobes have replaced with that of a trampoline.
#[derive(Default)]
pub struct Returns {
    pub trampoline: u64,
    pub pending: Vec<PendingReturn>,
}

impl Returns {
    /// What belongs where `word` is, at `address`: a return address is kept at or below the stack
    /// pointer that its function began with.
    fn undo(&self, word: u64, address: u64) -> u64 {
        let untagged = |pointer: u64| pointer & !Arch::HOST.tag_mask();
        let above =
            self.pending.iter().filter(|pending| untagged(pending.entry_sp) >= untagged(address));
        let bare = untagged(word) & !pointer_auth_mask();
        let nearest =
            (bare == self.trampoline).then(|| above.min_by_key(|pending| pending.entry_sp));
        nearest.flatten().map_or(word, |pending| pending.address)
    }
}

pub struct Walk {
    /// Innermost first, each the address to look up.
    pub frames: Vec<u64>,
    pub incomplete: Option<Incomplete>,
    /// What the walk waits for, if it ended with [`Incomplete::NotReady`].
    pub uncompiled: Option<Arc<Binary>>,
}

impl Snapshot {
    pub fn new(
        sample: Sample,
        saved: Registers,
        kernel: Vec<u64>,
        pieces: Vec<(u64, Vec<u8>)>,
        returns: Returns,
    ) -> Self {
        let mut registers = ehbpf_compiler::Registers::new(0, 0, 0);
        for (cell, value) in (0..).zip(saved.cells) {
            if let Some(register) = Arch::HOST.register(cell) {
                registers.set(register, value);
            }
        }
        registers.set_pointer_auth_mask(pointer_auth_mask());
        if let Some(link) = Arch::HOST.link() {
            registers.set(link, returns.undo(saved.cells[usize::from(link.0)], registers.sp()));
        }
        let mut memory: Vec<(u64, Vec<u8>)> = Vec::new();
        for (address, bytes) in pieces {
            match memory.last_mut() {
                Some((start, before)) if start.wrapping_add(before.len() as u64) == address => {
                    before.extend(bytes)
                }
                _ => memory.push((address, bytes)),
            }
        }
        Self { sample, kernel, registers, memory, returns }
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.memory.iter().map(|(_, bytes)| bytes.capacity()).sum::<usize>()
    }

    /// The live stack has moved on, so a walk that leaves the snapshot ends there.
    pub fn walk(&self, walker: &mut Walker, space: &AddressSpace) -> Walk {
        let mut walk = self.walk_with(walker, space, |address| self.read(address));
        // If none of the stack could be read, a larger snapshot would not have helped.
        if walk.incomplete == Some(Incomplete::UnreadableStack) && self.has_stack() {
            walk.incomplete = Some(Incomplete::SnapshotCut);
        }
        walk
    }

    /// Walks from its registers, through the words that `read` gives.
    pub fn walk_with(
        &self,
        walker: &mut Walker,
        space: &AddressSpace,
        mut read: impl FnMut(u64) -> Option<u64>,
    ) -> Walk {
        let mut uncompiled = None;
        let code_at = |address| match space.find(address).map(|mapping| &mapping.code) {
            None => ehbpf_compiler::Code::Unknown,
            Some(Code::Jit) => ehbpf_compiler::Code::Jit,
            Some(Code::Binary { binary, bias }) => match binary.compiled() {
                Some(Ok(artifact)) => {
                    ehbpf_compiler::Code::Table { table: artifact.table(), bias: *bias }
                }
                Some(Err(_)) => ehbpf_compiler::Code::Unusable,
                None => {
                    uncompiled = Some(binary.clone());
                    ehbpf_compiler::Code::NotReady
                }
            },
        };
        let read = |address| Some(self.returns.undo(read(address)?, address));
        let stack = walker.walk(&self.registers, read, code_at);
        let incomplete = match stack.outcome {
            Outcome::Whole => None,
            Outcome::Incomplete(reason) => Some(reason),
        };
        Walk {
            frames: stack.frames.iter().map(|frame| frame.lookup_address()).collect(),
            incomplete,
            uncompiled,
        }
    }

    /// Whether it has any memory but the instruction's.
    fn has_stack(&self) -> bool {
        let pc = self.registers.pc();
        self.memory.iter().any(|(start, bytes)| pc.wrapping_sub(*start) >= bytes.len() as u64)
    }

    fn read(&self, address: u64) -> Option<u64> {
        self.memory.iter().rev().find_map(|(start, bytes)| {
            let word =
                bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..)?.first_chunk()?;
            Some(u64::from_ne_bytes(*word))
        })
    }
}
