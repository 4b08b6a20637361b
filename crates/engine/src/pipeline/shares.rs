//! How a model's pages are divided, as far as the pipelines need to know.

/// The cold segment has at least this many pages, so that several clusters can be in flight.
pub(crate) const MIN_COLD: usize = 4;

/// The pages of staging for a model that was planned to be held whole, and has to stream after all.
pub(crate) const DEFAULT_STAGING: usize = 32;

/// A disk reads about one byte while a row of a long batch goes through this many of the trunk's.
/// Two cores multiply some 80 GB of 4-bit weights a second, beside a disk that reads 2.5 GB.
const TRUNK_BYTES_PER_READ_BYTE: usize = 32;

/// The memory that one model's pages and clusters share, and who gets it. The hot segment gets all
/// that is not in a page of staging or of the cold segment, or in one that is lent out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageShares {
    /// The size of a page, which any cluster can be read into.
    pub page_bytes: usize,
    /// The size of all the pages and resident clusters together.
    pub shared_bytes: usize,
    /// The memory that holds all of the trunk, which only staging and lent pages go before.
    pub trunk_bytes: usize,
    /// The pages that reads of clusters pass through. 0 if the model fits whole.
    pub staging_pages: usize,
    /// The cold segment's pages, until lending has taken all of the hot segment's.
    pub most_cold_pages: usize,
    /// Whether decoding uses predictors, which lowers a predicted cluster's claim to memory.
    pub predicts: bool,
}

impl PageShares {
    /// The cold segment's share while `lent_pages` are lent out.
    pub fn cold_pages(&self, lent_pages: usize) -> usize {
        let pages = self.shared_bytes.saturating_sub(self.trunk_bytes) / self.page_bytes;
        let room = pages.saturating_sub(self.staging_pages + lent_pages);
        room.max(MIN_COLD).min(self.most_cold_pages)
    }

    /// The pages that staging should borrow for a pass of `rows` through `layers`, of which the hot
    /// segment lacks `lacking_bytes`. They take what the disk can read during one mixer, but no more
    /// than one layer lacks, and no more than half of the resident clusters' memory.
    pub fn pages_to_borrow(
        &self,
        rows: usize,
        layers: usize,
        lacking_bytes: usize,
        lent_pages: usize,
    ) -> usize {
        let readable_bytes = self.trunk_bytes / TRUNK_BYTES_PER_READ_BYTE * rows;
        let room = self.hot_bytes(lent_pages).saturating_sub(self.trunk_bytes) / 2;
        let pages = (readable_bytes.min(lacking_bytes) / layers).min(room) / self.page_bytes;
        // Guesses fill only borrowed pages, so a few would read less far ahead than the plan's do.
        if pages < self.staging_pages { 0 } else { pages }
    }

    /// The hot segment's share while `lent_pages` are lent out.
    pub fn hot_bytes(&self, lent_pages: usize) -> usize {
        let other_pages = self.staging_pages + self.cold_pages(lent_pages) + lent_pages;
        self.shared_bytes.saturating_sub(other_pages * self.page_bytes)
    }
}
