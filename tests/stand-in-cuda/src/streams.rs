//! Streams, events and capture. Work happens as late as it may: when something waits for it, or asks
//! about an event behind it a second time. `standInStall` queues a kernel that runs until
//! `standInResume`.

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{mem, ptr};

use crate::library::Play;
use crate::state::{CAPTURE_MODE, FOREIGN, Handle, Outcome, Refusal, State, in_context, require};
use crate::{INVALID_VALUE, NOT_PERMITTED, NOT_READY, Status};

const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_IMPLICIT: Status = 906;

pub enum Work {
    Copy {
        target: u64,
        source: u64,
        len: usize,
    },
    Fill {
        target: u64,
        byte: u8,
        len: usize,
    },
    Kernel {
        play: Play,
        blocks: u32,
        argument: Vec<u64>,
    },
    Stall,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Legacy,
    PerThread(ThreadId),
    NonBlocking,
}

pub struct Stream {
    pub context: Handle,
    kind: Kind,
    queued: VecDeque<Work>,
    done: usize,
    is_stalled: bool,
    is_captured: bool,
}

pub struct Event {
    pub context: Handle,
    /// A stream, and how much of its work comes first.
    after: Option<(Handle, usize)>,
    was_asked: bool,
}

impl State {
    /// Refuses a call that would wait for a stalled stream, as freeing memory or loading code does.
    pub fn require_no_stall(&self, context: Handle) -> Outcome {
        let is_stalled = |it: &Stream| it.context == context && it.is_stalled;
        let rule = "it would wait for a kernel that is still running";
        require(!self.streams.values().any(is_stalled), NOT_PERMITTED, rule)
    }

    fn add_stream(&mut self, context: Handle, kind: Kind) -> Handle {
        let (handle, queued) = (self.new_handle(), VecDeque::new());
        let stream = Stream {
            context,
            kind,
            queued,
            done: 0,
            is_stalled: false,
            is_captured: false,
        };
        self.streams.insert(handle, stream);
        handle
    }

    /// The stream that the calling thread means by `stream`, which may name a default one.
    fn resolve(&mut self, context: Handle, stream: Handle) -> Handle {
        let kind = match stream {
            0 | 1 => Kind::Legacy,
            2 => Kind::PerThread(thread::current().id()),
            _ => return stream,
        };
        let mut streams = self.streams.iter();
        match streams.find(|(_, it)| (it.context, it.kind) == (context, kind)) {
            Some((&handle, _)) => handle,
            None => self.add_stream(context, kind),
        }
    }

    fn stream(&mut self, context: Handle, stream: Handle) -> Outcome<&mut Stream> {
        let stream = self.resolve(context, stream);
        self.streams
            .get_mut(&stream)
            .filter(|it| it.context == context)
            .ok_or(FOREIGN)
    }

    /// Whether `stream` is the legacy one, and a stream that it would wait for is being captured.
    fn joins_a_capture(&self, context: Handle, stream: Handle) -> bool {
        let is_it =
            |it: &Stream| it.context == context && it.is_captured && it.kind != Kind::NonBlocking;
        stream <= 1 && self.streams.values().any(is_it)
    }

    fn uncaptured(&mut self, context: Handle, stream: Handle) -> Outcome<&mut Stream> {
        let rule = "it would spoil the graph that is being captured";
        require(
            !self.joins_a_capture(context, stream),
            CAPTURE_IMPLICIT,
            rule,
        )?;
        let stream = self.stream(context, stream)?;
        require(!stream.is_captured, CAPTURE_UNSUPPORTED, rule).map(|()| stream)
    }

    fn event(&mut self, context: Handle, event: Handle) -> Outcome<&mut Event> {
        self.events
            .get_mut(&event)
            .filter(|it| it.context == context)
            .ok_or(FOREIGN)
    }

    pub fn queue(&mut self, context: Handle, stream: Handle, work: Work) -> Outcome {
        if let Work::Copy { target, len, .. } | Work::Fill { target, len, .. } = work {
            self.reach(context, target, len)?;
        }
        if let Work::Copy { source, len, .. } = work {
            self.reach(context, source, len)?;
        }
        self.uncaptured(context, stream)?.queued.push_back(work);
        Ok(())
    }

    /// Carries out a stream's work until `count` items are done, or it stalls.
    fn run(&mut self, stream: Handle, count: usize) -> Outcome {
        while let Some(it) = self.streams.get_mut(&stream)
            && it.done < count
            && let Some(work) = it.queued.pop_front()
        {
            let is_stuck = match work {
                Work::Stall => it.is_stalled,
                Work::Kernel { .. } => self.is_crowded || !crate::has("room"),
                _ => false,
            };
            if is_stuck {
                it.queued.push_front(work);
                return Err(Refusal::Error(NOT_READY));
            }
            it.done += 1;
            let context = it.context;
            let reach = |address, len| self.reach(context, address, len);
            // SAFETY: each range has just been found mapped.
            unsafe {
                match work {
                    Work::Copy {
                        target,
                        source,
                        len,
                    } => ptr::copy(reach(source, len)?, reach(target, len)?, len),
                    Work::Fill { target, byte, len } => reach(target, len)?.write_bytes(byte, len),
                    Work::Kernel {
                        play,
                        blocks,
                        argument,
                    } => play(self, context, blocks, &argument)?,
                    Work::Stall => {}
                }
            }
            self.count(context)?;
        }
        Ok(())
    }
}

fn require_relaxed_capture() -> Outcome {
    const RELAXED: c_uint = 2;
    require(
        CAPTURE_MODE.get() == RELAXED,
        NOT_PERMITTED,
        "it would spoil a graph that another thread is capturing",
    )
}

/// Repeats a call while a stalled stream keeps it from ending.
fn blocking(call: impl Fn() -> Status) -> Status {
    loop {
        match call() {
            NOT_READY => thread::sleep(Duration::from_millis(1)),
            status => return status,
        }
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreateWithPriority(
    stream: &mut Handle,
    flags: c_uint,
    _priority: i32,
) -> Status {
    cuStreamCreate(stream, flags)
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
        *stream = state.add_stream(context, Kind::NonBlocking);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCtx(stream: Handle, owner: &mut Handle) -> Status {
    in_context("cuStreamGetCtx", |state, context| {
        let stream = state.resolve(context, stream);
        *owner = state.streams.get(&stream).ok_or(FOREIGN)?.context;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: Handle) -> Status {
    in_context("cuStreamQuery", |state, context| {
        require_relaxed_capture()?;
        let is_idle = state.uncaptured(context, stream)?.queued.is_empty();
        is_idle.then_some(()).ok_or(Refusal::Error(NOT_READY))
    })
}

/// An application may wait for its default streams in any capture mode.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: Handle) -> Status {
    crate::kernels::finish(stream);
    blocking(|| {
        in_context("cuStreamSynchronize", |state, context| {
            if state.uncaptured(context, stream)?.kind == Kind::NonBlocking {
                require_relaxed_capture()?;
            }
            let stream = state.resolve(context, stream);
            state.run(stream, usize::MAX)
        })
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
pub extern "C" fn cuStreamBeginCapture_v2(stream: Handle, _mode: c_uint) -> Status {
    in_context("cuStreamBeginCapture_v2", |state, context| {
        state.uncaptured(context, stream)?.is_captured = true;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: Handle, _graph: &mut Handle) -> Status {
    in_context("cuStreamEndCapture", |state, context| {
        state.stream(context, stream)?.is_captured = false;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: Handle, status: &mut c_uint) -> Status {
    in_context("cuStreamIsCapturing", |state, context| {
        if state.joins_a_capture(context, stream) {
            return Err(Refusal::Error(CAPTURE_IMPLICIT));
        }
        *status = state.stream(context, stream)?.is_captured.into();
        Ok(())
    })
}

/// Not CUDA's: queues a kernel that holds up the stream until [`standInResume`].
#[unsafe(no_mangle)]
pub extern "C" fn standInStall(stream: Handle) -> Status {
    in_context("standInStall", |state, context| {
        state.stream(context, stream)?.is_stalled = true;
        state.queue(context, stream, Work::Stall)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn standInResume(stream: Handle) -> Status {
    in_context("standInResume", |state, context| {
        state.stream(context, stream)?.is_stalled = false;
        Ok(())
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
        let Stream { queued, done, .. } = state.uncaptured(context, stream)?;
        let count = *done + queued.len();
        let after = Some((state.resolve(context, stream), count));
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
        require_relaxed_capture()?;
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
    blocking(|| await_event("cuEventSynchronize", event, true))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: Handle) -> Status {
    in_context("cuEventDestroy_v2", |state, context| {
        state.event(context, event)?;
        state.events.remove(&event);
        Ok(())
    })
}
