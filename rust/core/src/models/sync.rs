//! `sys::sync` for loom.

use std::sync::atomic::Ordering::SeqCst;

pub use loom::sync::atomic::fence;
pub use loom::sync::{Mutex, MutexGuard};
pub use loom::thread::yield_now;

/// Loom keeps a `SeqCst` load from reading an overwritten value only if that value was stored with `SeqCst`
/// too. It does not count an atomic's first value as such, so these store theirs again.
macro_rules! atomics {
    ($($name:ident)*) => {$(
        pub struct $name(pub loom::sync::atomic::$name);

        impl Default for $name {
            fn default() -> Self {
                let atomic = loom::sync::atomic::$name::default();
                atomic.store(Default::default(), SeqCst);
                Self(atomic)
            }
        }

        impl std::ops::Deref for $name {
            type Target = loom::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    )*};
}

atomics!(AtomicBool AtomicU32 AtomicU64 AtomicUsize);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
