//! Where a prompt gets checkpoints, in a model whose state cannot go back to everywhere.
//!
//! A checkpoint costs no pass, but it can take tens of MiB from the cached weights. So there is one
//! only where a later request is likely to part from this one.

use std::collections::VecDeque;

use super::admission::PREFIX_WORTH_A_WAIT;
use super::sequence::Sequence;
use crate::state::FRAME_POSITIONS;

/// The most tokens with which a chat template opens a reply.
const REPLY_OPENING: usize = 32;
/// A checkpoint that may never be used must at least save this many tokens.
const LEAST_SAVING: usize = FRAME_POSITIONS;

/// The lengths at which `sequence`, which has just started to run, is to get checkpoints, the most
/// useful first. `turn_ends` are the tokens that end a turn, and `saved` are for the prompt cache.
pub(super) fn wanted(
    sequence: &Sequence,
    waiting: &VecDeque<Sequence>,
    turn_ends: &[u32],
    saved: [Option<usize>; 2],
) -> impl Iterator<Item = usize> + use<> {
    let (start, last) = (sequence.state.length(), sequence.prompt_length - 1);
    let prompt = &sequence.tokens[..last];
    let turn_start = |end: usize| prompt[..end].iter().rposition(|id| turn_ends.contains(id));

    // A template drops the reasoning from earlier replies, so a next turn parts from this prompt
    // within the opening of its reply. Any other prompt may be asked again whole.
    let last_turn_end = turn_start(last).filter(|end| last - end <= REPLY_OPENING);
    let reply = last_turn_end.map_or(last, |end| end + 1);
    // A new conversation shares the system message, and an edited one all but its last turn.
    let last_turn = last_turn_end.and_then(turn_start).map(|end| end + 1);
    // A sample that still waits takes over the state at the end of the prompt, with no rewinding.
    let is_sample =
        |other: &&Sequence| other.origin.has_request_of(&sequence.origin) && !other.is_score();
    let common = |other: &Sequence| {
        let theirs = &other.tokens[..other.next_scored()];
        prompt.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
    };
    let shared = waiting.iter().filter(|other| !is_sample(other)).map(common);
    let awaited =
        shared.filter(|&length| length == last || length >= start + PREFIX_WORTH_A_WAIT).min();

    let is_worthwhile = move |&length: &usize| (start + LEAST_SAVING..reply).contains(&length);
    let guessed = [Some(sequence.known_length), last_turn].map(|own| own.filter(is_worthwhile));
    [Some(reply), awaited].into_iter().chain(saved).chain(guessed).flatten()
}
