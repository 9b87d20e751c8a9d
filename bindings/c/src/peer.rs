//! Handles to peers.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use corelane::Peer;
use corelane_dynamic::on_lane;

use crate::arguments::{c_string, given, hand_out, utf8};
use crate::client::{corelane_lane, enter};
use crate::status::{c_text, corelane_status, guarded};

/// One life of another client's lane, as one lane of this client sees it.
pub struct corelane_peer {
    pub(crate) peer: Peer,
    address: OnceLock<CString>,
    transport: OnceLock<CString>,
}

impl From<Peer> for corelane_peer {
    fn from(peer: Peer) -> Self {
        Self {
            peer,
            address: OnceLock::new(),
            transport: OnceLock::new(),
        }
    }
}

/// The peer at `[namespace:]name[/lane][@host:port]`. Nothing is contacted until it is first used.
/// A lost peer stays lost; ask again for its successor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn corelane_peer_at(
    lane: Option<&corelane_lane>,
    address: *const c_char,
    peer: Option<&mut MaybeUninit<*mut corelane_peer>>,
) -> corelane_status {
    let find = || {
        // SAFETY: the header's contract.
        let address = utf8(given(unsafe { c_string(address) }, "address")?, "address")?;
        Ok(on_lane!(enter(lane)?, |lane| lane.peer(address))?.into())
    };
    guarded(|| hand_out(peer, find))
}

/// A new handle to the same peer, for keeping the one in a completion.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_peer_clone(peer: Option<&corelane_peer>) -> Option<Box<corelane_peer>> {
    peer.map(|it| Box::new(it.peer.clone().into()))
}

/// Frees a handle from `corelane_peer_at` or `corelane_peer_clone`. Its operations carry on.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_peer_free(peer: Option<Box<corelane_peer>>) {
    guarded(|| {
        drop(peer);
        Ok(())
    });
}

/// Whether two handles are known to be the same lane, however their addresses were written.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_peer_equal(
    a: Option<&corelane_peer>,
    b: Option<&corelane_peer>,
) -> bool {
    a.zip(b).is_some_and(|(a, b)| a.peer == b.peer)
}

/// The peer's address, which lives as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_peer_address(peer: Option<&corelane_peer>) -> *const c_char {
    peer.map_or(ptr::null(), |it| {
        let address = it.address.get_or_init(|| c_text(it.peer.address()));
        address.as_ptr()
    })
}

/// The transport, such as "shm", "rc_mlx5" or "tcp"; null before the first use.
#[unsafe(no_mangle)]
pub extern "C" fn corelane_peer_transport(peer: Option<&corelane_peer>) -> *const c_char {
    let known = peer.and_then(|it| Some((it, it.peer.transport()?)));
    known.map_or(ptr::null(), |(it, name)| {
        it.transport.get_or_init(|| c_text(name)).as_ptr()
    })
}
