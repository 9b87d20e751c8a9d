//! The regions, keys and page lists of a read or a write, from Python's arguments.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;

use corelane::{Part, Piece};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::invalid;
use crate::memory::copy_pages;
use crate::package::PAGES;
use crate::region::{Key, Region};

/// A page list of `count` pieces of `nbytes`. The first lies at `local` here and at `remote` at the
/// peer, and each further one a stride later. A stride is `nbytes` by default.
#[pyclass(module = "corelane", frozen)]
pub struct Strided {
    pages: corelane::Strided,
    bytes: u64,
    count: usize,
}

#[pymethods]
impl Strided {
    #[new]
    #[pyo3(signature = (local, remote, nbytes, count, *, local_stride = None, remote_stride = None))]
    fn new(
        local: u64,
        remote: u64,
        nbytes: u64,
        count: usize,
        local_stride: Option<u64>,
        remote_stride: Option<u64>,
    ) -> PyResult<Self> {
        if nbytes == 0 {
            return Err(invalid("a piece of a strided list cannot have 0 bytes"));
        }
        let first = Piece {
            local,
            remote,
            len: nbytes,
        };
        let [here, there] = [local_stride, remote_stride].map(|it| it.unwrap_or(nbytes));
        Ok(Self {
            pages: corelane::Strided::new(first, count, here, there),
            bytes: nbytes.saturating_mul(count as u64),
            count,
        })
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.pages)
    }
}

#[derive(Clone)]
enum Form {
    /// Where the list lies among the transfer's pieces.
    Listed(Range<usize>),
    Strided(corelane::Strided),
}

#[derive(Clone)]
struct List {
    form: Form,
    bytes: u64,
    count: usize,
}

/// A copy of the arguments, which no other thread can change.
pub struct Transfer<'py> {
    /// The first local region that is a GPU's, whose framework knows the current stream.
    pub on_gpu: Option<Bound<'py, Region>>,
    pairs: Vec<(corelane::Region, corelane::Key, List)>,
    pieces: Vec<Piece>,
}

thread_local!(static SPARE: Cell<Vec<Piece>> = const { Cell::new(Vec::new()) });

/// One of `T`, or a sequence of them.
fn each<'py, T: pyo3::PyClass>(given: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, T>>> {
    match given.cast::<T>() {
        Ok(one) => Ok(vec![one.clone()]),
        Err(_) => given.try_iter()?.map(|it| Ok(it?.cast_into()?)).collect(),
    }
}

impl<'py> Transfer<'py> {
    pub fn new(
        local: &Bound<'py, PyAny>,
        key: &Bound<'py, PyAny>,
        pages: Option<&Bound<'py, PyAny>>,
        is_read: bool,
    ) -> PyResult<Self> {
        let (regions, keys) = (each::<Region>(local)?, each::<Key>(key)?);
        let lists: Option<Vec<Bound<'_, PyAny>>> = match pages {
            Some(pages) if !local.is_instance_of::<Region>() => {
                let (py, module) = (pages.py(), PAGES.get(pages.py())?);
                module
                    .call_method1(intern!(py, "one_for_each"), (pages,))?
                    .extract()?
            }
            _ => None,
        };
        let counts = [
            ("keys", Some(keys.len())),
            ("page lists", lists.as_ref().map(Vec::len)),
        ];
        for (what, count) in counts {
            if let Some(count) = count.filter(|&it| it != regions.len()) {
                return Err(invalid(format!(
                    "there are {} regions, but {count} {what}",
                    regions.len()
                )));
            }
        }
        let mut this = Self {
            on_gpu: regions.iter().find(|it| it.get().source.is_some()).cloned(),
            pairs: Vec::with_capacity(regions.len()),
            pieces: SPARE.take(),
        };
        let shared = pages.filter(|_| lists.is_none());
        let shared = shared.map(|pages| this.add_list(pages)).transpose()?;
        for (at, (region, key)) in regions.iter().zip(&keys).enumerate() {
            let (region, key) = (region.get().for_operation(is_read)?, key.get().0);
            let own = lists
                .as_ref()
                .map(|lists| &lists[at])
                .filter(|it| !it.is_none());
            let list = match (own, &shared) {
                (Some(own), _) => this.add_list(own)?,
                (None, Some(shared)) => shared.clone(),
                (None, None) => this.add_whole(region.len() as u64, key.region_len())?,
            };
            this.pairs.push((region, key, list));
        }
        Ok(this)
    }

    fn add_list(&mut self, pages: &Bound<'_, PyAny>) -> PyResult<List> {
        if let Ok(strided) = pages.cast::<Strided>() {
            let &Strided {
                pages,
                bytes,
                count,
            } = strided.get();
            return Ok(List {
                form: Form::Strided(pages),
                bytes,
                count,
            });
        }
        let start = self.pieces.len();
        copy_pages(pages, &mut self.pieces)?;
        Ok(self.listed_from(start))
    }

    fn add_whole(&mut self, here: u64, there: u64) -> PyResult<List> {
        if here != there {
            return Err(invalid(format!(
                "the local region has {here} bytes and the peer's {there}; give pages to copy a part"
            )));
        }
        self.pieces.push(Piece {
            len: here,
            ..Piece::default()
        });
        Ok(self.listed_from(self.pieces.len() - 1))
    }

    fn listed_from(&self, start: usize) -> List {
        let pieces = &self.pieces[start..];
        List {
            form: Form::Listed(start..self.pieces.len()),
            bytes: pieces.iter().fold(0, |sum, it| sum.wrapping_add(it.len)),
            count: pieces.len(),
        }
    }

    /// The bytes to move, and those of the page lists when they are spelled out.
    pub fn sizes(&self) -> (u64, usize) {
        let add = |(bytes, lists): (u64, usize), (.., list): &(_, _, List)| {
            let spelled = list.count.saturating_mul(size_of::<Piece>());
            (
                bytes.saturating_add(list.bytes),
                lists.saturating_add(spelled),
            )
        };
        self.pairs.iter().fold((0, 0), add)
    }

    pub fn parts(&self) -> Vec<Part<'_>> {
        let parts = self
            .pairs
            .iter()
            .map(|(region, key, list)| match &list.form {
                Form::Listed(range) => Part::new(region, key, &self.pieces[range.clone()]),
                Form::Strided(strided) => Part::new(region, key, *strided),
            });
        parts.collect()
    }
}

impl Drop for Transfer<'_> {
    fn drop(&mut self) {
        self.pieces.clear();
        self.pieces.shrink_to(1 << 16);
        SPARE.set(std::mem::take(&mut self.pieces));
    }
}
