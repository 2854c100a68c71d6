//! The type of a buffer's items, for a collective.

use burstwire_group::Dtype;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffers::{Message, View};
use crate::dlpack::Tensor;
use crate::objects::text;

fn integer(is_signed: bool, size: usize) -> Dtype {
    use Dtype::*;
    let kinds = if is_signed { [Int8, Int16, Int32, Int64] } else { [Uint8, Uint16, Uint32, Uint64] };
    kinds.get(size.trailing_zeros() as usize).copied().filter(|_| size.is_power_of_two()).unwrap_or(Other)
}

/// From a format of the `struct` module.
#[inline]
fn of_format(format: &[u8], size: usize) -> Dtype {
    match format {
        [b'@' | b'=' | b'<', rest @ ..] if !rest.is_empty() => of_format(rest, size),
        b"f" => Dtype::Float32,
        b"d" => Dtype::Float64,
        b"e" => Dtype::Float16,
        b"Zf" => Dtype::Complex64,
        b"Zd" => Dtype::Complex128,
        b"?" => Dtype::Bool,
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => integer(true, size),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'] => integer(false, size),
        _ => Dtype::Other,
    }
}

/// From DLPack's code.
fn of_code(code: u8, size: usize) -> Dtype {
    match (code, size) {
        (0 | 1, _) => integer(code == 0, size),
        (2, 2) => Dtype::Float16,
        (2, 4) => Dtype::Float32,
        (2, 8) => Dtype::Float64,
        (4, 2) => Dtype::Bfloat16,
        (5, 8) => Dtype::Complex64,
        (5, 16) => Dtype::Complex128,
        (6, 1) => Dtype::Bool,
        _ => Dtype::Other,
    }
}

/// A contiguous view, the type of its items, and the numbers of its rows and of its items.
#[inline]
pub fn describe<'py>(
    object: &Bound<'py, PyAny>,
    is_written: bool,
) -> PyResult<(View<'py>, Dtype, [usize; 2])> {
    // The torch backend has checked its tensor already, and saves microseconds by giving only the capsule.
    if object.is_exact_instance_of::<PyCapsule>() {
        return describe(Tensor::from_capsule(object.clone())?.as_any(), is_written);
    }
    let mut view = if is_written { View::writable(object) } else { View::readable(object) }?;
    let (format, (rows, mut size)) = (view.format(), view.layout());
    let mut dtype = of_format(format, size);
    if format.is_empty() && size == 2 && is_bfloat16(object)? {
        dtype = Dtype::Bfloat16;
    } else if dtype == Dtype::Uint8
        && let Ok(tensor) = view.exporter(object).cast_exact::<Tensor>()
    {
        size = tensor.get().item_size();
        dtype = of_code(tensor.get().code, size);
    }
    let counts = [rows, view.memory().len() / size.max(1)];
    if !is_written {
        view = Message::contiguous(object.py(), view)?.into_view()?;
    }
    Ok((view, dtype, counts))
}

/// NumPy has no format for the type that `ml_dtypes` adds.
#[cold]
fn is_bfloat16(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let dtype = array.getattr_opt(text(array.py(), "dtype")?)?;
    dtype.map_or(Ok(false), |dtype| Ok(dtype.str()? == "bfloat16"))
}
