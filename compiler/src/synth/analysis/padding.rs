//! What linkers and assemblers put between functions.

use super::instruction_set::{Instruction, InstructionSet};
use crate::synth::program::Program;

pub const FUNCTION_ALIGNMENT: u64 = 16;

/// Returns the address after any no-ops at `address`.
pub fn skip_nops<S: InstructionSet>(program: &Program, address: u64) -> u64 {
    const MAX_NOPS: usize = 64;
    let nops = S::instructions(program, address).take_while(|i| i.is_nop());
    nops.take(MAX_NOPS).last().map_or(address, |i| i.next_ip())
}

/// Returns the address after any padding at `address`, but at most `limit`.
pub fn skip_padding<S: InstructionSet>(program: &Program, mut address: u64, limit: u64) -> u64 {
    while address < limit {
        let unit = S::INSTRUCTION_ALIGNMENT as usize;
        let code = program.memory.code(address).iter().take((limit - address) as usize);
        let filler = code.take_while(|&&byte| byte == 0 || byte == S::FILLER).count() / unit * unit;
        let next = skip_nops::<S>(program, address + filler as u64);
        if next == address {
            break;
        }
        address = next;
    }
    address.min(limit)
}
