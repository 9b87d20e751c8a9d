//! Kernels from PTX, which the driver compiles, so that no toolkit is needed.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{CUfunction, CUmodule};

use crate::batch::Stream;
use crate::context::Entered;
use crate::cuda::{Handle, call};
use crate::{Context, Error};

/// The text of `kernels/NAME.ptx`.
macro_rules! ptx {
    ($name:literal) => {
        std::ffi::CStr::from_bytes_with_nul(
            concat!(include_str!(concat!("../kernels/", $name, ".ptx")), "\0").as_bytes(),
        )
        .expect("PTX is text")
    };
}
pub(crate) use ptx;

#[derive(Debug)]
struct Module {
    handle: Handle<CUmodule>,
    context: Arc<Context>,
}

impl Drop for Module {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: no kernel of the module is running, and the handle is not used again.
        let _ = unsafe { call!(cuModuleUnload(self.handle.0)) };
    }
}

/// A kernel with one parameter.
#[derive(Debug)]
pub(crate) struct Kernel {
    function: Handle<CUfunction>,
    _module: Arc<Module>,
}

impl Kernel {
    /// Also loads the kernels' code, which at their launch could wait for a running kernel.
    pub fn load<const N: usize>(
        context: &Arc<Context>,
        ptx: &CStr,
        names: [&CStr; N],
    ) -> Result<[Self; N], Error> {
        let (_entered, mut handle) = (context.enter()?, null_mut());
        // SAFETY: the text has its terminator; writes one handle.
        unsafe { call!(cuModuleLoadData(&mut handle, ptx.as_ptr().cast())) }?;
        let module = Arc::new(Module {
            handle: Handle(handle),
            context: context.clone(),
        });
        let mut functions = [null_mut(); N];
        for (function, name) in functions.iter_mut().zip(names) {
            // SAFETY: the module is loaded; writes one handle.
            unsafe { call!(cuModuleGetFunction(function, handle, name.as_ptr())) }?;
        }
        Ok(functions.map(|function| Self {
            function: Handle(function),
            _module: module.clone(),
        }))
    }

    /// Queues a grid of `blocks`, each of `width` threads.
    ///
    /// # Safety
    /// `T` must be the kernel's parameter, and what that points at must outlive the run.
    pub unsafe fn launch<T>(
        &self,
        _: &Entered<'_>,
        stream: &Stream,
        [columns, rows]: [u32; 2],
        width: u32,
        argument: &T,
    ) -> Result<(), Error> {
        let mut parameters = [std::ptr::from_ref(argument).cast_mut().cast::<c_void>()];
        let (function, stream, list) = (self.function.0, stream.handle.0, parameters.as_mut_ptr());
        // SAFETY: the driver only reads the argument, for which the caller answers.
        unsafe {
            call!(cuLaunchKernel(
                function,
                columns,
                rows,
                1,
                width,
                1,
                1,
                0,
                stream,
                list,
                null_mut()
            ))
        }
    }
}
