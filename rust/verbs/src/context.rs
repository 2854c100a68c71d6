//! An open device, with the port, GID and partition that everything made from it uses.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::errno;
use crate::survey::{DeviceList, OpenDevice};
use crate::sys::{Functions, ibv_context, ibv_context_ops};
use crate::{
    Choice, DeviceLimits, Error, ErrorKind, GidEntry, Partition, PortAddress, PortInfo, PortState, Result,
    Wanted, select,
};

/// Clones share the device.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    device: OpenDevice,
    limits: DeviceLimits,
    port: PortInfo,
    /// Their values stay, but their places in the port's tables can change.
    entries: Mutex<(GidEntry, Partition)>,
}

impl Context {
    pub fn open(choice: &Choice) -> Result<Self> {
        let device = DeviceList::get()?.open(&choice.device)?;
        // The port may have changed since the survey, so it is judged again.
        let info = [device.describe()?];
        let wanted =
            Wanted { port: Some(choice.port), gid_index: Some(choice.gid.index), ..Wanted::default() };
        let gid = select(&info, &wanted)?.gid;
        let [mut info] = info;
        let port = info.ports.swap_remove(usize::from(choice.port) - 1);
        let entries = (gid, device.partition(&port, choice.pkey)?).into();
        let context = Self(Arc::new(Inner { device, limits: info.limits, port, entries }));
        set_nonblocking(context.descriptors()[1])?;
        Ok(context)
    }

    pub fn name(&self) -> &str {
        &self.0.device.name
    }

    pub fn limits(&self) -> &DeviceLimits {
        &self.0.limits
    }

    /// The port as it was when opened.
    pub fn port(&self) -> &PortInfo {
        &self.0.port
    }

    /// The port as it is now.
    pub fn query_port(&self) -> Result<PortInfo> {
        self.0.device.port(self.0.port.number)
    }

    pub fn gid(&self) -> GidEntry {
        self.entries().0
    }

    pub fn partition(&self) -> Partition {
        self.entries().1
    }

    fn entries(&self) -> MutexGuard<'_, (GidEntry, Partition)> {
        self.0.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After an event of the port, finds our GID and partition in its tables again. Fails if the port is not
    /// active, or has lost either. Address handles and queue pairs that exist keep the old indices.
    ///
    /// An address that is removed and added gets another index, since handles keep its old one taken.
    pub fn refresh(&self) -> Result<()> {
        let unavailable = |why: String| Error::new(ErrorKind::Unavailable, why);
        let (port, was) = (self.query_port()?, self.gid());
        if port.state != PortState::Active {
            return Err(unavailable(format!("the port is {}", port.state)));
        }
        let same = port.gids.iter().filter(|entry| (entry.gid, entry.kind) == (was.gid, was.kind));
        let gid = same.min_by_key(|entry| entry.interface != was.interface);
        let Some(&gid) = gid.filter(|_| port.lid == self.0.port.lid) else {
            return Err(unavailable(format!("the port no longer has the address {}", self.address())));
        };
        let partition = self.0.device.partition(&port, Some(self.partition().pkey))?;
        *self.entries() = (gid, partition);
        Ok(())
    }

    /// What a peer needs, with a queue pair's number, to reach us.
    pub fn address(&self) -> PortAddress {
        PortAddress { gid: self.gid().gid, lid: self.0.port.lid }
    }

    /// Readable while `next_event` has something to read.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open as long as the device.
        unsafe { BorrowedFd::borrow_raw(self.descriptors()[1]) }
    }

    /// The command and event descriptors, for a forked child to close.
    pub fn descriptors(&self) -> [RawFd; 2] {
        // SAFETY: the device is open, and these fields never change.
        unsafe { [(*self.raw()).cmd_fd, (*self.raw()).async_fd] }
    }

    pub(crate) fn raw(&self) -> *mut ibv_context {
        self.0.device.handle.get()
    }

    pub(crate) fn calls(&self) -> &'static Functions {
        self.0.device.calls
    }

    /// One of the provider's own functions.
    pub(crate) fn operation<F>(&self, pick: impl FnOnce(&ibv_context_ops) -> Option<F>) -> Result<F> {
        // SAFETY: the device is open, and the table never changes.
        pick(unsafe { &(*self.raw()).ops })
            .ok_or_else(|| Error::os(format_args!("use the queues of {}", self.name()), libc::EOPNOTSUPP))
    }
}

pub(crate) fn set_nonblocking(fd: RawFd) -> Result<()> {
    // SAFETY: these commands touch no memory.
    match unsafe { libc::fcntl(fd, libc::F_SETFL, libc::fcntl(fd, libc::F_GETFL) | libc::O_NONBLOCK) } {
        -1 => Err(Error::os("make an RDMA event descriptor non-blocking", errno())),
        _ => Ok(()),
    }
}
