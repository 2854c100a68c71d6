//! Descriptors that a forked child closes, and the kinds that the progress thread sleeps on.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use super::time::{NEVER, timespec};
use super::{checked, fork};

pub struct Fd(OwnedFd);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        let fd = fd.into();
        fork::adopt(fd.as_raw_fd());
        Self(fd)
    }

    /// # Safety
    /// `result` is what a call that opens a descriptor has just returned.
    pub unsafe fn opened(result: RawFd) -> io::Result<Self> {
        // SAFETY: by the caller's word, nobody else owns the descriptor.
        checked(result).map(|fd| Self::new(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    pub fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    pub fn duplicate(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self::new)
    }

    pub fn inode(&self) -> io::Result<u64> {
        // SAFETY: `stat` is plain data, for the kernel to fill in.
        unsafe {
            let mut status: libc::stat = std::mem::zeroed();
            checked(libc::fstat(self.raw(), &mut status)).map(|_| status.st_ino)
        }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        fork::disown(self.raw());
    }
}

/// Sleeps until one of the descriptors is readable or has an error, and returns the `poll` events of each. A negative
/// descriptor is left out.
pub fn poll<const N: usize>(descriptors: [RawFd; N], timeout_ns: u64) -> io::Result<[i16; N]> {
    let mut entries = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    let timeout = timespec(timeout_ns);
    // SAFETY: the kernel reads the timeout and writes to the `N` entries, which all outlive the call.
    checked(unsafe { libc::ppoll(entries.as_mut_ptr(), N as _, &timeout, std::ptr::null()) })?;
    Ok(entries.map(|entry| entry.revents))
}

/// Readable from a chosen moment on.
pub struct Timer(Fd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = libc::TFD_CLOEXEC | libc::TFD_NONBLOCK;
        // SAFETY: the call opens a descriptor.
        unsafe { Fd::opened(libc::timerfd_create(libc::CLOCK_MONOTONIC, flags)) }.map(Self)
    }

    /// Also forgets an earlier expiry.
    pub fn set(&self, at_ns: u64) {
        let at = if at_ns == NEVER { 0 } else { at_ns.max(1) };
        let value = libc::itimerspec { it_interval: timespec(0), it_value: timespec(at) };
        // SAFETY: the kernel only reads `value`.
        unsafe { libc::timerfd_settime(self.raw(), libc::TFD_TIMER_ABSTIME, &value, std::ptr::null_mut()) };
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }
}

pub struct Epoll(Fd);

impl Epoll {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call opens a descriptor.
        unsafe { Fd::opened(libc::epoll_create1(libc::EPOLL_CLOEXEC)) }.map(Self)
    }

    pub fn add(&self, fd: RawFd) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, libc::EPOLLIN, 0)
    }

    /// Makes `take_changes` give `token` once for each time that the socket has gained data or room, or has ended.
    pub fn add_socket(&self, fd: RawFd, token: u64) -> io::Result<()> {
        let events = libc::EPOLLIN | libc::EPOLLOUT | libc::EPOLLRDHUP | libc::EPOLLET;
        self.control(libc::EPOLL_CTL_ADD, fd, events, token)
    }

    /// For a socket whose changes `take_changes` is to give only after `arm`.
    pub fn add_disarmed(&self, fd: RawFd, token: u64) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_ADD, fd, libc::EPOLLONESHOT, token)
    }

    /// Makes `take_changes` give `token` once, as soon as the socket has `data` or `room`, or has ended.
    pub fn arm(&self, fd: RawFd, token: u64, data: bool, room: bool) {
        let events = (libc::EPOLLIN * i32::from(data)) | (libc::EPOLLOUT * i32::from(room));
        // Changing an entry takes no memory, so it fails only for a socket that has been removed.
        self.control(libc::EPOLL_CTL_MOD, fd, events | libc::EPOLLONESHOT, token).ok();
    }

    /// A bounded batch of tokens, each with whether its socket has ended. It does not wait.
    pub fn take_changes(&self) -> impl ExactSizeIterator<Item = (u64, bool)> + use<> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 32];
        // SAFETY: there is room for as many events as are asked for.
        let count = unsafe { libc::epoll_wait(self.raw(), events.as_mut_ptr(), events.len() as _, 0) };
        let ended = (libc::EPOLLRDHUP | libc::EPOLLHUP | libc::EPOLLERR) as u32;
        events
            .into_iter()
            .take(count.max(0) as usize)
            .map(move |event| (event.u64, event.events & ended != 0))
    }

    pub fn remove(&self, fd: RawFd) -> io::Result<()> {
        self.control(libc::EPOLL_CTL_DEL, fd, 0, 0)
    }

    fn control(&self, operation: i32, fd: RawFd, events: i32, token: u64) -> io::Result<()> {
        let mut event = libc::epoll_event { events: events as u32, u64: token };
        // SAFETY: the kernel only reads `event`.
        checked(unsafe { libc::epoll_ctl(self.raw(), operation, fd, &mut event) }).map(drop)
    }

    /// Sleeps until any of the descriptors is readable.
    pub fn wait(&self) {
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // SAFETY: there is room for the one event that is asked for.
        unsafe { libc::epoll_wait(self.raw(), &mut event, 1, -1) };
    }

    pub fn raw(&self) -> RawFd {
        self.0.raw()
    }
}
