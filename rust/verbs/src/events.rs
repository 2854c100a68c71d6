//! Asynchronous events, and one descriptor that wakes for them and for completions.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use crate::error::errno;
use crate::sys::*;
use crate::{CompletionChannel, Context, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    PortDown,
    PortUp,
    /// The port's LID, or some entry of its GID or P_Key table. `query_port` shows whether ours did.
    AddressChanged,
    /// Cached path records are stale.
    SubnetManagerChanged,
    DeviceFailed,
    CompletionQueueFailed,
    /// The queue pair with this number is now in the error state.
    QueuePairFailed(u32),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PortDown => "the port went down",
            Self::PortUp => "the port came up",
            Self::AddressChanged => "the port's addresses changed",
            Self::SubnetManagerChanged => "the subnet manager changed",
            Self::DeviceFailed => "the device failed or was removed",
            Self::CompletionQueueFailed => "a completion queue overran or failed",
            Self::QueuePairFailed(number) => return write!(f, "queue pair {number} failed"),
        })
    }
}

impl Context {
    /// Never blocks. Events of other ports, and those that call for nothing, are skipped.
    pub fn next_event(&self) -> Result<Option<Event>> {
        loop {
            let mut raw = ibv_async_event::default();
            // SAFETY: the device is open, and `raw` can be written.
            if unsafe { (self.calls().ibv_get_async_event)(self.raw(), &mut raw) } != 0 {
                return match errno() {
                    libc::EAGAIN => Ok(None),
                    code => Err(Error::os(format_args!("read the events of {}", self.name()), code)),
                };
            }
            // SAFETY: `raw` was zeroed, so this is some integer even when it is not a port.
            let ours = unsafe { raw.element.port_num } == self.port().number.into();
            let event = match raw.event_type {
                IBV_EVENT_PORT_ERR if ours => Some(Event::PortDown),
                IBV_EVENT_PORT_ACTIVE if ours => Some(Event::PortUp),
                IBV_EVENT_LID_CHANGE | IBV_EVENT_GID_CHANGE | IBV_EVENT_PKEY_CHANGE if ours => {
                    Some(Event::AddressChanged)
                }
                IBV_EVENT_SM_CHANGE | IBV_EVENT_CLIENT_REREGISTER if ours => {
                    Some(Event::SubnetManagerChanged)
                }
                IBV_EVENT_DEVICE_FATAL => Some(Event::DeviceFailed),
                IBV_EVENT_CQ_ERR => Some(Event::CompletionQueueFailed),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    // SAFETY: these name a queue pair, whose destruction waits for the ack below.
                    Some(Event::QueuePairFailed(unsafe { (*raw.element.qp).qp_num }))
                }
                _ => None,
            };
            // SAFETY: each event is acked once.
            unsafe { (self.calls().ibv_ack_async_event)(&mut raw) };
            if event.is_some() {
                return Ok(event);
            }
        }
    }
}

/// One descriptor, readable while a channel has a notification, its device has an event, or it has been rung.
///
/// To sleep: `arm` the queues, poll them once more, and wait for this. On waking, `drain` the channel and
/// call `next_event` until it gives `None`, as far as `pending` says that there is a need.
pub struct Wakeup {
    epoll: OwnedFd,
    bell: File,
    channel: CompletionChannel,
}

/// Why a `Wakeup` is readable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pending {
    pub notifications: bool,
    pub events: bool,
    pub rung: bool,
}

impl Wakeup {
    pub fn new(channel: &CompletionChannel) -> Result<Self> {
        let failed = || Error::os("watch the RDMA event descriptors", errno());
        // SAFETY: it is given only what a call that opens a descriptor has just returned.
        let own = |fd| if fd < 0 { Err(failed()) } else { Ok(unsafe { OwnedFd::from_raw_fd(fd) }) };
        // SAFETY: the call touches no memory.
        let epoll = own(unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) })?;
        // SAFETY: as above.
        let bell = own(unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) })?;
        for (index, fd) in (0..).zip([channel.as_fd(), channel.context().event_fd(), bell.as_fd()]) {
            let mut interest = libc::epoll_event { events: libc::EPOLLIN as u32, u64: index };
            // SAFETY: both descriptors are open, and `interest` outlives the call.
            if unsafe {
                libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, fd.as_raw_fd(), &mut interest)
            } != 0
            {
                return Err(failed());
            }
        }
        Ok(Self { epoll, bell: bell.into(), channel: channel.clone() })
    }

    /// Makes it readable until the next `pending`.
    pub fn ring(&self) {
        // This fails only when the count is about to overflow, and then it is readable already.
        (&self.bell).write_all(&1u64.to_ne_bytes()).ok();
    }

    /// Never blocks.
    pub fn pending(&self) -> Pending {
        let mut found = [libc::epoll_event { events: 0, u64: 0 }; 3];
        // SAFETY: there is room for the three events that are asked for.
        let count = unsafe { libc::epoll_wait(self.epoll.as_raw_fd(), found.as_mut_ptr(), 3, 0) };
        let has = |index| found[..count.max(0) as usize].iter().any(|event| { event.u64 } == index);
        let rung = has(2) && (&self.bell).read_exact(&mut [0; 8]).is_ok();
        Pending { notifications: has(0), events: has(1), rung }
    }

    /// For a device that has gone, whose descriptors would stay readable for ever.
    pub fn stop_watching(&self) {
        for fd in [self.channel.as_fd(), self.channel.context().event_fd()] {
            // SAFETY: both descriptors are open, and this operation takes no event.
            unsafe {
                libc::epoll_ctl(
                    self.epoll.as_raw_fd(),
                    libc::EPOLL_CTL_DEL,
                    fd.as_raw_fd(),
                    std::ptr::null_mut(),
                )
            };
        }
    }

    /// Its own descriptors, the channel's and the device's, for a forked child to close.
    pub fn descriptors(&self) -> [RawFd; 5] {
        let [command, events] = self.channel.context().descriptors();
        [self.epoll.as_raw_fd(), self.bell.as_raw_fd(), self.channel.as_fd().as_raw_fd(), command, events]
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
