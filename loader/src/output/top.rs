//! A table of functions, with their own and their total values.

use std::cmp::Reverse;
use std::io::{self, Write};

use cranelift_entity::SecondaryMap;

use super::label::FrameKind;
use super::stacks::{LabelId, NamedStacks, Values};
use crate::host::text::percent;
use crate::profile::Profile;

#[derive(Clone, Copy, Default)]
struct FunctionRow {
    /// The values of the stacks that end in the function.
    own: Values,
    /// The values of the stacks that contain the function. A recursive stack counts once.
    total: Values,
    /// The number of the last stack that was added to `total`.
    last_path: Option<usize>,
}

pub(super) fn write(
    profile: &Profile,
    stacks: &NamedStacks,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut rows = functions(stacks);
    rows.sort_by_key(|&(id, function)| {
        let order = Reverse((function.own.new, function.total.new));
        (order, &stacks.labels[id].name)
    });
    let width = stacks.total.new.max(stacks.total.old).to_string().len().max(6);
    let share = |value| percent(value, stacks.total.new);
    writeln!(out, "{}", stacks.summary(profile))?;

    if stacks.old_scale.is_none() {
        writeln!(out, "  self% {:>width$}  total% {:>width$}  function", "self", "total")?;
        for (id, function) in rows {
            for value in [function.own.new, function.total.new] {
                write!(out, "{:6.2}% {value:width$} ", share(value))?;
            }
            write_name(stacks, id, out)?;
        }
        return Ok(());
    }

    let size = |values| stacks.change(values).abs();
    rows.sort_by(|(_, a), (_, b)| {
        let by_own = size(b.own).total_cmp(&size(a.own));
        by_own.then(size(b.total).total_cmp(&size(a.total)))
    });
    let wide = width + 3;
    for heading in ["self", "total"] {
        write!(out, "{heading:>wide$} {:>width$} {:>width$} ", "before", "after")?;
    }
    writeln!(out, " function")?;
    for (id, function) in rows {
        for values @ Values { new, old } in [function.own, function.total] {
            let change = if stacks.absolute {
                format!("{:+.0}", stacks.change(values))
            } else {
                format!("{:+.2}%", share(new) - percent(old, stacks.total.old))
            };
            write!(out, "{change:>wide$} {old:width$} {new:width$} ")?;
        }
        write_name(stacks, id, out)?;
    }
    Ok(())
}

fn write_name(stacks: &NamedStacks, id: LabelId, out: &mut dyn Write) -> io::Result<()> {
    let label = &stacks.labels[id];
    write!(out, " {}{}", label.name, label.kind.suffix())?;
    match &*stacks.modules[id] {
        module
            if module.is_empty() || matches!(label.kind, FrameKind::Kernel | FrameKind::Python) =>
        {
            writeln!(out)
        }
        module => writeln!(out, "  ({module})"),
    }
}

fn functions(stacks: &NamedStacks) -> Vec<(LabelId, FunctionRow)> {
    let mut functions: SecondaryMap<LabelId, FunctionRow> = SecondaryMap::new();
    for (number, (path, &values)) in stacks.paths.iter().enumerate() {
        // A stack with no frames is counted under its root, so that the self values add up to the
        // total.
        let skip = usize::from(path.rooted && path.labels.len() > 1);
        for &label in &path.labels[skip..] {
            let function = &mut functions[label];
            if function.last_path.replace(number) != Some(number) {
                function.total += values;
            }
        }
        if let Some(&leaf) = path.labels.last() {
            functions[leaf].own += values;
        }
    }
    let seen = functions.iter().filter(|(_, function)| function.last_path.is_some());
    seen.map(|(id, &function)| (id, function)).collect()
}
