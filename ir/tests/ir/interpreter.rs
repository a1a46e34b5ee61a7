use ehbpf_ir::bpf::interpret::{self, BpfMemory, Trap};
use ehbpf_ir::bpf::{self, Insn};
use ehbpf_ir::{Builder, Helper, Module, ProgramType, Ptr};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zerocopy::IntoBytes;

use super::random_program::RandomProgram;

fn instructions(module: &Module) -> Vec<Insn> {
    let elf = bpf::object(module).unwrap();
    bpf::link(&elf, |_| Some(0)).unwrap().programs.remove(0).insns
}

fn run(insns: &[Insn], context: u64, memory: &mut BpfMemory) -> Result<u64, Trap> {
    interpret::run(
        insns,
        &[context],
        memory,
        &mut |helper, _, _| Err(Trap::NoHelper(helper)),
        100_000,
    )
}

fn run_program(body: impl for<'f> FnOnce(&'f Builder<'f>, Ptr<'f>)) -> Result<u64, Trap> {
    let module = Module::new();
    module.program("test", ProgramType::RawTracepoint, body);
    let mut memory = BpfMemory::default();
    let context = memory.add([10_u64, 20].as_bytes());
    run(&instructions(&module), context, &mut memory)
}

#[test]
fn random_programs_compute_what_they_say() {
    for seed in 0..400 {
        let program = RandomProgram::new(seed, 3);
        assert_eq!(program.interpret(), Ok(program.evaluate()), "seed {seed}");
    }
}

#[test]
fn a_return_ends_only_the_innermost_inlined_body() {
    for (first, expected) in [(10, 112), (11, 102)] {
        let result = run_program(|b, context| {
            let outer = b.inline(|| {
                let inner = b.inline(|| b.ret_if(context.load64(0).eq(first), 10));
                b.ret(inner + 2);
            });
            b.ret(outer + 100);
        });
        assert_eq!(result, Ok(expected));
    }
}

#[test]
fn a_switch_runs_one_case() {
    for (offset, expected) in [(0, 1), (10, 2), (11, 3)] {
        let result = run_program(|b, context| {
            let sum = b.var(0);
            b.switch(context.load64(0) + offset, |switch| {
                switch.case(10, || sum.set(sum + 1));
                switch.case(20, || sum.set(sum + 2));
                sum.set(sum + 3);
            });
            b.ret(sum);
        });
        assert_eq!(result, Ok(expected));
    }
}

#[test]
fn copies_cover_an_odd_size_exactly() {
    let result = run_program(|b, context| {
        let copy = b.slot(16);
        copy.store64(8, -1);
        copy.copy_from(context, 15);
        b.ret(copy.load64(8));
    });
    assert_eq!(result, Ok(0xff00_0000_0000_0014));
}

#[test]
fn faults_stop_the_program() {
    assert_eq!(run_program(|b, _| b.loop_(|_| ())), Err(Trap::OutOfSteps));
    assert!(matches!(run_program(|b, context| b.ret(context.load64(9))), Err(Trap::BadAccess(_))));
    assert!(matches!(run_program(|b, _| b.ret(b.slot(8).load8(0))), Err(Trap::BadAccess(_))));
    assert_eq!(
        run_program(|b, _| b.ret(b.call(Helper::KtimeGetNs, ()))),
        Err(Trap::NoHelper(Helper::KtimeGetNs))
    );

    let (call, exit) = (|to| Insn::new(0x85, 0, 1, 0, to), Insn::new(0x95, 0, 0, 0, 0));
    let (copy_r1, clear_r0) = (Insn::new(0xbf, 0, 1, 0, 0), Insn::new(0xb7, 0, 0, 0, 0));
    let memory = &mut BpfMemory::default();
    assert_eq!(run(&[call(-1)], 0, memory), Err(Trap::TooDeep));
    assert_eq!(
        run(&[call(2), copy_r1, exit, clear_r0, exit], 0, memory),
        Err(Trap::UnsetRegister(1))
    );
    assert_eq!(run(&[clear_r0], 0, memory), Err(Trap::BadInstruction(1)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damaged_code_never_panics(seed in 0..4_u64, damage in prop::collection::vec(any::<(usize, u8)>(), 1..8)) {
        let program = RandomProgram::new(seed, 1);
        let mut insns = instructions(&program.module());
        let bytes = insns.as_mut_bytes();
        for (at, byte) in damage {
            bytes[at % bytes.len()] = byte;
        }
        let mut memory = BpfMemory::default();
        memory.add(program.input.as_bytes());
        let _ = run(&insns, 0, &mut memory);
        prop_assert!(bpf::Listing(&insns).to_string().lines().count() >= insns.len() / 2);
    }
}
