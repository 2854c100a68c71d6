//! The unreliable datagram queue pair: one for any number of peers.

use crate::error::ensure;
use crate::queue_pair::{MAX_24_BITS, QueuePair};
use crate::sys::*;
use crate::{
    AddressHandle, Buffer, Completion, CompletionQueue, Failure, GRH_LEN, LinkLayer, PortAddress, PostError,
    ProtectionDomain, Result,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdConfig {
    pub send_depth: u32,
    pub recv_depth: u32,
    /// A wish: `limits` has what the device granted.
    pub max_inline: u32,
    /// Datagrams with any other Q_Key are dropped.
    pub qkey: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdLimits {
    /// Keep no more sends outstanding. An unsignalled one counts until a later completion has been polled.
    pub send_depth: u32,
    pub recv_depth: u32,
    pub max_inline: u32,
    /// The longest send: the port's active MTU.
    pub mtu: u32,
    /// The shortest receive buffer: the routing header and the port's largest MTU. The active MTU is not
    /// enough, since a peer's may be larger, and on Soft-RoCE an overflow is a queue pair error.
    pub recv_len: u32,
}

#[derive(Clone)]
pub struct Destination {
    pub handle: AddressHandle,
    pub queue_pair: u32,
    pub qkey: u32,
}

#[derive(Clone, Copy)]
pub struct SendRequest<'a> {
    pub id: u64,
    pub buffer: Buffer,
    pub to: &'a Destination,
    /// Gives a completion even on success.
    pub signalled: bool,
    /// The doorbell copies the bytes, so they need not be registered.
    pub inline: bool,
}

/// What a receive brought. The payload starts `GRH_LEN` bytes into the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    pub len: u32,
    pub from: PortAddress,
    pub queue_pair: u32,
    pub service_level: u8,
}

pub struct UdQueuePair {
    pair: QueuePair,
    limits: UdLimits,
    link_layer: LinkLayer,
    qkey: u32,
    sends: Vec<(ibv_send_wr, ibv_sge)>,
    receives: Vec<(ibv_recv_wr, ibv_sge)>,
    /// The address handle of each recent send, in a ring with room for a full send queue and a full batch.
    /// By the time a slot comes round again, its send must have left the device's queue.
    handles: Box<[Option<AddressHandle>]>,
    /// The slot of the first staged send.
    next_handle: usize,
}

// SAFETY: the staged requests point only at what their callers have lent to the device, and at address
// handles that the queue pair holds. None of it is tied to a thread.
unsafe impl Send for UdQueuePair {}
// SAFETY: the staged requests are reached only through `&mut self`.
unsafe impl Sync for UdQueuePair {}

impl UdQueuePair {
    /// Makes a queue pair that is ready to send and receive. The two queues may be the same.
    pub fn new(
        domain: &ProtectionDomain,
        sent: &CompletionQueue,
        received: &CompletionQueue,
        config: &UdConfig,
    ) -> Result<Self> {
        let UdConfig { send_depth, recv_depth, max_inline, qkey } = *config;
        ensure!(qkey < 1 << 31, "the Q_Key {qkey:#x} has its top bit set, which needs privilege");
        let port = domain.context().port();
        let mtu = port.active_mtu.bytes();
        let pair = QueuePair::new(
            domain,
            IBV_QPT_UD,
            (sent, send_depth),
            (received, recv_depth),
            max_inline.min(mtu),
        )?;

        Self::start(&pair, qkey)?;

        let max_inline = pair.granted.max_inline_data.min(mtu);
        let recv_len = GRH_LEN as u32 + port.max_mtu.bytes().max(mtu);
        let slots = pair.granted.max_send_wr.max(send_depth) as usize + send_depth as usize;
        Ok(Self {
            pair,
            limits: UdLimits { send_depth, recv_depth, max_inline, mtu, recv_len },
            link_layer: port.link_layer,
            qkey,
            sends: Vec::new(),
            receives: Vec::new(),
            handles: vec![None; slots.next_power_of_two()].into(),
            next_handle: 0,
        })
    }

    fn start(pair: &QueuePair, qkey: u32) -> Result<()> {
        let context = pair.domain.context();
        let (port_num, pkey_index) = (context.port().number, context.partition().index);
        let attr = ibv_qp_attr { qkey, pkey_index, port_num, ..Default::default() };
        pair.move_to(IBV_QPS_INIT, attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, "join the port")?;
        pair.move_to(IBV_QPS_RTR, attr, 0, "start receiving")?;
        pair.move_to(IBV_QPS_RTS, attr, IBV_QP_SQ_PSN, "start sending")
    }

    /// Brings the queue pair back from an error. It forgets every request, staged or posted. Some providers
    /// leave old completions in the queues, for the caller to discard.
    ///
    /// The number stays if the device can reset a queue pair. Intel's irdma cannot, so there it changes.
    pub fn restart(&mut self) -> Result<()> {
        self.sends.clear();
        self.receives.clear();
        let reset = || {
            self.pair.set_error()?;
            self.pair.move_to(IBV_QPS_RESET, ibv_qp_attr::default(), 0, "reset the work queues")?;
            Self::start(&self.pair, self.qkey)
        };
        if reset().is_err() {
            self.pair.replace()?;
            Self::start(&self.pair, self.qkey)?;
        }
        self.handles.fill(None);
        Ok(())
    }

    pub fn number(&self) -> u32 {
        self.pair.number
    }

    pub fn limits(&self) -> &UdLimits {
        &self.limits
    }

    /// Adds a send to the batch that `post_sends` will post. One that is refused leaves the batch as it was.
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until this send or a later one has completed, the post has
    /// failed, or the queue pair is dropped; if inline, only until `post_sends` returns.
    #[inline]
    pub unsafe fn stage_send(&mut self, request: SendRequest<'_>) -> Result<()> {
        let SendRequest { id, buffer, to, signalled, inline } = request;
        let (UdLimits { mtu, max_inline, send_depth, .. }, len) = (self.limits, buffer.len);
        // Soft-RoCE would report success and send nothing.
        ensure!(len <= mtu, "a datagram of {len} bytes exceeds the port's MTU of {mtu}");
        ensure!(
            !inline || len <= max_inline,
            "an inline send of {len} bytes exceeds the limit of {max_inline}"
        );
        ensure!(to.queue_pair <= MAX_24_BITS, "{:#x} is no queue pair's number", to.queue_pair);
        ensure!(
            to.handle.domain().raw() == self.pair.domain.raw(),
            "the address handle belongs to another domain"
        );
        if self.sends.len() == send_depth as usize {
            return Err(self.pair.post_error(libc::ENOMEM));
        }

        let ah = to.handle.raw();
        let slot = &mut self.handles[(self.next_handle + self.sends.len()) & (self.handles.len() - 1)];
        // A stream to one peer touches no reference count.
        if slot.as_ref().is_none_or(|held| held.raw() != ah) {
            *slot = Some(to.handle.clone());
        }

        let (sge, num_sge) = buffer.gather();
        let send_flags =
            if signalled { IBV_SEND_SIGNALED } else { 0 } | if inline { IBV_SEND_INLINE } else { 0 };
        let mut raw =
            ibv_send_wr { wr_id: id, num_sge, opcode: IBV_WR_SEND, send_flags, ..Default::default() };
        raw.wr.ud = UdTarget { ah, remote_qpn: to.queue_pair, remote_qkey: to.qkey };
        self.sends.push((raw, sge));
        Ok(())
    }

    /// The doorbell: posts the staged sends in one call, and counts them. The batch is empty afterwards.
    #[inline]
    pub fn post_sends(&mut self) -> std::result::Result<usize, PostError> {
        // SAFETY: the callers of `stage_send` vouched for the buffers, and `handles` holds the rest.
        let result = unsafe { self.pair.post(self.pair.post_send, &mut self.sends) };
        self.sends.clear();
        let (Ok(posted) | Err(PostError { posted, .. })) = result;
        self.next_handle = (self.next_handle + posted) & (self.handles.len() - 1);
        result
    }

    /// Adds a buffer of at least `recv_len` bytes to the batch that `post_receives` will post.
    ///
    /// # Safety
    /// The buffer stays valid, and is neither read nor written, until its completion has been polled, the
    /// post has failed, or the queue pair is dropped.
    #[inline]
    pub unsafe fn stage_receive(&mut self, id: u64, buffer: Buffer) -> Result<()> {
        let (len, least) = (buffer.len, self.limits.recv_len);
        ensure!(
            len >= least,
            "a receive buffer of {len} bytes is too short: any datagram must fit, so {least}"
        );
        if self.receives.len() == self.limits.recv_depth as usize {
            return Err(self.pair.post_error(libc::ENOMEM));
        }
        let (sge, num_sge) = buffer.gather();
        self.receives.push((ibv_recv_wr { wr_id: id, num_sge, ..Default::default() }, sge));
        Ok(())
    }

    /// Posts the staged receives in one call, and counts them. The batch is empty afterwards.
    #[inline]
    pub fn post_receives(&mut self) -> std::result::Result<usize, PostError> {
        // SAFETY: the callers of `stage_receive` vouched for the buffers.
        let result = unsafe { self.pair.post(self.pair.post_recv, &mut self.receives) };
        self.receives.clear();
        result
    }

    /// Reads a receive's completion, together with the start of its buffer.
    #[inline]
    pub fn datagram(
        &self,
        completion: &Completion,
        header: &[u8; GRH_LEN],
    ) -> std::result::Result<Datagram, Failure> {
        completion.result()?;
        let raw = &completion.0;
        Ok(Datagram {
            len: raw.byte_len.saturating_sub(GRH_LEN as u32),
            from: PortAddress::of_sender(self.link_layer, raw, header),
            queue_pair: raw.src_qp & MAX_24_BITS,
            service_level: raw.sl,
        })
    }

    /// Ends the queue pair's work: every outstanding request completes as flushed.
    pub fn set_error(&self) -> Result<()> {
        self.pair.set_error()
    }
}
