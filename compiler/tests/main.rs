mod chunk;
#[path = "../../ir/tests/random/mod.rs"]
mod random;
mod synth;
mod unwind;
