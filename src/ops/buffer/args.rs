//! Validates the three views, and partitions the tiles into contiguous segments.

use super::Addressing;
use crate::abi::{hiptile_buffer_args as BufferArgs, hiptile_buffer_dim as Dim, hiptile_divisor64};
use crate::descriptor::{MAX_RANK, MagicDivisor64};
use crate::{DType, Result, View};

/// The size of one GPU lane's copy.
const GPU_SEGMENT_BYTES: usize = 16;
/// The size of one CPU `memcpy`.
const CPU_SEGMENT_BYTES: usize = 1 << 16;

/// Returns the kernel arguments, or `None` if `tiles` is empty.
pub(super) fn make_args(
    tensor: View<'_>,
    tile_origins: View<'_>,
    tiles: View<'_>,
    addressing: Addressing,
) -> Result<Option<BufferArgs>> {
    validate_views(tensor, tile_origins, tiles)?;
    if tiles.descriptor().is_empty() {
        return Ok(None);
    }
    let element_bytes = tensor.dtype().bytes();
    let (rank, tile_rank) = (tensor.lengths().len(), tiles.lengths().len() - 1);
    let (row_length, row_stride) = collect_trailing_dims(tiles, tile_rank)[0];
    let is_contiguous =
        [row_stride, collect_trailing_dims(tensor, rank)[0].1] == [element_bytes as i64; 2];
    let segment_length = match tensor.device().is_cpu() {
        _ if !is_contiguous => 1,
        true => CPU_SEGMENT_BYTES / element_bytes,
        false => GPU_SEGMENT_BYTES / element_bytes,
    };

    let (mut dims, mut segments_per_tile) = ([Dim::default(); MAX_RANK], 1);
    let dim_pairs = collect_trailing_dims(tensor, rank)
        .into_iter()
        .zip(collect_trailing_dims(tiles, tile_rank));
    for (dim, ((length, stride), (tile_length, tile_stride))) in dim_pairs.enumerate() {
        let segment_count = tile_length.div_ceil(if dim == 0 { segment_length as u64 } else { 1 });
        dims[dim] = Dim {
            length,
            stride,
            tile_stride,
            runs: make_divisor(segment_count),
        };
        segments_per_tile *= segment_count;
    }

    let span = tensor.span();
    let end = match addressing {
        Addressing::Windows => span.end,
        Addressing::OneSrd { max_bytes } => {
            let range = tensor
                .descriptor()
                .srd_range(element_bytes)
                .bytes
                .min(max_bytes);
            // AMD would load half of an 8-byte element that straddles the end.
            span.start + u64::from(range - range % element_bytes as u32)
        }
    };
    let (lowered_origins, lowered_tiles) = (tile_origins.make_strided4(), tiles.make_strided4());
    let [origin_tile_stride, coordinate_stride, ..] = lowered_origins.strides;
    Ok(Some(BufferArgs {
        origin: tensor.make_strided4().origin,
        begin: span.start,
        end,
        tiles: lowered_tiles.origin,
        tile_step: lowered_tiles.strides[0],
        corners: lowered_origins.compute_address([0, rank.saturating_sub(1) as u32]),
        corner_step: origin_tile_stride,
        corner_stride: -coordinate_stride,
        row_length,
        run_count: segments_per_tile * tiles.lengths()[0] as u64,
        tile_runs: make_divisor(segments_per_tile),
        dims,
        rank: rank as u32,
        run_length: segment_length as u32,
        element_bytes: element_bytes as u32,
        corner_bytes: tile_origins.dtype().bytes() as u32,
        one_srd: (addressing != Addressing::Windows).into(),
        threads: 0,
    }))
}

fn validate_views(tensor: View<'_>, tile_origins: View<'_>, tiles: View<'_>) -> Result<()> {
    tile_origins.check_stream("tile_origins", tensor.stream())?;
    tiles.check_stream("tiles", tensor.stream())?;
    tiles.check_dtype("tiles", tensor.dtype())?;
    if !matches!(tile_origins.dtype(), DType::I32 | DType::I64) {
        return Err(tile_origins.make_dtype_error("tile_origins", "it must be i32 or i64"));
    }
    let rank = tensor.lengths().len();
    match tiles.lengths() {
        [tile_count, tile_lengths @ ..] if tile_lengths.len() <= rank => {
            tile_origins.check_lengths("tile_origins", &[*tile_count, rank as i64])
        }
        _ => {
            let expected = format!("it must be [tiles, ...] with up to {rank} more dimensions");
            Err(tiles.make_shape_error("tiles", expected))
        }
    }
}

/// The length and byte stride of the last `dim_count` dimensions, innermost first, padded with `(1, 0)`.
fn collect_trailing_dims(view: View<'_>, dim_count: usize) -> [(u64, i64); MAX_RANK] {
    let mut dims = [(1, 0); MAX_RANK];
    let sizes = view.lengths().iter().zip(view.descriptor().strides()).rev();
    for (dim, (&length, &stride)) in dims.iter_mut().zip(sizes.take(dim_count)) {
        // The product can overflow only in a dimension of length 1 or an empty view, where it is unused.
        *dim = (
            length as u64,
            stride.wrapping_mul(view.dtype().bytes() as i64),
        );
    }
    dims
}

fn make_divisor(count: u64) -> hiptile_divisor64 {
    MagicDivisor64::new(count)
        .expect("the tiles are not empty")
        .into()
}
