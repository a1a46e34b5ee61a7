//! The kernel evaluates random DWARF expressions as DWARF says, in the table's bytecode and in chunks.

use std::fs;

use crate::random::Generator;
use crate::recording::recorder::Recorder;

const FUNCTIONS: usize = 60;
/// `DW_OP_breg7 0; DW_OP_deref`
const TOP_OF_STACK: [u8; 3] = [0x77, 0, 0x06];

/// A random expression's bytes, and its value if the stack pointer points at `word`.
fn expression(random: &mut Generator, word: u64, depth: usize) -> (Vec<u8>, u64) {
    if depth == 0 {
        let constant = random.number();
        return match random.below(2) {
            0 => (TOP_OF_STACK.into(), word),
            _ => ([&[0x0e][..], &constant.to_le_bytes()].concat(), constant),
        };
    }
    let [(left, a), (right, b)] = [(); 2].map(|()| expression(random, word, depth - 1));
    let (signed_a, signed_b) = (a as i64, b as i64);
    let (operators, value): (&[u8], u64) = match random.below(18) {
        0 => (&[0x1a], a & b),
        1 if b != 0 => (&[0x1b], signed_a.wrapping_div(signed_b) as u64),
        2 => (&[0x1c], a.wrapping_sub(b)),
        3 if b != 0 => (&[0x1d], a % b),
        4 => (&[0x1e], a.wrapping_mul(b)),
        5 => (&[0x21], a | b),
        6 => (&[0x24], a.unbounded_shl(b.min(64) as u32)),
        7 => (&[0x25], a.unbounded_shr(b.min(64) as u32)),
        8 => (&[0x26], (signed_a >> b.min(63)) as u64),
        9 => (&[0x29], (a == b).into()),
        10 => (&[0x2a], (signed_a >= signed_b).into()),
        11 => (&[0x2b], (signed_a > signed_b).into()),
        12 => (&[0x19, 0x27], a ^ signed_b.unsigned_abs()),
        13 => (&[0x20, 0x16, 0x1c], (!b).wrapping_sub(a)),
        // over, rot, minus, xor
        14 => (&[0x14, 0x17, 0x1c, 0x27], a ^ a.wrapping_sub(b)),
        // bra, over a neg
        15 => (&[0x28, 1, 0, 0x1f], if b == 0 { a.wrapping_neg() } else { a }),
        _ => (&[0x22], a.wrapping_add(b)),
    };
    ([&left, &right, operators].concat(), value)
}

/// A function whose CFA is right only if its expression has the right value.
fn function(random: &mut Generator, name: &str, callee: &str) -> String {
    let word = random.number();
    let depth = 1 + random.below(3);
    let (mut bytes, value) = expression(random, word, depth);
    // const8u, minus, breg7 16, plus
    bytes.extend([&[0x0e][..], &value.to_le_bytes(), &[0x1c, 0x77, 16, 0x22]].concat());
    let listed: String = bytes.iter().map(|byte| format!(", {byte}")).collect();
    format!(
        ".globl {name}; .type {name}, @function; {name}: .cfi_startproc
        movabs ${word}, %rax; push %rax; .cfi_escape 0x0f, {}{listed}
        call {callee}; pop %rax; .cfi_def_cfa rsp, 8; ret; .cfi_endproc; .size {name}, . - {name}\n",
        bytes.len()
    )
}

#[test]
fn both_engines_give_the_whole_stack() {
    let Some(recorder) = Recorder::new() else { return };
    let numbered = (1..FUNCTIONS).map(|number| format!("f{number}"));
    let names = Vec::from_iter(["inner".into()].into_iter().chain(numbered).chain(["burn".into()]));
    let random = &mut Generator(1);
    let source: String =
        names.windows(2).map(|pair| function(random, &pair[0], &pair[1])).collect();
    fs::write(recorder.path("random.s"), source).unwrap();
    let chain = concat!(env!("CARGO_MANIFEST_DIR"), "/workloads/src/chain.c");
    let options = "-O2 -fno-optimize-sibling-calls -DEXTERNAL_INNER -z noexecstack";
    let built = recorder.run(&format!("gcc {options} '{chain}' random.s -o random"));
    assert!(built.status.success(), "{built:?}");

    let callers = format!("random;MAIN;outer;{}", names[..FUNCTIONS].join(";"));
    for engine in ["table", "code"] {
        let recorded = recorder.record(&format!("--engine {engine} -- ./random 2000"));
        recorded.assert_whole(&[(&callers, 50)]);
        recorded.assert_in_kernel(25);
        assert!(engine == "table" || recorded.stat("frames_by_code") > 0, "{}", recorded.stats);
    }
}
