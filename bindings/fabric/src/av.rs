//! Address vectors: tables of names. Inserting one contacts nobody.

use std::collections::BTreeSet;
use std::ffi::{c_char, c_int};
use std::sync::Arc;

use corelane::abi::address::Address;

use crate::abi::{AvAttr, AvFid, Context, Fid, fi, table};
use crate::domain::Domain;
use crate::endpoint::Members;
use crate::failure::{BAD_FLAGS, INVALID, Result, UNSUPPORTED, count, status};
use crate::guarded::Guarded;
use crate::handle::{Class, Handle, Open, Out, array, close, copy_text, publish, text};
use crate::name::Name;

#[repr(C)]
pub struct Av {
    handle: Handle<AvFid>,
    table: Guarded<Table>,
    pub endpoints: Members,
    _domain: Arc<Domain>,
}

impl Class for Av {
    const CLASS: usize = fi::CLASS_AV;
}

#[derive(Default)]
struct Table {
    names: Vec<Name>,
    /// The places whose names have been removed. The lowest is used first.
    vacant: BTreeSet<usize>,
}

impl Av {
    pub fn name(&self, addr: u64) -> Option<Name> {
        let name = self
            .table
            .read(|table| table.names.get(addr as usize).copied());
        name.filter(|name| *name != Name::ANY)
    }

    fn insert(&self, name: Name) -> Result<u64> {
        Address::parse(name.address().ok_or(INVALID)?, "").or(Err(INVALID))?;
        Ok(self.table.write(|Table { names, vacant }| {
            let place = vacant.pop_first().unwrap_or(names.len());
            names.resize(names.len().max(place + 1), Name::ANY);
            names[place] = name;
            place as u64
        }))
    }
}

pub extern "C" fn open(
    domain: Open<Domain>,
    attr: Option<&AvAttr>,
    out: Out<'_, Av>,
    context: Context,
) -> isize {
    publish(out, || {
        let attr = attr.ok_or(INVALID)?;
        // Neither shared between processes, nor asynchronous.
        if !attr.name.is_null() || attr.flags & !fi::SYMMETRIC != 0 {
            return Err(UNSUPPORTED);
        }
        let handle = AvFid {
            fid: Fid {
                fclass: Av::CLASS,
                context,
                ops: table!(Ops { close: close::<Av> }),
            },
            ops: table!(AvOps {
                insert: insert,
                insertsvc: insert_service,
                remove: remove,
                lookup: look_up,
                straddr: describe,
            }),
        };
        Ok(Arc::new(Av {
            handle: handle.into(),
            table: Guarded::new(domain.threading, Table::default()),
            endpoints: Members::new(domain.threading),
            _domain: domain.share(),
        }))
    })
}

unsafe extern "C" fn insert(
    av: Open<Av>,
    names: *const Name,
    len: usize,
    addrs: *mut u64,
    flags: u64,
    errors: *mut c_int,
) -> isize {
    count(|| {
        if flags & !(fi::MORE | fi::SYNC_ERR) != 0 {
            return Err(BAD_FLAGS);
        }
        let mut inserted = 0;
        // SAFETY: libfabric's contract.
        for (index, name) in unsafe { array(names, len) }.iter().enumerate() {
            let addr = av.insert(*name);
            inserted += usize::from(addr.is_ok());
            // SAFETY: by libfabric's contract, each of the two has an item for each name.
            unsafe {
                if !addrs.is_null() {
                    addrs.add(index).write(addr.unwrap_or(fi::ADDR_NOTAVAIL));
                }
                if flags & fi::SYNC_ERR != 0 && !errors.is_null() {
                    errors
                        .add(index)
                        .write(addr.err().map_or(0, |errno| errno.0));
                }
            }
        }
        Ok(inserted)
    })
}

unsafe extern "C" fn insert_service(
    av: Open<Av>,
    node: *const c_char,
    service: *const c_char,
    addr: *mut u64,
    flags: u64,
    error: *mut c_int,
) -> isize {
    // SAFETY: libfabric's contract.
    unsafe {
        let name = Name::of_service(text(node), text(service));
        insert(av, &name.unwrap_or(Name::ANY), 1, addr, flags, error)
    }
}

unsafe extern "C" fn remove(av: Open<Av>, addrs: *const u64, len: usize, flags: u64) -> isize {
    status(|| {
        if flags != 0 {
            return Err(BAD_FLAGS);
        }
        // SAFETY: libfabric's contract.
        unsafe { array(addrs, len) }.iter().try_for_each(|&addr| {
            av.name(addr).ok_or(INVALID)?;
            av.endpoints.for_each(|endpoint| endpoint.forget(addr));
            av.table.write(|table| {
                table.names[addr as usize] = Name::ANY;
                table.vacant.insert(addr as usize);
            });
            Ok(())
        })
    })
}

unsafe extern "C" fn look_up(av: Open<Av>, addr: u64, into: *mut u8, len: &mut usize) -> isize {
    status(|| {
        let name = av.name(addr).ok_or(INVALID)?;
        // SAFETY: libfabric's contract. Here a short buffer is no error.
        let _ = unsafe { name.copy_to(into, len) };
        Ok(())
    })
}

unsafe extern "C" fn describe(
    _: Open<Av>,
    name: &Name,
    into: *mut c_char,
    len: &mut usize,
) -> *const c_char {
    let address = name.address().unwrap_or_default();
    // SAFETY: libfabric's contract.
    unsafe { copy_text(address.as_bytes(), into, *len) };
    *len = address.len() + 1;
    into
}
