//! Dividing a batch's attention into tasks.

use std::ops::Range;

use kernels::MAX_QUERIES;

use crate::format::Heads;
use crate::ops::Member;
use crate::state::FRAME_POSITIONS;

/// One task: some queries of one sequence, against one KV head's cache.
pub(super) struct Sweep<'a> {
    pub member: &'a Member,
    pub kv_head: usize,
    /// Queries are numbered by row, and then by their place in the KV head's group.
    pub queries: Range<usize>,
    /// A row for each of the queries.
    pub outputs: &'a mut [f32],
}

/// The tasks of some `members` of a batch of `rows`. Each gets its part of `attended`, which has
/// `width` floats for each query: by KV head, then row, then query head.
///
/// The queries of a sweep share each tile as it is read, so a sequence's queries are split only as
/// far as the kernel's limit demands, or to give every thread a task.
pub(super) fn sweeps<'a>(
    heads: Heads,
    members: &'a [Member],
    rows: usize,
    threads: usize,
    width: usize,
    mut attended: &'a mut [f32],
) -> impl ExactSizeIterator<Item = Sweep<'a>> + Send {
    let group = heads.queries / heads.keys;
    let parts = threads.div_ceil(heads.keys * members.len());
    let of_head = move |kv_head: usize| {
        members.iter().flat_map(move |member| {
            let (start, end) = (member.rows.start * group, member.rows.end * group);
            let size = (end - start).div_ceil(parts).clamp(1, MAX_QUERIES);
            let task = move |first| (member, kv_head, first..end.min(first + size));
            (start..end).step_by(size).map(task)
        })
    };
    let (mut all, mut passed_queries) = ((0..heads.keys).flat_map(of_head), 0);
    (0..heads.keys * of_head(0).count()).map(move |_| {
        let (member, kv_head, queries) = all.next().expect("every head has as many");
        let first = kv_head * rows * group + queries.start;
        let _other_members = attended.split_off_mut(..(first - passed_queries) * width);
        passed_queries = first + queries.len();
        let outputs = attended.split_off_mut(..queries.len() * width);
        Sweep { member, kv_head, queries, outputs: outputs.expect("the scratch holds every query") }
    })
}

/// A member's rows, in runs that each lie in one frame, with that frame's place in the sequence.
pub(super) fn rows_by_frame(member: &Member) -> impl Iterator<Item = (usize, Range<usize>)> {
    let (start, end) = (member.start, member.position(member.rows.end));
    let row = move |position: usize| member.rows.start + position.clamp(start, end) - start;
    let frames = start / FRAME_POSITIONS..end.div_ceil(FRAME_POSITIONS);
    frames
        .map(move |frame| (frame, row(frame * FRAME_POSITIONS)..row((frame + 1) * FRAME_POSITIONS)))
}
