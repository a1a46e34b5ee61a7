//! A fuzz target for each parser. `docs/internals/fuzzing.md` describes them, and `scripts/fuzz`
//! runs them.

mod binaries;
mod targets;

use std::fs;
use std::path::Path;

use binaries::Binaries;
pub use targets::TARGETS;

pub struct Target {
    pub name: &'static str,
    /// Runs one input, and panics on a bug. Returns whether the input was valid enough to produce
    /// an answer.
    pub run: fn(&[u8]) -> bool,
    seeds: fn(&Binaries) -> Vec<Vec<u8>>,
}

/// Writes each target's seeds into a folder with the target's name.
pub fn write_seeds(corpus: &Path) {
    let binaries = Binaries::build();
    for target in TARGETS {
        let folder = corpus.join(target.name);
        fs::create_dir_all(&folder).unwrap();
        for (number, seed) in (target.seeds)(&binaries).iter().enumerate() {
            fs::write(folder.join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

#[test]
fn every_seed_gives_an_answer() {
    let binaries = Binaries::build();
    for target in TARGETS {
        let seeds = (target.seeds)(&binaries);
        assert!(!seeds.is_empty() && !(target.run)(b""), "{}", target.name);
        for (number, seed) in seeds.iter().enumerate() {
            assert!((target.run)(seed), "{}: seed {number}", target.name);
        }
    }
}
