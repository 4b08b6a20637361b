//! The system's figures that tell a running process to give memory back.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::memory::{cgroup_limit, field};

/// One reading of the figures. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryStatus {
    /// The least that the system and every enclosing cgroup have left.
    pub spare: usize,
    /// The most that one process should hold, however much is spare.
    pub most: usize,
    /// This process's resident size.
    pub resident: usize,
    /// The part of this process that has been swapped out.
    pub swapped: usize,
    /// Whether under a quarter of the RAM, or of a cgroup's limit, is left.
    pub is_scarce: bool,
    /// How long tasks have waited for memory so far (PSI). `None` if that is not readable, or if memory
    /// is not scarce, so that the waits must be for another cgroup's limit.
    pub stalled: Option<Duration>,
}

/// Reads [`MemoryStatus`]es.
#[derive(Clone)]
pub struct MemoryProbe {
    root: PathBuf,
    is_android: bool,
}

/// A field that is given in KiB.
fn bytes_of(text: &str, key: &str) -> Option<usize> {
    usize::try_from(field(text, key)? << 10).ok()
}

impl Default for MemoryProbe {
    fn default() -> Self {
        Self { root: "/".into(), is_android: crate::android::is_android() }
    }
}

impl MemoryProbe {
    /// A probe of the made-up `proc` and `sys` folders under `root`.
    pub fn under(root: &Path) -> Self {
        Self { root: root.into(), is_android: false }
    }

    /// `None` where the system does not say what is free.
    pub fn status(&self) -> Option<MemoryStatus> {
        let read = |path: &str| read_to_string(self.root.join(path)).unwrap_or_default();
        let (meminfo, own) = (read("proc/meminfo"), read("proc/self/status"));
        let (total, available) =
            (bytes_of(&meminfo, "MemTotal:"), bytes_of(&meminfo, "MemAvailable:"));
        let cgroup = cgroup_limit(&self.root);
        let in_cgroup = cgroup.and_then(|limit| usize::try_from(limit.left).ok());
        let is_ram_scarce = available.zip(total).is_some_and(|(left, total)| left < total / 4);
        let is_cgroup_scarce = cgroup.is_some_and(|limit| limit.left < limit.total / 4);
        let pressure_file = match () {
            () if is_ram_scarce => Some(self.root.join("proc/pressure/memory")),
            () if is_cgroup_scarce => self.cgroup_pressure_file(&read("proc/self/cgroup")),
            () => None,
        };
        Some(MemoryStatus {
            spare: available.into_iter().chain(in_cgroup).min()?,
            // Android kills large processes long before RAM runs out.
            most: total.filter(|_| self.is_android).map_or(usize::MAX, |total| total / 2),
            resident: bytes_of(&own, "VmRSS:")?,
            swapped: bytes_of(&own, "VmSwap:").unwrap_or(0),
            is_scarce: is_ram_scarce || is_cgroup_scarce,
            stalled: pressure_file.and_then(|path| stalled(&path)),
        })
    }

    /// Only version 2 of cgroups counts stalls.
    fn cgroup_pressure_file(&self, membership: &str) -> Option<PathBuf> {
        let group = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
        Some(self.root.join("sys/fs/cgroup").join(group).join("memory.pressure"))
    }
}

/// The total of the line for "some" tasks, which comes first.
fn stalled(pressure_file: &Path) -> Option<Duration> {
    let text = read_to_string(pressure_file).ok()?;
    let total = text.split_whitespace().find_map(|word| word.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::tests::root_with;

    fn status(available_kib: usize, cgroup_usage: &str, is_android: bool) -> MemoryStatus {
        let root = root_with(&[
            ("proc/meminfo", &format!("MemTotal: 8000 kB\nMemAvailable: {available_kib} kB\n")),
            ("proc/self/status", "Name:\tpython\nVmRSS:\t 300 kB\nVmSwap:\t 20 kB\n"),
            ("proc/pressure/memory", "some avg10=0.00 total=700\nfull avg10=0.00 total=1\n"),
            ("proc/self/cgroup", "0::/app\n"),
            ("sys/fs/cgroup/app/memory.max", "4096000\n"),
            ("sys/fs/cgroup/app/memory.current", cgroup_usage),
            ("sys/fs/cgroup/app/memory.pressure", "some avg10=0.00 total=50\n"),
        ]);
        MemoryProbe { root: root.path().into(), is_android }.status().unwrap()
    }

    #[test]
    fn stalls_count_only_where_memory_is_scarce() {
        let (resident, swapped) = (300 << 10, 20 << 10);
        let ample = MemoryStatus {
            spare: 4096000,
            most: usize::MAX,
            resident,
            swapped,
            ..MemoryStatus::default()
        };
        assert_eq!(status(6000, "0", false), ample);
        let (scarce, stalled) =
            (MemoryStatus { is_scarce: true, ..ample }, Some(Duration::from_micros(50)));
        assert_eq!(
            status(6000, "4000000", false),
            MemoryStatus { spare: 96000, stalled, ..scarce }
        );
        let (spare, most, stalled) = (1000 << 10, 4000 << 10, Some(Duration::from_micros(700)));
        assert_eq!(status(1000, "0", true), MemoryStatus { spare, most, stalled, ..scarce });
    }
}
