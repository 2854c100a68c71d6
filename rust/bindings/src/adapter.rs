//! An RDMA port on its way to an endpoint: first opened, so that it can cap the parameters, and then sized.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::transport::datagram::completion::{QueuePair, QueueSizes};
use burstwire_core::transport::datagram::device::ud::{self as core, Fabric, Settings, Ud};
use burstwire_core::transport::rdma::{Mtu, RcOffer, RcTimers};
use burstwire_verbs::Wanted;
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::device::Route;
use crate::errors::own;

/// The attributes of `Limits` that verbs uses.
#[derive(FromPyObject)]
struct Limits {
    qp_size: u32,
    cq_size: u32,
    tx_burst: u32,
    max_inline: usize,
    max_transfer_size: usize,
    max_rc_pairs: usize,
    ack_timer: u8,
    ack_retry: u8,
    rnr_timer: u8,
    rnr_retry: u8,
    hop_limit: u8,
    tclass: u8,
    service_level: i8,
}

/// One end of an RC connection: the queue pair, its first sequence number, its MTU and the reads that it serves.
#[derive(FromPyObject, IntoPyObject)]
pub struct LaneEnd(u32, u32, u32, u8);

impl From<RcOffer> for LaneEnd {
    fn from(RcOffer { queue_pair, psn, mtu, reads }: RcOffer) -> Self {
        Self(queue_pair, psn, mtu.bytes(), reads)
    }
}

impl TryFrom<LaneEnd> for RcOffer {
    type Error = String;

    fn try_from(LaneEnd(queue_pair, psn, mtu, reads): LaneEnd) -> Result<Self, String> {
        let mtu = Mtu::new(mtu).ok_or_else(|| format!("{mtu} is no InfiniBand MTU"))?;
        Ok(Self { queue_pair, psn, mtu, reads })
    }
}

#[derive(Default)]
enum Stage {
    Open(Box<core::Adapter>),
    Started(Arc<Fabric>, Box<QueuePair>),
    #[default]
    Gone,
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct Adapter {
    stage: Local<Mutex<Stage>>,
    /// The device's name, the numbers of the port and the GID, and the P_Key.
    #[pyo3(get)]
    choice: (String, u8, u8, u16),
    /// The most that it allows of each parameter.
    #[pyo3(get)]
    maxima: [(&'static str, u32); 5],
    new_queue_pair: Arc<AtomicU32>,
}

fn failure(error: impl ToString) -> PyErr {
    PyOSError::new_err(error.to_string())
}

impl Adapter {
    fn leave_stage(&self, py: Python<'_>) -> PyResult<Stage> {
        Ok(std::mem::take(&mut lock(own(py, &self.stage, &self.choice.0)?)))
    }

    pub fn take(&self, py: Python<'_>) -> PyResult<(Arc<Fabric>, QueuePair)> {
        match self.leave_stage(py)? {
            Stage::Started(fabric, port) => Ok((fabric, *port)),
            _ => Err(PyValueError::new_err("the adapter has not been started, or belongs to an endpoint")),
        }
    }
}

#[pymethods]
impl Adapter {
    #[new]
    fn new(
        py: Python<'_>,
        device: Option<String>,
        port: Option<u8>,
        gid_index: Option<u8>,
        local_ip: Option<&str>,
        pkey: Option<u16>,
    ) -> PyResult<Self> {
        let local_ip = local_ip.map(str::parse).transpose()?;
        let wanted = Wanted { device, port, gid_index, local_ip, pkey };
        let adapter = py.detach(|| core::Adapter::open(&wanted)).map_err(failure)?;
        let (name, port, gid_index, pkey) = adapter.choice();
        let (choice, maxima) = ((name.into(), port, gid_index, pkey), adapter.maxima());
        let new_queue_pair = adapter.new_queue_pair.clone();
        Ok(Self { stage: Local::new(Stage::Open(adapter.into()).into()), choice, maxima, new_queue_pair })
    }

    /// The number of the UD queue pair that has replaced the one from `start`, or 0.
    #[getter]
    fn new_queue_pair(&self) -> u32 {
        self.new_queue_pair.load(Relaxed)
    }

    /// Makes the UD queue pair and its pools. Returns its address and its inline limit.
    fn start(&self, py: Python<'_>, limits: Limits) -> PyResult<(Route, usize)> {
        let Stage::Open(adapter) = self.leave_stage(py)? else {
            return Err(PyValueError::new_err("the adapter is closed, or has been started"));
        };
        let Limits { qp_size, tx_burst, max_inline, ack_timer, ack_retry, rnr_timer, rnr_retry, .. } = limits;
        let sizes = QueueSizes { qp_size, tx_burst, max_inline };
        let settings = Settings {
            cq_size: limits.cq_size,
            max_transfer_size: limits.max_transfer_size,
            max_rc_pairs: limits.max_rc_pairs,
            timers: RcTimers { ack_timer, ack_retry, rnr_timer, rnr_retry },
            hop_limit: limits.hop_limit,
            traffic_class: limits.tclass,
            service_level: limits.service_level.try_into().ok(),
        };
        let fabric = Fabric::new(*adapter, settings);
        let mut port = py.detach(|| {
            let device = Ud::new(fabric.clone(), sizes).map_err(failure)?;
            QueuePair::new(Box::new(device), sizes).map_err(failure)
        })?;
        let made = (Route(port.device().local_address()), port.limits.max_inline);
        *lock(own(py, &self.stage, &self.choice.0)?) = Stage::Started(fabric, port.into());
        Ok(made)
    }

    /// Gives the port back, unless an endpoint has it.
    fn close(&self, py: Python<'_>) {
        self.leave_stage(py).ok();
    }
}
