//! Loads libibverbs, once, and owns the pointers that it hands out.

use std::error::Error as _;
use std::ffi::{c_int, c_uint};
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::error::errno;
use crate::sys::{Functions, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED};
use crate::{Error, ErrorKind, Result};

/// What keeps registered memory with the parent across `fork`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkProtection {
    /// The kernel gives the child its own copy of pinned pages.
    Kernel,
    /// libibverbs leaves registered pages out of the child, along with whatever else lies in them.
    Library,
    /// Something else in the process registered memory before `ibv_fork_init` could be called.
    Missing,
}

/// Loads the library if need be. Protection is set up then, before anything can be registered.
pub fn fork_protection() -> Result<ForkProtection> {
    Ok(library()?.fork_protection)
}

pub(crate) struct Library {
    pub calls: Functions,
    fork_protection: ForkProtection,
}

pub(crate) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    // SAFETY: that is the name of libibverbs.
    LIBRARY.get_or_init(|| unsafe { load("libibverbs.so.1") }).as_ref().map_err(Error::clone)
}

/// # Safety
/// `name` is harmless to load, and has the functions of libibverbs only if it is libibverbs.
unsafe fn load(name: &str) -> Result<Library> {
    let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message);
    if cfg!(not(target_pointer_width = "64")) {
        return Err(unavailable("RDMA needs a 64-bit build".into()));
    }
    // SAFETY: the caller vouches for the initialisers.
    let file = unsafe { libloading::Library::new(name) }.map_err(|error| {
        let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        unavailable(format!(
            "cannot load libibverbs ({reason}): install rdma-core (on Debian, ibverbs-providers)"
        ))
    })?;
    // Never unloaded: the providers that it loads in turn cannot be.
    let file = &*Box::leak(Box::new(file));
    // SAFETY: the caller vouches for the name. A lookup gives each symbol's default version, IBVERBS_1.1.
    let calls = unsafe { Functions::find(file) }.map_err(|function| {
        unavailable(format!("{name} has no {function}: install rdma-core 32 or later"))
    })?;

    // SAFETY: that is the function's type. Older libraries lack it.
    let status = unsafe {
        file.get::<unsafe extern "C" fn() -> c_uint>("ibv_is_fork_initialized").ok().map(|call| call())
    };
    let fork_protection = match status {
        Some(IBV_FORK_UNNEEDED) => ForkProtection::Kernel,
        Some(IBV_FORK_ENABLED) => ForkProtection::Library,
        // SAFETY: it takes nothing, and fails cleanly when it comes too late.
        _ if unsafe { (calls.ibv_fork_init)() } == 0 => ForkProtection::Library,
        _ => ForkProtection::Missing,
    };
    Ok(Library { calls, fork_protection })
}

/// Owns an object of the library. Declare it before the fields that keep its parents alive, since
/// fields are dropped in order.
pub(crate) struct Handle<T> {
    pointer: NonNull<T>,
    destroy: Option<unsafe extern "C" fn(*mut T) -> c_int>,
    process: u32,
}

// SAFETY: libibverbs locks its objects itself, and ties none to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Fails with `errno` if `pointer` is null.
    ///
    /// # Safety
    /// `pointer` has just been returned by the call that `destroy` undoes.
    pub unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> std::result::Result<Self, i32> {
        let pointer = NonNull::new(pointer).ok_or_else(errno)?;
        Ok(Self { pointer, destroy: Some(destroy), process: std::process::id() })
    }

    #[inline]
    pub fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    /// Destroys the object, and returns the library's error code.
    pub fn close(mut self) -> c_int {
        self.destroy_once()
    }

    fn destroy_once(&mut self) -> c_int {
        match self.destroy.take() {
            // SAFETY: the object is live, and whatever was made from it held a reference to its owner.
            Some(destroy) if self.process == std::process::id() => unsafe { destroy(self.get()) },
            // A forked child shares the device's descriptor, so it would destroy the parent's object.
            _ => 0,
        }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // With the order right, this fails only once the device is gone, and its objects with it.
        self.destroy_once();
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use super::*;

    fn refusal(name: &str) -> String {
        // SAFETY: the tests name a file that does not exist, and the C library.
        let error = unsafe { load(name) }.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        error.to_string()
    }

    #[test]
    fn a_missing_library_is_named_with_its_package() {
        let message = refusal("libibverbs-absent.so.1");
        assert!(message.contains("libibverbs-absent.so.1: cannot open"), "{message}");
        assert!(message.contains("install rdma-core"), "{message}");
    }

    #[test]
    fn a_missing_function_is_named() {
        assert_eq!(refusal("libc.so.6"), "libc.so.6 has no ibv_fork_init: install rdma-core 32 or later");
    }
}
