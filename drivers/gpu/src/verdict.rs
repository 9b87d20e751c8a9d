//! Whether `gda` is available to one client. The engine judges its settings and NICs, and the
//! probe, in this process, the GPU.

use std::ptr::NonNull;
use std::sync::Arc;

use corelane::{Client, ErrorKind, Result, ThreadMode};
use corelane_drivers::kernel::dialogue::{Answer, Ask};
use corelane_drivers::kernel::{DEPTHS, GdaSender, QueueMemory};

use crate::{Context, QueueKind, probe};

/// What a client's GPU and NIC can do for a GDA queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gda {
    /// The GPU's UUID.
    pub gpu: String,
    /// [`QueueKind::Gda`] if the GPU can map the NIC's doorbell page, else
    /// [`QueueKind::GdaRungByCore`].
    pub kind: QueueKind,
    /// Whether the GPU exports its memory by DMA-BUF.
    pub dma_buf: bool,
    /// Whether a running kernel sees a NIC's writes to the GPU in order.
    pub ordered_writes: bool,
}

fn unavailable(why: impl std::fmt::Display) -> corelane::Error {
    corelane::Error::new(ErrorKind::Unsupported, format!("gda is unavailable: {why}"))
}

/// Probes for the transport `gda`, on the GPU that `client` named at attach or else on any. If it
/// is unavailable, the error is [`ErrorKind::Unsupported`] and says why. Every call probes anew.
///
/// The probe borrows a primary context that is active. With none, it retains one and releases it
/// again only if the engine has `gda.retain_inactive_ctx = true`.
pub fn probe_gda<M: ThreadMode>(client: &Client<M>) -> Result<Gda> {
    // Held, so that the application cannot end it between the question and the probe.
    let borrowed = Context::borrow(client.gpu());
    let question = Ask::Verdict {
        has_context: borrowed.is_ok(),
    };
    let question = serde_json::to_string(&question).expect("a question is plain data");
    let answer = client.engine_line()?.ask(question, Vec::new())?;
    let (site, retain_inactive_ctx) = match (serde_json::from_str(&answer), &borrowed) {
        (
            Ok(Answer::Verdict {
                site,
                retain_inactive_ctx,
            }),
            _,
        ) => (site, retain_inactive_ctx),
        (Ok(Answer::Refused(refusal)), Ok(_) | Err(crate::Error::NoContext { .. })) => {
            return Err(unavailable(refusal.reason));
        }
        (_, Err(error)) => return Err(unavailable(error)),
        _ => return Err(unavailable("the engine is of another release")),
    };
    let (memory, _) = QueueMemory::new(*DEPTHS.start()).map_err(unavailable)?;
    let sender = GdaSender::new(&site, &Arc::new(memory)).map_err(unavailable)?;
    let register = sender.register().as_ptr().cast::<u8>();
    let page = register.wrapping_sub(register.addr() % rustix::param::page_size());
    // SAFETY: the page is mapped for as long as the sender lives.
    let probed = unsafe { probe(client.gpu(), retain_inactive_ctx, NonNull::new(page)) };
    let probed = probed.map_err(unavailable)?;
    Ok(Gda {
        gpu: probed.gpu.to_string(),
        kind: match probed.gpu_rings_doorbell {
            Some(Ok(())) => QueueKind::Gda,
            _ => QueueKind::GdaRungByCore,
        },
        dma_buf: probed.dma_buf,
        ordered_writes: probed.ordered_writes,
    })
}
