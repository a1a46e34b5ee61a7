//! Folded text, written and read.

use super::{EXAMPLE_FOLDED, Scratch, example};
use crate::gzip;

#[test]
fn every_kind_of_frame_has_its_form() {
    let scratch = Scratch::new();
    scratch.save("out.folded", &example());
    assert_eq!(scratch.text("out.folded"), EXAMPLE_FOLDED);
}

#[test]
fn lines_are_merged_and_sorted_by_bytes() {
    let scratch = Scratch::new();
    scratch.put("in", "a;b 1\na.cold;b 2\na 3\nZ 4\na;b 5\na::b 6\nnever 0\n");
    assert_eq!(scratch.report("in -o -"), "Z 4\na 3\na.cold;b 2\na::b 6\na;b 6\n");
}

#[test]
fn files_as_people_save_them_read_the_same() {
    let utf16 = format!("\u{feff}{EXAMPLE_FOLDED}");
    let scratch = Scratch::new();
    for content in [
        EXAMPLE_FOLDED.replace('\n', "\r\n").into_bytes(),
        EXAMPLE_FOLDED.replace('\n', "\r").into_bytes(),
        EXAMPLE_FOLDED.replace('\n', "  \n\n \t\n").into_bytes(),
        EXAMPLE_FOLDED.replace("] 3", "]\t3").replace("] 2", "]   2.0").into_bytes(),
        EXAMPLE_FOLDED.trim_end().into(),
        format!("\u{feff}# saved by a script\n{EXAMPLE_FOLDED}").into_bytes(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip(EXAMPLE_FOLDED.as_bytes()),
    ] {
        scratch.put("in", &content);
        assert_eq!(scratch.report("in -o -"), EXAMPLE_FOLDED, "{}", content.escape_ascii());
    }
}

#[test]
fn odd_suffixes_survive_a_trip_through_pprof() {
    let text = "[incomplete: too-deep];f 1\na_[i];b_[i];c 2\nx_[k];y_[i] 3\n";
    let scratch = Scratch::new();
    scratch.put("in", text);
    scratch.report("in -o out.pb.gz");
    assert_eq!(scratch.report("out.pb.gz -o -"), text);
}

#[test]
fn a_bad_line_is_refused_by_its_number() {
    let scratch = Scratch::new();
    for line in ["a;b", "a;b -1", "a;b 1.5", "a;b 1,000", "a;b 99999999999999999999", "12"] {
        scratch.put("in.folded", format!("a 1\n\n{line}\n"));
        scratch.refuses("in.folded", 1, "cannot read 'in.folded': line 3");
    }
}
