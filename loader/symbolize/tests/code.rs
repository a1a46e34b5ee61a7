//! Functions that have neither a size nor an FDE, so that only their code shows their extent.

use crate::workshop::{Workshop, has_tool, names};

/// The prefixes of the tools for each architecture.
fn toolchains() -> impl Iterator<Item = &'static str> {
    ["", "aarch64-linux-gnu-"].into_iter().filter(|prefix| has_tool(&format!("{prefix}gcc")))
}

/// Returns each instruction in `.text` that is not padding: its address, its label, and that
/// label's address.
fn instructions(shop: &Workshop, prefix: &str) -> Vec<(u64, String, u64)> {
    let text = shop.run(&format!("{prefix}objdump -d -j .text --no-show-raw-insn full"));
    let hex = |digits: &str| u64::from_str_radix(digits.trim(), 16).ok();
    let mut label = ("", 0);
    let instructions = text.lines().filter_map(|line| {
        if let Some((start, name)) = line.strip_suffix(">:").and_then(|it| it.split_once('<')) {
            label = (name, hex(start)?);
        }
        let (address, rest) = line.split_once(":\t")?;
        let is_padding = ["nop", "%ax,%ax", "int3"].iter().any(|word| rest.contains(word));
        Some((hex(address).filter(|_| !is_padding)?, label.0.into(), label.1))
    });
    instructions.collect()
}

#[test]
fn a_symbol_with_no_size_ends_with_its_function() {
    for prefix in toolchains() {
        let shop = Workshop::new();
        shop.run(&format!(
            "{prefix}gcc -shared -nostdlib -o full $SRC/sizeless.S
            {prefix}strip -o stripped full
            {prefix}strip -N unreferenced -N tail_callee -o partly full
            {prefix}objcopy --only-keep-debug full debug"
        ));
        let [mut full, mut stripped, mut partly, mut debug] =
            ["full", "stripped", "partly", "debug"].map(|binary| shop.symbolizer(binary));
        let instructions = instructions(&shop, prefix);
        assert!(instructions.len() > 10_000);
        // The order of the look-ups must not matter.
        for (address, label, start) in instructions.into_iter().rev() {
            let (label, place) = (label.as_str(), format!("{prefix} {label} {address:#x}"));
            let name_if = |has_name: bool| Vec::from_iter(has_name.then_some(label));
            assert_eq!(names(&mut full, address), [label], "{place}");
            assert_eq!(names(&mut debug, address), [label], "{place}");
            let is_kept = !["unreferenced", "tail_callee"].contains(&label);
            assert_eq!(names(&mut partly, address), name_if(is_kept), "{place}");
            let is_exported = ["exported", "wrapper"].contains(&label);
            assert_eq!(names(&mut stripped, address), name_if(is_exported), "{place}");
            let start = (label != "fragment").then_some(start);
            assert_eq!(stripped.function_start_from_code(address), start, "{place}");
        }
        for mut symbolizer in [full, stripped, partly, debug] {
            assert_eq!(symbolizer.take_warnings(), []);
        }
    }
}

#[test]
fn functions_between_a_linkers_filler_get_their_starts_in_any_order() {
    let shop = Workshop::new();
    shop.run("gcc -shared -nostdlib -o full $SRC/fenced.S; strip -o stripped full");
    let mut all = instructions(&shop, "");
    assert!(all.len() > 30_000);
    for _ in 0..2 {
        let mut symbolizer = shop.symbolizer("stripped");
        for (address, label, start) in &all {
            let found = symbolizer.function_start_from_code(*address);
            assert_eq!(found, Some(*start), "{address:#x} of {label}");
        }
        all.reverse();
    }
}

#[test]
fn a_symbfile_gives_a_symbol_with_no_size_only_its_function() {
    let shop = Workshop::new();
    shop.run("gcc -shared -nostdlib -o full $SRC/sizeless.S; strip -o stripped full");
    let mut found = Vec::new();
    let visit = |range: ehbpf_symbolize::Range| {
        found.push((range.address, range.address + u64::from(range.length)));
        Ok::<(), ()>(())
    };
    shop.symbolizer("stripped").ranges(visit).unwrap();
    found.sort_unstable();
    let expected = [("exported", "unreferenced"), ("wrapper", "tail_callee")];
    let address = |label| shop.address("full", label);
    assert_eq!(found, expected.map(|(start, end)| (address(start), address(end))));
}

#[test]
fn compiled_code_with_no_fde_gets_its_own_start_or_none() {
    for prefix in toolchains() {
        for level in ["-O0", "-O2", "-Os"] {
            let shop = Workshop::new();
            shop.run(&format!(
                "{prefix}gcc {level} -fno-asynchronous-unwind-tables -fno-unwind-tables -fPIC \
                    -shared -nostdlib -o full $SRC/shapes.c
                {prefix}strip -o stripped full"
            ));
            let (mut symbolizer, all) = (shop.symbolizer("stripped"), instructions(&shop, prefix));
            let mut known = 0;
            for (address, label, start) in &all {
                let found = symbolizer.function_start_from_code(*address);
                let is_right = found.is_none_or(|found| found == *start);
                assert!(is_right, "{prefix}gcc {level}: {address:#x} of {label} is in {found:x?}");
                known += usize::from(found.is_some());
            }
            assert!(10 * known > 8 * all.len(), "{prefix}gcc {level}: {known} of {}", all.len());
        }
    }
}
