//! How much more memory this process can take before it is killed or starts swapping.

use std::fs::read_to_string;
use std::path::Path;

/// The least that the system and every enclosing cgroup have left, counting page cache that can
/// be dropped as free. `None` where the system does not say.
pub fn available_memory() -> Option<u64> {
    available_under(Path::new("/"), crate::android::is_android()).or_else(half_of_ram)
}

/// A limit, in bytes, at which the system kills or throttles this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryLimit {
    /// The cgroup's limit, or the device's RAM and swap.
    pub total: u64,
    /// What is left of it, counting page cache that can be dropped as free.
    pub left: u64,
    /// Whether a cgroup sets it.
    pub is_cgroup: bool,
}

/// The nearest limit. Unlike [`available_memory`], it has no margin for a phone's other apps.
pub fn memory_limit() -> Option<MemoryLimit> {
    limit_under(Path::new("/"))
}

/// macOS compresses and swaps other programs' memory at will, so no amount of it is "free".
#[cfg(target_os = "macos")]
fn half_of_ram() -> Option<u64> {
    // SAFETY: `sysconf` has no preconditions.
    let pages = u64::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) }).ok()?;
    Some(pages * rustix::param::page_size() as u64 / 2)
}

#[cfg(not(target_os = "macos"))]
fn half_of_ram() -> Option<u64> {
    None
}

/// Returns freed heap to the system. glibc otherwise keeps it, where it counts against a limit.
pub fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The number after `key` in a file of `key value` lines.
pub(crate) fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

fn available_under(root: &Path, android: bool) -> Option<u64> {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let system = field(&meminfo, "MemAvailable:").map(|kib| kib << 10);
    // Android kills large processes, and compresses their idle pages, long before RAM runs out.
    let half = field(&meminfo, "MemTotal:").filter(|_| android).map(|kib| kib << 9);
    cgroup_limit(root).map(|limit| limit.left).into_iter().chain(system).chain(half).min()
}

fn limit_under(root: &Path) -> Option<MemoryLimit> {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let with_swap =
        |ram, swap| Some((field(&meminfo, ram)? + field(&meminfo, swap).unwrap_or(0)) << 10);
    let device = with_swap("MemTotal:", "SwapTotal:")
        .zip(with_swap("MemAvailable:", "SwapFree:"))
        .map(|(total, left)| MemoryLimit { total, left, is_cgroup: false });
    cgroup_limit(root).into_iter().chain(device).min_by_key(|limit| limit.left)
}

pub(crate) fn cgroup_limit(root: &Path) -> Option<MemoryLimit> {
    let membership = read_to_string(root.join("proc/self/cgroup")).ok()?;
    membership.lines().filter_map(|line| nearest_limit(root, line)).min_by_key(|limit| limit.left)
}

/// The names that one version of cgroups uses.
struct Hierarchy {
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// In `memory.stat`: the two lists of page cache, and the part of it that is mapped.
    cache: [&'static str; 3],
}

const V1: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file", "total_mapped_file"],
};

const V2: Hierarchy = Hierarchy {
    mount: "sys/fs/cgroup",
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file", "file_mapped"],
};

/// The nearest limit of the group on one line of `/proc/self/cgroup` and of its ancestors. In a
/// container the path may not exist, and the limit is then found at the mount's root.
fn nearest_limit(root: &Path, line: &str) -> Option<MemoryLimit> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let hierarchy = match controllers {
        "" => V2,
        _ if controllers.split(',').any(|name| name == "memory") => V1,
        _ => return None,
    };
    let limit_of = |group: &Path| {
        let read = |name| read_to_string(root.join(hierarchy.mount).join(group).join(name)).ok();
        let number = |name| read(name)?.trim().parse::<u64>().ok();
        let total = hierarchy.limits.iter().filter_map(|&name| number(name)).min()?;
        // Version 1 spells "no limit" as a number near 2^63. Adding up its figures costs time.
        (total < 1 << 62).then_some(())?;
        let stat = read("memory.stat").unwrap_or_default();
        let [active, inactive, mapped] = hierarchy.cache.map(|key| field(&stat, key).unwrap_or(0));
        let droppable = (active + inactive).saturating_sub(mapped);
        let used = number(hierarchy.usage).unwrap_or(0).saturating_sub(droppable);
        Some(MemoryLimit { total, left: total.saturating_sub(used), is_cgroup: true })
    };
    let groups = Path::new(path.trim_start_matches('/')).ancestors();
    groups.filter_map(limit_of).min_by_key(|limit| limit.left)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemTotal: 8000 kB\nMemAvailable:  6000 kB\n");

    pub fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        root
    }

    fn available(files: &[(&str, &str)], android: bool) -> Option<u64> {
        available_under(root_with(files).path(), android)
    }

    #[test]
    fn the_devices_limit_counts_swap() {
        let meminfo = "MemTotal: 80 kB\nMemAvailable: 60 kB\nSwapTotal: 8 kB\nSwapFree: 4 kB\n";
        let limit = limit_under(root_with(&[("proc/meminfo", meminfo)]).path());
        assert_eq!(limit, Some(MemoryLimit { total: 88 << 10, left: 64 << 10, is_cgroup: false }));
    }

    #[test]
    fn without_cgroups() {
        assert_eq!(available(&[MEMINFO], false), Some(6000 << 10));
        assert_eq!(available(&[MEMINFO], true), Some(4000 << 10));
        assert_eq!(available(&[], false), None);
    }

    #[test]
    fn a_v2_ancestor_binds_and_unmapped_cache_is_free() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/user/app\n"),
            ("sys/fs/cgroup/user/app/memory.max", "max\n"),
            ("sys/fs/cgroup/user/memory.max", "9000\n"),
            ("sys/fs/cgroup/user/memory.high", "5000\n"),
            ("sys/fs/cgroup/user/memory.current", "3000\n"),
            (
                "sys/fs/cgroup/user/memory.stat",
                "inactive_file 700\nactive_file 400\nfile_mapped 100",
            ),
        ];
        assert_eq!(available(&files, false), Some(3000));
        let limit = MemoryLimit { total: 5000, left: 3000, is_cgroup: true };
        assert_eq!(limit_under(root_with(&files).path()), Some(limit));
    }

    #[test]
    fn a_v1_container_sees_its_limit_at_the_root() {
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu:/x\n4:memory,hugetlb:/docker/abc\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(available(&files, false), Some(4000));
    }
}
