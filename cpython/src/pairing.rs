//! Puts each Python frame in its place among the native frames.

use std::ops::Range;

use crate::{Ending, Link, Records};

/// The order of more interpreters than this on one stack is known only from their records.
const MAX_COUNTED_CHAINS: usize = 2;

pub struct NativeFrame {
    /// The addresses from the frame's stack pointer to its CFA. It is empty if those aren't known.
    pub stack: Range<u64>,
    pub role: Role,
}

/// Whose code a native frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Evaluator,
    /// The rest of the interpreter's binary. A record there shows a part of the evaluator with no name.
    Interpreter,
    Greenlet,
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Paired<F> {
    /// The Python frames, innermost first. Each has the index of the native frame that runs it.
    pub frames: Vec<(usize, F)>,
    /// How many native frames to keep. Beyond them Python frames are missing, or the stack is another
    /// greenlet's.
    pub natives: usize,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The stack is as whole as its native walk.
    AsNative,
    /// The stack ends at a greenlet's outermost frame.
    Greenlet,
    Cut(Ending),
}

/// Pairs a thread's chains with its native frames, which are innermost first. `is_whole` says whether
/// those reach the outermost frame.
pub fn pair<F>(
    records: Records,
    links: Vec<Link<F>>,
    natives: &[NativeFrame],
    is_whole: bool,
) -> Paired<F> {
    let mut paired = match records {
        Records::None => by_count(links, natives, is_whole),
        Records::CFrames | Records::Shims => by_address(links, natives, is_whole),
    };
    // The sampled frame is right in any case.
    paired.natives = paired.natives.max(1).min(natives.len());
    paired.frames.retain(|&(index, _)| index <= paired.natives);
    paired
}

fn with_role(natives: &[NativeFrame], role: Role) -> impl Iterator<Item = usize> {
    (0..natives.len()).filter(move |&index| natives[index].role == role)
}

fn by_address<F>(links: Vec<Link<F>>, natives: &[NativeFrame], is_whole: bool) -> Paired<F> {
    let (mut frames, mut run, mut has_record) =
        (Vec::new(), Vec::new(), vec![false; natives.len()]);
    let holds = |index: usize, record: u64| {
        let NativeFrame { stack, role } = &natives[index];
        stack.contains(&record) && matches!(role, Role::Evaluator | Role::Interpreter)
    };
    // `next` is the first native frame that the chain's next record may be in.
    let (mut next, mut ending, mut limit) = (0, Ending::Whole, natives.len());
    for link in links {
        match link {
            Link::Frame { frame, .. } => run.push(frame),
            Link::Record(record) => match (next..natives.len()).find(|&it| holds(it, record)) {
                Some(index) if !std::mem::replace(&mut has_record[index], true) => {
                    frames.extend(run.drain(..).map(|frame| (index, frame)));
                    next = index + 1;
                }
                // A chain may end in a record that is no evaluator's, and has no frames.
                None if run.is_empty() => {}
                _ => ending = Ending::Broken,
            },
            Link::End(Ending::Whole) if run.is_empty() => next = 0,
            Link::End(Ending::Whole) => ending = Ending::Broken,
            Link::End(other) => {
                ending = other;
                if other == Ending::TooDeep && run.is_empty() {
                    limit = next.saturating_sub(1);
                }
            }
        }
        if ending != Ending::Whole {
            break;
        }
    }
    frames.sort_by_key(|&(index, _)| index);

    let paired = has_record.iter().rposition(|&it| it).map_or(0, |last| last + 1);
    let root = with_role(natives, Role::Greenlet).find(|&index| index >= paired);
    let root = root.filter(|_| ending == Ending::Whole && paired > 0);
    // The sampled frame may be in the evaluator's prologue or epilogue, where it has no record.
    let first_owed = usize::from(ending == Ending::Whole || paired > 0);
    let missing = with_role(&natives[..root.unwrap_or(natives.len())], Role::Evaluator)
        .find(|&index| index >= first_owed && !has_record[index]);
    // The record of the last frame of an incomplete walk, or of any beyond it, can't be found.
    let is_at_end = !is_whole && missing.is_none_or(|index| index + 1 == natives.len());
    let (natives, outcome) = match (ending, missing, root) {
        (Ending::Whole, None, Some(root)) => (root + 1, Outcome::Greenlet),
        (Ending::Whole, None, None) => (limit, Outcome::AsNative),
        (Ending::Whole | Ending::Broken, ..) if is_at_end => {
            (missing.unwrap_or(limit), Outcome::AsNative)
        }
        (Ending::Whole, Some(missing), _) => (missing, Outcome::Cut(Ending::Broken)),
        _ => (missing.unwrap_or(paired).min(limit), Outcome::Cut(ending)),
    };
    Paired { frames, natives, outcome }
}

fn by_count<F>(links: Vec<Link<F>>, natives: &[NativeFrame], is_whole: bool) -> Paired<F> {
    let (mut frames, mut endings) = (Vec::new(), Vec::new());
    for link in links {
        match link {
            Link::Frame { frame, is_idle } => frames.push((frame, is_idle)),
            Link::End(ending) => endings.push(ending),
            Link::Record(_) => {}
        }
    }
    let ending = match endings.last() {
        _ if endings.len() > MAX_COUNTED_CHAINS => Ending::Broken,
        last => last.copied().unwrap_or(Ending::Whole),
    };
    let mut evaluators = Vec::from_iter(with_role(natives, Role::Evaluator));
    // The innermost frame looks idle while its evaluator enters or leaves it.
    if let Some((_, is_idle)) = frames.first_mut().filter(|_| evaluators.first() == Some(&0)) {
        *is_idle = false;
    }
    let running = frames.iter().filter(|(_, is_idle)| !is_idle).count();
    let last_running = running.checked_sub(1).and_then(|last| evaluators.get(last));
    let root =
        last_running.and_then(|&last| with_role(natives, Role::Greenlet).find(|&it| it > last));
    let root = root.filter(|_| ending == Ending::Whole);
    evaluators.retain(|&index| root.is_none_or(|root| index < root));
    let cut = |ending| Paired {
        frames: Vec::new(),
        natives: evaluators.first().copied().unwrap_or(natives.len()),
        outcome: Outcome::Cut(ending),
    };

    // During a switch, the C stack and the chain may be those of two different greenlets.
    if with_role(natives, Role::Greenlet).next().is_some_and(|it| evaluators.first() > Some(&it)) {
        return cut(Ending::Broken);
    }

    // The innermost evaluator has no Python frame in its prologue and its epilogue.
    let is_all_known = ending == Ending::Whole && (is_whole || root.is_some());
    let (skipped, joins_idle) = if is_all_known {
        let spare =
            |frames: usize| evaluators.len().checked_sub(frames).filter(|&spare| spare <= 1);
        match (spare(frames.len()), spare(running)) {
            (Some(spare), _) => (spare, false),
            (_, Some(spare)) => (spare, true),
            _ => return cut(Ending::Broken),
        }
    } else if matches!(ending, Ending::Whole | Ending::TooDeep) {
        // With no count to check, only a frame that is smaller than the others shows such a place.
        let size = |index: usize| natives[index].stack.end.wrapping_sub(natives[index].stack.start);
        (usize::from(matches!(evaluators[..], [0, next, _, ..] if size(0) < size(next))), true)
    } else {
        return cut(ending);
    };

    let (mut paired, mut next) = (Vec::new(), skipped);
    for (frame, is_idle) in frames {
        let Some(&evaluator) = evaluators.get(next) else { break };
        paired.push((evaluator, frame));
        next += usize::from(!(is_idle && joins_idle));
    }
    let (natives, outcome) = match (evaluators.get(next), root) {
        (Some(&missing), _) if ending == Ending::Whole => (missing, Outcome::Cut(Ending::Broken)),
        (Some(&missing), _) => (missing, Outcome::Cut(ending)),
        (None, Some(root)) => (root + 1, Outcome::Greenlet),
        (None, None) if is_whole && ending != Ending::Whole => return cut(Ending::Broken),
        (None, None) => (natives.len(), Outcome::AsNative),
    };
    Paired { frames: paired, natives, outcome }
}
