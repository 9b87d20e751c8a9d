//! The commands that create, change and destroy verbs objects.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::{Outcome, Refusal};
use crate::abi;
use crate::context::{Context, Resources};
use crate::cq::Cq;
use crate::dma::Span;
use crate::fabric::QPN_INDEX_BITS;
use crate::gpu::GpuMemory;
use crate::host::count;
use crate::model::Model;
use crate::qp::{Qp, Shape};
use crate::queries::{MAX_CQ_ENTRIES, MAX_QPS, MAX_RING_ENTRIES, MAX_SRQ_SEGMENTS};
use crate::regions::{LOCAL_WRITE, RELAXED_ORDERING, REMOTE_ATOMIC, REMOTE_WRITE, Region};
use crate::srq::Srq;
use crate::wqe::{BLOCK, SEGMENT};

const RELIABLE_CONNECTED: u8 = 2;
const CQ_IGNORE_OVERRUN: u32 = 1 << 1;
const QP_SCATTER_TO_CQE: u32 = 1 << 1;
const QP_ALWAYS_SCATTER: u32 = 1 << 8;
const QP_NAMES_PAGE: u32 = 1 << 10;
const RECORD_SIZE: usize = 8;

impl Model {
    pub(super) fn context(&mut self, fd: RawFd) -> Outcome<&mut Context> {
        Ok(self.contexts.get_mut(&fd).ok_or(Errno::BADF)?)
    }

    /// The context, once the NIC has acted on the doorbells rung so far, as a real one would have.
    fn settled_context(&mut self, fd: RawFd) -> Outcome<&mut Context> {
        self.turn();
        self.context(fd)
    }

    fn new_handle(&mut self) -> u32 {
        self.objects_made = self.objects_made % 0xff_0000 + 1;
        self.objects_made
    }

    fn check_locked_memory(&self, more: Span) -> Outcome {
        let locked = || {
            self.contexts
                .values()
                .map(Context::locked_bytes)
                .sum::<u64>()
        };
        match self.host.settings.memlock {
            Some(limit) if locked() + more.locked_bytes() > limit => Err(Errno::NOMEM.into()),
            _ => Ok(()),
        }
    }

    pub(super) fn alloc_pd(&mut self, fd: RawFd) -> Outcome<u32> {
        let pd = self.new_handle();
        self.context(fd)?.pds.insert(pd);
        Ok(pd)
    }

    pub(super) fn dealloc_pd(&mut self, fd: RawFd, pd: u32) -> Outcome {
        let context = self.context(fd)?;
        if context
            .resources
            .regions
            .0
            .values()
            .any(|region| region.pd == pd)
            || context.qps.values().any(|qp| qp.shape.created.pd == pd)
            || context.resources.srqs.values().any(|srq| srq.pd == pd)
        {
            return Err(in_use("protection domain"));
        }
        known(context.pds.remove(&pd), "protection domain")
    }

    /// Returns the region's key, which is also its handle.
    pub(super) fn register(
        &mut self,
        fd: RawFd,
        region: &abi::RegisterMr,
        memory: Span,
        gpu: Option<GpuMemory>,
    ) -> Outcome<u32> {
        const ON_DEMAND: u32 = 1 << 6;
        let &abi::RegisterMr {
            pd, iova, access, ..
        } = region;
        if access & ON_DEMAND != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        if access & (REMOTE_WRITE | REMOTE_ATOMIC) != 0 && access & LOCAL_WRITE == 0 {
            return Err(Refusal::invalid(
                "remote write and atomics need local write",
            ));
        }
        if memory.len() == 0 {
            return Err(Refusal::invalid("a region cannot be empty"));
        }
        if !(region.start ^ iova).is_multiple_of(rustix::param::page_size() as u64) {
            return Err(Refusal::invalid(
                "a region's address and iova differ within a page",
            ));
        }
        if gpu.is_none() {
            self.check_locked_memory(memory)?;
        }
        // Keys differ between processes, so that one used at the wrong end is caught.
        let key = (self.new_handle() + 0x1000) << 8 | self.fabric.slot.0 & 0xff;
        let context = self.context(fd)?;
        known(context.pds.contains(&pd), "protection domain")?;
        let panel = &context.resources.nic.panel;
        count(&panel.registered_bytes, memory.len());
        count(
            &panel.relaxed_registrations,
            (access & RELAXED_ORDERING != 0).into(),
        );
        context.resources.regions.0.insert(
            key,
            Region {
                pd,
                iova,
                memory,
                access,
                gpu,
            },
        );
        Ok(key)
    }

    pub(super) fn deregister(&mut self, fd: RawFd, key: u32) -> Outcome {
        let Context { resources, qps, .. } = self.context(fd)?;
        qps.values_mut().for_each(|qp| qp.responder.land_all());
        let region = resources
            .regions
            .0
            .remove(&key)
            .ok_or_else(|| unknown("region"))?;
        let len = region.memory.len() as u64;
        resources.nic.panel.registered_bytes.fetch_sub(len, Relaxed);
        Ok(())
    }

    pub(super) fn create_cq(
        &mut self,
        fd: RawFd,
        cq: &abi::CreateCq,
        flags: u32,
        driver: &abi::Mlx5CreateCq,
    ) -> Outcome<u32> {
        let entry_size = driver.entry_size as usize;
        if driver.compression != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        if cq.entries >= MAX_CQ_ENTRIES || cq.vector != 0 || ![64, 128].contains(&entry_size) {
            return Err(Refusal::invalid(
                "a completion queue's size or vector is out of range",
            ));
        }
        let entries = (cq.entries as usize + 1).next_power_of_two();
        let ring = Span::pin(driver.ring, entries * entry_size, true)?;
        let record = Span::pin(driver.record, RECORD_SIZE, true)?;
        self.check_locked_memory(ring)?;
        let channel = self.channels.get(&cq.channel).cloned();
        known(cq.channel < 0 || channel.is_some(), "completion channel")?;
        let number = self.new_handle();
        let mut cq = Cq::new(cq.user_handle, ring, entry_size, record, channel);
        cq.may_overrun = flags & CQ_IGNORE_OVERRUN != 0;
        self.context(fd)?.resources.cqs.insert(number, cq);
        Ok(number)
    }

    /// Returns the events that the program has read; libibverbs waits for as many to be acked.
    pub(super) fn destroy_cq(&mut self, fd: RawFd, number: u32) -> Outcome<[u32; 2]> {
        let Context { resources, qps, .. } = self.context(fd)?;
        let mut users = qps.values().map(|qp| &qp.shape.created);
        if users.any(|qp| qp.send_cq == number || qp.recv_cq == number) {
            return Err(in_use("completion queue"));
        }
        let cq = resources
            .cqs
            .remove(&number)
            .ok_or_else(|| unknown("completion queue"))?;
        Ok(cq.withdraw_events(&resources.events))
    }

    pub(super) fn create_srq(
        &mut self,
        fd: RawFd,
        srq: &abi::CreateSrq,
        driver: &abi::Mlx5CreateSrq,
    ) -> Outcome<u32> {
        if driver.flags != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        if srq.receives >= MAX_RING_ENTRIES || srq.segments > MAX_SRQ_SEGMENTS {
            return Err(Refusal::invalid("a shared receive queue is too large"));
        }
        let entry_size = ((srq.segments.max(1) as usize + 1) * SEGMENT).next_power_of_two();
        let entries = (srq.receives as usize + 1).next_power_of_two();
        let ring = Span::pin(driver.ring, entries * entry_size, false)?;
        let record = Span::pin(driver.record, RECORD_SIZE, true)?;
        self.check_locked_memory(ring)?;
        let number = self.new_handle();
        let context = self.context(fd)?;
        known(context.pds.contains(&srq.pd), "protection domain")?;
        let srq = Srq::new(srq.pd, ring, entry_size, record);
        context.resources.srqs.insert(number, srq);
        Ok(number)
    }

    pub(super) fn destroy_srq(&mut self, fd: RawFd, number: u32) -> Outcome {
        let Context { resources, qps, .. } = self.context(fd)?;
        if qps.values().any(|qp| qp.shape.srq() == Some(number)) {
            return Err(in_use("shared receive queue"));
        }
        let srq = resources.srqs.remove(&number);
        known(srq.is_some(), "shared receive queue")
    }

    pub(super) fn create_qp(
        &mut self,
        fd: RawFd,
        qp: &abi::CreateQp,
        driver: &abi::Mlx5CreateQp,
    ) -> Outcome<abi::CreatedQp> {
        let flags = driver.flags;
        let modelled = QP_SCATTER_TO_CQE | QP_ALWAYS_SCATTER | QP_NAMES_PAGE;
        if qp.kind != RELIABLE_CONNECTED || flags & !modelled != 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        if driver.send_blocks.max(driver.receives) > MAX_RING_ENTRIES || driver.receive_shift > 9 {
            return Err(Refusal::invalid("a queue pair's rings are too large"));
        }
        let receive_size = 1 << driver.receive_shift;
        let receive_len = driver.receives as usize * receive_size;
        let send_len = driver.send_blocks as usize * BLOCK;
        let rings = Span::pin(driver.rings, receive_len + send_len, false)?;
        let record = Span::pin(driver.record, RECORD_SIZE, true)?;
        self.check_locked_memory(rings)?;
        let qpn = self.free_qpn()?;

        let context = self.context(fd)?;
        let cqs = &context.resources.cqs;
        known(context.pds.contains(&qp.pd), "protection domain")?;
        known(
            cqs.contains_key(&qp.send_cq) && cqs.contains_key(&qp.recv_cq),
            "completion queue",
        )?;
        known(
            context.pages.contains_key(&driver.doorbell_page),
            "doorbell page",
        )?;
        known(
            qp.has_srq == 0 || context.resources.srqs.contains_key(&qp.srq),
            "shared receive queue",
        )?;
        let scatters = flags & QP_SCATTER_TO_CQE != 0;
        let nic = context.resources.nic;
        let shape = Shape {
            qpn,
            link: nic.panel.bond_turns.fetch_add(1, Relaxed) as usize % nic.settings.lag,
            created: *qp,
            user_index: driver.user_index,
            doorbell_page: driver.doorbell_page,
            send_ring: rings.part(receive_len, send_len),
            receive_ring: rings.part(0, receive_len),
            receive_size,
            record,
            scatters_receives: scatters,
            // libmlx5 looks for a reply in the wrong place of a 128-byte entry.
            scatters_replies: scatters
                && (qp.signal_all != 0 || flags & QP_ALWAYS_SCATTER != 0)
                && cqs[&qp.send_cq].entry_size == 64,
        };
        context.qps.insert(qpn, Qp::new(shape));
        count(&context.resources.nic.panel.queue_pairs, 1);
        Ok(abi::CreatedQp {
            handle: qpn,
            qpn,
            capacities: qp.capacities,
            reserved: 0,
        })
    }

    fn free_qpn(&mut self) -> Outcome<u32> {
        for _ in 0..MAX_QPS {
            self.qps_made = (self.qps_made + 1) % MAX_QPS;
            let qpn = self.fabric.slot.0 << QPN_INDEX_BITS | self.qps_made;
            if self.find_qp(qpn).is_none() {
                return Ok(qpn);
            }
        }
        Err(Errno::NOMEM.into())
    }

    pub(super) fn query_qp(&mut self, fd: RawFd, qpn: u32) -> Outcome<abi::QueriedQp> {
        let (qp, _) = self.context(fd)?.qp(qpn)?;
        Ok(abi::QueriedQp {
            destination: qp.attributes.destination,
            capacities: qp.shape.created.capacities,
            attributes: abi::QpAttributes {
                state: qp.state() as u8,
                current_state: qp.state() as u8,
                signal_all: qp.shape.created.signal_all,
                ..qp.attributes.values
            },
            ..Default::default()
        })
    }

    pub(super) fn modify_qp(&mut self, fd: RawFd, change: &abi::ModifyQp) -> Outcome {
        let qpn = change.handle;
        let (qp, resources) = self.settled_context(fd)?.qp(qpn)?;
        qp.modify(change, resources)
            .map_err(|rule| Refusal::invalid(format!("queue pair {qpn:#x}: {rule}")))
    }

    /// Returns the events that the program has read.
    pub(super) fn destroy_qp(&mut self, fd: RawFd, qpn: u32) -> Outcome<u32> {
        let Context {
            resources,
            qps,
            pages,
            ..
        } = self.settled_context(fd)?;
        let mut qp = qps.remove(&qpn).ok_or_else(|| unknown("queue pair"))?;
        qp.responder.land_all();
        if let Some(page) = pages.get_mut(&qp.shape.doorbell_page) {
            page.forget(qpn);
        }
        resources.nic.panel.queue_pairs.fetch_sub(1, Relaxed);
        Ok(qp.events - resources.events.withdraw(qp.shape.created.user_handle))
    }

    /// Destroys what hangs on a descriptor that the program is closing.
    pub fn close(&mut self, fd: RawFd) {
        self.channels.remove(&fd);
        if let Some(context) = self.contexts.remove(&fd) {
            let Resources { nic, regions, .. } = &context.resources;
            let registered: usize = regions.0.values().map(|region| region.memory.len()).sum();
            nic.panel
                .registered_bytes
                .fetch_sub(registered as u64, Relaxed);
            nic.panel
                .queue_pairs
                .fetch_sub(context.qps.len() as u64, Relaxed);
        }
    }
}

impl Context {
    fn qp(&mut self, qpn: u32) -> Outcome<(&mut Qp, &mut Resources)> {
        let qp = self
            .qps
            .get_mut(&qpn)
            .ok_or_else(|| unknown("queue pair"))?;
        Ok((qp, &mut self.resources))
    }
}

fn known(exists: bool, object: &str) -> Outcome {
    if exists { Ok(()) } else { Err(unknown(object)) }
}

fn unknown(object: &str) -> Refusal {
    Refusal::invalid(format!("a command names a {object} that does not exist"))
}

fn in_use(object: &str) -> Refusal {
    Refusal::Violation(Errno::BUSY, format!("a {object} is destroyed while in use"))
}
