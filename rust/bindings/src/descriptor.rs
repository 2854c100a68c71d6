//! What `fileno()` returns.

use std::sync::{Arc, OnceLock};

use burstwire_core::sys::fork::Local;
use burstwire_core::wake::descriptor::Descriptor;
use pyo3::prelude::*;

use crate::errors::{own, refused};

/// A descriptor that is made on first use.
pub struct Fileno(Local<OnceLock<Arc<Descriptor>>>);

impl Fileno {
    pub fn new() -> Self {
        Self(Local::new(OnceLock::new()))
    }

    /// The first call gives the new descriptor to `attach`. Of calls that race, only one does.
    pub fn get(&self, py: Python<'_>, subject: &str, attach: impl FnOnce(&Arc<Descriptor>)) -> PyResult<i32> {
        let made = own(py, &self.0, subject)?;
        if let Some(descriptor) = made.get() {
            return Ok(descriptor.raw());
        }
        let descriptor = Descriptor::new()
            .map_err(|error| refused(py, &format!("make a descriptor for the {subject}"), error))?;
        let attached = || {
            attach(&descriptor);
            descriptor
        };
        Ok(made.get_or_init(attached).raw())
    }

    pub fn made(&self) -> Option<&Arc<Descriptor>> {
        self.0.get().ok()?.get()
    }
}
