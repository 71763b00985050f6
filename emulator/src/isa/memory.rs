//! Executes the loads, stores and atomics of all address spaces.

use std::array::from_fn;

use super::address::{AddressSpace, LaneAddresses, read_sgpr_address};
use super::addressing::{AddressOperands, AddressingMode};
use super::context::{ControlFlow, ExecutionContext};
use crate::error::{Check, Result};
use crate::lanes::{build_lane_mask, iter_lanes};
use crate::lds::{LdsAccess, LdsAccessKind, Payload};
use crate::memory::Pages;
use crate::registers::{M0, Registers};
use crate::scoreboard::{PendingOperation, WaitQueue};

/// Computes an atomic's new value from `(old, operand, compare_value)`.
pub type AtomicFn = fn(u64, u64, u64) -> u64;

#[derive(Clone, Copy)]
pub enum MemoryOp {
    Load,
    /// gfx950's transposing read of 16-bit elements.
    LoadTransposed,
    LoadToLds,
    Store,
    Atomic(AtomicFn),
}

/// A decoded vector memory or LDS instruction.
pub struct MemoryInstruction {
    pub address: AddressOperands,
    /// The immediate byte offsets: two for the two-address LDS instructions, otherwise one.
    pub offsets: Vec<i64>,
    pub op: MemoryOp,
    /// The access size at each of `offsets`.
    pub bytes_per_lane: usize,
    pub sign_extends: bool,
    /// For D16 instructions, the bit offset of the register half: 0 or 16.
    pub d16_shift: Option<u32>,
    /// The source registers of a store, or an atomic's operand followed by its compare value.
    pub data_registers: Vec<usize>,
    pub result_registers: std::ops::Range<usize>,
}

impl MemoryInstruction {
    pub fn execute(&self, context: &mut ExecutionContext) -> Result<ControlFlow> {
        let exec = context.wave.registers.exec();
        let mut payload = Payload::ZERO;
        let mut operation = PendingOperation::new_load(self.result_registers.clone());
        let mut space = if self.address.addressing_mode == AddressingMode::Direct(AddressSpace::Lds)
        {
            AddressSpace::Lds
        } else {
            AddressSpace::Global
        };
        if exec != 0 {
            self.read_data_registers(&context.wave.registers, &mut payload);
            for (index, &offset) in self.offsets.iter().enumerate() {
                let lane_addresses = self.address.resolve(context, offset, self.bytes_per_lane)?;
                space = lane_addresses.space;
                match space {
                    AddressSpace::Global => {
                        self.access_global(context, &lane_addresses, &mut payload)?
                    }
                    AddressSpace::Scratch => {
                        self.access_scratch(context, &lane_addresses, &mut payload)?
                    }
                    AddressSpace::Lds => operation.lds_accesses.push(self.access_lds(
                        context,
                        &lane_addresses,
                        &mut payload,
                        index,
                    )?),
                }
            }
            match self.op {
                MemoryOp::LoadToLds => operation
                    .lds_accesses
                    .push(self.write_loaded_data_to_lds(context, &mut payload)?),
                MemoryOp::LoadTransposed => {
                    Check::UndefinedBehavior
                        .reject_lanes(!exec, "a transposing read with a lane outside EXEC")?;
                    payload = Payload {
                        value: transpose_blocks(&payload.value),
                        uninit_bits: transpose_blocks(&payload.uninit_bits),
                    };
                }
                _ => {}
            }
            self.write_result_registers(&mut context.wave.registers, &payload);
        }

        // On RDNA, stores have a separate counter, and a flat access increments both the vector
        // memory counter and the LDS counter.
        let is_cdna = context.arch.is_cdna();
        let uses_vmem_counter = is_cdna || !self.result_registers.is_empty();
        let uses_both_counters = !is_cdna && self.address.addressing_mode == AddressingMode::Flat;
        let (lds_operation, vmem_operation) = match space {
            AddressSpace::Lds => (
                Some(operation),
                uses_both_counters.then(PendingOperation::default),
            ),
            _ => (
                uses_both_counters.then(PendingOperation::default),
                Some(operation),
            ),
        };
        for (queue, operation) in [
            (WaitQueue::Lds, lds_operation),
            (
                WaitQueue::Vmem,
                vmem_operation.filter(|_| uses_vmem_counter),
            ),
        ] {
            if let Some(operation) = operation {
                context.issue(queue, operation)?;
            }
        }
        Ok(ControlFlow::Next)
    }

    /// Copies `data_registers` to `payload`.
    fn read_data_registers(&self, registers: &Registers, payload: &mut Payload) {
        let shift = self.d16_shift.unwrap_or(0);
        for (word, &register) in self.data_registers.iter().enumerate() {
            for (out, value) in payload.value.iter_mut().zip(registers.vgpr(register)) {
                out[word] = value >> shift;
            }
            for lane in iter_lanes(registers.uninit_lanes(register..register + 1)) {
                payload.uninit_bits[lane][word] = registers.uninit_bits(register, lane) >> shift;
            }
        }
    }

    /// Copies `payload` to `result_registers`, applying sign extension and `d16_shift`.
    fn write_result_registers(&self, registers: &mut Registers, payload: &Payload) {
        let has_uninit_bits = payload
            .uninit_bits
            .as_flattened()
            .iter()
            .fold(0, |any, word| any | word)
            != 0;
        let sign_shift = if self.sign_extends {
            32 - 8 * self.bytes_per_lane as u32
        } else {
            0
        };
        let (shift, bit_mask) = self
            .d16_shift
            .map_or((0, u32::MAX), |shift| (shift, 0xFFFF << shift));
        let extend_and_shift =
            |value: u32| (((value << sign_shift) as i32 >> sign_shift) as u32) << shift;
        for (word, register) in self.result_registers.clone().enumerate() {
            let value = from_fn(|lane| extend_and_shift(payload.value[lane][word % 4]));
            let shadow = has_uninit_bits.then(|| {
                from_fn(|lane| value[lane] ^ extend_and_shift(payload.uninit_bits[lane][word]))
            });
            registers.write_vgpr(
                register,
                registers.exec(),
                bit_mask,
                &value,
                shadow.as_ref(),
            );
        }
    }

    /// Applies `atomic_fn` to the bytes `stored`, and writes their old value to `payload` for
    /// `lane`.
    fn apply_atomic(
        &self,
        atomic_fn: AtomicFn,
        [stored, stored_uninit_bits]: [&mut [u8]; 2],
        payload: &mut Payload,
        lane: usize,
    ) {
        let to_u64 = |bytes: &[u8]| {
            bytes
                .iter()
                .rfold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let to_shadowed = |[value, uninit_bits]: [&mut [u8]; 2]| {
            [to_u64(value), to_u64(value) ^ to_u64(uninit_bits)]
        };
        let old = to_shadowed([stored, stored_uninit_bits]);
        let [operand, compare_value] = [0, self.bytes_per_lane]
            .map(|start| to_shadowed(payload.lane_bytes_mut(lane, start, self.bytes_per_lane)));
        let [primary, shadow] =
            [0, 1].map(|pass| atomic_fn(old[pass], operand[pass], compare_value[pass]));
        let [value, uninit_bits] = payload.lane_bytes_mut(lane, 0, self.bytes_per_lane);
        value.copy_from_slice(stored);
        uninit_bits.copy_from_slice(stored_uninit_bits);
        stored.copy_from_slice(&primary.to_le_bytes()[..self.bytes_per_lane]);
        stored_uninit_bits
            .copy_from_slice(&(primary ^ shadow).to_le_bytes()[..self.bytes_per_lane]);
    }

    fn access_global(
        &self,
        context: &mut ExecutionContext,
        lane_addresses: &LaneAddresses,
        payload: &mut Payload,
    ) -> Result {
        let mut uninit_store_lanes = 0;
        let get_range =
            |lane: usize| (lane_addresses.addresses[lane], lane_addresses.lengths[lane]);
        context.memory.access_lane_ranges(
            lane_addresses.lane_mask,
            get_range,
            |lane, pages, offset| {
                let mut store = |pages: &mut Pages, [value, uninit_bits]: [&mut [u8]; 2]| {
                    uninit_store_lanes |=
                        u64::from(uninit_bits.iter().any(|&byte| byte != 0)) << lane;
                    pages.write(offset, value);
                };
                match self.op {
                    MemoryOp::Store => store(
                        pages,
                        payload.lane_bytes_mut(lane, 0, lane_addresses.lengths[lane]),
                    ),
                    MemoryOp::Atomic(atomic_fn) => {
                        let (value, uninit_bits) = (
                            &mut [0; 8][..self.bytes_per_lane],
                            &mut [0; 8][..self.bytes_per_lane],
                        );
                        pages.read(offset, value, Some(uninit_bits));
                        self.apply_atomic(atomic_fn, [value, uninit_bits], payload, lane);
                        store(pages, [value, uninit_bits]);
                    }
                    _ => {
                        let [value, uninit_bits] =
                            payload.lane_bytes_mut(lane, 0, lane_addresses.lengths[lane]);
                        pages.read(offset, value, Some(uninit_bits));
                    }
                }
            },
        )?;
        let total_bytes = iter_lanes(lane_addresses.lane_mask)
            .map(|lane| lane_addresses.lengths[lane] as u64)
            .sum::<u64>();
        match self.op {
            MemoryOp::Store => context.current_stats().bytes_stored += total_bytes,
            MemoryOp::Atomic(_) => {
                context.current_stats().bytes_stored += total_bytes;
                // An atomic that fails the buffer range check returns 0.
                iter_lanes(!lane_addresses.lane_mask).for_each(|lane| payload.value[lane] = [0; 4]);
            }
            _ => context.current_stats().bytes_loaded += total_bytes,
        }
        Check::Uninitialized.reject_lanes(
            uninit_store_lanes,
            "the stored data depends on an uninitialized value",
        )
    }

    fn access_scratch(
        &self,
        context: &mut ExecutionContext,
        lane_addresses: &LaneAddresses,
        payload: &mut Payload,
    ) -> Result {
        context.current_stats().scratch_access_count += 1;
        let size = context.wave.scratch[0].len() / 64;
        for lane in iter_lanes(lane_addresses.lane_mask) {
            let (start, bytes_per_lane) =
                (lane_addresses.addresses[lane] as usize, self.bytes_per_lane);
            if start + bytes_per_lane > size {
                let message = format!(
                    "{bytes_per_lane} bytes at scratch address {start} exceed the lane's scratch size of {size}"
                );
                return Err(Check::Bounds.to_lane_error(lane, message));
            }
            for (scratch, lane_data) in
                context
                    .wave
                    .scratch
                    .iter_mut()
                    .zip(payload.lane_bytes_mut(lane, 0, bytes_per_lane))
            {
                let stored = &mut scratch[lane * size + start..][..bytes_per_lane];
                match self.op {
                    MemoryOp::Load => lane_data.copy_from_slice(stored),
                    MemoryOp::Store => stored.copy_from_slice(lane_data),
                    _ => {
                        return Err(Check::Unsupported
                            .to_error("only loads and stores are emulated for scratch"));
                    }
                }
            }
        }
        Ok(())
    }

    fn access_lds(
        &self,
        context: &mut ExecutionContext,
        lane_addresses: &LaneAddresses,
        payload: &mut Payload,
        offset_index: usize,
    ) -> Result<LdsAccess> {
        let kind = match self.op {
            MemoryOp::Store => LdsAccessKind::Write,
            MemoryOp::Atomic(_) => LdsAccessKind::Atomic,
            _ => LdsAccessKind::Read,
        };
        let addresses = from_fn(|lane| lane_addresses.addresses[lane] as u32);
        let lds_access = LdsAccess {
            addresses,
            lane_mask: lane_addresses.lane_mask,
            bytes_per_lane: self.bytes_per_lane,
            kind,
        };
        let wave_index = context.wave.index;
        if let MemoryOp::LoadTransposed = self.op {
            let unaligned_lanes =
                build_lane_mask(|lane| addresses[lane] % 8 != 0) & lane_addresses.lane_mask;
            Check::UndefinedBehavior.reject_lanes(
                unaligned_lanes,
                "a transposing read that is not aligned to 8 bytes",
            )?;
        }
        match self.op {
            MemoryOp::Atomic(atomic_fn) => {
                context
                    .lds
                    .update_atomically(wave_index, &lds_access, |lane, stored| {
                        self.apply_atomic(atomic_fn, stored, payload, lane)
                    })?
            }
            _ => context.lds.transfer(
                wave_index,
                &lds_access,
                payload,
                offset_index * self.bytes_per_lane,
            )?,
        }
        context.count_lds_access(&lds_access);
        Ok(lds_access)
    }

    /// Writes `payload` to LDS at M0 + `offsets[0]`, with a lane stride of 4 bytes, or 16 for the
    /// x3 and x4 loads. An out-of-range lane writes zeros.
    fn write_loaded_data_to_lds(
        &self,
        context: &mut ExecutionContext,
        payload: &mut Payload,
    ) -> Result<LdsAccess> {
        let registers = &context.wave.registers;
        let start =
            read_sgpr_address(registers, M0, false)?.wrapping_add_signed(self.offsets[0]) as u32;
        let bytes_per_lane = self.bytes_per_lane.max(4);
        let addresses =
            from_fn(|lane| start.wrapping_add((lane * bytes_per_lane.next_power_of_two()) as u32));
        let lds_access = LdsAccess {
            addresses,
            lane_mask: registers.exec(),
            bytes_per_lane,
            kind: LdsAccessKind::AsyncWrite,
        };
        context
            .lds
            .transfer(context.wave.index, &lds_access, payload, 0)?;
        context.count_lds_access(&lds_access);
        Ok(lds_access)
    }
}

impl ExecutionContext<'_> {
    fn count_lds_access(&mut self, lds_access: &LdsAccess) {
        self.current_stats().lds_bytes +=
            u64::from(lds_access.lane_mask.count_ones()) * lds_access.bytes_per_lane as u64;
        if self.collect_performance_counters {
            self.current_stats().bank_conflict_cycles +=
                lds_access.count_conflict_cycles(self.arch);
        }
    }
}

/// Transposes the 4 x 16 block of 16-bit elements that each group of 16 lanes loaded. In `loaded`,
/// four consecutive lanes contain a row; in the result, each lane contains a column.
fn transpose_blocks(loaded: &[[u32; 4]; 64]) -> [[u32; 4]; 64] {
    from_fn(|lane| {
        let column = lane % 16;
        let get_element = |row: usize| {
            loaded[lane - column + 4 * row + column / 4][column / 2 % 2] >> (column % 2 * 16)
                & 0xFFFF
        };
        [
            get_element(0) | get_element(1) << 16,
            get_element(2) | get_element(3) << 16,
            0,
            0,
        ]
    })
}
