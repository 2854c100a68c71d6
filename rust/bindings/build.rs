//! Sets `Py_GIL_DISABLED` when the build is for a free-threaded CPython.

fn main() {
    pyo3_build_config::use_pyo3_cfgs();
}
