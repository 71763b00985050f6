//! The interface between the interpreter loop and the instruction handlers.

use super::lane_types::WaveOperand;
use crate::arch::Arch;
use crate::error::Result;
use crate::lanes::LaneWords;
use crate::lds::Lds;
use crate::memory::Memory;
use crate::parser::DecodeResult;
use crate::scoreboard::{PendingOperation, WaitQueue};
use crate::stats::InstructionStats;
use crate::wave::Wave;

/// The operands of a vector ALU instruction.
#[repr(align(64))]
pub struct VectorBuffers {
    /// Indexed by execution pass, then by source operand.
    pub sources: [[WaveOperand; 4]; 2],
    /// Indexed by micro-op, then by execution pass, then by destination operand.
    pub results_by_micro_op: [[[WaveOperand; 2]; 2]; 2],
}

/// The operands of a matrix instruction.
#[repr(align(64))]
pub struct MatrixBuffers {
    /// A and B as f32, each indexed by element, then by lane.
    pub multiplicands: [[[f32; 64]; 16]; 2],
    /// D, indexed by execution pass, then by register.
    pub results: [[LaneWords; 16]; 2],
}

/// Temporary storage that all instructions of a launch reuse.
pub struct OperandBuffers {
    pub vector: VectorBuffers,
    pub matrix: MatrixBuffers,
}

impl OperandBuffers {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            vector: VectorBuffers {
                sources: [[[[0; 64]; 2]; 4]; 2],
                results_by_micro_op: [[[[[0; 64]; 2]; 2]; 2]; 2],
            },
            matrix: MatrixBuffers {
                multiplicands: [[[0.0; 64]; 16]; 2],
                results: [[[0; 64]; 16]; 2],
            },
        })
    }
}

/// The state that an instruction handler can access.
pub struct ExecutionContext<'a> {
    pub arch: Arch,
    pub memory: &'a Memory,
    pub checks_srd_extent: bool,
    /// The module's load address: the device address of ELF virtual address 0.
    pub module_base: u64,
    /// Whether to count bank conflicts and load-to-wait distances.
    pub collect_performance_counters: bool,
    pub wave: &'a mut Wave,
    pub lds: &'a mut Lds,
    pub buffers: &'a mut OperandBuffers,
    pub stats: &'a mut [InstructionStats],
}

impl ExecutionContext<'_> {
    pub fn current_stats(&mut self) -> &mut InstructionStats {
        &mut self.stats[self.wave.pc]
    }

    pub fn issue(&mut self, queue: WaitQueue, operation: PendingOperation) -> Result<ControlFlow> {
        self.wave
            .scoreboard
            .issue(queue, operation, self.wave.index, self.lds)?;
        Ok(ControlFlow::Next)
    }
}

/// How the interpreter continues after an instruction.
pub enum ControlFlow {
    Next,
    /// Continues at `Instruction::branch_target`.
    Branch,
    /// Continues at this device address.
    Jump(u64),
    Barrier,
    End,
}

pub type Handler = Box<dyn Fn(&mut ExecutionContext) -> Result<ControlFlow> + Send + Sync>;

pub fn box_handler(
    body: impl Fn(&mut ExecutionContext) -> Result<ControlFlow> + Send + Sync + 'static,
) -> DecodeResult<Handler> {
    Ok(Box::new(body))
}

pub fn reject_opcode<T>() -> DecodeResult<T> {
    Err("unknown opcode".into())
}
