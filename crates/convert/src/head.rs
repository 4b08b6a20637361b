//! Decides whether the head is the embedding table, when the config says that they are tied.
//!
//! As in transformers, the tensors have the last word: either one alone serves as both, and a head
//! that differs from the table is used.

use std::ops::Range;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::checkpoint::Checkpoint;
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::view::View;

/// The head's tensor in every family's folders. A GGUF file is tied exactly if it has no head.
pub(crate) const HEAD: &str = "lm_head.weight";

/// The table of a tied model, and the head that its checkpoint has as well.
pub(crate) struct TiedPair {
    table: View,
    head: View,
}

impl TiedPair {
    /// `None` unless `blueprint` is tied and the checkpoint has both tensors.
    pub fn find(checkpoint: &Checkpoint, blueprint: &Blueprint) -> Option<Self> {
        let table = &blueprint.head.weights;
        let has_both =
            table.tensor != HEAD && checkpoint.has(&table.tensor) && checkpoint.has(HEAD);
        has_both.then(|| Self { table: table.clone(), head: View::whole(HEAD, &table.shape) })
    }

    /// Whether any weight differs. `poll` is called between pieces, and can stop the comparison.
    pub fn differs(&self, checkpoint: &Checkpoint, poll: &mut engine::Interrupt) -> Result<bool> {
        let step = (PIECE_WEIGHTS / 4 / self.table.columns()).max(1);
        self.differs_in(checkpoint, ranges(self.table.rows.len(), step), poll)
    }

    /// Whether any of a few evenly spread rows differs, which takes next to no reading.
    pub fn sample_differs(&self, checkpoint: &Checkpoint) -> Result<bool> {
        const SAMPLES: usize = 32;
        let last = self.table.rows.len() - 1;
        let rows = (0..=SAMPLES).map(|sample| last * sample / SAMPLES).map(|row| row..row + 1);
        self.differs_in(checkpoint, rows, &mut || Ok(()))
    }

    fn differs_in(
        &self,
        checkpoint: &Checkpoint,
        pieces: impl Iterator<Item = Range<usize>>,
        poll: &mut engine::Interrupt,
    ) -> Result<bool> {
        checkpoint.check(&self.table)?;
        checkpoint.check(&self.head)?;
        for rows in pieces {
            let read = |view: &View| checkpoint.read(view, rows.clone(), 0..view.columns());
            if read(&self.table)? != read(&self.head)? {
                return Ok(true);
            }
            poll()?;
        }
        Ok(false)
    }

    /// Gives the table and the head a place each.
    pub fn untie(self, blueprint: &mut Blueprint) {
        (blueprint.embedding, blueprint.head.weights) = (Some(self.table), self.head);
    }
}

/// Lets a tied model whose checkpoint has only the head use that as its table too.
pub(crate) fn use_lone_head(checkpoint: &Checkpoint, blueprint: &mut Blueprint) {
    let shared = &mut blueprint.head.weights;
    if !checkpoint.has(&shared.tensor) && checkpoint.has(HEAD) {
        shared.tensor = HEAD.into();
    }
}
