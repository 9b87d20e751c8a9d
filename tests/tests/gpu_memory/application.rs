//! An application's own use of CUDA, which shares no code with Corelane's.

use std::sync::LazyLock;

use libloading::Library;

/// Calls a function whose arguments are all integers or pointers, which a register carries alike.
fn call(name: &str, arguments: &[usize]) -> usize {
    // SAFETY: loads the stand-in.
    static CUDA: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: each caller passes what its function takes, and further arguments are ignored.
    unsafe {
        let function =
            CUDA.get::<unsafe extern "C" fn(usize, usize, usize) -> usize>(name.as_bytes());
        function.unwrap()(argument(0), argument(1), argument(2))
    }
}

fn succeed(name: &str, arguments: &[usize]) {
    assert_eq!(call(name, arguments) as i32, 0, "{name}");
}

/// Calls a function that gives its result through its first argument.
fn get(name: &str, arguments: &[usize]) -> usize {
    let mut result = 0_usize;
    succeed(name, &[&[&raw mut result as usize], arguments].concat());
    result
}

pub fn init() {
    succeed("cuInit", &[0]);
}

/// As `cudaSetDevice`: makes the GPU's primary context active, and current on this thread.
pub fn set_device(ordinal: usize) {
    init();
    succeed(
        "cuCtxPushCurrent_v2",
        &[get("cuDevicePrimaryCtxRetain", &[ordinal])],
    );
}

/// Undoes [`set_device`].
pub fn release_device(ordinal: usize) {
    get("cuCtxPopCurrent_v2", &[]);
    succeed("cuDevicePrimaryCtxRelease_v2", &[ordinal]);
}

/// Makes a context that is not the primary one current.
pub fn create_context(ordinal: usize) {
    init();
    get("cuCtxCreate_v2", &[0, ordinal]);
}

pub fn current_context() -> usize {
    get("cuCtxGetCurrent", &[])
}

pub fn pinned_host_memory(len: usize) -> u64 {
    get("cuMemHostAlloc", &[len, 0]) as u64
}

/// An allocation in the current context.
pub struct Tensor {
    pub address: u64,
    pub len: usize,
}

impl Tensor {
    pub fn new(bytes: &[u8]) -> Self {
        Self::from("cuMemAlloc_v2", bytes)
    }

    /// Allocated by `cuMemAllocManaged` or `cuMemAllocAsync`, say.
    pub fn from(function: &str, bytes: &[u8]) -> Self {
        let tensor = Self {
            address: get(function, &[bytes.len(), 1]) as u64,
            len: bytes.len(),
        };
        // SAFETY: the alias has the allocation's length.
        unsafe { tensor.alias().copy_from(bytes.as_ptr(), bytes.len()) };
        tensor
    }

    /// The bytes as a kernel would see them now.
    pub fn bytes(&self) -> Vec<u8> {
        // SAFETY: the alias has the allocation's length.
        unsafe { std::slice::from_raw_parts(self.alias(), self.len) }.to_vec()
    }

    fn alias(&self) -> *mut u8 {
        call("standInHostAlias", &[self.address as usize]) as *mut u8
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            succeed("cuMemFree_v2", &[self.address as usize]);
        }
    }
}
