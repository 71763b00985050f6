//! Calls into a vendor library that is loaded at run time, with the signatures of its `-sys` crate.

use std::ffi::{CStr, c_char};

use crate::Error;

/// The address of a function of any signature.
pub(super) type Symbol = unsafe extern "C" fn();

/// A `hipError_t` or `CUresult`. The crates declare them as Rust enums, for which a code from a newer
/// runtime would be undefined behaviour.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
}

/// A pointer to a function that a `-sys` crate declares.
pub(super) trait Declaration {
    /// The C function with the same parameters, which returns a [`Status`].
    type Function;
}

macro_rules! impl_declaration {
    ($(($($parameter:ident)*))*) => {$(
        impl<R, $($parameter),*> Declaration for unsafe extern "C" fn($($parameter),*) -> R {
            type Function = unsafe extern "C" fn($($parameter),*) -> Status;
        }
        impl<R, $($parameter),*> Declaration for unsafe fn($($parameter),*) -> R {
            type Function = unsafe extern "C" fn($($parameter),*) -> Status;
        }
    )*};
}

impl_declaration! {
    () (A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G)
    (A B C D E F G H I J K) (A B C D E F G H I J K L)
}

/// Gives `symbol` the parameters of the declaration that the closure returns. The closure is never
/// called, so the binary has no reference to the declared function, and no dependency on its library.
///
/// # Safety
/// `symbol` must have those parameters, and must return a 32-bit status.
#[inline]
pub(super) unsafe fn cast_symbol<D: Declaration>(
    symbol: Symbol,
    _: impl FnOnce() -> D,
) -> D::Function {
    // SAFETY: both are function pointers, and the caller guarantees the signature.
    unsafe { std::mem::transmute_copy(&symbol) }
}

macro_rules! infer_type {
    ($argument:expr) => {
        _
    };
}

/// Calls the function that `$sys` declares as `$name`, at the address that `$find_symbol` returns on first
/// use. Evaluates to a `Result<Status>`, which is an error only if the library lacks the function.
macro_rules! call_dynamic {
    ($abi:literal, $find_symbol:path, $sys:ident::$name:ident($($argument:expr),*)) => {{
        use $crate::device::driver::dynamic::{self, Symbol};
        static SYMBOL: std::sync::OnceLock<Option<Symbol>> = std::sync::OnceLock::new();

        let get_declaration = || {
            let declaration: unsafe extern $abi fn($(dynamic::infer_type!($argument)),*) -> _ = $sys::$name;
            declaration
        };
        match *SYMBOL.get_or_init(|| $find_symbol(stringify!($name))) {
            Some(symbol) => Ok(dynamic::cast_symbol(symbol, get_declaration)($($argument),*)),
            None => Err(dynamic::make_missing_symbol_error(stringify!($name))),
        }
    }};
}

pub(super) use {call_dynamic, infer_type};

#[cold]
pub(super) fn make_missing_symbol_error(call: &'static str) -> Error {
    Error::Driver {
        call,
        message: "the loaded library does not export this function".into(),
    }
}

/// The error for a `call` that returned `status`, given the library's name and description of it.
///
/// # Safety
/// `name` and `description` must be null or C strings.
#[cold]
pub(super) unsafe fn make_status_error(
    call: &'static str,
    Status(code): Status,
    [name, description]: [*const c_char; 2],
) -> Error {
    let [name, description] = [name, description].map(|text| match text.is_null() {
        true => "unknown error".into(),
        // SAFETY: the caller guarantees that a non-null `text` is a C string.
        false => unsafe { CStr::from_ptr(text) }.to_string_lossy(),
    });
    Error::Driver {
        call,
        message: format!("{name} ({description}, code {code})"),
    }
}
