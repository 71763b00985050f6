//! The instruction set. Each instruction is decoded once, into a handler that executes it on a
//! wave.
//!
//! The semantics follow the pseudocode in AMD's CDNA and RDNA ISA guides, and LLVM where the guides
//! do not specify them. An ALU opcode is one row in `scalar_table`, `integer_table`, `float_table`
//! or `double_table`.

mod address;
mod addressing;
mod buffer;
mod context;
mod control;
mod cross_lane;
mod double_table;
mod float_table;
mod integer_table;
mod lane_types;
mod matrix;
mod memory;
mod memory_decode;
mod scalar;
mod scalar_table;
mod vector;
mod vector_decode;
mod vector_table;

pub use buffer::SCRATCH_SRD;
pub use context::{ControlFlow, ExecutionContext, OperandBuffers};

use self::context::Handler;
use crate::arch::Arch;
use crate::error::Check;
use crate::parser::{DecodeResult, DisassemblyLine, ParsedInstruction};
use crate::registers::RegisterSet;

/// Cache policy and scope modifiers. They are ignored, since emulated memory is coherent.
const CACHE_MODIFIERS: [&str; 8] = ["glc", "slc", "dlc", "sc0", "sc1", "nt", "th", "scope"];

/// The field of `Counts` that an instruction is added to.
#[derive(Clone, Copy)]
pub enum InstructionClass {
    Matrix { flop: u64 },
    Vector,
    Lds,
    Memory,
    Scalar,
}

impl DisassemblyLine<'_> {
    fn find_branch_target(&self, listing: &[DisassemblyLine]) -> Option<usize> {
        if !self.text.starts_with("s_branch") && !self.text.starts_with("s_cbranch") {
            return None;
        }
        let address = self
            .address
            .wrapping_add_signed(4 + 4 * i64::from(self.immediate as i16));
        listing
            .binary_search_by_key(&address, |line| line.address)
            .ok()
    }

    /// Whether this is the back edge of a waterfall loop, which LLVM emits for a divergent value in
    /// a scalar operand: one basic block that reads the first active lane's value, selects the
    /// lanes with that value, and repeats for the remaining lanes.
    fn is_waterfall_back_edge(&self, lines_from_target: &[DisassemblyLine]) -> bool {
        let iter_body = || {
            lines_from_target
                .iter()
                .take_while(|line| line.address < self.address)
        };
        let body_contains = |substring| iter_body().any(|line| line.text.contains(substring));
        self.text.starts_with("s_cbranch_execnz")
            && !body_contains("branch")
            && body_contains("v_readfirstlane")
            && body_contains("_eq_u")
    }
}

/// A decoded instruction.
pub struct Instruction {
    pub handler: Handler,
    pub operand_registers: RegisterSet,
    /// The operand registers that must have no pending load. A load's own destination is excluded:
    /// `Scoreboard::issue` checks it.
    pub registers_to_wait_for: RegisterSet,
    /// An index into `Program::instructions`.
    pub branch_target: Option<usize>,
    pub class: InstructionClass,
    pub is_waterfall_back_edge: bool,
    /// If false, `handler` returns a `Check::Unknown` error.
    pub is_decoded: bool,
    pub address: u64,
    pub text: String,
}

impl Instruction {
    pub fn decode(arch: Arch, line: &DisassemblyLine, listing: &[DisassemblyLine]) -> Self {
        let mut parts: Vec<ParsedInstruction> = line
            .text
            .split(" :: ")
            .map(ParsedInstruction::parse)
            .collect();
        let (mut operand_registers, mut registers_to_wait_for) =
            (RegisterSet::default(), RegisterSet::default());
        let is_load = memory_decode::is_load_into_first_operand(&parts[0]);
        for (index, operand) in parts.iter().flat_map(|part| &part.operands).enumerate() {
            operand_registers.insert(operand.registers());
            if index > 0 || !is_load {
                registers_to_wait_for.insert(operand.registers());
            }
        }
        let (class, decoded) = decode_parts(arch, line, &mut parts);
        let mut unhandled_modifiers = parts
            .iter()
            .flat_map(|part| &part.modifiers)
            .map(|(name, _)| name);
        let decoded = decoded.and_then(|handler| {
            match unhandled_modifiers.find(|name| !CACHE_MODIFIERS.contains(name)) {
                Some(name) => Err(format!("unknown modifier or operand `{name}`")),
                None => Ok(handler),
            }
        });
        let branch_target = line.find_branch_target(listing);
        Self {
            is_decoded: decoded.is_ok(),
            handler: decoded.unwrap_or_else(|reason| {
                Box::new(move |_| Err(Check::Unsupported.to_error(&reason)))
            }),
            operand_registers,
            registers_to_wait_for,
            branch_target,
            class,
            is_waterfall_back_edge: branch_target.is_some_and(|branch_target| {
                line.is_waterfall_back_edge(&listing[branch_target..])
            }),
            address: line.address,
            text: line.text.into(),
        }
    }

    pub fn opcode(&self) -> &str {
        self.text.split(' ').next().unwrap_or_default()
    }
}

fn decode_parts(
    arch: Arch,
    line: &DisassemblyLine,
    parts: &mut [ParsedInstruction],
) -> (InstructionClass, DecodeResult<Handler>) {
    let name = parts[0].name.clone();
    let (prefix, suffix) = name.split_once('_').unwrap_or_default();
    let class = match prefix {
        "v" => InstructionClass::Vector,
        "s" => InstructionClass::Scalar,
        "ds" => InstructionClass::Lds,
        _ => InstructionClass::Memory,
    };
    let instruction = &mut parts[0];
    if let Some(shape) = matrix::Shape::from_opcode(arch, &name) {
        return (
            InstructionClass::Matrix {
                flop: shape.flop_count(),
            },
            matrix::decode(shape, instruction),
        );
    }
    let special_case = control::decode(arch, line, instruction)
        .or_else(|| cross_lane::decode(arch, line, instruction));
    let handler = special_case.unwrap_or_else(|| match prefix {
        "s" if suffix.starts_with("load_") => memory_decode::decode_scalar_load(&mut parts[0]),
        // RDNA 4's scalar floating-point opcodes use the vector ALU's table.
        "s" if suffix.contains("_f32") || suffix.contains("_f16") => {
            vector_decode::decode(arch, parts)
        }
        "s" => scalar::decode(&parts[0]),
        "v" => vector_decode::decode(arch, parts),
        _ => memory_decode::decode(arch, &mut parts[0]),
    });
    (class, handler)
}
