//! Executes a vector ALU instruction: reads the sources with their modifiers, evaluates the opcode,
//! and writes the destinations.

use super::context::{ControlFlow, ExecutionContext};
use super::cross_lane::Dpp;
use super::lane_types::{Opcode, OperandType, WaveOperand, convert_f16_to_f32};
use super::scalar;
use crate::error::Result;
use crate::lanes::{build_lane_mask, is_bit_set, run_vectorized};
use crate::registers::{EXEC, ExecutionPass, Registers};

/// The storage that a source operand is read from.
#[derive(Clone, Copy)]
pub enum SourceStorage {
    Vgpr(usize),
    Uniform(scalar::Source),
    LaneId,
}

/// A source operand. Its modifiers are declared in the order in which they are applied.
pub struct Source {
    pub storage: SourceStorage,
    pub operand_type: OperandType,
    pub dpp: Option<Dpp>,
    /// The bits to extract, or `None` for the whole dword.
    pub field: Option<BitField>,
    /// Whether `field` is an f16 to convert to f32.
    pub converts_f16: bool,
    pub abs: bool,
    pub neg: bool,
}

/// Bits `shift..shift + bits` of a dword.
#[derive(Clone, Copy)]
pub struct BitField {
    pub shift: u32,
    pub bits: u32,
    pub is_signed: bool,
}

/// A destination operand.
#[derive(Clone, Copy)]
pub enum Destination {
    /// Writes `field`, or the whole register if `None`. Bits outside `field` are zeroed unless
    /// `preserves_other_bits`.
    Vgpr {
        register: usize,
        field: Option<BitField>,
        preserves_other_bits: bool,
    },
    /// Writes one bit per lane to a scalar register or pair.
    LaneMask { register: usize, writes_exec: bool },
    /// Writes lane 0's value to a scalar register, regardless of EXEC.
    Sgpr(usize),
}

/// One ALU operation. Packed and dual-issue instructions have two, and both read their sources
/// before either writes.
pub struct MicroOp {
    pub opcode: Opcode,
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// Whether a floating-point result is clamped to [0, 1].
    pub clamp: bool,
    pub is_comparison: bool,
}

impl Source {
    /// Returns the mask of the lanes in which the operand may have uninitialized bits.
    #[inline(always)]
    fn uninit_lanes(&self, registers: &Registers) -> u64 {
        let broadcast_to_mask = |is_set: bool| u64::from(is_set).wrapping_neg();
        match self.storage {
            SourceStorage::Vgpr(first_register) => {
                let lane_mask = registers.uninit_lanes(
                    first_register..first_register + self.operand_type.bits.div_ceil(32) as usize,
                );
                if self.dpp.is_some() {
                    broadcast_to_mask(lane_mask != 0)
                } else {
                    lane_mask
                }
            }
            SourceStorage::Uniform(source) => {
                let [primary, shadow] = source.read(registers);
                if self.operand_type.bits == 1 {
                    primary ^ shadow
                } else {
                    broadcast_to_mask(primary != shadow)
                }
            }
            SourceStorage::LaneId => 0,
        }
    }

    #[inline(always)]
    fn read(&self, registers: &Registers, pass: ExecutionPass, out: &mut WaveOperand) {
        let dword_count = 1 + usize::from(self.operand_type.bits == 64);
        for (word, values) in out[..dword_count].iter_mut().enumerate() {
            match self.storage {
                SourceStorage::Vgpr(first_register) => {
                    registers.read_vgpr(first_register + word, pass, values)
                }
                SourceStorage::Uniform(source) => {
                    let value = source.read(registers)[pass as usize];
                    match self.operand_type.bits {
                        1 => (0..64).for_each(|lane| values[lane] = is_bit_set(value, lane).into()),
                        _ => *values = [(value >> (32 * word)) as u32; 64],
                    }
                }
                SourceStorage::LaneId => (0..64).for_each(|lane| values[lane] = lane as u32),
            }
            if let Some(dpp) = &self.dpp {
                *values = dpp.gather(values, registers.exec());
            }
        }
        let top_dwords = &mut out[dword_count - 1];
        if let Some(BitField {
            shift,
            bits,
            is_signed,
        }) = self.field
        {
            let (left_shift, right_shift) = (32 - bits - shift, 32 - bits);
            match is_signed {
                true => top_dwords
                    .iter_mut()
                    .for_each(|x| *x = ((*x << left_shift) as i32 >> right_shift) as u32),
                false => top_dwords
                    .iter_mut()
                    .for_each(|x| *x = *x << left_shift >> right_shift),
            }
            if self.converts_f16 {
                top_dwords
                    .iter_mut()
                    .for_each(|x| *x = convert_f16_to_f32(*x).to_bits());
            }
        }
        if self.abs || self.neg {
            let sign = 1 << (self.operand_type.bits.min(32) - 1);
            let (abs_mask, neg_mask) = (sign * u32::from(self.abs), sign * u32::from(self.neg));
            top_dwords
                .iter_mut()
                .for_each(|x| *x = *x & !abs_mask ^ neg_mask);
        }
    }
}

impl MicroOp {
    #[inline(always)]
    fn compute(
        &self,
        registers: &Registers,
        pass: ExecutionPass,
        sources: &mut [WaveOperand; 4],
        results: &mut [WaveOperand; 2],
    ) {
        for (source, out) in self.sources.iter().zip(sources.iter_mut()) {
            source.read(registers, pass, out);
        }
        (self.opcode.compute)(sources, results, registers.full_lane_mask == u64::MAX);
        let value = &mut results[0][0];
        if self.clamp {
            // Floats from +0 to infinity are ordered like their bits. Negative values and NaN clamp
            // to 0.
            let is_f16 = self.opcode.results[0].bits == 16;
            let (one, infinity) = if is_f16 {
                (0x3C00, 0x7C00)
            } else {
                (0x3F80_0000, 0x7F80_0000)
            };
            value
                .iter_mut()
                .for_each(|x| *x = if *x > infinity { 0 } else { one.min(*x) });
        }
        if let Destination::Vgpr {
            field: Some(BitField { shift, bits, .. }),
            ..
        } = self.destinations[0]
        {
            value
                .iter_mut()
                .for_each(|x| *x = (*x & ((1 << bits) - 1)) << shift);
        }
    }

    /// Marks the comparison's result as uninitialized in each lane with an uninitialized source.
    /// Such a source can compare equally in both passes, yet differently for a third value.
    #[cold]
    fn mark_comparison_uninit(
        &self,
        sources: &[[WaveOperand; 4]; 2],
        results: &mut [[WaveOperand; 2]; 2],
    ) {
        for ((source, primary), shadow) in self.sources.iter().zip(&sources[0]).zip(&sources[1]) {
            let dword_count = source.operand_type.bits.div_ceil(32) as usize;
            for (primary, shadow) in primary.iter().zip(shadow).take(dword_count) {
                for lane in (0..64).filter(|&lane| primary[lane] != shadow[lane]) {
                    results[1][0][0][lane] = results[0][0][0][lane] ^ 1;
                }
            }
        }
    }

    #[inline(always)]
    fn write(
        &self,
        registers: &mut Registers,
        lane_mask: u64,
        results: &[[WaveOperand; 2]; 2],
        has_uninit_bits: bool,
    ) -> Result {
        for (index, destination) in self.destinations.iter().enumerate() {
            let (primary, shadow) = (
                &results[0][index],
                &results[usize::from(has_uninit_bits)][index],
            );
            match *destination {
                Destination::Vgpr {
                    register,
                    field,
                    preserves_other_bits,
                } => {
                    let bits = match field {
                        Some(BitField { shift, bits, .. }) if preserves_other_bits => {
                            ((1 << bits) - 1) << shift
                        }
                        _ => u32::MAX,
                    };
                    for word in 0..1 + usize::from(self.opcode.results[index].bits == 64) {
                        registers.write_vgpr(
                            register + word,
                            lane_mask,
                            bits,
                            &primary[word],
                            has_uninit_bits.then_some(&shadow[word]),
                        );
                    }
                }
                Destination::LaneMask {
                    register,
                    writes_exec,
                } => {
                    let primary = build_lane_mask(|lane| primary[0][lane] != 0) & lane_mask;
                    let shadow = if has_uninit_bits {
                        build_lane_mask(|lane| shadow[0][lane] != 0) & lane_mask
                    } else {
                        primary
                    };
                    let is_pair = registers.full_lane_mask == u64::MAX;
                    registers.write_sgpr(register, is_pair, [primary, shadow]);
                    if writes_exec {
                        registers.write_sgpr(EXEC, is_pair, [primary, shadow]);
                    }
                    registers.check_exec()?;
                }
                Destination::Sgpr(register) => {
                    registers.write_sgpr(
                        register,
                        false,
                        [primary[0][0].into(), shadow[0][0].into()],
                    );
                }
            }
        }
        Ok(())
    }
}

pub fn execute(micro_ops: &[MicroOp], context: &mut ExecutionContext) -> Result<ControlFlow> {
    run_vectorized(
        #[inline(always)]
        || {
            let (registers, buffers) = (&mut context.wave.registers, &mut context.buffers.vector);
            let lane_mask = match (&micro_ops[0].destinations[0], &micro_ops[0].sources[0].dpp) {
                (Destination::Sgpr(_), _) => 1,
                (_, Some(dpp)) => dpp.compute_write_mask(registers.exec()),
                _ => registers.exec(),
            };
            let mut has_uninit_bits = [false; 2];
            for ((micro_op, results), has_uninit_bits) in micro_ops
                .iter()
                .zip(&mut buffers.results_by_micro_op)
                .zip(&mut has_uninit_bits)
            {
                *has_uninit_bits = micro_op
                    .sources
                    .iter()
                    .any(|source| source.uninit_lanes(registers) & lane_mask != 0);
                for &pass in &[ExecutionPass::Primary, ExecutionPass::Shadow]
                    [..1 + usize::from(*has_uninit_bits)]
                {
                    let index = pass as usize;
                    micro_op.compute(
                        registers,
                        pass,
                        &mut buffers.sources[index],
                        &mut results[index],
                    );
                }
                if *has_uninit_bits && micro_op.is_comparison {
                    micro_op.mark_comparison_uninit(&buffers.sources, results);
                }
            }
            for ((micro_op, results), has_uninit_bits) in micro_ops
                .iter()
                .zip(&buffers.results_by_micro_op)
                .zip(has_uninit_bits)
            {
                micro_op.write(registers, lane_mask, results, has_uninit_bits)?;
            }
            Ok(ControlFlow::Next)
        },
    )
}
