//! Decodes where a simple rule saves the caller's registers. These are `RuleWord`'s methods, in IR.

use ehbpf_compiler::layout::{Bits, OPERAND_SHIFT, aarch64, x86_64};
use ehbpf_compiler::{Arch, Register};
use ehbpf_ir::{Cond, Int};

pub fn bits(word: Int<'_>, field: Bits) -> Int<'_> {
    word >> field.shift & field.mask
}

/// Where a frame saves its return address and its caller's frame pointer.
#[derive(Clone, Copy)]
pub struct FrameRecord<'f> {
    /// How far below the CFA the return address is, unless it is in the link register.
    pub return_depth: Int<'f>,
    /// How far the frame pointer is below the end of the return address, or 0 if it isn't saved.
    pub fp_depth: Int<'f>,
}

/// Returns whether the return address is in the link register. Only call this for an architecture
/// that has one.
pub fn is_in_link(word: Int<'_>) -> Cond {
    word.any_bits(1_u64 << aarch64::IN_LINK.shift)
}

impl<'f> FrameRecord<'f> {
    /// Decodes the positions from the low 16 bits of `word` and the rule's operand.
    pub fn of(arch: Arch, word: Int<'f>, operand: Int<'f>) -> Self {
        use aarch64::{ANCHOR, FP, FROM_CFA};
        let b = word.builder();
        if arch == Arch::X86_64 {
            let fp_depth = (word >> x86_64::FP_SHIFT & x86_64::FP_MASK) * 8;
            return Self { return_depth: b.int(8), fp_depth };
        }
        // This is branchless, because the verifier would follow both ways of a branch in every
        // iteration of the walk.
        let from_base = bits(word, FROM_CFA) - 1;
        let return_depth = ((bits(word, ANCHOR) * 8) ^ from_base) + ((operand + 1) & from_base);
        let fp = bits(word, FP);
        Self { return_depth, fp_depth: (fp * 8 + 8) & (-fp).sar(63) }
    }

    /// Returns the address just past the saved return address.
    pub fn end(self, arch: Arch, cfa: Int<'f>) -> Int<'f> {
        if arch == Arch::X86_64 { cfa } else { cfa - self.return_depth + 8 }
    }
}

/// Calls `visit` with the index, register and address of each callee-saved register but fp that the
/// rule saves. A lost register gets an address that can't be read.
pub fn for_each_saved<'f>(
    arch: Arch,
    word: Int<'f>,
    cfa: Int<'f>,
    visit: impl Fn(usize, Register, Int<'f>),
) {
    use aarch64::{FIRST, FIRST_BIAS, ORDER, SAVED, order};
    let b = word.builder();
    if arch == Arch::X86_64 {
        // The stack window extends upward, so visit the lowest address first.
        for (index, (register, shift)) in x86_64::SAVED.into_iter().enumerate().rev() {
            let field = word >> shift & x86_64::SAVED_MASK;
            let place = || b.select(field.eq(x86_64::SAVED_LOST), -1, cfa - field * 8);
            b.if_(field.ne(0), || visit(index, register, place()));
        }
        return;
    }
    let anchor = cfa - FrameRecord::of(arch, word, word >> OPERAND_SHIFT).return_depth;
    let next = b.var(anchor + (bits(word, FIRST) - FIRST_BIAS) * 8);
    let is_order = |order: u64| bits(word, ORDER).eq(order);
    b.block(|all| {
        for (index, &register) in arch.callee_saved()[1..].iter().enumerate() {
            let rest = bits(word, SAVED) >> index;
            all.break_if(rest.eq(0));
            b.if_else(
                rest.any_bits(1),
                || {
                    b.if_(rest.eq(1).and(is_order(order::DOWN_PADDED)), || next.set(next - 8));
                    visit(index, register, next.get());
                    next.set(next + b.select(bits(word, ORDER).lt(order::DOWN), 8, -8));
                },
                || b.if_(is_order(order::UP_SPACED), || next.set(next + 8)),
            );
        }
    });
}

#[cfg(test)]
mod tests {
    use ehbpf_compiler::layout::{RuleWord, SavedLocation};
    use ehbpf_ir::bpf::{self, interpret};
    use ehbpf_ir::{Linkage, Module, Param};

    use super::*;

    const CFA: u64 = 0x7fff_0000_0000;

    /// Compiles a function that returns a checksum of where a rule word saves each register.
    fn by_ir(arch: Arch) -> Vec<bpf::Insn> {
        let module = Module::new();
        let id = module.function("places", Linkage::Global, &[Param::Int; 2], |b| {
            let (word, cfa, sum) = (b.param(0), b.param(1), b.var(0));
            let pair = FrameRecord::of(arch, word, word >> OPERAND_SHIFT);
            let end = pair.end(arch, cfa);
            let has_link = b.int(u8::from(arch.link().is_some())).ne(0);
            b.if_(!has_link.and(is_in_link(word)), || sum.set((end - 8) * 64));
            b.if_(pair.fp_depth.ne(0), || sum.set(sum + (end - pair.fp_depth) * arch.fp().0));
            for_each_saved(arch, word, cfa, |_, register, place| sum.set(sum + place * register.0));
            b.ret(sum);
        });
        bpf::compile(&module).unwrap()[id].insns.clone()
    }

    fn by_compiler(arch: Arch, word: RuleWord) -> u64 {
        let pair = [(Register(64), word.return_depth(arch)), (arch.fp(), word.fp_depth(arch))];
        let pair = pair.map(|(name, depth)| {
            (name, depth.map_or(SavedLocation::Unchanged, SavedLocation::Below))
        });
        word.saved(arch).chain(pair).fold(0, |sum: u64, (register, place)| {
            let address = match place {
                SavedLocation::Unchanged => 0,
                SavedLocation::Lost => u64::MAX,
                SavedLocation::Below(depth) => CFA.wrapping_sub(depth),
            };
            sum.wrapping_add(address.wrapping_mul(register.0.into()))
        })
    }

    #[test]
    fn bpf_and_the_compiler_read_any_word_alike() {
        for &arch in Arch::ALL {
            let code = by_ir(arch);
            for word in (0..5000_u64).map(|n| n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 12) {
                let (memory, helpers) = (&mut Default::default(), &mut no_helper);
                let sum = interpret::run(&code, &[word, CFA], memory, helpers, code.len() as u64);
                assert_eq!(sum, Ok(by_compiler(arch, RuleWord(word))), "{arch}: {word:#x}");
            }
        }
    }

    fn no_helper(
        helper: ehbpf_ir::Helper,
        _: &[u64],
        _: &mut interpret::BpfMemory,
    ) -> Result<u64, interpret::Trap> {
        Err(interpret::Trap::NoHelper(helper))
    }
}
