//! What one object refers to, each with the text that leads there in Python.

use std::fmt::Write;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyString, PyTuple, PyType};

use crate::class::{Class, Classes, Kind, Node, Role};
use crate::contents::{Contents, Entry, LONGEST_NAME, SHORT, is_name};
use crate::{Object, raw};

/// Stands for the many items of a container.
pub const ANY: &str = "[*]";
pub const IN_CACHE: &str = ".<cache>";
/// Where a module keeps what it has registered. Its code reads them as attributes.
const MODULE_TABLES: [&str; 3] = ["_parameters", "_buffers", "_modules"];

type Name<'py> = Bound<'py, PyString>;

pub enum Link<'py> {
    Attribute(Name<'py>),
    /// A module's parameter, buffer or submodule.
    Registered(Name<'py>),
    /// A field has a meaning of its own, as in a short tuple or under a word. Other items are one of many.
    Item {
        index: usize,
        key: Option<Object<'py>>,
        is_field: bool,
    },
    /// A dictionary's key itself.
    Key,
    /// An entry of a function's cache.
    Cached,
    /// A local variable of a function, or with no function one that a closure has captured.
    Variable {
        function: Option<Name<'py>>,
        name: Name<'py>,
    },
    /// A reference that the interpreter keeps. Most have no text.
    Internal(&'static str),
}

pub type Links<'py> = Vec<(Link<'py>, Object<'py>)>;

impl Link<'_> {
    pub fn is_one_of_many(&self) -> bool {
        matches!(self, Self::Item { is_field: false, .. } | Self::Key | Self::Cached)
    }

    /// Adds its text. With `exactly`, an item that is one of many has its own key or index too.
    pub fn spell(&self, text: &mut String, exactly: bool) {
        // Writing to a string cannot fail.
        let _ = match self {
            Self::Attribute(name) | Self::Registered(name) => write!(text, ".{}", name.to_string_lossy()),
            Self::Item { index, key, is_field } if *is_field || exactly => match key {
                None => write!(text, "[{index}]"),
                Some(key) => match (
                    key.cast_exact::<PyString>(),
                    key.cast_exact::<PyInt>().map(|key| key.extract::<i64>()),
                ) {
                    (Ok(key), _) if key.len().is_ok_and(|length| length <= LONGEST_NAME) => {
                        write!(text, "[\"{}\"]", key.to_string_lossy())
                    }
                    (_, Ok(Ok(key))) => write!(text, "[{key}]"),
                    _ => write!(text, "[...]"),
                },
            },
            Self::Item { .. } | Self::Key => write!(text, "{ANY}"),
            Self::Cached => write!(text, "{IN_CACHE}{ANY}"),
            Self::Variable { function, name } => {
                let scope = function.as_ref().map_or("closure".into(), |name| name.to_string_lossy());
                write!(text, ".<{scope}>.{}", name.to_string_lossy())
            }
            Self::Internal(name) => write!(text, "{name}"),
        };
    }
}

/// Adds the links to one entry of a container.
pub fn of_entry<'py>(entry: Entry<'py>, class: &Class<'py>, length: usize, links: &mut Links<'py>) {
    let Entry { index, key, value } = entry;
    if class.kind == Kind::Cache {
        links.extend([Some(value), key].into_iter().flatten().map(|each| (Link::Cached, each)));
        return;
    }
    let is_field = length <= SHORT && (class.kind == Kind::Tuple || key.as_ref().is_some_and(is_name));
    links.push((Link::Item { index, key: key.clone(), is_field }, value));
    links.extend(key.filter(|_| !is_field).map(|key| (Link::Key, key)));
}

/// Adds about the first `most` links of an object, apart from the items of a series. The first way to an
/// object names it, so public names come first.
pub fn of_object<'py>(
    Node { object, class }: &Node<'py>,
    contents: Option<&Contents<'py>>,
    classes: &Classes<'py>,
    most: usize,
    links: &mut Links<'py>,
) -> PyResult<()> {
    if let Some(contents) = contents.filter(|contents| !contents.is_sampled) {
        for entry in contents.first(most)? {
            of_entry(entry, class, contents.length, links);
        }
    }
    let start = links.len();
    match class.kind {
        Kind::Class => {
            // The interpreter's own members lead on to all of `typing`.
            let members = named(&classes.members(object)?, most);
            let members = members.filter(|(name, _)| !name.to_string_lossy().ends_with("__"));
            links.extend(members.map(|(name, member)| (Link::Attribute(name), member)));
        }
        Kind::Tensor => {}
        _ if class.role == Role::LoggedValues => {}
        _ => of_attributes(object, class, most, links)?,
    }
    links[start..].sort_by_cached_key(|(link, _)| match link {
        Link::Attribute(name) | Link::Registered(name) => {
            name.to_str().is_ok_and(|name| name.starts_with('_'))
        }
        _ => false,
    });
    of_interpreter(object, class, most, links)
}

/// The entries whose keys are text.
pub fn named<'py>(
    table: &Bound<'py, PyDict>,
    most: usize,
) -> impl Iterator<Item = (Name<'py>, Object<'py>)> + use<'py> {
    table.iter().take(most).filter_map(|(name, value)| Some((name.cast_into_exact().ok()?, value)))
}

pub fn of_attributes<'py>(
    object: &Object<'py>,
    class: &Class<'py>,
    most: usize,
    links: &mut Links<'py>,
) -> PyResult<()> {
    if class.has_dict {
        for (name, value) in named(raw::instance_dict(object)?.cast()?, most) {
            let is_among = |names: &[&str]| name.to_str().is_ok_and(|name| names.contains(&name));
            match (class.kind, value.cast::<PyDict>()) {
                (Kind::Module, Ok(table)) if is_among(&MODULE_TABLES) => {
                    links.extend(named(table, most).map(|(name, value)| (Link::Registered(name), value)));
                }
                (Kind::UserContainer, _) if is_among(&["data"]) => links.push((Link::Internal(""), value)),
                _ => links.push((Link::Attribute(name), value)),
            }
        }
    }
    // A slot that is not set raises.
    let slots = class.slots.iter().filter_map(|(name, read)| Some((name, read.call1((object,)).ok()?)));
    links.extend(slots.map(|(name, value)| (Link::Attribute(name.clone()), value)));
    Ok(())
}

/// The variables of some `code`, or with none those of a closure.
fn of_variables<'py>(
    code: Option<&Object<'py>>,
    variables: raw::Locals<'py>,
    links: &mut Links<'py>,
) -> PyResult<()> {
    let function: Option<Name<'py>> = code.and_then(|code| code.getattr("co_name").ok()?.cast_into().ok());
    for (name, value) in variables {
        links.push((Link::Variable { function: function.clone(), name: name.cast_into()? }, value));
    }
    Ok(())
}

/// The references that are in no `__dict__`.
fn of_interpreter<'py>(
    object: &Object<'py>,
    class: &Class<'py>,
    most: usize,
    links: &mut Links<'py>,
) -> PyResult<()> {
    let members: &[(&str, &str)] = match class.kind {
        Kind::Method => &[(".__self__", "__self__")],
        Kind::Partial => &[(".func", "func"), (".args", "args"), (".keywords", "keywords")],
        Kind::Exception => {
            &[(".__traceback__", "__traceback__"), (".__context__", "__context__"), (".args", "args")]
        }
        // What `tensor.numpy()` gives keeps the tensor, and a slice keeps the whole array.
        Kind::Array => &[("", "base")],
        _ => &[],
    };
    for (text, name) in members {
        links.push((Link::Internal(text), class.read(object, name)?));
    }
    let referents =
        || raw::referents(object, most).into_iter().filter(|each| !each.is_instance_of::<PyType>());
    match class.kind {
        Kind::Function => {
            let [code, defaults, keyword_defaults] = raw::function_parts(object);
            links.extend(defaults.map(|values| (Link::Internal(".__defaults__"), values)));
            links.extend(keyword_defaults.map(|values| (Link::Internal(".__kwdefaults__"), values)));
            if let (Some(code), Ok(cells)) = (code, class.read(object, "__closure__")?.cast_into::<PyTuple>())
            {
                let captured = code.getattr("co_freevars")?.cast_into::<PyTuple>()?.into_iter().zip(cells);
                of_variables(
                    None,
                    captured
                        .filter_map(|(name, cell)| Some((name, raw::referents(&cell, 1).pop()?)))
                        .collect(),
                    links,
                )?;
            }
        }
        Kind::Frame => of_variables(Some(&raw::frame_code(object)), raw::frame_variables(object)?, links)?,
        Kind::Generator => {
            if let Some((code, variables)) = raw::generator_variables(object)? {
                of_variables(Some(&code), variables, links)?;
            }
        }
        Kind::Cycle => links.extend(referents().map(|each| {
            (Link::Internal(if each.is_exact_instance_of::<PyList>() { ".<cycle>" } else { "" }), each)
        })),
        Kind::Tee => links.extend(referents().map(|each| (Link::Internal(".<tee>"), each))),
        // The unread items of a tee are in a chain of short buffers.
        Kind::TeeBuffer => links.extend(referents().enumerate().map(|(index, each)| {
            let is_next = each.get_type().is(object.get_type());
            (
                if is_next { Link::Internal("") } else { Link::Item { index, key: None, is_field: false } },
                each,
            )
        })),
        Kind::Other | Kind::Traceback if class.is_written_in_c => {
            let is_named = |each: &Object<'py>| {
                links.iter().take(SHORT * SHORT).any(|(_, named)| named.is(each))
                    || (class.has_dict && raw::instance_dict(object).is_ok_and(|own| own.is(each)))
            };
            let unnamed: Vec<_> = referents().filter(|each| !is_named(each)).collect();
            links.extend(unnamed.into_iter().map(|each| (Link::Internal(""), each)));
        }
        _ => {}
    }
    Ok(())
}
