//! A pass with alternatives, against passes that have each token alone.

use std::path::Path;

use kernels::KvPrecision;

use crate::format::ModelFile;
use crate::limits::MAX_DECODE_ROWS;
use crate::loading::{LoadOptions, load};
use crate::ops::Shortcuts;
use crate::scheduler::Scheduler;
use crate::state::{FRAME_POSITIONS, State};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/release/cache");

fn scheduler(name: &str, kv: KvPrecision) -> Scheduler {
    let file = ModelFile::open(&Path::new(FIXTURES).join(name)).unwrap();
    let options = LoadOptions { kv, context: Some(4 * FRAME_POSITIONS), ..LoadOptions::default() };
    load(file, &options, &|device| device, &mut || Ok(())).unwrap().scheduler
}

fn bits(logits: &[f32]) -> Vec<u32> {
    logits.iter().map(|logit| logit.to_bits()).collect()
}

/// The logits after `tokens`, which go through the model singly.
fn last_logits(scheduler: &mut Scheduler, tokens: &[u32]) -> Vec<u32> {
    let mut last = Vec::new();
    let sink = &mut |_, _, logits: &[f32]| last = bits(logits);
    scheduler.run_alone(tokens, 1, Shortcuts::default(), sink, &mut || Ok(())).unwrap();
    last
}

#[test]
fn alternatives_get_the_logits_of_their_own_texts_and_leave_no_trace() {
    let cases =
        [("example--dense-q4.pi2", KvPrecision::F16), ("example--mixture-q8.pi2", KvPrecision::Q8)];
    // The chain crosses into a new frame, and its first row gets no logits.
    let (start, exact) = (FRAME_POSITIONS - 3, Shortcuts::default());
    let tokens = Vec::from_iter((0..start as u32 + 6).map(|index| 3 + index * 7 % 90));
    let (prompt, chain, after) =
        (&tokens[..start], &tokens[start..start + 5], &tokens[start + 5..]);
    let alternatives = [(start + 4, 1), (start + 3, 2), (start + 2, 1)];
    for (name, kv) in cases {
        let mut scheduler = scheduler(name, kv);
        let chained = (2..=6).map(|rows| tokens[..start + rows].to_vec());
        let mut texts = Vec::from_iter(chained);
        texts.splice(4..4, alternatives.map(|(at, token)| [&tokens[..at], &[token]].concat()));
        let expected = Vec::from_iter(texts.iter().map(|text| last_logits(&mut scheduler, text)));

        let Scheduler { transformer, threads, .. } = &mut scheduler;
        let (mut state, mut found, go_on) = (State::new(tokens.len()), Vec::new(), &mut || Ok(()));
        let sink = &mut |_, _, logits: &[f32]| found.push(bits(logits));
        for rows in prompt.chunks(MAX_DECODE_ROWS) {
            transformer.extend(threads, &mut state, rows, 0, exact, sink, go_on).unwrap();
        }
        transformer.prepare(&mut state, chain, go_on).unwrap();
        transformer.batch.clear();
        transformer.batch.push(&state, chain, chain.len() - 1);
        for (position, token) in alternatives {
            transformer.batch.push_alternative(position, token);
        }
        transformer.forward(threads, exact, sink, go_on).unwrap();
        state.commit(chain.len(), true, &mut transformer.pool);
        transformer.extend(threads, &mut state, after, 1, exact, sink, go_on).unwrap();
        assert!(found == expected, "{name}");
    }
}
