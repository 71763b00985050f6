//! Computes the per-lane addresses of memory and LDS instructions from their operands.

use super::address::{AddressSpace, LaneAddresses, UNINIT_ADDRESS_MESSAGE, read_uniform_address};
use super::context::ExecutionContext;
use super::{buffer, scalar};
use crate::error::{Check, Result};
use crate::lanes::{LaneWords, build_lane_mask};
use crate::parser::{LDS_APERTURE, SCRATCH_APERTURE};

/// How the vector address, the scalar offset and the immediate offset select memory.
#[derive(Clone, Copy, PartialEq)]
pub enum AddressingMode {
    /// Their sum is an address in this address space.
    Direct(AddressSpace),
    /// The high 32 bits of their sum select the address space.
    Flat,
    /// They are offsets into the buffer whose SRD starts at this scalar register.
    Buffer(usize),
}

/// An instruction's address operands.
pub struct AddressOperands {
    pub addressing_mode: AddressingMode,
    /// The first VGPR of the vector address, and whether the address has 64 bits.
    pub vector_address: Option<(usize, bool)>,
    pub scalar_offset: scalar::Source,
}

impl AddressOperands {
    /// Computes the addresses of an access of `bytes` per lane in EXEC, with the immediate
    /// `offset`.
    pub fn resolve(
        &self,
        context: &ExecutionContext,
        offset: i64,
        bytes: usize,
    ) -> Result<LaneAddresses> {
        let registers = &context.wave.registers;
        let exec = registers.exec();
        let (mut low, mut high): (&LaneWords, &LaneWords) = (&[0; 64], &[0; 64]);
        if let Some((first_register, is_64_bit)) = self.vector_address {
            let uninit_lanes =
                registers.uninit_lanes(first_register..first_register + 1 + usize::from(is_64_bit));
            Check::Uninitialized.reject_lanes(uninit_lanes & exec, UNINIT_ADDRESS_MESSAGE)?;
            low = registers.vgpr(first_register);
            high = if is_64_bit {
                registers.vgpr(first_register + 1)
            } else {
                high
            };
        }
        let scalar_offset = read_uniform_address(registers, self.scalar_offset)?;
        let uniform_offset = scalar_offset.wrapping_add_signed(offset);
        let compute_address = |lane: usize| {
            (u64::from(low[lane]) | u64::from(high[lane]) << 32).wrapping_add(uniform_offset)
        };
        let space = match self.addressing_mode {
            AddressingMode::Buffer(srd) => {
                let offsets = low.map(|vector| vector.wrapping_add(offset as u32));
                return buffer::resolve_addresses(
                    context,
                    srd,
                    &offsets,
                    scalar_offset as u32,
                    bytes,
                );
            }
            AddressingMode::Direct(space) => space,
            AddressingMode::Flat => {
                let get_space = |lane| match compute_address(lane) >> 32 << 32 {
                    LDS_APERTURE => AddressSpace::Lds,
                    SCRATCH_APERTURE => AddressSpace::Scratch,
                    _ => AddressSpace::Global,
                };
                let first_lane_space = get_space(exec.trailing_zeros() as usize);
                let mismatched_lanes =
                    build_lane_mask(|lane| get_space(lane) != first_lane_space) & exec;
                Check::Unsupported.reject_lanes(
                    mismatched_lanes,
                    "a flat access to two address spaces is not emulated",
                )?;
                first_lane_space
            }
        };
        let address_mask = if space == AddressSpace::Global {
            u64::MAX
        } else {
            u32::MAX.into()
        };
        Ok(LaneAddresses::with_uniform_length(
            space,
            exec,
            bytes,
            |lane| compute_address(lane) & address_mask,
        ))
    }
}
