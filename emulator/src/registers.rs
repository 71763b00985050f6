//! A wave's register files, with tracking of uninitialized bits by shadow execution.
//!
//! In the primary pass, uninitialized storage reads as all ones; in the shadow pass, as all zeros.
//! An instruction whose inputs differ between the passes is executed in both, so no opcode needs
//! its own propagation rule. The uninitialized bits of a value are `primary ^ shadow`.

use std::ops::Range;

use crate::error::{Check, Result};
use crate::lanes::{LaneWords, build_lane_mask, is_bit_set, iter_lanes};

/// The size of the vector register file: `v0..v255`, followed by `a0..a255`.
pub const VGPR_COUNT: usize = 512;
/// The index of `a0` in the vector register file.
pub const FIRST_AGPR: usize = 256;
// Scalar register indices equal the ISA's operand encodings up to and including EXEC.
pub const FLAT_SCRATCH: usize = 102;
pub const VCC: usize = 106;
pub const TTMP: usize = 108;
pub const M0: usize = 124;
pub const EXEC: usize = 126;
pub const SCC: usize = 128;
/// The register pair that receives writes to `null`.
pub const NULL_SGPR: usize = 130;
const SGPR_COUNT: usize = 132;

/// Selects the value of uninitialized storage: all ones in `Primary`, all zeros in `Shadow`.
#[derive(Clone, Copy, PartialEq)]
pub enum ExecutionPass {
    Primary,
    Shadow,
}

/// A scalar's value in each pass, indexed by [`ExecutionPass`].
pub type ShadowedScalar = [u64; 2];

/// The register files of one wave.
pub struct Registers {
    vgprs: Box<[LaneWords; VGPR_COUNT]>,
    /// Valid only for the lanes in `uninit_lanes`.
    uninit_bits: Box<[LaneWords; VGPR_COUNT]>,
    uninit_lanes: [u64; VGPR_COUNT],
    sgprs: [[u32; SGPR_COUNT]; 2],
    pub full_lane_mask: u64,
}

impl Registers {
    pub fn new(full_lane_mask: u64) -> Self {
        Self {
            vgprs: bytemuck::zeroed_box(),
            uninit_bits: bytemuck::zeroed_box(),
            uninit_lanes: [0; VGPR_COUNT],
            sgprs: [[0; SGPR_COUNT]; 2],
            full_lane_mask,
        }
    }

    /// Marks all scalar registers, and the vector registers `vgprs`, as uninitialized.
    pub fn mark_uninitialized(&mut self, vgprs: impl Iterator<Item = usize>) {
        self.sgprs = [[u32::MAX; SGPR_COUNT], [0; SGPR_COUNT]];
        for register in vgprs {
            self.vgprs[register] = [u32::MAX; 64];
            self.uninit_bits[register] = [u32::MAX; 64];
            self.uninit_lanes[register] = self.full_lane_mask;
        }
    }

    #[inline(always)]
    pub fn exec(&self) -> u64 {
        self.read_sgpr(EXEC, true)[0] & self.full_lane_mask
    }

    /// Reads `register`, with `register + 1` as the high dword if `is_pair`.
    #[inline(always)]
    pub fn read_sgpr(&self, register: usize, is_pair: bool) -> ShadowedScalar {
        let read_file = |file: &[u32; SGPR_COUNT]| {
            let high = if is_pair { file[register + 1] } else { 0 };
            u64::from(file[register]) | u64::from(high) << 32
        };
        [read_file(&self.sgprs[0]), read_file(&self.sgprs[1])]
    }

    #[inline(always)]
    pub fn write_sgpr(&mut self, register: usize, is_pair: bool, value: ShadowedScalar) {
        for (file, value) in self.sgprs.iter_mut().zip(value) {
            file[register] = value as u32;
            if is_pair {
                file[register + 1] = (value >> 32) as u32;
            }
        }
    }

    /// Fails if EXEC has an uninitialized bit, which would make control flow undefined.
    #[inline(always)]
    pub fn check_exec(&self) -> Result {
        let [primary, shadow] = self.read_sgpr(EXEC, true);
        Check::Uninitialized.reject_lanes(
            (primary ^ shadow) & self.full_lane_mask,
            "EXEC depends on an uninitialized value",
        )
    }

    #[inline(always)]
    pub fn vgpr(&self, register: usize) -> &LaneWords {
        &self.vgprs[register]
    }

    /// The mask of the lanes in which any of `registers` has an uninitialized bit.
    #[inline(always)]
    pub fn uninit_lanes(&self, registers: Range<usize>) -> u64 {
        self.uninit_lanes[registers]
            .iter()
            .fold(0, |union, mask| union | mask)
    }

    pub fn uninit_bits(&self, register: usize, lane: usize) -> u32 {
        match is_bit_set(self.uninit_lanes[register], lane) {
            true => self.uninit_bits[register][lane],
            false => 0,
        }
    }

    #[inline(always)]
    pub fn read_vgpr(&self, register: usize, pass: ExecutionPass, out: &mut LaneWords) {
        *out = self.vgprs[register];
        if pass == ExecutionPass::Shadow {
            for lane in iter_lanes(self.uninit_lanes[register]) {
                out[lane] ^= self.uninit_bits[register][lane];
            }
        }
    }

    /// Reads `register` in both passes, indexed by [`ExecutionPass`].
    pub fn read_vgpr_with_shadow(&self, register: usize) -> [LaneWords; 2] {
        let mut values = [self.vgprs[register]; 2];
        self.read_vgpr(register, ExecutionPass::Shadow, &mut values[1]);
        values
    }

    /// Writes the bits of `value` selected by `bit_mask` in the lanes of `lane_mask`. If `shadow`
    /// is `None`, the written bits are initialized.
    #[inline(always)]
    pub fn write_vgpr(
        &mut self,
        register: usize,
        lane_mask: u64,
        bit_mask: u32,
        value: &LaneWords,
        shadow: Option<&LaneWords>,
    ) {
        let stored = &mut self.vgprs[register];
        if lane_mask == self.full_lane_mask && bit_mask == u32::MAX {
            *stored = *value;
        } else {
            for lane in 0..64 {
                let write_mask = bit_mask & u32::from(is_bit_set(lane_mask, lane)).wrapping_neg();
                stored[lane] = stored[lane] & !write_mask | value[lane] & write_mask;
            }
        }
        if shadow.is_none()
            && (bit_mask == u32::MAX || self.uninit_lanes[register] & lane_mask == 0)
        {
            self.uninit_lanes[register] &= !lane_mask;
        } else {
            self.write_uninit_bits(
                register,
                lane_mask,
                bit_mask,
                value,
                shadow.unwrap_or(value),
            );
        }
    }

    fn write_uninit_bits(
        &mut self,
        register: usize,
        lane_mask: u64,
        bit_mask: u32,
        value: &LaneWords,
        shadow: &LaneWords,
    ) {
        for lane in iter_lanes(lane_mask) {
            let preserved_bits = self.uninit_bits(register, lane) & !bit_mask;
            self.uninit_bits[register][lane] =
                preserved_bits | (value[lane] ^ shadow[lane]) & bit_mask;
        }
        let register_uninit_bits = &self.uninit_bits[register];
        let uninit_lanes = build_lane_mask(|lane| register_uninit_bits[lane] != 0);
        self.uninit_lanes[register] =
            self.uninit_lanes[register] & !lane_mask | uninit_lanes & lane_mask;
    }
}

/// A bitset of registers. Indices below `VGPR_COUNT` are vector registers; the rest are the scalar
/// registers that a load can write.
#[derive(Clone, Copy, Default)]
pub struct RegisterSet([u64; (VGPR_COUNT + SCC) / 64]);

impl RegisterSet {
    pub fn insert(&mut self, registers: Range<usize>) {
        for register in registers.filter(|&register| register < VGPR_COUNT + SCC) {
            self.0[register / 64] |= 1 << (register % 64);
        }
    }

    #[inline(always)]
    pub fn union(mut self, other: &Self) -> Self {
        self.0
            .iter_mut()
            .zip(other.0)
            .for_each(|(word, other_word)| *word |= other_word);
        self
    }

    #[inline(always)]
    pub fn intersects(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .fold(0, |any, (a, b)| any | a & b)
            != 0
    }

    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let words = self.0.into_iter().enumerate();
        words.flat_map(|(index, word)| iter_lanes(word).map(move |bit| index * 64 + bit))
    }

    /// Returns the assembly name of the register with index `register`.
    pub fn format_name(register: usize) -> String {
        match register {
            ..FIRST_AGPR => format!("v{register}"),
            FIRST_AGPR..VGPR_COUNT => format!("a{}", register - FIRST_AGPR),
            _ => format!("s{}", register - VGPR_COUNT),
        }
    }
}
