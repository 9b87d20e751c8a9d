//! Tables of placement decisions on made-up hosts.

use std::fs;

use corelane_gpu::identity::{Gpu, Gpus, Uuid};

use super::cores::{distinct_warnings, place};
use super::*;

fn set(list: &str) -> CpuSet {
    CpuSet::parse(list).unwrap()
}

/// Four NUMA nodes, two to a socket. CPU `n` and CPU `n + physical` are one physical core.
fn host(physical: usize, allowed: &str) -> CpuFacts {
    let threads = |core: usize| [core % physical, core % physical + physical];
    let node = |n: usize| (n * physical / 4..(n + 1) * physical / 4).flat_map(threads);
    CpuFacts {
        allowed: set(allowed),
        siblings: (0..2 * physical)
            .map(|cpu| (cpu, threads(cpu).into_iter().collect()))
            .collect(),
        nodes: (0..4).map(|n| (n as u32, node(n).collect())).collect(),
        count: 2 * physical,
    }
}

/// The sockets of `host(8, ..)`, whose nodes are 0-1,8-9 and 2-3,10-11 and so on.
const SOCKET_0: &str = "0-3,8-11";
const SOCKET_1: &str = "4-7,12-15";
const NOT_SUPPORTED: &str = "NVML answered NOT_SUPPORTED";

/// NVML's answer, then the NUMA node and the CPUs in sysfs.
type Answers<'a> = (Result<&'a str, &'a str>, Option<u32>, &'a str);

/// The UUIDs start `GPU-a0`, `GPU-a1` and so on.
fn gpus(answers: &[Answers]) -> GpuFacts {
    let (list, sites) = (0_u8..)
        .zip(answers)
        .map(|(n, &(nvml, node, sysfs))| {
            let gpu = Gpu {
                uuid: Uuid::from_bytes([0xa0 + n; 16]),
                parent: None,
                ordinal: Some(n.into()),
                model: None,
                pci_address: Some(format!("0000:{n:02x}:00.0")),
                socket_cpus: nvml
                    .map(|cpus| set(cpus).iter().collect())
                    .map_err(str::to_owned),
            };
            let site = GpuSite::new(&gpu, node, set(sysfs));
            (gpu, site)
        })
        .unzip();
    let identity = Gpus {
        list,
        ..Gpus::default()
    };
    GpuFacts { identity, sites }
}

/// GPU 0 on node 3, GPU 1 on node 0 and GPU 2 on node 2.
fn three_gpus() -> GpuFacts {
    gpus(&[
        (Ok(SOCKET_1), Some(3), ""),
        (Ok(SOCKET_0), Some(0), ""),
        (Ok(SOCKET_1), Some(2), ""),
    ])
}

/// Tables are written `any`, `cpu=N`, or as a GPU's name.
fn try_place(
    tables: &str,
    cpus: &CpuFacts,
    gpus: &GpuFacts,
    busy: &[usize],
) -> Result<Vec<PlacedCore>, Error> {
    let table = |word: &str| match word.strip_prefix("cpu=") {
        Some(cpu) => Core::Cpu(cpu.parse().unwrap()),
        None if word == "any" => Core::Any,
        None => Core::Gpu(word.parse().unwrap()),
    };
    let tables: Vec<Core> = tables.split_whitespace().map(table).collect();
    place(&tables, cpus, || gpus, busy)
}

/// Checks the CPUs, and that there is one warning for each fragment of `warnings`.
#[track_caller]
fn check(cores: Result<Vec<PlacedCore>, Error>, cpus: &[usize], warnings: &[&str]) {
    let cores = cores.unwrap();
    assert_eq!(
        cores.iter().map(|core| core.cpu).collect::<Vec<_>>(),
        cpus,
        "{cores:#?}"
    );
    let given = distinct_warnings(&cores);
    assert_eq!(given.len(), warnings.len(), "{given:?}");
    for (given, fragment) in given.iter().zip(warnings) {
        assert!(given.contains(fragment), "{given}");
    }
}

#[test]
fn a_free_choice_avoids_cpu_0_other_engines_and_their_siblings() {
    let rows: [(&str, &[usize], usize); 9] = [
        ("0-15", &[], 1),
        ("0", &[], 0),
        ("0,8", &[], 8),
        ("0,8-9", &[], 9),
        ("0-15", &[1], 2),
        ("1,9-10", &[1], 10),
        ("0-1", &[1], 0),
        ("0-1", &[1, 0], 1),
        ("0-1", &[1, 0, 1], 0),
    ];
    for (allowed, busy, cpu) in rows {
        check(
            try_place("", &host(8, allowed), &gpus(&[]), busy),
            &[cpu],
            &[],
        );
    }
}

#[test]
fn cores_go_near_their_gpus_and_apart_from_each_other() {
    let rows: [(&str, &str, &[usize], &[&str]); 12] = [
        ("all", "0-15", &[6, 1, 4], &[]),
        ("1 GPU-a0", "0-15", &[1, 6], &[]),
        // Physical cores of the GPU's node, then of its socket, and only then their siblings.
        ("0 0 0 0", "0-15", &[6, 7, 4, 5], &[]),
        (
            "0 0 0 0 0",
            "0-15",
            &[6, 7, 4, 5, 14],
            &["CPUs 6,14 share a physical core"],
        ),
        ("0", "0-4", &[4], &[]),
        ("0 2", "0-4", &[4, 4], &["2 polling cores share CPU 4"]),
        (
            "0",
            "0-3",
            &[1],
            &["are 4-7,12-15, but this process may use only 0-3"],
        ),
        ("any 1", "1-2,8", &[2, 1], &[]),
        ("0 cpu=6", "0-15", &[7, 6], &[]),
        ("0 cpu=2", "0-15", &[6, 2], &["CPU 2 is far from every GPU"]),
        (
            "cpu=0 cpu=8",
            "0-15",
            &[0, 8],
            &["CPUs 0,8 share a physical core"],
        ),
        (
            "any any any",
            "0-1,8-9",
            &[1, 8, 9],
            &["CPUs 1,9 share a physical core"],
        ),
    ];
    for (tables, allowed, cpus, warnings) in rows {
        check(
            try_place(tables, &host(8, allowed), &three_gpus(), &[]),
            cpus,
            warnings,
        );
    }
}

#[test]
fn a_core_with_a_choice_leaves_another_its_only_cpu() {
    let gpus = gpus(&[(Ok("1-2"), None, ""), (Ok("1"), None, "")]);
    check(try_place("all", &host(8, "0-15"), &gpus, &[]), &[2, 1], &[]);
}

#[test]
fn cpus_above_1024_are_like_any_other() {
    let host = host(2048, "1000-4095");
    let gpus = gpus(&[(Ok("1024-2047,3072-4095"), Some(3), "")]);
    check(
        try_place("0 0 cpu=4095", &host, &gpus, &[]),
        &[1536, 1537, 4095],
        &[],
    );
}

#[test]
fn without_nvml_s_answer_sysfs_decides_then_the_allowed_set_with_one_warning() {
    let host = host(8, "0-15");
    let in_sysfs = gpus(&[
        (Err(NOT_SUPPORTED), Some(3), "6-7"),
        (Err(NOT_SUPPORTED), Some(1), "2-3"),
    ]);
    check(
        try_place("all", &host, &in_sysfs, &[]),
        &[6, 2],
        &["NOT_SUPPORTED; taking"],
    );
    let nowhere = gpus(&[(Err(NOT_SUPPORTED), None, ""); 2]);
    check(
        try_place("all", &host, &nowhere, &[]),
        &[1, 2],
        &["NOT_SUPPORTED; cores run on the allowed"],
    );
}

#[test]
fn a_host_without_gpus_still_gets_its_cores() {
    let (host, mut gpus) = (host(8, "0-15"), gpus(&[]));
    check(
        try_place("all", &host, &gpus, &[]),
        &[1],
        &["CUDA sees no GPU"],
    );
    gpus.identity.cuda_failure = Some("libcuda.so.1 was not found".into());
    check(
        try_place("0 GPU-a1", &host, &gpus, &[]),
        &[1, 2],
        &["libcuda.so.1 was not found"],
    );
}

#[test]
fn a_forbidden_cpu_or_a_wrong_name_is_an_error() {
    for (tables, fragment) in [
        ("cpu=4", "CPU 4: this process may use only CPUs 0-3"),
        ("3", "no GPU is named \"3\""),
        ("GPU-b", "no GPU is named \"GPU-b\""),
        ("GPU-a", "give more of the UUID"),
    ] {
        let error = try_place(tables, &host(8, "0-3"), &three_gpus(), &[]).unwrap_err();
        assert!(
            error.is_bad_config() && error.to_string().contains(fragment),
            "{error}"
        );
    }
}

#[test]
fn gpus_are_not_looked_for_unless_a_table_names_one() {
    let cores = place(
        &[Core::Any, Core::Cpu(3)],
        &host(8, "0-15"),
        || panic!("asked"),
        &[],
    );
    check(cores, &[1, 3], &[]);
}

#[test]
fn a_core_carries_its_gpu_s_node_and_address() {
    let gpus = three_gpus();
    let cores = try_place("0 cpu=4", &host(8, "4-5"), &gpus, &[]).unwrap();
    assert_eq!(cores[0].gpu.as_ref(), Some(&gpus.sites[0].uuid));
    assert_eq!(cores[0].pci_address.as_deref(), Some("0000:00:00.0"));
    assert_eq!(
        (cores[0].numa_node, &cores[0].near_cpus),
        (Some(3), &set(SOCKET_1))
    );
    assert_eq!(
        (cores[1].numa_node, &cores[1].near_cpus),
        (Some(2), &set("4-5,12-13"))
    );
}

#[test]
fn a_lane_goes_to_the_least_loaded_of_the_nearest_cores() {
    let gpus = three_gpus();
    type Row<'a> = (&'a str, &'a [usize], Option<usize>, &'a str, usize);
    let rows: [Row; 10] = [
        // The GPU's own cores, then its node's, then its socket's, whatever the load elsewhere.
        ("all", &[9, 0, 0], Some(0), "0", 0),
        ("0 0 2", &[5, 4, 0], Some(0), "0", 1),
        ("cpu=4 cpu=7 cpu=0", &[0, 9, 0], Some(0), "0", 1),
        ("cpu=0 cpu=4 cpu=5", &[0, 9, 8], Some(0), "0", 2),
        // Then near the client, then anywhere.
        ("cpu=0 cpu=2", &[0, 9], Some(0), "3", 1),
        ("cpu=0 cpu=4", &[0, 9], None, "13", 1),
        ("cpu=0 cpu=4", &[1, 0], None, "0-15", 1),
        ("cpu=0 cpu=4", &[1, 0], None, "7", 1),
        ("cpu=0 cpu=4", &[1, 0], None, "", 1),
        ("cpu=0 cpu=1", &[0, 0], None, "0", 1),
    ];
    for row @ (tables, loads, gpu, client, expected) in rows {
        let cores = try_place(tables, &host(8, "0-15"), &gpus, &[]).unwrap();
        let gpu = gpu.map(|ordinal| &gpus.sites[ordinal]);
        assert_eq!(
            lanes::choose(&cores, loads, gpu, &set(client)),
            expected,
            "{row:?}"
        );
    }
}

#[test]
fn cpu_facts_come_from_sysfs_and_may_be_missing() {
    let sysfs = tempfile::tempdir().unwrap();
    let bare = CpuFacts::read(sysfs.path(), set("2-3"));
    assert_eq!((bare.count, bare.node_of(2)), (4, None));
    check(try_place("any any", &bare, &gpus(&[]), &[]), &[2, 3], &[]);

    for (path, list) in [
        ("cpu/possible", "0-2047\n"),
        ("cpu/cpu2/topology/thread_siblings_list", "2-3\n"),
        ("node/online", "0,8\n"),
        ("node/node0/cpulist", "\n"),
        ("node/node8/cpulist", "0-7\n"),
    ] {
        let path = sysfs.path().join("devices/system").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, list).unwrap();
    }
    let facts = CpuFacts::read(sysfs.path(), set("2-3"));
    assert_eq!((facts.count, facts.node_of(2)), (2048, Some(8)));
    assert!(facts.are_siblings(2, 3));
}
