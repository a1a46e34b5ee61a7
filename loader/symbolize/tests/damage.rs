//! Files with random damage must give answers or errors, and never a panic or a hang.

use std::fs::File;

use ehbpf_symbolize::{Binary, JitDump, Options, Records, Symbfile, Symbolizer};

use crate::workshop::Workshop;

/// Copies of `original` with a few bytes changed, or cut short. `DAMAGE_ROUNDS` asks for more.
fn damaged(original: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let rounds = std::env::var("DAMAGE_ROUNDS").map_or(300, |rounds| rounds.parse().unwrap());
    let mut state = 7u64;
    let mut random = move |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    // Padding would soak up most of the damage.
    let is_used = |&at: &usize| original[at.saturating_sub(8)..=at].iter().any(|&byte| byte != 0);
    let used = Vec::from_iter((0..original.len()).filter(is_used));
    (0..rounds).map(move |_| {
        let mut bytes = original.to_vec();
        for _ in 0..1 + random(12) {
            let rest = &mut bytes[used[random(used.len())]..];
            match random(8) {
                0 => rest.iter_mut().take(8).for_each(|byte| *byte = 0xff),
                1 => rest[0] = 0,
                _ => rest[0] = random(256) as u8,
            }
        }
        if random(16) == 0 {
            bytes.truncate(random(bytes.len()));
        }
        bytes
    })
}

#[test]
fn binaries() {
    for flags in ["-gdwarf-4", "-gdwarf-5 -flto", "-gz"] {
        let shop = Workshop::new();
        shop.run(&format!("gcc -O2 -g {flags} -o program $SRC/leaf.c $SRC/inlined.c"));
        let main = shop.address("program", "main");
        let (mut named, mut warned) = (0, 0);
        for bytes in damaged(&std::fs::read(shop.path("program")).unwrap()) {
            let Ok(binary) = Binary::from_bytes(bytes, "damaged") else {
                continue;
            };
            let mut symbolizer = Symbolizer::new(binary, &Options::default());
            named += symbolizer.lookup(main).len();
            symbolizer.function_start(main);
            for records in [Records::Ranges, Records::ReturnPads] {
                let mut written = Vec::new();
                symbolizer.write_symbfile(records, &mut written).unwrap();
                Symbfile::from_reader(written.as_slice(), "written").unwrap();
            }
            warned += symbolizer.take_warnings().len();
        }
        assert!(named > 150 && warned > 30, "{flags}: {named} named, {warned} warnings");
    }
}

#[test]
fn symbfiles_and_jitdumps() {
    let shop = Workshop::new();
    let call = shop.build_inlined("");
    let mut symbfile = Vec::new();
    shop.symbolizer("program").write_symbfile(Records::Ranges, &mut symbfile).unwrap();
    let read = |bytes: Vec<u8>| Symbfile::from_reader(bytes.as_slice(), "damaged").ok();
    assert!(damaged(&symbfile).filter_map(read).flat_map(|file| file.lookup(call)).count() > 0);

    let read = |bytes| {
        std::fs::write(shop.path("dump"), bytes).unwrap();
        JitDump::from_file(File::open(shop.path("dump")).unwrap(), "damaged").ok()
    };
    let dumps = Vec::from_iter(damaged(&crate::jitdump::sample()).filter_map(read));
    assert!(dumps.iter().filter_map(|dump| dump.lookup(0x2010, 250)).count() > 0);
}

#[test]
fn a_section_that_claims_all_memory_gives_few_ranges() {
    let shop = Workshop::new();
    shop.run("gcc -o program $SRC/exports.c");
    let mut bytes = std::fs::read(shop.path("program")).unwrap();
    // In the header of `.fini`, the offset equals the address and is followed by the size. It is
    // the last word with that value in the file.
    let fini = shop.address("program", "_fini").to_le_bytes();
    let offset = bytes.windows(8).rposition(|word| word == fini).unwrap();
    bytes[offset + 8..][..8].fill(0x7f);
    let binary = Binary::from_bytes(bytes, "damaged").unwrap();
    let mut longest = 0;
    let mut budget = 100u32;
    let visited = Symbolizer::new(binary, &Options::default()).ranges(|range| {
        longest = longest.max(range.length);
        budget = budget.checked_sub(1).ok_or("too many")?;
        Ok::<_, &str>(())
    });
    assert_eq!(visited, Ok(()));
    assert!(longest > 1 << 31);
}
