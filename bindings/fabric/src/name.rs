//! An endpoint's address as libfabric passes it around: a Corelane address, padded with zeros.

use std::ffi::CStr;

use crate::abi::fi;
use crate::failure::{Errno, Result, refuse};
use crate::handle::array;

/// The port of a daemon whose `network.listen` names none.
const DAEMON_PORT: u16 = 7471;

/// MPICH needs all names to have one length, of at most `FI_NAME_MAX`.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Name(pub [u8; fi::NAME_MAX]);

impl Name {
    /// As a source, it asks for a name to be made up.
    pub const ANY: Self = Self([0; fi::NAME_MAX]);

    pub fn new(address: &str) -> Result<Self> {
        let mut name = Self::ANY;
        let Some(start) = name.0.get_mut(..address.len()) else {
            let why = format!(
                "the address {address} is longer than libfabric's {} bytes; set network.advertise to \
                 an IP address or a shorter host name",
                fi::NAME_MAX
            );
            return refuse(libc::EINVAL, why);
        };
        start.copy_from_slice(address.as_bytes());
        Ok(name)
    }

    /// The name of the client at `address`, which is `[namespace:]name[@endpoint,...][#host]`. The
    /// namespace is left out, as a job's ranks share it, and so is what else does not fit: the last
    /// endpoints, and then the host's id.
    pub fn of_client(address: &str) -> Result<Self> {
        let (lane, host) = address.split_at(address.find('@').unwrap_or(address.len()));
        let lane = lane.rsplit(':').next().unwrap_or(lane);
        let (mut endpoints, id) = host.split_at(host.find('#').unwrap_or(host.len()));
        let fits = |endpoints: &str| lane.len() + endpoints.len() + id.len() <= fi::NAME_MAX;
        while let Some((first, _)) = endpoints.rsplit_once(',').filter(|_| !fits(endpoints)) {
            endpoints = first;
        }
        Self::new(&[lane, endpoints, if fits(endpoints) { id } else { "" }].concat())
    }

    /// A service is a client's name, and a node is the `host` or `host:port` of its engine.
    pub fn of_service(node: Option<&CStr>, service: Option<&CStr>) -> Result<Self> {
        let Some(service) = service.map(CStr::to_string_lossy) else {
            return Ok(Self::ANY);
        };
        Self::new(&match node.map(CStr::to_string_lossy).as_deref() {
            None | Some("localhost" | "127.0.0.1" | "::1") => service.into(),
            Some(node) if node.parse::<std::net::Ipv6Addr>().is_ok() => {
                format!("{service}@[{node}]:{DAEMON_PORT}")
            }
            Some(node) if node.contains(':') => format!("{service}@{node}"),
            Some(node) => format!("{service}@{node}:{DAEMON_PORT}"),
        })
    }

    /// # Safety
    /// Unless it is null, `start` must point to `len` bytes.
    pub unsafe fn read(start: *const u8, len: usize) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { array(start, len) }.try_into().ok().map(Self)
    }

    /// `None` if it is empty, or not text.
    pub fn address(&self) -> Option<&str> {
        let bytes = self.0.split(|&byte| byte == 0).next()?;
        str::from_utf8(bytes).ok().filter(|it| !it.is_empty())
    }

    /// Copies out what fits in `len` bytes, and sets that to the whole length.
    ///
    /// # Safety
    /// Unless it is null, `into` must have `len` writable bytes.
    pub unsafe fn copy_to(&self, into: *mut u8, len: &mut usize) -> Result {
        let room = std::mem::replace(len, self.0.len());
        if !into.is_null() {
            // SAFETY: the caller's promise.
            unsafe { into.copy_from(self.0.as_ptr(), room.min(*len)) };
        }
        (room >= *len).then_some(()).ok_or(Errno(fi::ETOOSMALL))
    }
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn a_long_address_loses_its_last_endpoints_and_then_its_hosts_id() {
        let name =
            |address: &str| Name::of_client(address).map(|it| it.address().unwrap().to_owned());
        assert_eq!(name("job:0123456789ab").unwrap(), "0123456789ab");
        assert_eq!(
            name("job:0123456789ab@10.0.0.5:40001,10.1.0.5:40001,10.2.0.5:40001#3fa2c41d07be")
                .unwrap(),
            "0123456789ab@10.0.0.5:40001,10.1.0.5:40001#3fa2c41d07be"
        );
        let six = "0123456789ab@[fd00:1111:2222:3333:4444:5555:6666:7777]:40001";
        assert_eq!(
            name(&format!("{six},10.0.0.5:40001#3fa2c41d07be")).unwrap(),
            six
        );
        assert!(name(&format!("0123456789ab@{}:1", "h".repeat(60))).is_err());
    }
}
