//! Checks of the running engines, and of what the kernel allows this process.

use std::fs;
use std::path::Path;

use corelane::abi::segment::Segment;
use corelane::abi::threads::is_stopped;
use corelane_drivers::topology::sysfs_root;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Check, Finding, Status};
use crate::cli::output::{bytes, word};
use crate::cli::stat::headline;
use crate::placement::{self, Placement, allowed_cpus_of};
use crate::stat::Census;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: impl AsRef<Path>) -> Option<u64> {
    read(path).trim().parse().ok()
}

pub(super) fn engines(census: &Census) -> Vec<Finding> {
    let (check, ours) = (Check("engine"), env!("CARGO_PKG_VERSION"));
    let answering = census
        .engines
        .iter()
        .map(|stat| match word(&stat["version"]) {
            version if version == ours => check.ok(headline(stat)),
            version => check.note(
                format!("the engine is {version}, and this program {ours}"),
                "restart the engine after an upgrade",
            ),
        });
    let otherwise = "see the engine's log";
    let silent = census
        .silent
        .iter()
        .map(|(pid, error)| match pid.is_some_and(is_stopped) {
            true => Check("paused peer").failed(Status::Stuck, error, otherwise),
            false => check.failed(Status::Note, error, otherwise),
        });
    let mut findings: Vec<_> = answering.chain(silent).collect();
    let absence = census.absence.as_ref().filter(|_| findings.is_empty());
    findings.extend(absence.map(|error| check.failed(Status::Note, error, otherwise)));
    findings
}

pub(super) fn cpus(placement: &Result<Placement, placement::Error>) -> Vec<Finding> {
    let check = Check("cpus");
    let remedy = "change the [[core]] tables, or widen the CPU set (taskset, the container's \
                  cpuset, the launcher's binding)";
    let placement = match placement {
        Ok(placement) => placement,
        Err(error) => return vec![check.failed(Status::Problem, error, remedy)],
    };
    let cores: Vec<_> = placement
        .cores()
        .iter()
        .map(|core| core.cpu.to_string())
        .collect();
    let allowed = allowed_cpus_of(0).unwrap_or_default();
    let summary = check.ok(format!("polling on CPU {} of {allowed}", cores.join(", ")));
    let warnings = placement.warnings().into_iter();
    let mut findings = vec![summary];
    findings.extend(warnings.map(|warning| check.failed(Status::Note, warning, remedy)));
    let quota = cpu_quota(&sysfs_root().join("fs/cgroup"), &read("/proc/self/cgroup"));
    findings.extend(quota.and_then(|quota| judge_quota(quota, cores.len())));
    findings
}

/// The CPUs' worth of time that the tightest cgroup above this process allows.
fn cpu_quota(root: &Path, memberships: &str) -> Option<f64> {
    let own = memberships
        .lines()
        .find_map(|line| line.strip_prefix("0::/"));
    let unified = Path::new(own.unwrap_or_default()).ancestors();
    let unified = unified.map(|group| read(root.join(group).join("cpu.max")));
    let legacy = ["quota", "period"].map(|part| read(root.join(format!("cpu/cpu.cfs_{part}_us"))));
    let share = |text: String| {
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u32>().ok());
        Some(f64::from(numbers.next()??) / f64::from(numbers.next()??))
    };
    unified
        .chain([legacy.concat()])
        .filter_map(share)
        .reduce(f64::min)
}

fn judge_quota(quota: f64, cores: usize) -> Option<Finding> {
    (quota <= cores as f64).then(|| {
        Check("cpus").note(
            format!("the cgroup allows the time of {quota} CPUs, so busy cores will be paused"),
            format!(
                "allow at least {} (the container's CPU limit, or CPUQuota)",
                cores + 1
            ),
        )
    })
}

pub(super) fn limits(has_rdma: bool) -> [Finding; 4] {
    // In a user namespace the capability does not lift the limit.
    let may_lock = read("/proc/self/uid_map").contains("4294967295")
        && capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let memory = sysfs_root().join("kernel/mm");
    [
        locked_memory(getrlimit(Resource::Memlock).current, may_lock, has_rdma),
        descriptors(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)),
        huge_pages(
            number(memory.join("hugepages/hugepages-2048kB/free_hugepages")).unwrap_or(0),
            &read(memory.join("transparent_hugepage/shmem_enabled")),
            Segment::collapses(),
        ),
        foreign_memory(number("/proc/sys/kernel/yama/ptrace_scope").unwrap_or(0)),
    ]
}

fn locked_memory(limit: Option<u64>, may_lock: bool, has_rdma: bool) -> Finding {
    let check = Check("locked memory");
    let Some(limit) = limit.filter(|_| !may_lock) else {
        return check.ok("unlimited");
    };
    let shown = bytes(limit as f64);
    if !has_rdma {
        return check.ok(format!("{shown}, which only RDMA would need"));
    }
    check.fault(
        if limit < 1 << 30 {
            Status::Problem
        } else {
            Status::Note
        },
        format!("the NICs can reach only {shown} of queues and regions"),
        "use \"ulimit -l unlimited\" (memlock in /etc/security/limits.conf), LimitMEMLOCK=infinity \
         under systemd, or the capability IPC_LOCK in a container",
    )
}

fn descriptors(limit: u64) -> Finding {
    let (check, detail) = (Check("descriptors"), format!("up to {limit} open files"));
    if limit >= 8192 {
        return check.ok(detail);
    }
    check.note(
        format!("{detail}, and each client, region and remote engine takes some"),
        "raise the hard limit: nofile in /etc/security/limits.conf, LimitNOFILE under systemd, or \
         --ulimit nofile for a container",
    )
}

fn huge_pages(free: u64, transparent: &str, on_request: bool) -> Finding {
    let check = Check("huge pages");
    if free > 0 {
        check.ok(format!("{free} of 2 MiB are free"))
    } else if on_request
        || ["[always]", "[within_size]", "[force]"]
            .iter()
            .any(|on| transparent.contains(on))
    {
        check.ok("shared memory gets transparent ones")
    } else {
        check.note(
            "none is free, so large regions take longer to map, register and copy",
            "reserve some with \"sysctl vm.nr_hugepages=1024\", or write within_size to \
             /sys/kernel/mm/transparent_hugepage/shmem_enabled",
        )
    }
}

fn foreign_memory(ptrace_scope: u64) -> Finding {
    let check = Check("foreign memory");
    match ptrace_scope {
        0 => check.ok("Yama does not restrict process_vm_readv"),
        _ => check.note(
            format!(
                "kernel.yama.ptrace_scope is {ptrace_scope}, so an application's own memory is \
                 staged, at the cost of a second copy"
            ),
            "use regions from alloc, or \"sysctl kernel.yama.ptrace_scope=0\"",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_locked_memory_matters_only_to_unprivileged_rdma() {
        for (limit, may_lock, has_rdma, status) in [
            (Some(8 << 20), false, true, Status::Problem),
            (Some(64 << 30), false, true, Status::Note),
            (Some(8 << 20), false, false, Status::Ok),
            (Some(8 << 20), true, true, Status::Ok),
            (None, false, true, Status::Ok),
        ] {
            assert_eq!(locked_memory(limit, may_lock, has_rdma).status, status);
        }
    }

    #[test]
    fn small_limits_draw_notes() {
        for (good, poor) in [
            (
                huge_pages(1, "always [never]", false),
                huge_pages(0, "always [never]", false),
            ),
            (
                huge_pages(0, "[within_size] never", false),
                huge_pages(0, "", false),
            ),
            (
                huge_pages(0, "[never]", true),
                huge_pages(0, "[deny]", false),
            ),
            (descriptors(524_288), descriptors(1024)),
            (foreign_memory(0), foreign_memory(1)),
        ] {
            assert_eq!((good.status, poor.status), (Status::Ok, Status::Note));
        }
        assert!(judge_quota(2.0, 2).is_some() && judge_quota(2.5, 2).is_none());
    }

    #[test]
    fn the_tightest_cgroup_of_either_version_sets_the_quota() {
        let root = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        let quota = || cpu_quota(root.path(), "1:cpu:/\n0::/pod/engine\n");
        put("pod/engine/cpu.max", "max 100000\n");
        put("cpu/cpu.cfs_quota_us", "-1\n");
        put("cpu/cpu.cfs_period_us", "100000\n");
        assert_eq!(quota(), None);
        put("cpu/cpu.cfs_quota_us", "400000\n");
        assert_eq!(quota(), Some(4.0));
        put("pod/cpu.max", "150000 100000\n");
        assert_eq!(quota(), Some(1.5));
    }
}
