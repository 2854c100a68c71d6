//! A futex word by its address, in the form that `futex_waitv` takes.

use std::sync::atomic::AtomicU32;

/// Only the kernel uses the address, so it does no harm if the word is unmapped meanwhile.
#[repr(C)]
pub struct Word {
    expected: u64,
    address: u64,
    flags: u32,
    reserved: u32,
}

impl Word {
    /// How many one sleep can have.
    pub const MOST: usize = 128;

    pub fn new(word: &AtomicU32, expected: u32) -> Self {
        const SIZE_U32: u32 = 2;
        let address = word.as_ptr().expose_provenance() as u64;
        Self { expected: expected.into(), address, flags: SIZE_U32, reserved: 0 }
    }

    pub fn wake_all(&self) {
        // SAFETY: the kernel uses only the address, and checks it.
        unsafe { libc::syscall(libc::SYS_futex, self.address, libc::FUTEX_WAKE, i32::MAX) };
    }
}
