//! Go binaries.

use ehbpf_symbolize::{Binary, Options, Records, Symbfile, Symbolizer};

use crate::workshop::{Workshop, describe, has_tool};

#[test]
fn stripped_go_agrees_with_the_go_tool() {
    if !has_tool("go") {
        return;
    }
    let shop = Workshop::new();
    shop.run(
        "go build -o full $SRC/inlined.go; go build -ldflags='-s -w' -o stripped $SRC/inlined.go",
    );
    let call = shop.call_to("full", "main.leaf");
    for binary in ["full", "stripped"] {
        let frames = shop.symbolizer(binary).lookup(call);
        assert_eq!(describe(&frames), "main.low inlined.go:8 < main.outer inlined.go:11");
    }

    agrees_with_addr2line(&shop);
}

#[test]
fn stripped_go_for_aarch64_agrees_too() {
    if !has_tool("go") {
        return;
    }
    let shop = Workshop::new();
    shop.run(
        "export GOARCH=arm64
        go build -o full $SRC/inlined.go; go build -ldflags='-s -w' -o stripped $SRC/inlined.go",
    );
    agrees_with_addr2line(&shop);
}

/// Go 1.27 moved a word of the module data, and kept the table's magic number. This does the same
/// to a binary of whichever Go is installed, and then makes changes that can't be followed.
#[test]
fn the_layout_is_confirmed_by_the_contents() {
    if !has_tool("go") {
        return;
    }
    let shop = Workshop::new();
    shop.run("go build -ldflags=-w -o full $SRC/inlined.go; strip -o stripped full");
    let call = shop.call_to("full", "main.leaf");
    let original = std::fs::read(shop.path("stripped")).unwrap();
    let address_of = |pattern: &str| {
        let line = shop.run(&format!("nm full | grep -m1 ' {pattern}$'"));
        u64::from_str_radix(&line[..16], 16).unwrap()
    };
    let offset_of = |pattern| {
        let address = address_of(pattern);
        let binary = Binary::open(shop.path("stripped")).unwrap();
        let mut offsets = (0..original.len()).step_by(8);
        offsets.find(|&offset| binary.address_of_offset(offset as u64) == Some(address)).unwrap()
    };
    let (module, table) = (offset_of("runtime.firstmoduledata"), offset_of("runtime.pclntab"));
    let (trees, decoy) = (address_of(r"go[.:]func\.\*"), address_of("runtime.rodata"));
    let with_trees_at = |word: Option<usize>| {
        let mut image = original.clone();
        for index in 36..48 {
            let value = if Some(index) == word { trees } else { decoy };
            image[module + 8 * index..][..8].copy_from_slice(&value.to_le_bytes());
        }
        image
    };
    let look_up = |image: Vec<u8>| {
        let binary = Binary::from_bytes(image, "go").unwrap();
        let mut symbolizer = Symbolizer::new(binary, &Options::default());
        let frames = describe(&symbolizer.lookup(call));
        (frames, String::from_iter(symbolizer.take_warnings().iter().map(ToString::to_string)))
    };

    for word in [38, 40, 43, 47] {
        let whole = "main.low inlined.go:8 < main.outer inlined.go:11";
        assert_eq!(look_up(with_trees_at(Some(word))), (whole.into(), String::new()), "{word}");
    }
    let mut later_format = original.clone();
    later_format[table] = 0xf2;
    for image in [with_trees_at(None), later_format] {
        let (frames, warning) = look_up(image);
        assert_eq!(frames, "main.outer");
        assert!(warning.starts_with("go: skipping Go's inlined frames and lines"), "{warning}");
    }
}

fn agrees_with_addr2line(shop: &Workshop) {
    let mut symbolizer = shop.symbolizer("stripped");
    let mut bytes = Vec::new();
    symbolizer.write_symbfile(Records::Ranges, &mut bytes).unwrap();
    let symbfile = Symbfile::from_reader(bytes.as_slice(), "go").unwrap();
    let addresses = shop.text("full").step_by(31);
    let list = String::from_iter(addresses.clone().map(|address| format!("{address:#x}\n")));
    std::fs::write(shop.path("addresses"), list).unwrap();
    let answers = shop.run("go tool addr2line full < addresses");
    let answers = Vec::from_iter(answers.lines());
    assert!(answers.len() > 20_000);
    for (address, answer) in addresses.zip(answers.chunks(2)) {
        let frames = symbolizer.lookup(address);
        assert_eq!(symbfile.lookup(address), frames);
        // The tool gives the outermost function with the innermost line, and -1 in padding.
        let function = frames.last().map_or("?", |frame| &frame.function);
        let place = frames.first().and_then(|f| Some(format!("{}:{}", f.file.as_ref()?, f.line?)));
        let has_place = !answer[1].ends_with(":-1") && !answer[1].ends_with(":0");
        assert_eq!(
            (function, place.as_deref()),
            (answer[0], has_place.then_some(answer[1])),
            "{address:#x}"
        );
    }
}
