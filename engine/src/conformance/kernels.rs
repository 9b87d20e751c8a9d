//! The cases that need a GPU: kernels that put, signal and wait by themselves, on each kind of queue.

#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Instant;

use corelane::{ErrorKind, Single};
use corelane_gpu::{Context, Exercise, QueueKind, QueueOptions, Trial};

use super::{Finding, Rig, Verdict};

const KINDS: [(&str, QueueKind); 3] = [
    ("kernels::command_ring", QueueKind::CommandRing),
    ("kernels::gda_rung_by_the_kernel", QueueKind::Gda),
    ("kernels::gda_rung_by_a_core", QueueKind::GdaRungByCore),
];

/// Each fills its queue several times over.
const JOBS: [Exercise; 2] = [
    Exercise {
        warps: 4,
        per_warp: false,
        rounds: 8,
        words: 3,
        signal_every: 4,
    },
    Exercise {
        warps: 4,
        per_warp: true,
        rounds: 64,
        words: 500,
        signal_every: 2,
    },
];
const DEPTH: u32 = 128;

impl Rig {
    /// As [`Rig::run`], with real kernels on `gpu`. A kind of queue that cannot be had is skipped.
    pub(crate) fn run_kernels<'a>(
        &'a self,
        gpu: &'a Arc<Context>,
        filter: &'a str,
    ) -> impl Iterator<Item = Finding> + 'a {
        let is_rc = self.transports[0].starts_with("rc_");
        let kinds = KINDS.into_iter().take(if is_rc { KINDS.len() } else { 1 });
        kinds
            .filter(move |(case, _)| case.contains(filter))
            .map(move |(case, kind)| {
                let began = Instant::now();
                let verdict = match self.wrong_words(gpu, kind) {
                    Ok(0) => Verdict::Passed,
                    Ok(wrong) => Verdict::Failed(format!(
                        "{wrong} words were wrong when their signal had come"
                    )),
                    Err(error)
                        if error.kind() == ErrorKind::Unsupported
                            && kind != QueueKind::CommandRing =>
                    {
                        Verdict::Skipped(error.to_string())
                    }
                    Err(error) => Verdict::Failed(error.to_string()),
                };
                Finding {
                    case: case.into(),
                    verdict,
                    took: began.elapsed(),
                }
            })
    }

    fn wrong_words(&self, gpu: &Arc<Context>, kind: QueueKind) -> corelane::Result<u32> {
        let near = self.near.attach::<Single>(&self.options())?;
        let far = self.far.attach(&self.options())?;
        let options = QueueOptions::new().kind(kind).depth(DEPTH);
        let run = |job| {
            Trial::new(gpu, job, [&near, &far], options.clone(), self.patience)?
                .send_and_check(1, 1)
        };
        JOBS.into_iter().map(run).sum()
    }
}
