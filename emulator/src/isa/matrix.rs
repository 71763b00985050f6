//! MFMA and WMMA instructions with f32 results: D = A x B + C, distributed over a wave.
//!
//! The register layouts follow AMD's matrix instruction calculator. A lane contains consecutive `k`
//! of one row of A and of one column of B, and one element of a column of D per result register.

use super::context::{ControlFlow, ExecutionContext, Handler, box_handler};
use super::lane_types::convert_f16_to_f32;
use super::scalar;
use crate::arch::Arch;
use crate::error::{Check, Result};
use crate::lanes::{build_lane_mask, run_vectorized};
use crate::parser::{DecodeResult, OperandKind, ParsedInstruction};
use crate::registers::{ExecutionPass, Registers};

#[derive(Clone, Copy, PartialEq)]
enum ElementType {
    F32,
    F16,
    Bf16,
}

/// The M x N x K shape and the input type of a matrix opcode. M and N both equal `size_mn`.
#[derive(Clone, Copy)]
pub struct Shape {
    arch: Arch,
    size_mn: usize,
    size_k: usize,
    element: ElementType,
}

impl Shape {
    /// Parses a `name` such as `v_mfma_f32_32x32x8_bf16`. Returns `None` for multi-block opcodes.
    pub fn from_opcode(arch: Arch, name: &str) -> Option<Self> {
        let rest = name
            .strip_prefix("v_mfma_f32_")
            .or(name.strip_prefix("v_wmma_f32_"))?;
        let (size_mn, rest) = [(32, "32x32x"), (16, "16x16x")]
            .into_iter()
            .find_map(|(size_mn, text)| Some((size_mn, rest.strip_prefix(text)?)))?;
        let (size_k, element) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
        let (element, min_k_per_lane) = match element.trim_start_matches('_') {
            "f32" => (ElementType::F32, 1),
            "f16" => (ElementType::F16, 4),
            "bf16" | "bf16_1k" => (ElementType::Bf16, 4),
            _ => return None,
        };
        let shape = Self {
            arch,
            size_mn,
            size_k: size_k.parse().ok()?,
            element,
        };
        (shape.k_per_lane() >= min_k_per_lane).then_some(shape)
    }

    pub fn flop_count(self) -> u64 {
        (2 * self.size_mn * self.size_mn * self.size_k) as u64
    }

    /// The number of groups of `size_mn` lanes that K is split across. On RDNA 3, the second group
    /// duplicates the first.
    fn k_group_count(self) -> usize {
        if self.arch == Arch::Gfx1100 {
            1
        } else {
            self.arch.lane_count() / self.size_mn
        }
    }

    fn k_per_lane(self) -> usize {
        self.size_k / self.k_group_count()
    }

    fn multiplicand_register_count(self) -> usize {
        if self.element == ElementType::F32 {
            self.k_per_lane()
        } else {
            self.k_per_lane() / 2
        }
    }

    fn result_register_count(self) -> usize {
        self.size_mn * self.size_mn / self.arch.lane_count()
    }

    /// Returns the row of D that lane group `group` stores in result register `register`.
    #[inline(always)]
    fn compute_result_row(self, register: usize, group: usize) -> usize {
        match self.arch {
            Arch::Gfx1100 => 2 * register + group,
            Arch::Gfx1201 => 8 * group + register,
            _ => 8 * (register / 4) + 4 * group + register % 4,
        }
    }

    #[inline(always)]
    fn read_multiplicand(
        self,
        registers: &Registers,
        first_register: usize,
        pass: ExecutionPass,
        out: &mut [[f32; 64]; 16],
    ) {
        let mut values = [0; 64];
        // gfx90a's matrix unit flushes denormal 16-bit inputs to zero.
        let flushes_denormals = self.arch == Arch::Gfx90a;
        for register in 0..self.multiplicand_register_count() {
            registers.read_vgpr(first_register + register, pass, &mut values);
            if self.element == ElementType::F32 {
                out[register] = bytemuck::cast(values);
                continue;
            }
            for half in 0..2 {
                for (out, word) in out[2 * register + half].iter_mut().zip(&values) {
                    let bits = word >> (16 * half);
                    let (value, exponent) = match self.element {
                        ElementType::F16 => (convert_f16_to_f32(bits), bits & 0x7C00),
                        _ => (f32::from_bits(bits << 16), bits & 0x7F80),
                    };
                    *out = if flushes_denormals && exponent == 0 {
                        0.0
                    } else {
                        value
                    };
                }
            }
        }
    }

    /// Adds A x B to `accumulators`, in tiles of 4 registers by 16 lanes.
    #[inline(always)]
    fn multiply_accumulate(self, [a, b]: &[[[f32; 64]; 16]; 2], accumulators: &mut [[f32; 64]]) {
        let (group_count, k_per_lane) = (self.k_group_count(), self.k_per_lane());
        for (block, accumulators) in accumulators.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            for lane_tile in 0..self.arch.lane_count() / 16 {
                let (group, column) =
                    (lane_tile * 16 / self.size_mn, lane_tile * 16 % self.size_mn);
                let rows = [0, 1, 2, 3]
                    .map(|register| self.compute_result_row(4 * block + register, group));
                let mut tile = [[0.0; 16]; 4];
                for (tile, accumulators) in tile.iter_mut().zip(accumulators.iter()) {
                    *tile = accumulators.as_chunks().0[lane_tile];
                }
                for first_lane in (0..group_count).map(|group| group * self.size_mn) {
                    for (a, b) in a.iter().zip(b).take(k_per_lane) {
                        let b: &[f32; 16] = &b.as_chunks().0[(first_lane + column) / 16 % 4];
                        for (tile, row) in tile.iter_mut().zip(rows) {
                            let a = a[(first_lane + row) % 64];
                            for (sum, b) in tile.iter_mut().zip(b) {
                                *sum = a.mul_add(*b, *sum);
                            }
                        }
                    }
                }
                for (tile, accumulators) in tile.iter().zip(accumulators.iter_mut()) {
                    accumulators.as_chunks_mut().0[lane_tile] = *tile;
                }
            }
        }
    }
}

/// The C operand.
#[derive(Clone, Copy)]
enum Addend {
    Vgpr(usize),
    Constant(u32),
}

struct MatrixInstruction {
    shape: Shape,
    destination: usize,
    multiplicands: [usize; 2],
    addend: Addend,
}

pub fn decode(shape: Shape, instruction: &ParsedInstruction) -> DecodeResult<Handler> {
    let [d, a, b, c] = instruction.expect_operands()?;
    let addend = match (c.kind, scalar::Source::new(&c, "32")) {
        (OperandKind::Vgpr(first_register), _) => Addend::Vgpr(first_register),
        (_, Ok(scalar::Source::Constant(bits))) => Addend::Constant(bits as u32),
        _ => return Err("operand C is a scalar register".into()),
    };
    let matrix_instruction = MatrixInstruction {
        shape,
        destination: d.to_vgpr()?,
        multiplicands: [a.to_vgpr()?, b.to_vgpr()?],
        addend,
    };
    box_handler(move |context| {
        context.wave.scoreboard.matrix_instruction_count += 1;
        run_vectorized(
            #[inline(always)]
            || matrix_instruction.execute(context),
        )
    })
}

impl MatrixInstruction {
    /// WMMA is defined only if all lanes are active and, on RDNA 3, if lanes 16..32 duplicate A and
    /// B of lanes 0..16. MFMA ignores EXEC.
    #[inline(always)]
    fn check_wmma(&self, registers: &Registers) -> Result {
        Check::UndefinedBehavior.reject_lanes(
            registers.full_lane_mask & !registers.exec(),
            "WMMA with a lane outside EXEC",
        )?;
        if self.shape.arch == Arch::Gfx1100 {
            for register in self
                .multiplicands
                .into_iter()
                .flat_map(|first_register| first_register..first_register + 8)
            {
                let values = registers.vgpr(register);
                if (0..16).fold(0, |any, lane| any | values[lane] ^ values[lane + 16]) != 0 {
                    let mismatched_lanes =
                        build_lane_mask(|lane| lane / 16 == 1 && values[lane] != values[lane - 16]);
                    Check::UndefinedBehavior.reject_lanes(
                        mismatched_lanes,
                        "a WMMA operand differs between lanes i and i - 16",
                    )?;
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn execute(&self, context: &mut ExecutionContext) -> Result<ControlFlow> {
        let (registers, buffers) = (&mut context.wave.registers, &mut context.buffers.matrix);
        let (shape, register_count) = (self.shape, self.shape.result_register_count());
        if !shape.arch.is_cdna() {
            if registers.exec() == 0 {
                return Ok(ControlFlow::Next);
            }
            self.check_wmma(registers)?;
        }
        let is_uninit = |first_register: usize, register_count| {
            registers.uninit_lanes(first_register..first_register + register_count) != 0
        };
        let has_uninit_bits = self
            .multiplicands
            .iter()
            .any(|&first_register| is_uninit(first_register, shape.multiplicand_register_count()))
            || matches!(self.addend, Addend::Vgpr(first_register) if is_uninit(first_register, register_count));
        for &pass in
            &[ExecutionPass::Primary, ExecutionPass::Shadow][..1 + usize::from(has_uninit_bits)]
        {
            for (&first_register, out) in self.multiplicands.iter().zip(&mut buffers.multiplicands)
            {
                shape.read_multiplicand(registers, first_register, pass, out);
            }
            let accumulators = &mut buffers.results[pass as usize][..register_count];
            for (register, values) in accumulators.iter_mut().enumerate() {
                match self.addend {
                    Addend::Vgpr(first_register) => {
                        registers.read_vgpr(first_register + register, pass, values)
                    }
                    Addend::Constant(bits) => *values = [bits; 64],
                }
            }
            shape.multiply_accumulate(
                &buffers.multiplicands,
                bytemuck::cast_slice_mut(accumulators),
            );
        }
        let [primary, shadow] = &buffers.results;
        for register in 0..register_count {
            let shadow = has_uninit_bits.then_some(&shadow[register]);
            registers.write_vgpr(
                self.destination + register,
                registers.full_lane_mask,
                u32::MAX,
                &primary[register],
                shadow,
            );
        }
        Ok(ControlFlow::Next)
    }
}
