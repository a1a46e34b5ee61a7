//! The kernel runs what the back end writes as the interpreter does.

#[path = "../../ir/tests/ir/random_program.rs"]
mod random_program;

use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use ehbpf::host::sys::bpf::run_raw_tracepoint;
use ehbpf::host::sys::memory::SharedMemory;
use ehbpf::maps::{create_map, programs};
use ehbpf_ir::MapDef;
use ehbpf_ir::bpf::disassemble;
use ehbpf_verifier_tests::guest::{Guest, KERNELS};
use ehbpf_verifier_tests::machine::is_root;
use zerocopy::IntoBytes;

use random_program::RandomProgram;

#[test]
fn the_kernel_agrees_with_the_interpreter() {
    if !is_root() {
        return;
    }
    for seed in 0..100 {
        let program = RandomProgram::new(seed, 2);
        let (module, input) = (program.module(), program.input.as_bytes());
        let definition =
            module.maps().values().next().unwrap().clone().with_flags(MapDef::MMAPABLE);
        let map = create_map(&definition).unwrap();
        let state = SharedMemory::map(map.fd().as_fd(), input.len()).unwrap();
        state.write(0, input);

        let loaded = programs::load(&module, |_| Some(map.fd().as_fd()));
        let loaded = loaded.unwrap_or_else(|error| {
            panic!("seed {seed}: {error:#}\n{}", disassemble(&module).unwrap())
        });
        let result = run_raw_tracepoint(loaded[0].descriptor.as_fd(), &[]).unwrap();
        let by_kernel = (
            result.into(),
            std::array::from_fn(|index| state.words()[index].load(Ordering::SeqCst)),
        );
        assert_eq!(program.interpret(), Ok(by_kernel), "seed {seed}");
        assert_eq!(program.evaluate(), by_kernel, "seed {seed}");
    }
}

#[test]
fn so_do_stock_kernels() {
    let tests = std::env::current_exe().unwrap();
    for guest in KERNELS.into_iter().filter_map(Guest::new) {
        let script = format!(
            "'{}' --exact back_end::the_kernel_agrees_with_the_interpreter",
            tests.display()
        );
        let printed = guest.file(&tests).run(&script);
        assert!(printed.contains("1 passed"), "{printed}");
    }
}
