//! Brings the trunk's pieces to the compute threads.
//!
//! The leader claims a *wave*: as many of a stack's next pieces as are in memory. A stack that is
//! resident is one wave, and so costs two locks.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use platform::{Team, lock};

use super::clusters::{ClusterPipeline, LentPiece};
use crate::error::{Interrupt, Result};

/// Consecutive pieces in memory, which cannot be evicted until the wave is dropped.
pub(crate) struct Wave<'a> {
    pipeline: &'a ClusterPipeline,
    first_id: usize,
    lent: MutexGuard<'a, Vec<LentPiece>>,
    is_checked: bool,
}

impl ClusterPipeline {
    /// Notes that the pass has come to the `pieces` with these indices, and reads ahead from there.
    pub fn reach_pieces(&self, pieces: Range<usize>) {
        lock(&self.page_table).reach_pieces(self.ids_of(pieces));
    }

    /// Passes `work` the `pieces` with these indices in order, a wave at a time. Each wave is checked
    /// afterwards, as a [`Lease`](super::Lease) is.
    pub fn for_each_wave(
        &self,
        pieces: Range<usize>,
        team: &Team,
        interrupt: &mut Interrupt,
        mut work: impl FnMut(&Wave),
    ) -> Result<()> {
        let mut ids = self.ids_of(pieces);
        lock(&self.page_table).want_pieces(ids.clone());
        while !ids.is_empty() {
            if let Some(mut wave) = self.claim_wave(ids.clone()) {
                work(&wave);
                wave.check(team)?;
                ids.start += wave.lent.len();
            } else if let Some(error) = self.take_failure() {
                return Err(error);
            }
            self.pump();
            if !ids.is_empty() {
                interrupt()?;
            }
        }
        Ok(())
    }

    fn ids_of(&self, pieces: Range<usize>) -> Range<usize> {
        self.entries.len() + pieces.start..self.entries.len() + pieces.end
    }

    /// Waits as [`Self::claim`] does for the first of `ids`, and takes those after it that are in
    /// memory. Half of staging is left to reads in flight.
    fn claim_wave(&self, ids: Range<usize>) -> Option<Wave<'_>> {
        let (mut page_table, first_id) = self.wait_for(Some(ids.start), 1)?;
        let (mut lent, mut staged) = (lock(&self.wave), 0);
        for id in ids {
            let is_resident = page_table.holds(id);
            staged += usize::from(!is_resident);
            if page_table.available(Some(id)).is_none() || staged > page_table.staging() / 2 {
                break;
            }
            lent.push(LentPiece { buffer: page_table.lend(id), is_resident });
        }
        Some(Wave { pipeline: self, first_id, lent, is_checked: false })
    }
}

impl Wave<'_> {
    /// The indices of its pieces in the trunk.
    pub fn pieces(&self) -> Range<usize> {
        let first = self.first_id - self.pipeline.entries.len();
        first..first + self.lent.len()
    }

    /// The contents of one of its [`Self::pieces`].
    pub fn bytes(&self, piece: usize) -> &[u8] {
        self.lent[piece - self.pieces().start].buffer.filled()
    }

    /// Compares the pieces that have just been read with their checksums.
    fn check(&mut self, team: &Team) -> Result<()> {
        let (Self { pipeline, first_id, lent, .. }, outcome) = (&*self, Mutex::new(Ok(())));
        if lent.iter().any(|piece| !piece.is_resident) {
            team.share(lent.iter().enumerate(), |(index, LentPiece { buffer, is_resident }), _| {
                let extent = pipeline.extent(first_id + index);
                if !is_resident && let Err(error) = pipeline.file.verify(extent, buffer.filled()) {
                    *lock(&outcome) = Err(error);
                }
            });
        }
        std::mem::replace(&mut *lock(&outcome), Ok(()))?;
        self.is_checked = true;
        Ok(())
    }
}

impl Drop for Wave<'_> {
    fn drop(&mut self) {
        // No worker wants the lock between phases, so a copy may hold it.
        let mut page_table = lock(&self.pipeline.page_table);
        for (id, LentPiece { buffer, .. }) in (self.first_id..).zip(self.lent.drain(..)) {
            if let Some(copy) = page_table.give_back(id, buffer, self.is_checked) {
                page_table.finish_copy(copy.carry_out());
            }
        }
    }
}
