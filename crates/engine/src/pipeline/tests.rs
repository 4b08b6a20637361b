//! The page table with clusters and pieces of mixed sizes, against a plain list of what it has handed out.

use platform::{Buffer, system_page_bytes};
use proptest::prelude::{ProptestConfig, any, prop, prop_assert, prop_assert_eq, proptest};

use super::page_table::{MIN_STAGING, PageTable, PendingCopy, PendingRead};
use super::shares::PageShares;
use super::shelves::Shelves;
use super::trunk_cursor::TrunkCursor;
use crate::cache::{ClusterUse, HotSegment};

const LAYERS: usize = 4;
const WIDTH: usize = 8;
const CLUSTERS: usize = LAYERS * WIDTH;
/// The pieces of the trunk before each layer's clusters.
const STACK: usize = 3;
const MOST_PAGES: usize = STAGING + 24;
/// The size of a page, in the system's pages. A cluster has from one to this many.
const PAGE_UNITS: usize = 5;
const STAGING: usize = MIN_STAGING + 2;
/// Fills the surrendered pages. Each cluster is filled with its own number.
const SURRENDERED: u8 = 0xff;

struct Rig {
    table: PageTable,
    shares: PageShares,
    sizes: Vec<usize>,
    surrendered: Vec<Buffer>,
}

impl Rig {
    fn new(units: &[usize], pages: usize) -> Self {
        let sizes = Vec::from_iter(units.iter().map(|units| units * system_page_bytes()));
        let page_bytes = PAGE_UNITS * system_page_bytes();
        let shares = PageShares {
            page_bytes,
            shared_bytes: pages * page_bytes,
            trunk_bytes: sizes[CLUSTERS..].iter().sum(),
            staging_pages: STAGING,
            most_cold_pages: 0,
            predicts: false,
        };
        let mut uses = vec![vec![ClusterUse { score: 0.1, density: 1.0 }; WIDTH]; LAYERS];
        uses.push(vec![ClusterUse::TRUNK; LAYERS * STACK]);
        let segment = HotSegment::new(uses, |cluster| sizes[cluster]);
        let shelves =
            Shelves::new(shares, MOST_PAGES * page_bytes, sizes.iter().copied(), 512).unwrap();
        let cursor =
            TrunkCursor::new(CLUSTERS, (0..LAYERS * STACK).map(|i| i / STACK * WIDTH).collect());
        let table = PageTable::new(segment, sizes.iter().map(|_| false), cursor, shelves, STAGING);
        Self { table, shares, sizes, surrendered: Vec::new() }
    }

    fn read_what_can_be(&mut self) {
        while let Some(PendingRead { cluster, mut page }) = self.table.next_read(0) {
            page.fill_with_copy(&vec![cluster as u8; self.sizes[cluster]]);
            self.table.arrive(cluster, page, None, false);
        }
    }

    fn run_mixer(&mut self, layer: usize) {
        let pieces = CLUSTERS + layer * STACK..CLUSTERS + (layer + 1) * STACK;
        self.table.reach_pieces(pieces.clone());
        self.table.want_pieces(pieces.clone());
        for id in pieces {
            self.read_what_can_be();
            assert_eq!(self.table.available(Some(id)), Some(id), "the mixer is stuck");
            let buffer = self.table.lend(id);
            assert!(buffer.filled() == vec![id as u8; self.sizes[id]]);
            if let Some(copy) = self.table.give_back(id, buffer, true) {
                self.table.finish_copy(copy.carry_out());
            }
        }
    }

    fn resize(&mut self, pages: usize) {
        let pages = pages.max(self.surrendered.len() + MIN_STAGING);
        self.shares.shared_bytes = pages * self.shares.page_bytes;
        self.table.abandon();
        self.table.resize(self.shares, self.surrendered.len());
    }

    /// Takes `tokens` through a layer, which is routed before its mixer if they are even. They use the clusters whose bits are set in `used`, with up
    /// to `workers` in use at once, and each of those must have its own bytes.
    fn run_layer(&mut self, layer: usize, used: u8, tokens: usize, workers: usize) {
        let is_early = tokens.is_multiple_of(2);
        if !is_early {
            self.run_mixer(layer);
        }
        let table = &mut self.table;
        let (clusters, is_used) = (table.segment.layer(layer), |id| used >> (id % WIDTH) & 1 == 1);
        let wanted = Vec::from_iter(clusters.clone().filter(|&id| is_used(id)));
        table.segment.observe(layer, tokens, |id| tokens * usize::from(is_used(id)));
        table.begin(clusters.clone(), &wanted, clusters.end..clusters.end + 2);
        if is_early {
            self.table.order.is_before_mixer = true;
            self.read_what_can_be();
            self.run_mixer(layer);
            self.table.order.is_before_mixer = false;
        }
        let mut left = wanted.len();
        while left > 0 {
            self.read_what_can_be();
            let Self { table, sizes, .. } = self;
            let lend = || table.available(None).map(|id| (id, table.lend(id)));
            let lent = Vec::from_iter(std::iter::from_fn(lend).take(workers));
            assert!(!lent.is_empty(), "the layer is stuck");
            left -= lent.len();
            let mut copies = Vec::new();
            for (id, buffer) in lent {
                assert!(buffer.filled() == vec![id as u8; sizes[id]]);
                copies.extend(table.give_back(id, buffer, true));
            }
            copies.into_iter().map(PendingCopy::carry_out).for_each(|done| table.finish_copy(done));
        }
    }

    /// Takes a long batch through all the layers, with staging widened and every cluster guessed.
    /// Surrendered pages come back meanwhile.
    fn run_long_batch(&mut self, used: u8, rows: usize) {
        let hot_bytes = self.shares.hot_bytes(self.surrendered.len());
        let room = hot_bytes.saturating_sub(self.shares.trunk_bytes) / self.shares.page_bytes;
        self.table.borrow_for_staging(room.min(rows));
        for layer in 0..LAYERS {
            self.surrendered.pop().into_iter().for_each(|page| self.table.receive_page(page));
            self.run_layer(layer, used.rotate_left(layer as u32), rows, 2);
            self.table.order.guesses.extend(((layer + 1) * WIDTH..CLUSTERS).take(WIDTH).rev());
        }
        self.table.abandon();
        self.table.return_borrowed_pages();
    }

    /// Takes a page as the KV cache would, unless only the least staging is left.
    fn surrender_page(&mut self) {
        if self.surrendered.len() + MIN_STAGING < self.shares.shared_bytes / self.shares.page_bytes
        {
            let mut page = self.table.surrender_page().unwrap_or_else(|| {
                self.table.abandon();
                self.table.surrender_staging_page()
            });
            assert_eq!(page.len(), self.shares.page_bytes);
            page.fill(SURRENDERED);
            self.surrendered.push(page);
        }
    }

    fn resident_bytes(&self) -> usize {
        let residents = (0..self.sizes.len()).filter(|&id| self.table.holds(id));
        residents.map(|id| self.sizes[id]).sum()
    }

    /// Borrows every resident's buffer, to see its size, its contents and where it lies.
    fn check(&mut self) {
        assert!(self.resident_bytes() <= self.shares.hot_bytes(self.surrendered.len()));
        assert!(self.surrendered.iter().all(|page| **page == *vec![SURRENDERED; page.len()]));
        let mut spans = Vec::from_iter(self.surrendered.iter().map(|page| page.as_ptr_range()));
        for id in 0..self.sizes.len() {
            if self.table.holds(id) {
                if id < CLUSTERS {
                    self.table.begin(id..id + 1, &[id], id + 1..id + 1);
                }
                let buffer = self.table.lend(id);
                assert!(*buffer == *vec![id as u8; self.sizes[id]]);
                spans.push(buffer.as_ptr_range());
                assert!(self.table.give_back(id, buffer, true).is_none());
            }
        }
        spans.sort_by_key(|span| span.start);
        assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::property_config() })]

    #[test]
    fn clusters_of_mixed_sizes_share_the_budget_and_lose_none_of_it(
        units in prop::collection::vec(1..=PAGE_UNITS, CLUSTERS + LAYERS * STACK),
        pages in STAGING..=MOST_PAGES,
        events in prop::collection::vec((0..7u8, 0..LAYERS, any::<u8>(), 1..60usize), 0..60),
    ) {
        let mut rig = Rig::new(&units, pages);
        for (event, layer, used, count) in events {
            match event {
                0 => (0..count % 8).for_each(|_| rig.surrender_page()),
                1 => rig.surrendered.drain(count % 8 % (rig.surrendered.len() + 1)..)
                    .for_each(|page| rig.table.receive_page(page)),
                2 => rig.resize(count % MOST_PAGES),
                3 => rig.run_long_batch(used, count),
                _ => rig.run_layer(layer, used, count, 1 + count % 3),
            }
            rig.check();
        }

        // With its pages back, the hot segment fills until no cluster on flash would fit.
        rig.surrendered.drain(..).for_each(|page| rig.table.receive_page(page));
        rig.resize(pages);
        for id in (0..12).flat_map(|_| 0..LAYERS * WIDTH) {
            rig.run_layer(id / WIDTH, 1 << (id % WIDTH), 1, 1);
        }
        rig.check();
        let unused = rig.shares.hot_bytes(0) - rig.resident_bytes();
        let is_whole = (0..units.len()).all(|id| rig.table.holds(id));
        prop_assert!(is_whole || unused < 2 * rig.shares.page_bytes);

        // The trunk is the last to leave.
        if rig.shares.hot_bytes(0) >= rig.shares.trunk_bytes + rig.shares.page_bytes {
            prop_assert!((CLUSTERS..units.len()).all(|id| rig.table.holds(id)));
        }

        // The KV cache can still have all but the least staging.
        (0..pages).for_each(|_| rig.surrender_page());
        rig.check();
        prop_assert_eq!((rig.surrendered.len(), rig.resident_bytes()), (pages - MIN_STAGING, 0));
    }
}

#[test]
fn guesses_wait_for_the_reads_that_the_running_layer_needs() {
    let mut rig = Rig::new(&[PAGE_UNITS; CLUSTERS + LAYERS * STACK], MOST_PAGES);
    (0..LAYERS).for_each(|layer| rig.run_mixer(layer));
    let table = &mut rig.table;
    table.abandon();
    table.begin(0..WIDTH, &[1], WIDTH..WIDTH);
    table.order.guesses.extend([WIDTH + 4, WIDTH + 5]);
    let mut started = Vec::from_iter(std::iter::from_fn(|| table.next_read(1)));
    assert_eq!(started[0].cluster, 1);
    assert_eq!(table.order.guesses.len(), 2);
    table.arrive(1, started.remove(0).page, None, false);
    started.extend(std::iter::from_fn(|| table.next_read(1)));
    assert!(started.iter().any(|read| read.cluster == WIDTH + 4));
}

#[test]
fn a_long_batch_guesses_into_the_borrowed_pages_alone() {
    const BORROWED: usize = 5;
    let mut rig = Rig::new(&[PAGE_UNITS; CLUSTERS + LAYERS * STACK], MOST_PAGES);
    (0..LAYERS).for_each(|layer| rig.run_layer(layer, 0x0f, 1, 1));
    let (resident_before, page_bytes) = (rig.resident_bytes(), rig.shares.page_bytes);
    rig.table.abandon();
    rig.table.borrow_for_staging(BORROWED);
    assert_eq!(rig.resident_bytes(), resident_before - BORROWED * page_bytes);

    let table = &mut rig.table;
    table.begin(0..WIDTH, &[], WIDTH..WIDTH);
    table.order.guesses.extend(WIDTH..CLUSTERS);
    let guessed = Vec::from_iter(std::iter::from_fn(|| table.next_read(WIDTH)));
    assert_eq!(guessed.len(), BORROWED);
    table.begin(0..WIDTH, &[4, 5, 6, 7], WIDTH..WIDTH);
    assert_eq!(std::iter::from_fn(|| table.next_read(WIDTH)).count(), 4);
}
