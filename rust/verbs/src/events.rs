//! Asynchronous events, and one descriptor that wakes for them and for completions.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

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

/// One descriptor, readable while a channel has a notification or its device has an event.
///
/// To sleep: `arm` the queues, poll them once more, and wait for this. On waking, `drain` the channel and
/// call `next_event` until it gives `None`.
pub struct Wakeup {
    epoll: OwnedFd,
    _channel: CompletionChannel,
}

impl Wakeup {
    pub fn new(channel: &CompletionChannel) -> Result<Self> {
        let failed = || Error::os("watch the RDMA event descriptors", errno());
        // SAFETY: the call touches no memory, and nothing else owns the descriptor that it returns.
        let epoll = unsafe {
            match libc::epoll_create1(libc::EPOLL_CLOEXEC) {
                -1 => return Err(failed()),
                fd => OwnedFd::from_raw_fd(fd),
            }
        };
        for fd in [channel.as_fd(), channel.context().event_fd()] {
            let mut interest = libc::epoll_event { events: libc::EPOLLIN as u32, u64: 0 };
            // SAFETY: both descriptors are open, and `interest` outlives the call.
            if unsafe {
                libc::epoll_ctl(epoll.as_raw_fd(), libc::EPOLL_CTL_ADD, fd.as_raw_fd(), &mut interest)
            } != 0
            {
                return Err(failed());
            }
        }
        Ok(Self { epoll, _channel: channel.clone() })
    }
}

impl AsFd for Wakeup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
