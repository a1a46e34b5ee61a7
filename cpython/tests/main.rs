//! The pairing of frames, on stacks that are written as text.

use ehbpf_cpython::{Ending, Link, NativeFrame, Outcome, Paired, Records, Role, pair};

/// Pairs `chain` with `natives`, both innermost first, and returns the stack that results.
///
/// A native frame is `E` in the evaluator, `i` elsewhere in the interpreter, `g` in greenlet and `o` in
/// other code. A last `?` makes the walk incomplete. In the chain a digit is a record in that native frame,
/// and a letter is a Python frame, which is idle if it is `X`. `.` is a whole chain's end, `!` a broken
/// one's, and `+` one's that is too deep.
fn paired(records: Records, natives: &str, chain: &str) -> String {
    let (is_whole, natives) = (!natives.ends_with('?'), natives.trim_end_matches('?'));
    let frames = Vec::from_iter((0..).zip(natives.chars()).map(|(index, letter)| NativeFrame {
        stack: if index + 1 == natives.len() as u64 {
            0..0
        } else {
            100 * index..100 * index + 100
        },
        role: match letter {
            'E' => Role::Evaluator,
            'i' => Role::Interpreter,
            'g' => Role::Greenlet,
            _ => Role::Other,
        },
    }));
    let links = chain.chars().map(|letter| match letter {
        '.' => Link::End(Ending::Whole),
        '!' => Link::End(Ending::Broken),
        '+' => Link::End(Ending::TooDeep),
        '0'..='9' => Link::Record(100 * (letter as u64 - '0' as u64) + 50),
        _ => Link::Frame { frame: letter, is_idle: letter == 'X' },
    });
    let Paired { frames, natives: kept, outcome } =
        pair(records, links.collect(), &frames, is_whole);
    let mut text = natives[..kept].to_owned();
    frames.iter().rev().for_each(|&(index, frame)| text.insert(index, frame));
    text + match outcome {
        Outcome::AsNative if is_whole => "",
        Outcome::AsNative => "?",
        Outcome::Greenlet => ".",
        Outcome::Cut(Ending::TooDeep) => "+",
        Outcome::Cut(_) => "!",
    }
}

#[test]
fn by_address() {
    for (natives, chain, expected, case) in [
        ("oEiEo", "ab1c3.", "oabEicEo", "two calls of the evaluator"),
        ("EiEo", "c2.", "EicEo", "the prologue has no record yet"),
        ("oiio", "a2.", "oiaio", "a part of the evaluator with no name"),
        ("oEiEo", "a1c39.", "oaEicEo", "a last record that is on no stack"),
        ("oEiEo", "c3.a1.", "oaEicEo", "two interpreters, in either order"),
        ("oEigiEo", "a1.", "oaEig.", "a greenlet"),
        ("oEigi?", "a1.", "oaEig.", "a greenlet whose starter's frames are overwritten"),
        ("gEo", "a1.", "gaEo", "a switch from the main greenlet"),
        ("oio", "", "oio", "a thread with no Python frames"),
        ("oEiEo", "a1b!", "oaEi!", "a broken chain"),
        ("oEiEo", "a1b.", "oaEi!", "a chain that ends in no record"),
        ("oEiEo", "a1.", "oaEi!", "an evaluator with no record"),
        ("oEiEo", "", "o!", "no thread state"),
        ("EiEo", "a!", "E!", "the sampled frame stays"),
        ("oEoEo", "a2b3.", "o!", "a record in other code"),
        ("oEiEo", "a3b1.", "o!", "records in the wrong order"),
        ("oEiE?", "a1b7.", "oaEi?", "a record beyond the native frames"),
        ("oEiEo", "ab1+", "oab+", "too many frames"),
    ] {
        assert_eq!(paired(Records::Shims, natives, chain), expected, "{case}");
    }
}

#[test]
fn by_count() {
    for (natives, chain, expected, case) in [
        ("oEiEo", "ab.", "oaEibEo", "one frame for each call"),
        ("EiEo", "b.", "EibEo", "the prologue has no frame yet"),
        ("EiEo", "Xb.", "XEibEo", "a frame that is being left"),
        ("oEiEo", "aXb.", "oaEiXbEo", "a throw through a generator"),
        ("iiEo", "Xb.", "iiXbEo", "a throw that has reached no frame yet"),
        ("oEigiEo", "a.", "oaEig.", "a greenlet"),
        ("ogEo", "a.", "og!", "a switch between greenlets"),
        ("oEiEiEo", "a.", "o!", "too few frames"),
        ("oEo", "ab.", "o!", "too many"),
        ("oEiEo", "a!", "o!", "a broken chain"),
        ("oEiEi?", "abc.", "oaEibEi?", "an incomplete walk"),
        ("oEiEo", "a+", "oaEi+", "too deep"),
    ] {
        assert_eq!(paired(Records::None, natives, chain), expected, "{case}");
    }
}
