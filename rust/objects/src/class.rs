//! Tells classes apart by the names of their bases, so that no library is imported and no metaclass is asked.

use std::cell::RefCell;
use std::rc::Rc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyDict, PyString, PyTuple, PyType};
use rustc_hash::FxHashMap;

use crate::{Object, address, raw};

/// How an object's references are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Number,
    Text,
    /// It holds none of the job's data, or leads to all of the process.
    Inert,
    Dict,
    List,
    Tuple,
    Deque,
    Set,
    /// A function under `functools.cache` or `lru_cache`.
    Cache,
    /// `UserDict` or `UserList`.
    UserContainer,
    Array,
    CupyArray,
    StringIo,
    Tensor,
    /// A subclass whose data is in other tensors, as a `DTensor`'s is.
    WrapperTensor,
    Module,
    Class,
    Function,
    Method,
    Partial,
    Generator,
    Cycle,
    Tee,
    TeeBuffer,
    Exception,
    Traceback,
    Frame,
    Other,
}

/// What an object is to the job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A dataset, a loader or a sampler.
    Data,
    Metric,
    Parameter,
    /// The dictionary in which Lightning's `self.log` has an entry for each name.
    LoggedValues,
    /// Any other object whose class is Lightning's own.
    Framework,
    /// A data library's object, such as a data frame. How it is built is of no use to the job's owner.
    Value,
    Other,
}

fn kind_of(package: &str, name: &str) -> Option<Kind> {
    Some(match (package, name) {
        ("builtins", "int" | "float" | "complex") => Kind::Number,
        ("builtins", "str" | "bytes") => Kind::Text,
        ("builtins", "NoneType" | "bool" | "module" | "code" | "property" | "weakref")
        | ("lightning_memprof", _)
        | ("enum", "Enum")
        | ("torch", "dtype" | "device")
        | ("_frozen_importlib", "ModuleSpec")
        | ("weakref", "ReferenceType") => Kind::Inert,
        ("builtins", _) if name.ends_with("_descriptor") => Kind::Inert,
        ("builtins", "dict") => Kind::Dict,
        ("builtins", "list") => Kind::List,
        ("builtins", "tuple") => Kind::Tuple,
        ("builtins", "set" | "frozenset") => Kind::Set,
        ("builtins", "type") => Kind::Class,
        ("builtins", "function") => Kind::Function,
        ("builtins", "method") => Kind::Method,
        ("builtins", "generator" | "coroutine" | "async_generator") => Kind::Generator,
        ("builtins", "BaseException") => Kind::Exception,
        ("builtins", "traceback") => Kind::Traceback,
        ("builtins", "frame") => Kind::Frame,
        ("collections", "deque") => Kind::Deque,
        ("collections", "UserDict" | "UserList") => Kind::UserContainer,
        ("functools", "_lru_cache_wrapper") => Kind::Cache,
        ("functools", "partial") => Kind::Partial,
        ("itertools", "cycle") => Kind::Cycle,
        ("itertools", "_tee") => Kind::Tee,
        ("itertools", "_tee_dataobject") => Kind::TeeBuffer,
        ("_io", "StringIO") => Kind::StringIo,
        ("numpy", "ndarray") => Kind::Array,
        ("cupy", "_ndarray_base") => Kind::CupyArray,
        ("torch", "TensorBase") => Kind::Tensor,
        ("torch", "Module") => Kind::Module,
        _ => return None,
    })
}

fn role_of(package: &str, name: &str, is_a_base: bool) -> Option<Role> {
    Some(match (package, name) {
        ("torch", "Dataset" | "DataLoader" | "Sampler") => Role::Data,
        ("torch", "Parameter") => Role::Parameter,
        ("torchmetrics", "Metric") => Role::Metric,
        _ if is_a_base => return None,
        ("lightning" | "pytorch_lightning", "_ResultCollection") => Role::LoggedValues,
        ("lightning" | "pytorch_lightning", _) => Role::Framework,
        ("numpy" | "pandas" | "polars" | "pyarrow" | "PIL" | "scipy", _) => Role::Value,
        _ => return None,
    })
}

/// The modules of the standard library whose objects can own any amount of memory.
const NATIVE_BUFFERS: [&str; 8] = ["_io", "mmap", "_ctypes", "sqlite3", "zlib", "_bz2", "_lzma", "_ssl"];
/// What the collector keeps in front of each object, and what an instance has for its attributes besides.
const GC_HEADER_BYTES: u64 = 16;
const INSTANCE_HEADER_BYTES: u64 = 80;

pub struct Class<'py> {
    pub kind: Kind,
    pub role: Role,
    pub name: String,
    /// The base that gave it its kind.
    base: Object<'py>,
    pub has_dict: bool,
    /// Each slot's name, and the function that reads it.
    pub slots: Vec<(Bound<'py, PyString>, Object<'py>)>,
    /// A base that is written in C may have references that only the collector knows of.
    pub is_written_in_c: bool,
    /// It is from a native library, which may keep memory behind its objects that cannot be weighed.
    pub is_native: bool,
    size_of: Option<Object<'py>>,
    header_bytes: u64,
    readers: RefCell<Vec<(&'static str, Object<'py>)>>,
}

impl<'py> Class<'py> {
    /// Reads an attribute, or calls a method, as the base defines it and past whatever a subclass does.
    pub fn read(&self, object: &Object<'py>, name: &'static str) -> PyResult<Object<'py>> {
        let known =
            self.readers.borrow().iter().find(|(each, _)| *each == name).map(|(_, read)| read.clone());
        let reader = if let Some(reader) = known {
            reader
        } else {
            let member = self.base.getattr(name)?;
            let reader = if member.is_callable() { member } else { member.getattr("__get__")? };
            self.readers.borrow_mut().push((name, reader.clone()));
            reader
        };
        reader.call1((object,))
    }

    /// The object's own size, rounded up as Python's allocator and the C library's do.
    pub fn bytes_of(&self, object: &Object<'py>) -> u64 {
        let size = self.size_of.as_ref().and_then(|size_of| size_of.call1((object,)).ok()?.extract().ok());
        (size.unwrap_or(0) + self.header_bytes).next_multiple_of(16)
    }
}

/// An object with its class.
#[derive(Clone)]
pub struct Node<'py> {
    pub object: Object<'py>,
    pub class: Rc<Class<'py>>,
}

impl<'py> Node<'py> {
    pub fn read(&self, name: &'static str) -> PyResult<Object<'py>> {
        self.class.read(&self.object, name)
    }
}

/// The classes that one search has met.
pub struct Classes<'py> {
    known: RefCell<FxHashMap<usize, Rc<Class<'py>>>>,
    /// The members of `type`, through which a class is read past its metaclass.
    of_type: Object<'py>,
    standard_library: Object<'py>,
}

impl<'py> Classes<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        Ok(Self {
            known: RefCell::default(),
            of_type: py.get_type::<PyType>().getattr("__dict__")?,
            standard_library: raw::sys(py, c"stdlib_module_names")?,
        })
    }

    pub fn node(&self, object: Object<'py>) -> PyResult<Node<'py>> {
        Ok(Node { class: self.of(&object)?, object })
    }

    pub fn of(&self, object: &Object<'py>) -> PyResult<Rc<Class<'py>>> {
        if let Some(known) = self.known.borrow().get(&object.get_type_ptr().addr()) {
            return Ok(Rc::clone(known));
        }
        let class = object.get_type().into_any();
        let described = Rc::new(self.describe(&class)?);
        self.known.borrow_mut().insert(address(&class), Rc::clone(&described));
        Ok(described)
    }

    fn read(&self, class: &Object<'py>, name: &str) -> PyResult<Object<'py>> {
        self.of_type.get_item(name)?.call_method1("__get__", (class,))
    }

    /// A class's own `__dict__`.
    pub fn members(&self, class: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
        let view = self.read(class, "__dict__")?;
        Ok(raw::referents(&view, 1).pop().unwrap_or(view).cast_into()?)
    }

    /// The class itself comes first.
    pub fn bases(&self, class: &Object<'py>) -> PyResult<Bound<'py, PyTuple>> {
        Ok(self.read(class, "__mro__")?.cast_into()?)
    }

    /// The name of the module that defines the class, and its own.
    pub fn names(&self, class: &Object<'py>) -> [String; 2] {
        ["__module__", "__name__"]
            .map(|which| self.read(class, which).and_then(|name| name.extract()).unwrap_or_default())
    }

    fn describe(&self, class: &Object<'py>) -> PyResult<Class<'py>> {
        let flags = |class| self.read(class, "__flags__")?.extract::<std::ffi::c_ulong>();
        let is_a = |object: &Object<'py>, name: &str| self.names(object.get_type().as_any())[1] == name;
        let own_flags = flags(class)?;
        let mut found = Class {
            kind: Kind::Other,
            role: Role::Other,
            name: String::new(),
            base: class.clone(),
            has_dict: self.read(class, "__dictoffset__")?.is_truthy()?,
            slots: Vec::new(),
            is_written_in_c: false,
            is_native: false,
            size_of: None,
            header_bytes: match [ffi::Py_TPFLAGS_HAVE_GC, ffi::Py_TPFLAGS_HEAPTYPE].map(|bit| own_flags & bit)
            {
                [0, _] => 0,
                [_, 0] => GC_HEADER_BYTES,
                _ => INSTANCE_HEADER_BYTES,
            },
            readers: RefCell::default(),
        };
        let (bases, mut wraps_tensors): (Vec<_>, _) = (self.bases(class)?.iter().collect(), false);
        for (depth, base) in bases.iter().enumerate() {
            let ([module, name], members) = (self.names(base), self.members(base)?);
            let package = module.split('.').next().unwrap_or_default();
            if let (Kind::Other, Some(kind)) = (found.kind, kind_of(package, &name)) {
                (found.kind, found.base) = (kind, base.clone());
            }
            if let (Role::Other | Role::Framework, Some(role)) =
                (found.role, role_of(package, &name, depth > 0))
            {
                found.role = role;
            }
            if found.size_of.is_none() {
                let size_of = members.get_item("__sizeof__")?;
                found.size_of = size_of.filter(|method| is_a(method, "method_descriptor"));
            }
            if members.contains("__slots__")? {
                for (name, member) in members.iter().filter(|(_, member)| is_a(member, "member_descriptor")) {
                    found.slots.push((name.cast_into()?, member.getattr("__get__")?));
                }
            }
            // torch's own such subclasses, as `FakeTensor`, have no memory of their own, and warn if asked for it.
            let dispatch = members.get_item("__torch_dispatch__")?;
            wraps_tensors |= members.contains("__tensor_flatten__")?
                || (package == "torch"
                    && dispatch.is_some_and(|method| !method.is_instance_of::<PyCFunction>()));
            let is_written_in_c = flags(base)? & ffi::Py_TPFLAGS_HEAPTYPE == 0
                || flags(base)? & ffi::Py_TPFLAGS_IMMUTABLETYPE != 0
                || members.get_item("__new__")?.is_some_and(|new| new.is_instance_of::<PyCFunction>())
                || members.get_item("__init__")?.is_some_and(|init| is_a(&init, "wrapper_descriptor"));
            if is_written_in_c && depth + 1 < bases.len() {
                found.is_written_in_c = true;
                found.is_native |= self.can_own_memory(package, &name)?;
            }
            if depth == 0 {
                found.name = name;
            }
        }
        if found.kind == Kind::Tensor && wraps_tensors {
            found.kind = Kind::WrapperTensor;
        }
        found.is_native &= found.kind == Kind::Other;
        Ok(found)
    }

    fn can_own_memory(&self, package: &str, name: &str) -> PyResult<bool> {
        Ok(match package {
            // A class in C that names no module, as Pillow's image does, claims to be built in.
            "builtins" => {
                name.starts_with(char::is_uppercase) && !["NotImplementedType", "PyCapsule"].contains(&name)
            }
            "numpy" | "pandas" | "torch" | "" => false,
            _ => NATIVE_BUFFERS.contains(&package) || !self.standard_library.contains(package)?,
        })
    }
}
