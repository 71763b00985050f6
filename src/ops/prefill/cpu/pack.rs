//! Packs Q, K and V into the operand layouts of the GEMM microkernels.

use std::ptr::with_exposed_provenance;

use bytemuck::{Zeroable, cast_slice_mut};
use half::bf16;

use super::job::{Job, KvAddresses};
use super::panel::{
    MAX_HEAD_F32X8_COUNT, PackedKvBlock, RowBuffer, ValueColumn, compute_value_offset,
};
use crate::cpu::formats::{F32, FloatFormat, with_format};
use crate::cpu::head_layout::HeadLayout;
use crate::cpu::simd::{AMX_TILE_SIZE, F32x8Ops, Simd};

/// Packs the key or query at `address` into `row`. With AMX, pads it with zeros to a whole tile.
///
/// # Safety
/// As [`HeadLayout::read`].
#[inline(always)]
pub unsafe fn pack_row<S: Simd>(
    simd: S,
    layout: &HeadLayout,
    format: impl FloatFormat,
    address: u64,
    row: &mut RowBuffer,
    scratch: &mut RowBuffer,
) {
    // SAFETY: the caller guarantees that `address` starts a readable head with this layout.
    let vectors = unsafe { layout.read(format, address, scratch) };
    if !S::HAS_BF16_DOT {
        return format.upcast_row(simd.f32x8_ops(), vectors, row);
    }
    let row = cast_slice_mut::<_, [bf16; 8]>(row);
    for (words, &vector) in row.iter_mut().zip(vectors) {
        *words = format.to_bf16(simd.f32x8_ops(), vector);
    }
    if S::HAS_AMX && !vectors.len().is_multiple_of(AMX_TILE_SIZE / 4) {
        row[vectors.len()..][..AMX_TILE_SIZE / 4].fill(Zeroable::zeroed());
    }
}

/// Packs the first `key_count` keys and values at `addresses`, for one KV head.
///
/// # Safety
/// `job` must be valid, and contain these keys and `kv_head`.
pub unsafe fn pack_kv_block<S: Simd>(
    simd: S,
    job: &Job,
    kv_head: u32,
    (addresses, key_count): (&KvAddresses, usize),
    PackedKvBlock { keys, values }: &mut PackedKvBlock,
    scratch: &mut RowBuffer,
) {
    let (args, [k_layout, v_layout]) = (job.params.args, job.params.kv_layouts);
    let [get_k_address, get_v_address] =
        [(&args.k, 0), (&args.v, 1)].map(|(cache, operand_index)| {
            let offset = i64::from(kv_head) * cache.strides[2];
            move |key: usize| addresses.k_and_v[operand_index][key].wrapping_add_signed(offset)
        });
    let v_shape = [key_count, args.value_dim as usize / 8];
    simd.with_target_features(
        #[inline(always)]
        || {
            // SAFETY: the caller guarantees that the keys and the KV head are in bounds for both caches.
            unsafe {
                if v_layout.is_contiguous() {
                    with_format!(bf16_dot if S::HAS_BF16_DOT, any v_layout.dtype, format => pack_values(simd, format, v_shape, get_v_address, values));
                } else {
                    // Strided V is staged in `keys`, which is filled afterwards.
                    let rows = &mut keys[..key_count];
                    with_format!(bf16_dot if S::HAS_BF16_DOT, any v_layout.dtype, format => gather_rows(simd.f32x8_ops(), &v_layout, format, get_v_address, rows, scratch));
                    let get_address = |key: usize| rows[key].as_ptr().expose_provenance() as u64;
                    pack_values(simd, F32, v_shape, get_address, values);
                }
                with_format!(bf16_dot if S::HAS_BF16_DOT, any k_layout.dtype, format => {
                    for (key, row) in keys[..key_count].iter_mut().enumerate() {
                        pack_row(simd, &k_layout, format, get_k_address(key), row, scratch);
                    }
                });
            }
            if args.v_scale.page_stride != 0 {
                assert!(!S::HAS_BF16_DOT, "V with per-page scales needs f32 operands");
                for (key, &page) in addresses.pages[..key_count].iter().enumerate() {
                    // SAFETY: `page` and `kv_head` are in bounds for the cache, and so for `v_scale`.
                    let scale = unsafe { args.v_scale.read(page, kv_head) };
                    for column in &mut values[..v_shape[1]] {
                        column[key] = simd.f32x8_ops().mul_scalar(column[key], scale);
                    }
                }
            }
        },
    );
}

/// Upcasts strided heads into `rows`. Eight heads that start at consecutive elements, as in a
/// five-dimensional V cache, are loaded together and transposed.
///
/// # Safety
/// As [`HeadLayout::read`], for `get_address(key)` of each row.
#[inline(always)]
unsafe fn gather_rows<F: FloatFormat>(
    ops: impl F32x8Ops,
    layout: &HeadLayout,
    format: F,
    get_address: impl Fn(usize) -> u64,
    rows: &mut [RowBuffer],
    scratch: &mut RowBuffer,
) {
    let mut key = 0;
    while key < rows.len() {
        let first_address = get_address(key);
        let is_adjacent = |offset: usize| {
            get_address(key + offset) == first_address + (offset * size_of::<F::Element>()) as u64
        };
        // SAFETY: the caller guarantees that each address starts a readable head.
        unsafe {
            if key + 8 <= rows.len() && (1..8).all(is_adjacent) {
                layout.upcast_transposed(ops, format, first_address, &mut rows[key..key + 8]);
                key += 8;
            } else {
                format.upcast_row(
                    ops,
                    layout.read(format, first_address, scratch),
                    &mut rows[key],
                );
                key += 1;
            }
        }
    }
}

/// Packs `key_count` contiguous rows of V. Pads with zeros to a whole bf16 pair or AMX tile.
///
/// # Safety
/// For each key, `get_address(key)` must start `vector_count` readable vectors of `F::Element`.
#[inline(always)]
unsafe fn pack_values<S: Simd, F: FloatFormat>(
    simd: S,
    format: F,
    [key_count, vector_count]: [usize; 2],
    get_address: impl Fn(usize) -> u64,
    columns: &mut [ValueColumn; MAX_HEAD_F32X8_COUNT],
) {
    static ZEROS: RowBuffer = [[0.0; 8]; _];

    let (ops, vector_count) = (simd.f32x8_ops(), vector_count.min(MAX_HEAD_F32X8_COUNT));
    let get_value_row = |key: usize| -> &[[F::Element; 8]] {
        let base = if key < key_count {
            with_exposed_provenance(get_address(key) as usize)
        } else {
            ZEROS.as_ptr().cast()
        };
        // SAFETY: the caller guarantees that the V row is readable, and `ZEROS` is as long as any row.
        unsafe { std::slice::from_raw_parts(base, vector_count) }
    };
    if S::HAS_AMX {
        let words = columns.as_flattened_mut();
        for first_key in (0..key_count.next_multiple_of(2 * AMX_TILE_SIZE)).step_by(16) {
            let values: [_; 16] =
                std::array::from_fn(|key| get_value_row(first_key + key).as_ptr());
            for vector_index in 0..vector_count {
                let mut matrix = [[0.0; 8]; 8];
                for (word, pair) in matrix.iter_mut().zip(values.as_chunks::<2>().0) {
                    // SAFETY: `vector_index` is below `vector_count`, the length of each row.
                    *word = unsafe {
                        format.pack_bf16_pairs(
                            ops,
                            *pair[0].add(vector_index),
                            *pair[1].add(vector_index),
                        )
                    };
                }
                let words = &mut words
                    [(compute_value_offset::<S>(8 * vector_index) + first_key / 2) / 8..]
                    [..compute_value_offset::<S>(1)];
                for (column, row) in ops.transpose(matrix).into_iter().enumerate() {
                    words[compute_value_offset::<S>(column) / 8] = row;
                }
            }
        }
    } else if S::HAS_BF16_DOT {
        for word in 0..key_count.div_ceil(2) {
            let pairs = get_value_row(2 * word)
                .iter()
                .zip(get_value_row(2 * word + 1));
            for (column, (&first, &second)) in columns.iter_mut().zip(pairs) {
                column[word] = format.pack_bf16_pairs(ops, first, second);
            }
        }
    } else {
        for word in 0..key_count {
            for (column, &vector) in columns.iter_mut().zip(get_value_row(word)) {
                column[word] = format.upcast(ops, vector);
            }
        }
    }
}
