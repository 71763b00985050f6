//! The modules that a GPU has loaded, and their resolved symbols.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, CString};
use std::sync::{Mutex, PoisonError};

use super::{Driver, Handle};
use crate::Result;

/// Modules are never unloaded.
#[derive(Default)]
pub struct ModuleCache {
    /// The key is the address of the image.
    modules: Mutex<HashMap<usize, Handle>>,
    symbols: Mutex<HashMap<(Handle, CString), Symbol>>,
}

#[derive(Clone)]
pub enum Symbol {
    Kernel(Handle),
    Constant(Vec<u8>),
}

impl ModuleCache {
    /// Loads `image` on first use, and caches the result of `resolve` for its module and `name`.
    ///
    /// # Safety
    /// `image` must be a compiler's output for `driver`, which must be the same in every call.
    pub(crate) unsafe fn get_symbol(
        &self,
        driver: &dyn Driver,
        image: &'static [u8],
        name: CString,
        resolve: impl FnOnce(&dyn Driver, Handle, &CStr) -> Result<Symbol>,
    ) -> Result<Symbol> {
        let mut modules = self.modules.lock().unwrap_or_else(PoisonError::into_inner);
        let module = match modules.entry(image.as_ptr().addr()) {
            Entry::Occupied(entry) => *entry.get(),
            // SAFETY: the caller guarantees that `image` is a compiler's output.
            Entry::Vacant(entry) => *entry.insert(unsafe { driver.load_module(image)? }),
        };
        drop(modules);
        let mut symbols = self.symbols.lock().unwrap_or_else(PoisonError::into_inner);
        match symbols.entry((module, name)) {
            Entry::Occupied(entry) => Ok(entry.get().clone()),
            Entry::Vacant(entry) => {
                let symbol = resolve(driver, module, &entry.key().1)?;
                Ok(entry.insert(symbol).clone())
            }
        }
    }
}
