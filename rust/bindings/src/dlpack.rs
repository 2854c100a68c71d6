//! Arrays and tensors that offer DLPack, as objects with the buffer protocol.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyBool;

use crate::objects::{call_with_two, exception, imported, text};

/// The kinds of device whose memory is the processor's: the CPU, and pinned memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];
const READ_ONLY: u64 = 1;

/// DLPack's `DLTensor`, with which a `DLManagedTensor` begins.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In items. Null means C order.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    description: Description,
}

/// The bytes of a tensor, with one more dimension for those of each item.
#[pyclass(frozen, module = "burstwire._core")]
pub struct Tensor {
    /// It is never marked as used, so dropping it lets go of the memory.
    _capsule: Py<PyAny>,
    start: usize,
    shape: Vec<isize>,
    strides: Vec<isize>,
    is_read_only: bool,
    /// DLPack's for the kind of its items.
    pub code: u8,
}

pub fn is_offered(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    object.hasattr(text(object.py(), "__dlpack__")?)
}

impl Tensor {
    pub fn item_size(&self) -> usize {
        self.shape[self.shape.len() - 1] as usize
    }

    pub fn of<'py>(object: &Bound<'py, PyAny>, is_written: bool) -> PyResult<Bound<'py, Self>> {
        static EXPORT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = object.py();
        let export =
            EXPORT.get_or_try_init(py, || imported(py, "burstwire._dlpack", "export").map(Bound::unbind))?;
        Self::from_capsule(call_with_two(export.bind(py), object, PyBool::new(py, is_written).as_any())?)
    }

    pub fn from_capsule(capsule: Bound<'_, PyAny>) -> PyResult<Bound<'_, Self>> {
        let py = capsule.py();
        let refuse = |why: &str| Err(exception::<PyTypeError>(py, why));
        // SAFETY: the thread is attached. A capsule of either name holds that structure for as long as it lives, and
        // the version comes first in all versions.
        let (description, flags) = unsafe {
            let open = |name: &std::ffi::CStr| {
                let is_named = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) != 0;
                is_named.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
            };
            match (open(c"dltensor_versioned").map(|it| it.cast::<Versioned>()), open(c"dltensor")) {
                (Some(new), _) if (*new).version[0] == 1 => (&(*new).description, (*new).flags),
                (_, Some(old)) => (&*old.cast::<Description>(), 0),
                _ => return refuse("__dlpack__ has returned no capsule of a version that burstwire knows"),
            }
        };
        let (count, bits) =
            (description.dimensions as usize, description.bits as isize * description.lanes as isize);
        if !HOST_DEVICES.contains(&description.device[0]) {
            return refuse("this tensor is not in the processor's memory; copy it there first");
        }
        if bits % 8 != 0 || count >= ffi::PyBUF_MAX_NDIM {
            return refuse("this tensor has items of less than a byte, or too many dimensions");
        }
        let (mut shape, mut strides, mut dense) = (vec![bits / 8; count + 1], vec![1; count + 1], bits / 8);
        for axis in (0..count).rev() {
            let Description { shape: lens, strides: steps, .. } = description;
            // SAFETY: each array that is not null has a number for each dimension.
            let (len, step) = unsafe { (*lens.add(axis), (!steps.is_null()).then(|| *steps.add(axis))) };
            (shape[axis], strides[axis]) =
                (len as isize, step.map_or(dense, |step| step as isize * (bits / 8)));
            dense = dense.saturating_mul(len as isize);
        }
        if description.data.is_null() && dense != 0 {
            return refuse("this tensor has no memory of its own");
        }
        let start = description.data as usize + description.byte_offset as usize;
        let is_read_only = flags & READ_ONLY != 0;
        Bound::new(
            py,
            Self { _capsule: capsule.unbind(), start, shape, strides, is_read_only, code: description.code },
        )
    }
}

#[pymethods]
impl Tensor {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let Self { start, shape, strides, is_read_only, .. } = this.get();
        if flags & ffi::PyBUF_STRIDES != ffi::PyBUF_STRIDES {
            return Err(exception::<PyBufferError>(this.py(), "a tensor is exported only with its strides"));
        }
        let len = shape.iter().fold(1, |len: isize, &next| len.saturating_mul(next));
        // SAFETY: the interpreter gives a view to fill in. That holds `this`, and so the memory and both vectors.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), *start as _, len, (*is_read_only).into(), flags)
                != 0
            {
                return Err(PyErr::fetch(this.py()));
            }
            ((*view).ndim, (*view).shape, (*view).strides) =
                (shape.len() as _, shape.as_ptr().cast_mut(), strides.as_ptr().cast_mut());
        }
        Ok(())
    }
}
