//! Lowering of float tensors that are indexed by head, or by page and head: scales, sinks and ALiBi slopes.

use crate::abi::{hiptile_prefill_factors as PerHeadTensor, hiptile_strided4};
use crate::{Error, Result, Scale, Stream, View};

/// Lowers the scales of a KV cache, broadcast to `lengths`, which is [pages, KV heads].
pub fn lower_per_page(
    name: &'static str,
    view: View<'_>,
    lengths: [u32; 2],
    stream: &Stream,
) -> Result<PerHeadTensor> {
    let lengths @ [page_count, kv_head_count] = lengths.map(i64::from);
    let expected_shapes = format!(
        "one value, [{kv_head_count}] for the KV heads or [{page_count}, {kv_head_count}] for the pages"
    );
    lower_per_head(name, view, lengths, &expected_shapes, stream)
}

/// Lowers a tensor that broadcasts to `lengths`. `expected_shapes` completes the shape error.
pub fn lower_per_head(
    name: &'static str,
    view: View<'_>,
    lengths: [i64; 2],
    expected_shapes: &str,
    stream: &Stream,
) -> Result<PerHeadTensor> {
    view.check_stream(name, stream)?;
    let format = view
        .dtype()
        .to_abi_format()
        .filter(|_| !view.dtype().is_fp8());
    let format =
        format.ok_or_else(|| view.make_dtype_error(name, "it must be f32, bf16 or f16"))?;
    let broadcast = view.map_within_elements(|layout| layout.broadcast(&lengths));
    let broadcast = broadcast
        .map_err(|_| view.make_shape_error(name, format!("it must be {expected_shapes}")))?;
    let hiptile_strided4 {
        origin,
        strides: [page_stride, head_stride, ..],
        ..
    } = broadcast.make_strided4();
    // A cache with 0 pages has no scale to read.
    let address = if broadcast.descriptor().is_empty() {
        0
    } else {
        origin
    };
    Ok(PerHeadTensor {
        address,
        page_stride,
        head_stride,
        format,
        unused: 0,
    })
}

/// Lowers a scale to a scalar and a tensor. The unused one is 1 or has address 0, respectively.
pub fn lower_scale(
    name: &'static str,
    scale: &Option<Scale<'_>>,
    lower_tensor: impl FnOnce(View<'_>) -> Result<PerHeadTensor>,
) -> Result<(f32, PerHeadTensor)> {
    Ok(match scale {
        None => (1.0, PerHeadTensor::default()),
        Some(Scale::Value(value)) => (check_finite(name, *value)?, PerHeadTensor::default()),
        Some(Scale::Tensor(view)) => {
            let lowered = lower_tensor(collapse_broadcast_dims(*view)?);
            // A shape error reports the caller's lengths, not the collapsed ones.
            let restore_lengths = |error| match error {
                Error::Shape { name, expected, .. } => view.make_shape_error(name, expected),
                other => other,
            };
            (1.0, lowered.map_err(restore_lengths)?)
        }
    })
}

/// Removes the leading dimensions of stride 0 and gives the other dimensions of stride 0 length 1,
/// so that they broadcast to any length.
fn collapse_broadcast_dims(view: View<'_>) -> Result<View<'_>> {
    if view.descriptor().is_empty() || !view.descriptor().strides().contains(&0) {
        return Ok(view);
    }
    view.map_within_elements(|mut layout| {
        while layout.strides().first() == Some(&0) {
            layout = layout.select(0, 0)?;
        }
        for dim in 0..layout.rank() {
            if layout.strides()[dim] == 0 {
                layout = layout.slice(dim, 0, 1)?;
            }
        }
        Ok(layout)
    })
}

pub fn check_finite(name: &'static str, value: f32) -> Result<f32> {
    if value.is_finite() {
        return Ok(value);
    }
    Err(Error::Argument {
        name,
        value: value.to_string(),
        expected: "it must be finite".into(),
    })
}
