//! The program's memory while the library owns it, and its way back.
//!
//! Letting go of a buffer may run the program's code, which must not happen under a lock or on a thread of the
//! library. So the library never drops one: it hands it back through [`Returns`].
#![allow(unsafe_code)]

use std::any::Any;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use crate::sys::lock;
use crate::wake::signal::Signal;

/// The bytes of a message, in any number of parts.
///
/// # Safety
/// Each part keeps its place and its length until the value is dropped, because an adapter may be reading it.
pub unsafe trait SendBuffer: Any + Send {
    fn part(&self, index: usize) -> Option<&[u8]>;
}

/// Room for a message.
///
/// # Safety
/// The space keeps its place, its length and what was written to it until the value is dropped.
pub unsafe trait ReceiveBuffer: Any + Send {
    /// Only initialised bytes are written to it.
    fn space(&mut self) -> &mut [MaybeUninit<u8>];
}

// SAFETY: nothing can change a vector that the library owns.
unsafe impl SendBuffer for Vec<u8> {
    fn part(&self, index: usize) -> Option<&[u8]> {
        (index == 0).then_some(self)
    }
}

// SAFETY: as above.
unsafe impl ReceiveBuffer for Vec<MaybeUninit<u8>> {
    fn space(&mut self) -> &mut [MaybeUninit<u8>] {
        self
    }
}

/// What an endpoint hands back to the program: buffers that it has finished with, and warnings for the log.
pub struct Returns {
    buffers: Mutex<Vec<Box<dyn Any + Send>>>,
    has_any: AtomicBool,
    warnings: Mutex<Vec<String>>,
    /// Wakes the connection manager, which takes what no caller does.
    manager: Arc<Signal>,
}

impl Returns {
    pub(crate) fn new(manager: Arc<Signal>) -> Arc<Self> {
        Arc::new(Self {
            buffers: Mutex::default(),
            has_any: false.into(),
            warnings: Mutex::default(),
            manager,
        })
    }

    pub fn push(&self, buffer: Box<dyn Any + Send>) {
        let mut buffers = lock(&self.buffers);
        buffers.push(buffer);
        self.has_any.store(true, Release);
    }

    /// Gives them one at a time, so that a thread that is slow to drop one does not hold up the others.
    #[inline]
    pub fn pop(&self) -> Option<Box<dyn Any + Send>> {
        let mut buffers = self.has_any.load(Acquire).then(|| lock(&self.buffers))?;
        self.has_any.store(buffers.len() > 1, Release);
        buffers.pop()
    }

    pub(crate) fn warn(&self, text: String) {
        lock(&self.warnings).push(text);
        self.manager.notify();
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.warnings))
    }

    /// For whoever may have returned buffers, and will not `pop` them.
    pub fn announce(&self) {
        if self.has_any.load(Acquire) {
            self.manager.notify();
        }
    }
}

pub trait Returnable {
    fn erase(self: Box<Self>) -> Box<dyn Any + Send>;
}

impl Returnable for dyn SendBuffer {
    fn erase(self: Box<Self>) -> Box<dyn Any + Send> {
        self
    }
}

impl Returnable for dyn ReceiveBuffer {
    fn erase(self: Box<Self>) -> Box<dyn Any + Send> {
        self
    }
}

/// A buffer that goes to `Returns` when this is dropped.
pub struct Held<B: Returnable + ?Sized> {
    /// `None` only on the way out.
    buffer: Option<Box<B>>,
    returns: Arc<Returns>,
}

impl<B: Returnable + ?Sized> Held<B> {
    pub(crate) fn new(buffer: Box<B>, returns: &Arc<Returns>) -> Self {
        Self { buffer: Some(buffer), returns: returns.clone() }
    }

    pub fn into_inner(mut self) -> Box<dyn Any + Send> {
        self.buffer.take().expect("it is held").erase()
    }
}

impl<B: Returnable + ?Sized> Deref for Held<B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.buffer.as_ref().expect("it is held")
    }
}

impl<B: Returnable + ?Sized> DerefMut for Held<B> {
    fn deref_mut(&mut self) -> &mut B {
        self.buffer.as_mut().expect("it is held")
    }
}

impl<B: Returnable + ?Sized> Drop for Held<B> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.returns.push(buffer.erase());
        }
    }
}
