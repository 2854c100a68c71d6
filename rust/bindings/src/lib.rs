//! `burstwire._core`: the data path as Python sees it. `_core.pyi` has the signatures.
//!
//! It needs no GIL, because of one rule: a thread that holds a lock of the core neither runs Python code nor waits
//! for a lock of Python's. Either could suspend it for a garbage collection or a fork. Those first wait for every
//! attached thread to stop, which one that is blocked on the core's lock never would.

mod adapter;
mod arguments;
mod batches;
mod blocking;
mod buffers;
mod connection;
mod descriptor;
mod device;
mod dlpack;
mod dtypes;
mod encryption;
mod endpoint;
mod errors;
mod frames;
mod green;
mod group;
mod life;
mod mesh;
mod objects;
mod operation;
mod parts;
mod pickling;
mod pointers;
mod returns;
mod ring;
mod selector;
mod shortcuts;
mod sim;
mod small_pickle;
mod stepper;
mod transfer;
mod verbs_info;

use burstwire_core::sys::reserve::Allocator;
use pyo3::prelude::*;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

#[pymodule(gil_used = false)]
mod _core {
    #[pymodule_export]
    use super::{
        adapter::Adapter,
        arguments::{check_limit, check_timeout},
        connection::Connection,
        device::{Device, Route, TcpPort},
        encryption::{Encryption, Noise},
        endpoint::Endpoint,
        errors::{begin_exit, end_if_exiting, has_failed},
        frames::{pack_object, unpack_object},
        group::Group,
        life::Guard,
        mesh::{Membership, Mesh},
        operation::{Operation, Progress},
        ring::SendRing,
        selector::{Flag, Reactor, Selector},
        sim::SimNetwork,
        stepper::{Stepper, begin_slice, slice_is_spent},
        transfer::Transfer,
        verbs_info::rdma_survey,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::life::refuse_subinterpreter(module.py())?;
        crate::errors::load_classes(module.py())?;
        burstwire_core::detect_processor();
        crate::blocking::prepare(module.py())?;
        crate::green::prepare(module.py())?;
        crate::pickling::prepare(module.py())?;
        crate::frames::prepare(module.py());
        crate::shortcuts::install(module.py())
    }
}
