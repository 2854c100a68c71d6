//! What the connection manager needs of the core.

use std::sync::Arc;

use burstwire_core::connection::Terms;
use burstwire_core::endpoint::{self as core, Config};
use burstwire_core::sys::fork::Local;
use burstwire_core::sys::time::{Clock, NEVER};
use burstwire_core::transport::Choice;
use burstwire_core::transport::datagram::completion::QueueSizes;
use burstwire_core::transport::datagram::engine::{Event, PeerPath};
use burstwire_core::transport::datagram::sealing::Token;
use burstwire_core::transport::rdma::{Mtu, Rdma};
use burstwire_core::transport::shm::Host;
use burstwire_core::transport::tcp::Role;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

use crate::adapter::{Adapter, LaneEnd};
use crate::arguments::Seconds;
use crate::blocking::{block, deadline, nanoseconds};
use crate::connection::{Connection, Details};
use crate::device::{Device, Route, TcpPort, os_error};
use crate::encryption::Encryption;
use crate::errors::own;
use crate::green::{self, Hub};
use crate::returns::{log_warnings, release};
use crate::sim::SimNetwork;

/// The attributes of `Limits` that size an endpoint.
#[derive(FromPyObject)]
struct Limits {
    qp_size: u32,
    tx_burst: u32,
    max_inline: usize,
    peer_timeout: f64,
    spin_time: f64,
    read_ahead: u64,
}

/// This and `Details` are read by position. PyO3 lets go of the interpreter when it first reads a field by name,
/// and a handshake must not.
#[derive(FromPyObject)]
struct Path(Route, u64, usize, Vec<usize>, u32, Vec<String>, bool);

#[pyclass(frozen, module = "burstwire._core")]
pub struct Endpoint {
    core: Local<Arc<core::Endpoint>>,
    subject: String,
    /// Why there is no shared memory, if it was asked for.
    #[pyo3(get)]
    shm_error: Option<String>,
}

impl Endpoint {
    pub fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Endpoint>> {
        own(py, &self.core, &self.subject)
    }

    fn host(&self, py: Python<'_>) -> PyResult<&Host> {
        self.core(py)?.shm.as_deref().ok_or_else(|| PyOSError::new_err("the endpoint has no shared memory"))
    }

    /// Queue pairs are slow to make and to connect, so the interpreter is released.
    fn with_lane(
        &self,
        py: Python<'_>,
        id: u64,
        mtu: u32,
        action: impl FnOnce(&Rdma, Mtu) -> Result<LaneEnd, String> + Send,
    ) -> PyResult<LaneEnd> {
        let core = self.core(py)?;
        py.detach(|| {
            let mtu = Mtu::new(mtu).ok_or("that is no InfiniBand MTU")?;
            action(&*core.rdma(id).ok_or("the connection is closed")?, mtu)
        })
        .map_err(PyOSError::new_err)
    }
}

fn event_tuple(py: Python<'_>, event: Event) -> PyResult<Py<PyAny>> {
    match event {
        Event::Control { from, message } => ("control", Route(from), message).into_py_any(py),
        Event::Undelivered { to, errno, message } => {
            ("undelivered", Route(to), errno, message).into_py_any(py)
        }
        Event::Early { id, from } => ("early", id, Route(from)).into_py_any(py),
        Event::Moved { id, to } => ("moved", id, Route(to)).into_py_any(py),
        Event::Lost { id, reason } => ("lost", id, reason.to_string()).into_py_any(py),
        Event::Released { id, lost, unreported } => ("released", id, lost, unreported).into_py_any(py),
        Event::WantsLane { id } => ("wants_lane", id).into_py_any(py),
        Event::DeviceDown(reason) => ("device_down", reason).into_py_any(py),
        Event::Failed(reason) => ("failed", reason).into_py_any(py),
    }
}

#[pymethods]
impl Endpoint {
    #[new]
    #[pyo3(signature = (id, devices, limits, shared_memory, network, adapter = None))]
    fn new(
        py: Python<'_>,
        id: u64,
        devices: Vec<Bound<'_, Device>>,
        limits: Limits,
        shared_memory: bool,
        network: Option<&SimNetwork>,
        adapter: Option<&Adapter>,
    ) -> PyResult<Self> {
        let devices = devices.iter().map(|device| device.get().take(py)).collect::<PyResult<Vec<_>>>()?;
        let mut verbs = adapter.map(|adapter| adapter.take(py)).transpose()?;
        let address = match (devices.first(), &mut verbs) {
            (Some(device), _) => device.local_address(),
            (None, Some((_, port))) => port.device().local_address(),
            (None, None) => return Err(PyOSError::new_err("an endpoint needs a device")),
        };
        let Limits { qp_size, tx_burst, max_inline, peer_timeout, spin_time, read_ahead } = limits;
        let config = Config {
            id,
            sizes: QueueSizes { qp_size, tx_burst, max_inline },
            peer_timeout: nanoseconds(peer_timeout),
            spin_time: nanoseconds(spin_time),
            read_ahead,
            clock: network.map_or(Ok(Clock::Real), |network| {
                network.network(py).map(|network| network.clock.clone())
            })?,
        };
        let host = shared_memory.then(|| Host::open(id, config.spin_time)).transpose();
        let shm_error = host.as_ref().err().map(ToString::to_string);
        let core =
            core::Endpoint::with_verbs(devices, verbs, host.ok().flatten(), config).map_err(os_error)?;
        Ok(Self { core: Local::new(core), subject: format!("endpoint {address}"), shm_error })
    }

    /// Raises in a forked child.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(drop)
    }

    #[getter]
    fn inherited(&self) -> bool {
        self.core.get().is_err()
    }

    fn reaches(&self, py: Python<'_>, route: Route) -> PyResult<bool> {
        Ok(self.core(py)?.reaches(&route.0))
    }

    fn send_control(&self, py: Python<'_>, route: Route, message: &[u8]) -> PyResult<()> {
        self.core(py).map(|core| core.send_control(route.0, message))
    }

    /// `send_control` for a client, which opens the route's TCP socket if it has one and that is not open.
    fn dial(&self, py: Python<'_>, route: Route, message: &[u8]) -> PyResult<()> {
        self.core(py).map(|core| core.dial(route.0, message))
    }

    /// It does nothing with a port that has been taken or closed.
    fn listen_tcp(&self, py: Python<'_>, port: &TcpPort) -> PyResult<()> {
        let core = self.core(py)?;
        port.take(py)?.map_or(Ok(()), |socket| core.listen_tcp(socket).map_err(os_error))
    }

    fn ticket(&self, py: Python<'_>) -> PyResult<u32> {
        Ok(self.core(py)?.ticket())
    }

    fn wake(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(|core| core.wake())
    }

    /// It waits only if nothing has come up since the last call.
    #[pyo3(signature = (timeout, poll = false))]
    fn next_events(&self, py: Python<'_>, timeout: Option<f64>, poll: bool) -> PyResult<Vec<Py<PyAny>>> {
        let core = self.core(py)?;
        let ticket = core.last_ticket();
        let mut events = core.take_events();
        if events.is_empty() && timeout.is_none_or(|seconds| seconds > 0.0) {
            py.detach(|| core.await_events(ticket, timeout.map_or(NEVER, nanoseconds), poll));
            events = core.take_events();
        }
        release(&core.returns);
        log_warnings(py, &core.returns);
        events.into_iter().map(|event| event_tuple(py, event)).collect()
    }

    /// Why the RDMA port carries nothing at present, if there is one and it does not.
    fn fabric_problem(&self, py: Python<'_>) -> PyResult<Option<String>> {
        Ok(self.core(py)?.fabric().and_then(|fabric| fabric.problem()))
    }

    /// Answers "wants_lane" on UDP.
    fn dial_lane(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        self.core(py)?.dial_lane(id).map_err(os_error)
    }

    fn open_lane(&self, py: Python<'_>, id: u64, mtu: u32) -> PyResult<LaneEnd> {
        self.with_lane(py, id, mtu, |rdma, mtu| rdma.open_lane(mtu).map(LaneEnd::from))
    }

    fn join_lane(
        &self,
        py: Python<'_>,
        id: u64,
        mtu: u32,
        theirs: LaneEnd,
        least_ack_timer: u8,
    ) -> PyResult<LaneEnd> {
        self.with_lane(py, id, mtu, |rdma, mtu| {
            rdma.join_lane(mtu, theirs.try_into()?, least_ack_timer).map(LaneEnd::from)
        })
    }

    /// Answers "wants_lane": with our end, to which the peer has connected, or with None.
    fn settle_lane(&self, py: Python<'_>, id: u64, ours: Option<LaneEnd>) -> PyResult<()> {
        let core = self.core(py)?;
        py.detach(|| match (core.rdma(id), ours.and_then(|ours| ours.try_into().ok())) {
            (Some(rdma), Some(ours)) => rdma.use_lane(ours),
            (Some(rdma), None) => rdma.give_up(),
            (None, _) => {}
        });
        Ok(())
    }

    /// In virtual time: polls once, and returns when that is next needed, in nanoseconds.
    fn drive(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.core(py)?.drive())
    }

    fn expect_memory(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        self.host(py)?.expect(id).map_err(os_error)
    }

    fn offer_memory(
        &self,
        py: Python<'_>,
        id: u64,
        endpoint_id: u64,
        remote_id: u64,
        window: u64,
    ) -> PyResult<()> {
        let host = self.host(py)?;
        host.offer(id, endpoint_id, remote_id, window).inspect_err(|_| host.discard(id)).map_err(os_error)
    }

    fn join_memory(
        &self,
        py: Python<'_>,
        id: u64,
        endpoint_id: u64,
        remote_id: u64,
        window: u64,
    ) -> PyResult<()> {
        let host = self.host(py)?;
        host.join(id, endpoint_id, remote_id, window).inspect_err(|_| host.discard(id)).map_err(os_error)
    }

    fn has_joined_memory(&self, py: Python<'_>, id: u64) -> PyResult<bool> {
        Ok(self.core(py)?.shm.as_ref().is_some_and(|host| host.is_joined(id)))
    }

    fn open(
        &self,
        py: Python<'_>,
        id: u64,
        remote_id: u64,
        route: Route,
        window: u64,
        encryption: Option<&Encryption>,
    ) -> PyResult<()> {
        self.core(py).map(|core| core.open(id, remote_id, route.0, window, encryption.map(|it| &it.0)))
    }

    fn promise_token(&self, py: Python<'_>, id: u64) -> PyResult<Token> {
        self.core(py)?.promise_token(id).map_err(os_error)
    }

    fn reveal_token(&self, py: Python<'_>, id: u64) -> PyResult<Option<Token>> {
        Ok(self.core(py)?.reveal_token(id))
    }

    fn establish(&self, py: Python<'_>, id: u64, path: Path, details: Details) -> PyResult<Connection> {
        let (Path(route, endpoint, initial_mtu, mtu_ladder, features, usable, is_client), limits) =
            (path, details.limits.bind(py));
        let path = PeerPath { route: route.0, endpoint, initial_mtu, mtu_ladder, features };
        let [window, max_message_size] =
            ["window", "max_message_size"].map(|name| limits.getattr(name)?.extract());
        let terms = Terms { window: window?, max_message_size: max_message_size? };
        let (name, transport) =
            (format!("connection to {}", details.peer.bind(py)), details.transport.bind(py));
        let role = if is_client { Role::Dials } else { Role::Accepts };
        let (transport, lane) =
            (&*transport.to_cow()?, usable.iter().any(|name| name == "tcp").then_some(role));
        let core =
            self.core(py)?.establish(id, &name, Choice { transport, lane }, path, terms).map_err(os_error)?;
        Ok(Connection::new(core, details))
    }

    fn discard(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        self.core(py).map(|core| core.discard(id))
    }

    fn disconnected(&self, py: Python<'_>, id: u64) -> PyResult<()> {
        self.core(py).map(|core| core.disconnected(id))
    }

    #[pyo3(signature = (clean = true))]
    fn close_connections(&self, py: Python<'_>, clean: bool) -> PyResult<()> {
        self.core(py).map(|core| py.detach(|| core.close_connections(clean)))
    }

    fn abort_connections(&self, py: Python<'_>) -> PyResult<()> {
        self.core(py).map(|core| py.detach(|| core.abort_connections()))
    }

    fn is_settled(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.core(py)?.is_settled())
    }

    fn drain(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let mut deadline = deadline(timeout);
        if let Some(hub) = Hub::for_wait(py, &deadline)? {
            green::until(&hub, None, &mut deadline, &self.subject, || self.is_settled(py))?;
        }
        let core = self.core(py)?;
        block(py, &mut deadline, &self.subject, |wait| core.drain(wait))
    }

    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        let core = self.core(py)?;
        py.detach(|| core.stop());
        release(&core.returns);
        log_warnings(py, &core.returns);
        Ok(())
    }

    fn counters(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, u64)>> {
        Ok(self.core(py)?.counters())
    }
}
