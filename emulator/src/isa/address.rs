//! Address spaces, per-lane addresses, and checked reads of scalar address operands.

use std::array::from_fn;

use super::scalar;
use crate::error::{Check, Result};

use crate::registers::Registers;

pub const UNINIT_ADDRESS_MESSAGE: &str = "an address depends on an uninitialized value";

/// Reads the scalar register `first_register`, or a pair if `is_pair`. Fails if uninitialized.
pub fn read_sgpr_address(
    registers: &Registers,
    first_register: usize,
    is_pair: bool,
) -> Result<u64> {
    read_uniform_address(
        registers,
        scalar::Source::Register {
            first_register,
            is_pair,
        },
    )
}

pub fn read_uniform_address(registers: &Registers, source: scalar::Source) -> Result<u64> {
    match source.read(registers) {
        [primary, shadow] if primary == shadow => Ok(primary),
        _ => Err(Check::Uninitialized.to_error(UNINIT_ADDRESS_MESSAGE)),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum AddressSpace {
    Global,
    Lds,
    Scratch,
}

/// The address and byte length that each lane in `lane_mask` accesses.
pub struct LaneAddresses {
    pub space: AddressSpace,
    pub lane_mask: u64,
    pub addresses: [u64; 64],
    pub lengths: [usize; 64],
}

impl LaneAddresses {
    pub fn with_uniform_length(
        space: AddressSpace,
        lane_mask: u64,
        bytes: usize,
        get_address: impl Fn(usize) -> u64,
    ) -> Self {
        Self {
            space,
            lane_mask,
            addresses: from_fn(get_address),
            lengths: [bytes; 64],
        }
    }
}
