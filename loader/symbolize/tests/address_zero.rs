//! A function at address 0, which is also where linkers put the functions that they drop.

use ehbpf_symbolize::{Records, Symbfile};

use crate::workshop::{INLINED_CALL, Workshop, describe};

/// Links `program` with `outer` at address 0. Returns the address of its inlined call.
fn link(shop: &Workshop, flags: &str, sources: &str) -> u64 {
    shop.run(&format!(
        "echo 'SECTIONS {{ .text 0 : {{ *inlined.o(.text .text.outer) *(.text*) }} .eh_frame : {{ *(.eh_frame) }} }}' > script
        gcc -O2 -g {flags} -Dabort=__builtin_trap -D_STDLIB_H -c {sources}
        gcc {flags} -nostdlib -static -e main -Wl,--gc-sections,--build-id=none -T script -o program *.o"
    ));
    assert_eq!(shop.address("program", "outer"), 0);
    shop.call_to("program", "leaf")
}

#[test]
fn it_keeps_its_inlined_frames() {
    for flags in ["", "-gdwarf-4", "-ffunction-sections", "-ffunction-sections -fuse-ld=lld"] {
        let shop = Workshop::new();
        let call = link(&shop, flags, "$SRC/inlined.c $SRC/leaf.c");
        shop.run("objcopy -R .debug_aranges program unindexed");
        for binary in ["program", "unindexed"] {
            let mut symbolizer = shop.symbolizer(binary);
            assert_eq!(describe(&symbolizer.lookup(call)), INLINED_CALL, "{flags}");
            let mut bytes = Vec::new();
            symbolizer.write_symbfile(Records::Ranges, &mut bytes).unwrap();
            let symbfile = Symbfile::from_reader(bytes.as_slice(), "symbfile").unwrap();
            assert_eq!(describe(&symbfile.lookup(call)), INLINED_CALL, "{flags}");
        }
    }
}

#[test]
fn dropped_functions_do_not_take_its_place() {
    let shop = Workshop::new();
    // The dropped functions are a twin of the same size, and longer ones in its own unit and another.
    shop.run(
        "long='int leaf(int); int NAME(int n) { return leaf(leaf(n) * 9) * leaf(n + 1) * leaf(n - 7); }'
        echo \"$long\" | sed s/NAME/other_unit/ > a_long.c
        (cat $SRC/inlined.c; echo \"$long\" | sed s/NAME/same_unit/) > inlined.c
        (echo; sed 's/outer/twin/; /main/d' $SRC/inlined.c) > a_twin.c",
    );
    let sources = "-I$SRC a_long.c a_twin.c inlined.c $SRC/leaf.c";
    let call = link(&shop, "-ffunction-sections", sources);
    let mut symbolizer = shop.symbolizer("program");
    assert_eq!(describe(&symbolizer.lookup(call)), INLINED_CALL);
    let leaf = describe(&symbolizer.lookup(shop.address("program", "leaf")));
    assert!(leaf.starts_with("leaf leaf.c:"), "{leaf}");
}
