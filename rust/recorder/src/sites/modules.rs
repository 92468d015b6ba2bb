//! The paths of the model's modules, by the numbers that stacks have for them.

use rustc_hash::FxHashMap;

/// A module, whatever it is called. A script's paths change when it makes a second model.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ModuleIdentity(u32);

#[derive(Default)]
pub struct Modules {
    /// By number. A number stands for a path, so a module that replaces another takes its number.
    paths: Vec<(String, ModuleIdentity)>,
    numbers: FxHashMap<String, u32>,
    by_address: FxHashMap<usize, u32>,
}

impl Modules {
    /// Takes every module's address and path, and returns each address's number.
    pub fn name(&mut self, modules: Vec<(usize, String)>) -> impl Iterator<Item = (usize, u32)> {
        let before = std::mem::take(&mut self.by_address);
        for (address, path) in modules {
            let next = u32::try_from(self.paths.len()).unwrap_or(u32::MAX);
            let number = *self.numbers.entry(path).or_insert_with_key(|path| {
                let renamed = before.get(&address).map(|old| self.paths[*old as usize].1);
                self.paths.push((path.clone(), renamed.unwrap_or(ModuleIdentity(next))));
                next
            });
            self.by_address.insert(address, number);
        }
        self.by_address.iter().map(|(address, number)| (*address, *number))
    }

    pub fn path(&self, number: u32) -> &str {
        &self.paths[number as usize].0
    }

    pub fn identity(&self, number: u32) -> ModuleIdentity {
        self.paths[number as usize].1
    }
}
