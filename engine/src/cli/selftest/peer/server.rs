//! `selftest --serve`: offers this host's memories to one `selftest --peer`, and checks what it
//! writes there.

use std::time::Duration;

use corelane::{ErrorKind, Filter, Op, Options, Region};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Result;
use super::host::{self, CHUNK, Host};
use crate::Config;
use crate::cli::{Failure, Outcome, output};

/// The name under which it attaches.
pub const NAME: &str = "selftest";
pub const LARGEST_REGION: usize = 64 * CHUNK;
const MOST_REGIONS: usize = 64;
/// How long a check that has begun may stay silent.
const PATIENCE: Duration = Duration::from_secs(600);

/// Each is answered with a `Result<Value, String>`. Both travel as JSON.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// For the host's facts.
    Describe,
    /// Replaces the regions with one in each of these memories; for their keys.
    Allocate {
        memories: Vec<usize>,
        len: usize,
    },
    /// Whether region `n` holds the pattern of `seed + n`.
    Verify {
        seed: usize,
    },
    Finish,
}

pub(in crate::cli) fn serve(mut config: Config, address: &str) -> Outcome {
    if !address.is_empty() {
        config
            .set("network.listen", address)
            .map_err(Failure::usage)?;
    }
    if config.network.listen.is_none() {
        return Err(Failure::usage(
            "say where to listen, as in --serve 0.0.0.0:7471, or set network.listen",
        ));
    }
    let mut host = Host::start(&config, Options::new().name(NAME)).map_err(Failure::new)?;
    let address = host.engine.advertised().unwrap_or_default();
    tracing::info!("on the other host, run \"corelane selftest --peer {address}\"");
    output::print(&format!("ready address={address}\n"))?;

    let (mut regions, mut patience) = (Vec::new(), Duration::MAX);
    loop {
        let receive = Op::recv(Filter::any(), vec![0; 4096]).timeout(patience);
        let message = host
            .client
            .run(receive)
            .map_err(|error| match error.kind() {
                ErrorKind::TimedOut => Failure::new("the other host's selftest has gone silent"),
                _ => error.into(),
            })?;
        patience = PATIENCE;
        let peer = message.peer.expect("a message has a sender");
        let text = message
            .buffer
            .and_then(|it| it.into_vec())
            .unwrap_or_default();
        let request = serde_json::from_slice(&text[..message.len]);
        let is_last = matches!(request, Ok(Request::Finish));
        let answer = request
            .map_err(Into::into)
            .and_then(|it| answer(&mut host, &mut regions, it));
        let answer = json!(answer.map_err(|error| error.to_string())).to_string();
        let sent = host.client.send(&peer, message.tag, answer.as_bytes());
        if is_last {
            // The other end leaves as soon as it has the answer, which may fail the flush.
            let _ = host.client.run(Op::flush(&peer));
            return Ok(());
        }
        sent?;
    }
}

fn answer(host: &mut Host, regions: &mut Vec<Region>, request: Request) -> Result<Value> {
    match request {
        Request::Describe => return Ok(json!(host.facts)),
        Request::Allocate { memories, len } => {
            if memories.len() > MOST_REGIONS || len > LARGEST_REGION {
                return Err("that is more memory than a check needs".into());
            }
            regions.clear();
            for memory in memories {
                regions.push(host.allocate(memory, len)?);
            }
            return Ok(regions
                .iter()
                .map(|it| it.key().to_bytes().to_vec())
                .collect());
        }
        Request::Verify { seed } => {
            let seeds = seed % (1 << 32)..;
            regions
                .iter()
                .zip(seeds)
                .try_for_each(|(region, seed)| host::verify(region, seed))?;
        }
        Request::Finish => {}
    }
    Ok(Value::Null)
}
