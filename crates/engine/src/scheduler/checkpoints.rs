//! Where a prompt gets checkpoints, in a model whose state cannot go back to everywhere.
//!
//! A checkpoint costs no pass, but it can take 200 MiB from the cached weights. So there is one
//! only where a later request is likely to part from this one.

use std::collections::VecDeque;

use super::admission::PREFIX_WORTH_A_WAIT;
use super::sequence::Sequence;
use crate::state::FRAME_POSITIONS;

/// The most tokens with which a chat template opens a reply.
const REPLY_OPENING: usize = 32;
/// A checkpoint that may never be used must at least save this many tokens.
const LEAST_SAVING: usize = FRAME_POSITIONS;

/// The lengths at which the prompt cache wants checkpoints.
#[derive(Clone, Copy, Default)]
pub(super) struct ToSave {
    /// Near the end of the prompt.
    pub end: Option<usize>,
    /// Where the prompt parts from those that the cache has.
    pub parting: Option<usize>,
}

/// The length at which the next request is likely to part from this one.
///
/// A template drops the reasoning from earlier replies, so a next turn parts from this prompt within
/// the opening of its reply. Any other prompt may be asked again whole.
pub(super) fn reply_start(sequence: &Sequence) -> usize {
    let prompt = &sequence.tokens[..sequence.prompt_length - 1];
    let mut backwards = prompt.iter().rev().take(REPLY_OPENING);
    prompt.len() - backwards.position(|id| sequence.turn_ends().contains(id)).unwrap_or(0)
}

/// The lengths at which `sequence`, which has just started to run, is to get checkpoints, the most
/// useful first.
pub(super) fn wanted(
    sequence: &Sequence,
    waiting: &VecDeque<Sequence>,
    to_save: ToSave,
) -> impl Iterator<Item = usize> + use<> {
    let (start, prompt) = (sequence.state.length(), &sequence.tokens[..sequence.prompt_length - 1]);
    let (reply_start, turn_ends) = (reply_start(sequence), sequence.turn_ends());

    // A new conversation shares the system message, and an edited one all but its last turn.
    let earlier_turns = prompt[..reply_start].split_last().filter(|(id, _)| turn_ends.contains(id));
    let last_turn_start = earlier_turns
        .and_then(|(_, earlier)| earlier.iter().rposition(|id| turn_ends.contains(id)))
        .map(|turn_end| turn_end + 1);
    // A sample that still waits takes over the state at the end of the prompt, with no rewinding.
    let is_sample =
        |other: &&Sequence| other.origin.has_request_of(&sequence.origin) && !other.is_score();
    let common = |other: &Sequence| {
        let theirs = &other.tokens[..other.next_scored()];
        prompt.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count()
    };
    let shared_with_waiting = (waiting.iter().filter(|other| !is_sample(other)).map(common))
        .filter(|&length| length == prompt.len() || length >= start + PREFIX_WORTH_A_WAIT)
        .min();

    let is_worthwhile = move |length: &usize| (start + LEAST_SAVING..reply_start).contains(length);
    let guessed = [Some(sequence.known_length), last_turn_start];
    [Some(reply_start), shared_with_waiting, to_save.end, to_save.parting]
        .into_iter()
        .chain(guessed.map(|length| length.filter(is_worthwhile)))
        .flatten()
}
