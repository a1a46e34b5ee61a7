//! Asks the kernel for the name of one of its own addresses.

use ehbpf_ir::{Helper, MapDef, Module, ProgramType};

use crate::generator::on_stack;

/// This format prints `name+0xOFFSET/0xSIZE`, followed by ` [module]` outside the kernel's image.
/// An address with no symbol prints as `0xADDRESS`.
pub const FORMAT: [u8; 4] = *b"%pS\0";
/// This has room for the kernel's longest symbol name (512 bytes) and module name (56 bytes).
pub const ANSWER_BYTES: usize = 640;

/// Defines the map for the format string. The verifier requires that it hold [`FORMAT`] and be
/// frozen before the program is loaded.
pub fn format_map() -> MapDef {
    MapDef::array("ehbpf_format", FORMAT.len() as u32, 1).with_flags(MapDef::READ_ONLY)
}

pub fn answer_map() -> MapDef {
    MapDef::array("ehbpf_name", ANSWER_BYTES as u32, 1)
}

/// Generates a raw tracepoint program that prints the symbol of its argument into [`answer_map`].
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
