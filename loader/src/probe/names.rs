//! Matches a name that the user typed against the names that exist, and suggests near misses.
//!
//! The `glob` crate is made for paths, and refuses a pattern such as `operator[]*`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

const SUGGESTIONS: usize = 5;
/// Longer names are never suggested, since an edit distance takes time in proportion to the product
/// of the lengths.
const LONGEST_COMPARED: usize = 256;

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

/// Returns whether `name` matches a pattern with `*`, `?`, and sets such as `[a-z]` or `[!_]`.
pub fn glob_matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern.as_bytes(), name.as_bytes());
    // On a mismatch, only the latest star ever needs to match more characters.
    let mut star = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, star) = (rest, Some((rest, name)));
        } else if let [byte, others @ ..] = name
            && let Some(rest) = match_one(pattern, *byte)
        {
            (pattern, name) = (rest, others);
        } else if pattern.is_empty() && name.is_empty() {
            return true;
        } else if let Some((rest, [_, others @ ..])) = star {
            (pattern, name, star) = (rest, others, Some((rest, others)));
        } else {
            return false;
        }
    }
}

/// Returns the rest of the pattern, if its first item matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, rest) = pattern.split_first()?;
    let end = || rest.iter().position(|&byte| byte == b']').filter(|&end| end > 0);
    let Some(end) = (first == b'[').then(end).flatten() else {
        return (first == b'?' || first == byte).then_some(rest);
    };
    let is_negated = matches!(rest[0], b'!' | b'^');
    let (mut set, mut is_member) = (&rest[usize::from(is_negated)..end], false);
    while let [low, b'-', high, others @ ..] | [low @ high, others @ ..] = set {
        is_member |= (*low..=*high).contains(&byte);
        set = others;
    }
    (is_member != is_negated).then(|| &rest[end + 1..])
}

pub fn check_limit(matches: usize, limit: usize, noun: &str) -> Result<()> {
    ensure!(matches <= limit, "it matches {matches} {noun}, and the limit is {limit}: narrow it");
    Ok(())
}

/// Returns "; did you mean A or B?", or an empty string if no name is close to `wanted`.
pub fn suggest(wanted: &str, names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    // Ignore any parameter list that the user typed.
    let wanted = wanted.split('(').next().unwrap_or(wanted).trim_matches('*').to_lowercase();
    let reach = (wanted.len() / 3).clamp(1, 6);
    let mut nearest = BTreeSet::new();
    for name in names {
        let name = name.as_ref();
        if name.len() > LONGEST_COMPARED {
            continue;
        }
        let (lower, extra) = (name.to_lowercase(), name.len().abs_diff(wanted.len()));
        let edits = (extra <= reach).then(|| strsim::osa_distance(&wanted, &lower));
        let holds_it = (wanted.len() > 2 && lower.contains(&wanted)).then_some(reach + extra);
        if let Some(distance) = edits.filter(|&edits| edits <= reach).or(holds_it) {
            nearest.insert((distance, name.to_owned()));
        }
        if nearest.len() > SUGGESTIONS {
            nearest.pop_last();
        }
    }
    let names: Vec<String> = nearest.into_iter().map(|(_, name)| name).collect();
    match &names[..] {
        [] => String::new(),
        [only] => format!("; did you mean {only}?"),
        [others @ .., last] => format!("; did you mean {} or {last}?", others.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs() {
        for (pattern, name) in
            [("*", ""), ("a*b*c", "abbxbc"), ("?[a-c][!x]", "zby"), ("operator[]*", "operator[]")]
        {
            assert!(glob_matches(pattern, name), "{pattern}");
        }
        for (pattern, name) in [("a*b", "abc"), ("?", ""), ("[!a]", "a"), ("a", "ab"), ("[", "a")] {
            assert!(!glob_matches(pattern, name), "{pattern}");
        }
        assert!(!glob_matches(&"*a".repeat(50), &format!("{}b", "a".repeat(500))));
    }

    #[test]
    fn the_nearest_name_comes_first() {
        let names = ["free", "app::maloc_all", "calloc", "malloc"];
        assert_eq!(suggest("maloc", names), "; did you mean malloc or app::maloc_all?");
        assert_eq!(suggest("zzz", names), "");
    }
}
