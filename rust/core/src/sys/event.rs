//! A descriptor that one thread makes readable for another.

use std::io;
use std::os::fd::RawFd;

use super::fd::Fd;

pub struct Event(Fd);

impl Event {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call opens a descriptor.
        unsafe { Fd::opened(libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)) }.map(Self)
    }

    pub fn set(&self) {
        // SAFETY: the call takes no pointer. It fails only if the count is full, and so already readable.
        unsafe { libc::eventfd_write(self.raw(), 1) };
    }

    pub fn clear(&self) {
        // SAFETY: the kernel writes one count, to a place that has room for it.
        unsafe { libc::eventfd_read(self.raw(), &mut 0) };
    }

    /// Leaves it open in a forked child, which must not use it.
    pub fn keep_in_children(&self) {
        super::fork::disown(self.raw());
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }
}
