//! The habits of codecs' assembly, of fiber libraries and of GHC, on x86-64.

use ehbpf_compiler::arch::x86_64::RCX;
use ehbpf_compiler::{Arch, Code, Incomplete, Outcome, Registers, Walker, compile};

use super::{assemble, check_expectations, symbols};

const STACK: u64 = 0x7000_0000;

#[test]
fn realigned_stacks_dispatches_and_haskell_get_the_rules_that_they_expect() {
    check_expectations(&[Arch::X86_64], "runtimes.S");
}

#[test]
fn only_a_fibers_first_function_may_have_a_return_address_of_zero() {
    let Some(elf) = assemble(Arch::X86_64, "-static", "runtimes.S") else { return };
    let (artifact, symbols) = (compile(&elf).unwrap(), symbols(&elf));
    let address = |name: &str| symbols.iter().find(|symbol| symbol.0 == name).unwrap().1;
    let walk = |registers: &Registers, stack: &[u64]| {
        let read = |at: u64| stack.get(at.checked_sub(STACK)? as usize / 8).copied();
        let mut walker = Walker::new(16);
        let code = |_| Code::Table { table: artifact.table(), bias: 0 };
        let stack = walker.walk(registers, read, code);
        (stack.frames.len(), stack.outcome)
    };
    let in_leaf = Registers::of(Arch::X86_64, address("leaf_with_cfi"), STACK);
    let in_start = address("_start") + 5;
    for (function, at_zero) in [
        ("never_returns", Outcome::Whole),
        ("switches_away", Outcome::Whole),
        ("on_aligned_stack", Outcome::Whole),
        ("callback", Incomplete::BadFrame.into()),
        ("passed_on", Incomplete::BadFrame.into()),
    ] {
        let returned_to = address(&format!("{function}_returned_to"));
        assert_eq!(walk(&in_leaf, &[returned_to, 1, 0]), (2, at_zero), "{function}");
        assert_eq!(walk(&in_leaf, &[returned_to, 0, in_start]), (3, Outcome::Whole), "{function}");
    }

    // A walk from a subroutine also finds the CFA that its caller keeps in a scratch register.
    let mut in_subroutine = Registers::of(Arch::X86_64, address("spares_rcx"), STACK);
    in_subroutine.set(RCX, STACK + 24);
    let stack = [address("realigns_returned_to"), 0, 0, in_start];
    assert_eq!(walk(&in_subroutine, &stack), (3, Outcome::Whole));
}
