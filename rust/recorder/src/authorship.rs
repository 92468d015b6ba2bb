//! Tells the user's own files from those of libraries. It reads the disk, so it runs on the writer's thread.
//!
//! A file is a library's if a package manager put it there. The user can overrule that either way.

use std::fs;
use std::path::{Path, PathBuf};

use memprof_format::tables::FileRow;
use rustc_hash::FxHashMap;

/// Code that the user has called their own, or a library's.
#[derive(Clone, Debug)]
pub enum CodeOverride {
    /// A package or a module, with slashes for its dots.
    Package { name: String, own: bool },
    /// An absolute folder or file.
    Path { path: PathBuf, own: bool },
}

impl CodeOverride {
    /// `text` is an absolute path, or a package's name.
    pub fn new(text: &str, own: bool) -> Self {
        if Path::new(text).is_absolute() {
            Self::Path { path: text.into(), own }
        } else {
            Self::Package { name: text.replace('.', "/"), own }
        }
    }
}

pub struct Authorship {
    overrides: Vec<CodeOverride>,
    /// For each folder that has been looked at, the lists of the files that were installed into it.
    records: FxHashMap<PathBuf, String>,
}

impl Authorship {
    pub fn new(overrides: Vec<CodeOverride>) -> Self {
        Self { overrides, records: FxHashMap::default() }
    }

    pub fn describe(&mut self, file: &str) -> FileRow {
        let path = Path::new(file);
        let root = self.installed_in(path);
        let name = root.and_then(|root| path.strip_prefix(root).ok()?.to_str());
        // Of several that fit, the longest is the most particular.
        let fitting = self.overrides.iter().filter_map(|each| match each {
            CodeOverride::Package { name: package, own } => {
                let from_root = format!("/{}/", name.unwrap_or(file).trim_end_matches(".py"));
                let at = from_root.find(&format!("/{package}/")).filter(|at| name.is_none() || *at == 0)?;
                Some((file.len() - name.unwrap_or(file).len() + at + package.len(), *own))
            }
            // A project's folder often has its environment in it, which stays a library.
            CodeOverride::Path { path: folder, own } => {
                let fits = path.starts_with(folder) && root.is_none_or(|root| folder.starts_with(root));
                fits.then(|| (folder.as_os_str().len(), *own))
            }
        });
        let own = fitting.max().map_or(root.is_none() && !is_generated(path), |(_, own)| own);
        FileRow { file: file.to_owned(), own, name: name.map(str::to_owned) }
    }

    /// The folder that the file's package was installed into.
    fn installed_in<'a>(&mut self, file: &'a Path) -> Option<&'a Path> {
        let folders = || file.ancestors().skip(1);
        let is_site = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
        folders().find(is_site).or_else(|| {
            // `pip install --target` takes any folder, the project's own too, and lists what it put there.
            let above_packages = folders().skip_while(|folder| folder.join("__init__.py").exists());
            // The second is for a namespace package, which has no `__init__.py`.
            above_packages.take(2).find(|folder| {
                let entry =
                    file.strip_prefix(folder).ok().and_then(Path::to_str).map(|name| format!("\n{name},"));
                let records =
                    self.records.entry(folder.to_path_buf()).or_insert_with(|| read_records(folder));
                entry.is_some_and(|entry| records.contains(&entry))
            })
        })
    }
}

/// A library that writes a module at run time, as torch-geometric does, names the temporary file after a dotted module.
fn is_generated(file: &Path) -> bool {
    let dots = file.file_stem().and_then(|stem| stem.to_str()).map_or(0, |stem| stem.matches('.').count());
    dots > 1 && file.parent() == Some(&std::env::temp_dir())
}

/// The lines for Python files of every `RECORD` in the folder, each after a newline.
fn read_records(folder: &Path) -> String {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let installed = entries.filter(|path| path.extension().is_some_and(|extension| extension == "dist-info"));
    let mut files = String::new();
    for record in installed.filter_map(|path| fs::read_to_string(path.join("RECORD")).ok()) {
        for (name, _) in record.lines().filter_map(|line| line.split_once(".py,")) {
            files.extend(["\n", name, ".py,"]);
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSTALLED: &str = "/home/lab/.venv/lib/python3.12/site-packages/accelerate/utils/operations.py";

    fn is_own(file: &str, overrides: &[(&str, bool)]) -> bool {
        let overrides = overrides.iter().map(|(text, own)| CodeOverride::new(text, *own));
        Authorship::new(overrides.collect()).describe(file).own
    }

    #[test]
    fn an_installed_file_is_named_from_its_package() {
        let row = Authorship::new(Vec::new()).describe(INSTALLED);
        assert_eq!((row.own, row.name.as_deref()), (false, Some("accelerate/utils/operations.py")));
    }

    #[test]
    fn only_the_listed_files_of_a_target_folder_are_installed() {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in
            [("kit/__init__.py", ""), ("kit-1.dist-info/RECORD", "kit/net.py,sha256=x,1\nspace/kit.py,,\n")]
        {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), text).unwrap();
        }
        let own = ["kit/net.py", "space/kit.py", "train.py", "net.py"]
            .map(|name| is_own(root.path().join(name).to_str().unwrap(), &[]));
        assert_eq!(own, [false, false, true, true]);
    }

    #[test]
    fn the_most_particular_override_decides() {
        assert!(is_own(INSTALLED, &[("accelerate", true)]));
        assert!(!is_own(INSTALLED, &[("accelerate", true), ("accelerate/utils", false)]));
        assert!(is_own(INSTALLED, &[("accelerate/utils/operations", true)]));
        assert!(!is_own("/home/lab/vendor/net.py", &[("vendor", false), ("/home/lab", true)]));
        assert!(is_own("/home/lab/vendored.py", &[("vendor", false), ("/home/lab/vendor", false)]));
    }

    #[test]
    fn a_module_that_a_library_wrote_is_not_the_users() {
        let names = ["kit.nn.conv_Conv_propagate_7zln.py", "train.v2.py"];
        assert_eq!(
            names.map(|name| is_own(std::env::temp_dir().join(name).to_str().unwrap(), &[])),
            [false, true]
        );
    }

    #[test]
    fn an_environment_inside_the_project_stays_a_library() {
        assert!(!is_own(INSTALLED, &[("/home/lab", true), ("lab", true), ("utils", true)]));
    }
}
