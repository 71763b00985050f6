//! Tests of the public API, on every back end.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;
mod cache;
mod checks;
mod devices;
mod invalid_arguments;
mod prefill;
mod safety;
mod shards;
mod views;

use hiptile::{Attention, Backend, PageTable, PlanOptions, Qkv, RunOptions, Stream, Tensor, bf16};

/// Panics if `backend` has no device.
fn create_stream(backend: Backend) -> Stream {
    Stream::new(backend.device(0).unwrap()).unwrap()
}

/// A bf16 tensor whose row `n`, of `lengths.last()` elements, is filled with `get_row_value(n)`.
fn make_constant_rows(
    stream: &Stream,
    lengths: &[i64],
    get_row_value: impl Fn(i64) -> f32,
) -> Tensor {
    let (element_count, row_length) = (lengths.iter().product(), lengths[lengths.len() - 1]);
    let values: Vec<_> = (0..element_count)
        .map(|index| bf16::from_f32(get_row_value(index / row_length)))
        .collect();
    Tensor::from_slice(stream, &values, lengths).unwrap()
}

fn view_qkv([q, k_cache, v_cache]: &[Tensor; 3]) -> Qkv<'_> {
    Qkv {
        q: q.view(),
        k_cache: k_cache.view(),
        v_cache: v_cache.view(),
    }
}

/// Prefill of one sequence that spans all of `q` and of the unpaged K and V.
fn run_unpaged_prefill(qkv: &Qkv<'_>, options: &PlanOptions) -> hiptile::Result<Attention> {
    let [qo_indptr, kv_indptr] = [qkv.q, qkv.k_cache].map(|view| [0, view.lengths()[0]]);
    hiptile::prefill(
        qkv,
        &qo_indptr,
        &PageTable::ragged(&kv_indptr),
        options,
        &RunOptions::default(),
    )
}
