//! What UD and RC queue pairs have in common.

use std::ffi::{c_int, c_uint};
use std::ptr;

use crate::completion::Reservation;
use crate::error::{check, ensure};
use crate::library::Handle;
use crate::memory::pin_error;
use crate::sys::*;
use crate::{CompletionQueue, Error, ErrorKind, PostError, ProtectionDomain, Result};

/// Queue pair numbers and packet sequence numbers have 24 bits.
pub(crate) const MAX_24_BITS: u32 = (1 << 24) - 1;

type Post<R> = unsafe extern "C" fn(*mut ibv_qp, *mut R, *mut *mut R) -> c_int;

pub(crate) struct QueuePair {
    handle: Handle<ibv_qp>,
    reservations: [Reservation; 2],
    pub domain: ProtectionDomain,
    pub number: u32,
    /// The type and the sizes that the device accepted.
    asked: (c_uint, ibv_qp_cap),
    /// What the device granted, which may be more than was asked.
    pub granted: ibv_qp_cap,
    pub post_send: Post<ibv_send_wr>,
    pub post_recv: Post<ibv_recv_wr>,
}

impl QueuePair {
    pub fn new(
        domain: &ProtectionDomain,
        qp_type: c_uint,
        (send_queue, send_depth): (&CompletionQueue, u32),
        (recv_queue, recv_depth): (&CompletionQueue, u32),
        max_inline: u32,
    ) -> Result<Self> {
        let context = domain.context();
        let (name, most) = (context.name(), context.limits().max_qp_wr);
        for depth in [send_depth, recv_depth] {
            ensure!(
                (1..=most).contains(&depth),
                "a work queue on {name} holds 1 to {most} requests, not {depth}"
            );
        }
        // Nothing is ever posted to an RC receive queue, but not every provider makes an empty one.
        let receives = if qp_type == IBV_QPT_RC { 0 } else { recv_depth };
        let reservations = [send_queue.reserve(context, send_depth)?, recv_queue.reserve(context, receives)?];
        let (post_send, post_recv) = context.operation(|ops| ops.post_send.zip(ops.post_recv))?;
        let asked = ibv_qp_cap {
            max_send_wr: send_depth,
            max_recv_wr: recv_depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: max_inline,
        };
        let mut asked = (qp_type, asked);
        let (handle, number, granted) = loop {
            match Self::create(domain, &reservations, asked) {
                // No query gives the inline limit. A provider just refuses more, each with an `errno` of its own.
                Err(_) if asked.1.max_inline_data > 0 => asked.1.max_inline_data /= 2,
                made => break made?,
            }
        };
        Ok(Self {
            handle,
            reservations,
            domain: domain.clone(),
            number,
            asked,
            granted,
            post_send,
            post_recv,
        })
    }

    /// Returns the queue pair, its number, and what the device granted.
    fn create(
        domain: &ProtectionDomain,
        queues: &[Reservation; 2],
        (qp_type, cap): (c_uint, ibv_qp_cap),
    ) -> Result<(Handle<ibv_qp>, u32, ibv_qp_cap)> {
        let (calls, name) = (domain.context().calls(), domain.context().name());
        let (send_cq, recv_cq) = (queues[0].queue.raw(), queues[1].queue.raw());
        let mut attr = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() };
        // SAFETY: `errno` is this thread's own. Broadcom's provider refuses sizes without setting it.
        unsafe { *libc::__errno_location() = libc::EINVAL };
        // SAFETY: the domain and the queues are live, and stay so until after the handle is dropped.
        let handle =
            unsafe { Handle::new((calls.ibv_create_qp)(domain.raw(), &mut attr), calls.ibv_destroy_qp) }
                .map_err(|code| {
                    pin_error(
                        format_args!("make a queue pair for {} sends on {name}", cap.max_send_wr),
                        code,
                        None,
                    )
                })?;
        // SAFETY: the queue pair is live.
        let number = unsafe { (*handle.get()).qp_num };
        Ok((handle, number, attr.cap))
    }

    /// Swaps the device's queue pair for a new one of the same size, on the same completion queues.
    pub fn replace(&mut self) -> Result<()> {
        (self.handle, self.number, _) = Self::create(&self.domain, &self.reservations, self.asked)?;
        Ok(())
    }

    /// `mask` names the fields of `attr` that count, apart from the state.
    pub fn move_to(&self, state: c_uint, mut attr: ibv_qp_attr, mask: c_int, action: &str) -> Result<()> {
        let context = self.domain.context();
        attr.qp_state = state;
        // SAFETY: the queue pair is live, and `attr` holds no pointers.
        let code =
            unsafe { (context.calls().ibv_modify_qp)(self.handle.get(), &mut attr, mask | IBV_QP_STATE) };
        check(code, format_args!("{action} (queue pair {} of {})", self.number, context.name()))
    }

    pub fn set_error(&self) -> Result<()> {
        self.move_to(IBV_QPS_ERR, ibv_qp_attr::default(), 0, "flush the work queues")
    }

    /// Chains the requests, each with its one buffer, and posts them in one call.
    ///
    /// # Safety
    /// The buffers and address handles stay valid for as long as the device needs them.
    #[inline]
    pub unsafe fn post<R: Request>(
        &self,
        call: Post<R>,
        batch: &mut [(R, ibv_sge)],
    ) -> std::result::Result<usize, PostError> {
        let (first, count) = (batch.as_mut_ptr(), batch.len());
        if count == 0 {
            return Ok(0);
        }
        let (mut head, mut refused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: every pointer comes from `first` and stays inside `batch`, which is not touched in any
        // other way until the call has returned. The caller vouches for what the requests name.
        let code = unsafe {
            for entry in (0..count).rev().map(|index| first.add(index)) {
                (*entry).0.link(head, &raw mut (*entry).1);
                head = &raw mut (*entry).0;
            }
            call(self.handle.get(), head, &mut refused)
        };
        if code == 0 {
            return Ok(count);
        }
        // A provider that names no request took none, or took all and then failed to tell its kernel half.
        // The second happens only on a dead device, where nothing more completes.
        let posted = batch.iter().position(|entry| ptr::eq(&entry.0, refused)).unwrap_or(0);
        Err(PostError { posted, error: self.post_error(code) })
    }

    #[cold]
    pub fn post_error(&self, code: c_int) -> Error {
        let place = format_args!("queue pair {} of {}", self.number, self.domain.context().name());
        match code.saturating_abs() {
            libc::ENOMEM | libc::ENOSPC => Error::new(ErrorKind::QueueFull, format_args!("{place} is full")),
            code => Error::os(format_args!("post to {place}"), code),
        }
    }
}

pub(crate) trait Request {
    fn link(&mut self, next: *mut Self, buffer: *mut ibv_sge);
}

impl Request for ibv_send_wr {
    fn link(&mut self, next: *mut Self, buffer: *mut ibv_sge) {
        (self.next, self.sg_list) = (next, buffer);
    }
}

impl Request for ibv_recv_wr {
    fn link(&mut self, next: *mut Self, buffer: *mut ibv_sge) {
        (self.next, self.sg_list) = (next, buffer);
    }
}
