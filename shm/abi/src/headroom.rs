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
    let own = groups
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))
        .unwrap_or_default();
    let root = Path::new("/sys/fs/cgroup");
    let limits = Path::new(own)
        .ancestors()
        .filter_map(|group| left_in(&root.join(group)));
    limits.chain(host).min()
}

/// For a version 2 control group. Its page cache counts as free, since the kernel can take it back.
fn left_in(group: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).ok();
    let number = |name| read(name)?.trim().parse::<u64>().ok();
    let (limit, used, stat) = (
        number("memory.max")?,
        number("memory.current")?,
        read("memory.stat")?,
    );
    let cache = field(&stat, "inactive_file")? + field(&stat, "active_file")?;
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
        assert_eq!(super::left_in(group.path()), Some(400));
        write("memory.max", "max\n");
        assert_eq!(super::left_in(group.path()), None);
    }
}
