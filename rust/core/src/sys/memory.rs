//! Mappings, private and shared. Pages are committed when first touched, and a forked child gets none.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};

use burstwire_verbs::page_size;

use super::checked;
use super::fd::Fd;

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const HUGE_PAGE: usize = 2 << 20;

pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn private(len: usize) -> io::Result<Self> {
        Self::map(len, READ_WRITE, PRIVATE, -1)
    }

    /// Makes a nameless file whose size can never change.
    pub fn create_file(len: usize) -> io::Result<Fd> {
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the first call opens a descriptor from a valid name; the others take no pointer.
        unsafe {
            // glibc has had a wrapper only since 2.27, and the wheels load on 2.17.
            let file = Fd::opened(libc::syscall(libc::SYS_memfd_create, c"burstwire".as_ptr(), flags) as _)?;
            checked(libc::ftruncate(file.raw(), len as _))?;
            checked(libc::fcntl(file.raw(), libc::F_ADD_SEALS, seals))?;
            Ok(file)
        }
    }

    /// Maps all of a file that may come from a peer. It must be unable to shrink, or a touch could raise SIGBUS.
    pub fn shared(file: &Fd, max_len: usize) -> io::Result<Self> {
        Self::of_file(file, max_len, READ_WRITE)
    }

    /// As `shared`, but a write through it faults.
    pub fn read_only(file: &Fd, max_len: usize) -> io::Result<Self> {
        Self::of_file(file, max_len, libc::PROT_READ)
    }

    fn of_file(file: &Fd, max_len: usize, access: i32) -> io::Result<Self> {
        // SAFETY: `stat` and `statfs` are plain data, for the kernel to fill in.
        let (seals, len, kind) = unsafe {
            let seals = checked(libc::fcntl(file.raw(), libc::F_GET_SEALS))?;
            let (mut status, mut system): (libc::stat, libc::statfs) = std::mem::zeroed();
            checked(libc::fstat(file.raw(), &mut status))?;
            checked(libc::fstatfs(file.raw(), &mut system))?;
            (seals, status.st_size as usize, system.f_type)
        };
        // A file of huge pages can run out of them, which is SIGBUS too.
        if seals & libc::F_SEAL_SHRINK == 0 || len > max_len || kind != libc::TMPFS_MAGIC {
            return Err(io::Error::other("the peer's memory is not a sealed file of a sane size"));
        }
        Self::map(len, access, libc::MAP_SHARED, file.raw())
    }

    fn map(len: usize, access: i32, flags: i32, fd: i32) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let base = unsafe { libc::mmap(null_mut(), len, access, flags, fd, 0) };
        let Some(start) = NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED) else {
            return Err(io::Error::last_os_error());
        };
        // SAFETY: the range was mapped just now, and the advice changes no content.
        unsafe { libc::madvise(base, len, libc::MADV_DONTFORK) };
        Ok(Self { base: start, len })
    }

    /// Lets go of the pages but keeps the addresses valid: they read as zero from now on.
    pub fn detach(&self) {
        // SAFETY: the range is our own. Its users already allow for its content changing under them.
        unsafe { libc::mmap(self.base().cast(), self.len, READ_WRITE, PRIVATE | libc::MAP_FIXED, -1, 0) };
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is our own, and whoever points into it keeps the mapping alive.
        unsafe { libc::munmap(self.base().cast(), self.len) };
    }
}

/// Asks for huge pages under a fresh buffer that is about to be filled, which saves most of its page faults.
pub fn prefer_huge_pages(buffer: &mut [MaybeUninit<u8>]) {
    let skip = buffer.as_ptr().align_offset(HUGE_PAGE);
    let len = buffer.len().saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies inside the buffer, and the advice changes no content.
        unsafe { libc::madvise(buffer[skip..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// Gives the whole pages among these addresses back to the system. They read as zero afterwards.
///
/// # Safety
/// The range is private memory that nothing uses.
pub unsafe fn discard_pages(addresses: Range<usize>) {
    let page = page_size();
    let (start, end) = (addresses.start.next_multiple_of(page), addresses.end / page * page);
    if start < end {
        // SAFETY: the caller vouches for the range.
        unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTNEED) };
    }
}

/// Commits the pages that a range touches, in one go. A kernel that cannot leaves them to fault one by one.
pub fn populate(start: *mut u8, len: usize) {
    // The kernel refuses a start within a page, which is where a ring starts if pages exceed 4 KiB.
    let skew = start.addr() % page_size();
    // SAFETY: the advice changes no content, and fails on what is not mapped.
    unsafe { libc::madvise(start.wrapping_sub(skew).cast(), skew + len, libc::MADV_POPULATE_WRITE) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_that_starts_within_a_page_is_populated() {
        let page = page_size();
        let mapping = Mapping::shared(&Mapping::create_file(4 * page).unwrap(), usize::MAX).unwrap();
        populate(mapping.base().wrapping_add(page + page / 4), page);
        let mut resident = [0; 4];
        // SAFETY: the kernel writes one byte for each of the four pages.
        checked(unsafe { libc::mincore(mapping.base().cast(), 4 * page, resident.as_mut_ptr()) }).unwrap();
        assert_eq!(resident, [0, 1, 1, 0]);
    }
}
