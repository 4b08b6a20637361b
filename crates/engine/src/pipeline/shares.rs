//! How a model's pages are divided, as far as the pipelines need to know.

/// The cold segment has at least this many pages, so that several clusters can be in flight.
pub(crate) const MIN_COLD: usize = 4;

/// The pages of one model, and who gets them. The hot segment gets every page that is not in
/// staging, in the cold segment or lent out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageShares {
    /// The size of a page, which holds one cluster.
    pub page_bytes: usize,
    /// The number of pages in all.
    pub pages: usize,
    /// The pages that reads of clusters pass through. 0 if the model fits whole.
    pub staging_pages: usize,
    /// The cold segment's pages, until lending has taken all of the hot segment's.
    pub most_cold_pages: usize,
    /// Whether decoding uses predictors, which lowers a predicted cluster's claim to a page.
    pub predicts: bool,
}

impl PageShares {
    /// The cold segment's share while `lent_pages` are lent out.
    pub fn cold_pages(&self, lent_pages: usize) -> usize {
        let room = self.pages.saturating_sub(self.staging_pages + lent_pages);
        room.max(MIN_COLD).min(self.most_cold_pages)
    }
}
