//! What the kernel knows of a wire's socket, for any thread to read.

use std::net::{IpAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Weak;
use std::time::Duration;

use corelane::abi::fork::CloseOnFork;
use zerocopy::{FromBytes, FromZeros};

/// It does not keep the socket open.
#[derive(Clone, Debug)]
pub struct Gauge(pub(super) Weak<CloseOnFork<TcpStream>>);

/// The sending side of a socket. The counts are since it was opened.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    /// The local address.
    pub address: IpAddr,
    /// Smoothed, and so with the time that packets spend in queues.
    pub round_trip: Duration,
    /// The congestion window, in bytes.
    pub window: u64,
    /// Segments with data.
    pub segments: u64,
    /// Those of them that were sent again.
    pub retransmissions: u64,
    /// The bytes that the other end has acknowledged.
    pub bytes: u64,
    /// For how long there was data to deliver, and the other end had room for it.
    pub busy: Duration,
}

/// The start of `struct tcp_info` in `linux/tcp.h`, as of Linux 4.10. Not every C library has all of it.
#[derive(FromBytes)]
#[repr(C)]
struct Info {
    _states: [u8; 8],
    _timeouts: [u32; 2],
    snd_mss: u32,
    _up_to_rcv_ssthresh: [u32; 12],
    rtt: u32,
    _rttvar_and_ssthresh: [u32; 2],
    snd_cwnd: u32,
    _up_to_rcv_space: [u32; 4],
    total_retrans: u32,
    _pacing_rates: [u64; 2],
    bytes_acked: u64,
    _bytes_received: u64,
    _up_to_data_segs_in: [u32; 5],
    data_segs_out: u32,
    _delivery_rate: u64,
    busy_time: u64,
    rwnd_limited: u64,
}

const _: () = assert!(size_of::<Info>() == 184);

impl Gauge {
    /// `None` once the wire is closed.
    pub fn read(&self) -> Option<Reading> {
        let socket = self.0.upgrade()?;
        let (mut info, mut len) = (Info::new_zeroed(), size_of::<Info>() as libc::socklen_t);
        let (fd, place) = (socket.as_raw_fd(), (&raw mut info).cast());
        // SAFETY: the kernel writes at most `len` bytes to `info`, for which any bytes are valid.
        let status =
            unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, place, &mut len) };
        let address = socket.local_addr().ok().filter(|_| status == 0)?;
        Some(Reading {
            address: address.ip().to_canonical(),
            round_trip: Duration::from_micros(info.rtt.into()),
            window: u64::from(info.snd_cwnd) * u64::from(info.snd_mss),
            segments: info.data_segs_out.into(),
            retransmissions: info.total_retrans.into(),
            bytes: info.bytes_acked,
            busy: Duration::from_micros(info.busy_time.saturating_sub(info.rwnd_limited)),
        })
    }
}
