//! What probes need to know of a file's instruction set.

use anyhow::Result;
use ehbpf_compiler::Arch;
use ehbpf_runtime::layout::Argument;

use super::arguments::{SymbolContext, parse};
use super::{ProbeKind, aarch64, x86_64};

/// The operations that depend on the instruction set. Each `&[u8]` parameter is a function's code,
/// and the parameter after it is the address at which that code starts.
pub(super) struct ProbeInstructionSet {
    /// Parses a USDT operand. The caller fills in the argument's size and sign.
    pub operand: fn(&str, &SymbolContext<'_>) -> Result<Argument>,
    pub convention: Convention,
    pub references: fn(&[u8], u64) -> Vec<CodeReference>,
    /// Returns whether an instruction starts at the address in the last parameter.
    pub starts_instruction: fn(&[u8], u64, u64) -> bool,
    /// Returns the first instruction that the kernel can probe, provided that those before it
    /// change no argument.
    pub first_probeable: fn(&[u8], u64) -> Option<u64>,
    /// Returns the instruction after the stack check with which a Go function starts.
    pub after_stack_check: fn(&[u8], u64) -> Option<u64>,
}

/// An address that code computes, loads from or branches to.
pub(super) enum CodeReference {
    Address(u64),
    Load(u64),
    Branch(u64),
}

/// Where a function's integer arguments and result are, in the notation of a USDT note.
pub(super) struct Convention {
    pub arguments: &'static str,
    pub go_arguments: &'static str,
    pub result: &'static str,
}

impl ProbeInstructionSet {
    pub fn of(arch: Arch) -> &'static Self {
        match arch {
            Arch::X86_64 => &x86_64::INSTRUCTION_SET,
            Arch::Aarch64 => &aarch64::INSTRUCTION_SET,
            other => unreachable!("the compiler has {other}, and probes don't"),
        }
    }

    /// Returns where to put a probe that is equivalent to one at `start`, or `None` if nowhere is
    /// safe.
    pub fn probe_address(&self, code: &[u8], start: u64) -> Option<u64> {
        let address = (self.first_probeable)(code, start)?;
        let skips_start = |reference: &CodeReference| match *reference {
            CodeReference::Branch(to) => start < to && to <= address,
            _ => false,
        };
        let is_sound = address == start || !(self.references)(code, start).iter().any(skips_start);
        is_sound.then_some(address)
    }
}

/// Which calling convention a function uses.
#[derive(Clone, Copy)]
pub(super) enum LanguageAbi {
    C,
    Go,
}

pub(super) fn function_arguments(
    arch: Arch,
    kind: ProbeKind,
    abi: LanguageAbi,
) -> Result<Vec<Argument>> {
    let convention = &ProbeInstructionSet::of(arch).convention;
    let text = match (kind, abi) {
        (ProbeKind::Return, _) => convention.result,
        (_, LanguageAbi::Go) => convention.go_arguments,
        (_, LanguageAbi::C) => convention.arguments,
    };
    let mut arguments = parse(text, arch, &SymbolContext::NONE)?;
    for argument in &mut arguments {
        if kind.is_in_kernel() && argument.place == Argument::USER_MEMORY {
            argument.place = Argument::KERNEL_MEMORY;
        }
    }
    Ok(arguments)
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x1000;

    fn offset(arch: Arch, code: &[u8]) -> Option<u64> {
        ProbeInstructionSet::of(arch).probe_address(code, START).map(|address| address - START)
    }

    #[test]
    fn an_x86_64_probe_avoids_what_the_kernel_refuses() {
        for (what, code, expected) in [
            ("push %rbp", &b"\x55\xc3"[..], Some(0)),
            ("mov %fs:0, %rax", b"\x64\x48\x8b\x04\x25\0\0\0\0\xc3", Some(0)),
            ("lock incl (%rdi)", b"\xf0\xff\x07\xc3", Some(3)),
            ("cs nopw (%rax)", b"\x66\x2e\x0f\x1f\x00\xc3", Some(5)),
            ("the same, and a jump to after it", b"\x66\x2e\x0f\x1f\x00\xeb\xfe", None),
            ("ds mov %rsi, %rdi", b"\x3e\x48\x89\xf7\xc3", None),
            ("ds push (%rdi)", b"\x3e\xff\x37\xc3", None),
            ("notrack jmp *(%rdi)", b"\x3e\xff\x27\xc3", None),
        ] {
            assert_eq!(offset(Arch::X86_64, code), expected, "{what}");
        }
    }

    #[test]
    fn the_end_of_go_s_stack_check() {
        let end = |arch, code: &[u8]| (ProbeInstructionSet::of(arch).after_stack_check)(code, 0);
        assert_eq!(end(Arch::X86_64, b"\x49\x3b\x66\x10\x76\x20\x55"), Some(6));
        assert_eq!(end(Arch::X86_64, b"\x4c\x8d\x64\x24\xf8\x4d\x3b\x66\x10\x76\x20"), Some(11));
        assert_eq!(end(Arch::X86_64, b"\x55\x49\x3b\x66\x10\x76\x20"), None);
        // ldr x16, [x28, #16]; cmp sp, x16; b.ls
        let check = [0xf940_0b90_u32, 0xeb30_63ff, 0x5400_0109].map(u32::to_le_bytes).concat();
        assert_eq!(end(Arch::Aarch64, &check), Some(12));
        assert_eq!(end(Arch::Aarch64, &check[4..]), None);
    }

    #[test]
    fn an_aarch64_probe_avoids_what_the_kernel_refuses() {
        const RET: u32 = 0xd65f_03c0;
        const YIELD: u32 = 0xd503_203f;
        const LDXR: u32 = 0xc85f_7c01;
        const STXR: u32 = 0xc802_7c01;
        const ADD: u32 = 0x9100_0421;
        for (what, code, expected) in [
            ("paciasp", &[0xd503_233f, RET][..], Some(0)),
            ("bti c", &[0xd503_245f, RET], Some(0)),
            ("ldar x0, [x0]", &[0xc8df_fc00, RET], Some(0)),
            ("before an exclusive pair", &[ADD, LDXR, STXR, RET], Some(0)),
            ("before casp", &[ADD, 0x4820_7c82, RET], Some(0)),
            ("yield", &[YIELD, RET], Some(4)),
            ("msr fpcr, x0", &[0xd51b_4400, RET], Some(4)),
            ("ldr q0, LITERAL; ldr x16, LITERAL", &[0x9c00_0080, 0x5800_0070, RET], Some(8)),
            ("ldr x0, LITERAL", &[0x5800_0040, RET], None),
            ("yield; 1: add; cbnz x1, 1b", &[YIELD, ADD, 0xb5ff_ffe1, RET], None),
            ("yield; 1: add; tbz w1, #3, 1b", &[YIELD, ADD, 0x361f_ffe1, RET], None),
            ("yield; 1: add; b.ne 1b", &[YIELD, ADD, 0x54ff_ffe1, RET], None),
            ("svc #0", &[0xd400_0001, RET], None),
            ("autiasp", &[0xd503_23bf, RET], None),
            ("retaa", &[0xd65f_0bff, RET], None),
            ("ldxr", &[LDXR, ADD, STXR, RET], None),
            ("inside an exclusive pair", &[ADD, STXR, RET], None),
        ] {
            let code: Vec<u8> = code.iter().flat_map(|word| word.to_le_bytes()).collect();
            assert_eq!(offset(Arch::Aarch64, &code), expected, "{what}");
        }
    }
}
