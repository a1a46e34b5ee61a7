//! Go binaries.

use ehbpf_symbolize::{Records, Symbfile};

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
