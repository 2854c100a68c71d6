//! An endpoint's life word: a robust futex that the kernel marks when the endpoint's process ends.
//!
//! Peers map the word read-only, so one load tells them of a death, and none of them can fake one.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::fd::Fd;
use crate::sys::memory::Mapping;
use crate::sys::word::Word;

const SIZE: usize = size_of::<u32>();

/// The kernel's `robust_list_head`.
#[repr(C)]
struct RobustList {
    first: usize,
    /// From an entry to its futex word.
    offset: usize,
    pending: usize,
}

/// A peer's word.
pub struct Life(Mapping);

impl Life {
    pub fn map(file: &Fd) -> io::Result<Self> {
        Mapping::read_only(file, SIZE).and_then(|mapping| match mapping.size() {
            SIZE => Ok(Self(mapping)),
            _ => Err(io::Error::other("the peer's life word has the wrong size")),
        })
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the mapping is page-aligned and holds one word.
        unsafe { AtomicU32::from_ptr(self.0.base().cast()) }
    }

    /// Once this is true, all that the peer wrote is visible.
    #[inline]
    pub fn has_ended(&self) -> bool {
        // Only a relaxed load is certain not to write, which a read-only page would punish.
        let has_ended = self.word().load(Relaxed) & libc::FUTEX_OWNER_DIED != 0;
        if has_ended {
            std::sync::atomic::fence(Acquire);
        }
        has_ended
    }

    /// What to sleep on until the end, which may have come already. The kernel then wakes only one sleeper, who
    /// must wake the others.
    pub fn awaited(&self) -> Word {
        Word::new(self.word(), self.word().load(Relaxed) & !libc::FUTEX_OWNER_DIED)
    }
}

/// This endpoint's word.
pub struct OwnLife(Life);

impl OwnLife {
    /// Also returns the read-only descriptor that peers are given.
    pub fn new() -> io::Result<(Self, Fd)> {
        let file = Mapping::create_file(SIZE)?;
        let life = Life(Mapping::shared(&file, SIZE)?);
        let read_only = File::open(format!("/proc/thread-self/fd/{}", file.raw()))?;
        // Otherwise a peer could open it for writing in the same way.
        read_only.set_permissions(Permissions::from_mode(0o400))?;
        Ok((Self(life), Fd::new(read_only)))
    }

    /// Holds the word while `body` runs. It is marked when that returns, or when the thread is killed.
    ///
    /// The list takes the place of the C library's, so the thread must be one that locks no robust mutex. It lies in
    /// private memory, because the kernel follows its pointers.
    pub fn hold(&self, body: impl FnOnce()) {
        let (word, mut entry) = (self.0.word(), 0);
        let entry = &raw mut entry;
        let offset = word.as_ptr().addr().wrapping_sub(entry.addr());
        let list = RobustList { first: entry.expose_provenance(), offset, pending: 0 };
        // SAFETY: `entry` points at a local. The kernel keeps only the list's address, and `Held` takes that back
        // before the locals go. If the call is refused, the word is marked only by `Held`.
        unsafe {
            entry.write((&raw const list).expose_provenance());
            // Sleepers cannot write the word, so it always says that there are some.
            word.store(libc::syscall(libc::SYS_gettid) as u32 | libc::FUTEX_WAITERS, Release);
            libc::syscall(libc::SYS_set_robust_list, &raw const list, size_of::<RobustList>());
        }
        let _held = Held(word);
        body();
    }
}

struct Held<'a>(&'a AtomicU32);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.store(libc::FUTEX_OWNER_DIED, Release);
        // SAFETY: a null list is an empty one.
        unsafe { libc::syscall(libc::SYS_set_robust_list, 0usize, size_of::<RobustList>()) };
    }
}
