//! The jobs that the bundle pipeline hands to workers.

use std::ops::Deref;
use std::sync::Mutex;

use platform::lock;

use super::fetches::{BundleFetch, BundleFetches};

/// What a worker can do next.
#[expect(clippy::large_enum_variant, reason = "boxing would allocate")]
pub(crate) enum BundleJob<'a> {
    /// Run the predictor for cluster `id`, and pass `fetch` and the result to
    /// [`BundlePipeline::pick`](super::BundlePipeline::pick).
    Predict { fetch: Held<'a, usize>, id: usize },
    /// Compute a cluster's gates unless it has them, and then up and down if they are in memory.
    /// End with [`BundlePipeline::release`](super::BundlePipeline::release).
    Compute(Held<'a, BundleFetch>),
}

/// A fetch, or a part of one, that only the thread which holds it can advance.
///
/// The other workers wait until every fetch of the layer has finished. If the holder panics, this
/// fetch never will, so unwinding fails the layer and lets them go.
pub(crate) struct Held<'a, T> {
    value: T,
    fetches: &'a Mutex<BundleFetches>,
}

impl<'a, T> Held<'a, T> {
    pub(super) fn new(value: T, fetches: &'a Mutex<BundleFetches>) -> Self {
        Self { value, fetches }
    }
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            lock(self.fetches).has_lost_a_fetch = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::ColdSegment;
    use crate::pipeline::fetches::{BundlePart, ClusterLocation, FetchProgress};

    #[test]
    fn a_panic_in_the_holder_of_a_fetch_ends_the_wait_for_it() {
        let fetches =
            Mutex::new(BundleFetches::new(ColdSegment::new(0, 0), 1, BundlePart::Whole, 0));
        let begin = || lock(&fetches).begin(&[0], |_| ClusterLocation::default());
        let work = |panics: bool| {
            let outcome = std::panic::catch_unwind(|| {
                let _fetch = Held::new(0, &fetches);
                assert!(!panics, "a bug in a kernel");
            });
            assert_eq!(outcome.is_err(), panics);
            lock(&fetches).progress()
        };
        begin();
        assert_eq!(work(false), FetchProgress::Pending);
        assert_eq!(work(true), FetchProgress::Failed);
        begin();
        assert_eq!(work(false), FetchProgress::Pending);
    }
}
