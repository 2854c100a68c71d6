//! A mesh as its Python half sees it, which dials for it and makes its groups.

use std::sync::Arc;

use burstwire_core::sys::fork::Local;
use burstwire_group::{self as core, Id, Place};
use pyo3::prelude::*;

use crate::arguments::Seconds;
use crate::blocking::{block, deadline};
use crate::connection::Connection;
use crate::endpoint::Endpoint;
use crate::errors::{own, refused};
use crate::group::group_error;
use crate::returns::release;

/// A group that is open for as long as this lives.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Membership(Local<Arc<core::Group>>);

impl Membership {
    pub fn new(group: Arc<core::Group>) -> Self {
        Self(Local::new(group))
    }

    pub fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Group>> {
        own(py, &self.0, "group")
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if let Some(group) = self.0.get().ok().filter(|group| !group.is_closed()) {
            group.leave();
        }
    }
}

#[pyclass(frozen, module = "burstwire._core")]
pub struct Mesh(Local<Arc<core::Mesh>>);

impl Mesh {
    fn core(&self, py: Python<'_>) -> PyResult<&Arc<core::Mesh>> {
        own(py, &self.0, "group")
    }
}

#[pymethods]
impl Mesh {
    #[classattr]
    const MAX_MEMBERS: usize = core::MAX_MEMBERS;

    /// Returns the mesh, and the group of all its members. Each has the number of its host, and a pigeonhole.
    #[staticmethod]
    fn start(
        py: Python<'_>,
        endpoint: &Endpoint,
        me: Id,
        hosts: Vec<u16>,
        pigeonholes: Vec<u64>,
        context: u64,
    ) -> PyResult<(Self, Membership)> {
        let places =
            hosts.into_iter().zip(pigeonholes).map(|(host, pigeonhole)| Place { host, pigeonhole }).collect();
        let all = core::Mesh::start(endpoint.core(py)?, me, places, context)
            .map_err(|error| refused(py, "start a group", error))?;
        Ok((Self(Local::new(all.mesh().clone())), Membership::new(all)))
    }

    fn group(&self, py: Python<'_>, context: u64, members: Vec<Id>) -> PyResult<Membership> {
        let mesh = self.core(py)?;
        mesh.group(context, &members).map(Membership::new).map_err(|error| group_error(py, "group", &error))
    }

    /// Also drops the buffers of the transfers that are over.
    fn take_wanted(&self, py: Python<'_>) -> PyResult<Vec<(Id, bool)>> {
        release(&self.core(py)?.returns);
        Ok(self.core(py)?.take_wanted())
    }

    fn take_unlinked(&self, py: Python<'_>) -> PyResult<Vec<Id>> {
        Ok(self.core(py)?.take_unlinked())
    }

    fn take_warnings(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(self.core(py)?.take_warnings())
    }

    fn lacks_link(&self, py: Python<'_>, id: Id) -> PyResult<bool> {
        Ok(self.core(py)?.lacks_link(id))
    }

    fn link_count(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(self.core(py)?.link_count())
    }

    /// The mesh closes the connection, which its object no longer does.
    fn attach(&self, py: Python<'_>, id: Id, connection: &Connection) -> PyResult<()> {
        self.core(py)?.attach(id, connection.give_away(py)?);
        Ok(())
    }

    fn give_up(&self, py: Python<'_>, id: Id, dial_error: Option<String>) -> PyResult<bool> {
        self.core(py).map(|mesh| mesh.give_up(id, dial_error))
    }

    fn lose(&self, py: Python<'_>, id: Id) -> PyResult<()> {
        self.core(py).map(|mesh| mesh.lose(id))
    }

    fn halt(&self, py: Python<'_>) -> PyResult<()> {
        let mesh = self.core(py)?;
        mesh.halt();
        release(&mesh.returns);
        Ok(())
    }

    #[getter]
    fn is_needed(&self) -> bool {
        self.0.get().is_ok_and(|mesh| mesh.is_needed())
    }

    #[getter]
    fn is_over(&self) -> bool {
        self.0.get().map_or(true, |mesh| mesh.is_over())
    }

    fn crash(&self, py: Python<'_>) -> PyResult<()> {
        let mesh = self.core(py)?;
        block(py, &mut deadline(None), "group", |wait| mesh.crash(wait))
    }

    /// Closes every group, and waits until the other members hold what they have sent.
    fn close(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let mesh = self.core(py)?;
        let waited = block(py, &mut deadline(timeout), "group", |wait| {
            mesh.close_all();
            mesh.wait_until_over(wait)
        });
        release(&mesh.returns);
        waited
    }

    /// In virtual time: does what the threads would. Returns when they next have something to do.
    fn step(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.core(py)?.step())
    }
}
