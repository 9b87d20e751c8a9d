//! `fi_getinfo`: what the provider offers, cut down to what the application's hints ask for.

use std::ffi::{c_char, c_int};
use std::mem::zeroed;
use std::sync::LazyLock;

use crate::abi::{DomainAttr, EndpointAttr, FabricAttr, Info, RxAttr, TxAttr, fi};
use crate::endpoint::{INLINE, QUEUE_SIZE, TAG_BITS, check_reach};
use crate::failure::{Errno, Result, status};
use crate::handle::{array, text};
use crate::memory::IOV_LIMIT;
use crate::name::Name;
use crate::{NAME, libfabric};

const MESSAGES: u64 = fi::MSG | fi::TAGGED;
const ONE_SIDED: u64 = fi::RMA | fi::ATOMIC;
const ACCESSES: u64 = fi::READ | fi::WRITE | fi::REMOTE_READ | fi::REMOTE_WRITE;
const TX_CAPS: u64 = MESSAGES | ONE_SIDED | fi::HMEM | fi::SEND | fi::READ | fi::WRITE;
const RX_CAPS: u64 = MESSAGES
    | ONE_SIDED
    | fi::HMEM
    | fi::RECV
    | fi::REMOTE_READ
    | fi::REMOTE_WRITE
    | fi::DIRECTED_RECV
    | fi::MULTI_RECV
    | fi::RMA_EVENT;
const DOMAIN_CAPS: u64 = fi::LOCAL_COMM | fi::REMOTE_COMM;
const CAPS: u64 = TX_CAPS | RX_CAPS | DOMAIN_CAPS;

/// Messages match in order. One-sided work is served in order, and its data moves then if it is inline.
const ORDER: u64 = fi::ORDER_SAS
    | (fi::ORDER_RAR | fi::ORDER_RAW | fi::ORDER_WAR | fi::ORDER_WAW)
    | (fi::ORDER_RMA_RAR | fi::ORDER_RMA_RAW | fi::ORDER_RMA_WAR | fi::ORDER_RMA_WAW)
    | (fi::ORDER_ATOMIC_RAR | fi::ORDER_ATOMIC_RAW | fi::ORDER_ATOMIC_WAR | fi::ORDER_ATOMIC_WAW);

pub const TX_FLAGS: u64 = fi::COMPLETION
    | fi::INJECT
    | fi::INJECT_COMPLETE
    | fi::TRANSMIT_COMPLETE
    | fi::DELIVERY_COMPLETE
    | fi::MATCH_COMPLETE;
pub const RX_FLAGS: u64 = fi::COMPLETION | fi::MULTI_RECV;

const LONGEST_MESSAGE: usize = isize::MAX as usize;
/// Of each kind of object in a domain: a hint at what is reasonable, and not a limit.
const OBJECTS: usize = 1024;
pub const ERROR_TEXT: usize = 512;
const NO_MATCH: Errno = Errno(libc::ENODATA);

/// A description with its attributes. One that is missing reads as zeros, which ask for nothing.
pub struct Description {
    pub info: Info,
    pub tx: TxAttr,
    pub rx: RxAttr,
    pub endpoint: EndpointAttr,
    pub domain: DomainAttr,
    pub fabric: FabricAttr,
}

impl Description {
    /// # Safety
    /// The pointers of `info` and of its attributes must be null, or valid while the result lives.
    pub unsafe fn of(info: Option<&Info>) -> Self {
        // SAFETY: the caller's promise. These hold only numbers and raw pointers, so zeros are valid.
        unsafe {
            let info = info.copied().unwrap_or(zeroed());
            Self {
                info,
                tx: info.tx_attr.as_ref().copied().unwrap_or(zeroed()),
                rx: info.rx_attr.as_ref().copied().unwrap_or(zeroed()),
                endpoint: info.ep_attr.as_ref().copied().unwrap_or(zeroed()),
                domain: info.domain_attr.as_ref().copied().unwrap_or(zeroed()),
                fabric: info.fabric_attr.as_ref().copied().unwrap_or(zeroed()),
            }
        }
    }

    pub fn source(&self) -> Option<Name> {
        // SAFETY: the promise made to `of`.
        unsafe { Name::read(self.info.src_addr, self.info.src_addrlen) }
    }

    fn destination(&self) -> Option<Name> {
        // SAFETY: the promise made to `of`.
        unsafe { Name::read(self.info.dest_addr, self.info.dest_addrlen) }
    }

    /// The domain's authorisation key and the endpoint's, each empty if there is none.
    pub fn keys(&self) -> [&[u8]; 2] {
        let (domain, endpoint) = (&self.domain, &self.endpoint);
        [
            (domain.auth_key, domain.auth_key_size),
            (endpoint.auth_key, endpoint.auth_key_size),
        ]
        // SAFETY: the promise made to `of`.
        .map(|(start, len)| unsafe { array(start, len) })
    }

    fn names_another(&self) -> bool {
        // SAFETY: the promise made to `of`.
        let names = [self.domain.name, self.fabric.name].map(|name| unsafe { text(name) });
        names.into_iter().flatten().any(|name| name != NAME)
    }

    /// What these hints ask for that the provider lacks.
    fn unmet(&self) -> Option<&'static str> {
        let Self {
            info,
            tx,
            rx,
            endpoint,
            domain,
            ..
        } = self;
        let ordered = [
            endpoint.max_order_raw_size,
            endpoint.max_order_war_size,
            endpoint.max_order_waw_size,
        ];
        let contexts = [
            endpoint.tx_ctx_cnt,
            endpoint.rx_ctx_cnt,
            domain.max_ep_tx_ctx,
            domain.max_ep_rx_ctx,
        ];
        let has_foreign_address = !info.src_addr.is_null() && self.source().is_none()
            || !info.dest_addr.is_null() && self.destination().is_none();
        let checks = [
            (self.names_another(), "another fabric or domain"),
            (
                ![0, fi::EP_RDM].contains(&endpoint.r#type),
                "another type of endpoint",
            ),
            (endpoint.protocol != 0, "another protocol"),
            (
                info.addr_format != 0 || has_foreign_address,
                "another format of address",
            ),
            (
                (info.caps | tx.caps | rx.caps) & !CAPS != 0,
                "other capabilities",
            ),
            (
                domain.caps & !DOMAIN_CAPS != 0,
                "other capabilities of the domain",
            ),
            (
                info.caps & fi::HMEM != 0 && !self.can_use_gpus(),
                "FI_HMEM with no CUDA or no FI_MR_HMEM",
            ),
            (
                tx.op_flags & !TX_FLAGS != 0 || rx.op_flags & !RX_FLAGS != 0,
                "other default flags",
            ),
            (
                (tx.msg_order | rx.msg_order) & !ORDER != 0,
                "more ordering of operations",
            ),
            (tx.comp_order | rx.comp_order != 0, "ordered completions"),
            (
                ordered.iter().any(|&size| size > INLINE),
                "ordering of longer transfers",
            ),
            (tx.inject_size > INLINE, "longer injects"),
            (endpoint.max_msg_size > LONGEST_MESSAGE, "longer messages"),
            (tx.size.max(rx.size) > QUEUE_SIZE, "longer queues"),
            (tx.iov_limit.max(rx.iov_limit) > IOV_LIMIT, "longer vectors"),
            (
                tx.rma_iov_limit.max(domain.mr_iov_limit) > 1,
                "vectors of remote memory",
            ),
            (endpoint.mem_tag_format & !TAG_BITS != 0, "tags of 64 bits"),
            (
                domain.cq_data_size > size_of::<u32>(),
                "more than 4 bytes of CQ data",
            ),
            (domain.mr_key_size > size_of::<u64>(), "longer keys"),
            (
                contexts.iter().any(|&count| count > 1),
                "scalable or shared contexts",
            ),
            (
                domain.max_ep_stx_ctx | domain.max_ep_srx_ctx != 0,
                "shared contexts",
            ),
            (
                domain.data_progress == fi::PROGRESS_AUTO,
                "automatic progress",
            ),
        ];
        checks
            .into_iter()
            .find(|check| check.0)
            .map(|check| check.1)
    }

    fn can_use_gpus(&self) -> bool {
        // SAFETY: loading runs the initialisers of the system's own CUDA driver, which stays loaded.
        static HAS_CUDA: LazyLock<bool> = LazyLock::new(|| unsafe {
            let library = libloading::Library::new("libcuda.so.1");
            library.map(std::mem::forget).is_ok()
        });
        self.domain.mr_mode & fi::MR_HMEM != 0 && *HAS_CUDA
    }

    /// The capabilities that were asked for, with those that follow from them.
    fn caps(&self) -> u64 {
        let mut caps = self.info.caps;
        if caps & (MESSAGES | ONE_SIDED) == 0 {
            caps |= MESSAGES | ONE_SIDED;
        }
        if caps & MESSAGES != 0 && caps & (fi::SEND | fi::RECV) == 0 {
            caps |= fi::SEND | fi::RECV;
        }
        if caps & ONE_SIDED != 0 && caps & ACCESSES == 0 {
            caps |= ACCESSES;
        }
        if caps & fi::MSG != 0 && caps & fi::RECV != 0 {
            caps |= fi::MULTI_RECV;
        }
        caps | DOMAIN_CAPS
    }

    /// Fills in the answer to these hints, but for what has to be allocated.
    fn answer(&self, offer: &mut Self) {
        let or = |asked: c_int, default| if asked == 0 { default } else { asked };
        let caps = self.caps();
        offer.info.caps = caps;
        offer.tx = TxAttr {
            caps: caps & TX_CAPS,
            op_flags: self.tx.op_flags,
            msg_order: ORDER,
            inject_size: INLINE,
            size: QUEUE_SIZE,
            iov_limit: IOV_LIMIT,
            rma_iov_limit: 1,
            ..offer.tx
        };
        offer.rx = RxAttr {
            caps: caps & RX_CAPS,
            op_flags: self.rx.op_flags,
            msg_order: ORDER,
            size: QUEUE_SIZE,
            iov_limit: IOV_LIMIT,
            ..offer.rx
        };
        offer.endpoint = EndpointAttr {
            r#type: fi::EP_RDM,
            protocol_version: 1,
            max_msg_size: LONGEST_MESSAGE,
            max_order_raw_size: INLINE,
            max_order_war_size: INLINE,
            max_order_waw_size: INLINE,
            // Alternate bits say that each can be ignored by itself.
            mem_tag_format: 0x5555_5555_5555_5555 & TAG_BITS,
            tx_ctx_cnt: 1,
            rx_ctx_cnt: 1,
            ..offer.endpoint
        };
        offer.domain = DomainAttr {
            domain: self.domain.domain,
            threading: or(self.domain.threading, fi::THREAD_SAFE),
            control_progress: or(self.domain.control_progress, fi::PROGRESS_AUTO),
            data_progress: fi::PROGRESS_MANUAL,
            resource_mgmt: fi::RM_ENABLED,
            av_type: or(self.domain.av_type, fi::AV_TABLE),
            mr_mode: match self.domain.mr_mode {
                old @ (fi::MR_BASIC | fi::MR_SCALABLE) => old,
                _ if caps & fi::HMEM != 0 => fi::MR_HMEM,
                _ => 0,
            },
            mr_key_size: size_of::<u64>(),
            cq_data_size: size_of::<u32>(),
            cq_cnt: OBJECTS,
            ep_cnt: OBJECTS,
            tx_ctx_cnt: OBJECTS,
            rx_ctx_cnt: OBJECTS,
            cntr_cnt: OBJECTS,
            max_ep_tx_ctx: 1,
            max_ep_rx_ctx: 1,
            mr_iov_limit: 1,
            mr_cnt: 1 << 16,
            caps: DOMAIN_CAPS,
            max_err_data: ERROR_TEXT,
            ..offer.domain
        };
        offer.fabric.fabric = self.fabric.fabric;
    }
}

/// A copy that `fi_freeinfo` can free, and its length. Nothing is allocated for no bytes.
fn allocated(bytes: &[u8]) -> (*mut u8, usize) {
    if bytes.is_empty() {
        return (std::ptr::null_mut(), 0);
    }
    // SAFETY: the allocation is checked, and is as long as the bytes.
    unsafe {
        let copy = libc::malloc(bytes.len()).cast::<u8>();
        assert!(!copy.is_null(), "out of memory");
        copy.copy_from(bytes.as_ptr(), bytes.len());
        (copy, bytes.len())
    }
}

pub unsafe extern "C" fn getinfo(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: Option<&Info>,
    out: &mut *mut Info,
) -> isize {
    // SAFETY: libfabric's contract.
    let (node, service, mut asked) = unsafe { (text(node), text(service), Description::of(hints)) };
    if hints.is_none() {
        asked.domain.mr_mode = fi::MR_HMEM;
        asked.info.caps = CAPS & !if asked.can_use_gpus() { 0 } else { fi::HMEM };
    }
    let is_old = version < libfabric::version(1, 5);
    status(|| {
        if let Some(unmet) = asked.unmet().or(is_old.then_some("a version before 1.5")) {
            tracing::debug!("the provider does not answer a request for {unmet}");
            return Err(NO_MATCH);
        }
        if asked.keys().iter().all(|key| key.is_empty()) {
            check_reach().or(Err(NO_MATCH))?;
        }
        let (mut source, mut destination) = (asked.source(), asked.destination());
        if flags & fi::SOURCE != 0 {
            source = Some(Name::of_service(None, service).or(Err(NO_MATCH))?);
        } else if node.or(service).is_some() {
            destination = Some(Name::of_service(node, service).or(Err(NO_MATCH))?);
        }
        *out = offer(&asked, source.unwrap_or(Name::ANY), destination)?;
        Ok(())
    })
}

fn offer(asked: &Description, source: Name, destination: Option<Name>) -> Result<*mut Info> {
    let info = libfabric::loaded().and_then(|libfabric| libfabric.new_info());
    let info = info.ok_or(Errno(libc::ENOMEM))?;
    // SAFETY: libfabric has just made it.
    let mut offer = unsafe { Description::of(Some(info)) };
    asked.answer(&mut offer);
    let [domain_key, endpoint_key] = asked.keys();
    (offer.domain.auth_key, offer.domain.auth_key_size) = allocated(domain_key);
    (offer.endpoint.auth_key, offer.endpoint.auth_key_size) = allocated(endpoint_key);
    offer.domain.name = allocated(NAME.to_bytes_with_nul()).0.cast();
    offer.fabric.name = allocated(NAME.to_bytes_with_nul()).0.cast();
    (offer.info.src_addr, offer.info.src_addrlen) = allocated(&source.0);
    if let Some(destination) = destination {
        (offer.info.dest_addr, offer.info.dest_addrlen) = allocated(&destination.0);
    }
    *info = offer.info;
    // SAFETY: libfabric allocated each attribute, at least as long as it is declared here.
    unsafe {
        *info.tx_attr = offer.tx;
        *info.rx_attr = offer.rx;
        *info.ep_attr = offer.endpoint;
        *info.domain_attr = offer.domain;
        *info.fabric_attr = offer.fabric;
    }
    Ok(info)
}
