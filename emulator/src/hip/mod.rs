//! The HIP runtime API, implemented on one emulated device.
//!
//! Each function has the contract that `hip_runtime_api.h` specifies. The rules for streams, events,
//! captures and errors are those of HIP's implementation: the cited files are in `hipamd/src` of
//! <https://github.com/ROCm/clr>, unless they have another directory.

mod capture;
mod command;
mod config;
mod counts;
mod device;
mod entry_point;
mod error;
mod events;
mod graphs;
mod memory;
mod modules;
mod runtime;
mod streams;
mod user_objects;
