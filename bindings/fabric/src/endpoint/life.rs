//! Opening, binding, enabling and closing an endpoint, and its options.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::jobs::{Job, State};
use super::message_calls::{MESSAGES, TAGGED};
use super::one_sided::LISTENERS;
use super::one_sided_calls::{ATOMICS, RMA};
use super::{Client, EVENTS, Endpoint, INLINE, Members, Side, place_of};
use crate::abi::{Context, EndpointFid, Fid, Info, fi, table};
use crate::av::Av;
use crate::counter::Counter;
use crate::cq::Cq;
use crate::domain::Domain;
use crate::eq::Eq;
use crate::failure::{BAD_FLAGS, Errno, INVALID, Result, UNSUPPORTED, status};
use crate::guarded::Guarded;
use crate::handle::{Class, Open, Out, publish};
use crate::info::{Description, RX_FLAGS, TX_FLAGS};
use crate::name::Name;
use crate::waiting::{WaitObject, pace};

/// How long a close waits for small messages that have not left.
const DRAIN: Duration = Duration::from_secs(15);
const NO_OPTION: Errno = Errno(libc::ENOPROTOOPT);

pub unsafe extern "C" fn open(
    domain: Open<Domain>,
    info: Option<&Info>,
    out: Out<'_, Endpoint>,
    context: Context,
) -> isize {
    publish(out, || {
        // SAFETY: libfabric's contract.
        let asked = unsafe { Description::of(Some(info.ok_or(INVALID)?)) };
        let [_, own_key] = asked.keys();
        let key = if own_key.is_empty() {
            &domain.auth_key
        } else {
            own_key
        };
        let handle = EndpointFid {
            fid: Fid {
                fclass: Endpoint::CLASS,
                context,
                ops: table!(Ops {
                    close: close,
                    bind: bind,
                    control: control
                }),
            },
            ops: table!(EndpointOps {
                cancel: cancel,
                getopt: get_option,
                setopt: set_option
            }),
            cm: table!(CmOps { getname: get_name }),
            msg: MESSAGES,
            rma: RMA,
            tagged: TAGGED,
            atomic: ATOMICS,
            collective: 0,
        };
        let side = |flags: u64| Side {
            flags: flags.into(),
            cq: OnceLock::new(),
            is_selective: false.into(),
        };
        let endpoint = Arc::new(Endpoint {
            handle: handle.into(),
            client: Client::attach(domain.threading, asked.source().unwrap_or(Name::ANY), key)?,
            state: Guarded::new(domain.threading, State::default()),
            peers: Guarded::new(domain.threading, Vec::new()),
            caps: asked.info.caps,
            tx: side(asked.tx.op_flags & TX_FLAGS),
            rx: side(asked.rx.op_flags & RX_FLAGS),
            av: OnceLock::new(),
            counters: Default::default(),
            is_enabled: false.into(),
            least_multi_receive: INLINE.into(),
            domain: domain.share(),
        });
        domain.endpoints.add(Arc::clone(&endpoint));
        Ok(endpoint)
    })
}

extern "C" fn bind(endpoint: Open<Endpoint>, other: Open<Fid>, flags: u64) -> isize {
    let join = |members: &Members, wait: Option<&WaitObject>| -> Result {
        if members.add(endpoint.share()) {
            wait.map_or(Ok(()), |wait| endpoint.client.wake(wait))?;
        }
        Ok(())
    };
    status(|| {
        if endpoint.is_enabled.load(Relaxed) {
            return Err(Errno(fi::EOPBADSTATE));
        }
        if let Some(av) = other.cast::<Av>() {
            endpoint.av.set(av.share()).or(Err(INVALID))?;
            return join(&av.endpoints, None);
        }
        if let Some(cq) = other.cast::<Cq>() {
            let directions = [fi::SEND, fi::RECV]
                .into_iter()
                .filter(|it| flags & it != 0);
            for side in directions.map(|direction| endpoint.side(direction)) {
                side.cq.set(cq.share()).or(Err(INVALID))?;
                side.is_selective
                    .store(flags & fi::SELECTIVE_COMPLETION != 0, Relaxed);
                join(&cq.endpoints, cq.wait.as_ref())?;
            }
            return Ok(());
        }
        if let Some(counter) = other.cast::<Counter>() {
            for event in (0..64)
                .map(|bit| 1 << bit)
                .filter(|it| flags & EVENTS & it != 0)
            {
                endpoint.counters[place_of(event)]
                    .set(counter.share())
                    .or(Err(INVALID))?;
                join(&counter.endpoints, counter.wait.as_ref())?;
            }
            return Ok(());
        }
        other.cast::<Eq>().map(drop).ok_or(INVALID)
    })
}

impl Endpoint {
    fn enable(&self) -> Result {
        self.av.get().ok_or(Errno(fi::ENOAV))?;
        let can_progress = self.tx.cq.get().or(self.rx.cq.get()).is_some()
            || self.counters.iter().any(|it| it.get().is_some());
        if !can_progress {
            return Err(Errno(fi::ENOCQ));
        }
        if !self.is_enabled.swap(true, Relaxed) && self.caps & (fi::RMA | fi::ATOMIC) != 0 {
            self.state.write(|state| {
                state.listeners_due = LISTENERS;
                self.post_backlog(state);
            });
        }
        Ok(())
    }

    /// Waits until injected messages and replies have left, as nothing tells the application of that.
    fn drain(&self) {
        let began = Instant::now();
        let is_unsent = |job: &Job| matches!(job, Job::Transfer(it) if it.is_unsent());
        let has_unsent =
            |state: &State| state.jobs.iter().any(is_unsent) || !state.deferred.is_empty();
        while self.state.read(has_unsent) {
            if began.elapsed() > DRAIN {
                return tracing::warn!(
                    "{} closes with messages that their peers have not taken",
                    self.client
                );
            }
            self.progress();
            pace(false);
        }
    }
}

unsafe extern "C" fn control(endpoint: Open<Endpoint>, command: c_int, flags: *mut u64) -> isize {
    status(|| match command {
        fi::ENABLE => endpoint.enable(),
        fi::GETOPSFLAG | fi::SETOPSFLAG => {
            // SAFETY: libfabric's contract.
            let flags = unsafe { flags.as_mut() }.ok_or(INVALID)?;
            let (direction, allowed) = match *flags & (fi::SEND | fi::RECV) {
                fi::SEND => (fi::SEND, TX_FLAGS),
                fi::RECV => (fi::RECV, RX_FLAGS),
                _ => return Err(INVALID),
            };
            let (defaults, wanted) = (&endpoint.side(direction).flags, *flags & !direction);
            match command {
                fi::GETOPSFLAG => *flags = defaults.load(Relaxed),
                _ if wanted & !allowed != 0 => return Err(BAD_FLAGS),
                _ => defaults.store(wanted, Relaxed),
            }
            Ok(())
        }
        _ => Err(UNSUPPORTED),
    })
}

/// Work in flight is dropped, with no completion.
extern "C" fn close(endpoint: Open<Endpoint>) -> isize {
    let endpoint = endpoint.take();
    if endpoint.client.is_forked() {
        // Its threads are the parent's.
        std::mem::forget(endpoint);
        return 0;
    }
    endpoint.drain();
    let queues = [&endpoint.tx, &endpoint.rx]
        .into_iter()
        .filter_map(|side| side.cq.get());
    let counters = endpoint.counters.iter().filter_map(OnceLock::get);
    (queues.map(|cq| &cq.endpoints))
        .chain(counters.map(|counter| &counter.endpoints))
        .chain(endpoint.av.get().map(|av| &av.endpoints))
        .chain([&endpoint.domain.endpoints])
        .for_each(|members| members.remove(&endpoint));
    0
}

extern "C" fn cancel(endpoint: Open<Endpoint>, context: Context) -> isize {
    status(|| endpoint.cancel(context))
}

unsafe extern "C" fn get_name(endpoint: Open<Endpoint>, into: *mut u8, len: &mut usize) -> isize {
    // SAFETY: libfabric's contract.
    status(|| unsafe { endpoint.client.name.copy_to(into, len) })
}

unsafe extern "C" fn get_option(
    endpoint: Open<Endpoint>,
    level: c_int,
    name: c_int,
    into: *mut usize,
    len: &mut usize,
) -> isize {
    status(|| {
        if (level, name) != (fi::OPT_ENDPOINT, fi::OPT_MIN_MULTI_RECV) {
            return Err(NO_OPTION);
        }
        if std::mem::replace(len, size_of::<usize>()) < size_of::<usize>() {
            return Err(Errno(fi::ETOOSMALL));
        }
        // SAFETY: libfabric's contract; the length was just checked.
        unsafe { into.write_unaligned(endpoint.least_multi_receive.load(Relaxed)) };
        Ok(())
    })
}

unsafe extern "C" fn set_option(
    endpoint: Open<Endpoint>,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> isize {
    // SAFETY: by libfabric's contract there are `len` bytes.
    let bytes = unsafe { crate::handle::array(value.cast::<u8>(), len) };
    let agrees = |is_so: bool| is_so.then_some(()).ok_or(Errno(libc::EOPNOTSUPP));
    status(|| match (level == fi::OPT_ENDPOINT).then_some(name) {
        Some(fi::OPT_MIN_MULTI_RECV) => {
            let least = usize::from_ne_bytes(bytes.try_into().or(Err(INVALID))?);
            endpoint.least_multi_receive.store(least, Relaxed);
            Ok(())
        }
        // The library chooses how a GPU's bytes move, and may stage them.
        Some(fi::OPT_FI_HMEM_P2P) => {
            let choice = c_int::from_ne_bytes(bytes.try_into().or(Err(INVALID))?);
            agrees(matches!(
                choice,
                fi::HMEM_P2P_ENABLED | fi::HMEM_P2P_PREFERRED
            ))
        }
        Some(fi::OPT_CUDA_API_PERMITTED) => agrees(bytes != [0] || !endpoint.domain.has_gpus),
        Some(fi::OPT_SHARED_MEMORY_PERMITTED) => agrees(bytes != [0]),
        _ => Err(NO_OPTION),
    })
}
