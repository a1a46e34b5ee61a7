//! Asks the kernel for the name of one of its own addresses.

use ehbpf_ir::{Helper, MapDef, Module, ProgramType};

use crate::generator::on_stack;

/// Prints `name+0xOFFSET/0xSIZE`, then ` [module]` outside the kernel's image, or only `0xADDRESS`.
pub const FORMAT: [u8; 4] = *b"%pS\0";
/// The kernel's longest name has 512 bytes, and a module's 56.
pub const ANSWER_BYTES: usize = 640;

/// The verifier wants it to hold [`FORMAT`] and be frozen.
pub fn format_map() -> MapDef {
    MapDef::array("ehbpf_format", FORMAT.len() as u32, 1).with_flags(MapDef::READ_ONLY)
}

pub fn answer_map() -> MapDef {
    MapDef::array("ehbpf_name", ANSWER_BYTES as u32, 1)
}

/// A raw tracepoint program that prints its argument into [`answer_map`].
pub fn program() -> Module {
    let module = Module::new();
    let (format, answer) = (module.map(format_map()), module.map(answer_map()));
    module.program("ehbpf_symbol", ProgramType::RawTracepoint, |b, arguments| {
        let (answer, format) = (b.map_value(answer), b.map_value(format));
        let address = on_stack(arguments.load64(0));
        b.ret(b.call(Helper::Snprintf, (answer, ANSWER_BYTES as u32, format, address, 8)));
    });
    module
}
