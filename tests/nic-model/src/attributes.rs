//! A queue pair's state and attributes, and the rules for changing them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::abi::{Destination, ModifyQp, QpAttributes};
use crate::address::{Route, is_ipv4};
use crate::host::Nic;
use crate::packet::PSN_MASK;
use crate::queries::{MAX_RD_ATOMIC, mtu_bytes};

const STATE: u32 = 1 << 0;
const CURRENT_STATE: u32 = 1 << 1;
const ACCESS: u32 = 1 << 3;
const PKEY_INDEX: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const ADDRESS: u32 = 1 << 7;
const PATH_MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRY_COUNT: u32 = 1 << 10;
const RNR_RETRY: u32 = 1 << 11;
const RQ_PSN: u32 = 1 << 12;
const MAX_RD: u32 = 1 << 13;
const RNR_TIMER: u32 = 1 << 15;
const SQ_PSN: u32 = 1 << 16;
const MAX_DEST_RD: u32 = 1 << 17;
const DEST_QPN: u32 = 1 << 20;

/// `enum ibv_qp_state`, without the states for draining.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub enum State {
    #[default]
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    Error = 6,
}

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub state: State,
    pub values: QpAttributes,
    pub destination: Destination,
    pub route: Route,
    pub mtu: u32,
}

impl Attributes {
    /// The attributes after `change`, or the rule that it breaks.
    pub fn modified(mut self, change: &ModifyQp, nic: &Nic) -> Result<Self, String> {
        let (mask, new) = (change.mask, &change.attributes);
        let to = match mask & STATE {
            0 => self.state,
            _ => state(new.state)?,
        };
        check_mask(self.state, to, mask)?;
        self.state = to;

        macro_rules! take {
            ($($bit:ident => $field:ident in $range:expr),* $(,)?) => {$(
                if mask & $bit != 0 {
                    if !$range.contains(&new.$field) {
                        let name = stringify!($field);
                        return Err(format!("{name} {} is outside {:?}", new.$field, $range));
                    }
                    self.values.$field = new.$field;
                }
            )*};
        }
        take! {
            ACCESS => access in 0..=15,
            PKEY_INDEX => pkey_index in 0..=nic.settings.pkeys.len() as u16 - 1,
            PORT => port in 1..=1,
            PATH_MTU => path_mtu in 1..=5,
            TIMEOUT => timeout in 0..=31,
            RETRY_COUNT => retry_count in 0..=7,
            RNR_RETRY => rnr_retry in 0..=7,
            RNR_TIMER => min_rnr_timer in 0..=31,
            RQ_PSN => rq_psn in 0..=PSN_MASK,
            SQ_PSN => sq_psn in 0..=PSN_MASK,
            DEST_QPN => dest_qpn in 0..=0xff_ffff,
            MAX_RD => max_rd_atomic in 0..=MAX_RD_ATOMIC,
            MAX_DEST_RD => max_dest_rd_atomic in 0..=MAX_RD_ATOMIC,
        }
        self.mtu = mtu_bytes(self.values.path_mtu).unwrap_or(0);
        if self.mtu > nic.settings.mtu {
            let (path, port) = (self.mtu, nic.settings.mtu);
            return Err(format!("path MTU {path} is above the port's MTU of {port}"));
        }
        if mask & ADDRESS != 0 {
            self.destination = change.destination;
            self.route = route(&change.destination, nic)?;
            let class = change.destination.traffic_class;
            nic.panel.traffic_class.store(class.into(), Relaxed);
        }
        self.route.pkey = nic.settings.pkeys[usize::from(self.values.pkey_index)];
        Ok(self)
    }

    /// How long the requester waits for a reply; `None` is for ever.
    pub fn ack_timeout(&self) -> Option<Duration> {
        let exponent = self.values.timeout;
        (exponent != 0).then(|| Duration::from_nanos(4096 << exponent))
    }
}

/// The wait that a 5-bit RNR timer encodes: 10, 20, 30, 40, 60, 80, 120 µs and so on, 0 being last.
pub fn rnr_delay(timer: u8) -> Duration {
    Duration::from_micros(match timer % 32 {
        0 => 655_360,
        1 => 10,
        even if even % 2 == 0 => 10 << (even / 2),
        odd => 15 << (odd / 2),
    })
}

fn state(number: u8) -> Result<State, String> {
    use State::*;
    [Reset, Init, ReadyToReceive, ReadyToSend, Error]
        .into_iter()
        .find(|&state| state as u8 == number)
        .ok_or_else(|| format!("state {number} is not supported"))
}

fn check_mask(from: State, to: State, mask: u32) -> Result<(), String> {
    use State::*;
    let (required, optional) = match (from, to) {
        (Reset, Init) => (PKEY_INDEX | PORT | ACCESS, 0),
        (Init, Init) => (0, PKEY_INDEX | PORT | ACCESS),
        (Init, ReadyToReceive) => (
            ADDRESS | PATH_MTU | DEST_QPN | RQ_PSN | MAX_DEST_RD | RNR_TIMER,
            ACCESS | PKEY_INDEX,
        ),
        (ReadyToReceive, ReadyToSend) => (
            TIMEOUT | RETRY_COUNT | RNR_RETRY | SQ_PSN | MAX_RD,
            CURRENT_STATE | ACCESS | RNR_TIMER,
        ),
        (ReadyToSend, ReadyToSend) => (0, CURRENT_STATE | ACCESS | RNR_TIMER),
        (_, Reset) | (Init | ReadyToReceive | ReadyToSend | Error, Error) => (0, 0),
        _ => return Err(format!("no transition leads from {from:?} to {to:?}")),
    };
    match (required & !mask, mask & !(required | optional | STATE)) {
        (0, 0) => Ok(()),
        (0, extra) => Err(format!("{from:?} to {to:?} forbids attributes {extra:#x}")),
        (missing, _) => Err(format!("{from:?} to {to:?} needs attributes {missing:#x}")),
    }
}

fn route(to: &Destination, nic: &Nic) -> Result<Route, String> {
    if to.port != 1 || to.service_level > 15 {
        let (port, level) = (to.port, to.service_level);
        return Err(format!(
            "the address has port {port} and service level {level}"
        ));
    }
    if to.global == 0 {
        if nic.port.needs_grh {
            return Err(
                "an address on Ethernet or a virtual function needs a global route header".into(),
            );
        }
        return Ok(nic.port.route(to.lid, None));
    }
    let Some(&Some(source)) = nic.port.gids.get(usize::from(to.gid_index)) else {
        return Err(format!("GID index {} is empty", to.gid_index));
    };
    if source.roce_v2 && is_ipv4(source.gid) != is_ipv4(to.gid) {
        return Err("one GID is IPv4 and the other is IPv6".into());
    }
    if source.roce_v2 && to.hop_limit == 0 {
        return Err("a RoCE v2 address has a hop limit of 0".into());
    }
    Ok(nic.port.route(to.lid, Some((source, to.gid))))
}
