//! Branches, barriers, waits and scheduling hints.

use super::address::read_sgpr_address;
use super::context::{ControlFlow, ExecutionContext, Handler, box_handler};
use crate::arch::Arch;
use crate::error::Check;
use crate::parser::{DecodeResult, DisassemblyLine, ParsedInstruction};
use crate::registers::{EXEC, SCC, VCC};
use crate::scoreboard::{PendingOperation, WaitQueue};

/// Hints, hazard waits, cache maintenance and waits for stores, none of which affects emulated
/// state.
const NO_OP_OPCODES: &str = "s_nop v_nop s_sleep s_setprio s_clause s_delay_alu s_waitcnt_depctr \
    s_wait_alu s_set_inst_prefetch_distance s_inst_prefetch s_waitcnt_vscnt s_wait_storecnt \
    s_wait_expcnt s_wait_samplecnt s_wait_bvhcnt s_dcache_inv s_dcache_wb buffer_gl0_inv \
    buffer_gl1_inv buffer_inv buffer_invl2 buffer_wbl2 buffer_wbinvl1 buffer_wbinvl1_vol global_wb";

/// Returns `None` if `instruction` is not a control instruction.
pub fn decode(
    arch: Arch,
    line: &DisassemblyLine,
    instruction: &mut ParsedInstruction,
) -> Option<DecodeResult<Handler>> {
    let name = instruction.name.clone();
    if NO_OP_OPCODES.split(' ').any(|other| other == name)
        || line.text.ends_with("(MSG_DEALLOC_VGPRS)")
    {
        instruction.modifiers.clear();
        return Some(box_handler(|_| Ok(ControlFlow::Next)));
    }
    let count = usize::from(line.immediate);
    let is_workgroup_barrier = line.text.ends_with(" -1") || line.text.ends_with(" 0xffff");
    Some(match name.as_str() {
        "s_endpgm" => box_handler(|_| Ok(ControlFlow::End)),
        "s_trap" => box_handler(|_| Err(Check::Trap.to_error("the kernel executed s_trap"))),
        "s_branch" => box_handler(|_| Ok(ControlFlow::Branch)),
        "s_cbranch_scc0" | "s_cbranch_scc1" => {
            decode_conditional_branch(SCC, 1, name.ends_with('1'))
        }
        "s_cbranch_vccz" | "s_cbranch_vccnz" => {
            decode_conditional_branch(VCC, arch.full_lane_mask(), name.ends_with("nz"))
        }
        "s_cbranch_execz" | "s_cbranch_execnz" => {
            decode_conditional_branch(EXEC, arch.full_lane_mask(), name.ends_with("nz"))
        }
        "s_getpc_b64" => decode_get_pc(instruction, line.address + 4),
        "s_setpc_b64" | "s_swappc_b64" => decode_set_pc(instruction),

        "s_barrier" => box_handler(|context| {
            context.wave.scoreboard.signal_barrier();
            Ok(ControlFlow::Barrier)
        }),
        "s_barrier_signal" if is_workgroup_barrier => box_handler(|context| {
            context.wave.scoreboard.signal_barrier();
            Ok(ControlFlow::Next)
        }),
        "s_barrier_wait" if is_workgroup_barrier => {
            box_handler(
                |context| match context.wave.scoreboard.has_signalled_barrier() {
                    true => Ok(ControlFlow::Barrier),
                    false => Err(Check::Trap
                        .to_error("the wave waits at a barrier that it has not signalled")),
                },
            )
        }

        "s_waitcnt" => {
            instruction.take_modifier("expcnt");
            let mut take_count = |name| instruction.take_integer(name).map(|count| count as usize);
            let (vmcnt, lgkmcnt) = (take_count("vmcnt"), take_count("lgkmcnt"));
            decode_wait([vmcnt, lgkmcnt, lgkmcnt])
        }
        "s_wait_loadcnt" => decode_wait([Some(count), None, None]),
        "s_wait_dscnt" => decode_wait([None, Some(count), None]),
        "s_wait_kmcnt" => decode_wait([None, None, Some(count)]),
        "s_wait_loadcnt_dscnt" => decode_wait([Some(count >> 8), Some(count & 0x3F), None]),
        "s_wait_storecnt_dscnt" => decode_wait([None, Some(count & 0x3F), None]),
        "global_inv" => {
            box_handler(|context| context.issue(WaitQueue::Vmem, PendingOperation::default()))
        }
        _ => return None,
    })
}

/// Branches if `(register & bit_mask != 0) == is_taken_if_set`.
fn decode_conditional_branch(
    register: usize,
    bit_mask: u64,
    is_taken_if_set: bool,
) -> DecodeResult<Handler> {
    box_handler(move |context| {
        let [primary, shadow] = context
            .wave
            .registers
            .read_sgpr(register, true)
            .map(|value| value & bit_mask != 0);
        match primary == shadow {
            true => Ok(if primary == is_taken_if_set {
                ControlFlow::Branch
            } else {
                ControlFlow::Next
            }),
            false => Err(Check::Uninitialized
                .to_error("a branch condition depends on an uninitialized value")),
        }
    })
}

fn decode_get_pc(instruction: &ParsedInstruction, next_address: u64) -> DecodeResult<Handler> {
    let register = instruction.expect_operands::<1>()?[0].to_sgpr()?;
    box_handler(move |context| {
        context
            .wave
            .registers
            .write_sgpr(register, true, [context.module_base + next_address; 2]);
        Ok(ControlFlow::Next)
    })
}

/// An indirect branch. The return address is not written, since a call's target is outside the
/// kernel and is rejected.
fn decode_set_pc(instruction: &ParsedInstruction) -> DecodeResult<Handler> {
    let register = instruction
        .operands
        .last()
        .ok_or("missing target operand")?
        .to_sgpr()?;
    box_handler(move |context| {
        Ok(ControlFlow::Jump(read_sgpr_address(
            &context.wave.registers,
            register,
            true,
        )?))
    })
}

/// `counts` is the maximum number of pending operations for each [`WaitQueue`], or `None` for no
/// wait.
fn decode_wait(counts: [Option<usize>; 3]) -> DecodeResult<Handler> {
    box_handler(
        move |ExecutionContext {
                  wave,
                  lds,
                  stats,
                  collect_performance_counters,
                  ..
              }| {
            if *collect_performance_counters && let Some(count) = counts[WaitQueue::Vmem as usize] {
                for distance in wave.scoreboard.load_to_wait_distances(count) {
                    stats[wave.pc].loads_awaited += 1;
                    stats[wave.pc].load_to_wait_distance += distance;
                }
            }
            for (queue, count) in [WaitQueue::Vmem, WaitQueue::Lds, WaitQueue::Smem]
                .into_iter()
                .zip(counts)
            {
                if let Some(count) = count {
                    wave.scoreboard.retire_until(queue, count, wave.index, lds);
                }
            }
            Ok(ControlFlow::Next)
        },
    )
}
