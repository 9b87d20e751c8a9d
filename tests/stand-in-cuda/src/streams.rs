//! Streams, events and copies. A copy happens as late as it may: when something waits for it, or
//! asks about it a second time.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint};
use std::{mem, ptr, slice};

use crate::state::{CAPTURE_MODE, FOREIGN, Handle, Outcome, Refusal, State, in_context, require};
use crate::{INVALID_VALUE, NOT_PERMITTED, NOT_READY, Status};

enum Source {
    At(u64),
    Byte(u8),
}

struct Work {
    target: u64,
    source: Source,
    len: usize,
}

pub struct Stream {
    pub context: Handle,
    queued: VecDeque<Work>,
    done: usize,
}

pub struct Event {
    pub context: Handle,
    /// A stream, and how much of its work comes first.
    after: Option<(Handle, usize)>,
    was_asked: bool,
}

impl State {
    fn stream(&mut self, context: Handle, stream: Handle) -> Outcome<&mut Stream> {
        self.streams
            .get_mut(&stream)
            .filter(|it| it.context == context)
            .ok_or(FOREIGN)
    }

    fn event(&mut self, context: Handle, event: Handle) -> Outcome<&mut Event> {
        self.events
            .get_mut(&event)
            .filter(|it| it.context == context)
            .ok_or(FOREIGN)
    }

    fn queue(&mut self, context: Handle, stream: Handle, work: Work) -> Outcome {
        self.reach(context, work.target, work.len)?;
        if let Source::At(source) = work.source {
            self.reach(context, source, work.len)?;
        }
        self.stream(context, stream)?.queued.push_back(work);
        Ok(())
    }

    /// Carries out a stream's work until `count` items are done.
    fn run(&mut self, stream: Handle, count: usize) -> Outcome {
        const RELAXED: c_uint = 2;
        require(
            CAPTURE_MODE.get() == RELAXED,
            NOT_PERMITTED,
            "it would spoil a graph that another thread is capturing",
        )?;
        while let Some(Stream {
            context,
            queued,
            done,
        }) = self.streams.get_mut(&stream)
            && *done < count
            && let Some(Work {
                target,
                source,
                len,
            }) = queued.pop_front()
        {
            *done += 1;
            let context = *context;
            let target = self.reach(context, target, len)?;
            // SAFETY: both ranges have just been found mapped.
            unsafe {
                match source {
                    Source::At(source) => ptr::copy(self.reach(context, source, len)?, target, len),
                    Source::Byte(byte) => target.write_bytes(byte, len),
                }
            }
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: &mut Handle, flags: c_uint) -> Status {
    const NON_BLOCKING: c_uint = 1;
    in_context("cuStreamCreate", |state, context| {
        require(
            flags == NON_BLOCKING,
            INVALID_VALUE,
            "the stream would wait for the application's kernels",
        )?;
        *stream = state.new_handle();
        state.streams.insert(
            *stream,
            Stream {
                context,
                queued: VecDeque::new(),
                done: 0,
            },
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    crate::kernels::finish(stream);
    in_context("cuStreamSynchronize", |state, context| {
        state.stream(context, stream)?;
        state.run(stream, usize::MAX)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: Handle) -> Status {
    in_context("cuStreamDestroy_v2", |state, context| {
        let is_idle = state.stream(context, stream)?.queued.is_empty();
        state.streams.remove(&stream);
        require(is_idle, INVALID_VALUE, "nothing waited for its copies")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: &mut Handle, _flags: c_uint) -> Status {
    in_context("cuEventCreate", |state, context| {
        *event = state.new_handle();
        state.events.insert(
            *event,
            Event {
                context,
                after: None,
                was_asked: false,
            },
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> Status {
    in_context("cuEventRecord", |state, context| {
        let Stream { queued, done, .. } = state.stream(context, stream)?;
        let after = Some((stream, *done + queued.len()));
        *state.event(context, event)? = Event {
            context,
            after,
            was_asked: false,
        };
        Ok(())
    })
}

fn await_event(call: &str, event: Handle, waits: bool) -> Status {
    in_context(call, |state, context| {
        let event = state.event(context, event)?;
        match (
            event.after,
            mem::replace(&mut event.was_asked, true) || waits,
        ) {
            (None, _) => Ok(()),
            (Some(_), false) => Err(Refusal::Error(NOT_READY)),
            (Some((stream, count)), true) => state.run(stream, count),
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: Handle) -> Status {
    await_event("cuEventQuery", event, false)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: Handle) -> Status {
    await_event("cuEventSynchronize", event, true)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    in_context("cuEventDestroy_v2", |state, context| {
        state.event(context, event)?;
        state.events.remove(&event);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(target: u64, byte: u8, len: usize, stream: Handle) -> Status {
    in_context("cuMemsetD8Async", |state, context| {
        state.queue(
            context,
            stream,
            Work {
                target,
                source: Source::Byte(byte),
                len,
            },
        )
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyAsync(target: u64, source: u64, len: usize, stream: Handle) -> Status {
    in_context("cuMemcpyAsync", |state, context| {
        state.queue(
            context,
            stream,
            Work {
                target,
                source: Source::At(source),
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
                Work {
                    target: targets[index],
                    source: Source::At(sources[index]),
                    len: lens[index],
                },
            )
        })
    })
}
