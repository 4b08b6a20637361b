//! Starting a sequence from the prompt cache, and saving its prompt there.

use std::sync::Arc;

use super::checkpoints::{self, ToSave};
use super::sequence::Sequence;
use super::step::Scheduler;
use crate::error::{Interrupt, Result};
use crate::state::{FRAME_POSITIONS, Piece};

impl Scheduler {
    /// Extends the states that have just been admitted from the prompt cache, notes how much of each
    /// new prompt is not to be computed, and places its checkpoints.
    pub(super) fn restore_prompts(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        for index in 0..self.queue.running.len() {
            if self.queue.running[index].has_restored {
                continue;
            }
            let to_save = self.restore(index, interrupt)?;
            let (queue, pool) = (&mut self.queue, &mut self.transformer.pool);
            let sequence = &mut queue.running[index];
            sequence.has_restored = true;
            if sequence.origin.is_first && sequence.last_pass == 0 {
                let stats = &mut sequence.origin.outbox.results().stats[sequence.origin.request];
                stats.reused_tokens = sequence.state.length();
            }
            if !pool.shape.rewinds_freely() {
                let wanted = checkpoints::wanted(sequence, &queue.waiting, to_save);
                wanted.for_each(|length| sequence.state.await_checkpoint(length, pool));
            }
        }
        Ok(())
    }

    /// Returns the lengths at which the prompt cache wants checkpoints of the `index`-th sequence.
    fn restore(&mut self, index: usize, interrupt: &mut Interrupt) -> Result<ToSave> {
        let Sequence { prompt_length, state, .. } = &self.queue.running[index];
        let is_done = state.exact_length() < state.length() || state.length() + 1 >= *prompt_length;
        match () {
            () if is_done => Ok(ToSave::default()),
            () if self.transformer.pool.shape.rewinds_freely() => {
                self.restore_frames(index, interrupt).map(|()| ToSave::default())
            }
            () => self.restore_checkpoint(index, interrupt),
        }
    }

    /// Adds one frame after another, for as long as the cache has the next.
    fn restore_frames(&mut self, index: usize, interrupt: &mut Interrupt) -> Result<()> {
        let Self { prompt_cache: Some(cache), transformer, queue, .. } = self else {
            return Ok(());
        };
        let Sequence { tokens, prompt_length, state, origin, .. } = &queue.running[index];
        let (keys, outbox) = (cache.keys(&tokens[..prompt_length - 1]), Arc::clone(&origin.outbox));
        for frame in state.length() / FRAME_POSITIONS..keys.len() {
            let piece = Piece::Frame(frame);
            if outbox.is_dropped() || !cache.has(&keys, piece, &transformer.pool, interrupt)? {
                break;
            }
            let start = frame * FRAME_POSITIONS;
            queue.running[index].state.rewind(start, &mut transformer.pool);
            if !queue.free_cells(&mut transformer.pool, |_, pool| pool.shape.cells(1)) {
                break;
            }
            let Sequence { tokens, state, .. } = &mut queue.running[index];
            transformer.prepare(state, &tokens[start..][..FRAME_POSITIONS], interrupt)?;
            if !cache.load(&keys, piece, state, &mut transformer.pool, interrupt)? {
                break;
            }
            state.commit(FRAME_POSITIONS, true, &mut transformer.pool);
        }
        Ok(())
    }

    /// Replaces the state by the last checkpoint that the cache has every frame for, if that is
    /// further on. Frames beyond it are of no use, but show where two prompts have parted.
    fn restore_checkpoint(&mut self, index: usize, interrupt: &mut Interrupt) -> Result<ToSave> {
        let Self { prompt_cache: Some(cache), transformer, queue, .. } = self else {
            return Ok(ToSave::default());
        };
        let Sequence { tokens, prompt_length, state, .. } = &queue.running[index];
        let (keys, pool) = (cache.keys(&tokens[..prompt_length - 1]), &transformer.pool);
        let (mut frames, mut length) = (0, 0);
        while frames < keys.len() && cache.has(&keys, Piece::Frame(frames), pool, interrupt)? {
            frames += 1;
            if cache.has(&keys, Piece::Checkpoint(frames * FRAME_POSITIONS), pool, interrupt)? {
                length = frames * FRAME_POSITIONS;
            }
        }
        // The next prompt may end in another question, so the last frame or two are left out.
        let most_frames = keys.len().saturating_sub(1);
        let unsaved = |frames| Some(frames * FRAME_POSITIONS).filter(|&wanted| wanted > length);
        let to_save =
            ToSave { end: unsaved(most_frames), parting: unsaved(frames.min(most_frames)) };
        if length <= state.length() {
            return Ok(to_save);
        }
        queue.running[index].state.clear(&mut transformer.pool);
        if !queue.free_cells(&mut transformer.pool, |_, pool| pool.shape.cells(length)) {
            return Ok(to_save);
        }
        let Sequence { tokens, state, .. } = &mut queue.running[index];
        let pieces =
            (0..length / FRAME_POSITIONS).map(Piece::Frame).chain([Piece::Checkpoint(length)]);
        let load = || {
            transformer.prepare_to_load(state, &tokens[..length], interrupt)?;
            for piece in pieces {
                if !cache.load(&keys, piece, state, &mut transformer.pool, interrupt)? {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let outcome: Result<bool> = { load }();
        match outcome {
            Ok(true) => state.commit(length, true, &mut transformer.pool),
            _ => state.clear(&mut transformer.pool),
        }
        // A damaged piece has been removed, and is saved again as the prompt is computed.
        Ok(if outcome? { to_save } else { ToSave { parting: Some(length), ..to_save } })
    }

    /// Saves the pieces of prompts as they are computed, so that the writes are spread out.
    pub(super) fn save_prompts(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        let Some(cache) = &mut self.prompt_cache else { return Ok(()) };
        for part in &self.plan.parts {
            let Sequence { tokens, prompt_length, state, origin, .. } =
                &self.queue.running[part.sequence];
            if origin.is_first && state.length().saturating_sub(part.rows) < *prompt_length {
                cache.save(&tokens[..*prompt_length], state, &self.transformer.pool, interrupt)?;
            }
        }
        Ok(())
    }
}
