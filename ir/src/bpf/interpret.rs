//! Runs linked BPF in user space. Any instructions are safe to run: steps and calls are bounded,
//! memory is checked, and reading a register or stack byte that was never written is a fault.
//!
//! We keep our own interpreter for that last check, which the verifier also makes, and for
//! `bpf_loop` callbacks.

use super::insn::{self, FRAME_POINTER, InsnKind};
use super::{FRAME_LIMIT, Insn, STACK_LIMIT};
use crate::{Helper, Width};

/// The low bits of an address are an offset, and the bits above are the region's index plus one.
const OFFSET_BITS: u32 = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Trap {
    #[error("the program ran for too long")]
    OutOfSteps,
    #[error("calls nest too deeply")]
    TooDeep,
    #[error("instruction {0} is missing or invalid")]
    BadInstruction(usize),
    #[error("r{0} is read before it is written")]
    UnsetRegister(u8),
    #[error("memory at {0:#x} is out of bounds, or read before it is written")]
    BadAccess(u64),
    #[error("the helper {0:?} is not available")]
    NoHelper(Helper),
}

/// All the memory that a program can address.
#[derive(Debug, Default)]
pub struct BpfMemory {
    regions: Vec<Vec<Option<u8>>>,
}

impl BpfMemory {
    /// Adds a region and returns its address. Region `n` is the value of the one-entry array that
    /// was linked with descriptor `n`.
    pub fn add(&mut self, bytes: &[u8]) -> u64 {
        self.regions.push(bytes.iter().copied().map(Some).collect());
        (self.regions.len() as u64) << OFFSET_BITS
    }

    fn bytes(&mut self, address: u64, len: usize) -> Option<&mut [Option<u8>]> {
        let region = (address >> OFFSET_BITS).checked_sub(1)? as usize;
        let offset = (address % (1 << OFFSET_BITS)) as usize;
        self.regions.get_mut(region)?.get_mut(offset..)?.get_mut(..len)
    }

    pub fn load(&mut self, address: u64, width: Width) -> Result<u64, Trap> {
        self.bytes(address, width.bytes())
            .and_then(|bytes| {
                bytes.iter().try_rfold(0, |high, &byte| Some(high << 8 | u64::from(byte?)))
            })
            .ok_or(Trap::BadAccess(address))
    }

    pub fn store(&mut self, address: u64, width: Width, value: u64) -> Result<(), Trap> {
        self.write(address, &value.to_le_bytes()[..width.bytes()])
    }

    pub fn write(&mut self, address: u64, data: &[u8]) -> Result<(), Trap> {
        let bytes = self.bytes(address, data.len()).ok_or(Trap::BadAccess(address))?;
        bytes.iter_mut().zip(data).for_each(|(byte, &new)| *byte = Some(new));
        Ok(())
    }
}

/// Implements every helper but `bpf_loop`. It is passed as many arguments as the helper takes.
pub type Helpers<'a> = dyn FnMut(Helper, &[u64], &mut BpfMemory) -> Result<u64, Trap> + 'a;

/// Runs the function at the start of `insns` for at most `steps` instructions.
pub fn run(
    insns: &[Insn],
    args: &[u64],
    memory: &mut BpfMemory,
    helpers: &mut Helpers<'_>,
    steps: u64,
) -> Result<u64, Trap> {
    BpfInterpreter { insns, memory, helpers, steps, depth: 0 }
        .call(0, BpfRegisters::with_args(args))
}

#[derive(Clone, Copy)]
struct BpfRegisters([Option<u64>; 16]);

impl BpfRegisters {
    fn with_args(args: &[u64]) -> Self {
        let mut registers = [None; 16];
        registers[1..=5].iter_mut().zip(args).for_each(|(register, &arg)| *register = Some(arg));
        Self(registers)
    }

    fn get(&self, number: u8) -> Result<u64, Trap> {
        self.0[usize::from(number)].ok_or(Trap::UnsetRegister(number))
    }
}

struct BpfInterpreter<'a, 'h> {
    insns: &'a [Insn],
    memory: &'a mut BpfMemory,
    helpers: &'a mut Helpers<'h>,
    steps: u64,
    depth: usize,
}

impl BpfInterpreter<'_, '_> {
    fn call(&mut self, start: usize, mut registers: BpfRegisters) -> Result<u64, Trap> {
        if self.depth == FRAME_LIMIT {
            return Err(Trap::TooDeep);
        }
        let regions = self.memory.regions.len();
        registers.0[usize::from(FRAME_POINTER)] = Some(self.memory.add(&[]) + STACK_LIMIT as u64);
        self.memory.regions[regions].resize(STACK_LIMIT, None);
        self.depth += 1;
        let result = self.function(start, registers);
        self.depth -= 1;
        self.memory.regions.truncate(regions);
        result
    }

    fn function(&mut self, mut next: usize, mut registers: BpfRegisters) -> Result<u64, Trap> {
        loop {
            self.steps = self.steps.checked_sub(1).ok_or(Trap::OutOfSteps)?;
            let (at, bad) = (next, Trap::BadInstruction(next));
            let insn = *self.insns.get(at).ok_or(bad)?;
            next += 1;
            let (dst, src) = (registers.get(insn.dst()), registers.get(insn.src()));
            let imm = i64::from(insn.imm) as u64;
            let rhs = if insn.by_register() { src } else { Ok(imm) };
            let address = |base: u64| base.wrapping_add_signed(insn.offset.into());
            let relative = |distance: i32| (at + 1).wrapping_add_signed(distance as isize);

            let (target, value) = match insn.kind().ok_or(bad)? {
                InsnKind::Move => (insn.dst(), rhs?),
                InsnKind::Move32 => (insn.dst(), u64::from(rhs? as u32)),
                InsnKind::Binary(op) => (insn.dst(), op.apply(dst?, rhs?)),
                InsnKind::Negate => (insn.dst(), dst?.wrapping_neg()),
                InsnKind::Load(width) => (insn.dst(), self.memory.load(address(src?), width)?),
                InsnKind::LoadWide => {
                    let high = *self.insns.get(next).ok_or(bad)?;
                    next += 1;
                    let value = match insn.src() {
                        0 | insn::PSEUDO_MAP_FD => insn.wide_imm(high),
                        insn::PSEUDO_MAP_VALUE => {
                            imm.wrapping_add(1) << OFFSET_BITS | u64::from(high.imm as u32)
                        }
                        insn::PSEUDO_FUNC => relative(insn.imm) as u64,
                        _ => return Err(bad),
                    };
                    (insn.dst(), value)
                }
                kind @ (InsnKind::Store(width) | InsnKind::StoreImmediate(width)) => {
                    let value = if kind == InsnKind::Store(width) { src? } else { imm };
                    self.memory.store(address(dst?), width, value)?;
                    continue;
                }
                InsnKind::Atomic(width) => {
                    let old = self.memory.load(address(dst?), width)?;
                    let (new, target) = match insn.imm {
                        insn::ATOMIC_ADD => (old.wrapping_add(src?), None),
                        insn::ATOMIC_OR => (old | src?, None),
                        insn::ATOMIC_AND => (old & src?, None),
                        insn::FETCH_ADD => (old.wrapping_add(src?), Some(insn.src())),
                        insn::EXCHANGE => (src?, Some(insn.src())),
                        insn::COMPARE_EXCHANGE => {
                            let differs = (old ^ registers.get(0)?) << (64 - width.bits()) != 0;
                            (if differs { old } else { src? }, Some(0))
                        }
                        _ => return Err(bad),
                    };
                    self.memory.store(address(dst?), width, new)?;
                    let Some(target) = target else { continue };
                    (target, old)
                }
                InsnKind::Jump => {
                    next = relative(insn.offset.into());
                    continue;
                }
                InsnKind::Branch(compare) => {
                    if compare.holds(dst?, rhs?) {
                        next = relative(insn.offset.into());
                    }
                    continue;
                }
                InsnKind::Call => {
                    let mut args = BpfRegisters::with_args(&[]);
                    args.0[1..=5].swap_with_slice(&mut registers.0[1..=5]);
                    match insn.src() {
                        0 => (0, self.helper(Helper::from_number(insn.imm).ok_or(bad)?, args)?),
                        insn::PSEUDO_CALL => (0, self.call(relative(insn.imm), args)?),
                        _ => return Err(bad),
                    }
                }
                InsnKind::Exit => return registers.get(0),
            };
            *registers.0[..usize::from(FRAME_POINTER)].get_mut(usize::from(target)).ok_or(bad)? =
                Some(value);
        }
    }

    fn helper(&mut self, helper: Helper, registers: BpfRegisters) -> Result<u64, Trap> {
        let numbers = 1..=helper.params().len() as u8;
        let args = numbers.map(|number| registers.get(number)).collect::<Result<Vec<_>, _>>()?;
        let (Helper::Loop, &[turns, callback, data, _]) = (helper, &args[..]) else {
            return (self.helpers)(helper, &args, self.memory);
        };
        let turns = u64::from(turns as u32);
        for turn in 0..turns {
            if self.call(callback as usize, BpfRegisters::with_args(&[turn, data]))? != 0 {
                return Ok(turn + 1);
            }
        }
        Ok(turns)
    }
}
