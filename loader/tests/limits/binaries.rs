//! The limits of the compiler.

use super::Input;
use super::handmade::{CODE, EhFrame, uleb, with_expression};

const COMPILE: &str = "compile --no-cache input";
const TERABYTE: u64 = 1 << 40;

fn set_word(elf: &mut [u8], at: usize, word: u64) {
    elf[at..][..8].copy_from_slice(&word.to_le_bytes());
}

#[test]
fn the_sizes_of_code_and_of_a_section() {
    let good = EhFrame::new().fde(CODE, 8, &[]).elf();
    // `p_filesz` of the one segment, and `sh_size` of the second of three sections.
    for (at, cause) in [
        (64 + 32, "its code is over the limit of 4096 MiB"),
        (good.len() - 128 + 32, "over the limit of 512 MiB"),
    ] {
        let mut elf = good.clone();
        set_word(&mut elf, at, TERABYTE / 2);
        Input::of(&elf).grown_to(TERABYTE).says(COMPILE, 1, cause);
    }
}

#[test]
fn the_size_of_the_rest_of_a_binary_costs_nothing() {
    let input = Input::of(&EhFrame::new().fde(CODE, 8, &[]).elf()).grown_to(TERABYTE);
    assert_eq!(input.run(COMPILE).0, 0);
    assert_eq!(input.run("symbolize input 1000"), (0, "0x1000 ??\n".into()));
}

#[test]
fn segments() {
    let copies = |count: u64| {
        let addresses = Vec::from_iter((1..=count).map(|number| number << 24));
        Input::of(&EhFrame::new().elf_with(&addresses, 1 << 20))
    };
    copies(1024).says(COMPILE, 1, "map the same code over and over");
    for command in [COMPILE, "symbolize input 1000"] {
        copies(1025).says(command, 1, "more program headers than the limit of 1024");
    }
}

#[test]
fn rows() {
    const ROWS: usize = 32_000_002;
    let frames =
        EhFrame::new().fde(CODE, ROWS as u64, &b"\x41\x0e\x10\x41\x0e\x08".repeat(ROWS / 2));
    let input = Input { mebibytes: 1536, ..Input::of(&frames.elf_with(&[CODE], ROWS)) };
    input.says(COMPILE, 1, "more rows of CFI than the limit of 32000000");
}

#[test]
fn entries() {
    // Each of these FDEs has a different CIE pointer.
    for (count, cause) in [(8_000_001, "more FDEs than"), (250_001, "more CIEs than")] {
        let mut frames = EhFrame::new();
        frames.bytes.extend([4, 0, 0, 0, 5, 0, 0, 0].repeat(count));
        Input::of(&frames.elf()).says(COMPILE, 1, cause);
    }
}

#[test]
fn a_long_cie_is_not_parsed_for_each_fde() {
    let cie = EhFrame::default().cie(&"S".repeat(1 << 20), 1, 16, &[]);
    let frames = (0..50_000).fold(cie, |frames, number| frames.fde(CODE + number, 1, &[]));
    let input = Input::of(&frames.elf_with(&[CODE], 50_000));
    let (status, said) = input.run("check input");
    assert!(status == 3 && said.contains("can't be parsed"), "{said}");

    let binary = ehbpf_symbolize::Binary::open(input.directory.path().join("input")).unwrap();
    let mut symbolizer = ehbpf_symbolize::Symbolizer::new(binary, &Default::default());
    assert_eq!(symbolizer.function_start(CODE), None);
}

#[test]
fn the_length_and_the_steps_of_an_expression() {
    let rule = |expression: &[u8]| {
        let frames = EhFrame::new().fde(CODE, 0x1000, &with_expression(&[0x0f], expression));
        let input = Input::of(&frames.elf());
        assert_eq!(input.run(COMPILE).0, 0);
        input.run("dump --rows input").1
    };
    let with_nops = |count| [&[0x77, 8][..], &vec![0x96; count]].concat();
    assert!(rule(&with_nops(126)).contains("cfa=rsp+8"));
    assert!(rule(&with_nops(127)).contains("unsupported"));
    assert!(rule(&with_nops(16 << 20)).contains("unsupported"));
    // The compiler evaluates this endless loop, to see what shape it has.
    assert!(rule(b"\x77\x08\x31\x28\xfc\xff").contains("cfa=exp"));
}

#[test]
fn sections() {
    // An `e_shnum` of 0 means that the real count is the first section's `sh_size`.
    let mut elf = EhFrame::new().fde(CODE, 8, &[]).elf();
    elf[60..62].fill(0);
    let first = elf.len() - 3 * 64;
    set_word(&mut elf, first + 32, 1 << 30);
    let input = Input::of(&elf).grown_to(TERABYTE);
    assert_eq!(input.run(COMPILE).0, 0);
    input.says("symbolize input 1000", 1, "more sections than the limit of 1048576");
}

#[test]
fn remembered_states_and_different_rules() {
    let is_cut = |instructions: &[u8]| {
        let frames = EhFrame::new().fde(CODE, 1 << 20, instructions);
        let (status, said) = Input::of(&frames.elf_with(&[CODE], 1 << 20))
            .run(&format!("{COMPILE} --no-chunks --json"));
        assert_eq!(status, 0, "{said}");
        !said.contains(r#""unsupported_rows":0"#)
    };
    assert_eq!([256, 257, 16 << 20].map(|depth| is_cut(&vec![0x0a; depth])), [false, true, true]);
    let heights = |count: u64| {
        Vec::from_iter((1..count).flat_map(|at| [vec![0x41, 0x0e], uleb(8 * at)].concat()))
    };
    assert_eq!([1000, 500_000].map(|count| is_cut(&heights(count))), [false, true]);
}

#[test]
fn the_size_of_an_artifact() {
    let input = Input::of(&ehbpf_compiler::compile(&EhFrame::new().elf()).unwrap().to_bytes());
    input.grown_to((2 << 30) + 1).says("dump --rows input", 1, "too large to be an artifact");
}
