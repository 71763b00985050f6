//! Runs the workgroups of a launch sequentially. Within a workgroup, the waves run round-robin from
//! one barrier to the next.
//!
//! A wave's initial registers follow "Initial Kernel Execution State" in LLVM's AMDGPU guide.

use crate::arch::Arch;
use crate::error::{Check, EmulatorError, Result};
use crate::isa::{ControlFlow, ExecutionContext, OperandBuffers, SCRATCH_SRD};
use crate::launch::LaunchConfig;
use crate::lds::Lds;
use crate::memory::Memory;
use crate::module::Kernel;
use crate::program::Program;
use crate::registers::{EXEC, TTMP};
use crate::stats::{InstructionStats, LaunchStats};
use crate::wave::Wave;

/// A wave that takes more branches is reported as hung. No test comes close to this limit.
const MAX_TAKEN_BRANCHES: u64 = 1 << 26;

// Dword indices in the kernel descriptor.
const RSRC1: usize = 12;
const RSRC2: usize = 13;
const CODE_PROPERTIES: usize = 14;

/// Whether the kernel uses HIP's default mode: round-to-nearest-even, with denormals enabled.
pub fn has_default_float_mode(kernel: &Kernel) -> bool {
    kernel.descriptor[RSRC1] >> 12 & 0xFF == 0xF0
}

/// The number of SIMDs that the waves of one workgroup can occupy.
pub fn get_simd_count(kernel: &Kernel, arch: Arch) -> u32 {
    let is_wgp_mode = kernel.descriptor[RSRC1] >> 29 & 1 != 0;
    if arch.is_cdna() || is_wgp_mode { 4 } else { 2 }
}

/// Builds the kernarg segment from the explicit `arguments` and the runtime's hidden arguments.
fn build_kernarg_segment(kernel: &Kernel, config: &LaunchConfig, arguments: &[&[u8]]) -> Vec<u8> {
    // The compiler widens kernarg loads, assuming that the segment is padded to its alignment.
    let mut segment = vec![0; kernel.metadata.kernarg_bytes.next_multiple_of(64)];
    let mut explicit_arguments = arguments.iter();
    for argument in &kernel.metadata.arguments {
        let slot = &mut segment[argument.offset..][..argument.size];
        let Some(hidden_name) = argument.value_kind.strip_prefix("hidden_") else {
            slot.copy_from_slice(
                explicit_arguments
                    .next()
                    .expect("the argument count was validated"),
            );
            continue;
        };
        let parse_axis = |prefix| "xyz".find(hidden_name.strip_prefix(prefix)?);
        let value = match (
            parse_axis("block_count_"),
            parse_axis("group_size_"),
            hidden_name,
        ) {
            (Some(axis), ..) => config.grid[axis],
            (_, Some(axis), _) => config.block[axis],
            (.., "grid_dims") => 3,
            (.., "dynamic_lds_size") => config.dynamic_lds_bytes,
            _ => 0,
        };
        slot.copy_from_slice(&u64::from(value).to_le_bytes()[..argument.size]);
    }
    segment
}

/// Builds an `hsa_kernel_dispatch_packet_t` with only the dimensions and segment sizes set.
fn build_dispatch_packet(kernel: &Kernel, config: &LaunchConfig) -> [u32; 16] {
    let ([x, y, z], resources) = (config.block, &kernel.metadata.resources);
    let mut packet = [0; 16];
    packet[..3].copy_from_slice(&[3 << 16, x | y << 16, z]);
    (0..3).for_each(|axis| packet[3 + axis] = config.grid[axis] * config.block[axis]);
    packet[6..8].copy_from_slice(&[
        resources.scratch_bytes,
        resources.lds_bytes + config.dynamic_lds_bytes,
    ]);
    packet
}

/// A validated launch, and the device state that it runs on.
pub struct Dispatch<'a> {
    pub arch: Arch,
    pub memory: &'a Memory,
    pub checks_srd_extent: bool,
    pub kernel: &'a Kernel,
    pub program: &'a Program,
    pub config: &'a LaunchConfig,
}

/// The device addresses that a wave receives in its user SGPRs.
#[derive(Clone, Copy)]
struct InputAddresses {
    dispatch_packet: u64,
    kernarg_segment: u64,
}

impl Dispatch<'_> {
    /// Uploads the dispatch packet and `arguments`, and runs all workgroups.
    pub fn run(&self, arguments: &[&[u8]]) -> Result<LaunchStats> {
        let packet = build_dispatch_packet(self.kernel, self.config);
        let kernargs = build_kernarg_segment(self.kernel, self.config, arguments);
        let inputs = InputAddresses {
            dispatch_packet: self.memory.upload(bytemuck::bytes_of(&packet))?,
            kernarg_segment: self.memory.upload(&kernargs)?,
        };
        let stats = self.run_workgroups(inputs);
        self.memory.free(inputs.dispatch_packet)?;
        self.memory.free(inputs.kernarg_segment)?;
        stats
    }

    fn run_workgroups(&self, inputs: InputAddresses) -> Result<LaunchStats> {
        let arch = self.arch;
        let wave_count = (self.config.workgroup_size() as usize).div_ceil(arch.lane_count());
        let mut waves: Vec<Wave> = (0..wave_count)
            .map(|index| Wave::new(arch, index))
            .collect();
        let mut stats = vec![InstructionStats::default(); self.program.instructions.len()];
        let mut buffers = OperandBuffers::new();
        let [nx, ny, nz] = self.config.grid;
        let workgroup_ids =
            (0..nz).flat_map(|z| (0..ny).flat_map(move |y| (0..nx).map(move |x| [x, y, z])));
        let mut max_wave_matrix_instructions = 0;
        for workgroup_id in workgroup_ids {
            let lds_bytes =
                self.kernel.metadata.resources.lds_bytes + self.config.dynamic_lds_bytes;
            let mut lds = Lds::new(lds_bytes as usize);
            waves
                .iter_mut()
                .for_each(|wave| self.init_wave(wave, workgroup_id, inputs));
            while waves.iter().any(|wave| !wave.has_ended) {
                lds.clear_access_tags();
                waves
                    .iter_mut()
                    .for_each(|wave| wave.scoreboard.complete_barrier(wave.index, &mut lds));
                for wave in waves.iter_mut().filter(|wave| !wave.has_ended) {
                    let mut context = ExecutionContext {
                        arch,
                        memory: self.memory,
                        checks_srd_extent: self.checks_srd_extent,
                        module_base: self.kernel.base_address,
                        collect_performance_counters: self.config.collect_performance_counters,
                        wave,
                        lds: &mut lds,
                        buffers: &mut buffers,
                        stats: &mut stats,
                    };
                    self.run_wave(&mut context)
                        .map_err(|error| self.add_location(error, context.wave, workgroup_id))?;
                }
            }
            let matrix_counts = waves
                .iter()
                .map(|wave| wave.scoreboard.matrix_instruction_count);
            max_wave_matrix_instructions =
                matrix_counts.fold(max_wave_matrix_instructions, u64::max);
        }
        Ok(LaunchStats {
            instructions: stats,
            max_wave_matrix_instructions,
        })
    }

    fn init_wave(&self, wave: &mut Wave, workgroup_id: [u32; 3], inputs: InputAddresses) {
        let (arch, descriptor) = (self.arch, &self.kernel.descriptor);
        let scratch_bytes = self.kernel.metadata.resources.scratch_bytes;
        wave.reset(&self.program.used_vgprs, scratch_bytes as usize);
        let registers = &mut wave.registers;

        let first_thread = wave.index * arch.lane_count();
        let active_lane_count =
            (self.config.workgroup_size() as usize - first_thread).min(arch.lane_count());
        let exec = u64::MAX >> (64 - active_lane_count);
        registers.write_sgpr(EXEC, true, [exec; 2]);
        let [nx, ny, _] = self.config.block;
        let workitem_ids = std::array::from_fn(|lane| {
            let thread = (first_thread + lane) as u32;
            (thread % nx) | (thread / nx % ny) << 10 | (thread / nx / ny) << 20
        });
        registers.write_vgpr(0, exec, u32::MAX, &workitem_ids, None);

        let mut set_sgpr =
            |register, word: u32| registers.write_sgpr(register, false, [word.into(); 2]);
        let split_u64 = |value: u64| [value as u32, (value >> 32) as u32];
        // Kernarg preloading is not emulated: the first 256 bytes of such a kernel load the
        // arguments.
        let user_sgprs: [&[u32]; 7] = [
            &SCRATCH_SRD,
            &split_u64(inputs.dispatch_packet),
            &[0; 2], // queue
            &split_u64(inputs.kernarg_segment),
            &[0; 2], // dispatch id
            &[0; 2], // flat scratch
            &[scratch_bytes],
        ];
        let enabled_bits =
            (0..user_sgprs.len()).filter(|bit| descriptor[CODE_PROPERTIES] >> bit & 1 != 0);
        enabled_bits
            .flat_map(|bit| user_sgprs[bit])
            .enumerate()
            .for_each(|(register, &word)| set_sgpr(register, word));

        if arch == Arch::Gfx1201 {
            set_sgpr(TTMP + 7, workgroup_id[1] | workgroup_id[2] << 16);
            set_sgpr(TTMP + 8, (wave.index as u32) << 25);
            set_sgpr(TTMP + 9, workgroup_id[0]);
        } else {
            let rsrc2 = descriptor[RSRC2];
            let workgroup_ids = (0..3)
                .filter(|axis| rsrc2 >> (7 + axis) & 1 != 0)
                .map(|axis| workgroup_id[axis]);
            let scratch_offset = (arch == Arch::Gfx90a && rsrc2 & 1 != 0).then_some(0);
            let system_sgprs = (rsrc2 >> 1 & 0x1F) as usize..;
            system_sgprs
                .zip(workgroup_ids.chain(scratch_offset))
                .for_each(|(register, word)| set_sgpr(register, word));
        }
    }

    /// Runs `context.wave` until it terminates or blocks at a barrier.
    fn run_wave(&self, context: &mut ExecutionContext) -> Result {
        loop {
            let pc = context.wave.pc;
            let to_bounds_error = || {
                Check::Bounds.to_error("the program counter is past the kernel's last instruction")
            };
            let instruction = self
                .program
                .instructions
                .get(pc)
                .ok_or_else(to_bounds_error)?;
            context.stats[pc].execution_count += 1;
            context
                .wave
                .scoreboard
                .check_no_pending_load(&instruction.registers_to_wait_for)?;
            let target = match (instruction.handler)(context)? {
                ControlFlow::Next => {
                    context.wave.pc += 1;
                    continue;
                }
                ControlFlow::Barrier => {
                    context.wave.pc += 1;
                    return Ok(());
                }
                ControlFlow::End => {
                    context.wave.has_ended = true;
                    return Ok(());
                }
                ControlFlow::Branch => instruction.branch_target,
                ControlFlow::Jump(address) => self
                    .program
                    .find_index(address.wrapping_sub(self.kernel.base_address)),
            };
            let to_call_error = || {
                Check::Unsupported
                    .to_error("jumps out of a kernel are not emulated: inline the call")
            };
            let target = target.ok_or_else(to_call_error)?;
            context.wave.taken_branch_count += 1;
            if context.wave.taken_branch_count > MAX_TAKEN_BRANCHES {
                return Err(Check::Trap.to_error(format!(
                    "the wave exceeds the limit of {MAX_TAKEN_BRANCHES} taken branches"
                )));
            }
            context.stats[pc].taken_branch_count += 1;
            context.stats[pc].branch_target = target;
            context.wave.pc = target;
        }
    }

    #[cold]
    fn add_location(
        &self,
        mut error: Box<EmulatorError>,
        wave: &Wave,
        workgroup_id: [u32; 3],
    ) -> Box<EmulatorError> {
        let instructions = &self.program.instructions;
        let instruction = &instructions[wave.pc.min(instructions.len() - 1)];
        if !instruction.is_decoded {
            error.message += &format!(
                " (unknown opcodes in this kernel: {:?})",
                self.program.collect_unknown_opcodes()
            );
        }
        error.location = Some(format!(
            "{} for {} at {:#x} `{}`, workgroup {workgroup_id:?}, wave {}",
            self.kernel.metadata.name, self.arch, instruction.address, instruction.text, wave.index
        ));
        error
    }
}
