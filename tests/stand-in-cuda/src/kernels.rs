//! Modules and kernels. No PTX is run: `STAND_IN_KERNELS` names a library built from the same source
//! for the host, whose `launch_NAME` plays the kernel `NAME`. While one runs, the process can
//! address device memory. Those of Corelane's library need none: see [`library`].

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::{env, slice};

use libloading::Library;

use crate::library;
use crate::state::{FOREIGN, Handle, Refusal, STATE, in_context, require};
use crate::streams::Work;
use crate::{INVALID_VALUE, NOT_SUPPORTED, Status};

const NOT_FOUND: Status = 500;

struct Kernels {
    /// With their contexts and their PTX.
    modules: BTreeMap<Handle, (Handle, String)>,
    /// With their modules, their names and the lengths of their one parameter.
    functions: BTreeMap<Handle, (Handle, String, usize)>,
    /// By stream.
    running: BTreeMap<Handle, JoinHandle<()>>,
    /// Launched, and not yet waited for.
    unfinished: usize,
}

/// Locked after [`STATE`].
static KERNELS: Mutex<Kernels> = Mutex::new(Kernels {
    modules: BTreeMap::new(),
    functions: BTreeMap::new(),
    running: BTreeMap::new(),
    unfinished: 0,
});

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: &mut Handle, image: *const c_char) -> Status {
    // SAFETY: PTX is a string with a terminator.
    let ptx = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    in_context("cuModuleLoadData", |state, context| {
        require(ptx.contains(".target sm_"), INVALID_VALUE, "it is not PTX")?;
        *module = state.new_handle();
        let mut kernels = KERNELS.lock().unwrap();
        kernels.modules.insert(*module, (context, ptx.into()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuModuleUnload(module: Handle) -> Status {
    in_context("cuModuleUnload", |_, _| {
        let removed = KERNELS.lock().unwrap().modules.remove(&module);
        removed.map(drop).ok_or(FOREIGN)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: &mut Handle,
    module: Handle,
    name: *const c_char,
) -> Status {
    // SAFETY: the name is a string with a terminator.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    in_context("cuModuleGetFunction", |state, _| {
        let mut kernels = KERNELS.lock().unwrap();
        let (_, ptx) = kernels.modules.get(&module).ok_or(FOREIGN)?;
        let len = (ptx.split_once(&format!("{name}_param_0[")))
            .and_then(|(_, rest)| rest.split_once(']')?.0.parse().ok())
            .ok_or(Refusal::Error(NOT_FOUND))?;
        *function = state.new_handle();
        kernels
            .functions
            .insert(*function, (module, name.into(), len));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    blocks: c_uint,
    blocks_y: c_uint,
    blocks_z: c_uint,
    width: c_uint,
    width_y: c_uint,
    width_z: c_uint,
    _shared_bytes: c_uint,
    stream: Handle,
    parameters: &*const u64,
    _extra: *mut c_void,
) -> Status {
    in_context("cuLaunchKernel", |state, context| {
        let mut kernels = KERNELS.lock().unwrap();
        let (module, name, len) = kernels.functions.get(&function).ok_or(FOREIGN)?;
        let owners = (
            kernels.modules.get(module).map(|module| module.0),
            state.streams.get(&stream).map(|stream| stream.context),
        );
        if owners != (Some(context), Some(context)) {
            return Err(FOREIGN);
        }
        // SAFETY: the parameter has the length that the PTX declares, and is a structure of words.
        let argument = unsafe { slice::from_raw_parts(*parameters, len / 8) }.to_vec();
        if let Some(play) = library::named(name) {
            return state.queue(
                context,
                stream,
                Work::Kernel {
                    play,
                    blocks,
                    argument,
                },
            );
        }
        let is_simple = [blocks_y, blocks_z, width_y, width_z] == [1; 4]
            && width <= 32
            && !kernels.running.contains_key(&stream);
        let library = env::var_os("STAND_IN_KERNELS").filter(|_| is_simple);
        let library = library.ok_or(Refusal::Error(NOT_SUPPORTED))?;
        let launcher = format!("launch_{name}");
        // SAFETY: every launcher has this type, and the caller answers for the argument.
        let kernel = move || unsafe {
            let library = Library::new(library).expect("STAND_IN_KERNELS");
            let launch =
                library.get::<unsafe extern "C" fn(u32, u32, *const u64)>(launcher.as_bytes());
            launch.expect("a launcher")(blocks, width, argument.as_ptr());
        };
        state.allocations.values().for_each(|it| it.expose(true));
        kernels.running.insert(stream, thread::spawn(kernel));
        kernels.unfinished += 1;
        Ok(())
    })
}

/// Waits for the kernel on `stream`, if there is one. No lock may be held.
pub fn finish(stream: Handle) {
    let Some(kernel) = KERNELS.lock().unwrap().running.remove(&stream) else {
        return;
    };
    kernel.join().expect("the kernel runs");
    let (state, mut kernels) = (STATE.lock().unwrap(), KERNELS.lock().unwrap());
    kernels.unfinished -= 1;
    if kernels.unfinished == 0 {
        state.allocations.values().for_each(|it| it.expose(false));
    }
}
