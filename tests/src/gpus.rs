//! Made-up GPUs for a child process: the stand-in libcuda and NVML, and a sysfs tree to match.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::{artifacts, rerun};

/// The names that the loader is asked for. A real driver on this host is hidden behind both.
const CUDA_FILES: [&str; 2] = ["libcuda.so", "libcuda.so.1"];
const NVML_FILE: &str = "libnvidia-ml.so.1";

/// One made-up GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    number: u8,
    pci_path: String,
    nvml_cpus: String,
    sysfs_cpus: String,
    numa_node: Option<u32>,
    instances: u8,
}

impl Gpu {
    /// GPU `number`, below 16, with an empty CPU mask. PCI addresses fall as numbers rise, so NVML
    /// lists such GPUs in the reverse of CUDA's order.
    pub fn new(number: u8) -> Self {
        let root = 0xf0 - 0x10 * number;
        Self {
            number,
            pci_path: format!(
                "pci0000:{root:02x}/0000:{root:02x}:01.0/0000:{:02x}:00.0",
                root + 0xa
            ),
            nvml_cpus: String::new(),
            sysfs_cpus: String::new(),
            numa_node: None,
            instances: 0,
        }
    }

    /// The CPUs that NVML names for it.
    pub fn cpus(mut self, cpus: &[usize]) -> Self {
        self.nvml_cpus = list(cpus);
        self
    }

    /// Has NVML answer NOT_SUPPORTED when asked for its CPUs, as under WSL.
    pub fn unsupported(mut self) -> Self {
        self.nvml_cpus = "unsupported".into();
        self
    }

    /// The CPUs that sysfs names for it.
    pub fn sysfs_cpus(mut self, cpus: &[usize]) -> Self {
        self.sysfs_cpus = list(cpus);
        self
    }

    /// Its NUMA node in sysfs.
    pub fn numa(mut self, node: u32) -> Self {
        self.numa_node = Some(node);
        self
    }

    /// Its folder below `devices` in sysfs, from the host bridge down to its own address.
    pub fn pci(mut self, path: &str) -> Self {
        self.pci_path = path.into();
        self
    }

    /// Divides it into MIG instances.
    pub fn mig(mut self, instances: u8) -> Self {
        self.instances = instances;
        self
    }

    /// Its UUID, whose first 8 characters are unique.
    pub fn uuid(&self) -> String {
        format!("GPU-a{:x}0f9a02-7c3e-41d8-b6f5-0123456789ab", self.number)
    }

    /// The UUID of one of its MIG instances, whose first 8 characters are unique.
    pub fn instance_uuid(&self, instance: u8) -> String {
        format!(
            "MIG-b{:x}{instance:02x}77e1-52aa-5c09-8d34-ba9876543210",
            self.number
        )
    }

    /// Its PCI address.
    pub fn pci_address(&self) -> &str {
        self.pci_path.rsplit('/').next().unwrap()
    }

    fn keys(&self) -> String {
        let mut keys = format!(
            "uuid={} pci={} cpus={}",
            self.uuid(),
            self.pci_address(),
            self.nvml_cpus
        );
        for instance in 0..self.instances {
            keys += &format!(" mig={}", self.instance_uuid(instance));
        }
        keys
    }

    fn add_to(&self, sysfs: &Path) {
        let (device, links) = (
            sysfs.join("devices").join(&self.pci_path),
            sysfs.join("bus/pci/devices"),
        );
        fs::create_dir_all(&device).unwrap();
        fs::create_dir_all(&links).unwrap();
        symlink(&device, links.join(self.pci_address())).unwrap();
        fs::write(device.join("vendor"), "0x10de\n").unwrap();
        fs::write(device.join("class"), "0x030200\n").unwrap();
        let node = self.numa_node.map_or(-1, i64::from);
        fs::write(device.join("numa_node"), format!("{node}\n")).unwrap();
        fs::write(
            device.join("local_cpulist"),
            format!("{}\n", self.sysfs_cpus),
        )
        .unwrap();
    }
}

fn list(cpus: &[usize]) -> String {
    cpus.iter()
        .map(usize::to_string)
        .collect::<Vec<_>>()
        .join(",")
}

/// A host's GPUs, in CUDA's order, with the two libraries that describe them.
pub struct StandIns {
    gpus: Vec<Gpu>,
    lacking: Vec<&'static str>,
    folder: TempDir,
}

impl StandIns {
    /// Builds the libraries if need be, and lays out the files.
    pub fn new(gpus: impl IntoIterator<Item = Gpu>) -> Self {
        let this = Self {
            gpus: gpus.into_iter().collect(),
            lacking: Vec::new(),
            folder: TempDir::new().unwrap(),
        };
        for file in CUDA_FILES {
            symlink(artifacts::stand_in_cuda(), this.path(file)).unwrap();
        }
        symlink(artifacts::stand_in_nvml(), this.path(NVML_FILE)).unwrap();
        for gpu in &this.gpus {
            gpu.add_to(&this.sysfs());
        }
        this
    }

    /// Makes libcuda fail to load, even on a host that has a real one.
    pub fn without_cuda(self) -> Self {
        for file in CUDA_FILES {
            self.replace(file, &[]);
        }
        self
    }

    /// Makes NVML fail to load, even on a host that has a real one.
    pub fn without_nvml(self) -> Self {
        self.replace(NVML_FILE, &[]);
        self
    }

    /// Takes a feature from the GPUs: one that the stand-in's `STAND_IN_LACKS` may list.
    pub fn lacking(mut self, feature: &'static str) -> Self {
        self.lacking.push(feature);
        self
    }

    /// Takes a function out of its library, as if the driver were older, by misspelling its name.
    pub fn without_function(self, name: &str) -> Self {
        let files = if name.starts_with("nvml") {
            &[NVML_FILE][..]
        } else {
            &CUDA_FILES
        };
        let mut library = fs::read(self.path(files[0])).unwrap();
        // The loader's table of names comes before every other string in the file.
        let entry = format!("\0{name}\0");
        let at = library
            .windows(entry.len())
            .position(|bytes| bytes == entry.as_bytes());
        library[at.expect("an exported function") + 1] = b'_';
        for file in files {
            self.replace(file, &library);
        }
        self
    }

    /// The GPU that CUDA numbers `ordinal` when all are visible.
    pub fn gpu(&self, ordinal: usize) -> &Gpu {
        &self.gpus[ordinal]
    }

    /// The made-up sysfs tree, to which the NIC model can add its devices.
    pub fn sysfs(&self) -> PathBuf {
        self.path("sys")
    }

    /// Has `command` find these GPUs, all visible, through the ordinary loader.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let mut search = self.folder.path().as_os_str().to_owned();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH") {
            search.extend([":".into(), inherited]);
        }
        let gpus: Vec<String> = self.gpus.iter().map(Gpu::keys).collect();
        command
            .env("LD_LIBRARY_PATH", search)
            .env("STAND_IN_GPUS", gpus.join(";"))
            .env("STAND_IN_LACKS", self.lacking.join(","))
            .env("STAND_IN_CALLS", self.path("calls"))
            .env("SYSFS_PATH", self.sysfs())
            .env_remove("CUDA_VISIBLE_DEVICES")
    }

    /// The functions of either library that any process has called so far, in order. Among them
    /// stand the lines `context created` and `context destroyed`.
    pub fn calls(&self) -> Vec<String> {
        read_calls(&self.path("calls"))
    }

    /// How often a line stands in [`calls`](Self::calls).
    pub fn count(&self, call: &str) -> usize {
        self.calls().iter().filter(|line| *line == call).count()
    }

    /// Every rule of CUDA that a process has broken so far.
    pub fn violations(&self) -> Vec<String> {
        let mut calls = self.calls();
        calls.retain(|line| line.starts_with("violation:"));
        calls
    }

    /// Whether any process has tried to make or retain a CUDA context.
    pub fn context_was_requested(&self) -> bool {
        let requests = |call: &String| call.contains("CtxRetain") || call.contains("CtxCreate");
        self.calls().iter().any(requests)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn replace(&self, file: &str, contents: &[u8]) {
        // Writing through the link would change the built library.
        fs::remove_file(self.path(file)).unwrap();
        fs::write(self.path(file), contents).unwrap();
    }
}

fn read_calls(path: &Path) -> Vec<String> {
    let calls = fs::read_to_string(path).unwrap_or_default();
    calls.lines().map(str::to_owned).collect()
}

/// [`StandIns::calls`], for a process that runs on the stand-ins.
pub fn calls() -> Vec<String> {
    let path = env::var_os("STAND_IN_CALLS").expect("a process on the stand-ins");
    read_calls(path.as_ref())
}

/// [`StandIns::count`], for a process that runs on the stand-ins.
pub fn count(call: &str) -> usize {
    calls().iter().filter(|line| *line == call).count()
}

/// Names the part that a process started by [`this_test`] plays.
const ROLE: &str = "STAND_IN_ROLE";

/// A command that starts the calling test again, in which [`role`] gives `role`.
pub fn this_test(role: &str) -> Command {
    let line = rerun::this_test();
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]).env(ROLE, role);
    command
}

/// The part that this process plays, unless it is the one that the test harness started.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// Runs a command from [`this_test`], which must pass.
pub fn pass(command: &mut Command) {
    rerun::Marker("STAND_IN_TEST").run(command);
}
