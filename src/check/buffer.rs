//! Checks of `buffer_load` and `buffer_store` against a scalar loop over coordinates.

use fastrand::Rng;

use super::LARGE_POOL_PAGE_COUNT;
use super::{Check, DeviceClass, Outcome};
use crate::descriptor::DynDescriptor;
use crate::device::{Buffer, Stream};
use crate::{Addressing, DType, Result, Tensor, buffer_load, buffer_store};

const PAGE_BYTES: usize = 1024;
/// The pages that the pool's span covers when it is truncated to 32 bits.
const WRAPPED_PAGE_COUNT: usize = 12_631;
/// Pages on both sides of each offset at which a 32-bit addressing scheme fails.
const BOUNDARY_PAGES: [usize; 12] = [
    0,
    WRAPPED_PAGE_COUNT - 1,
    WRAPPED_PAGE_COUNT,
    16_435,
    (1 << 21) - 1,
    1 << 21,
    (1 << 22) - 1,
    1 << 22,
    (1 << 22) + 1,
    (1 << 23) - 1,
    1 << 23,
    LARGE_POOL_PAGE_COUNT - 1,
];

pub(super) fn list_checks(device_class: DeviceClass, seed: u64) -> Vec<Check> {
    let wrapped_bytes = (LARGE_POOL_PAGE_COUNT * 8 * 64) as u32 * 2;
    let addressing_modes = [
        (
            "wrapped-range",
            Addressing::OneSrd {
                max_bytes: wrapped_bytes,
            },
            WRAPPED_PAGE_COUNT * PAGE_BYTES,
        ),
        // The last element below 4 GiB would end one byte past the maximum `num_records`.
        (
            "clamped-range",
            Addressing::OneSrd {
                max_bytes: u32::MAX,
            },
            (1 << 32) - 2,
        ),
        (
            "windows",
            Addressing::Windows,
            LARGE_POOL_PAGE_COUNT * PAGE_BYTES,
        ),
    ];
    let pool_checks = addressing_modes.map(|(name, addressing, reachable_bytes)| {
        Check::new(format!("buffer/large-pool-{name}"), move |stream| {
            check_large_pool(stream, addressing, reachable_bytes)
        })
    });
    let view_count = device_class.select_size(1000, 150);
    let random_check = Check::new("buffer/random-views", move |stream| {
        for seed in (0..view_count).map(|index| seed.wrapping_add(index)) {
            if let Some(failure) = check_random_view(stream, &mut Rng::with_seed(seed))? {
                return Ok(Outcome::Failed(format!("seed {seed}: {failure}")));
            }
        }
        Ok(Outcome::Passed(format!("{view_count} views, exact")))
    });
    pool_checks.into_iter().chain([random_check]).collect()
}

/// Loads, then stores, pages of the 8.6 GB pool. Exactly the first `reachable_bytes` must be accessed.
fn check_large_pool(
    stream: &Stream,
    addressing: Addressing,
    reachable_bytes: usize,
) -> Result<Outcome> {
    let layout = DynDescriptor::packed(&[LARGE_POOL_PAGE_COUNT as i64, 8, 64])?;
    let mut pool = Buffer::new(stream, LARGE_POOL_PAGE_COUNT * PAGE_BYTES)?;
    // With `head_count` 8 a wave stays in one SRD window; with 1 it spans several.
    for head_count in [8, 1] {
        let tile_bytes = head_count * PAGE_BYTES / 8;
        let tile_layout =
            DynDescriptor::packed(&[BOUNDARY_PAGES.len() as i64, head_count as i64, 64])?;
        let origins = BOUNDARY_PAGES.map(|page| [page as i32, 8 - head_count as i32, 0]);
        let origins = Tensor::from_slice(
            stream,
            origins.as_flattened(),
            &[BOUNDARY_PAGES.len() as i64, 3],
        )?;
        let starts = BOUNDARY_PAGES.map(|page| (page + 1) * PAGE_BYTES - tile_bytes);
        let byte_offsets: Vec<usize> = starts
            .iter()
            .flat_map(|&start| start..start + tile_bytes)
            .collect();
        let make_bytes = |shift: usize| {
            byte_offsets
                .iter()
                .map(|offset| 1 + ((offset + shift) % 251) as u8)
                .collect::<Vec<_>>()
        };
        let (old_bytes, new_bytes) = (make_bytes(0), make_bytes(100));
        let select_by_srd_range = |in_range: &[u8], out_of_range: &[u8]| -> Vec<u8> {
            (0..byte_offsets.len())
                .map(|i| {
                    if byte_offsets[i] < reachable_bytes {
                        in_range[i]
                    } else {
                        out_of_range[i]
                    }
                })
                .collect()
        };
        for (start, tile) in starts.into_iter().zip(old_bytes.chunks(tile_bytes)) {
            pool.write(start, tile)?;
        }

        let mut tiles = upload_bytes(stream, &new_bytes)?;
        let tensor = pool.view(DType::BF16, layout)?;
        buffer_load(
            tensor,
            origins.view(),
            &mut tiles.view_mut(DType::BF16, tile_layout)?,
            addressing,
        )?;
        let loaded = download_bytes(&tiles, 0, tiles.len())?;

        tiles.write(0, &new_bytes)?;
        let tensor = &mut pool.view_mut(DType::BF16, layout)?;
        buffer_store(
            tensor,
            origins.view(),
            tiles.view(DType::BF16, tile_layout)?,
            addressing,
        )?;
        let stored = starts
            .into_iter()
            .map(|start| download_bytes(&pool, start, tile_bytes));
        let stored = stored.collect::<Result<Vec<_>>>()?.concat();

        let results = [
            (
                "load",
                loaded,
                select_by_srd_range(&old_bytes, &vec![0; old_bytes.len()]),
            ),
            ("store", stored, select_by_srd_range(&new_bytes, &old_bytes)),
        ];
        for (operation, actual, expected) in results {
            if let Some(index) = find_mismatch(&actual, &expected) {
                let (page, byte) = (
                    byte_offsets[index] / PAGE_BYTES,
                    byte_offsets[index] % PAGE_BYTES,
                );
                let (actual, expected) = (actual[index], expected[index]);
                return Ok(Outcome::Failed(format!(
                    "{operation}: byte {byte} of page {page} is {actual}, expected {expected}"
                )));
            }
        }
    }
    Ok(Outcome::Passed(format!(
        "reaches {reachable_bytes} of {} bytes",
        pool.len()
    )))
}

/// Loads and stores random tiles of a random view, and compares every byte of both buffers.
fn check_random_view(stream: &Stream, rng: &mut Rng) -> Result<Option<String>> {
    let dtype = [DType::U8, DType::BF16, DType::I32, DType::F64][rng.usize(..4)];
    let (element_bytes, rank) = (
        dtype.bytes(),
        if rng.bool() {
            rng.usize(..=8)
        } else {
            rng.usize(1..=3)
        },
    );
    let lengths = sample_lengths(rng, rank);
    let tile_rank = rng.usize(..=rank.min(7)).max(rng.usize(..=rank.min(7)));
    let tile_lengths = [
        vec![rng.i64(..).rem_euclid(12)],
        sample_lengths(rng, tile_rank),
    ]
    .concat();
    let (mut layout, tensor_bytes) = sample_layout(rng, &lengths, element_bytes)?;
    let (tile_layout, initial_tile_bytes) = sample_layout(rng, &tile_lengths, element_bytes)?;
    let is_broadcast = rank > 0 && lengths[0] > 1 && rng.u8(..8) == 0;
    if is_broadcast {
        layout = layout.slice(0, 0, 1)?.broadcast(&lengths)?;
    }
    let max_bytes = rng.u32(..=layout.byte_span(element_bytes)? as u32 + 8);
    let (addressing, end_offset) = match rng.u8(..3) {
        0 => (
            Addressing::OneSrd { max_bytes },
            layout.lowest_offset() + i64::from(max_bytes) / element_bytes as i64,
        ),
        _ => (Addressing::Windows, i64::MAX),
    };

    let has_i32_origins = rng.bool();
    let origin_count = tile_lengths[0] as usize * rank;
    let origins: Vec<i64> = (0..origin_count)
        .map(|index| sample_origin(rng, lengths[index % rank]))
        .collect();
    let i32_origins: Vec<i32> = origins.iter().map(|&origin| origin as i32).collect();
    let (origins, origin_tensor) = match (has_i32_origins, [tile_lengths[0], rank as i64]) {
        (true, shape) => (
            i32_origins.iter().map(|&c| c.into()).collect(),
            Tensor::from_slice(stream, &i32_origins, &shape)?,
        ),
        (false, shape) => (
            origins.clone(),
            Tensor::from_slice(stream, &origins, &shape)?,
        ),
    };

    // A stored value depends only on its offset in the tensor, so overlapping tiles store the same value.
    let (mut loaded, mut to_store, mut stored) = (
        initial_tile_bytes.clone(),
        initial_tile_bytes.clone(),
        tensor_bytes.clone(),
    );
    for (linear_index, tile_offset) in tile_layout.offsets().enumerate() {
        let (mut quotient, mut index) = (linear_index as i64, vec![0; rank]);
        for (coordinate, &length) in index.iter_mut().rev().zip(tile_lengths[1..].iter().rev()) {
            (*coordinate, quotient) = (quotient % length, quotient / length);
        }
        for (coordinate, origin) in index.iter_mut().zip(&origins[quotient as usize * rank..]) {
            *coordinate = coordinate.saturating_add(*origin);
        }
        let tensor_offset = layout
            .offset_of(&index)
            .ok()
            .filter(|&offset| offset < end_offset);
        for byte in 0..element_bytes {
            let (tile_offset, tensor_offset) = (
                tile_offset as usize * element_bytes + byte,
                tensor_offset.map(|offset| offset as usize * element_bytes + byte),
            );
            loaded[tile_offset] = tensor_offset.map_or(0, |offset| tensor_bytes[offset]);
            if let Some(offset) = tensor_offset {
                (to_store[tile_offset], stored[offset]) =
                    (!tensor_bytes[offset], !tensor_bytes[offset]);
            }
        }
    }

    let (mut tensor, mut tiles) = (
        upload_bytes(stream, &tensor_bytes)?,
        upload_bytes(stream, &initial_tile_bytes)?,
    );
    let origin_view = origin_tensor.view();
    buffer_load(
        tensor.view(dtype, layout)?,
        origin_view,
        &mut tiles.view_mut(dtype, tile_layout)?,
        addressing,
    )?;
    let mut mismatch = find_mismatch(&download_bytes(&tiles, 0, tiles.len())?, &loaded)
        .map(|offset| ("load", offset));
    if mismatch.is_none() && !is_broadcast {
        tiles.write(0, &to_store)?;
        buffer_store(
            &mut tensor.view_mut(dtype, layout)?,
            origin_view,
            tiles.view(dtype, tile_layout)?,
            addressing,
        )?;
        mismatch = find_mismatch(&download_bytes(&tensor, 0, tensor.len())?, &stored)
            .map(|offset| ("store", offset));
    }
    Ok(mismatch.map(|(operation, offset)| {
        format!(
            "the {operation} is wrong at byte {offset}: {dtype} {layout:?}, \
             {tile_layout:?} at {origins:?}, {addressing:?}"
        )
    }))
}

/// Small lengths, occasionally 0. The last is larger, and often a multiple of the vector length.
fn sample_lengths(rng: &mut Rng, rank: usize) -> Vec<i64> {
    let sample_length = |dim| match rng.u8(..40) {
        0 => 0,
        1..20 if dim + 1 == rank => 16 * rng.i64(1..=2),
        _ if dim + 1 == rank => rng.i64(1..40),
        _ => rng.i64(1..=if rank > 3 { 2 } else { 6 }),
    };
    (0..rank).map(sample_length).collect()
}

/// A randomly permuted, strided, reversed and offset layout, and random bytes for its buffer.
fn sample_layout(
    rng: &mut Rng,
    lengths: &[i64],
    element_bytes: usize,
) -> Result<(DynDescriptor, Vec<u8>)> {
    let mut order: Vec<usize> = (0..lengths.len()).rev().collect();
    if rng.u8(..4) == 0 {
        rng.shuffle(&mut order);
    }
    let (mut strides, mut extent) = (vec![0; lengths.len()], 1);
    for dim in order {
        let step: i64 = [1, 1, 1, 1, 1, 1, -1, 2][rng.usize(..8)];
        strides[dim] = extent * step;
        extent *= lengths[dim].max(1) * step.abs();
    }
    let layout = DynDescriptor::strided(lengths, &strides)?;
    let margin = if rng.bool() {
        16 * rng.i64(0..2)
    } else {
        rng.i64(0..20)
    };
    let mut buffer_bytes =
        vec![0; (layout.element_space_size() + 2 * margin) as usize * element_bytes];
    rng.fill(&mut buffer_bytes);
    Ok((
        layout.with_offset(margin - layout.lowest_offset())?,
        buffer_bytes,
    ))
}

/// Usually in `0..length`; otherwise just out of bounds, or a value that wraps into bounds in 32 or 64 bits.
fn sample_origin(rng: &mut Rng, length: i64) -> i64 {
    match rng.u8(..24) {
        0 => [i64::MIN, i64::MAX, 1 << 32, 1 << 31, 1 << 62, -(1 << 61)][rng.usize(..6)],
        1..4 => rng.i64(-length - 1..=length + 1),
        4..8 => rng.i64(-1..=1) * 16 * i64::from(length >= 16),
        8..14 => 0,
        _ => rng.i64(0..length.max(1)),
    }
}

fn upload_bytes(stream: &Stream, bytes: &[u8]) -> Result<Buffer> {
    Ok(Tensor::from_slice(stream, bytes, &[bytes.len() as i64])?.into_buffer())
}

fn download_bytes(buffer: &Buffer, start: usize, byte_count: usize) -> Result<Vec<u8>> {
    buffer
        .view(
            DType::U8,
            DynDescriptor::packed(&[byte_count as i64])?.with_offset(start as i64)?,
        )?
        .to_vec()
}

fn find_mismatch(actual: &[u8], expected: &[u8]) -> Option<usize> {
    actual
        .iter()
        .zip(expected)
        .position(|(actual, expected)| actual != expected)
}
