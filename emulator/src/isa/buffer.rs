//! Buffer addressing: a raw SRD and the hardware's range check.

use super::address::{AddressSpace, LaneAddresses, read_sgpr_address};
use super::context::ExecutionContext;
use crate::arch::Arch;
use crate::error::{Check, Result};
use crate::lanes::{LaneWords, iter_lanes};

/// The SRD's ADD_TID_ENABLE bit, which adds the lane ID to the index. gfx90a sets it for scratch.
const ADD_TID: u32 = 1 << 23;

/// The private segment buffer SRD, which gfx90a uses for scratch accesses.
pub const SCRATCH_SRD: [u32; 4] = [0, 1 << 31, u32::MAX, ADD_TID];

/// Whether `srd` has no stride or swizzle, a nonzero format (0 means unbound) and, on RDNA, the raw
/// out-of-bounds mode.
fn is_raw_buffer(arch: Arch, srd: [u32; 4]) -> bool {
    let (format, type_and_oob_select) = match arch.is_cdna() {
        true => (srd[3] >> 15 & 0xF, 0b0000),
        false => (srd[3] >> 12 & 0x3F, 0b0011),
    };
    srd[1] >> 16 == 0 && srd[3] & ADD_TID == 0 && format != 0 && srd[3] >> 28 == type_and_oob_select
}

/// Computes the addresses of an access of `bytes` per lane through the SRD at `srd_register`.
/// `offsets` is each lane's vector offset plus the immediate offset.
pub fn resolve_addresses(
    context: &ExecutionContext,
    srd_register: usize,
    offsets: &LaneWords,
    soffset: u32,
    bytes: usize,
) -> Result<LaneAddresses> {
    let (arch, registers) = (context.arch, &context.wave.registers);
    let exec = registers.exec();
    let words = [
        read_sgpr_address(registers, srd_register, true)?,
        read_sgpr_address(registers, srd_register + 2, true)?,
    ];
    let srd: [u32; 4] = bytemuck::cast(words);
    if arch == Arch::Gfx90a && srd == SCRATCH_SRD {
        // `soffset` is in bytes of the wave's interleaved scratch, so 64 times the per-lane offset.
        let get_address = |lane: usize| offsets[lane].wrapping_add(soffset / 64).into();
        return Ok(LaneAddresses::with_uniform_length(
            AddressSpace::Scratch,
            exec,
            bytes,
            get_address,
        ));
    }
    if !is_raw_buffer(arch, srd) {
        return Err(Check::Unsupported.to_error(format!(
            "the SRD {srd:08x?} is not a raw buffer of {}",
            arch
        )));
    }
    let (base, num_records) = (words[0], u64::from(srd[2]));
    if context.checks_srd_extent {
        let extent_check = context
            .memory
            .access_range(base, num_records as usize, |_, _| ());
        extent_check
            .map_err(|error| Check::SrdExtent.to_error(format!("the SRD's {}", error.message)))?;
    }

    let soffset = u64::from(soffset);
    let mut lane_addresses =
        LaneAddresses::with_uniform_length(AddressSpace::Global, exec, bytes, |lane| {
            base + soffset + u64::from(offsets[lane])
        });
    // The range check applies per dword: a dword is out of range if any of its bytes is.
    let count_bytes_in_range = |offset: u64| {
        num_records.saturating_sub(offset).min(bytes as u64) as usize & !(bytes.min(4) - 1)
    };
    for lane in iter_lanes(exec) {
        let offset = u64::from(offsets[lane]);
        lane_addresses.lengths[lane] = count_bytes_in_range(offset);
        if count_bytes_in_range(offset + soffset) != lane_addresses.lengths[lane] {
            let message = format!(
                "the result depends on whether soffset is range-checked: \
                 offset {offset} and soffset {soffset} with num_records {num_records}"
            );
            return Err(Check::UndefinedBehavior.to_lane_error(lane, message));
        }
        if lane_addresses.lengths[lane] == 0 {
            lane_addresses.lane_mask &= !(1 << lane);
        }
    }
    Ok(lane_addresses)
}
