//! The cores that this process may use, best first, and pinning threads to them.

use std::num::NonZero;
use std::path::Path;

#[derive(Clone, Copy, Debug)]
struct Core {
    id: usize,
    /// Relative speed, in whatever unit the system offers.
    capacity: u64,
    /// The second hardware thread of a physical core. It adds little to SIMD work.
    sibling: bool,
}

impl Core {
    fn is_like(&self, other: &Self) -> bool {
        (self.capacity, self.sibling) == (other.capacity, other.sibling)
    }
}

/// The allowed cores: physical ones before their siblings, fast ones before slow.
#[derive(Clone, Debug)]
pub struct Cores(Vec<Core>);

impl Cores {
    /// Reads the calling thread's affinity and the cores' speeds.
    pub fn detect() -> Self {
        Self::ranked(Path::new("/sys/devices/system/cpu"), &affinity::get())
    }

    fn ranked(sysfs: &Path, allowed: &[usize]) -> Self {
        let first_number = |id: usize, file: &str| -> Option<u64> {
            let text = std::fs::read_to_string(sysfs.join(format!("cpu{id}/{file}"))).ok()?;
            text.trim().split([',', '-']).next()?.parse().ok()
        };
        // Phones hide some of these files, and speeds from different files do not compare.
        let of_all = |file| allowed.iter().map(|&id| first_number(id, file)).collect::<Option<_>>();
        let capacities = of_all("cpu_capacity").or_else(|| of_all("cpufreq/cpuinfo_max_freq"));
        let capacities: Vec<u64> = capacities.unwrap_or_else(|| vec![1; allowed.len()]);
        let core = |(&id, capacity): (&usize, u64)| {
            let primary = first_number(id, "topology/thread_siblings_list").map(|id| id as usize);
            let sibling = primary.is_some_and(|first| first != id && allowed.contains(&first));
            Core { id, capacity, sibling }
        };
        let mut cores: Vec<_> = allowed.iter().zip(capacities).map(core).collect();
        cores.sort_by_key(|core| (core.sibling, std::cmp::Reverse(core.capacity)));
        Self(cores)
    }

    /// How many threads can really run at once, given the affinity and any CPU quota.
    pub fn usable(&self) -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get).min(self.0.len())
    }

    /// One thread for each physical core that is not a little one.
    pub fn default_threads(&self) -> usize {
        // Memory bandwidth is used up well before this, and every phase has only so many tasks.
        const MOST: usize = 16;
        self.big().min(self.usable()).min(MOST)
    }

    fn big(&self) -> usize {
        let physical = &self.0[..self.0.partition_point(|core| !core.sibling)];
        let (fastest, slowest) = (physical[0].capacity, physical[physical.len() - 1].capacity);
        let faster = physical.partition_point(|core| core.capacity > slowest);
        if faster >= 2 && 4 * slowest < 3 * fastest { faster } else { physical.len() }
    }

    /// The cores on which thread `index` of `threads` may run.
    ///
    /// It gets one to itself unless equally good cores are left over. Then all threads share the
    /// good ones, so that two processes do not both claim the first.
    pub(crate) fn place(&self, index: usize, threads: usize) -> Vec<usize> {
        let last = self.0[threads.min(self.0.len()) - 1];
        let good = self.0.iter().rposition(|core| core.is_like(&last)).map_or(0, |at| at + 1);
        let cores = if good == threads { &self.0[index..=index] } else { &self.0[..good] };
        cores.iter().map(|core| core.id).collect()
    }
}

/// Pinning is best effort: Android takes big cores away from a process in the background.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) mod affinity {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    pub fn get() -> Vec<usize> {
        match sched_getaffinity(None) {
            Ok(set) => (0..CpuSet::MAX_CPU).filter(|&id| set.is_set(id)).collect(),
            Err(_) => super::unknown_affinity(),
        }
    }

    pub fn pin(cores: &[usize]) {
        let mut set = CpuSet::new();
        cores.iter().for_each(|&id| set.set(id));
        let _ = sched_setaffinity(None, &set);
    }

    /// Puts the calling thread's affinity back when dropped.
    pub struct Saved(Option<CpuSet>);

    pub fn save() -> Saved {
        Saved(sched_getaffinity(None).ok())
    }

    impl Drop for Saved {
        fn drop(&mut self) {
            if let Some(set) = &self.0 {
                let _ = sched_setaffinity(None, set);
            }
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) mod affinity {
    pub(crate) use super::unknown_affinity as get;

    pub struct Saved;

    pub fn pin(_: &[usize]) {}

    pub fn save() -> Saved {
        Saved
    }
}

pub(crate) fn unknown_affinity() -> Vec<usize> {
    (0..std::thread::available_parallelism().map_or(1, NonZero::get)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(file: &str, values: &[&str]) -> Cores {
        let sysfs = tempfile::tempdir().unwrap();
        for (id, value) in values.iter().enumerate().filter(|(_, value)| !value.is_empty()) {
            let path = sysfs.path().join(format!("cpu{id}/{file}"));
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, value).unwrap();
        }
        Cores::ranked(sysfs.path(), &(0..values.len()).collect::<Vec<_>>())
    }

    #[test]
    fn little_cores_are_left_out() {
        let cores = ranked("cpu_capacity", &["300", "300", "800", "800", "800", "1024"]);
        assert_eq!(cores.big(), 4);
        assert_eq!(cores.place(0, 4), [5]);
        assert_eq!(cores.place(1, 2), [5, 2, 3, 4]);
        assert_eq!(cores.place(7, 8).len(), 6);
    }

    #[test]
    fn cores_are_equal_unless_all_speeds_are_known() {
        assert_eq!(ranked("cpufreq/cpuinfo_max_freq", &["1000", "", "3000", "3000"]).big(), 4);
        assert_eq!(ranked("cpufreq/cpuinfo_max_freq", &["4500", "4500", "4600", "4600"]).big(), 4);
    }

    #[test]
    fn hardware_threads_come_last() {
        let cores = ranked("topology/thread_siblings_list", &["0-1", "0-1", "2-3", "2-3"]);
        assert_eq!((cores.big(), cores.place(1, 2)), (2, vec![2]));
    }
}
