//! What BPF sends of a thread when user space has to walk its stack.

use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::{MAX_SCANNED, PAGE, PendingReturn, SampleHeader, UserRegisters};

use crate::host::sys::cpu::pointer_auth_mask;
use crate::process::RuntimeAddress;

/// A sample that BPF couldn't walk, with a copy of the thread's registers and stack.
pub struct Snapshot {
    pub sample: SampleHeader,
    pub context: ThreadContext,
    /// The kernel's frames, innermost first.
    pub kernel: Vec<RuntimeAddress>,
    /// The words of a runtime's chain, which BPF has read since no copy of the stack holds them.
    pub links: Vec<u64>,
    /// Stretches of memory, each with its address.
    memory: Vec<(u64, Vec<u8>)>,
}

/// The state of a thread that a walk starts from.
pub struct ThreadContext {
    pub registers: ehbpf_compiler::Registers,
    pub returns: ReplacedReturns,
}

/// The return addresses that uretprobes have replaced with the address of a trampoline.
#[derive(Default)]
pub struct ReplacedReturns {
    pub trampoline: u64,
    pub pending: Vec<PendingReturn>,
}

impl ReplacedReturns {
    /// Given the `word` that was read at `address`, returns what was there before any uretprobe
    /// replaced it. A function keeps its return address at or below the stack pointer that it began
    /// with.
    pub fn undo(&self, word: u64, address: u64) -> u64 {
        let untagged = |pointer: u64| pointer & !Arch::HOST.tag_mask();
        let above =
            self.pending.iter().filter(|pending| untagged(pending.entry_sp) >= untagged(address));
        let bare = untagged(word) & !pointer_auth_mask();
        let nearest =
            (bare == self.trampoline).then(|| above.min_by_key(|pending| pending.entry_sp));
        nearest.flatten().map_or(word, |pending| pending.address)
    }
}

impl ThreadContext {
    pub fn new(saved: UserRegisters, returns: ReplacedReturns) -> Self {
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
        Self { registers, returns }
    }
}

impl Snapshot {
    pub(super) fn new(
        sample: SampleHeader,
        context: ThreadContext,
        kernel: Vec<RuntimeAddress>,
        pieces: Vec<(u64, Vec<u8>)>,
    ) -> Self {
        let mut memory: Vec<(u64, Vec<u8>)> = Vec::new();
        for (address, bytes) in pieces {
            match memory.last_mut() {
                Some((start, before)) if start.wrapping_add(before.len() as u64) == address => {
                    before.extend(bytes)
                }
                _ => memory.push((address, bytes)),
            }
        }
        Self { sample, context, kernel, links: Vec::new(), memory }
    }

    /// Returns how much of our memory the snapshot takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.memory.iter().map(|(_, bytes)| bytes.capacity()).sum::<usize>()
    }

    /// Returns whether any of the stack was copied.
    pub fn has_stack(&self) -> bool {
        let lowest = self.context.registers.sp().saturating_sub(PAGE as u64);
        self.memory.iter().any(|(start, _)| start.wrapping_sub(lowest) < MAX_SCANNED.into())
    }

    /// Returns the word at `address`, if it was copied.
    pub fn read(&self, address: u64) -> Option<u64> {
        self.read_bytes(address).map(u64::from_ne_bytes)
    }

    pub fn read_bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        self.memory.iter().rev().find_map(|(start, bytes)| {
            bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?..)?.first_chunk().copied()
        })
    }

    /// Returns each whole page that was copied, with its address.
    pub fn pages(&self) -> impl Iterator<Item = (u64, &[u8; PAGE])> {
        let aligned = self.memory.iter().filter(|(start, _)| start.is_multiple_of(PAGE as u64));
        aligned.flat_map(|(start, bytes)| (*start..).step_by(PAGE).zip(bytes.as_chunks().0))
    }

    /// Returns the return addresses that frame pointers lead to. They are only a guess.
    pub fn frame_pointer_chain(&self) -> impl Iterator<Item = u64> {
        let first = self.context.registers.get(Arch::HOST.fp());
        let next = |&fp: &u64| self.read(fp).filter(|&next| next > fp);
        let stripped = pointer_auth_mask() | Arch::HOST.tag_mask();
        std::iter::successors(first, next)
            .filter_map(move |fp| Some(self.read(fp.checked_add(8)?)? & !stripped))
    }

    /// Returns the pc and every word that was copied. The frames' addresses are among them.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        let registers = &self.context.registers;
        let link = Arch::HOST.link().and_then(|link| registers.get(link));
        let copied = self.memory.iter().flat_map(|(_, bytes)| bytes.as_chunks().0);
        let words = link.into_iter().chain(copied.map(|&word| u64::from_ne_bytes(word)));
        let stripped = pointer_auth_mask() | Arch::HOST.tag_mask();
        [registers.pc()].into_iter().chain(words.map(move |word| word & !stripped))
    }
}
