//! `Lane`: the operations, from Python's arguments to their posts.

use std::sync::Arc;
use std::time::Duration;

use corelane::{Filter, MAX_IN_PLACE, Op, Stream};
use corelane_dynamic::{AnyLane, on_lane};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{invalid, raise};
use crate::flights::{Flights, Post};
use crate::memory::Memory;
use crate::operation::Operation;
use crate::outcome::Kind;
use crate::package::EXIT;
use crate::peer::Peer;
use crate::place::Place;
use crate::region::{Key, Region};
use crate::stream::{Named, Source, Sources};
use crate::transfer::Transfer;

/// Seconds, as Python gives them. Infinity means no deadline.
pub fn duration(seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(invalid(format!("a timeout cannot be {seconds} seconds")))
}

/// When an operation may start, and by when it must end.
#[derive(Clone, Copy)]
struct Timing {
    stream: Stream,
    timeout: Duration,
}

/// The source of an argument that may be a region.
fn source_of<'a>(object: &'a Bound<'_, PyAny>) -> Option<&'a Source> {
    object.cast::<Region>().ok()?.get().source.as_ref()
}

fn filter(peer: Option<&Peer>, tag: Option<u64>, mask: Option<u64>) -> Filter<'_> {
    let filter = tag.map_or(Filter::any(), |tag| Filter::masked(tag, mask.unwrap_or(!0)));
    peer.map_or(filter, |peer| filter.from(&peer.0))
}

/// Where operations are posted and messages arrive. A client is one, and can open more.
///
/// Once the client has GPU memory, each operation starts after the work that is on its `stream` at
/// the post. That is the current stream of PyTorch or CuPy by default, and none if False.
#[pyclass(module = "corelane", frozen, subclass, weakref)]
pub struct Lane {
    pub flights: Py<Flights>,
    pub sources: Arc<Sources>,
    /// The deadline of operations that set none.
    pub timeout: Duration,
    /// "single", "serialized" or "multi".
    #[pyo3(get)]
    thread_mode: String,
}

impl Lane {
    pub fn new(
        py: Python<'_>,
        lane: AnyLane,
        sources: Arc<Sources>,
        timeout: Duration,
    ) -> PyResult<Self> {
        let thread_mode = lane.level().to_string();
        let flights = Py::new(py, Flights::new(lane)?)?;
        EXIT.get(py)?.call_method1("close_at_exit", (&flights,))?;
        Ok(Self {
            flights,
            sources,
            timeout,
            thread_mode,
        })
    }

    fn timing(
        &self,
        py: Python<'_>,
        source: Option<&Source>,
        stream: Option<Named>,
        timeout: Option<f64>,
    ) -> PyResult<Timing> {
        Ok(Timing {
            stream: self.sources.choose(py, stream, source)?,
            timeout: timeout.map_or(Ok(self.timeout), duration)?,
        })
    }

    /// Posts what `describe` makes, and holds `place` until it has ended.
    fn post<'a>(
        &self,
        py: Python<'_>,
        post: Post<'_>,
        Timing { stream, timeout }: Timing,
        place: Option<&Place>,
        describe: impl Fn() -> Op<'a>,
    ) -> PyResult<Py<Operation>> {
        let memory = place.and_then(Place::memory);
        let (post, flights) = (Post { memory, ..post }, self.flights.get());
        let posted = flights.post(py, &post, timeout, || describe().stream(stream))?;
        let into = place.filter(|_| post.kind == Kind::Recv).cloned();
        Operation::new(self.flights.bind(py), posted, into)
    }

    fn transfer(
        &self,
        py: Python<'_>,
        (kind, peer): (Kind, &Peer),
        transfer: &Transfer<'_>,
        notify: Option<(u64, Bound<'_, PyAny>)>,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let source = transfer.on_gpu.as_ref().and_then(|it| source_of(it));
        let timing = self.timing(py, source, stream, timeout)?;
        let notice = match &notify {
            Some((tag, data)) => Some((*tag, Memory::on_host(data)?)),
            None => None,
        };
        let (parts, (moves, lists)) = (transfer.parts(), transfer.sizes());
        let post = Post {
            moves,
            keeps: lists.saturating_add(notice.as_ref().map_or(0, |it| it.1.len)),
            ..peer.post(kind)
        };
        self.post(py, post, timing, None, || {
            let op = match kind {
                Kind::Read => Op::read_many(&peer.0, &parts),
                _ => Op::write_many(&peer.0, &parts),
            };
            match &notice {
                Some((tag, data)) => op.notify(*tag, data.view()),
                None => op,
            }
        })
    }
}

#[pymethods]
#[allow(clippy::too_many_arguments)]
impl Lane {
    /// What a peer passes to `peer` to reach this lane.
    #[getter]
    fn address(&self, py: Python<'_>) -> PyResult<String> {
        let flights = self.flights.get();
        flights.with(py, |turn| Ok(on_lane!(turn, |lane| lane.address())))
    }

    /// The peer at `[namespace:]name[/lane][@host:port]`. Nothing is contacted until it is first
    /// used. A lost peer stays lost; ask again for its successor.
    fn peer(&self, py: Python<'_>, address: &str) -> PyResult<Peer> {
        self.flights.get().with(py, |turn| {
            on_lane!(turn, |lane| lane.peer(address))
                .map(Peer)
                .map_err(raise)
        })
    }

    /// Sends bytes, an array, a tensor or a region. Leave it unchanged until the operation ends.
    #[pyo3(signature = (peer, data, *, tag = 0, timeout = None, stream = None))]
    fn send(
        &self,
        peer: &Peer,
        data: &Bound<'_, PyAny>,
        tag: u64,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let (py, place) = (data.py(), Place::of(data, false)?);
        let timing = self.timing(py, source_of(data), stream, timeout)?;
        if let Some(small) = place.memory().filter(|it| it.len <= MAX_IN_PLACE) {
            let copied = || Op::send(&peer.0, tag, small.view());
            let post = Post {
                keeps: small.len,
                ..peer.post(Kind::Send)
            };
            return self.post(py, post, timing, None, copied);
        }
        self.post(py, peer.post(Kind::Send), timing, Some(&place), || {
            // SAFETY: the operation holds the memory.
            Op::send_buffer(&peer.0, tag, unsafe { place.buffer() })
        })
    }

    /// Receives the first message or notification from `peer` whose tag equals `tag` in the bits of
    /// `mask`. None means any. Its bytes go `into` the given memory, or else into the message.
    #[pyo3(signature = (peer = None, *, tag = None, mask = None, into = None, timeout = None, stream = None))]
    fn recv(
        &self,
        py: Python<'_>,
        peer: Option<&Peer>,
        tag: Option<u64>,
        mask: Option<u64>,
        into: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        // No kernel can be using bytes that do not exist yet.
        let stream = stream.or(into.is_none().then_some(Named(Stream::Unordered)));
        let timing = self.timing(py, into.and_then(source_of), stream, timeout)?;
        let filter = filter(peer, tag, mask);
        let post = Post::new(Kind::Recv, None);
        let Some(place) = into.map(|into| Place::of(into, true)).transpose()? else {
            let growing = || Op::recv(filter, Vec::new());
            return self.post(py, post, timing, None, growing);
        };
        self.post(py, post, timing, Some(&place), || {
            // SAFETY: the operation holds the memory.
            Op::recv(filter, unsafe { place.buffer() })
        })
    }

    /// Throws away the message that `recv` would take, now or when it comes. It is for a reply that
    /// nobody waits for any more, and nothing is logged if none comes.
    #[pyo3(signature = (peer = None, *, tag = None, mask = None, timeout = None))]
    fn discard(
        &self,
        py: Python<'_>,
        peer: Option<&Peer>,
        tag: Option<u64>,
        mask: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Py<Operation>> {
        let timing = self.timing(py, None, Some(Named(Stream::Unordered)), timeout)?;
        let discard = || Op::discard(filter(peer, tag, mask));
        self.post(py, Post::new(Kind::Discard, None), timing, None, discard)
    }

    /// Copies `pages`, or else all, of the peer's region into `local`. `notify` is a tag and bytes
    /// that the peer receives after the data has moved.
    ///
    /// With lists of regions and keys, it is one operation over each pair. `pages` is then one page
    /// list for them all, or a list with one for each.
    #[pyo3(signature = (peer, local, key, pages = None, *, notify = None, timeout = None, stream = None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        peer: &Peer,
        local: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        pages: Option<&Bound<'py, PyAny>>,
        notify: Option<(u64, Bound<'py, PyAny>)>,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let transfer = Transfer::new(local, key, pages, true)?;
        self.transfer(py, (Kind::Read, peer), &transfer, notify, timeout, stream)
    }

    /// As `read`, from `local` into the peer's region.
    #[pyo3(signature = (peer, local, key, pages = None, *, notify = None, timeout = None, stream = None))]
    fn write<'py>(
        &self,
        py: Python<'py>,
        peer: &Peer,
        local: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        pages: Option<&Bound<'py, PyAny>>,
        notify: Option<(u64, Bound<'py, PyAny>)>,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let transfer = Transfer::new(local, key, pages, false)?;
        self.transfer(py, (Kind::Write, peer), &transfer, notify, timeout, stream)
    }

    /// Adds to the unsigned 64-bit word at `offset` in the peer's region, and gives its old value.
    #[pyo3(signature = (peer, key, offset, addend, *, timeout = None, stream = None))]
    fn fetch_add(
        &self,
        py: Python<'_>,
        peer: &Peer,
        key: &Key,
        offset: u64,
        addend: i128,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        if !(i64::MIN.into()..=u64::MAX.into()).contains(&addend) {
            return Err(invalid(format!("the addend {addend} does not fit 64 bits")));
        }
        let timing = self.timing(py, None, stream, timeout)?;
        // The sum wraps, so a negative addend subtracts.
        let add = || Op::fetch_add(&peer.0, &key.0, offset, addend as u64);
        self.post(py, peer.post(Kind::Atomic), timing, None, add)
    }

    /// Stores `new` in that word if it equals `expected`, and gives its old value.
    #[pyo3(signature = (peer, key, offset, expected, new, *, timeout = None, stream = None))]
    fn compare_swap(
        &self,
        py: Python<'_>,
        peer: &Peer,
        key: &Key,
        offset: u64,
        expected: u64,
        new: u64,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let timing = self.timing(py, None, stream, timeout)?;
        let swap = || Op::compare_swap(&peer.0, &key.0, offset, expected, new);
        self.post(py, peer.post(Kind::Atomic), timing, None, swap)
    }

    /// Ends after the earlier reads, writes and atomics on `peer`, and holds back later ones.
    #[pyo3(signature = (peer, *, timeout = None, stream = None))]
    fn flush(
        &self,
        py: Python<'_>,
        peer: &Peer,
        timeout: Option<f64>,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let timing = self.timing(py, None, stream, timeout)?;
        self.post(py, peer.post(Kind::Flush), timing, None, || {
            Op::flush(&peer.0)
        })
    }

    /// Ends after the work that is now on `stream`, by default the current one of a GPU's `region`.
    fn _follow(
        &self,
        py: Python<'_>,
        region: &Region,
        stream: Option<Named>,
    ) -> PyResult<Py<Operation>> {
        let timing = self.timing(py, region.source.as_ref(), stream, Some(f64::INFINITY))?;
        // Only a named stream holds back an operation that has no memory.
        let stream = match timing.stream {
            Stream::Default => Stream::Cuda(1),
            named => named,
        };
        let post = Post::new(Kind::Flush, None);
        self.post(py, post, Timing { stream, ..timing }, None, Op::nop)
    }

    #[getter]
    fn _timeout(&self) -> f64 {
        self.timeout.as_secs_f64()
    }

    /// Has `callback` called when the lane closes, in whatever way.
    fn _at_close(&self, callback: Py<PyAny>) {
        self.flights.get().call_at_close(callback);
    }

    /// Closes the lane, from any thread, and abandons its operations. A client detaches when all its
    /// lanes are closed.
    fn close(&self, py: Python<'_>) {
        self.flights.get().close(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<'_, PyTuple>) {
        self.close(_details.py());
    }
}
