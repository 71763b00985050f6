//! The vector ALU's integer opcodes.
//!
//! `vector_decode` supplies the implicit sources: the lane ID for `mbcnt`, and the truth table for
//! `bitop3`. The `clamp` modifier selects the row `NAME_clamp`. A packed opcode such as
//! `v_pk_add_u16` applies the row of the base opcode to each half.

use super::lane_types::OpcodeTable;
use super::scalar_table::{encode_bit_index, extend_low_bits};

fn zext24(value: u32) -> u64 {
    (value & 0xFF_FFFF).into()
}

fn sext24(value: i32) -> i64 {
    (value << 8 >> 8).into()
}

fn concat_words(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn add_with_carry(a: u32, b: u32, carry: bool) -> (u32, bool) {
    let exact = u64::from(a) + u64::from(b) + u64::from(carry);
    (exact as u32, exact >> 32 != 0)
}

fn subtract_with_borrow(a: u32, b: u32, borrow: bool) -> (u32, bool) {
    let exact = i64::from(a) - i64::from(b) - i64::from(borrow);
    (exact as u32, exact < 0)
}

fn median<T: Ord + Copy>(a: T, b: T, c: T) -> T {
    a.min(b).max(a.max(b).min(c))
}

#[inline(always)]
fn permute_bytes(high: u32, low: u32, selectors: u32) -> u32 {
    let select_byte = |shift: u32| {
        let selector = selectors >> shift & 0xFF;
        // Selectors 8 to 11 replicate the sign bit of bytes 1, 3, 5 and 7.
        let index = if selector < 8 {
            selector
        } else {
            (selector & 3) * 2 + 1
        };
        let selected_byte = (if index < 4 { low } else { high }) >> (index % 4 * 8) & 0xFF;
        let value = if selector < 8 {
            selected_byte
        } else if selector < 12 {
            (selected_byte >> 7) * 0xFF
        } else {
            u32::from(selector > 12) * 0xFF
        };
        value << shift
    };
    select_byte(0) | select_byte(8) | select_byte(16) | select_byte(24)
}

#[inline(always)]
fn apply_truth_table(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let broadcast_entry = |index: u32| (table >> index & 1).wrapping_neg();
    let select_bits =
        |selector: u32, if_clear: u32, if_set: u32| !selector & if_clear | selector & if_set;
    let select_by_c = |index| select_bits(c, broadcast_entry(index), broadcast_entry(index + 1));
    select_bits(
        a,
        select_bits(b, select_by_c(0), select_by_c(2)),
        select_bits(b, select_by_c(4), select_by_c(6)),
    )
}

/// Counts the set bits of `mask` for the lanes below `lane`. Bit 0 of `mask` is `first_lane`.
fn count_lanes_below(mask: u32, lane: u32, first_lane: u32) -> u32 {
    (mask & (((1u64 << lane) - 1) >> first_lane) as u32).count_ones()
}

#[rustfmt::skip]
pub fn add_opcodes(t: &mut OpcodeTable) {
    t.add("mov_b32 accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32", |a: u32| a);
    t.add("mov_b64", |a: u64| a);
    t.add("mov_b16", |a: u16| a);
    t.add("cndmask_b32", |a: u32, b: u32, condition: bool| if condition { b } else { a });
    t.add("cndmask_b16", |a: u16, b: u16, condition: bool| if condition { b } else { a });

    t.add("add_u32 add_i32", u32::wrapping_add);
    t.add("sub_u32 sub_i32", u32::wrapping_sub);
    t.add("subrev_u32", |a: u32, b: u32| b.wrapping_sub(a));
    t.add("add_u32_clamp", u32::saturating_add);
    t.add("sub_u32_clamp", u32::saturating_sub);
    t.add("subrev_u32_clamp", |a: u32, b: u32| b.saturating_sub(a));
    t.add("add_i32_clamp", i32::saturating_add);
    t.add("sub_i32_clamp", i32::saturating_sub);
    t.add("add_co_u32", |a: u32, b: u32| add_with_carry(a, b, false));
    t.add("sub_co_u32", |a: u32, b: u32| subtract_with_borrow(a, b, false));
    t.add("subrev_co_u32", |a: u32, b: u32| subtract_with_borrow(b, a, false));
    t.add("addc_co_u32 add_co_ci_u32", add_with_carry);
    t.add("subb_co_u32 sub_co_ci_u32", subtract_with_borrow);
    t.add("subbrev_co_u32 subrev_co_ci_u32", |a: u32, b: u32, c: bool| subtract_with_borrow(b, a, c));
    t.add("add3_u32", |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_add(c));
    t.add("xad_u32", |a: u32, b: u32, c: u32| (a ^ b).wrapping_add(c));
    t.add("sad_u32", |a: u32, b: u32, c: u32| a.abs_diff(b).wrapping_add(c));
    t.add("lshl_add_u32", |a: u32, b: u32, c: u32| a.wrapping_shl(b).wrapping_add(c));
    t.add("add_lshl_u32", |a: u32, b: u32, c: u32| a.wrapping_add(b).wrapping_shl(c));
    t.add("lshl_add_u64", |a: u64, b: u32, c: u64| (a << (b & 7)).wrapping_add(c));

    t.add("mul_lo_u32", u32::wrapping_mul);
    t.add("mul_hi_u32", |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32);
    t.add("mul_hi_i32", |a: i32, b: i32| ((i64::from(a) * i64::from(b)) >> 32) as i32);
    t.add("mul_u32_u24", |a: u32, b: u32| (zext24(a) * zext24(b)) as u32);
    t.add("mul_i32_i24", |a: i32, b: i32| (sext24(a) * sext24(b)) as i32);
    t.add("mul_hi_u32_u24", |a: u32, b: u32| ((zext24(a) * zext24(b)) >> 32) as u32);
    t.add("mul_hi_i32_i24", |a: i32, b: i32| ((sext24(a) * sext24(b)) >> 32) as i32);
    t.add("mad_u32_u24", |a: u32, b: u32, c: u32| ((zext24(a) * zext24(b)) as u32).wrapping_add(c));
    t.add("mad_i32_i24", |a: i32, b: i32, c: i32| ((sext24(a) * sext24(b)) as i32).wrapping_add(c));
    t.add("mad_u32_u16", |a: u16, b: u16, c: u32| (u32::from(a) * u32::from(b)).wrapping_add(c));
    t.add("mad_i32_i16", |a: i16, b: i16, c: i32| (i32::from(a) * i32::from(b)).wrapping_add(c));
    t.add("mad_u64_u32 mad_co_u64_u32", |a: u32, b: u32, c: u64| (u64::from(a) * u64::from(b)).overflowing_add(c));
    t.add("mad_i64_i32 mad_co_i64_i32", |a: i32, b: i32, c: i64| {
        let exact = i128::from(a) * i128::from(b) + i128::from(c);
        (exact as i64, exact < 0)
    });

    t.add("min_u32", u32::min);
    t.add("max_u32", u32::max);
    t.add("min_i32", i32::min);
    t.add("max_i32", i32::max);
    t.add("min3_u32", |a: u32, b: u32, c: u32| a.min(b).min(c));
    t.add("max3_u32", |a: u32, b: u32, c: u32| a.max(b).max(c));
    t.add("min3_i32", |a: i32, b: i32, c: i32| a.min(b).min(c));
    t.add("max3_i32", |a: i32, b: i32, c: i32| a.max(b).max(c));
    t.add("minmax_u32", |a: u32, b: u32, c: u32| a.min(b).max(c));
    t.add("maxmin_u32", |a: u32, b: u32, c: u32| a.max(b).min(c));
    t.add("minmax_i32", |a: i32, b: i32, c: i32| a.min(b).max(c));
    t.add("maxmin_i32", |a: i32, b: i32, c: i32| a.max(b).min(c));
    t.add("med3_u32", median::<u32>);
    t.add("med3_i32", median::<i32>);

    t.add("not_b32", |a: u32| !a);
    t.add("and_b32", |a: u32, b: u32| a & b);
    t.add("or_b32", |a: u32, b: u32| a | b);
    t.add("xor_b32", |a: u32, b: u32| a ^ b);
    t.add("xnor_b32", |a: u32, b: u32| !(a ^ b));
    t.add("or3_b32", |a: u32, b: u32, c: u32| a | b | c);
    t.add("xor3_b32", |a: u32, b: u32, c: u32| a ^ b ^ c);
    t.add("and_or_b32", |a: u32, b: u32, c: u32| a & b | c);
    t.add("lshl_or_b32", |a: u32, b: u32, c: u32| a.wrapping_shl(b) | c);
    t.add("bfi_b32", |mask: u32, b: u32, c: u32| mask & b | !mask & c);
    t.add("bitop3_b32", apply_truth_table);

    t.add("lshlrev_b32", |shift: u32, a: u32| a.wrapping_shl(shift));
    t.add("lshrrev_b32", |shift: u32, a: u32| a.wrapping_shr(shift));
    t.add("ashrrev_i32", |shift: u32, a: i32| a.wrapping_shr(shift));
    t.add("lshlrev_b64", |shift: u32, a: u64| a.wrapping_shl(shift));
    t.add("lshrrev_b64", |shift: u32, a: u64| a.wrapping_shr(shift));
    t.add("ashrrev_i64", |shift: u32, a: i64| a.wrapping_shr(shift));
    t.add("bfe_u32", |a: u32, offset: u32, width: u32| a.wrapping_shr(offset) & (1u32.wrapping_shl(width) - 1));
    t.add("bfe_i32", |a: i32, offset: u32, width: u32| extend_low_bits(a.wrapping_shr(offset).into(), (width & 31).into(), true) as i32);
    t.add("bfm_b32", |width: u32, offset: u32| (1u32.wrapping_shl(width) - 1).wrapping_shl(offset));
    t.add("alignbit_b32", |a: u32, b: u32, shift: u32| (concat_words(a, b) >> (shift & 31)) as u32);
    t.add("alignbyte_b32", |a: u32, b: u32, shift: u32| (concat_words(a, b) >> (8 * (shift & 3))) as u32);
    t.add("perm_b32", permute_bytes);
    t.add("bfrev_b32", u32::reverse_bits);
    t.add("bcnt_u32_b32", |a: u32, b: u32| a.count_ones().wrapping_add(b));
    t.add("ffbh_u32 clz_i32_u32", |a: u32| encode_bit_index(a.leading_zeros(), 32));
    t.add("ffbl_b32 ctz_i32_b32", |a: u32| encode_bit_index(a.trailing_zeros(), 32));
    t.add("ffbh_i32 cls_i32", |a: i32| encode_bit_index((a ^ a >> 31).leading_zeros(), 32));
    t.add("mbcnt_lo_u32_b32", |mask: u32, b: u32, lane: u32| count_lanes_below(mask, lane, 0).wrapping_add(b));
    t.add("mbcnt_hi_u32_b32", |mask: u32, b: u32, lane: u32| count_lanes_below(mask, lane, 32).wrapping_add(b));

    t.add("add_u16 add_i16", u16::wrapping_add);
    t.add("sub_u16 sub_i16", u16::wrapping_sub);
    t.add("subrev_u16", |a: u16, b: u16| b.wrapping_sub(a));
    t.add("add_u16_clamp", u16::saturating_add);
    t.add("sub_u16_clamp", u16::saturating_sub);
    t.add("add_i16_clamp", i16::saturating_add);
    t.add("sub_i16_clamp", i16::saturating_sub);
    t.add("mul_lo_u16", u16::wrapping_mul);
    t.add("mad_u16 mad_i16 mad_legacy_u16", |a: u16, b: u16, c: u16| a.wrapping_mul(b).wrapping_add(c));
    t.add("min_u16", u16::min);
    t.add("max_u16", u16::max);
    t.add("min_i16", i16::min);
    t.add("max_i16", i16::max);
    t.add("med3_i16", median::<i16>);
    t.add("not_b16", |a: u16| !a);
    t.add("and_b16", |a: u16, b: u16| a & b);
    t.add("or_b16", |a: u16, b: u16| a | b);
    t.add("xor_b16", |a: u16, b: u16| a ^ b);
    t.add("bitop3_b16", |a: u16, b: u16, c: u16, table: u32| apply_truth_table(a.into(), b.into(), c.into(), table) as u16);
    t.add("lshlrev_b16", |shift: u16, a: u16| a << (shift & 15));
    t.add("lshrrev_b16", |shift: u16, a: u16| a >> (shift & 15));
    t.add("ashrrev_i16", |shift: u16, a: i16| a >> (shift & 15));
    t.add("cvt_u32_u16", |a: u16| u32::from(a));
    t.add("cvt_i32_i16", |a: i16| i32::from(a));
    t.add("cvt_pk_u16_u32", |a: u32, b: u32| a.min(0xFFFF) | b.min(0xFFFF) << 16);
}
