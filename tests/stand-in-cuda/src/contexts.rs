//! Contexts: their lives, and each thread's stack of them.

use std::ffi::{c_int, c_uint};

use crate::host::record;
use crate::state::{
    CAPTURE_MODE, CURRENT, Context, Handle, Outcome, Refusal, State, answer, in_context, require,
};
use crate::{DEVICES, INVALID_CONTEXT, INVALID_DEVICE, NOT_SUPPORTED, Status};

impl State {
    fn primary(&self, device: c_int) -> Outcome<Option<Handle>> {
        let count = DEVICES.get().map_or(0, Vec::len);
        require((device as usize) < count, INVALID_DEVICE, "no such device")?;
        let is_it = |context: &Context| context.device == device && context.retains.is_some();
        Ok(self
            .contexts
            .iter()
            .find(|(_, context)| is_it(context))
            .map(|(&handle, _)| handle))
    }

    fn create(&mut self, device: c_int, retains: Option<u32>) -> Handle {
        record("context created");
        let handle = self.new_handle();
        self.contexts.insert(handle, Context { device, retains });
        handle
    }

    fn destroy(&mut self, context: Handle) {
        record("context destroyed");
        self.contexts.remove(&context);
        self.streams.retain(|_, it| it.context != context);
        self.events.retain(|_, it| it.context != context);
        self.pinned.retain(|_, it| it.context != context);
        self.allocations.retain(|_, it| it.context != Some(context));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxGetState(
    device: c_int,
    flags: &mut c_uint,
    active: &mut c_int,
) -> Status {
    answer("cuDevicePrimaryCtxGetState", |state| {
        (*flags, *active) = (0, state.primary(device)?.is_some().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: c_int) -> Status {
    answer("cuDevicePrimaryCtxRetain", |state| {
        *context = state
            .primary(device)?
            .unwrap_or_else(|| state.create(device, Some(0)));
        *retains(state, *context) += 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> Status {
    answer("cuDevicePrimaryCtxRelease_v2", |state| {
        let context = state.primary(device)?;
        let context = context.ok_or(Refusal::Violation(INVALID_CONTEXT, "it was not retained"))?;
        *retains(state, context) -= 1;
        if *retains(state, context) == 0 {
            state.destroy(context);
        }
        Ok(())
    })
}

fn retains(state: &mut State, primary: Handle) -> &mut u32 {
    state
        .contexts
        .get_mut(&primary)
        .and_then(|it| it.retains.as_mut())
        .expect("a primary context")
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxCreate_v2(context: &mut Handle, _flags: c_uint, device: c_int) -> Status {
    answer("cuCtxCreate_v2", |state| {
        state.primary(device)?;
        *context = state.create(device, None);
        CURRENT.with_borrow_mut(|stack| stack.push(*context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    answer("cuCtxPushCurrent_v2", |state| {
        require(
            state.contexts.contains_key(&context),
            INVALID_CONTEXT,
            "the context is not alive",
        )?;
        CURRENT.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(context: &mut Handle) -> Status {
    answer("cuCtxPopCurrent_v2", |_| {
        *context = CURRENT
            .with_borrow_mut(Vec::pop)
            .ok_or(Refusal::Violation(INVALID_CONTEXT, "no context is current"))?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: &mut Handle) -> Status {
    answer("cuCtxGetCurrent", |_| {
        *context = CURRENT.with_borrow(|stack| stack.last().copied().unwrap_or(0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetId(context: Handle, id: &mut u64) -> Status {
    answer("cuCtxGetId", |state| {
        *id = context as u64;
        let is_alive = state.contexts.contains_key(&context);
        require(is_alive, INVALID_CONTEXT, "the context is not alive")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(device: &mut c_int) -> Status {
    in_context("cuCtxGetDevice", |state, context| {
        *device = state.contexts[&context].device;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut c_uint) -> Status {
    answer("cuThreadExchangeStreamCaptureMode", |_| {
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}

/// Exports functions that are recorded and refused, whatever their arguments.
macro_rules! refuse {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> Status {
            record(stringify!($name));
            NOT_SUPPORTED
        }
    )*};
}

// Every other way to make a context, so that an attempt shows in the record.
refuse!(
    cuCtxCreate,
    cuCtxCreate_v3,
    cuCtxCreate_v4,
    cuGreenCtxCreate
);
