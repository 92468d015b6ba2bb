//! What `lightning_memprof.memlab` needs of the tap.

use pyo3::prelude::*;

#[allow(clippy::unnecessary_wraps)]
pub fn register(_: &Bound<'_, PyModule>) -> PyResult<()> {
    Ok(())
}
