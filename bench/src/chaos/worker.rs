//! A worker of `chaos`. One lane answers the others; a second goes round them all with checked
//! messages, writes, reads and atomics. It exits at a wrong byte or at an error that no death explains.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{process, thread};

use anyhow::{Result, ensure};
use corelane::{
    Client, ErrorKind, Filter, Key, Lane, Op, Options, Peer, Piece, Region, Serialized,
};
use serde::{Deserialize, Serialize};

use super::{PATIENCE, WORKERS};
use crate::pattern::{self, Dice};

const KEYS: u64 = u64::MAX;
/// Each worker writes only to its own part of another's regions.
const PART: u64 = 128 << 10;
/// After the parts come words for atomics, which a worker picks by its process id.
const WORDS: u64 = 1 << 12;
const LEN: usize = (WORKERS as u64 * PART + WORDS * 8) as usize;

#[derive(Debug, Serialize, Deserialize)]
pub struct Part {
    pub number: usize,
    pub seed: u64,
    /// Grows by a byte with each round.
    pub progress: PathBuf,
}

/// Whether the death of a peer or of the engine explains the error.
fn is_a_loss(error: &corelane::Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::EngineLost)
}

impl Part {
    pub fn play(&self) -> Result<()> {
        // Odd workers reach the others through the engine.
        let options = Options::new()
            .name(format!("w{}", self.number))
            .direct(self.number.is_multiple_of(2));
        let client = options.timeout(PATIENCE).attach::<Serialized>()?;
        let both_kinds = || anyhow::Ok([client.alloc(LEN)?, client.register(vec![0; LEN])?]);
        let (lane, served, local) = (
            client.open_lane::<Serialized>()?,
            both_kinds()?,
            both_kinds()?,
        );
        thread::spawn(move || {
            let Err(error) = answer(&client, &served);
            eprintln!("a worker failed to answer: {error}");
            process::exit(1);
        });
        let (mut dice, mut progress) = (
            Dice::new(self.seed),
            OpenOptions::new()
                .create(true)
                .append(true)
                .open(&self.progress)?,
        );
        loop {
            for other in (0..WORKERS).filter(|&other| other != self.number) {
                while let Err(error) =
                    self.visit(&lane, &lane.peer(&format!("w{other}"))?, &local, &mut dice)
                {
                    ensure!(
                        error.downcast_ref().is_some_and(is_a_loss),
                        "w{} with w{other}: {error}",
                        self.number
                    );
                }
            }
            progress.write_all(b".")?;
        }
    }

    fn visit(
        &self,
        lane: &Lane<Serialized>,
        peer: &Peer,
        local: &[Region; 2],
        dice: &mut Dice,
    ) -> Result<()> {
        let ask = |tag, data: &[u8]| {
            lane.send(peer, tag, data)?;
            let answer = lane.recv(Filter::any().from(peer))?;
            ensure!(
                answer.tag == tag,
                "a message was lost, repeated or reordered"
            );
            Ok(answer.data)
        };
        let size = 1 << dice.below(PART.ilog2() as u64 + 1);
        let (seed, len) = (dice.below(1 << 32), dice.below(size) + 1);
        let data = pattern::bytes(seed, len as usize);
        ensure!(ask(seed, &data)? == data, "a message came back changed");

        let keys = ask(KEYS, &[])?;
        for (key, local) in keys
            .chunks(keys.len() / 2)
            .zip(local.iter().cycle().skip(dice.below(2) as usize))
        {
            let key = Key::from_bytes(key)?;
            let piece = Piece {
                local: 0,
                remote: self.number as u64 * PART,
                len,
            };
            local.bytes().write(0, &data);
            lane.run(Op::write(peer, local, &key, piece))?;
            local.bytes().write(0, &vec![0; data.len()]);
            lane.run(Op::read(peer, local, &key, piece))?;
            let read_back = Piece { remote: 0, ..piece };
            ensure!(
                pattern::arrived(&data, local.bytes().view(), &[read_back]),
                "a write was read back changed"
            );

            let word = WORKERS as u64 * PART + u64::from(process::id()) % WORDS * 8;
            let add = || {
                lane.run(Op::fetch_add(peer, &key, word, 1))
                    .map(|done| done.value)
            };
            ensure!(add()? < add()?, "an atomic was lost");
        }
        Ok(())
    }
}

fn answer(
    client: &Client<Serialized>,
    regions: &[Region; 2],
) -> corelane::Result<std::convert::Infallible> {
    let keys: Vec<_> = regions
        .iter()
        .flat_map(|region| region.key().to_bytes())
        .collect();
    loop {
        let request = client.run(Op::recv(Filter::any(), Vec::new()).timeout(Duration::MAX));
        let answered = request.and_then(|request| {
            let data = request
                .buffer
                .and_then(|buffer| buffer.into_vec())
                .unwrap_or_default();
            let peer = request.peer.expect("a message has a sender");
            client.send(
                &peer,
                request.tag,
                if request.tag == KEYS { &keys } else { &data },
            )
        });
        match answered {
            Err(error) if !is_a_loss(&error) => return Err(error),
            _ => {}
        }
    }
}
