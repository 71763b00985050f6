//! A query panel's prologue and epilogue: loading its queries, and flushing its accumulators.

use bytemuck::Zeroable;

use super::accumulator::RowAccumulator;
use super::job::Job;
use super::logits::LogitsTransform;
use super::pack::pack_row;
use super::panel::{MAX_PANEL_VECTORS, RowBuffer};
use super::panel_storage::{PanelLayout, PanelStorage};
use super::recompute::{needs_recomputation, recompute_row};
use crate::cpu::formats::with_format;
use crate::cpu::simd::{MAX_LANE_COUNT, Simd};

/// The eight rows of one transpose, and a scratch row for strided loads.
#[derive(Zeroable)]
#[repr(C, align(64))]
pub struct TransposeBuffer {
    rows: [RowBuffer; 8],
    pub scratch: RowBuffer,
}

/// The state of a panel that persists across KV blocks.
#[derive(Zeroable)]
pub struct PanelState {
    pub storage: PanelStorage,
    pub logits_transform: LogitsTransform,
    accumulators: [RowAccumulator; MAX_PANEL_VECTORS * MAX_LANE_COUNT],
}

/// Whether a range of KV blocks that is accumulated in f32 is the first of its job, and whether the last.
#[derive(Clone, Copy)]
pub struct AccumulationInterval {
    pub is_first: bool,
    pub is_last: bool,
}

impl PanelState {
    /// Packs the panel's queries into its lanes, and initializes its logits transform.
    ///
    /// # Safety
    /// `job` must be valid, and `layout` one of its panels.
    pub unsafe fn load_queries<S: Simd>(
        &mut self,
        simd: S,
        job: &Job,
        layout: &PanelLayout,
        staging: &mut TransposeBuffer,
    ) {
        let (q, q_layout) = (&job.params.args.q, job.params.q_layout);
        if let Some(logits) = &job.params.logits {
            // SAFETY: the caller guarantees that the job is valid and contains the panel.
            unsafe { self.logits_transform.initialize(logits, job, layout) };
        }
        simd.with_target_features(
            #[inline(always)]
            || {
                for rows in layout.iter_row_groups() {
                    for (row, staged) in rows.clone().zip(&mut staging.rows) {
                        let address = q.compute_address(job.get_token_and_head(layout.kv_head, row));
                        // SAFETY: the row belongs to the valid job, so `address` starts a head of `q`.
                        with_format!(bf16_dot if S::HAS_BF16_DOT, any q_layout.dtype, format => unsafe {
                            pack_row(simd, &q_layout, format, address, staged, &mut staging.scratch);
                        });
                    }
                    self.storage.pack_queries(simd, layout, rows, &mut staging.rows);
                }
            },
        );
    }

    /// Ends `interval`. Merges the f32 accumulators into f64 if the job has several intervals, and writes the
    /// rows after the last one.
    ///
    /// # Safety
    /// As [`load_queries`](Self::load_queries).
    pub unsafe fn flush_accumulators<S: Simd>(
        &mut self,
        simd: S,
        job: &Job,
        layout: &PanelLayout,
        interval: AccumulationInterval,
        staging: &mut TransposeBuffer,
    ) {
        let (args, scale) = (job.params.args, job.params.softmax_scale);
        simd.with_target_features(
            #[inline(always)]
            || {
                for rows in layout.iter_row_groups() {
                    self.storage
                        .unpack_outputs(simd, layout, rows.clone(), &mut staging.rows);
                    for (row, values) in rows.zip(&mut staging.rows) {
                        let mut softmax = self.storage.get_softmax_state(layout, row);
                        if let Some(logits) = &job.params.logits {
                            let transform = &self.logits_transform;
                            transform.restore_row_max(logits, layout, row, &mut softmax.row_max);
                        }
                        if !(interval.is_first && interval.is_last) {
                            let accumulator =
                                &mut self.accumulators[(row - layout.rows.start) as usize];
                            if interval.is_first {
                                *accumulator = RowAccumulator::EMPTY;
                            }
                            accumulator.merge_partial(
                                scale,
                                &values.as_flattened()[..args.value_dim as usize],
                                softmax,
                            );
                            if !interval.is_last {
                                continue;
                            }
                            (*values, softmax) = accumulator.normalize_to_f32();
                        }
                        // SAFETY: the KV head and the row belong to the valid job.
                        unsafe {
                            let outputs = &values.as_flattened()[..args.value_dim as usize];
                            if needs_recomputation(outputs, softmax) {
                                (*values, softmax) = recompute_row(job, layout.kv_head, row);
                            }
                            job.write_result(
                                simd.f32x8_ops(),
                                layout.kv_head,
                                row,
                                values,
                                softmax,
                            );
                        }
                    }
                }
            },
        );
    }
}
