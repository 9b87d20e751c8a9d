//! Whose the other end of a loopback connection is. With no key, that is all that vouches for it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

use super::error::Failure;

pub(super) const OTHER_USER: &str = "it is another user's, and with no key an engine talks only to \
    its own user's; set network.key_file to the same key in both";

/// Checks that this user holds the socket that is connected from `theirs` to `ours`.
pub(super) fn check_same_user(ours: SocketAddr, theirs: SocketAddr) -> Result<(), Failure> {
    // A table is read in pieces, and can skip a row when sockets close in between.
    let mut tables = ["tcp", "tcp6"].into_iter().cycle().take(6);
    match tables.find_map(|table| find_owner(table, theirs, ours)) {
        Some(user) if user == rustix::process::geteuid().as_raw() => Ok(()),
        Some(_) => Err(Failure::lasting(OTHER_USER)),
        None => Err(Failure::passing(
            "its socket is not in /proc/net/tcp, so its user is unknown; set network.key_file to \
             the same key in both engines",
        )),
    }
}

fn find_owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let [local, remote] = [local, remote].map(|end| spell(end, table == "tcp6"));
    let wanted = format!(": {local} {remote} ");
    let file = File::open(format!("/proc/thread-self/net/{table}")).ok()?;
    let mut rows = BufReader::new(file).lines().map_while(Result::ok);
    rows.find_map(|row| {
        let fields: Vec<_> = row.split_once(&wanted)?.1.split_whitespace().collect();
        // A socket that no process holds any more has no inode, and is shown as root's.
        let [_, _, _, _, user, _, inode, ..] = fields[..] else {
            return None;
        };
        user.parse().ok().filter(|_| inode != "0")
    })
}

/// As the kernel prints an address: 32-bit words in the host's byte order.
fn spell(address: SocketAddr, as_ipv6: bool) -> String {
    let bytes = match address.ip().to_canonical() {
        IpAddr::V4(ip) if !as_ipv6 => ip.octets().to_vec(),
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = bytes.as_chunks().0.iter();
    let ip: String = words
        .map(|&word| format!("{:08X}", u32::from_ne_bytes(word)))
        .collect();
    format!("{ip}:{:04X}", address.port())
}
