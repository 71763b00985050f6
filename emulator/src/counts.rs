//! The instruction and traffic counts of a launch. The serialized names are a public format.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::arch::Arch;
use crate::isa::InstructionClass;
use crate::main_loop;
use crate::module::{Kernel, Resources};
use crate::program::Program;
use crate::stats::{InstructionStats, LaunchStats};

/// The FLOP count of one 32x32x8 MFMA, by which instruction counts are normalized.
const MFMA_32X32X8_FLOP: f64 = 16384.0;

/// Totals over all waves. An instruction counts once per wave, regardless of EXEC.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Counts {
    /// MFMA and WMMA instructions.
    pub matrix: u64,
    /// Other `v_` instructions. A dual-issue pair counts once.
    pub vector: u64,
    /// `ds_` instructions.
    pub lds: u64,
    /// Buffer, global and flat instructions, excluding those that accessed scratch.
    pub memory: u64,
    /// Instructions that accessed scratch.
    pub scratch: u64,
    /// `s_` instructions, waits included.
    pub scalar: u64,
    /// Floating-point operations of the matrix instructions.
    pub matrix_flop: u64,
    /// Bytes that vector instructions loaded from device memory.
    pub bytes_loaded: u64,
    /// Bytes stored to device memory.
    pub bytes_stored: u64,
    /// Bytes read from and written to LDS.
    pub lds_bytes: u64,
    /// Extra cycles caused by LDS bank conflicts.
    #[serde(rename = "bank_conflicts")]
    pub bank_conflict_cycles: u64,
    /// Vector memory loads that a wait instruction retired.
    pub loads_awaited: u64,
    /// The matrix instructions executed between a load and its wait, summed over `loads_awaited`.
    #[serde(rename = "load_cover")]
    pub load_to_wait_distance: u64,
    /// Iterations of waterfall loops, which make a divergent operand uniform one value at a time.
    #[serde(rename = "waterfall_turns")]
    pub waterfall_iterations: u64,
    /// `vector` per 16,384 `matrix_flop`, or `None` if `matrix_flop` is 0.
    #[serde(rename = "vector_per_unit")]
    pub vector_per_16k_flop: Option<f64>,
    /// `lds` per 16,384 `matrix_flop`, or `None` if `matrix_flop` is 0.
    #[serde(rename = "lds_per_unit")]
    pub lds_per_16k_flop: Option<f64>,
    /// The execution count of each opcode.
    pub opcodes: BTreeMap<String, u64>,
    /// `bank_conflict_cycles`, keyed by the instruction's address and text.
    #[serde(rename = "conflicts_at")]
    pub bank_conflict_cycles_by_instruction: BTreeMap<String, u64>,
}

impl Counts {
    fn aggregate(
        program: &Program,
        stats: &[InstructionStats],
        indices: impl Iterator<Item = usize>,
    ) -> Self {
        let mut counts = Self::default();
        for index in indices.filter(|&index| stats[index].execution_count > 0) {
            let (instruction, instruction_stats) = (&program.instructions[index], &stats[index]);
            *match instruction.class {
                InstructionClass::Matrix { flop } => {
                    counts.matrix_flop += flop * instruction_stats.execution_count;
                    &mut counts.matrix
                }
                InstructionClass::Vector => &mut counts.vector,
                InstructionClass::Lds => &mut counts.lds,
                InstructionClass::Memory => &mut counts.memory,
                InstructionClass::Scalar => &mut counts.scalar,
            } += instruction_stats.execution_count - instruction_stats.scratch_access_count;
            counts.scratch += instruction_stats.scratch_access_count;
            counts.bytes_loaded += instruction_stats.bytes_loaded;
            counts.bytes_stored += instruction_stats.bytes_stored;
            counts.lds_bytes += instruction_stats.lds_bytes;
            counts.bank_conflict_cycles += instruction_stats.bank_conflict_cycles;
            counts.loads_awaited += instruction_stats.loads_awaited;
            counts.load_to_wait_distance += instruction_stats.load_to_wait_distance;
            counts.waterfall_iterations +=
                u64::from(instruction.is_waterfall_back_edge) * instruction_stats.execution_count;
            *counts
                .opcodes
                .entry(instruction.opcode().into())
                .or_default() += instruction_stats.execution_count;
            if instruction_stats.bank_conflict_cycles > 0 {
                let location = format!("{:#x} {}", instruction.address, instruction.text);
                counts
                    .bank_conflict_cycles_by_instruction
                    .insert(location, instruction_stats.bank_conflict_cycles);
            }
        }
        let mfma_count =
            (counts.matrix_flop > 0).then_some(counts.matrix_flop as f64 / MFMA_32X32X8_FLOP);
        counts.vector_per_16k_flop = mfma_count.map(|mfma_count| counts.vector as f64 / mfma_count);
        counts.lds_per_16k_flop = mfma_count.map(|mfma_count| counts.lds as f64 / mfma_count);
        counts
    }
}

/// The counts of one launch.
#[derive(Clone, Debug, Serialize)]
pub struct LaunchReport {
    /// The kernel's name.
    pub kernel: String,
    /// The target.
    pub arch: String,
    /// The register, LDS and scratch usage from the kernel's metadata.
    pub resources: Resources,
    /// The counts of all instructions.
    pub total: Counts,
    /// The counts of the main loop's instructions, or `None` if the kernel has no main loop.
    pub main_loop: Option<Counts>,
    /// The maximum over all waves of the matrix instructions executed.
    #[serde(rename = "busiest_wave")]
    pub max_wave_matrix_instructions: u64,
}

impl LaunchReport {
    pub(crate) fn new(
        arch: Arch,
        kernel: &Kernel,
        program: &Program,
        launch_stats: &LaunchStats,
    ) -> Self {
        let stats = &launch_stats.instructions;
        let main_loop = main_loop::find_main_loop(program, stats);
        Self {
            kernel: kernel.metadata.name.clone(),
            arch: arch.to_string(),
            resources: kernel.metadata.resources.clone(),
            total: Counts::aggregate(program, stats, 0..stats.len()),
            main_loop: main_loop.map(|body| Counts::aggregate(program, stats, body.into_iter())),
            max_wave_matrix_instructions: launch_stats.max_wave_matrix_instructions,
        }
    }
}
