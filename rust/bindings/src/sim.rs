//! The simulated network.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burstwire_core::Error;
use burstwire_core::operation::{Driver, Operation};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::{Clock, SECOND};
use burstwire_core::transport::datagram::device::sim::{Conditions, Network};
use burstwire_core::wake::wait::Step;
use pyo3::prelude::*;

use crate::blocking::nanoseconds;
use crate::buffers::Export;
use crate::connection::Connection;
use crate::device::{Device, os_error};
use crate::errors::{config_error, own};
use crate::returns::release;

/// A seeded network within this process. Endpoints join it with `transport=network`.
#[pyclass(frozen, module = "burstwire._core")]
pub struct SimNetwork(Local<Arc<Network>>);

fn checked(py: Python<'_>, odds: [f64; 4], delay: f64, mtu: usize) -> PyResult<Conditions> {
    let [loss, duplicate, reorder, corrupt] = odds;
    let mut named = ["loss", "duplicate", "reorder", "corrupt"].into_iter().zip(odds);
    if let Some((name, value)) = named.find(|(_, value)| !(0.0..=1.0).contains(value)) {
        return Err(config_error(py, format!("{name}={value} is not valid: use a probability from 0 to 1")));
    }
    if !(0.0..=3600.0).contains(&delay) {
        return Err(config_error(py, format!("delay={delay} is not valid: use 0 to 3600 seconds")));
    }
    Ok(Conditions { loss, duplicate, reorder, corrupt, delay_ns: nanoseconds(delay), mtu })
}

impl SimNetwork {
    pub fn network(&self, py: Python<'_>) -> PyResult<&Arc<Network>> {
        own(py, &self.0, "simulated network")
    }
}

#[pymethods]
impl SimNetwork {
    #[new]
    #[pyo3(signature = (seed, *, loss=0.0, duplicate=0.0, reorder=0.0, corrupt=0.0, delay=0.0, mtu=1472, virtual_time=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        seed: u64,
        loss: f64,
        duplicate: f64,
        reorder: f64,
        corrupt: f64,
        delay: f64,
        mtu: usize,
        virtual_time: bool,
    ) -> PyResult<Self> {
        let conditions = checked(py, [loss, duplicate, reorder, corrupt], delay, mtu)?;
        let clock = if virtual_time { Clock::Manual(Arc::new(AtomicU64::new(SECOND))) } else { Clock::Real };
        Ok(Self(Local::new(Network::new(seed, conditions, clock))))
    }

    fn bind(&self, py: Python<'_>, port: u16) -> PyResult<Device> {
        self.network(py)?.bind(port).map(Device::new).map_err(os_error)
    }

    /// Changes the conditions that are named.
    #[pyo3(signature = (*, loss=None, duplicate=None, reorder=None, corrupt=None, delay=None, mtu=None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn configure(
        &self,
        py: Python<'_>,
        loss: Option<f64>,
        duplicate: Option<f64>,
        reorder: Option<f64>,
        corrupt: Option<f64>,
        delay: Option<f64>,
        mtu: Option<usize>,
    ) -> PyResult<()> {
        let network = self.network(py)?;
        let old = network.conditions();
        let odds =
            [(loss, old.loss), (duplicate, old.duplicate), (reorder, old.reorder), (corrupt, old.corrupt)];
        let delay = delay.unwrap_or(old.delay_ns as f64 / 1e9);
        network.set_conditions(checked(
            py,
            odds.map(|(new, old)| new.unwrap_or(old)),
            delay,
            mtu.unwrap_or(old.mtu),
        )?);
        Ok(())
    }

    /// Cuts or restores the way from one port to another.
    fn set_cut(&self, py: Python<'_>, source: u16, destination: u16, cut: bool) -> PyResult<()> {
        self.network(py).map(|network| network.set_cut(source, destination, cut))
    }

    /// As a NAT would: from now on `seen_by` knows the node at `port` only as `outside`.
    fn rebind(&self, py: Python<'_>, port: u16, seen_by: u16, outside: u16) -> PyResult<()> {
        self.network(py).map(|network| network.rebind(port, seen_by, outside))
    }

    /// Cuts a group of ports off from all others, or undoes one such cut.
    fn set_partition(&self, py: Python<'_>, ports: BTreeSet<u16>, cut: bool) -> PyResult<()> {
        self.network(py).map(|network| network.set_partition(ports, cut))
    }

    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, u64>> {
        Ok(self.network(py)?.stats().list().into_iter().collect())
    }

    /// Whether time stands still until `advance_to`. Endpoints then have no threads.
    #[getter]
    fn virtual_time(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(matches!(self.network(py)?.clock, Clock::Manual(_)))
    }

    #[getter]
    fn now_ns(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.network(py)?.clock.now())
    }

    fn advance_to(&self, py: Python<'_>, time_ns: u64) -> PyResult<()> {
        let Clock::Manual(time) = &self.network(py)?.clock else {
            return Err(config_error(py, "this network runs in real time".into()));
        };
        time.fetch_max(time_ns, Ordering::Relaxed);
        Ok(())
    }

    /// When the next datagram reaches a port, or 2**64 - 1.
    fn next_arrival_ns(&self, py: Python<'_>, port: u16) -> PyResult<u64> {
        Ok(self.network(py)?.next_arrival(port))
    }

    /// `(next_arrival_ns, port)` wherever that time has moved forward since the last call.
    fn take_woken(&self, py: Python<'_>) -> PyResult<Vec<(u64, u16)>> {
        Ok(self.network(py)?.take_woken())
    }

    /// A `send` in steps, since nothing may wait in virtual time.
    #[staticmethod]
    fn begin_send(connection: Bound<'_, Connection>, message: &Bound<'_, PyAny>) -> PyResult<SimSend> {
        let buffer = Export::readable(message)?;
        let operation = connection.get().start(message.py(), |core| core.send(Driver::Task, buffer))?;
        Ok(SimSend { operation, connection: connection.unbind() })
    }
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct SimSend {
    operation: Operation,
    connection: Py<Connection>,
}

#[pymethods]
impl SimSend {
    /// Goes on to the next point at which a real `send` could time out: "done", "moved" or "blocked".
    fn step(&self, py: Python<'_>) -> PyResult<&'static str> {
        loop {
            match self.operation.step() {
                Step::Committed => {}
                Step::Done(_) => break,
                Step::Moved(_) => return Ok("moved"),
                Step::Blocked => return Ok("blocked"),
            }
        }
        release(self.operation.connection().returns());
        self.operation.take().map(|_| "done").map_err(|error| self.connection.get().error(py, &error))
    }

    fn cancel(&self) {
        self.operation.give_up(Error::Interrupted);
    }
}
