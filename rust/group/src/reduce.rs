//! The reduction kernels. Each combines its sources in their order, so that every rank gets the same bits.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use borsh::{BorshDeserialize, BorshSerialize};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::span::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Dtype {
    /// Any that cannot be reduced.
    Other,
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
}

impl Dtype {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Other | Self::Bool | Self::Uint8 | Self::Int8 => 1,
            Self::Uint16 | Self::Int16 | Self::Float16 | Self::Bfloat16 => 2,
            Self::Uint32 | Self::Int32 | Self::Float32 => 4,
            Self::Uint64 | Self::Int64 | Self::Float64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
        }
    }

    /// Where nothing is reduced, plain bytes may stand for anything.
    pub(crate) fn is_like(self, other: Self) -> bool {
        self == other || [self, other].iter().any(|dtype| matches!(dtype, Self::Other | Self::Uint8))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum Op {
    #[default]
    Sum,
    Avg,
    Prod,
    Min,
    Max,
    Band,
    Bor,
    Bxor,
}

impl Op {
    pub const NAMES: [&str; 8] = ["sum", "avg", "prod", "min", "max", "band", "bor", "bxor"];

    #[inline]
    pub fn named(name: &str) -> Option<Self> {
        Self::try_from_slice(&[Self::NAMES.iter().position(|&known| known == name)? as u8]).ok()
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A type in memory, and the one in which it is combined.
trait Item: Copy {
    type Wide: Copy;
    fn widen<const N: usize>(items: [Self; N]) -> [Self::Wide; N];
    fn narrow<const N: usize>(values: [Self::Wide; N], divisor: u32) -> [Self; N];
}

macro_rules! items {
    ($($kind:ty),* => $divide:expr) => {$(
        impl Item for $kind {
            type Wide = Self;
            #[inline(always)]
            fn widen<const N: usize>(items: [Self; N]) -> [Self; N] {
                items
            }
            #[inline(always)]
            fn narrow<const N: usize>(mut values: [Self; N], divisor: u32) -> [Self; N] {
                if divisor != 1 {
                    for value in &mut values {
                        $divide(value, divisor);
                    }
                }
                values
            }
        }
    )*};
}

items!(u8, u16, u32, u64, i8, i16, i32, i64, [f32; 2], [f64; 2] => |_: &mut Self, _| ());
items!(f32, f64 => |value: &mut Self, divisor| *value /= divisor as Self);

macro_rules! halves {
    ($($kind:ty),*) => {$(
        impl Item for $kind {
            type Wide = f32;
            #[inline(always)]
            fn widen<const N: usize>(items: [Self; N]) -> [f32; N] {
                let mut values = [0.0; N];
                items.convert_to_f32_slice(&mut values);
                values
            }
            #[inline(always)]
            fn narrow<const N: usize>(values: [f32; N], divisor: u32) -> [Self; N] {
                let mut items = [Self::ZERO; N];
                items.convert_from_f32_slice(&f32::narrow(values, divisor));
                items
            }
        }
    )*};
}

halves!(f16, bf16);

/// The smaller or the larger of two, as NumPy has them: a NaN wins.
#[inline(always)]
fn least<T: PartialOrd + Copy>(one: T, other: T) -> T {
    if one <= other || one.partial_cmp(&one).is_none() { one } else { other }
}

#[inline(always)]
fn most<T: PartialOrd + Copy>(one: T, other: T) -> T {
    if one >= other || one.partial_cmp(&one).is_none() { one } else { other }
}

#[inline(always)]
fn complex_product<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>>(
    [a, b]: [T; 2],
    [c, d]: [T; 2],
) -> [T; 2] {
    [a * c - b * d, a * d + b * c]
}

/// Combines the items from `at` on in blocks of `N`, which stay in registers. Returns where the last whole block ends.
///
/// # Safety
/// `out` and each source have `count` items, and a source is either `out` or apart from it.
#[inline(always)]
unsafe fn blocks<T: Item, const N: usize>(
    job: &Job,
    mut at: usize,
    count: usize,
    combine: impl Fn(T::Wide, T::Wide) -> T::Wide,
) -> usize {
    let [first, rest @ ..] = job.sources else { return count };
    while at + N <= count {
        // SAFETY: the block lies within `count`, and any bits are an item. It is read whole before it is written.
        unsafe {
            let mut values = T::widen((*first as *const T).add(at).cast::<[T; N]>().read_unaligned());
            for &source in rest {
                let others = T::widen((source as *const T).add(at).cast::<[T; N]>().read_unaligned());
                for (value, other) in values.iter_mut().zip(&others) {
                    *value = combine(*value, *other);
                }
            }
            job.out
                .address()
                .cast::<T>()
                .add(at)
                .cast::<[T; N]>()
                .write_unaligned(T::narrow(values, job.divisor));
        }
        at += N;
    }
    at
}

struct Job<'a> {
    out: Span,
    sources: &'a [usize],
    divisor: u32,
}

/// Compiles the loop for each set of instructions, and takes the best that the processor has.
///
/// # Safety
/// As for `blocks`.
#[inline(never)]
unsafe fn run<T: Item, const N: usize>(job: &Job, combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy) {
    #[inline(always)]
    unsafe fn whole<T: Item, const N: usize>(
        job: &Job,
        combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy,
    ) {
        let count = job.out.len() / size_of::<T>();
        // SAFETY: the caller's word.
        unsafe { blocks::<T, 1>(job, blocks::<T, N>(job, 0, count, combine), count, combine) };
    }
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn avx2<T: Item, const N: usize>(job: &Job, combine: impl Fn(T::Wide, T::Wide) -> T::Wide + Copy) {
        // SAFETY: the caller's word.
        unsafe { whole::<T, N>(job, combine) }
    }
    // SAFETY: the caller's word, and the processor has what is asked of it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            return avx2::<T, N>(job, combine);
        }
        whole::<T, N>(job, combine)
    }
}

#[derive(Clone, Copy)]
pub struct Kernel(unsafe fn(&Job));

impl Kernel {
    /// `None` if the operation makes no sense for the type.
    #[inline]
    pub fn new(dtype: Dtype, op: Op) -> Option<Self> {
        use Dtype::*;
        use Op::*;
        macro_rules! kernel {
            ($kind:ty, $combine:expr) => {
                // SAFETY: only `apply` calls it.
                Self(|job| unsafe {
                    run::<$kind, { 128 / size_of::<<$kind as Item>::Wide>() }>(job, $combine)
                })
            };
        }
        macro_rules! integer {
            ($unsigned:ty, $own:ty) => {
                match op {
                    Sum => kernel!($unsigned, <$unsigned>::wrapping_add),
                    Prod => kernel!($unsigned, <$unsigned>::wrapping_mul),
                    Min => kernel!($own, Ord::min),
                    Max => kernel!($own, Ord::max),
                    _ => Self::bitwise(op)?,
                }
            };
        }
        macro_rules! float {
            ($kind:ty) => {
                match op {
                    Sum | Avg => kernel!($kind, Add::add),
                    Prod => kernel!($kind, Mul::mul),
                    Min => kernel!($kind, least),
                    Max => kernel!($kind, most),
                    Band | Bor | Bxor => return None,
                }
            };
        }
        Some(match (dtype, op) {
            (Bool, Sum | Max | Bor) => kernel!(u8, |one, other| u8::from(one | other != 0)),
            (Bool, Prod | Min | Band) => kernel!(u8, |one, other| u8::from(one != 0) & u8::from(other != 0)),
            (Bool, Bxor) => kernel!(u8, |one, other| u8::from((one != 0) != (other != 0))),
            (Uint8, _) => integer!(u8, u8),
            (Uint16, _) => integer!(u16, u16),
            (Uint32, _) => integer!(u32, u32),
            (Uint64, _) => integer!(u64, u64),
            (Int8, _) => integer!(u8, i8),
            (Int16, _) => integer!(u16, i16),
            (Int32, _) => integer!(u32, i32),
            (Int64, _) => integer!(u64, i64),
            (Float16, _) => float!(f16),
            (Bfloat16, _) => float!(bf16),
            (Float32, _) | (Complex64, Sum | Avg) => float!(f32),
            (Float64, _) | (Complex128, Sum | Avg) => float!(f64),
            (Complex64, Prod) => kernel!([f32; 2], complex_product),
            (Complex128, Prod) => kernel!([f64; 2], complex_product),
            (Other | Bool | Complex64 | Complex128, _) => return None,
        })
    }

    fn bitwise(op: Op) -> Option<Self> {
        // SAFETY: only `apply` calls them.
        unsafe {
            match op {
                Op::Band => Some(Self(|job| run::<u8, 128>(job, BitAnd::bitand))),
                Op::Bor => Some(Self(|job| run::<u8, 128>(job, BitOr::bitor))),
                Op::Bxor => Some(Self(|job| run::<u8, 128>(job, BitXor::bitxor))),
                _ => None,
            }
        }
    }

    /// Fills `out` from the sources at these addresses. Floats are then divided by `divisor`.
    ///
    /// # Safety
    /// Each source is as long as `out`, and is either that or apart from it.
    #[inline]
    pub unsafe fn apply(self, out: Span, sources: &[usize], divisor: u32) {
        // SAFETY: the caller's word.
        unsafe { self.0(&Job { out, sources, divisor }) }
    }

    pub fn combine<const N: usize>(self, out: Span, sources: [Span; N], divisor: u32) {
        let is_fit = |source: &Span| {
            source.len() == out.len() && (source.address() == out.address() || !source.overlaps(out))
        };
        assert!(sources.iter().all(is_fit));
        // SAFETY: that has just been checked.
        unsafe { self.apply(out, &sources.map(|source| source.address() as usize), divisor) }
    }
}
