//! Decodes memory instructions. An opcode's name encodes its address space, operation and size.

use super::address::{AddressSpace, read_sgpr_address, read_uniform_address};
use super::addressing::{AddressOperands, AddressingMode};
use super::context::{Handler, box_handler, reject_opcode};
use super::memory::{AtomicFn, MemoryInstruction, MemoryOp};
use super::scalar;
use crate::arch::Arch;
use crate::error::Check;
use crate::parser::{DecodeResult, Operand, OperandKind, ParsedInstruction};
use crate::registers::VGPR_COUNT;
use crate::scoreboard::{PendingOperation, WaitQueue};

/// Rows of (size suffixes, size in bytes, whether the value is sign-extended).
#[rustfmt::skip]
const SIZES: &[(&str, usize, bool)] = &[
    ("byte ubyte b8 u8", 1, false), ("sbyte i8", 1, true),
    ("short ushort b16 u16", 2, false), ("sshort i16", 2, true),
    ("dword b32", 4, false), ("dwordx2 b64", 8, false), ("dwordx3 b96", 12, false),
    ("dwordx4 b128", 16, false), ("dwordx8 b256", 32, false), ("dwordx16 b512", 64, false),
];

fn to_f32(bits: u64) -> f32 {
    f32::from_bits(bits as u32)
}

/// Rows of (CDNA and RDNA names, size in bytes, function). 32-bit values are zero-extended.
#[rustfmt::skip]
const ATOMICS: &[(&str, usize, AtomicFn)] = &[
    ("add add_u32", 4, |old, x, _| old.wrapping_add(x)),
    ("add_x2 add_u64", 8, |old, x, _| old.wrapping_add(x)),
    ("sub sub_u32", 4, |old, x, _| old.wrapping_sub(x)),
    ("sub_x2 sub_u64", 8, |old, x, _| old.wrapping_sub(x)),
    ("inc inc_u32", 4, |old, x, _| if old >= x { 0 } else { old + 1 }),
    ("dec dec_u32", 4, |old, x, _| if old == 0 || old > x { x } else { old - 1 }),
    ("umin min_u32", 4, |old, x, _| old.min(x)),
    ("umax max_u32", 4, |old, x, _| old.max(x)),
    ("umin_x2 min_u64", 8, |old, x, _| old.min(x)),
    ("umax_x2 max_u64", 8, |old, x, _| old.max(x)),
    ("smin min_i32", 4, |old, x, _| (old as i32).min(x as i32) as u64),
    ("smax max_i32", 4, |old, x, _| (old as i32).max(x as i32) as u64),
    ("and and_b32", 4, |old, x, _| old & x),
    ("or or_b32", 4, |old, x, _| old | x),
    ("xor xor_b32", 4, |old, x, _| old ^ x),
    ("swap swap_b32 wrxchg_b32 storexchg_b32", 4, |_, x, _| x),
    ("swap_x2 swap_b64", 8, |_, x, _| x),
    ("cmpswap cmpswap_b32 cmpstore_b32", 4, |old, x, expected| if old == expected { x } else { old }),
    ("cmpswap_x2 cmpswap_b64 cmpstore_b64", 8, |old, x, expected| if old == expected { x } else { old }),
    ("cmpst_b32", 4, |old, expected, x| if old == expected { x } else { old }),
    ("add_f32", 4, |old, x, _| (to_f32(old) + to_f32(x)).to_bits().into()),
    ("min_f32", 4, |old, x, _| to_f32(old).min(to_f32(x)).to_bits().into()),
    ("max_f32", 4, |old, x, _| to_f32(old).max(to_f32(x)).to_bits().into()),
];

fn parse_size(suffix: &str) -> Option<(usize, bool)> {
    let row = SIZES
        .iter()
        .find(|(suffixes, ..)| suffixes.split(' ').any(|other| other == suffix));
    row.map(|&(_, bytes_per_lane, sign_extends)| (bytes_per_lane, sign_extends))
}

/// Whether the first operand is the destination of an asynchronous load, and is not read.
pub fn is_load_into_first_operand(instruction: &ParsedInstruction) -> bool {
    let is_load_to_lds =
        instruction.name.contains("_lds_") || instruction.modifiers.contains(&("lds", ""));
    let load_patterns = [
        "_load",
        "ds_read",
        "ds_bpermute",
        "ds_permute",
        "ds_swizzle",
    ];
    !is_load_to_lds
        && load_patterns
            .iter()
            .any(|pattern| instruction.name.contains(pattern))
}

pub fn decode_scalar_load(instruction: &mut ParsedInstruction) -> DecodeResult<Handler> {
    let Some((byte_count, sign_extends)) = parse_size(&instruction.name["s_load_".len()..]) else {
        return reject_opcode();
    };
    let [destination, base, offset] = instruction.expect_operands()?;
    let (destination, base, offset) = (
        destination.to_sgpr()?,
        base.to_sgpr()?,
        scalar::Source::new(&offset, "32")?,
    );
    let immediate = instruction.take_integer("offset").unwrap_or(0);
    let (dword_count, sign_shift) = (
        byte_count.div_ceil(4),
        if sign_extends { 32 - 8 * byte_count } else { 0 },
    );
    box_handler(move |context| {
        let registers = &mut context.wave.registers;
        let address = read_sgpr_address(registers, base, true)?
            .wrapping_add(read_uniform_address(registers, offset)?);
        let address = address.wrapping_add_signed(immediate);
        if address % byte_count.min(4) as u64 != 0 {
            return Err(Check::UndefinedBehavior.to_error(format!(
                "a scalar load ignores the low bits of the unaligned address {address:#x}"
            )));
        }
        let mut words = [[0u32; 16]; 2];
        let [value, uninit_bits] = words
            .each_mut()
            .map(|words| &mut bytemuck::bytes_of_mut(words)[..byte_count]);
        context
            .memory
            .access_range(address, byte_count, |pages, offset| {
                pages.read(offset, value, Some(uninit_bits))
            })?;
        for index in 0..dword_count {
            let [value, uninit_bits] =
                words.map(|words| ((words[index] << sign_shift) as i32 >> sign_shift) as u64);
            registers.write_sgpr(destination + index, false, [value, value ^ uninit_bits]);
        }
        context.issue(
            WaitQueue::Smem,
            PendingOperation::new_load(
                VGPR_COUNT + destination..VGPR_COUNT + destination + dword_count,
            ),
        )
    })
}

/// The properties encoded in an opcode such as `global_load_d16_hi_u8` or `ds_write2st64_b32`.
struct MemoryOpcode {
    op: MemoryOp,
    bytes_per_lane: usize,
    sign_extends: bool,
    d16_shift: Option<u32>,
    /// For the two-address LDS instructions, the unit of `offset0` and `offset1`, in elements.
    two_address_stride: Option<i64>,
}

impl MemoryOpcode {
    /// Parses `text`, the opcode without its address space prefix.
    fn parse(text: &str) -> Option<Self> {
        let mut opcode = Self {
            op: MemoryOp::Load,
            bytes_per_lane: 0,
            sign_extends: false,
            d16_shift: None,
            two_address_stride: None,
        };
        let atomic_name = text.trim_start_matches("atomic_").replace("_rtn", "");
        if let Some(&(_, bytes_per_lane, atomic_fn)) = ATOMICS
            .iter()
            .find(|row| row.0.split(' ').any(|other| other == atomic_name))
        {
            return Some(Self {
                op: MemoryOp::Atomic(atomic_fn),
                bytes_per_lane,
                ..opcode
            });
        }
        if text == "read_b64_tr_b16" {
            return Some(Self {
                op: MemoryOp::LoadTransposed,
                bytes_per_lane: 8,
                ..opcode
            });
        }
        let text = text
            .replace("2st64", "2_stride64")
            .replace("read2", "read_2addr")
            .replace("write2", "write_2addr");
        let (verb, rest) = text.split_once('_')?;
        opcode.op = match verb {
            "load" | "read" => MemoryOp::Load,
            "store" | "write" => MemoryOp::Store,
            _ => return None,
        };
        for word in rest.split('_') {
            match word {
                "lds" => opcode.op = MemoryOp::LoadToLds,
                "2addr" => opcode.two_address_stride = Some(1),
                "stride64" => opcode.two_address_stride = Some(64),
                "d16" => opcode.d16_shift = Some(0),
                "hi" => opcode.d16_shift = Some(16),
                _ => (opcode.bytes_per_lane, opcode.sign_extends) = parse_size(word)?,
            }
        }
        Some(opcode)
    }
}

pub fn decode(arch: Arch, instruction: &mut ParsedInstruction) -> DecodeResult<Handler> {
    let text = instruction.name.clone();
    let (prefix, suffix) = text.split_once('_').unwrap_or_default();
    let Some(MemoryOpcode {
        mut op,
        bytes_per_lane,
        sign_extends,
        d16_shift,
        two_address_stride,
    }) = MemoryOpcode::parse(suffix)
    else {
        return reject_opcode();
    };
    if instruction.take_flag("lds") {
        op = MemoryOp::LoadToLds;
    }
    let returns_old = suffix.contains("_rtn")
        || instruction.take_flag(if matches!(arch, Arch::Gfx942 | Arch::Gfx950) {
            "sc0"
        } else {
            "glc"
        })
        || instruction
            .take_modifier("th")
            .is_some_and(|hint| hint.ends_with("RETURN"));
    let (has_result, has_data) = match op {
        MemoryOp::Load | MemoryOp::LoadTransposed => (true, false),
        MemoryOp::LoadToLds => (false, false),
        MemoryOp::Store => (false, true),
        MemoryOp::Atomic(_) => (returns_old, true),
    };

    let mut operands = instruction.operands.clone().into_iter();
    let mut take_operand_if = |is_present: bool| is_present.then(|| operands.next()).flatten();
    let (result, vector_operand, data, addressing_mode);
    if prefix == "buffer" {
        let registers = take_operand_if(has_result || has_data);
        (result, data) = (
            registers.filter(|_| has_result),
            [registers.filter(|_| has_data), None],
        );
        vector_operand = take_operand_if(true);
        instruction.take_modifier("offen");
        addressing_mode = AddressingMode::Buffer(
            take_operand_if(true)
                .ok_or("missing SRD operand")?
                .to_sgpr()?,
        );
    } else {
        (result, vector_operand) = (take_operand_if(has_result), take_operand_if(true));
        data = [take_operand_if(has_data), take_operand_if(prefix == "ds")];
        addressing_mode = match prefix {
            "global" => AddressingMode::Direct(AddressSpace::Global),
            "scratch" => AddressingMode::Direct(AddressSpace::Scratch),
            "ds" => AddressingMode::Direct(AddressSpace::Lds),
            "flat" => AddressingMode::Flat,
            _ => return reject_opcode(),
        };
    }
    let scalar_offset = scalar::Source::new(
        &take_operand_if(true).unwrap_or(Operand::new(OperandKind::Null, 1)),
        "32",
    )?;
    let mut take_offset = |name| instruction.take_integer(name).unwrap_or(0);
    let offsets = match two_address_stride {
        Some(stride) => ["offset0", "offset1"]
            .map(|name| take_offset(name) * stride * bytes_per_lane as i64)
            .into(),
        None => vec![take_offset("offset")],
    };
    let result_words = (bytes_per_lane * offsets.len()).div_ceil(4);
    let memory_instruction = MemoryInstruction {
        address: AddressOperands {
            addressing_mode,
            vector_address: vector_operand
                .and_then(|operand| Some((operand.to_vgpr().ok()?, operand.register_count == 2))),
            scalar_offset,
        },
        offsets,
        op,
        bytes_per_lane,
        sign_extends,
        d16_shift,
        data_registers: data.iter().flatten().flat_map(Operand::registers).collect(),
        result_registers: result.map_or(0..0, |operand| {
            operand.registers().start..operand.registers().start + result_words
        }),
    };
    box_handler(move |context| memory_instruction.execute(context))
}
