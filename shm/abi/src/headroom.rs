//! How much more memory this process can have. The kernel does not refuse a memfd that is too large:
//! it kills some process once the pages are touched.

#![forbid(unsafe_code)]

use std::fs;
use std::path::Path;

/// The bytes that the host and the process's control groups can still give, where they say.
pub(super) fn headroom() -> Option<u64> {
    let host = fs::read_to_string("/proc/meminfo").ok().and_then(|text| {
        Some((field(&text, "MemAvailable:")? + field(&text, "SwapFree:").unwrap_or(0)) << 10)
    });
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    left_in_groups(Path::new("/sys/fs/cgroup"), &groups)
        .into_iter()
        .chain(host)
        .min()
}

/// Where one version of control groups keeps its figures for memory.
struct Version {
    /// The controller's name in `/proc/self/cgroup`, which is also its folder's.
    controller: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` for the page cache of the group and those below it.
    cache: [&'static str; 2],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_inactive_file", "total_active_file"],
    },
    Version {
        controller: "",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["inactive_file", "active_file"],
    },
];

/// The least that is left in the `groups` of `/proc/self/cgroup` and above them. A container often
/// has its own group mounted as the root, so folders that are missing are passed over.
fn left_in_groups(root: &Path, groups: &str) -> Option<u64> {
    let least = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let version = VERSIONS
            .iter()
            .find(|it| controllers.split(',').any(|name| name == it.controller))?;
        let root = root.join(version.controller);
        Path::new(own)
            .ancestors()
            .filter_map(|group| left_in(&root.join(group), version))
            .min()
    };
    groups.lines().filter_map(least).min()
}

/// A group's page cache counts as free, since the kernel can take it back.
fn left_in(group: &Path, version: &Version) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let (limit, used, stat) = (
        number(version.limit)?,
        number(version.usage)?,
        read("memory.stat")?,
    );
    let cache = field(&stat, version.cache[0])? + field(&stat, version.cache[1])?;
    Some(limit.saturating_sub(used.saturating_sub(cache)))
}

fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    #[test]
    fn a_groups_page_cache_counts_as_free() {
        let group = tempfile::tempdir().unwrap();
        let write = |name, text| fs::write(group.path().join(name), text).unwrap();
        write("memory.current", "900\n");
        write(
            "memory.stat",
            "anon 500\nfile 400\ninactive_file 100\nactive_file 200\n",
        );
        write("memory.max", "1000\n");
        assert_eq!(super::left_in_groups(group.path(), "0::/\n"), Some(400));
        write("memory.max", "max\n");
        assert_eq!(super::left_in_groups(group.path(), "0::/\n"), None);
    }

    #[test]
    fn a_version_1_group_limits_a_container_that_sees_it_as_the_root() {
        let root = tempfile::tempdir().unwrap();
        let group = root.path().join("memory");
        fs::create_dir(&group).unwrap();
        let write = |name, text| fs::write(group.join(name), text).unwrap();
        write("memory.limit_in_bytes", "1000\n");
        write("memory.usage_in_bytes", "900\n");
        write(
            "memory.stat",
            "inactive_file 1\nactive_file 2\ntotal_inactive_file 100\ntotal_active_file 200\n",
        );
        let groups = "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/docker/a\n";
        assert_eq!(super::left_in_groups(root.path(), groups), Some(400));
    }
}
