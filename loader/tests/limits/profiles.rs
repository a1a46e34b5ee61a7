//! The limits on saved profiles.

use super::Input;
use super::handmade::uleb;
use crate::gzip;

const REPORT: &str = "report input -o -";

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2][..], &uleb(bytes.len() as u64), bytes].concat()
}

/// Returns a profile in which string 1 is `text`. That is the name of the function that location 1
/// has `frames` times.
fn pprof(text: &[u8], frames: usize, more: &[u8]) -> Input {
    let location = [vec![0x08, 1], field(4, &[0x08, 1]).repeat(frames)].concat();
    let strings = [field(6, b""), field(6, text)].concat();
    let function = field(5, &[0x08, 1, 0x10, 1]);
    Input::of(&[&strings, &field(1, b""), &function, &field(4, &location), more].concat())
}

fn sample(locations: usize) -> Vec<u8> {
    field(2, &[field(1, &vec![1; locations]), vec![0x10, 1]].concat())
}

#[test]
fn file_size() {
    Input::of(b"main 1\n").grown_to((2 << 30) + 1).says(REPORT, 1, "over the limit of 2 GiB");
}

#[test]
fn frames() {
    assert_eq!(pprof(b"f", 2, &sample(1)).run(REPORT), (0, "f;f_[i] 1\n".into()));
    pprof(b"f", 1025, &sample(1024)).says(REPORT, 1, "more than 1048576 frames");
    Input::of(&[b"f;".repeat(1 << 20), b"f 1".into()].concat()).says(REPORT, 1, "1048576 frames");

    let stacks = Vec::from_iter((1..1024).flat_map(sample));
    pprof(b"f", 1024, &stacks).says(REPORT, 1, "over 64 frames for each of its bytes");
}

#[test]
fn mappings() {
    pprof(b"f", 1, &field(3, b"").repeat(65_537)).says(REPORT, 1, "over 65536 mappings");
}

#[test]
fn a_long_string_is_not_copied_for_each_use() {
    let long = vec![b'x'; 3 << 20];
    let mapping = field(3, &[0x28, 1]);
    pprof(&long, 1, &mapping.repeat(60_000)).says(REPORT, 1, "unit of over 8192 bytes");
    pprof(&long[..8000], 1, &field(1, &[0x08, 1]).repeat(1 << 20)).says(REPORT, 1, "256 types");
    pprof(&long, 1, &sample(1 << 20)).says(REPORT, 1, "the names of a stack take over 256 MiB");

    let title = [&b"title: "[..], &long].concat();
    let comments = [field(13, &vec![1; 1 << 20]), sample(1)].concat();
    assert_eq!(pprof(&title, 1, &comments).run(REPORT).0, 0);
}

/// Encodes a varint field.
fn number(field: u8, value: u64) -> Vec<u8> {
    [vec![field << 3], uleb(value)].concat()
}

/// Returns one of our own profiles, in which every sample has its own location, thread and time.
/// String 1 is in each of its labels, and is the name of each function. A `function` of `None`
/// leaves the code nameless.
fn everywhere(text: &[u8], function: Option<u64>) -> Input {
    let strings = ["ehbpf format 1", "group", "thread", "cgroup", "tid", "time", &"m".repeat(8000)];
    let mut more = Vec::from_iter(strings.iter().flat_map(|text| field(6, text.as_bytes())));
    more.extend([number(13, 2), field(3, &[number(1, 1), number(5, 8)].concat())].concat());
    for id in 2..60_000 {
        let line = function.map(|id| field(4, &number(1, id))).unwrap_or_default();
        more.extend(field(4, &[number(1, id), number(2, 1), number(3, id), line].concat()));
        let named = [3, 4, 5].map(|key| field(3, &[number(1, key), number(2, 1)].concat()));
        let counted = [6, 7].map(|key| field(3, &[number(1, key), number(3, id)].concat()));
        let sample = [number(1, id), number(2, 1), named.concat(), counted.concat()];
        more.extend(field(2, &sample.concat()));
    }
    pprof(text, 1, &more)
}

#[test]
fn a_long_name_costs_no_more_for_each_place_or_sample() {
    let input = everywhere(&vec![b'x'; 3 << 20], Some(1));
    for arguments in ["input -o out.svg -o out.txt", "--focus xy|x$ -o out.pprof", "--diff input"] {
        let (status, said) = input.run(&format!("report input {arguments} -o out.folded"));
        assert_eq!(status, 0, "{arguments}: {said}");
    }
    let (status, said) = input.run("report input -o out.json");
    assert!(status == 1 && said.contains("would take over 1 GiB"), "{said}");

    let nameless = everywhere(b"x", None);
    assert_eq!(nameless.run("report input -o out.folded -o out.pprof").0, 0);
    assert!(nameless.directory.path().join("out.folded").metadata().unwrap().len() < 32 << 20);
}

#[test]
fn firefox_is_refused_only_for_names_that_it_would_repeat() {
    let places = |last, fields: &[u8]| {
        let place = |id| field(4, &[number(1, id), number(3, id), fields.into()].concat());
        Vec::from_iter((2..last).flat_map(place))
    };
    let sample = |ids: Vec<u8>, labels: &[u8]| {
        field(2, &[field(1, &ids), number(2, 1), labels.into()].concat())
    };
    // Another tool's addresses aren't written, so their one name is written once.
    let samples = (2..60_000).flat_map(|id| sample(uleb(id), b""));
    let more = [places(60_000, &field(4, &number(1, 1))), samples.collect()].concat();
    assert_eq!(pprof(&[b'x'; 40_000], 1, &more).run("report input -o out.json").0, 0);

    // A frame with no name is named after its file, in each thread.
    let mut more = [field(6, b"ehbpf format 1"), field(6, b"tid"), number(13, 2)].concat();
    more.extend(field(3, &[number(1, 1), number(5, 1)].concat()));
    more.extend(places(1200, &number(2, 1)));
    for tid in 1..1200 {
        let label = field(3, &[number(1, 3), number(3, tid)].concat());
        more.extend(sample((2..1200).flat_map(uleb).collect(), &label));
    }
    let (status, said) = pprof("🦀".repeat(255).as_bytes(), 1, &more).run("report input -o a.json");
    assert!(status == 1 && said.contains("would take over 1 GiB"), "{said}");
}

#[test]
fn the_names_in_all_stacks() {
    // Each stack is below the limit for one.
    let input = pprof(&vec![b'x'; 3 << 20], 1, &Vec::from_iter((1..=80).flat_map(sample)));
    input.says("report input -o input.folded", 1, "would take over 8 GiB");
    for name in ["out.svg", "out.txt", "out.json", "out.pprof"] {
        assert_eq!(input.run(&format!("report input -o {name}")).0, 0);
        assert!(input.directory.path().join(name).metadata().unwrap().len() < 16 << 20, "{name}");
    }
}

#[test]
fn entries_and_fields() {
    let input = Input { mebibytes: 1024, ..pprof(b"f", 1, &field(6, b"").repeat(1 << 23)) };
    input.says(REPORT, 1, "over 8388608 entries");
    pprof(&vec![b'x'; 4 << 20], 1, b"").says(REPORT, 1, "a field of over 4194304 bytes");
}

#[test]
fn decompressed_size() {
    // gzip members can be concatenated, so each of these inputs expands to 8 GiB.
    for (pattern, cause) in [(&b"\0"[..], "neither"), (b"\n", "bomb"), (b"\x12\0", "bomb")] {
        let member = gzip(&pattern.repeat((1 << 20) / pattern.len()));
        Input::of(&member.repeat(8 << 10)).says(REPORT, 1, cause);
    }
}

/// A hash with no key, such as rustc's, multiplies by a known number. These ids undo that, and so
/// would all fall into one bucket.
#[test]
fn ids_that_are_chosen_to_collide() {
    const MULTIPLIER: u64 = 0xf135_7aea_2e62_a9c5;
    let newton = |x: u64, _| x.wrapping_mul(2u64.wrapping_sub(MULTIPLIER.wrapping_mul(x)));
    let inverse = (0..6).fold(1, newton);
    assert_eq!(inverse.wrapping_mul(MULTIPLIER), 1);
    let places = (1..500_000).flat_map(|n| field(4, &number(1, inverse.wrapping_mul(n))));
    let input = pprof(b"f", 1, &Vec::from_iter(places.chain(sample(1))));
    assert_eq!(input.run(REPORT), (0, "f 1\n".into()));
}

/// rustc's hash of 32 bytes is a product, and one factor is 0 if the last eight equal a mix of
/// the first sixteen. The crate that writes Firefox profiles uses that hash.
#[test]
fn names_that_are_chosen_to_collide() {
    let start = *b"collide_";
    let factor = u128::from(0x243f_6a88_85a3_08d3 ^ u64::from_le_bytes(start));
    let with_end = |number| {
        let middle = format!("{number:08}");
        let other = 0xa409_3822_299f_31d0 ^ u64::from_le_bytes(*middle.as_bytes().first_chunk()?);
        let product = factor * u128::from(other);
        let end = (product as u64 ^ (product >> 64) as u64).to_le_bytes();
        let is_plain = end.iter().all(|&byte| byte.is_ascii_graphic() && byte != b';');
        is_plain.then(|| (middle, String::from_utf8_lossy(&end).into_owned()))
    };
    let (middle, end) = (0..).find_map(with_end).unwrap();
    let lines = (0..200_000).map(|number| format!("collide_{middle}{number:08}{end} 1\n"));
    let input = Input::of(String::from_iter(lines).as_bytes());
    assert_eq!(input.run("report input -o out.json").0, 0);
    let written = std::fs::read_to_string(input.directory.path().join("out.json")).unwrap();
    assert_eq!(written.matches("collide_").count(), 200_000);
}
