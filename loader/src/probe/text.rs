//! Parses and prints the text of a probe.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::ProbeKind;
use super::names::suggest;

const FORMS: [&str; 5] = [
    "uprobe:PATH:FUNCTION",
    "uretprobe:PATH:FUNCTION",
    "usdt:PATH:PROVIDER:NAME",
    "tracepoint:GROUP:NAME",
    "kprobe:FUNCTION",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Uprobe { path: PathBuf, function: String },
    Uretprobe { path: PathBuf, function: String },
    Usdt { path: PathBuf, provider: String, name: String },
    Tracepoint { group: String, name: String },
    Kprobe { function: String },
}

impl Probe {
    pub fn kind(&self) -> ProbeKind {
        match self {
            Self::Uprobe { .. } => ProbeKind::Entry,
            Self::Uretprobe { .. } => ProbeKind::Return,
            Self::Usdt { .. } => ProbeKind::Usdt,
            Self::Tracepoint { .. } => ProbeKind::Tracepoint,
            Self::Kprobe { .. } => ProbeKind::Kprobe,
        }
    }
}

impl FromStr for Probe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, rest) = text.split_once(':').unwrap_or((text, ""));
        let kind_of = |form: &'static str| form.split_once(':').map_or(form, |(kind, _)| kind);
        let Some(form) = FORMS.into_iter().find(|form| kind_of(form) == kind) else {
            let nearest = suggest(kind, FORMS.map(kind_of));
            return Err(format!("a probe is one of {}{nearest}", FORMS.join(", ")));
        };
        let word = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let pair = |text: &str| {
            let (first, second) = text.split_once(':').filter(|(_, last)| !last.contains(':'))?;
            word(first).zip(word(second))
        };
        let parse = || {
            Some(match kind {
                "kprobe" => Self::Kprobe { function: word(rest)? },
                "tracepoint" => pair(rest).map(|(group, name)| Self::Tracepoint { group, name })?,
                _ => match (kind, split_path(rest)?) {
                    ("uprobe", (path, rest)) => Self::Uprobe { path, function: word(rest)? },
                    ("uretprobe", (path, rest)) => Self::Uretprobe { path, function: word(rest)? },
                    (_, (path, rest)) => {
                        pair(rest).map(|(provider, name)| Self::Usdt { path, provider, name })?
                    }
                },
            })
        };
        parse().ok_or_else(|| format!("this kind of probe is written {form}"))
    }
}

/// Splits at the first colon that no backslash escapes.
fn split_path(text: &str) -> Option<(PathBuf, &str)> {
    let mut path = String::new();
    let mut characters = text.char_indices().peekable();
    while let Some((at, character)) = characters.next() {
        match character {
            ':' => return (at > 0).then(|| (path.into(), &text[at + 1..])),
            '\\' => {
                let escaped = characters.next_if(|&(_, next)| next == ':' || next == '\\');
                path.push(escaped.map_or('\\', |(_, next)| next));
            }
            _ => path.push(character),
        }
    }
    None
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escaped = |path: &Path| path.to_string_lossy().replace('\\', r"\\").replace(':', r"\:");
        match self {
            Self::Uprobe { path, function } => write!(f, "uprobe:{}:{function}", escaped(path)),
            Self::Uretprobe { path, function } => {
                write!(f, "uretprobe:{}:{function}", escaped(path))
            }
            Self::Usdt { path, provider, name } => {
                write!(f, "usdt:{}:{provider}:{name}", escaped(path))
            }
            Self::Tracepoint { group, name } => write!(f, "tracepoint:{group}:{name}"),
            Self::Kprobe { function } => write!(f, "kprobe:{function}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_ends_at_its_first_unescaped_colon() {
        let text = r"uprobe:./a\:b\\:foo::bar";
        let probe = Probe::Uprobe { path: r"./a:b\".into(), function: "foo::bar".into() };
        assert_eq!(text.parse(), Ok(probe.clone()));
        assert_eq!(probe.to_string(), text);
    }

    #[test]
    fn every_form_prints_as_it_was_written_and_needs_all_its_parts() {
        for form in FORMS {
            assert_eq!(form.parse::<Probe>().unwrap().to_string(), form);
            let (short, _) = form.rsplit_once(':').unwrap();
            for text in [short.to_owned(), format!("{short}:")] {
                assert!(text.parse::<Probe>().unwrap_err().ends_with(form), "{text}");
            }
        }
        assert!("uprob:a:b".parse::<Probe>().unwrap_err().contains("did you mean uprobe"));
    }
}
