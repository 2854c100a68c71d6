//! Readiness as a descriptor, for event loops that know nothing of the library.

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use crate::sys::event::Event;
use crate::sys::lock;

/// Readable for as long as any of the things that it is attached to is ready.
pub struct Descriptor {
    event: Event,
    ready: Mutex<usize>,
}

impl Descriptor {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { event: Event::new()?, ready: 0.into() }))
    }

    pub fn raw(&self) -> RawFd {
        self.event.raw()
    }

    /// One more of them is ready, or one fewer.
    pub(crate) fn count(&self, more: bool) {
        let mut ready = lock(&self.ready);
        *ready = if more { *ready + 1 } else { *ready - 1 };
        match (*ready, more) {
            (1, true) => self.event.set(),
            (0, false) => self.event.clear(),
            _ => {}
        }
    }
}

/// Whether one thing is ready, and the descriptors that show it.
#[derive(Default)]
pub struct Readiness {
    is_ready: bool,
    descriptors: Vec<Arc<Descriptor>>,
}

impl Readiness {
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    #[inline(always)]
    pub fn is_shown(&self) -> bool {
        !self.descriptors.is_empty()
    }

    pub fn set(&mut self, ready: bool) {
        if std::mem::replace(&mut self.is_ready, ready) != ready {
            self.descriptors.iter().for_each(|descriptor| descriptor.count(ready));
        }
    }

    /// Attaches a descriptor, or detaches it.
    pub fn show(&mut self, descriptor: &Arc<Descriptor>, attached: bool) {
        match (self.descriptors.iter().position(|other| Arc::ptr_eq(other, descriptor)), attached) {
            (None, true) => self.descriptors.push(descriptor.clone()),
            (Some(index), false) => drop(self.descriptors.swap_remove(index)),
            _ => return,
        }
        if self.is_ready {
            descriptor.count(attached);
        }
    }
}
