//! Writes named stacks as folded text, sorted by bytes.

use std::cmp::Ordering;
use std::io::{self, Write};

use cranelift_entity::EntityRef;

use crate::output::label::FrameLabel;
use crate::output::stacks::{LabelId, NamedStacks, Values, shared_prefix};

/// The most text to write. Each line spells out all its names, so a small profile can expand enough
/// to fill a disk.
const MAX_BYTES: u64 = 8 << 30;

/// Writes one line for each stack. In a comparison a line has two counts, old and then new, as
/// `difffolded.pl` writes them.
pub(in crate::output) fn write(stacks: &NamedStacks, out: &mut dyn Write) -> io::Result<()> {
    let texts = stacks.per_label(FrameLabel::folded);
    let frames = stacks.paths.keys().flat_map(|path| &path.labels);
    if frames.map(|label| texts[label.index()].len() as u64 + 1).sum::<u64>() > MAX_BYTES {
        return Err(io::Error::other(format!(
            "as folded text it would take over {} GiB; choose another format, or use --focus",
            MAX_BYTES >> 30
        )));
    }
    let paths = stacks.paths.iter();
    let mut lines: Vec<(&[LabelId], Values)> =
        paths.map(|(path, &values)| (&*path.labels, values)).collect();
    lines.sort_unstable_by(|a, b| compare(&texts, a.0, b.0));
    // Different labels can have the same folded text, as `a;b` and `a:b` do.
    lines.dedup_by(|next, kept| {
        let same = compare(&texts, next.0, kept.0).is_eq();
        if same {
            kept.1 += next.1;
        }
        same
    });
    let mut line = String::new();
    for (labels, values) in lines {
        line.clear();
        for label in labels {
            line.push_str(&texts[label.index()]);
            line.push(';');
        }
        line.pop();
        match stacks.old_scale {
            Some(_) => writeln!(out, "{line} {} {}", values.old, values.new)?,
            None => writeln!(out, "{line} {}", values.new)?,
        }
    }
    Ok(())
}

/// Compares two stacks by their text, without building that text, which may be gigabytes in all.
fn compare(texts: &[String], a: &[LabelId], b: &[LabelId]) -> Ordering {
    let shared = shared_prefix(a, b);
    bytes(texts, &a[shared..]).cmp(bytes(texts, &b[shared..]))
}

fn bytes(texts: &[String], labels: &[LabelId]) -> impl Iterator<Item = u8> {
    let frame = |label: &LabelId| std::iter::once(b';').chain(texts[label.index()].bytes());
    labels.iter().flat_map(frame)
}
