//! Completion queues, and the channel that says when to poll them.

use std::ffi::{CStr, c_int};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fmt, ptr};

use crate::context::set_nonblocking;
use crate::error::{check, ensure, errno};
use crate::library::{Handle, library};
use crate::memory::pin_error;
use crate::sys::*;
use crate::{Context, Error, ErrorKind, Result};

/// A non-blocking descriptor, readable once an armed queue has a new completion. Clones share it.
#[derive(Clone)]
pub struct CompletionChannel(Arc<(Handle<ibv_comp_channel>, Context)>);

impl CompletionChannel {
    pub fn new(context: &Context) -> Result<Self> {
        let calls = context.calls();
        // SAFETY: the device is open, and stays so until after the handle is dropped.
        let handle = unsafe {
            Handle::new((calls.ibv_create_comp_channel)(context.raw()), calls.ibv_destroy_comp_channel)
        }
        .map_err(|code| Error::os(format_args!("make a completion channel on {}", context.name()), code))?;
        let channel = Self(Arc::new((handle, context.clone())));
        set_nonblocking(channel.as_fd().as_raw_fd())?;
        Ok(channel)
    }

    pub fn context(&self) -> &Context {
        &self.0.1
    }

    /// Consumes the notifications and counts them. Each one has disarmed its queue.
    pub fn drain(&self) -> Result<usize> {
        let calls = self.context().calls();
        let (mut queue, mut cookie, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel is live, and both results can be written.
        while unsafe { (calls.ibv_get_cq_event)(self.0.0.get(), &mut queue, &mut cookie) } == 0 {
            // SAFETY: the queue's destruction waits for this ack, which is why it is not put off.
            unsafe { (calls.ibv_ack_cq_events)(queue, 1) };
            count += 1;
        }
        match errno() {
            libc::EAGAIN => Ok(count),
            code => {
                Err(Error::os(format_args!("read a completion channel of {}", self.context().name()), code))
            }
        }
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is live, and keeps its descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.0.0.get()).fd) }
    }
}

/// Clones share the queue.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Queue>);

struct Queue {
    handle: Handle<ibv_cq>,
    _channel: Option<CompletionChannel>,
    context: Context,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    arm: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    capacity: u32,
    reserved: AtomicU32,
}

impl CompletionQueue {
    /// `size` must cover the depths of all the work queues that will use it: after an error, every
    /// request completes, signalled or not. A queue pair that would not fit is refused.
    pub fn new(context: &Context, size: u32, channel: Option<&CompletionChannel>) -> Result<Self> {
        let (calls, name, most) = (context.calls(), context.name(), context.limits().max_cqe);
        ensure!(
            (1..=most).contains(&size),
            "a completion queue on {name} holds 1 to {most} entries, not {size}"
        );
        ensure!(
            channel.is_none_or(|channel| channel.context().raw() == context.raw()),
            "the completion channel belongs to another context"
        );
        let (poll, arm) = context.operation(|ops| ops.poll_cq.zip(ops.req_notify_cq))?;
        let raw_channel = channel.map_or(ptr::null_mut(), |channel| channel.0.0.get());
        // SAFETY: the device and the channel are live, and stay so until after the handle is dropped.
        let handle = unsafe {
            let queue = (calls.ibv_create_cq)(context.raw(), size as c_int, ptr::null_mut(), raw_channel, 0);
            Handle::new(queue, calls.ibv_destroy_cq)
        }
        .map_err(|code| pin_error(format_args!("make a completion queue of {size} on {name}"), code, None))?;
        // SAFETY: the queue is live.
        let capacity = unsafe { (*handle.get()).cqe } as u32;
        let (_channel, context) = (channel.cloned(), context.clone());
        Ok(Self(Arc::new(Queue { handle, _channel, context, poll, arm, capacity, reserved: 0.into() })))
    }

    /// At least the size that was asked for.
    pub fn capacity(&self) -> u32 {
        self.0.capacity
    }

    /// Fills the start of `space` with what has completed, and returns that part. Never blocks.
    #[inline]
    pub fn poll<'a>(&self, space: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let room = space.len().min(c_int::MAX as usize) as c_int;
        // SAFETY: the queue is live, and `space` holds `room` entries with the layout of `ibv_wc`.
        let count = unsafe { (self.0.poll)(self.raw(), room, space.as_mut_ptr().cast()) };
        match usize::try_from(count) {
            Ok(count) => Ok(&space[..count]),
            // The value is the provider's own, not an `errno`.
            Err(_) => {
                Err(Error::os(format_args!("poll {} (code {count})", self.0.context.name()), libc::EIO))
            }
        }
    }

    /// Asks for one notification, of the next completion. Earlier ones give none, so poll again afterwards.
    pub fn arm(&self) -> Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { (self.0.arm)(self.raw(), 0) }, "arm a completion queue")
    }

    pub(crate) fn raw(&self) -> *mut ibv_cq {
        self.0.handle.get()
    }

    pub(crate) fn reserve(&self, context: &Context, entries: u32) -> Result<Reservation> {
        ensure!(self.0.context.raw() == context.raw(), "the completion queue belongs to another context");
        let capacity = self.0.capacity;
        let grow = |taken: u32| taken.checked_add(entries).filter(|&total| total <= capacity);
        match self.0.reserved.fetch_update(Relaxed, Relaxed, grow) {
            Ok(_) => Ok(Reservation { queue: self.clone(), entries }),
            Err(taken) => Err(Error::new(
                ErrorKind::Invalid,
                format_args!(
                    "a work queue of {entries} could overrun a completion queue of {capacity}, \
                     of which other work queues have {taken}"
                ),
            )),
        }
    }
}

/// A work queue's share of a completion queue, which it also keeps alive.
pub(crate) struct Reservation {
    pub queue: CompletionQueue,
    entries: u32,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.queue.0.reserved.fetch_sub(self.entries, Relaxed);
    }
}

/// A failed completion does not say whether it was a send or a receive: tell them apart by queue or by id.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Completion(pub(crate) ibv_wc);

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    #[inline]
    pub fn result(&self) -> std::result::Result<(), Failure> {
        match self.0.status {
            IBV_WC_SUCCESS => Ok(()),
            status => Err(Failure { status, vendor_error: self.0.vendor_err }),
        }
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// An `ibv_wc_status`.
    pub status: u32,
    pub vendor_error: u32,
}

impl Failure {
    /// Not this request's fault: the queue pair was in the error state.
    pub fn is_flush(&self) -> bool {
        self.status == IBV_WC_WR_FLUSH_ERR
    }

    /// The peer has no region with that key, range and access.
    pub fn is_denied(&self) -> bool {
        self.status == IBV_WC_REM_ACCESS_ERR
    }

    /// The peer did not answer within the ack retries.
    pub fn is_timeout(&self) -> bool {
        self.status == IBV_WC_RETRY_EXC_ERR
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: every value gives a static string.
        let text = library()
            .map(|library| unsafe { CStr::from_ptr((library.calls.ibv_wc_status_str)(self.status)) });
        let text = text.unwrap_or(c"failed").to_string_lossy();
        write!(f, "{text} (status {}, vendor error {:#x})", self.status, self.vendor_error)
    }
}

impl std::error::Error for Failure {}
