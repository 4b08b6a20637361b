//! States that share frames must behave as separate lists of tokens, whatever their shape.

use kernels::KvPrecision;
use platform::{Arena, Buffer};
use proptest::prelude::{prop, prop_assert, prop_assert_eq, proptest};

use super::{
    FRAME_POSITIONS, FrameId, FrameKind, MAX_CHECKPOINTS, State, StatePool, StateShape, Tiles,
};
use crate::error::Error;

const CELL_BYTES: usize = 256;
/// Three cells to a page, so that frames share pages.
const PAGE_BYTES: usize = 3 * CELL_BYTES;
const PAGES: usize = 70;
const CONTEXT: usize = 7 * FRAME_POSITIONS;
const WINDOW: usize = 90;

/// Three tiles of a kind, in two cells.
fn tiles(kind: FrameKind) -> Tiles {
    Tiles { kind, first_cell: 0, count: 3, bytes: CELL_BYTES / 2 }
}

fn shape(has_ring: bool, is_recurrent: bool) -> StateShape {
    StateShape {
        precision: KvPrecision::F16,
        cell_bytes: CELL_BYTES,
        frame_cells: [2, 2 * usize::from(has_ring), 2 * usize::from(is_recurrent)],
        window: has_ring.then_some(WINDOW),
        layers: Vec::new(),
    }
}

/// Stands in for a recurrence. It depends on every token, and is exact in f32.
fn digest(start: f32, tokens: &[u32]) -> f32 {
    tokens.iter().fold(start as u32, |digest, token| (31 * digest + token) % 65_521) as f32
}

/// The frames of the KV cache that hold `position`.
fn frames_at(state: &State, position: usize) -> [(Option<FrameId>, FrameKind); 2] {
    let index = position / FRAME_POSITIONS;
    let in_ring = state.ring_frames().get(index).copied().flatten();
    [(Some(state.frames()[index]), FrameKind::Lasting), (in_ring, FrameKind::Ring)]
}

/// Stands in for a pass: it writes each token at its position, and a digest into each snapshot.
fn write(state: &State, tokens: &[u32], pool: &mut StatePool) {
    for (position, &token) in (state.length()..).zip(tokens) {
        for (frame, kind) in frames_at(state, position) {
            for tile in frame.map(|frame| pool.tiles_mut(frame, tiles(kind))).into_iter().flatten()
            {
                tile.as_chunks_mut().0[position % FRAME_POSITIONS] = (token as u16).to_le_bytes();
            }
        }
    }
    let (mut source, mut first) = (state.snapshot(), 0);
    for stop in state.stops() {
        let Some(target) = stop.snapshot else { return };
        let end = tokens.len().min(stop.length - state.length());
        for tile in pool.carry(source, target, tiles(FrameKind::Snapshot)) {
            let tile = tile.open();
            tile[0] = digest(tile[0], &tokens[first..end]);
        }
        (source, first) = (Some(target), end);
    }
}

fn check(state: &State, list: &[u32], pool: &StatePool) {
    assert_eq!(Vec::from_iter(state.tokens(pool)), list);
    for (position, &token) in list.iter().enumerate() {
        let is_in_window = pool.shape.window.is_some() && position + WINDOW > list.len();
        for (frame, kind) in
            frames_at(state, position).into_iter().take(1 + usize::from(is_in_window))
        {
            let slots = |tile| pool.tile(frame.unwrap(), tiles(kind), tile).as_chunks().0;
            let stored = |tile| u16::from_le_bytes(slots(tile)[position % FRAME_POSITIONS]);
            assert!((0..3).all(|tile| u32::from(stored(tile)) == token));
        }
    }
    assert_eq!(state.snapshot().is_some(), pool.shape.is_recurrent() && !list.is_empty());
    for cell in state.snapshot().into_iter().flat_map(|snapshot| pool.contents(snapshot)) {
        assert_eq!(bytemuck::cast_slice::<_, f32>(cell)[0], digest(0.0, list));
    }
}

fn pages(arena: &mut Arena) -> Vec<Buffer> {
    (0..PAGES).map(|_| arena.take(PAGE_BYTES)).collect()
}

proptest! {
    #![proptest_config(crate::property_config())]

    #[test]
    fn states_that_share_frames_behave_as_separate_lists(
        has_ring: bool,
        is_recurrent: bool,
        events in prop::collection::vec((0..10u8, 0..4usize, 0..4usize, 0..150usize), 0..50),
    ) {
        let mut free = pages(&mut Arena::new(PAGES * PAGE_BYTES, 64).unwrap());
        let pool = &mut StatePool::new(shape(has_ring, is_recurrent), PAGES, PAGE_BYTES);
        let mut states = [(); 4].map(|()| State::new(CONTEXT));
        let mut lists = [const { Vec::<u32>::new() }; 4];
        for (serial, (event, this, other, count)) in (0..).zip(events) {
            match (event, states.get_disjoint_mut([this, other])) {
                (0, Ok([state, source])) => {
                    state.fork_from(source, pool);
                    lists[this] = lists[other].clone();
                }
                (1, _) => {
                    let state = &mut states[this];
                    let asked = state.length().saturating_sub(count);
                    let best_checkpoint = state.checkpoints().rfind(|&kept| kept <= asked);
                    state.rewind(asked, pool);
                    let least = if pool.shape.rewinds_freely() { Some(asked) } else { best_checkpoint };
                    prop_assert!((least.unwrap_or(0)..=asked).contains(&state.length()));
                    lists[this].truncate(state.length());
                }
                (2 | 3, _) => states[this].await_checkpoint(lists[this].len() + count / 2, pool),
                (4, _) if count % 2 == 0 => _ = states[this].forget_checkpoint(pool),
                (4, _) => {
                    let fewest = pool.shape.pages(pool.used_cells(), PAGE_BYTES);
                    pool.set_most_pages(fewest, |page| free.push(page));
                    prop_assert_eq!(free.len(), PAGES - fewest);
                    pool.set_most_pages(PAGES, |page| free.push(page));
                }
                _ => {
                    let state = &mut states[this];
                    let count = (count + 1).min(CONTEXT - state.length());
                    let tokens = Vec::from_iter((200 * serial..).take(count));
                    let most_used = pool.used_cells() + state.cells_wanted(count, pool);
                    let mut pages_left = if event == 5 { other } else { PAGES };
                    let mut borrow = || {
                        pages_left = pages_left.checked_sub(1).ok_or(Error::Interrupted)?;
                        Ok(free.pop().unwrap())
                    };
                    if count > 0 && state.prepare(&tokens, pool, &mut borrow).is_ok() {
                        prop_assert!(pool.used_cells() <= most_used);
                        write(state, &tokens, pool);
                        // Event 6 is a pass that failed, and event 7 one with wrong guesses.
                        let has_guesses = event == 7 && state.stops().len() == 1;
                        let kept = &tokens[..if has_guesses { count.div_ceil(2) } else { count }];
                        if event != 6 {
                            write(state, kept, pool);
                            state.commit(kept.len(), true, pool);
                            lists[this].extend(kept);
                        }
                    }
                }
            }
            pool.return_unused_pages(|page| free.push(page));
            states.iter().zip(&lists).for_each(|(state, list)| check(state, list, pool));
        }
        states.iter_mut().for_each(|state| state.clear(pool));
        pool.return_unused_pages(|page| free.push(page));
        prop_assert_eq!((pool.used_cells(), free.len()), (0, PAGES));
    }
}

#[test]
fn a_ring_stays_within_the_cells_that_the_budget_gives_it() {
    let (shape, context) = (shape(true, false), 40 * FRAME_POSITIONS);
    let mut free = pages(&mut Arena::new(PAGES * PAGE_BYTES, 64).unwrap());
    assert!(shape.cells(context) < 40 * 4);
    for rows in [1, 37, shape.most_rows()] {
        let (pool, mut state) =
            (&mut StatePool::new(shape.clone(), PAGES, PAGE_BYTES), State::new(context));
        for tokens in vec![0; context].chunks(rows) {
            state.prepare(tokens, pool, &mut || Ok(free.pop().unwrap())).unwrap();
            assert!(pool.used_cells() <= shape.cells(context));
            state.commit(tokens.len(), true, pool);
        }
        state.clear(pool);
        pool.return_unused_pages(|page| free.push(page));
    }
}

#[test]
fn every_checkpoint_of_a_pass_outlasts_that_pass() {
    let mut free = pages(&mut Arena::new(PAGES * PAGE_BYTES, 64).unwrap());
    let pool = &mut StatePool::new(shape(false, true), PAGES, PAGE_BYTES);
    let mut state = State::new(CONTEXT);
    let mut pass = |awaited: &[usize], end: usize| {
        awaited.iter().for_each(|&length| state.await_checkpoint(length, pool));
        let tokens = vec![0; end - state.length()];
        state.prepare(&tokens, pool, &mut || Ok(free.pop().unwrap())).unwrap();
        state.commit(tokens.len(), true, pool);
        Vec::from_iter(state.checkpoints())
    };
    assert_eq!(pass(&[50, 110, 180, 250], 250).len(), MAX_CHECKPOINTS);
    // The checkpoint at 256 saves only six tokens over the one before it.
    assert!(pass(&[256, 360], 368).ends_with(&[256, 360]));
}
