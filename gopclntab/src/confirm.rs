//! Checks a layout against the table's own contents. Go changes `moduledata` without changing the
//! table's magic number, so neither that nor a version string proves a layout.

use crate::{GoFunction, PcLineTable};

/// The most functions that are checked.
const MAX_FUNCTIONS: usize = 64;
/// The most runs of one function's inline indexes that are checked.
const MAX_RUNS: usize = 16;

/// Returns whether the functions' records agree with the index, and point to whole names.
pub(crate) fn has_valid_names(table: &PcLineTable) -> bool {
    let step = table.header.function_count.div_ceil(MAX_FUNCTIONS);
    let sample = table.functions().step_by(step);
    are_nearly_all_true(sample.map(|function| function.has_valid_record()))
}

/// Returns the first few functions that contain inlined calls.
pub(crate) fn with_inlined_calls<'a>(table: &PcLineTable<'a>) -> Vec<GoFunction<'a>> {
    let has_calls = |function: &GoFunction| inlined_calls(function).next().is_some();
    table.functions().filter(has_calls).take(MAX_FUNCTIONS).collect()
}

/// Returns whether the inline trees of `functions` are in `funcdata`.
pub(crate) fn holds_inline_trees<'a>(funcdata: &'a [u8], functions: &[GoFunction<'a>]) -> bool {
    are_nearly_all_true(functions.iter().flat_map(|function| {
        let calls = inlined_calls(function);
        calls.map(move |index| function.has_valid_inlined_call(funcdata, index))
    }))
}

fn inlined_calls<'a>(function: &GoFunction<'a>) -> impl Iterator<Item = i32> + use<'a> {
    function.inline_indexes().take(MAX_RUNS).map(|(_, index)| index).filter(|&index| index >= 0)
}

/// A wrong layout fails nearly every check, while a damaged table should cost only its bad entries.
fn are_nearly_all_true(checks: impl Iterator<Item = bool>) -> bool {
    let (passed, all) =
        checks.fold((0, 0), |(passed, all), it| (passed + usize::from(it), all + 1));
    passed > 0 && 10 * passed >= 9 * all
}
