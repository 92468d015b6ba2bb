//! The recorder's rules for frames, which the line tracer goes by too.

use memprof_recorder::{Marker, Rules};
use pyo3::prelude::*;

use crate::errors::parse;

#[pyclass(frozen)]
pub struct FrameRules(pub Rules);

#[pymethods]
impl FrameRules {
    #[new]
    pub fn new(
        paths: Vec<(String, bool)>,
        markers: Vec<(String, Option<String>, String, String)>,
    ) -> PyResult<Self> {
        let marker = |(path, function, label, kind): (_, _, _, String)| {
            Ok(Marker { path, function, label, kind: parse(&kind)? })
        };
        Ok(Self(Rules { paths, markers: markers.into_iter().map(marker).collect::<PyResult<_>>()? }))
    }

    fn is_line(&self, file: &str, function: &str) -> bool {
        self.0.is_line(file, function)
    }

    fn is_start(&self, file: &str, function: &str) -> bool {
        self.0.is_start(file, function)
    }
}
