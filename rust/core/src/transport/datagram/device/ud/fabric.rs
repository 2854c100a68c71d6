//! An open RDMA port, and what the UD device and the RC queue pairs of one endpoint share.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use burstwire_verbs::{
    CompletionChannel, Context, LinkLayer, PortAddress, PortState, RcTimers, Result, Route, Wakeup, Wanted,
    devices, select,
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
}

impl Adapter {
    /// What is `None` is chosen, with a preference for the GID that is `local_ip`.
    pub fn open(
        device: Option<String>,
        port: Option<u8>,
        gid_index: Option<u8>,
        local_ip: Option<IpAddr>,
    ) -> Result<Self> {
        let context = Context::open(&select(&devices()?, &Wanted { device, port, gid_index, local_ip })?)?;
        let channel = CompletionChannel::new(&context)?;
        let wakeup = Wakeup::new(&channel)?;
        Ok(Self { _descriptors: Foreign::new(&wakeup.descriptors()), wakeup, channel, context })
    }

    /// The device's name, and the numbers of the port and the GID.
    pub fn choice(&self) -> (&str, u8, u8) {
        (self.context.name(), self.context.port().number, self.context.gid().index)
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

    /// Why the port is not what it was when we opened it, if it is not.
    pub(crate) fn examine(&self) -> Option<String> {
        let (was, gid) = (self.context.port(), self.context.gid());
        match self.context.query_port() {
            Err(error) => Some(error.to_string()),
            Ok(port) if port.state != PortState::Active => Some(format!("the port is {}", port.state)),
            Ok(port) if port.lid != was.lid || !port.gids.contains(gid) => {
                Some(format!("the port no longer has the address {}", self.context.address()))
            }
            Ok(_) => None,
        }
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
        let Settings { hop_limit, traffic_class, .. } = self.settings;
        let plain = Route::new(PortAddress { gid: to.gid, lid: to.lid });
        Route { service_level: to.service_level, hop_limit, traffic_class, ..plain }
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
