//! Where a walk starts: the local variables up the stack, and the globals of modules.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyString};
use rustc_hash::FxHashSet;

use crate::class::Kind;
use crate::links::named;
use crate::walk::Walk;
use crate::{Object, address, raw};

const MAX_FRAMES: usize = 200;
const MAX_GLOBALS: usize = 50_000;
/// Most of the libraries' objects are the compiler's tables, which hold none of the job's data.
const NOT_SEARCHED: [&str; 8] =
    ["lightning_memprof", "torch._", "torch.fx", "torch.ao", "torchgen", "triton", "sympy", "mpmath"];
/// These are large, so they come after the other libraries.
const FRAMEWORKS: [&str; 6] =
    ["torch", "torchvision", "torchmetrics", "lightning", "pytorch_lightning", "transformers"];

pub type Variables<'py> = Vec<(String, Object<'py>)>;

/// Says which code is the job's own.
#[derive(FromPyObject)]
pub struct OwnCode {
    /// The model's package, even if it is installed.
    pub package: String,
    /// The prefixes of all other code's files.
    pub foreign: Vec<String>,
}

fn package(module: &str) -> &str {
    module.split('.').next().unwrap_or_default()
}

fn text(table: &Bound<'_, PyDict>, key: &str) -> Option<String> {
    Some(table.get_item(key).ok()??.cast_exact::<PyString>().ok()?.to_string_lossy().into_owned())
}

impl OwnCode {
    pub fn has_file(&self, file: &str) -> bool {
        !self.foreign.iter().any(|prefix| file.starts_with(prefix))
    }

    fn has(&self, globals: &Bound<'_, PyDict>) -> bool {
        text(globals, "__name__").is_some_and(|name| ["__main__", &self.package].contains(&package(&name)))
            || text(globals, "__file__").is_some_and(|file| self.has_file(&file))
    }

    /// The locals up the stack, and the globals of those functions. Also the addresses of those globals.
    pub fn running_variables<'py>(&self, py: Python<'py>) -> PyResult<(Variables<'py>, FxHashSet<usize>)> {
        let (mut found, mut scopes) = (Variables::new(), FxHashSet::default());
        for frame in frames(py)? {
            let globals = frame.getattr("f_globals")?.cast_into::<PyDict>()?;
            if self.has(&globals) {
                found.extend(variables_of(&frame)?);
                if scopes.insert(address(&globals)) {
                    found.extend(globals_of(&globals, "__main__"));
                }
            }
        }
        Ok((found, scopes))
    }
}

fn variables_of<'py>(frame: &Object<'py>) -> PyResult<Variables<'py>> {
    let variables = raw::frame_variables(frame)?.into_iter();
    Ok(variables.filter_map(|(name, value)| Some((name.extract().ok()?, value))).collect())
}

/// Those of these variables that the innermost running function of that name has, whoever's it is.
pub fn locals_of<'py>(py: Python<'py>, function: &str, names: &[String]) -> PyResult<Variables<'py>> {
    for frame in frames(py)? {
        if raw::frame_code(&frame).getattr("co_name")?.eq(function)? {
            return Ok(variables_of(&frame)?.into_iter().filter(|(name, _)| names.contains(name)).collect());
        }
    }
    Ok(Variables::new())
}

/// Innermost first. While an exception is handled, the frames that it has left come before the rest.
fn frames(py: Python<'_>) -> PyResult<Vec<Object<'_>>> {
    fn chain<'py>(first: Object<'py>, next: &str) -> impl Iterator<Item = Object<'py>> {
        std::iter::successors(Some(first), move |each| each.getattr(next).ok())
            .take_while(|each| !each.is_none())
    }
    let left = chain(raw::sys(py, c"exc_info")?.call0()?.get_item(2)?, "tb_next");
    let mut frames = left.filter_map(|entry| raw::frame_of_traceback(&entry)).collect::<Vec<_>>();
    frames.reverse();
    frames.truncate(MAX_FRAMES);
    let running: Vec<_> =
        raw::running_frame(py).into_iter().flat_map(|frame| chain(frame, "f_back")).collect();
    frames.extend_from_slice(&running[running.len().saturating_sub(MAX_FRAMES)..]);
    Ok(frames)
}

fn globals_of<'py>(
    globals: &Bound<'py, PyDict>,
    module: &str,
) -> impl Iterator<Item = (String, Object<'py>)> {
    named(globals, MAX_GLOBALS).filter_map(move |(name, value)| {
        let name = name.to_string_lossy();
        let path = if module == "__main__" { name.to_string() } else { [module, ".", &name].concat() };
        (!name.starts_with("__")).then_some((path, value))
    })
}

/// A global variable by the name that [`Scopes`] gives it.
pub fn global<'py>(py: Python<'py>, path: &str) -> PyResult<Option<Object<'py>>> {
    let (module, name) = path.rsplit_once('.').unwrap_or(("__main__", path));
    let module = raw::sys(py, c"modules")?.cast::<PyDict>()?.get_item(module)?;
    module.map_or(Ok(None), |module| raw::instance_dict(&module)?.cast::<PyDict>()?.get_item(name))
}

/// The variables of a process.
pub struct Scopes<'py> {
    /// Those of the job's running code, and the globals of its other modules, of which there can be very many.
    pub own: [Variables<'py>; 2],
    /// The name and the globals of each other module that is worth a search.
    libraries: Vec<(String, Bound<'py, PyDict>)>,
}

impl<'py> Scopes<'py> {
    /// The `walk` will not enter a module's globals by any other way.
    pub fn new(py: Python<'py>, code: &OwnCode, walk: &mut Walk<'py>) -> PyResult<Self> {
        let (running, scopes) = code.running_variables(py)?;
        let (mut imported, mut libraries) = (Variables::new(), Vec::new());
        let modules = raw::sys(py, c"modules")?.cast_into::<PyDict>()?;
        walk.mark_seen(&modules);
        for (name, module) in
            named(&modules, MAX_GLOBALS).filter(|(_, each)| each.is_instance_of::<PyModule>())
        {
            // A lazy module would load if it were asked for its globals.
            let (name, globals) =
                (name.to_string_lossy(), raw::instance_dict(&module)?.cast_into::<PyDict>()?);
            if !walk.mark_seen(&globals) || scopes.contains(&address(&globals)) {
                continue;
            }
            if code.has(&globals) && package(&name) != NOT_SEARCHED[0] {
                imported.extend(globals_of(&globals, &name).take(MAX_GLOBALS.saturating_sub(imported.len())));
            } else if !NOT_SEARCHED.iter().any(|prefix| name.starts_with(prefix)) {
                libraries.push((name.into_owned(), globals));
            }
        }
        Ok(Self { own: [running, imported], libraries })
    }

    /// The libraries' globals that can hold data and that the `walk` has not seen. They are marked as seen.
    pub fn library_globals(mut self, walk: &mut Walk<'py>) -> PyResult<Variables<'py>> {
        let is_private = |name: &str| name.starts_with('_') || name.contains("._");
        self.libraries.sort_by_key(|(name, _)| (FRAMEWORKS.contains(&package(name)), is_private(name)));
        let (mut found, mut imported_classes) = (Variables::new(), Variables::new());
        walk.deadline.share(0.5);
        walk.in_libraries = true;
        for (module, globals) in &self.libraries {
            for (name, value) in named(globals, MAX_GLOBALS) {
                let kind = walk.classes.of(&value)?.kind;
                let is_code = kind == Kind::Function || value.is_instance_of::<pyo3::types::PyCFunction>();
                if is_code || matches!(kind, Kind::Inert | Kind::Number) || walk.has_seen(address(&value)) {
                    continue;
                }
                let name = name.to_string_lossy();
                // The module that defines a class names it better than one that has imported it.
                if kind == Kind::Class && walk.classes.names(&value)[0] != *module {
                    imported_classes.push(([module, ".", &name].concat(), value));
                } else if !name.starts_with("__") && walk.mark_seen(&value) {
                    found.push(([module, ".", &name].concat(), value));
                }
                if walk.deadline.has_passed() {
                    return Ok(found);
                }
            }
        }
        found.extend(imported_classes.into_iter().filter(|(_, class)| walk.mark_seen(class)));
        Ok(found)
    }
}
