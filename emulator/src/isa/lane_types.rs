//! Builds a vector ALU opcode from a closure over one lane's values.
//!
//! The closure's parameter types determine how operands are read: `|a: UnroundedF16, b: u32| -> f32` reads
//! 16 bits with floating-point constants and modifiers, then 32 bits. A `bool` is the lane's bit in
//! a scalar mask.

use std::collections::HashMap;
use std::sync::Arc;

use half::f16;

use crate::lanes::{LaneWords, run_vectorized};

/// An operand's value in all lanes: the low dwords, then the high dwords of a 64-bit operand.
pub type WaveOperand = [LaneWords; 2];

/// An operand's bit width and numeric format.
#[derive(Clone, Copy, PartialEq)]
pub struct OperandType {
    pub bits: u32,
    pub is_float: bool,
    pub is_signed: bool,
}

/// An f16 value stored as f32. It is rounded to f16 when written to a register.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct UnroundedF16(pub f32);

/// Converts the f16 in the low 16 bits of `bits` to f32, in code that auto-vectorizes.
#[inline(always)]
pub fn convert_f16_to_f32(bits: u32) -> f32 {
    let magnitude = bits & 0x7FFF;
    let f32_bits = match magnitude {
        ..0x400 => (magnitude as i32 as f32 / (1 << 24) as f32).to_bits(),
        0x7C00.. => magnitude << 13 | 0x7F80_0000,
        _ => (magnitude << 13) + (112 << 23),
    };
    f32::from_bits(f32_bits | (bits & 0x8000) << 16)
}

/// A parameter or result type of an opcode's closure.
pub trait LaneValue: Copy {
    const TYPE: OperandType;
    fn read_lane(operand: &WaveOperand, lane: usize) -> Self;
    fn write_lane(self, operand: &mut WaveOperand, lane: usize);
}

macro_rules! lane_types {
    ($($type:ty: $bits:literal $float:literal $signed:literal, $from:expr, $to:expr;)*) => {$(
        impl LaneValue for $type {
            const TYPE: OperandType = OperandType { bits: $bits, is_float: $float, is_signed: $signed };

            #[inline(always)]
            fn read_lane(operand: &WaveOperand, lane: usize) -> Self {
                let high = if $bits == 64 { operand[1][lane] } else { 0 };
                let from_bits: fn(u64) -> Self = $from;
                from_bits(u64::from(operand[0][lane]) | u64::from(high) << 32)
            }

            #[inline(always)]
            fn write_lane(self, operand: &mut WaveOperand, lane: usize) {
                let to_bits: fn(Self) -> u64 = $to;
                let bits = to_bits(self);
                operand[0][lane] = bits as u32;
                if $bits == 64 {
                    operand[1][lane] = (bits >> 32) as u32;
                }
            }
        }
    )*};
}

lane_types! {
    bool: 1 false false, |bits| bits != 0, u64::from;
    u16: 16 false false, |bits| bits as u16, u64::from;
    i16: 16 false true, |bits| bits as i16, |value| (value as u16).into();
    u32: 32 false false, |bits| bits as u32, u64::from;
    i32: 32 false true, |bits| bits as i32, |value| value as u64;
    u64: 64 false false, |bits| bits, |value| value;
    i64: 64 false true, |bits| bits as i64, |value| value as u64;
    UnroundedF16: 16 true true, |bits| UnroundedF16(convert_f16_to_f32(bits as u32)), |value| f16::from_f32(value.0).to_bits().into();
    f32: 32 true true, |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
    f64: 64 true true, f64::from_bits, f64::to_bits;
}

/// The return type of an opcode's closure: a value, or a value and a carry-out.
pub trait LaneResults {
    const TYPES: &[OperandType];
    fn write_lane(self, results: &mut [WaveOperand; 2], lane: usize);
}

impl<T: LaneValue> LaneResults for T {
    const TYPES: &[OperandType] = &[T::TYPE];

    #[inline(always)]
    fn write_lane(self, results: &mut [WaveOperand; 2], lane: usize) {
        LaneValue::write_lane(self, &mut results[0], lane);
    }
}

impl<T: LaneValue> LaneResults for (T, bool) {
    const TYPES: &[OperandType] = &[T::TYPE, bool::TYPE];

    #[inline(always)]
    fn write_lane(self, results: &mut [WaveOperand; 2], lane: usize) {
        LaneValue::write_lane(self.0, &mut results[0], lane);
        LaneValue::write_lane(self.1, &mut results[1], lane);
    }
}

/// Evaluates an opcode for all lanes. The arguments are `(sources, results, is_wave64)`.
type ComputeFn = dyn Fn(&[WaveOperand; 4], &mut [WaveOperand; 2], bool) + Send + Sync;

/// A vector ALU opcode's operand types and function.
#[derive(Clone)]
pub struct Opcode {
    pub sources: &'static [OperandType],
    pub results: &'static [OperandType],
    pub compute: Arc<ComputeFn>,
}

/// A closure that can implement an opcode.
pub trait LaneFn<Arguments> {
    fn into_opcode(self) -> Opcode;
}

macro_rules! lane_fn {
    ($($type:ident $index:literal),*) => {
        impl<F, R: LaneResults, $($type: LaneValue),*> LaneFn<($($type,)*)> for F
        where
            F: Fn($($type),*) -> R + Send + Sync + 'static,
        {
            fn into_opcode(self) -> Opcode {
                let compute = move |sources: &[WaveOperand; 4], results: &mut [WaveOperand; 2], is_wave64: bool| {
                    run_vectorized(#[inline(always)] || {
                        for lane in 0..if is_wave64 { 64 } else { 32 } {
                            self($($type::read_lane(&sources[$index], lane)),*).write_lane(results, lane);
                        }
                    })
                };
                Opcode { sources: const { &[$($type::TYPE),*] }, results: R::TYPES, compute: Arc::new(compute) }
            }
        }
    };
}

lane_fn!(A 0);
lane_fn!(A 0, B 1);
lane_fn!(A 0, B 1, C 2);
lane_fn!(A 0, B 1, C 2, D 3);

/// Vector ALU opcodes, keyed by name without the `v_` prefix.
#[derive(Default)]
pub struct OpcodeTable(HashMap<&'static str, Opcode>);

impl OpcodeTable {
    /// Adds `function` under each of the space-separated `names`.
    pub fn add<A>(&mut self, names: &'static str, function: impl LaneFn<A>) {
        self.insert(names, function.into_opcode());
    }

    #[inline(never)]
    fn insert(&mut self, names: &'static str, opcode: Opcode) {
        for name in names.split(' ') {
            assert!(
                self.0.insert(name, opcode.clone()).is_none(),
                "duplicate opcode {name}"
            );
        }
    }

    pub fn get(&self, name: &str) -> Option<&Opcode> {
        self.0.get(name)
    }
}
