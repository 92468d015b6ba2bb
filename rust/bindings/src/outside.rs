//! Takes the rows on memory outside torch's tensors, which Python measures.
#![allow(clippy::needless_pass_by_value, reason = "PyO3 converts to owned values")]

use memprof_format::tables::{FootprintRow, LargeDataRow, NcclRow, OutsideHolderRow, OutsideLineRow, Rows};
use memprof_format::{Bytes, Step};
use pyo3::prelude::*;

use crate::errors::parse;
use crate::recorder::Recorder;

/// Files, lines and functions, outermost first.
type Stack = Vec<(String, i32, String)>;

/// `Share` in `lightning_memprof/_probes/outside/shares.py`.
#[derive(FromPyObject)]
struct Share {
    contents: String,
    path: String,
    first_bytes: i64,
    grown_bytes: i64,
    first_items: Option<i64>,
    items: Option<i64>,
    max_items: Option<i64>,
    max_bytes: Option<i64>,
    in_dataset: bool,
}

#[pyclass(frozen)]
pub struct Outside(Py<Recorder>);

impl Outside {
    fn add(&self, add: impl FnOnce(&mut Rows, Step) + Send + 'static) -> PyResult<()> {
        self.0.get().later(|engine| {
            let step = engine.timeline().position().step;
            engine.add_samples(|rows| add(rows, step));
        })
    }
}

#[pymethods]
impl Outside {
    #[new]
    fn new(recorder: Py<Recorder>) -> Self {
        Self(recorder)
    }

    fn known_host_bytes(&self) -> PyResult<i64> {
        Ok((self.0.get().cpu_total()? + memprof_tap::reserve::table_bytes().into()).0)
    }

    fn add_footprint(
        &self,
        device: &str,
        batches: i64,
        gained: i64,
        others: [Option<i64>; 2],
    ) -> PyResult<()> {
        let (device, [freed_bytes, mapped_bytes]) = (parse(device)?, others.map(|size| size.map(Bytes)));
        let gained_bytes = Bytes(gained);
        self.add(move |rows, step| {
            rows.footprints.push(FootprintRow {
                device,
                step,
                batches,
                gained_bytes,
                freed_bytes,
                mapped_bytes,
            });
        })
    }

    fn add_shares(
        &self,
        device: &str,
        worker: Option<i64>,
        moment: (i32, i64, i64, i64),
        shares: Vec<Share>,
    ) -> PyResult<()> {
        let (device, (census, first_batches, batches, footprint)) = (parse(device)?, moment);
        let contents = shares.iter().map(|share| parse(&share.contents)).collect::<PyResult<Vec<_>>>()?;
        self.add(move |rows, step| {
            rows.outside_holders.extend(shares.into_iter().zip(contents).map(|(share, contents)| {
                OutsideHolderRow {
                    device,
                    worker,
                    census,
                    step,
                    first_batches,
                    batches,
                    footprint_bytes: Bytes(footprint),
                    contents,
                    path: share.path,
                    first_bytes: Bytes(share.first_bytes),
                    grown_bytes: Bytes(share.grown_bytes),
                    first_items: share.first_items,
                    items: share.items,
                    max_items: share.max_items,
                    max_bytes: share.max_bytes.map(Bytes),
                    in_dataset: share.in_dataset,
                }
            }));
        })
    }

    fn add_line(&self, device: &str, in_worker: bool, path: String, stacks: Vec<Stack>) -> PyResult<()> {
        let device = parse(device)?;
        self.0.get().with(|engine| {
            let phase = engine.timeline().phase();
            let mut sites = stacks.iter().filter_map(|stack| engine.sites().described(stack, phase));
            if let (Some(site), rival_site) = (sites.next(), sites.next()) {
                let row = OutsideLineRow { device, in_worker, path, site, rival_site };
                engine.add_samples(|rows| rows.outside_lines.push(row));
            }
        })
    }

    fn add_large_data(&self, path: String, size: i64, digest: i64) -> PyResult<()> {
        self.add(move |rows, _| rows.large_data.push(LargeDataRow { path, bytes: Bytes(size), digest }))
    }

    fn set_nccl(&self, device: &str, size: i64) -> PyResult<()> {
        let device = parse(device)?;
        self.add(move |rows, step| rows.nccl.push(NcclRow { device, step, bytes: Bytes(size) }))
    }
}
