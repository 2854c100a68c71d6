//! Protection domains and registered memory.

use std::fmt::Display;
use std::sync::Arc;

use crate::error::{check, ensure};
use crate::library::Handle;
use crate::sys::*;
use crate::{Context, Error, ErrorKind, Result};

const RAISE_MEMLOCK: &str = "raise it with `ulimit -l`, `memlock` in /etc/security/limits.conf, \
    `LimitMEMLOCK=` in a systemd unit or `--ulimit memlock=-1` for a container";

/// The peer of any RC queue pair in a domain can read all of its `RemoteRead` regions, given their keys.
/// Clones share the domain.
#[derive(Clone)]
pub struct ProtectionDomain(Arc<(Handle<ibv_pd>, Context)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The source of sends. The memory may be read-only.
    LocalRead,
    /// Also the target of receives and of our RDMA reads.
    LocalWrite,
    /// The source of a peer's RDMA reads. The memory may be read-only.
    RemoteRead,
}

/// Registered memory, as a work request names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// Where a peer's RDMA read starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteBuffer {
    pub address: u64,
    pub rkey: u32,
}

/// Dropping it ends the registration, and with it all remote access.
pub struct MemoryRegion {
    handle: Handle<ibv_mr>,
    _domain: ProtectionDomain,
    address: u64,
    len: usize,
    lkey: u32,
    rkey: u32,
}

impl ProtectionDomain {
    pub fn new(context: &Context) -> Result<Self> {
        let calls = context.calls();
        // SAFETY: the device is open, and stays so until after the handle is dropped.
        let handle = unsafe { Handle::new((calls.ibv_alloc_pd)(context.raw()), calls.ibv_dealloc_pd) }
            .map_err(|code| {
                Error::os(format_args!("make a protection domain on {}", context.name()), code)
            })?;
        Ok(Self(Arc::new((handle, context.clone()))))
    }

    pub fn context(&self) -> &Context {
        &self.0.1
    }

    /// Pins `len` bytes, in whole pages that count against `RLIMIT_MEMLOCK`.
    ///
    /// # Safety
    /// The memory stays allocated while the region exists. With `RemoteRead`, a peer may read it at any time.
    pub unsafe fn register(&self, start: *const u8, len: usize, access: Access) -> Result<MemoryRegion> {
        let (calls, name) = (self.context().calls(), self.context().name());
        let most = self.context().limits().max_mr_size;
        ensure!((1..=most).contains(&(len as u64)), "cannot register {len} bytes: {name} takes 1 to {most}");
        let flags = match access {
            Access::LocalRead => 0,
            Access::LocalWrite => IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteRead => IBV_ACCESS_REMOTE_READ,
        };
        // Nothing reads this memory before its completion, so the order of the device's writes does not matter,
        // and AMD's processors are slow to keep it. The library drops the flag where it is not offered.
        let flags = flags | IBV_ACCESS_RELAXED_ORDERING;
        let address = start.expose_provenance() as u64;
        // SAFETY: the domain outlives the handle, and the caller vouches for the memory.
        let handle = unsafe {
            Handle::new(
                (calls.ibv_reg_mr_iova2)(self.raw(), start.cast_mut().cast(), len, address, flags),
                calls.ibv_dereg_mr,
            )
        }
        .map_err(|code| {
            pin_error(format_args!("register {len} bytes with {name}"), code, Some(page_span(start, len)))
        })?;
        // SAFETY: the region is live.
        let ibv_mr { lkey, rkey, .. } = unsafe { *handle.get() };
        Ok(MemoryRegion { handle, _domain: self.clone(), address, len, lkey, rkey })
    }

    pub(crate) fn raw(&self) -> *mut ibv_pd {
        self.0.0.get()
    }
}

impl MemoryRegion {
    pub fn lkey(&self) -> u32 {
        self.lkey
    }

    /// # Panics
    /// If the range leaves the region.
    #[inline]
    pub fn buffer(&self, offset: usize, len: u32) -> Buffer {
        let inside = offset <= self.len && len as usize <= self.len - offset;
        assert!(inside, "{len} bytes at {offset} leave a region of {}", self.len);
        Buffer { address: self.address + offset as u64, len, lkey: self.lkey }
    }

    /// The start of the region, for a peer.
    pub fn remote(&self) -> RemoteBuffer {
        RemoteBuffer { address: self.address, rkey: self.rkey }
    }

    /// Like dropping it, but says whether access has really been revoked.
    pub fn deregister(self) -> Result<()> {
        check(self.handle.close(), format_args!("deregister {} bytes", self.len))
    }
}

impl Buffer {
    /// The entry and their count. An empty buffer has none, since some adapters read a length of 0 as 2 GiB.
    #[inline]
    pub(crate) fn gather(self) -> (ibv_sge, i32) {
        (ibv_sge { addr: self.address, length: self.len, lkey: self.lkey }, (self.len != 0).into())
    }
}

/// `RLIMIT_MEMLOCK` in bytes, or `None` if unlimited. It does not bind a process with `CAP_IPC_LOCK`.
pub fn memlock_limit() -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: libc::RLIM64_INFINITY, rlim_max: 0 };
    // SAFETY: `limit` can be written.
    unsafe { libc::getrlimit64(libc::RLIMIT_MEMLOCK, &mut limit) };
    (limit.rlim_cur != libc::RLIM64_INFINITY).then_some(limit.rlim_cur)
}

/// The error of a call that pins memory. Adapters pin their queues too, but do not say how much they need.
pub(crate) fn pin_error(action: impl Display, code: i32, needed: Option<u64>) -> Error {
    explain(action, code, needed, pinned_bytes().unwrap_or(0), memlock_limit())
}

fn explain(action: impl Display, code: i32, needed: Option<u64>, pinned: u64, limit: Option<u64>) -> Error {
    let error = Error::os(&action, code);
    // A limit of 0 gives EPERM.
    let Some(limit) = limit.filter(|_| matches!(code, libc::ENOMEM | libc::EPERM)) else { return error };
    let kib = |bytes: u64| bytes / 1024;
    match needed {
        Some(needed) if pinned.saturating_add(needed) > limit => Error::new(
            ErrorKind::Memlock,
            format_args!(
                "cannot {action}: RLIMIT_MEMLOCK is {} KiB, and must be at least {} KiB ({} KiB are pinned \
                 already): {RAISE_MEMLOCK}",
                kib(limit),
                kib(pinned.saturating_add(needed)),
                kib(pinned),
            ),
        ),
        Some(_) => error,
        None => Error::new(
            error.kind(),
            format_args!("{error}; RLIMIT_MEMLOCK, at {} KiB, may be the cause: {RAISE_MEMLOCK}", kib(limit)),
        ),
    }
}

/// Memory is pinned, and left out of a forked child, in whole pages of this size.
pub fn page_size() -> usize {
    // SAFETY: the call touches no memory.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn page_span(start: *const u8, len: usize) -> u64 {
    let page = page_size();
    (start.addr() % page).saturating_add(len).div_ceil(page).saturating_mul(page) as u64
}

fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmPin:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_blamed_only_when_it_is_passed() {
        let kind = |code, needed, limit| explain("register", code, Some(needed), 8192, limit).kind();
        assert_eq!(kind(libc::ENOMEM, 61440, Some(65536)), ErrorKind::Memlock);
        assert_eq!(kind(libc::EPERM, 4096, Some(0)), ErrorKind::Memlock);
        assert_eq!(kind(libc::ENOMEM, 57344, Some(65536)), ErrorKind::Os(libc::ENOMEM));
        assert_eq!(kind(libc::ENOMEM, 1 << 40, None), ErrorKind::Os(libc::ENOMEM));
        assert_eq!(kind(libc::EFAULT, 1 << 40, Some(65536)), ErrorKind::Os(libc::EFAULT));
    }

    #[test]
    fn a_queue_that_finds_no_memory_mentions_the_limit() {
        let message = explain("make a queue", libc::ENOMEM, None, 0, Some(65536)).to_string();
        assert!(message.contains("RLIMIT_MEMLOCK, at 64 KiB") && message.contains("ulimit -l"), "{message}");
    }
}
