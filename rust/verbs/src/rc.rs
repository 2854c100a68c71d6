//! The reliable connected queue pair, for RDMA reads. A peer can read through it, and never write.

use crate::error::ensure;
use crate::queue_pair::{MAX_24_BITS, QueuePair};
use crate::sys::*;
use crate::{Buffer, CompletionQueue, Error, Mtu, ProtectionDomain, RemoteBuffer, Result, Route};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RcConfig {
    /// Keep no more reads outstanding.
    pub depth: u32,
    /// Lowered to the port's active MTU.
    pub mtu: Mtu,
}

/// What each end tells the other, along with its port's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RcOffer {
    pub queue_pair: u32,
    /// The first packet sequence number: random, so that packets of an earlier life match nothing.
    pub psn: u32,
    pub mtu: Mtu,
    /// The reads that this end can serve at once.
    pub reads: u8,
}

/// In the fabric's own codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RcTimers {
    /// 4.096 µs times two to this power, up to 31. Raised to the device's `local_ca_ack_delay`.
    pub ack_timer: u8,
    /// Up to 7.
    pub ack_retry: u8,
    /// Up to 31.
    pub rnr_timer: u8,
    /// Up to 7, which is endless.
    pub rnr_retry: u8,
}

impl Default for RcTimers {
    fn default() -> Self {
        Self { ack_timer: 16, ack_retry: 7, rnr_timer: 12, rnr_retry: 7 }
    }
}

pub struct RcQueuePair {
    pair: QueuePair,
    offer: RcOffer,
    connected: bool,
}

impl RcQueuePair {
    /// Makes a queue pair that waits for `connect`.
    pub fn new(domain: &ProtectionDomain, queue: &CompletionQueue, config: &RcConfig) -> Result<Self> {
        let context = domain.context();
        let pair = QueuePair::new(domain, IBV_QPT_RC, (queue, config.depth), (queue, 1), 0)?;
        let attr = ibv_qp_attr {
            pkey_index: context.partition().index,
            port_num: context.port().number,
            qp_access_flags: IBV_ACCESS_REMOTE_READ,
            ..Default::default()
        };
        pair.move_to(
            IBV_QPS_INIT,
            attr,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            "join the port",
        )?;
        let random = getrandom::u32().map_err(|error| {
            Error::os("draw a sequence number", error.raw_os_error().unwrap_or(libc::EIO))
        })?;
        let offer = RcOffer {
            queue_pair: pair.number,
            psn: random & MAX_24_BITS,
            mtu: config.mtu.min(context.port().active_mtu),
            // Devices set resources aside for each, and more than 16 gain nothing.
            reads: context.limits().max_qp_rd_atom.min(16) as u8,
        };
        Ok(Self { pair, offer, connected: false })
    }

    pub fn offer(&self) -> RcOffer {
        self.offer
    }

    /// Joins the peer's queue pair, and returns the path MTU: the smaller of the two offers. Read only
    /// once the peer has connected too. On RoCE this may block, like `AddressHandle::new`.
    pub fn connect(&mut self, route: &Route, peer: &RcOffer, timers: &RcTimers) -> Result<Mtu> {
        let RcTimers { ack_timer, ack_retry, rnr_timer, rnr_retry } = *timers;
        let fields = [
            ("ack_timer", ack_timer.into(), 31),
            ("ack_retry", ack_retry.into(), 7),
            ("rnr_timer", rnr_timer.into(), 31),
            ("rnr_retry", rnr_retry.into(), 7),
            ("the peer's queue pair number", peer.queue_pair, MAX_24_BITS),
            ("the peer's sequence number", peer.psn, MAX_24_BITS),
        ];
        for (name, value, most) in fields {
            ensure!(value <= most, "{name} must be 0 to {most}, not {value}");
        }
        ensure!(!self.connected, "queue pair {} is connected already", self.pair.number);
        let context = self.pair.domain.context();
        let reads = context.limits().max_qp_init_rd_atom.min(peer.reads.into()) as u8;
        ensure!(reads > 0, "{} cannot make RDMA reads from {}", context.name(), route.to);

        let mtu = self.offer.mtu.min(peer.mtu);
        let attr = ibv_qp_attr {
            ah_attr: route.attributes(context.port(), &context.gid())?,
            path_mtu: mtu.0,
            dest_qp_num: peer.queue_pair,
            rq_psn: peer.psn,
            max_dest_rd_atomic: self.offer.reads,
            min_rnr_timer: rnr_timer,
            sq_psn: self.offer.psn,
            max_rd_atomic: reads,
            timeout: ack_timer.max(context.limits().local_ca_ack_delay),
            retry_cnt: ack_retry,
            rnr_retry,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        let requester =
            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let action = format!("connect to {}", route.to);
        self.pair.move_to(IBV_QPS_RTR, attr, path | responder, &action)?;
        self.pair.move_to(IBV_QPS_RTS, attr, requester, &action)?;
        self.connected = true;
        Ok(mtu)
    }

    /// Fills `into` from the peer's memory, and always gives a completion. A failure ends the queue pair.
    ///
    /// # Safety
    /// `into` stays valid, and is neither read nor written, until its completion has been polled or the
    /// queue pair is dropped.
    pub unsafe fn post_read(&mut self, id: u64, into: Buffer, from: RemoteBuffer) -> Result<()> {
        let (len, most) = (into.len, self.pair.domain.context().port().max_msg_sz);
        ensure!(self.connected, "queue pair {} is not connected", self.pair.number);
        ensure!(len <= most, "a read of {len} bytes exceeds the port's max_msg_sz of {most}");
        let (sge, num_sge) = into.gather();
        let (opcode, send_flags) = (IBV_WR_RDMA_READ, IBV_SEND_SIGNALED);
        let mut raw = ibv_send_wr { wr_id: id, num_sge, opcode, send_flags, ..Default::default() };
        raw.wr.rdma = RdmaTarget { remote_addr: from.address, rkey: from.rkey };
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.pair.post(self.pair.post_send, &mut [(raw, sge)]) }
            .map(drop)
            .map_err(|failed| failed.error)
    }

    /// Stops serving the peer, and makes every outstanding read complete as flushed.
    pub fn set_error(&self) -> Result<()> {
        self.pair.set_error()
    }
}
