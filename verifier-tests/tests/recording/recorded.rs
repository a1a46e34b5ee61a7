//! What a recording wrote, and the judging of its stacks.

use serde_json::Value;

/// What a chain's abbreviations stand for. `*` is any one frame.
const MACROS: [(&str, &str); 2] = [("MAIN", "_start;*;*;main"), ("THREAD", "*;*")];

pub struct Recorded {
    pub stacks: Vec<(String, u64)>,
    pub stats: Value,
    pub stderr: String,
    pub stdout: String,
}

/// [`Recorded::new`] or [`Recorded::weighted`].
pub type Parse = fn(&str, &str, &str) -> Recorded;

impl Recorded {
    /// Checks that the stacks and the figures add up.
    pub fn new(folded: &str, stats: &str, stderr: &str) -> Self {
        let recorded = Self::weighted(folded, stats, stderr);
        let written = recorded.count(|_| true);
        let whole = recorded.count(|stack| !stack.contains("[incomplete: "));
        assert_eq!(written + recorded.stat("lost"), recorded.stat("samples"));
        assert_eq!(whole, recorded.stat("complete"));
        recorded
    }

    /// Reads a recording whose stacks have sums of weights, whereas its figures count samples.
    pub fn weighted(folded: &str, stats: &str, stderr: &str) -> Self {
        let stacks = folded.lines().map(|line| {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            (stack.to_owned(), count.parse().unwrap())
        });
        Self {
            stacks: stacks.collect(),
            stats: serde_json::from_str(stats).unwrap(),
            stderr: stderr.to_owned(),
            stdout: String::new(),
        }
    }

    /// Reads the parts `NAME.folded`, `NAME.json` and `NAME.stderr` of what a guest printed.
    pub fn from_guest(printed: &str, name: &str, parse: Parse) -> Self {
        let [folded, stats, stderr] =
            ["folded", "json", "stderr"].map(|ending| part(printed, &format!("{name}.{ending}")));
        parse(folded, stats, stderr)
    }

    pub fn stat(&self, field: &str) -> u64 {
        self.stats[field].as_u64().unwrap()
    }

    pub fn count(&self, select: impl Fn(&str) -> bool) -> u64 {
        let selected = self.stacks.iter().filter(|(stack, _)| select(stack));
        selected.map(|(_, count)| count).sum()
    }

    pub fn count_with(&self, text: &str) -> u64 {
        self.count(|stack| stack.contains(text))
    }

    #[track_caller]
    pub fn assert_stderr_has(&self, text: &str) {
        assert!(self.stderr.contains(text), "no `{text}` in: {}", self.stderr);
    }

    #[track_caller]
    pub fn assert_in_kernel(&self, percent: u64) {
        let is_enough = self.stat("in_kernel") * 100 >= self.stat("samples") * percent;
        assert!(is_enough, "{}", self.stderr);
    }

    /// Every stack through `burn` is one of these chains from the root to its caller, and each
    /// chain has at least the given number of samples. Returns the count of each.
    #[track_caller]
    pub fn assert_whole(&self, chains: &[(&str, u64)]) -> Vec<u64> {
        let counts = self.assert_no_wrong_frame(chains);
        assert_eq!(counts.iter().sum::<u64>(), self.count(burns), "{}", self.stderr);
        counts
    }

    /// Like [`Self::assert_whole`], but a stack may also be marked as incomplete and be the inner end
    /// of a chain.
    #[track_caller]
    pub fn assert_no_wrong_frame(&self, chains: &[(&str, u64)]) -> Vec<u64> {
        let mut counts = vec![0; chains.len()];
        for (stack, count) in self.stacks.iter().filter(|(stack, _)| burns(stack)) {
            let Some(index) = chains.iter().position(|(chain, _)| fits(stack, chain)) else {
                panic!("a wrong stack: {stack} {count}\n{}", self.stderr);
            };
            if !stack.contains("[incomplete: ") {
                counts[index] += count;
            }
        }
        for ((chain, least), count) in chains.iter().zip(&counts) {
            assert!(count >= least, "only {count} of {chain}\n{}", self.stderr);
        }
        counts
    }
}

/// Returns the text after the line `==== NAME`, up to the next such line.
pub fn part<'a>(printed: &'a str, name: &str) -> &'a str {
    let (_, rest) = printed.split_once(&format!("==== {name}\n")).unwrap();
    rest.split("==== ").next().unwrap()
}

fn burns(stack: &str) -> bool {
    stack.split(';').any(|name| ["burn", "spin"].contains(&name))
}

pub fn expand(chain: &str) -> String {
    let expand = |text: String, (name, expansion)| text.replace(name, expansion);
    MACROS.into_iter().fold(chain.to_owned(), expand)
}

fn fits(stack: &str, chain: &str) -> bool {
    let chain = expand(chain);
    let expected: Vec<_> = chain.split(';').collect();
    let frames = stack.split(';');
    let callers: Vec<_> = frames.take_while(|name| !burns(name)).collect();
    let is_same = |(found, expected): (&&str, &&str)| *expected == "*" || found == expected;
    match &callers[..] {
        [root, mark, inner @ ..] if mark.starts_with("[incomplete: ") => {
            is_same((root, &expected[0]))
                && inner.len() < expected.len()
                && inner.iter().rev().zip(expected.iter().rev()).all(is_same)
        }
        _ => callers.len() == expected.len() && callers.iter().zip(&expected).all(is_same),
    }
}

#[test]
fn only_a_marked_stack_may_lack_callers() {
    let judge = |stack| fits(stack, "p;THREAD;use_red;red");
    assert!(judge("p;a;b;use_red;red;burn;spin;tick_[k]"));
    assert!(judge("p;[incomplete: no-cfi];red;burn;spin"));
    assert!(!judge("p;red;burn;spin"));
    assert!(!judge("p;a;b;use_red;blue;burn;spin"));
    assert!(!judge("p;[incomplete: no-cfi];blue;burn"));
}
