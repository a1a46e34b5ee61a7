//! Rules for Go code, from the stack heights in `.gopclntab`.

mod morestack;
mod rules;

use std::ops::Range;

use ehbpf_gopclntab::PcLineTable;

use super::program::Program;
use crate::compile::CallFrames;
use crate::elf::Image;
use crate::rows::Rows;
use rules::GoRules;
pub use rules::{GoConventions, RuntimeRole};

pub struct GoCode {
    /// The functions that Go's table describes, sorted. Nothing else may give them rules.
    pub code: Vec<Range<u64>>,
    pub rows: Rows,
    pub is_cut_short: bool,
}

/// Returns the rules for a binary's Go code, or `None` if it has no Go table that we can read.
pub fn read<S: GoConventions>(image: &Image) -> Option<GoCode> {
    if !image.is_go() {
        return None;
    }
    let bytes = image.loaded_bytes().ok()?;
    let table = PcLineTable::parse(&bytes).ok()??;
    let none = CallFrames::default();
    let program = Program::new(image, &none, image.headers.code());
    let mut rules = GoRules::<S>::new(&program);
    let mut code: Vec<Range<u64>> = Vec::new();
    // C functions that Go's internal linker included are listed too, but have no stack heights.
    let described = table.functions().filter(|f| f.stack_heights().next().is_some());
    for function in described.take_while(|_| program.spend(1)) {
        match code.last_mut() {
            Some(last) if last.end == function.start() => last.end = function.end(),
            _ => code.push(function.start()..function.end()),
        }
        rules.add(&function);
    }
    let mut rows = rules.finish();
    rows.clip(&image.headers.code());
    Some(GoCode { code, rows, is_cut_short: none.is_cut_short.get() })
}
