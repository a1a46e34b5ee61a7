//! Tests on programs that are built on the spot.

mod aarch64;
mod address_zero;
mod code;
mod damage;
mod debug_files;
mod debuginfod;
mod dwarf;
mod go;
mod hidden_fdes;
mod jitdump;
mod roots;
mod symbfiles;
mod symbols;
mod vmlinux;
mod workshop;
