mod aarch64;
mod artifacts;
mod elf_files;
mod fingerprint;
#[expect(dead_code, reason = "other crates' tests use it too")]
mod handmade;
mod opcodes;
mod properties;
mod readelf;
mod tables;
mod toolchain;
mod walker;
