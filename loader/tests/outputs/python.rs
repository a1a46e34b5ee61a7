//! Python's frames in each format.

use ehbpf::profile::{Module, Profile, Sample, SourceFrame, SourceInfo, Unit};
use serde_json::{Value, json};

use super::Scratch;

const APP: &str = "/srv/venv/lib/python3.12/site-packages/shop/views.py";
const FOLDED: &str = "\
<module> (run.py)_[p];Page.größe (shop/views.py)_[p] 3
<module> (run.py)_[p];loads (json/__init__.py)_[p];<lambda> (<string>)_[p] 1
";

fn saved() -> Scratch {
    let mut profile = Profile::new(Unit::SAMPLES);
    let module = profile.add_module(Module::python());
    let frames = [
        ("<module>", "/home/lib/run.py", 5),
        ("Page.größe", APP, 70),
        ("Page.größe", APP, 71),
        ("loads", "/usr/lib64/python3.12/json/__init__.py", 346),
        ("<lambda>", "<string>", 0),
    ];
    let [main, first, second, loads, lambda] = frames.map(|(function, file, line)| {
        let frame =
            SourceFrame { function: profile.text(function), file: Some(profile.text(file)), line };
        profile.named_location(
            module,
            0,
            SourceInfo { frames: Box::new([frame]), function_start: None },
        )
    });
    for (locations, count) in
        [(&[first, main][..], 2), (&[second, main], 1), (&[lambda, loads, main], 1)]
    {
        let stack = profile.stack(locations, None);
        let sample = profile.sample(Sample::of(stack));
        profile.add(sample, count);
    }
    let scratch = Scratch::new();
    scratch.save("a.pb.gz", &profile);
    scratch
}

#[test]
fn a_label_has_a_short_file_and_survives_each_round_trip() {
    let scratch = saved();
    assert_eq!(scratch.report("a.pb.gz -o -"), FOLDED);
    scratch.put("a.folded", FOLDED);
    scratch.report("a.folded -o b.pb.gz -o b.svg");
    assert_eq!(scratch.report("b.pb.gz -o -"), FOLDED);
    let svg = scratch.text("b.svg");
    assert!(
        svg.contains("Page.größe (shop/views.py)") && svg.matches("class=\"y").count() > 4,
        "{svg}"
    );
}

#[test]
fn firefox_has_one_function_with_its_file_and_each_frames_line() {
    let scratch = saved();
    scratch.report("a.pb.gz -o a.json");
    let profile: Value = serde_json::from_str(&scratch.text("a.json")).unwrap();
    let thread = &profile["threads"][0];
    let (frames, functions) = (&thread["frameTable"], &thread["funcTable"]);
    let at = |column: &Value, row: &Value| column[row.as_u64().unwrap() as usize].clone();
    let leaf = |sample: usize| {
        let frame = at(&thread["stackTable"]["frame"], &thread["samples"]["stack"][sample]);
        let function = at(&frames["func"], &frame);
        let text = |column| at(&thread["stringArray"], &at(&functions[column], &function));
        let category = at(&profile["meta"]["categories"], &at(&frames["category"], &frame));
        (
            function.clone(),
            json!([text("name"), text("fileName"), at(&frames["line"], &frame), category["name"]]),
        )
    };
    assert_eq!(leaf(0).1, json!(["Page.größe (shop/views.py)", APP, 70, "Python"]));
    assert_eq!((leaf(1).0, &leaf(1).1[2]), (leaf(0).0, &json!(71)));
    assert_eq!(leaf(2).1, json!(["<lambda> (<string>)", "<string>", null, "Python"]));
}
