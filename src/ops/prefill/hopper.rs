//! Builds the TMA tensor maps of the Hopper kernels.

use super::features::Features;
use crate::abi::{
    HIPTILE_PREFILL_LONGEST_RUN as MAX_KEYS_PER_TMA_LOAD,
    HIPTILE_PREFILL_SHORTEST_RUN as MIN_KEYS_PER_TMA_LOAD, hiptile_prefill_args as PrefillArgs,
    hiptile_prefill_hopper_args as HopperArgs, hiptile_strided4,
};
use crate::device::TensorMapDescriptor;
use crate::{Device, Result};

const ELEMENT_BYTES: i64 = 2;

/// The kernels' `Parameter`. Its alignment pads it to the size that the driver copies at launch.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct KernelParameter(pub HopperArgs);

/// Adds tensor maps to `args` if TMA can load the caches. TMA draws less power than gathered loads.
pub(super) fn build_hopper_args(device: Device, args: &PrefillArgs) -> Result<HopperArgs> {
    let gather_args = HopperArgs {
        args: *args,
        ..HopperArgs::default()
    };
    let page_size = args.page_size.divisor;
    let is_tma_compatible = Features::TMA_COMPATIBLE
        .contains(Features::from_bits_retain(args.features))
        && [args.k.strides[3], args.v.strides[3]] == [ELEMENT_BYTES; 2];
    // A producer warp falls back to gathered loads where a TMA load would cross a page boundary.
    let keys_per_tma_load = match 1 << page_size.trailing_zeros() {
        power_of_two_factor @ MIN_KEYS_PER_TMA_LOAD.. => {
            power_of_two_factor.min(MAX_KEYS_PER_TMA_LOAD)
        }
        _ => MAX_KEYS_PER_TMA_LOAD,
    };
    if !is_tma_compatible || (2..keys_per_tma_load).contains(&page_size) {
        return Ok(gather_args);
    }
    let make_tensor_map = |cache: &hiptile_strided4, head_dim: u32| {
        let [page_stride, slot_stride, head_stride, _] = cache.strides;
        let (slot_count, page_count, strides) = match page_size {
            1 => (args.pages, 1, [page_stride, head_stride, 0]),
            _ => (
                page_size,
                args.pages,
                [slot_stride, head_stride, page_stride],
            ),
        };
        device.encode_tensor_map(&TensorMapDescriptor {
            base_address: cache.origin,
            lengths: [head_dim, slot_count, args.kv_heads, page_count],
            byte_strides: strides,
            box_row_count: keys_per_tma_load,
        })
    };
    let tensor_maps =
        make_tensor_map(&args.k, args.head_dim)?.zip(make_tensor_map(&args.v, args.value_dim)?);
    Ok(
        tensor_maps.map_or(gather_args, |(k_map, v_map)| HopperArgs {
            k_map,
            v_map,
            run_keys: keys_per_tma_load,
            ..gather_args
        }),
    )
}
