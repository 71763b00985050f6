//! The CPU kernel of `buffer_load` and `buffer_store`.

use std::ops::Range;
use std::ptr;

use super::Direction;
use crate::Result;
use crate::abi::hiptile_buffer_args as BufferArgs;
use crate::cpu::threads;

const ELEMENTS_PER_JOB: u64 = 1 << 14;
/// The cost of locating one segment, in copied elements.
const MIN_SEGMENT_COST: u64 = 64;

/// A contiguous range of a tile's elements. `valid_range` is the part inside the tensor.
struct Segment {
    /// The address of the first element. It may have wrapped if that element is out of bounds.
    tensor_address: u64,
    tile_address: u64,
    length: u64,
    valid_range: Range<u64>,
}

/// # Safety
/// `args` must come from `make_args` for host views, and the destination of `direction` must be exclusive.
pub(super) unsafe fn copy_tiles(direction: Direction, args: &BufferArgs) -> Result<()> {
    let element_bytes = u64::from(args.element_bytes);
    let to_pointer = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    let copy_segment = |index: usize| {
        // SAFETY: `args` describes host views, and `index` is below `args.run_count`.
        let Segment {
            tensor_address,
            tile_address,
            length,
            valid_range,
        } = unsafe { locate_segment(args, index as u64) };
        let (byte_offset, byte_count) = (
            valid_range.start * element_bytes,
            ((valid_range.end - valid_range.start) * element_bytes) as usize,
        );
        let (tensor, tile) = (
            to_pointer(tensor_address.wrapping_add(byte_offset)),
            to_pointer(tile_address + byte_offset),
        );
        // SAFETY: the segment is inside `tiles` and its `valid_range` inside the tensor, which are disjoint
        // because one is exclusive. Loads write disjoint segments, and stores run on one thread.
        unsafe {
            if direction == Direction::Store {
                return tile.copy_to_nonoverlapping(tensor, byte_count);
            }
            if valid_range != (0..length) {
                to_pointer(tile_address).write_bytes(0, (length * element_bytes) as usize);
            }
            tensor.copy_to_nonoverlapping(tile, byte_count);
        }
    };
    let (segment_count, segment_length) =
        (args.run_count, args.row_length.min(args.run_length.into()));
    let thread_count = match direction {
        Direction::Load => threads::choose_streaming_thread_count(
            segment_count.saturating_mul(segment_length.max(MIN_SEGMENT_COST)),
        ),
        // Tiles may overlap.
        Direction::Store => 1,
    };
    let segments_per_job = ELEMENTS_PER_JOB.div_ceil(segment_length) as usize;
    threads::parallel_for(
        thread_count,
        (segment_count as usize).div_ceil(segments_per_job),
        |job_index| {
            (0..segment_count as usize)
                .skip(job_index * segments_per_job)
                .take(segments_per_job)
                .for_each(copy_segment);
            Ok(())
        },
    )
}

/// # Safety
/// `args` must come from `make_args` for host views, and `index` must be below `args.run_count`.
unsafe fn locate_segment(args: &BufferArgs, index: u64) -> Segment {
    let (tile, mut remaining_index) = (
        index / args.tile_runs.divisor,
        index % args.tile_runs.divisor,
    );
    let read_tile_origin = |dim: usize| {
        let offset = tile as i64 * args.corner_step + dim as i64 * args.corner_stride;
        let pointer =
            ptr::with_exposed_provenance::<u8>(args.corners.wrapping_add_signed(offset) as usize);
        // SAFETY: `pointer` is read only if `dim < rank`, and is then an element of `tile_origins`.
        unsafe {
            match args.corner_bytes {
                _ if dim >= args.rank as usize => 0,
                4 => i128::from(*pointer.cast::<i32>()),
                _ => i128::from(*pointer.cast::<i64>()),
            }
        }
    };
    let tile_address = args.tiles.wrapping_add_signed(tile as i64 * args.tile_step);
    let mut segment = Segment {
        tensor_address: args.origin,
        tile_address,
        length: 0,
        valid_range: 0..0,
    };
    for (dim, dim_info) in args.dims[..args.rank.max(1) as usize].iter().enumerate() {
        let coordinate_stride = if dim == 0 { args.run_length.into() } else { 1 };
        let tile_coordinate = remaining_index % dim_info.runs.divisor * coordinate_stride;
        remaining_index /= dim_info.runs.divisor;
        let coordinate = read_tile_origin(dim) + i128::from(tile_coordinate);
        if dim == 0 {
            segment.length = coordinate_stride.min(args.row_length - tile_coordinate);
            let clamp_to_segment = |bound: u64| {
                (i128::from(bound) - coordinate).clamp(0, segment.length.into()) as u64
            };
            segment.valid_range = clamp_to_segment(0)..clamp_to_segment(dim_info.length);
        } else if !(0..dim_info.length.into()).contains(&coordinate) {
            segment.valid_range = 0..0;
        }
        segment.tensor_address = segment
            .tensor_address
            .wrapping_add_signed((coordinate as i64).wrapping_mul(dim_info.stride));
        segment.tile_address = segment
            .tile_address
            .wrapping_add_signed(tile_coordinate as i64 * dim_info.tile_stride);
    }
    let element_bytes = u64::from(args.element_bytes);
    let first_valid_address = segment
        .tensor_address
        .wrapping_add(segment.valid_range.start * element_bytes);
    let in_range_count = args.end.saturating_sub(first_valid_address) / element_bytes;
    segment.valid_range.end = segment
        .valid_range
        .end
        .min(segment.valid_range.start.saturating_add(in_range_count));
    segment
}
