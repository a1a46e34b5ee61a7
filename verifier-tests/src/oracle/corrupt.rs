//! Tables with wrong rules, of the kind that a forgotten `push` or `pop` in hand-written CFI gives.

use ehbpf_compiler::elf::Image;
use ehbpf_compiler::rows::Rows;
use ehbpf_compiler::{CallFrames, Cfa, Rule, Table, synth};

/// One row in this many is made wrong.
const ROWS_PER_FAULT: u64 = 4;
/// A wrong CFA is off by one of these.
const ERRORS: [i64; 6] = [-16, -8, 8, 16, 32, 48];

pub fn table(elf: &[u8]) -> Option<Table> {
    let image = Image::open(&elf).ok()?;
    let mut cfi = CallFrames::read(&image, None).ok()?;
    synth::complete(&image, &mut cfi);
    let mut rows = Rows::default();
    for row in cfi.rows.rows() {
        // Fibonacci hashing of the address makes the choice the same in every run.
        let random = row.start.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let mut rule = cfi.rows.rule(row.rule).clone();
        if let Rule::Frame(frame) = &mut rule
            && let Cfa::Offset(_, offset) = &mut frame.cfa
            && random.is_multiple_of(ROWS_PER_FAULT)
        {
            let error = ERRORS[(random / ROWS_PER_FAULT) as usize % ERRORS.len()];
            *offset += if *offset + error > 0 { error } else { -error };
        }
        let rule = rows.intern(rule);
        rows.push(row.start..row.end, rule, row.source);
    }
    Table::build(image.headers.arch, &rows, &image.headers.code()).ok()
}
