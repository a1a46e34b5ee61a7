//! Runs libFuzzer on the target that `FUZZ_TARGET` names. If that isn't set, it lists the targets,
//! and writes each one's seeds into its folder of `FUZZ_CORPUS`.
#![no_main]

use std::sync::LazyLock;
use std::{env, process};

use ehbpf_fuzz::{TARGETS, Target, write_seeds};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        write_seeds(env::var_os("FUZZ_CORPUS").expect("FUZZ_CORPUS must be set").as_ref());
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET is unknown")
});

libfuzzer_sys::fuzz_target!(init: LazyLock::force(&TARGET), |input: &[u8]| {
    (TARGET.run)(input);
});
