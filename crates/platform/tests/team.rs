//! The team does every task exactly once, whatever the threads do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::time::Duration;

use pi2_platform::{Cores, Pool};

#[test]
fn every_item_is_done_once_per_phase() {
    for threads in [1, 2, 7] {
        let mut pool = Pool::new(Cores::detect(), threads).unwrap();
        let mut counts = [0usize; 13];
        for _ in 0..20 {
            pool.enter(|team| {
                for phase in 0..140 {
                    team.share(counts[..phase % 14].iter_mut(), |count, worker| {
                        assert!(worker < threads);
                        *count += 1;
                    });
                }
            });
        }
        assert_eq!(counts, std::array::from_fn(|i| 200 * (13 - i)));
    }
}

#[test]
fn sleeping_helpers_wake_and_their_panics_reach_the_leader() {
    let mut pool = Pool::new(Cores::detect(), 2).unwrap();
    let both = Barrier::new(2);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        pool.enter(|team| {
            std::thread::sleep(Duration::from_millis(20));
            team.share(0..2, |_, worker| {
                both.wait();
                assert_eq!(worker, 0);
            });
        });
    }));
    assert!(outcome.is_err());
    assert_eq!(pool.enter(|team| team.threads()), 2);
}
