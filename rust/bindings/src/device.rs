//! Devices before an endpoint takes them, and the addresses that they reach.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::Mutex;

use burstwire_core::sys::fork::Local;
use burstwire_core::sys::lock;
use burstwire_core::sys::tcp::TcpSocket;
use burstwire_core::transport::datagram::device::udp::{Udp, link_mtu};
use burstwire_core::transport::datagram::device::{self as core, Address, IbAddress};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::errors::own;

/// Keeps the `errno`, which PyO3's own conversion drops.
pub fn os_error(error: std::io::Error) -> PyErr {
    let text = error.to_string();
    match error.raw_os_error() {
        Some(errno) => {
            PyOSError::new_err((errno, text.split(" (os error").next().unwrap_or_default().to_owned()))
        }
        None => PyOSError::new_err(text),
    }
}

fn socket_address(ip: &str, port: u16, scope_id: u32) -> PyResult<SocketAddr> {
    Ok(match ip.parse::<IpAddr>()? {
        IpAddr::V4(ip) => (ip, port).into(),
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, scope_id).into(),
    })
}

/// The way to one peer endpoint.
#[pyclass(frozen, eq, hash, from_py_object, module = "burstwire._core")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Route(pub Address);

#[pymethods]
impl Route {
    #[staticmethod]
    fn ip(ip: &str, port: u16, scope_id: u32) -> PyResult<Self> {
        Ok(Self(Address::Ip { remote: socket_address(ip, port, scope_id)?, local: None }))
    }

    #[staticmethod]
    fn ib(gid: &str, queue_pair: u32, lid: u16, service_level: u8) -> PyResult<Self> {
        let gid = match gid.parse()? {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Ok(Self(Address::Ib(IbAddress { gid, lid, queue_pair, service_level, needs_grh: false })))
    }

    /// The way to the same port over TCP, by a socket that `Endpoint.dial` opens for the connection `id`.
    fn over_tcp(&self, id: u64) -> Self {
        let Address::Ip { remote, .. } = self.0 else { return *self };
        Self(Address::Tcp { remote, socket: id })
    }

    #[getter]
    fn is_tcp(&self) -> bool {
        matches!(self.0, Address::Tcp { .. })
    }

    #[getter]
    fn needs_grh(&self) -> bool {
        matches!(self.0, Address::Ib(to) if to.needs_grh)
    }

    /// The same route, on which InfiniBand packets carry a routing header.
    fn with_grh(&self) -> Self {
        let Address::Ib(to) = self.0 else { return *self };
        Self(Address::Ib(IbAddress { needs_grh: true, ..to }))
    }

    #[getter]
    fn is_ib(&self) -> bool {
        matches!(self.0, Address::Ib(_))
    }

    /// `(ip, port, scope_id)`, or on a fabric `(gid, queue_pair, lid)`.
    #[getter]
    fn socket_address(&self) -> (String, u32, u32) {
        match self.0 {
            Address::Ip { remote, .. } | Address::Tcp { remote, .. } => {
                let scope_id = if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 };
                (remote.ip().to_string(), remote.port().into(), scope_id)
            }
            Address::Ib(to) => (to.gid.to_canonical().to_string(), to.queue_pair, to.lid.into()),
        }
    }

    /// The MTU of the first link on the way, if the kernel knows a way.
    fn link_mtu(&self) -> Option<usize> {
        let Address::Ip { remote, .. } = self.0 else { return None };
        link_mtu(remote).ok()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct Device {
    open: Local<Mutex<Option<Box<dyn core::Device>>>>,
    #[pyo3(get)]
    name: &'static str,
    #[pyo3(get)]
    address: Route,
    /// The most that it allows of each parameter.
    #[pyo3(get)]
    maxima: HashMap<&'static str, usize>,
}

impl Device {
    pub fn new(device: impl core::Device + 'static) -> Self {
        let limits = device.limits();
        let maxima = [("qp_size", limits.max_requests as usize), ("mtu", limits.max_datagram)].into();
        let (name, address) = (device.name(), Route(device.local_address()));
        Self { open: Local::new(Mutex::new(Some(Box::new(device)))), name, address, maxima }
    }

    pub fn take(&self, py: Python<'_>) -> PyResult<Box<dyn core::Device>> {
        let device = lock(own(py, &self.open, self.name)?).take();
        device.ok_or_else(|| PyValueError::new_err("the device is closed, or belongs to an endpoint"))
    }
}

#[pymethods]
impl Device {
    #[staticmethod]
    fn udp(ip: &str, port: u16, scope_id: u32, socket_buffer: usize) -> PyResult<Self> {
        Udp::bind(socket_address(ip, port, scope_id)?, socket_buffer).map(Self::new).map_err(os_error)
    }

    /// Gives the device back, unless an endpoint has it.
    fn close(&self, py: Python<'_>) {
        self.take(py).ok();
    }
}

/// A TCP port that is bound, and that `Endpoint.listen_tcp` may take.
#[pyclass(frozen, module = "burstwire._core")]
pub struct TcpPort(Local<Mutex<Option<TcpSocket>>>);

impl TcpPort {
    pub fn take(&self, py: Python<'_>) -> PyResult<Option<TcpSocket>> {
        Ok(lock(own(py, &self.0, "TCP port")?).take())
    }
}

#[pymethods]
impl TcpPort {
    /// It has the address and the number of a UDP port.
    #[new]
    fn new(beside: Route) -> PyResult<Self> {
        let Address::Ip { remote, .. } = beside.0 else {
            return Err(PyValueError::new_err("that is no IP address"));
        };
        Ok(Self(Local::new(Mutex::new(Some(TcpSocket::bind(remote).map_err(os_error)?)))))
    }

    /// Gives the port back, unless an endpoint has it.
    fn close(&self, py: Python<'_>) {
        self.take(py).ok();
    }
}
