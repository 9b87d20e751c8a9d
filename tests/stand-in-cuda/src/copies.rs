//! The calls that queue copies and fills.

use std::ffi::{c_int, c_uint};
use std::slice;

use crate::state::{Handle, in_context, require};
use crate::streams::Work;
use crate::{INVALID_VALUE, Status};

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(target: u64, byte: u8, len: usize, stream: Handle) -> Status {
    in_context("cuMemsetD8Async", |state, context| {
        state.queue(context, stream, Work::Fill { target, byte, len })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyAsync(target: u64, source: u64, len: usize, stream: Handle) -> Status {
    in_context("cuMemcpyAsync", |state, context| {
        state.queue(
            context,
            stream,
            Work::Copy {
                target,
                source,
                len,
            },
        )
    })
}

#[repr(C)]
pub struct CopyAttributes {
    source_order: c_int,
    hints: [c_int; 4],
    flags: c_uint,
}

/// Takes one set of attributes only. A batch has no order, so this one runs backwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyBatchAsync(
    targets: *const u64,
    sources: *const u64,
    lens: *const usize,
    count: usize,
    attributes: &CopyAttributes,
    first: &usize,
    attribute_count: usize,
    failed: &mut usize,
    stream: Handle,
) -> Status {
    // SAFETY: the caller gives three lists of `count` items.
    let (targets, sources, lens) = unsafe {
        (
            slice::from_raw_parts(targets, count),
            slice::from_raw_parts(sources, count),
            slice::from_raw_parts(lens, count),
        )
    };
    in_context("cuMemcpyBatchAsync", |state, context| {
        require(
            count <= 8192,
            INVALID_VALUE,
            "real drivers have crashed on a batch of 51,828",
        )?;
        let is_described = count > 0
            && attribute_count == 1
            && *first == 0
            && (1..=3).contains(&attributes.source_order);
        require(
            is_described,
            INVALID_VALUE,
            "each copy needs attributes with an access order",
        )?;
        (0..count).rev().try_for_each(|index| {
            *failed = index;
            require(lens[index] > 0, INVALID_VALUE, "a copy is empty")?;
            state.queue(
                context,
                stream,
                Work::Copy {
                    target: targets[index],
                    source: sources[index],
                    len: lens[index],
                },
            )
        })
    })
}
