//! Compares the starts that machine code shows with the FDEs of real binaries, which are hidden.

use std::path::Path;

use ehbpf_symbolize::{Binary, Options, Symbolizer};

use crate::workshop::{Workshop, can_run};

const ADDRESSES: usize = 5000;

/// Each binary, with the least share of right starts and the largest of wrong ones, in percent.
const BINARIES: [(&str, f64, f64); 4] = [
    ("/usr/bin/python3", 70.0, 1.0),
    ("/usr/lib/x86_64-linux-gnu/libc.so.6", 90.0, 1.0),
    ("/usr/aarch64-linux-gnu/lib/libc.so.6", 90.0, 2.0),
    ("/usr/aarch64-linux-gnu/lib/libstdc++.so.6", 90.0, 2.0),
];

/// Returns a symbolizer of `binary` that finds no FDEs and no symbols.
fn without_extents(shop: &Workshop, binary: &str) -> Symbolizer {
    let mut bytes = std::fs::read(binary).unwrap();
    for line in shop.run(&format!("readelf -SW {binary}")).lines() {
        let fields = Vec::from_iter(line.rsplit(']').next().unwrap().split_whitespace());
        if let [
            ".eh_frame" | ".eh_frame_hdr" | ".symtab" | ".dynsym" | ".note.gnu.build-id"
            | ".gnu_debuglink",
            _,
            _,
            offset,
            size,
            ..,
        ] = fields[..]
        {
            let [offset, size] = [offset, size].map(|hex| usize::from_str_radix(hex, 16).unwrap());
            bytes[offset..offset + size].fill(0);
        }
    }
    Symbolizer::new(Binary::from_bytes(bytes, "hidden").unwrap(), &Options::default())
}

#[test]
fn starts_from_code_agree_with_hidden_fdes() {
    println!("| binary | right start | unknown | inside the right function | earlier |");
    // More binaries may be named, to be measured only.
    let named = std::env::var("EHBPF_BINARIES").unwrap_or_default();
    let named = named.split_whitespace().map(|binary| (binary, 0.0, 100.0));
    for (binary, least_right, most_wrong) in BINARIES.into_iter().chain(named) {
        if !can_run(Path::new(binary).exists(), binary) {
            continue;
        }
        let shop = Workshop::new();
        let (mut whole, mut hidden) = (shop.symbolizer(binary), without_extents(&shop, binary));
        let (text, mut state) = (shop.text(binary), 1u64);
        let addresses = std::iter::repeat_with(|| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            text.start + (state >> 24) % (text.end - text.start)
        });
        let in_fdes = addresses.take(100 * ADDRESSES).filter_map(|address| {
            whole.function_end(address)?;
            Some((address, whole.function_start(address)?))
        });
        let mut counts = [0; 4];
        for (address, start) in in_fdes.take(ADDRESSES) {
            counts[match hidden.function_start_from_code(address) {
                Some(found) if found == start => 0,
                None => 1,
                Some(found) if found > start => 2,
                Some(_) => 3,
            }] += 1;
        }
        let [right, unknown, inside, earlier] =
            counts.map(|count| 100.0 * f64::from(count) / ADDRESSES as f64);
        println!("| {binary} | {right:.1}% | {unknown:.1}% | {inside:.2}% | {earlier:.2}% |");
        assert!(right >= least_right && inside + earlier <= most_wrong, "{binary}");
    }
}
