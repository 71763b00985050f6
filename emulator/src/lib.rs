//! A strict interpreter of AMD GPU machine code, for tests.
//!
//! The Rust library provides a [`Device`] that loads code objects and launches their kernels. The
//! shared library implements the HIP runtime API and replaces `libamdhip64` through `LD_PRELOAD`.
//! See `docs/emulator.md`.

mod arch;
mod counts;
#[allow(
    dead_code,
    unused_imports,
    reason = "only `AmdArch` and the LDS bank model are used"
)]
#[path = "../../src/descriptor/mod.rs"]
mod descriptor;
mod device;
mod dispatch;
mod error;
mod gpu;
mod hip;
mod isa;
mod lanes;
mod launch;
mod lds;
mod main_loop;
mod memory;
mod module;
mod parser;
mod program;
mod registers;
mod scoreboard;
mod stats;
mod wave;

pub use arch::Arch;
pub use counts::{Counts, LaunchReport};
pub use device::Device;
pub use error::{Check, EmulatorError};
pub use gpu::Gpu;
pub use launch::LaunchConfig;
pub use memory::Memory;
pub use module::{Kernel, Module, Resources};
