//! `burstwire._core`: the data path as Python sees it. `_core.pyi` has the signatures.

mod blocking;
mod buffers;
mod connection;
mod device;
mod endpoint;
mod errors;
mod poller;
mod ring;
mod sim;
mod verbs_info;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _core {
    #[pymodule_export]
    use super::{
        connection::Connection,
        device::{Device, Route},
        endpoint::Endpoint,
        errors::{begin_exit, is_exiting},
        poller::{Flag, Poller},
        ring::SendRing,
        sim::SimNetwork,
        verbs_info::rdma_survey,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
