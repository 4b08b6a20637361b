//! The cores that this process may use, best first, and pinning threads to them.

use std::num::NonZero;
use std::path::Path;

/// Cores whose speeds are within this ratio are one class. Desktop CPUs favour a few slightly.
const ALIKE: f64 = 0.93;

#[derive(Clone, Copy, Debug)]
struct Core {
    id: usize,
    class: Class,
}

/// A kind of core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The fastest, and any that are nearly as fast.
    Big,
    /// Between the two others.
    Middle,
    /// The slowest, if they have under three quarters of the fastest's speed.
    Little,
    /// The second hardware thread of a physical core. It adds little to SIMD work.
    Sibling,
}

impl Class {
    /// In lower case.
    pub fn name(self) -> &'static str {
        ["big", "middle", "little", "sibling"][self as usize]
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
        let fastest = capacities.iter().copied().max().unwrap_or(1) as f64;
        let slowest = capacities.iter().copied().min().unwrap_or(1) as f64;
        let core = |(&id, capacity): (&usize, u64)| {
            let primary = first_number(id, "topology/thread_siblings_list").map(|id| id as usize);
            let class = match capacity as f64 {
                _ if primary.is_some_and(|first| first != id && allowed.contains(&first)) => {
                    Class::Sibling
                }
                speed if speed >= ALIKE * fastest => Class::Big,
                speed if ALIKE * speed <= slowest && speed < 0.75 * fastest => Class::Little,
                _ => Class::Middle,
            };
            (Core { id, class }, capacity)
        };
        let mut cores: Vec<_> = allowed.iter().zip(capacities).map(core).collect();
        cores.sort_by_key(|&(core, capacity)| (core.class as u8, std::cmp::Reverse(capacity)));
        Self(cores.into_iter().map(|(core, _)| core).collect())
    }

    /// The cores that `ids` names, or all if it names none. Android takes cores away at will.
    pub fn only(&self, ids: &[usize]) -> Self {
        let named: Vec<_> = self.0.iter().copied().filter(|core| ids.contains(&core.id)).collect();
        if named.is_empty() { self.clone() } else { Self(named) }
    }

    /// The ids in each class that there is, best first.
    pub fn classes(&self) -> impl Iterator<Item = (Class, Vec<usize>)> {
        let alike = self.0.chunk_by(|a, b| a.class == b.class);
        alike.map(|cores| (cores[0].class, cores.iter().map(|core| core.id).collect()))
    }

    /// How many threads can really run at once, given the affinity and any CPU quota.
    pub fn usable(&self) -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get).min(self.0.len())
    }

    /// The cores on which thread `index` of `threads` may run.
    ///
    /// It gets one to itself unless equally good cores are left over. Then all threads share the
    /// good ones, so that two processes do not both claim the first.
    pub(crate) fn place(&self, index: usize, threads: usize) -> Vec<usize> {
        let last = self.0[threads.min(self.0.len()) - 1];
        let good = self.0.iter().rposition(|core| core.class == last.class).map_or(0, |at| at + 1);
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
        cores.iter().filter(|&&id| id < CpuSet::MAX_CPU).for_each(|&id| set.set(id));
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

    const CAPACITY: &str = "cpu_capacity";
    const FREQUENCY: &str = "cpufreq/cpuinfo_max_freq";

    /// A value of "" leaves the file out, and "!" makes it unreadable, even to root.
    fn ranked(files: &[(&str, &[&str])], allowed: impl IntoIterator<Item = usize>) -> Cores {
        let sysfs = tempfile::tempdir().unwrap();
        for (file, values) in files {
            for (id, &value) in values.iter().enumerate().filter(|(_, value)| !value.is_empty()) {
                let path = sysfs.path().join(format!("cpu{id}/{file}"));
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                if value == "!" { std::fs::create_dir(path) } else { std::fs::write(path, value) }
                    .unwrap();
            }
        }
        Cores::ranked(sysfs.path(), &Vec::from_iter(allowed))
    }

    fn classes(cores: &Cores) -> String {
        let each = cores.classes().map(|(class, ids)| format!("{} {ids:?}", class.name()));
        each.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_phone_has_three_classes() {
        let capacities = ["379", "379\n", "923", "923", "923", "867", "867", "1024"];
        let cores = ranked(&[(CAPACITY, &capacities)], 0..8);
        assert_eq!(classes(&cores), "big [7] middle [2, 3, 4, 5, 6] little [0, 1]");
        assert_eq!(cores.place(0, 6), [7]);
        assert_eq!(cores.place(1, 2), [7, 2, 3, 4, 5, 6]);
        assert_eq!(cores.place(9, 10).len(), 8);
        assert_eq!(cores.only(&[0, 3, 99]).place(0, 2), [3]);
        assert_eq!(classes(&cores.only(&[99])), classes(&cores));
        assert_eq!(classes(&ranked(&[(CAPACITY, &capacities)], 0..2)), "big [0, 1]");
    }

    #[test]
    fn frequencies_stand_in_for_capacities_that_cannot_all_be_read() {
        for broken in ["", "!", "n/a"] {
            let capacities = (CAPACITY, &["1024", broken, "300", "300"][..]);
            let frequencies = (FREQUENCY, &["1800", "1800", "2800", "2800"][..]);
            assert_eq!(
                classes(&ranked(&[capacities, frequencies], 0..4)),
                "big [2, 3] little [0, 1]"
            );
            let frequencies = (FREQUENCY, &["1800", "1800", broken, "2800"][..]);
            assert_eq!(classes(&ranked(&[capacities, frequencies], 0..4)), "big [0, 1, 2, 3]");
        }
        assert_eq!(classes(&ranked(&[], 0..2)), "big [0, 1]");
        assert_eq!(classes(&ranked(&[(CAPACITY, &["0", "0"])], 0..2)), "big [0, 1]");
    }

    #[test]
    fn slightly_favoured_cores_are_no_class() {
        let cores = ranked(&[(FREQUENCY, &["4500", "4500", "4600", "4600"])], 0..4);
        assert_eq!(classes(&cores), "big [2, 3, 0, 1]");
    }

    #[test]
    fn hardware_threads_come_last() {
        let siblings = [("topology/thread_siblings_list", &["0-1", "0-1", "2,3", "2,3"][..])];
        assert_eq!(classes(&ranked(&siblings, 0..4)), "big [0, 2] sibling [1, 3]");
        assert_eq!(classes(&ranked(&siblings, 1..4)), "big [1, 2] sibling [3]");
        assert_eq!(ranked(&siblings, 0..4).place(1, 2), [2]);
    }
}
