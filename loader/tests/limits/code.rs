//! The limits of the analysis of machine code.

use super::Input;

/// Compiles a program that has the function `text` and nothing else, which must succeed. Returns
/// whether the analysis met a limit, or `None` if the test is skipped.
#[track_caller]
fn compile(machine: &str, text: &str) -> Option<bool> {
    let source = Input::of(
        format!(".globl _start; _start: .long 0; .p2align 4; .type f, @function; f: {text}\n")
            .as_bytes(),
    );
    let input =
        Input::assembled(machine, &["-xassembler"], &source.directory.path().join("input"))?;
    let (status, said) = input.run("compile --no-cache --no-chunks input");
    assert_eq!(status, 0, "{said}");
    Some(said.contains("'input': its code with no CFI is past the limits"))
}

#[test]
fn rules_at_every_instruction() {
    let pushes = |count: u32| format!(".fill {count}, 1, 0x50; add ${}, %rsp; ret", 8 * count);
    assert_ne!(compile("x86_64", &pushes(60_000)), Some(true));
    for text in [&*pushes(2_000_000), ".rept 400000; mov $15, %eax; syscall; ret; .endr"] {
        assert_ne!(compile("x86_64", text), Some(false));
    }
}

#[test]
fn blocks_in_one_function() {
    let branches =
        |count: u32| format!(".rept {count}; test %eax, %eax; jz 1f; nop; 1:; .endr; ret");
    assert_ne!(compile("x86_64", &branches(10_000)), Some(true));
    assert_ne!(compile("x86_64", &branches(70_000)), Some(false));
}

#[test]
fn many_failed_guesses_before_much_data() {
    compile("x86_64", ".rept 30000; .byte 0xeb, 2, 6, 6; .endr; ret; .fill 2000000, 1, 6");
}

#[test]
fn corrections_of_the_same_code_over_and_over() {
    let function = |body| format!(".cfi_startproc; {body}; ret; .cfi_endproc; .fill 1000000, 1, 0");
    for body in [
        ".cfi_def_cfa 0, 0; .rept 2000; .cfi_offset 30, 8; nop; .cfi_offset 30, 16; nop; .endr",
        ".rept 2000; mov x8, 220; .endr; svc 0; .fill 4000, 4, 0xd503201f",
        "stp x29, x30, [sp, -16]!; .cfi_def_cfa_offset 16; .cfi_offset 29, -16; .cfi_offset 30, -8
        bl _start; brk 0; .fill 800000, 4, 0xd65f03c0",
    ] {
        compile("aarch64", &function(body));
    }
}

#[test]
fn numbers_too_large_for_their_place() {
    compile("aarch64", ".cfi_startproc; .cfi_register 30, 46; nop; ret; .cfi_endproc");
    let table = "adr x1, t; ldr w2, [x1, x0, lsl 2]; adr x3, f; add x3, x3, x2, lsl 63; br x3";
    compile("aarch64", &format!("{table}; t: .word 1"));
}
