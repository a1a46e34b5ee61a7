//! Decision trees, and a chunk's `find`.

use foldhash::HashMap;

use super::{EntryPoint, cost};
use crate::layout::RuleWord;
use ehbpf_ir::{Builder, FuncId, Int, Label, Linkage, Module};

/// Up to this many leaves are tested in sequence, which saves a jump for each.
const CHAIN: usize = 4;

/// Defines a function of a chunk. Being global, it is verified once, and the verifier never
/// carries a leaf's constant into the driver.
pub(super) fn function(
    module: &Module,
    role: EntryPoint,
    body: impl for<'f> FnOnce(&'f Builder<'f>),
) -> FuncId {
    let name = role.name(module.functions().len());
    module.function(&name, Linkage::Global, role.params(), body)
}

/// Jumps to the last of the sorted `cases` that starts at or below `key`, or else to the first.
pub(super) fn search<'f>(key: Int<'f>, cases: &[(u64, Label<'f>)]) {
    if cases.len() <= CHAIN {
        for &(start, label) in cases[1..].iter().rev() {
            label.jump_if(key.ge(start));
        }
        return cases[0].1.jump();
    }
    let (low, high) = cases.split_at(cases.len().div_ceil(CHAIN) / 2 * CHAIN);
    let above = key.builder().label();
    above.jump_if(key.ge(high[0].0));
    search(key, low);
    above.place();
    search(key, high);
}

/// Emits `body` for each of `cases`, and a search for the case that `key` falls in.
pub(super) fn dispatch<'f, T>(key: Int<'f>, cases: &[(u64, T)], mut body: impl FnMut(&T)) {
    let labels: Vec<_> = cases.iter().map(|(start, _)| (*start, key.builder().label())).collect();
    search(key, &labels);
    for ((_, label), (_, case)) in labels.iter().zip(cases) {
        label.place();
        body(case);
    }
}

/// Defines `find`: one tree, or a tree of trees where jumps would be too long.
pub(super) fn find(module: &Module, leaves: &[(u64, RuleWord)]) {
    let trees = leaves.chunks(cost::TREE_ROWS);
    let trees: Vec<_> = trees
        .map(|leaves| (leaves[0].0, function(module, EntryPoint::Find, |b| tree(b, leaves))))
        .collect();
    if trees.len() > 1 {
        function(module, EntryPoint::Find, |b| {
            dispatch(b.param(0), &trees, |&tree| b.ret(b.call(tree, (b.param(0),))));
        });
    }
}

fn tree<'f>(b: &'f Builder<'f>, leaves: &[(u64, RuleWord)]) {
    let mut words = Vec::new();
    let mut labels = HashMap::default();
    let mut label = |word| {
        *labels.entry(word).or_insert_with(|| {
            words.push((word, b.label()));
            words[words.len() - 1].1
        })
    };
    let mut cases: Vec<_> = leaves.iter().map(|&(start, word)| (start, label(word))).collect();
    match cases[..] {
        // A comparison's immediate has 32 bits, so high addresses are made relative to the first
        // boundary.
        [(_, below), (base, _), .., (last, _)] if i32::try_from(last).is_err() => {
            below.jump_if(b.param(0).lt(base));
            cases[1..].iter_mut().for_each(|case| case.0 -= base);
            search(b.param(0) - base, &cases[1..]);
        }
        _ => search(b.param(0), &cases),
    }
    for (word, label) in words {
        label.place();
        b.ret(word.0);
    }
}
