//! An open RDMA port, and what the UD device and the RC queue pairs of one endpoint share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use burstwire_verbs::{
    CompletionChannel, Context, LinkLayer, PortAddress, RcTimers, Result, Route, Wakeup, Wanted, choose,
};

use crate::sys::fork::Foreign;
use crate::sys::lock;
use crate::transport::datagram::device::IbAddress;
use crate::wake::signal::Signal;

/// An RDMA port on which nothing has been sized yet.
pub struct Adapter {
    _descriptors: Foreign,
    pub(crate) wakeup: Wakeup,
    pub(crate) channel: CompletionChannel,
    pub(crate) context: Context,
    /// The number of the UD queue pair that has replaced the first one, or 0.
    pub new_queue_pair: Arc<AtomicU32>,
}

impl Adapter {
    pub fn open(wanted: &Wanted) -> Result<Self> {
        let context = Context::open(&choose(wanted)?)?;
        let channel = CompletionChannel::new(&context)?;
        let wakeup = Wakeup::new(&channel)?;
        let _descriptors = Foreign::new(&wakeup.descriptors());
        Ok(Self { _descriptors, wakeup, channel, context, new_queue_pair: Arc::default() })
    }

    /// The device's name, the numbers of the port and the GID, and the P_Key.
    pub fn choice(&self) -> (&str, u8, u8, u16) {
        let context = &self.context;
        (context.name(), context.port().number, context.gid().index, context.partition().pkey)
    }

    /// The most that it allows of each parameter.
    pub fn maxima(&self) -> [(&'static str, u32); 5] {
        let (limits, port) = (self.context.limits(), self.context.port());
        [
            ("qp_size", limits.max_qp_wr),
            ("cq_size", limits.max_cqe),
            ("ib_mtu", port.active_mtu.bytes()),
            ("max_transfer_size", port.max_msg_sz),
            ("max_rc_pairs", limits.max_qp.saturating_sub(1)),
        ]
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        self.context.port().link_layer == LinkLayer::InfiniBand
    }
}

/// The parameters that verbs uses, as the registry settled them.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub cq_size: u32,
    pub max_transfer_size: usize,
    pub max_rc_pairs: usize,
    pub timers: RcTimers,
    pub hop_limit: u8,
    pub traffic_class: u8,
    /// `None` takes that of each peer's address.
    pub service_level: Option<u8>,
}

/// Of RDMA, on one connection or on a whole endpoint.
#[derive(Default)]
pub(crate) struct RdmaStats {
    pub bytes_sent: AtomicU64,
    pub bytes_received: AtomicU64,
    pub reads: AtomicU64,
    pub failed_reads: AtomicU64,
    pub declined: AtomicU64,
    pub failed_registrations: AtomicU64,
    pub refused_pairs: AtomicU64,
}

impl RdmaStats {
    pub fn list(&self) -> Vec<(&'static str, u64)> {
        let named = [
            ("rdma_bytes_sent", &self.bytes_sent),
            ("rdma_bytes_received", &self.bytes_received),
            ("rdma_reads", &self.reads),
            ("rdma_failed_reads", &self.failed_reads),
            ("rdma_declined", &self.declined),
            ("failed_registrations", &self.failed_registrations),
            ("rc_refused", &self.refused_pairs),
        ];
        named.map(|(name, count)| (name, count.load(Relaxed))).into()
    }
}

pub struct Fabric {
    pub(crate) adapter: Adapter,
    pub(crate) settings: Settings,
    pub(crate) stats: RdmaStats,
    pub(crate) rc_pairs: AtomicUsize,
    problem: Mutex<Option<String>>,
    /// Of the connections that wait for an RDMA read, and how many they are.
    readers: Mutex<Vec<Arc<Signal>>>,
    reading: AtomicUsize,
}

impl Fabric {
    pub fn new(adapter: Adapter, settings: Settings) -> Arc<Self> {
        let (stats, rc_pairs, problem, readers, reading) = Default::default();
        Arc::new(Self { adapter, settings, stats, rc_pairs, problem, readers, reading })
    }

    /// Why nothing can be sent at present.
    pub fn problem(&self) -> Option<String> {
        lock(&self.problem).clone()
    }

    pub(crate) fn set_problem(&self, problem: Option<String>) {
        *lock(&self.problem) = problem;
    }

    pub(crate) fn route(&self, to: &IbAddress) -> Route {
        let Settings { hop_limit, traffic_class, service_level, .. } = self.settings;
        let plain = Route::new(PortAddress { gid: to.gid, lid: to.lid });
        let service_level = service_level.unwrap_or(to.service_level);
        Route { service_level, needs_grh: to.needs_grh, hop_limit, traffic_class, ..plain }
    }

    pub(crate) fn add_reader(&self, signal: &Arc<Signal>) {
        lock(&self.readers).push(signal.clone());
        self.reading.fetch_add(1, Relaxed);
    }

    pub(crate) fn remove_reader(&self, signal: &Arc<Signal>) {
        lock(&self.readers).retain(|other| !Arc::ptr_eq(other, signal));
        self.reading.fetch_sub(1, Relaxed);
    }

    #[inline]
    pub(crate) fn has_readers(&self) -> bool {
        self.reading.load(Relaxed) > 0
    }

    pub(crate) fn wake_readers(&self) {
        lock(&self.readers).iter().for_each(|signal| signal.notify());
    }
}
