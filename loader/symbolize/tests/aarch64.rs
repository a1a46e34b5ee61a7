//! Binaries for aarch64, against binutils and LLVM.

use std::convert::Infallible;

use crate::workshop::{Workshop, has_tool, names};

const GCC: &str = "aarch64-linux-gnu-gcc";

fn workshop() -> Option<Workshop> {
    let shop = [GCC, "ld.lld", "llvm-symbolizer"].into_iter().all(has_tool).then(Workshop::new)?;
    // A cross compiler doesn't look for lld on the path.
    shop.run("ln -s $(command -v ld.lld) .");
    Some(shop)
}

/// Each instruction's address, the label that it is under, and its mnemonic.
fn disassemble(shop: &Workshop, arguments: &str) -> Vec<(u64, String, String)> {
    let text = shop.run(&format!("aarch64-linux-gnu-objdump -d --no-show-raw-insn {arguments}"));
    let mut label = "";
    let instructions = text.lines().filter_map(|line| {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once('<')) {
            label = name;
        }
        let (address, rest) = line.split_once(":\t")?;
        let address = u64::from_str_radix(address.trim(), 16).ok()?;
        Some((address, label.into(), rest.split('\t').next()?.into()))
    });
    instructions.collect()
}

#[test]
fn plt_stubs_are_named_as_objdump_names_them() {
    let Some(shop) = workshop() else { return };
    let protections = ["", "-Wl,-z,force-bti", "-Wl,-z,pac-plt", "-Wl,-z,force-bti,-z,pac-plt"];
    let shapes = ["bfd", "lld"].map(|ld| protections.map(|flags| format!("{ld} {flags}")));
    for flags in shapes.as_flattened().iter().chain([&"gold".into()]) {
        shop.run(&format!("{GCC} -O1 -no-pie -B. -fuse-ld={flags} -o full $SRC/aarch64.c"));
        let mut image = std::fs::read(shop.path("full")).unwrap();
        image[0x28..0x30].fill(0);
        image[0x3c..0x40].fill(0);
        std::fs::write(shop.path("sectionless"), image).unwrap();
        let (mut full, mut sectionless) = (shop.symbolizer("full"), shop.symbolizer("sectionless"));
        let mut seen = Vec::new();
        for (address, label, _) in disassemble(&shop, "-j .plt -j .iplt full") {
            let found = names(&mut full, address);
            // objdump has no name for the stub of an IFUNC.
            if label.starts_with("*ABS*") || label == ".iplt" {
                assert_eq!(found, ["chosen@plt"], "{flags}, {address:x}");
            } else if label.ends_with("@plt") {
                assert_eq!(found, [label], "{flags}, {address:x}");
                assert_eq!(names(&mut sectionless, address), found, "{flags}, {address:x}");
            } else {
                assert_eq!(found, [""; 0], "{flags}, {address:x}");
            }
            seen.extend(found);
        }
        for stub in ["puts@plt", "strcmp@plt", "chosen@plt"] {
            assert!(seen.iter().any(|name| name == stub), "{flags}: no {stub}");
        }
    }
}

#[test]
fn mapping_symbols_neither_name_nor_end_a_function() {
    let Some(shop) = workshop() else { return };
    shop.run(&format!("{GCC} -O1 -o program $SRC/aarch64.c"));
    assert!(shop.run("readelf -sW program").contains(" $d\n"));
    let mut symbolizer = shop.symbolizer("program");
    let pooled = disassemble(&shop, "program").into_iter().filter(|found| found.1 == "pooled");
    let found = Vec::from_iter(pooled.flat_map(|(address, ..)| names(&mut symbolizer, address)));
    assert_eq!(found, ["pooled"; 8]);
}

#[test]
fn return_pads_are_at_the_calls_and_agree_with_llvm() {
    let Some(shop) = workshop() else { return };
    for sources in ["-static $SRC/aarch64.c", "$SRC/leaf.c $SRC/inlined.c"] {
        shop.run(&format!("{GCC} -O2 -g -o program {sources}"));
        let mut pads = Vec::new();
        let Ok(()) = shop.symbolizer("program").return_pads(|pad| {
            pads.push(pad);
            Ok::<_, Infallible>(())
        });
        pads.sort_by_key(|pad| pad.address);
        let mut calls = disassemble(&shop, "program");
        calls.retain(|(.., mnemonic)| mnemonic == "bl" || mnemonic.starts_with("blr"));
        let addresses = Vec::from_iter(pads.iter().map(|pad| pad.address));
        assert_eq!(addresses, Vec::from_iter(calls.iter().map(|call| call.0 + 3)));

        pads.retain(|pad| pad.frames[0].line.is_some());
        assert!(pads.len() >= 2);
        for pad in pads {
            let address = pad.address;
            let llvm =
                shop.run(&format!("llvm-symbolizer --output-style=GNU -e program {address}"));
            let ours = pad.frames.iter().map(|frame| {
                let (file, line) = frame.file.as_ref().zip(frame.line).unwrap();
                format!("{}\n{file}:{line}\n", frame.function)
            });
            let llvm = llvm
                .lines()
                .map(|line| line.split(" (discriminator").next().unwrap().to_owned() + "\n");
            assert_eq!(String::from_iter(ours), String::from_iter(llvm));
        }
    }
}
