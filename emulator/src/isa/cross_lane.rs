//! Instructions that move values between lanes, and the DPP modifier.

use std::array::from_fn;

use super::context::{ControlFlow, ExecutionContext, Handler, box_handler};
use super::scalar;
use crate::arch::Arch;
use crate::error::{Check, Result};
use crate::lanes::{LaneWords, build_lane_mask, is_bit_set, iter_lanes};
use crate::parser::{DecodeResult, DisassemblyLine, ParsedInstruction};
use crate::registers::Registers;
use crate::scoreboard::{PendingOperation, WaitQueue};

/// The source lane of each destination lane, or `None` if it has no valid source.
type LaneMap = [Option<u8>; 64];

fn build_lane_map(get_source: impl Fn(usize) -> Option<usize>) -> LaneMap {
    from_fn(|lane| {
        get_source(lane)
            .filter(|&source| source < 64)
            .map(|source| source as u8)
    })
}

/// A cross-lane read with DPP semantics. The permute and swizzle instructions also use it.
pub struct Dpp {
    lane_map: LaneMap,
    /// The lanes that `row_mask` and `bank_mask` enable.
    enabled_lanes: u64,
    /// If true, a lane with no valid source reads 0; if false, it is not written.
    reads_zero_if_invalid: bool,
    /// Whether lanes outside EXEC are valid sources.
    reads_inactive_lanes: bool,
}

/// Maps `(lane, argument)` of a DPP control such as `row_shl:2` to the source lane.
type DppControl = fn(usize, usize) -> Option<usize>;

#[rustfmt::skip]
const DPP_CONTROLS: &[(&str, DppControl)] = &[
    ("row_shl", |lane, shift| (lane % 16 + shift < 16).then_some(lane + shift)),
    ("row_shr", |lane, shift| (lane % 16 >= shift).then(|| lane - shift)),
    ("row_ror", |lane, shift| Some(lane & !15 | lane.wrapping_sub(shift) & 15)),
    ("wave_shl", |lane, _| Some(lane + 1)),
    ("wave_shr", |lane, _| lane.checked_sub(1)),
    ("wave_rol", |lane, _| Some((lane + 1) % 64)),
    ("wave_ror", |lane, _| Some((lane + 63) % 64)),
    ("row_mirror", |lane, _| Some(lane ^ 15)),
    ("row_half_mirror", |lane, _| Some(lane ^ 7)),
    ("row_bcast", |lane, broadcast_lane| if broadcast_lane == 15 { (lane & !15).checked_sub(1) } else { (lane >= 32).then_some(31) }),
    ("row_newbcast", |lane, index| Some(lane & !15 | index)),
    ("row_share", |lane, index| Some(lane & !15 | index)),
    ("row_xmask", |lane, mask| Some(lane ^ mask)),
];

impl Dpp {
    /// Removes the DPP modifiers from `instruction`. Returns `None` if it has none.
    pub fn decode(arch: Arch, instruction: &mut ParsedInstruction) -> Option<Self> {
        let lane_map = match instruction
            .take_list("quad_perm")
            .or_else(|| instruction.take_list("dpp8"))
        {
            Some(list) => build_lane_map(|lane| {
                Some(lane - lane % list.len() + list[lane % list.len()] as usize)
            }),
            None => DPP_CONTROLS.iter().find_map(|(name, control)| {
                let argument = instruction.take_modifier(name)?.parse().unwrap_or(0);
                Some(build_lane_map(|lane| control(lane, argument)))
            })?,
        };
        let [row_mask, bank_mask] =
            ["row_mask", "bank_mask"].map(|name| instruction.take_integer(name));
        let is_enabled =
            |mask: Option<i64>, index| mask.is_none_or(|mask| is_bit_set(mask as u64, index));
        Some(Self {
            lane_map,
            enabled_lanes: build_lane_mask(|lane| {
                is_enabled(row_mask, lane / 16) && is_enabled(bank_mask, lane / 4 % 4)
            }) & arch.full_lane_mask(),
            // DPP8, which has no masks, always reads 0 from an inactive lane.
            reads_zero_if_invalid: instruction.take_flag("bound_ctrl") || row_mask.is_none(),
            reads_inactive_lanes: instruction.take_flag("fi"),
        })
    }

    fn from_lane_map(lane_map: LaneMap) -> Self {
        Self {
            lane_map,
            enabled_lanes: u64::MAX,
            reads_zero_if_invalid: true,
            reads_inactive_lanes: false,
        }
    }

    fn find_source_lane(&self, lane: usize, exec: u64) -> Option<usize> {
        self.lane_map[lane]
            .map(usize::from)
            .filter(|&source| self.reads_inactive_lanes || is_bit_set(exec, source))
    }

    pub fn gather(&self, values: &LaneWords, exec: u64) -> LaneWords {
        from_fn(|lane| {
            self.find_source_lane(lane, exec)
                .map_or(0, |source| values[source])
        })
    }

    /// Returns the mask of the lanes whose destination is written.
    pub fn compute_write_mask(&self, exec: u64) -> u64 {
        let valid_lanes = if self.reads_zero_if_invalid {
            u64::MAX
        } else {
            build_lane_mask(|lane| self.find_source_lane(lane, exec).is_some())
        };
        exec & self.enabled_lanes & valid_lanes
    }

    fn copy(&self, registers: &mut Registers, destination: usize, source_vgpr: usize) {
        let exec = registers.exec();
        let value = self.gather(registers.vgpr(source_vgpr), exec);
        let has_uninit_bits = registers.uninit_lanes(source_vgpr..source_vgpr + 1) != 0;
        let shadow = has_uninit_bits
            .then(|| self.gather(&registers.read_vgpr_with_shadow(source_vgpr)[1], exec));
        registers.write_vgpr(
            destination,
            self.compute_write_mask(exec),
            u32::MAX,
            &value,
            shadow.as_ref(),
        );
    }
}

/// Returns `None` if `instruction` is not a cross-lane instruction.
pub fn decode(
    arch: Arch,
    line: &DisassemblyLine,
    instruction: &mut ParsedInstruction,
) -> Option<DecodeResult<Handler>> {
    Some(match instruction.name.as_str() {
        "v_readfirstlane_b32" | "v_readlane_b32" => decode_read_lane(arch, instruction),
        "v_writelane_b32" => decode_write_lane(arch, instruction),
        "v_permlane16_b32" => decode_permlane(instruction, 0),
        "v_permlanex16_b32" => decode_permlane(instruction, 16),
        "v_permlane16_swap_b32" => decode_permlane_swap(instruction, 16),
        "v_permlane32_swap_b32" => decode_permlane_swap(instruction, 32),
        "ds_bpermute_b32" => decode_ds_permute(arch, instruction, true),
        "ds_permute_b32" => decode_ds_permute(arch, instruction, false),
        "ds_swizzle_b32" => decode_ds_swizzle(instruction, line.immediate.into()),
        _ => return None,
    })
}

const UNINIT_LANE_MESSAGE: &str = "a lane index depends on an uninitialized value";

fn read_lane_selector(source: scalar::Source, registers: &Registers) -> Result<usize> {
    match source.read(registers) {
        [primary, shadow] if primary == shadow => Ok(primary as u32 as usize),
        _ => Err(Check::Uninitialized.to_error(UNINIT_LANE_MESSAGE)),
    }
}

fn decode_read_lane(arch: Arch, instruction: &ParsedInstruction) -> DecodeResult<Handler> {
    let (destination, source_vgpr) = (
        instruction.operands[0].to_sgpr()?,
        instruction.operands[1].to_vgpr()?,
    );
    let lane_operand = instruction
        .operands
        .get(2)
        .map(|lane| scalar::Source::new(lane, "32"))
        .transpose()?;
    box_handler(move |context| {
        let registers = &mut context.wave.registers;
        let lane = match lane_operand {
            Some(source) => read_lane_selector(source, registers)? % arch.lane_count(),
            None => iter_lanes(registers.exec()).next().unwrap_or(0),
        };
        let value = registers.vgpr(source_vgpr)[lane];
        registers.write_sgpr(
            destination,
            false,
            [value, value ^ registers.uninit_bits(source_vgpr, lane)].map(u64::from),
        );
        Ok(ControlFlow::Next)
    })
}

fn decode_write_lane(arch: Arch, instruction: &ParsedInstruction) -> DecodeResult<Handler> {
    let [destination, value, lane] = instruction.expect_operands()?;
    let (destination, value, lane) = (
        destination.to_vgpr()?,
        scalar::Source::new(&value, "32")?,
        scalar::Source::new(&lane, "32")?,
    );
    box_handler(move |context| {
        let registers = &mut context.wave.registers;
        let lane = read_lane_selector(lane, registers)? % arch.lane_count();
        let [primary, shadow] = value.read(registers).map(|value| [value as u32; 64]);
        registers.write_vgpr(destination, 1 << lane, u32::MAX, &primary, Some(&shadow));
        Ok(ControlFlow::Next)
    })
}

/// Each lane reads the lane that its selector nibble indexes within a row of 16: its own row if
/// `row_xor` is 0, the adjacent row if it is 16.
fn decode_permlane(instruction: &mut ParsedInstruction, row_xor: usize) -> DecodeResult<Handler> {
    let [destination, source_vgpr, low, high] = instruction.expect_operands()?;
    let (destination, source_vgpr) = (destination.to_vgpr()?, source_vgpr.to_vgpr()?);
    let (low, high) = (
        scalar::Source::new(&low, "32")?,
        scalar::Source::new(&high, "32")?,
    );
    let flags = instruction.take_mask("op_sel").unwrap_or(0);
    box_handler(move |context| {
        let registers = &mut context.wave.registers;
        let nibbles =
            read_lane_selector(low, registers)? | read_lane_selector(high, registers)? << 32;
        let lane_map =
            build_lane_map(|lane| Some((lane & !15 ^ row_xor) | nibbles >> (lane % 16 * 4) & 15));
        Dpp {
            reads_inactive_lanes: is_bit_set(flags, 0),
            reads_zero_if_invalid: is_bit_set(flags, 1),
            ..Dpp::from_lane_map(lane_map)
        }
        .copy(registers, destination, source_vgpr);
        Ok(ControlFlow::Next)
    })
}

/// Swaps the first operand's odd rows of `width` lanes with the second's even rows.
fn decode_permlane_swap(
    instruction: &mut ParsedInstruction,
    width: usize,
) -> DecodeResult<Handler> {
    let [first, second] = instruction.expect_operands()?;
    let (first, second) = (first.to_vgpr()?, second.to_vgpr()?);
    // Both modifiers affect only reads of inactive lanes, which are rejected below.
    instruction.take_modifier("fi");
    instruction.take_modifier("bound_ctrl");
    let odd_row_lanes = build_lane_mask(|lane| lane & width != 0);
    box_handler(move |context| {
        let registers = &mut context.wave.registers;
        let exec = registers.exec();
        let unpaired_lanes =
            build_lane_mask(|lane| is_bit_set(exec, lane) && !is_bit_set(exec, lane ^ width));
        Check::UndefinedBehavior.reject_lanes(
            unpaired_lanes,
            "an active lane swaps with a lane outside EXEC",
        )?;
        let read_swapped = |register| {
            registers
                .read_vgpr_with_shadow(register)
                .map(|values| from_fn(|lane| values[lane ^ width]))
        };
        for (destination, lane_mask, [value, shadow]) in [
            (first, odd_row_lanes, read_swapped(second)),
            (second, !odd_row_lanes, read_swapped(first)),
        ] {
            registers.write_vgpr(
                destination,
                lane_mask & exec,
                u32::MAX,
                &value,
                (value != shadow).then_some(&shadow),
            );
        }
        Ok(ControlFlow::Next)
    })
}

/// Copies `source_vgpr` to `destination` through the LDS crossbar, so the result needs an LDS wait.
fn copy_through_lds(
    context: &mut ExecutionContext,
    dpp: &Dpp,
    destination: usize,
    source_vgpr: usize,
) -> Result<ControlFlow> {
    dpp.copy(&mut context.wave.registers, destination, source_vgpr);
    context.issue(
        WaitQueue::Lds,
        PendingOperation::new_load(destination..destination + 1),
    )
}

/// Each lane's byte address selects the lane that it reads if `is_backward` (`ds_bpermute_b32`), or
/// otherwise the lane that it writes.
fn decode_ds_permute(
    arch: Arch,
    instruction: &mut ParsedInstruction,
    is_backward: bool,
) -> DecodeResult<Handler> {
    let [destination, address, source_vgpr] = instruction.expect_operands()?;
    let (destination, address, source_vgpr) = (
        destination.to_vgpr()?,
        address.to_vgpr()?,
        source_vgpr.to_vgpr()?,
    );
    let offset = instruction.take_integer("offset").unwrap_or(0) as usize;
    box_handler(move |context| {
        let registers = &context.wave.registers;
        let exec = registers.exec();
        Check::Uninitialized.reject_lanes(
            registers.uninit_lanes(address..address + 1) & exec,
            UNINIT_LANE_MESSAGE,
        )?;
        let mut lane_map = [None; 64];
        for lane in iter_lanes(exec) {
            let addressed_lane =
                (registers.vgpr(address)[lane] as usize + offset) / 4 % arch.lane_count();
            let (destination_lane, source_lane) = if is_backward {
                (lane, addressed_lane)
            } else {
                (addressed_lane, lane)
            };
            lane_map[destination_lane] = Some(source_lane as u8);
        }
        copy_through_lds(
            context,
            &Dpp::from_lane_map(lane_map),
            destination,
            source_vgpr,
        )
    })
}

fn decode_ds_swizzle(instruction: &mut ParsedInstruction, control: usize) -> DecodeResult<Handler> {
    let [destination, source_vgpr] = instruction.expect_operands()?;
    let (destination, source_vgpr) = (destination.to_vgpr()?, source_vgpr.to_vgpr()?);
    instruction.take_modifier("offset");
    let (and, or, xor) = (control & 31, control >> 5 & 31, control >> 10 & 31);
    let dpp = Dpp::from_lane_map(match control {
        ..0x8000 => build_lane_map(|lane| Some(lane & 32 | (lane & and | or) ^ xor)),
        0x8000..0xC000 => build_lane_map(|lane| Some(lane & !3 | control >> (lane % 4 * 2) & 3)),
        _ => return Err("the rotate and FFT swizzles are not emulated".into()),
    });
    box_handler(move |context| copy_through_lds(context, &dpp, destination, source_vgpr))
}
