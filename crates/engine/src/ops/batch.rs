//! A ragged batch: the next tokens of several sequences, one row for each token.
//!
//! Prefill is one member with hundreds of rows, speculation one with a few, and concurrent answers
//! several with one each. A row's result never depends on the other sequences. A second guess at a
//! position, an *alternative*, is a member of its own that shares its sequence's frames.

use std::ops::Range;

use crate::limits::MAX_RUNNING_SEQUENCES;
use crate::state::{Checkpoint, FRAME_POSITIONS, FrameId, FrameKind, MAX_CHECKPOINTS, State};

/// One sequence's part of a batch.
#[derive(Clone)]
pub(crate) struct Member {
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub start: usize,
    /// How many of the last rows get logits.
    pub scored_rows: usize,
    /// Where the sequence's frames start in the batch's two lists.
    first_frame: usize,
}

impl Member {
    /// The position of one of the member's rows in its sequence.
    pub fn position(&self, row: usize) -> usize {
        self.start + (row - self.rows.start)
    }
}

/// Consecutive rows of one member, which take its recurrences from one snapshot to the next.
#[derive(Clone)]
pub(crate) struct Segment {
    pub rows: Range<usize>,
    /// `None` at the start of a sequence.
    pub source: Option<FrameId>,
    pub target: FrameId,
}

/// A batch copies what it needs of the states, so that one batch can be refilled for every pass.
pub(crate) struct Batch {
    tokens: Vec<u32>,
    members: Vec<Member>,
    lasting_frames: Vec<FrameId>,
    /// A frame that the ring has dropped has a stand-in, which no window reaches.
    ring_frames: Vec<FrameId>,
    segments: Vec<Segment>,
    /// Whether the batch is one sequence with guesses, some of which may not be committed.
    pub has_guesses: bool,
    /// How many of the last members are alternatives.
    alternative_count: usize,
}

impl Batch {
    /// An empty batch, for up to `most_rows` from sequences of up to `context` tokens.
    pub fn new(most_rows: usize, context: usize) -> Self {
        let frames = MAX_RUNNING_SEQUENCES * context.div_ceil(FRAME_POSITIONS);
        Self {
            tokens: Vec::with_capacity(most_rows),
            members: Vec::with_capacity(MAX_RUNNING_SEQUENCES),
            lasting_frames: Vec::with_capacity(frames),
            ring_frames: Vec::with_capacity(frames),
            segments: Vec::with_capacity(MAX_RUNNING_SEQUENCES * (MAX_CHECKPOINTS + 1)),
            has_guesses: false,
            alternative_count: 0,
        }
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.members.clear();
        self.lasting_frames.clear();
        self.ring_frames.clear();
        self.segments.clear();
        (self.has_guesses, self.alternative_count) = (false, 0);
    }

    /// Adds the `tokens` that `state` has been prepared for. The last `scored_rows` get logits.
    pub fn push(&mut self, state: &State, tokens: &[u32], scored_rows: usize) {
        assert!(!tokens.is_empty() && scored_rows <= tokens.len());
        let (first_row, first_frame) = (self.tokens.len(), self.lasting_frames.len());
        self.tokens.extend(tokens);
        self.lasting_frames.extend(state.frames());
        if !state.ring_frames().is_empty() {
            self.ring_frames.resize(first_frame, FrameId::default());
            self.ring_frames.extend(state.ring_frames().iter().map(|own| own.unwrap_or_default()));
        }
        self.members.push(Member {
            rows: first_row..self.tokens.len(),
            start: state.length(),
            scored_rows,
            first_frame,
        });
        let (mut source, mut first) = (state.snapshot(), first_row);
        for &Checkpoint { length, snapshot } in state.stops() {
            let Some(target) = snapshot else { break };
            let end = first_row + length - state.length();
            self.segments.push(Segment { rows: first..end, source, target });
            (source, first) = (Some(target), end);
        }
    }

    /// Adds another `token` for one of the first member's positions, after those for any later one.
    /// It gets logits, sees the member's earlier rows, and leaves nothing in the state.
    pub fn push_alternative(&mut self, position: usize, token: u32) {
        let row = self.tokens.len();
        self.tokens.push(token);
        self.members.push(Member {
            rows: row..row + 1,
            start: position,
            scored_rows: 1,
            first_frame: 0,
        });
        self.alternative_count += 1;
    }

    /// The members that are not alternatives.
    pub fn sequences(&self) -> &[Member] {
        &self.members[..self.members.len() - self.alternative_count]
    }

    /// The members that are alternatives, from the last position to the first.
    pub fn alternatives(&self) -> &[Member] {
        &self.members[self.sequences().len()..]
    }

    /// The segments of all the members. A model without a recurrence has none.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The token of each row.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// The sequences, and then the alternatives.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The position of each row in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flat_map(|member| member.start..member.start + member.rows.len())
    }

    /// A member's frames of the KV cache, of one kind, from its position 0.
    pub fn frames(&self, member: &Member, kind: FrameKind) -> &[FrameId] {
        let all = if kind == FrameKind::Ring { &self.ring_frames } else { &self.lasting_frames };
        &all[member.first_frame..]
    }

    /// Drops the rows that get no logits. `move_row(from, to)` is called for each that moves up.
    ///
    /// If no row gets logits, the last one stays. The pipeline has read ahead for the last layer,
    /// and frees those pages only when the layer runs.
    pub fn keep_scored_rows(&mut self, mut move_row: impl FnMut(usize, usize)) {
        let is_unscored = self.members.iter().all(|member| member.scored_rows == 0);
        let (last_row, mut kept) = (self.tokens.len() - 1, 0);
        for member in &mut self.members {
            let has_last_row = member.rows.contains(&last_row);
            let count = member.scored_rows.max(usize::from(is_unscored && has_last_row));
            let first = member.rows.end - count;
            for (from, to) in (first..member.rows.end).zip(kept..).filter(|(from, to)| from != to) {
                self.tokens[to] = self.tokens[from];
                move_row(from, to);
            }
            (member.start, member.rows) = (member.position(first), kept..kept + count);
            kept += count;
        }
        self.tokens.truncate(kept);
    }
}
