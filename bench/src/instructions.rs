//! `instructions`: what the hot paths execute, counted by callgrind, which a noisy host cannot
//! disturb. One thread plays both clients and turns an inline engine, so the counts repeat.

#![forbid(unsafe_code)]

use std::fs;
use std::hint::black_box;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use corelane::{Client, Filter, Multi, Op, Options, Piece, Single, ThreadMode};
use corelane_engine::Engine;
use serde::Serialize;

use crate::case::Setup;
use crate::role::{self, Role};
use crate::site::Site;
use crate::tally::Spread;

/// Operations in each counted stretch; they fit into any ring.
const OPS: usize = 256;
const BURST: usize = 32;
/// How often each stretch is counted. The median leaves out set-up, and a rare timer.
const REPEATS: usize = 5;

#[derive(Serialize)]
pub struct Count {
    pub path: String,
    /// For each operation, the loop around it included.
    pub instructions: f64,
}

/// Counts every path; `None` if valgrind is not installed.
pub fn count() -> Result<Option<Vec<Count>>> {
    if Command::new("valgrind").arg("--version").output().is_err() {
        return Ok(None);
    }
    let folder = tempfile::tempdir()?;
    let profile = folder.path().join("profile").display().to_string();
    let function = "corelane_bench::instructions::counted";
    let wrapper = [
        "valgrind".into(),
        "--quiet".into(),
        "--tool=callgrind".into(),
        format!("--toggle-collect={function}"),
        format!("--dump-after={function}"),
        format!("--callgrind-out-file={profile}"),
    ];
    let site = Site::without_daemon(vec![("LD_BIND_NOW", "1".into())])?;
    let mut child = site.start_under(&wrapper, &Role::Counted)?;
    let mut paths = Vec::new();
    while let Some(path) = child.next_line()? {
        paths.push(path);
    }
    let mut samples: Vec<(String, Vec<f64>)> = Vec::new();
    for (path, dump) in paths.into_iter().zip(1..) {
        let text = fs::read_to_string(format!("{profile}.{dump}"));
        let text = text.context("callgrind counted nothing; the program needs its symbols")?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        let each = total.context("callgrind gave no total")?.parse::<f64>()? / OPS as f64;
        match samples.iter_mut().find(|it| it.0 == path) {
            Some((_, earlier)) => earlier.push(each),
            None => samples.push((path, vec![each])),
        }
    }
    let count = |(path, samples)| {
        Some(Count {
            path,
            instructions: Spread::of(samples)?.median,
        })
    };
    Ok(Some(samples.into_iter().filter_map(count).collect()))
}

/// The counts as a Markdown table.
pub fn table(counts: &[Count]) -> String {
    let line = |path: &str, count: &str| format!("| {path:<44} | {count:>12} |\n");
    let rows = counts
        .iter()
        .map(|it| line(&it.path, &format!("{:.1}", it.instructions)));
    let head =
        line("one 8-byte operation", "instructions") + &line(&"-".repeat(44), "-----------:");
    head + &rows.collect::<String>()
}

/// Callgrind counts within this function, and writes a profile after each call.
#[inline(never)]
fn counted(stretch: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    black_box(stretch())
}

/// Counts `OPS` operations, of which each call of `step` does some and says how many.
fn stretch(path: &str, mut step: impl FnMut() -> corelane::Result<usize>) -> Result<()> {
    println!("{path}");
    counted(&mut || {
        let (mut done, mut calls) = (0, 0);
        while done < OPS {
            (done, calls) = (done + step()?, calls + 1);
            ensure!(calls < 100 * OPS, "{path} makes no progress");
        }
        Ok(())
    })
}

/// The work of the process under callgrind. It prints the name of each stretch.
pub fn run_paths() -> Result<()> {
    let engine = role::started(Engine::inline(&role::config(&Setup::default())?))?;
    paths::<Single>(&engine, true, "direct")?;
    paths::<Multi>(&engine, true, "direct, multi")?;
    paths::<Single>(&engine, false, "with the core's share")
}

fn paths<M: ThreadMode>(engine: &Engine, is_direct: bool, kind: &str) -> Result<()> {
    let options = Options::new().direct(is_direct);
    let (near, far): (Client<M>, Client<M>) = (engine.attach(&options)?, engine.attach(&options)?);
    let (peer, source, sink) = (near.peer(far.name())?, near.alloc(8)?, far.alloc(8)?);
    let (key, piece) = (
        sink.key(),
        Piece {
            len: 8,
            ..Piece::default()
        },
    );
    near.send(&peer, 0, &[])?;
    far.recv(Filter::any())?;
    near.run(Op::write(&peer, &source, &key, piece))?;

    let (burst, filter) = ([(7, [1u8; 8]); BURST], Filter::tag(7));
    let read = |message: corelane::Message<'_>| {
        let mut bytes = [0; 8];
        message.data.read(0, &mut bytes);
        black_box(bytes);
    };
    let complete = |op| {
        near.post(op)?;
        loop {
            if let Some(completion) = near.poll() {
                return completion.result.map(|()| 1);
            }
        }
    };
    let name = |path| format!("{path} ({kind})");
    for _ in 0..REPEATS {
        stretch(&name("try_send"), || {
            near.try_send(&peer, 7, &burst[0].1).map(|()| 1)
        })?;
        stretch(&name("try_recv"), || {
            Ok(far.try_recv(filter, read)?.map_or(0, |()| 1))
        })?;
        stretch(&name("try_send_burst of 32"), || {
            near.try_send_burst(&peer, &burst)
        })?;
        stretch(&name("try_recv_burst of 32"), || {
            far.try_recv_burst(filter, BURST, read)
        })?;
        stretch(&name("write, post and poll"), || {
            complete(Op::write(&peer, &source, &key, piece))
        })?;
        if !is_direct {
            stretch(&name("nop, post and poll"), || complete(Op::nop()))?;
        }
        // Credits go back.
        far.poll();
        near.poll();
    }
    Ok(())
}
