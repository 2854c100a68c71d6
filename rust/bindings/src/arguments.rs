//! The one rule for each kind of number that calls take, in both faces.

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;

use crate::errors::config_error;
use crate::objects::{exception, float, int};

/// A timeout of this many seconds, about 300 years, never runs out. Some clocks cannot add a longer one.
const FOR_EVER: f64 = 9e9;

/// A timeout: any real number from 0 up.
#[derive(Clone, Copy)]
pub struct Seconds(pub f64);

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    #[inline]
    fn extract(timeout: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let expected = "timeout must be None or a number of seconds";
        match timeout.extract().or_else(|error| saturated(&timeout, error, expected, f64::INFINITY))? {
            FOR_EVER.. => Ok(Self(f64::INFINITY)),
            seconds @ 0.0.. => Ok(Self(seconds)),
            seconds => Err(config_error(
                timeout.py(),
                format!("timeout={seconds} is not valid: use None, or 0 or more seconds"),
            )),
        }
    }
}

/// An argument whose error the call itself is to raise.
pub struct Tried<T>(pub PyResult<T>);

impl<'a, 'py, T: FromPyObject<'a, 'py>> FromPyObject<'a, 'py> for Tried<T> {
    type Error = std::convert::Infallible;

    #[inline]
    fn extract(object: Borrowed<'a, 'py, PyAny>) -> Result<Self, Self::Error> {
        Ok(Self(T::extract(object).map_err(Into::into)))
    }
}

/// The most messages to return: any integer from 1 up.
pub struct Limit(pub usize);

impl FromPyObject<'_, '_> for Limit {
    type Error = PyErr;

    #[inline]
    fn extract(limit: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match limit.extract().or_else(|error| saturated(&limit, error, "limit must be an int", isize::MAX))? {
            most @ 1.. => Ok(Self(most as usize)),
            most => Err(config_error(limit.py(), format!("limit={most} is not valid: use at least 1"))),
        }
    }
}

/// What a number comes to whose conversion has failed with `error`: `most`, with its sign, if it was too large.
#[cold]
fn saturated<T: std::ops::Neg<Output = T>>(
    number: &Bound<'_, PyAny>,
    error: PyErr,
    expected: &str,
    most: T,
) -> PyResult<T> {
    let py = number.py();
    if error.is_instance_of::<PyOverflowError>(py) {
        Ok(if number.gt(0)? { most } else { -most })
    } else if error.is_instance_of::<PyTypeError>(py) {
        Err(exception::<PyTypeError>(py, &format!("{expected}, not {}", number.get_type().name()?)))
    } else {
        Err(error)
    }
}

/// The timeout as a `float`, which is infinite for `None`.
#[pyfunction]
#[pyo3(signature = (timeout, /))]
pub fn check_timeout(py: Python<'_>, timeout: Option<Seconds>) -> PyResult<Bound<'_, PyAny>> {
    float(py, timeout.map_or(f64::INFINITY, |seconds| seconds.0))
}

#[pyfunction]
#[pyo3(signature = (limit, /))]
pub fn check_limit(py: Python<'_>, limit: Limit) -> PyResult<Bound<'_, PyAny>> {
    int(py, limit.0 as u64)
}
