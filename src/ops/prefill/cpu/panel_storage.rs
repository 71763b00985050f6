//! A query panel's layout and storage, and the transposes between row-major order and SIMD lanes.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::job::{Job, SoftmaxState};
use super::panel::{MAX_HEAD_F32X8_COUNT, MAX_PANEL_VECTORS, QueryPanel, RowBuffer};
use crate::cpu::simd::{AMX_TILE_SIZE, F32x8Ops, MAX_LANE_COUNT, Simd};

/// Storage with the size and alignment of the widest SIMD vector.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct AlignedVector([f32; MAX_LANE_COUNT]);

/// Storage for `COUNT` words per lane of the widest panel.
pub type PanelBuffer<const COUNT: usize> = [[AlignedVector; MAX_PANEL_VECTORS]; COUNT];

/// The rows of a panel. Row `rows.start + i` occupies `lanes_per_row` lanes from lane `i * lanes_per_row`.
pub struct PanelLayout {
    pub kv_head: u32,
    pub rows: Range<u32>,
    pub vector_count: usize,
    pub lanes_per_row: usize,
    /// `vector_count * LANE_COUNT`.
    pub lane_count: usize,
    /// The length of a packed query in 32-bit words, including AMX padding.
    query_word_count: usize,
    /// `head_dim_v / 8`.
    output_f32x8_count: usize,
}

impl PanelLayout {
    /// The panels of `job`, ordered by KV head and then by row.
    #[inline(always)]
    pub fn iter_for_job<S: Simd>(job: &Job) -> impl Iterator<Item = Self> {
        let (args, tile_row_count) = (job.params.args, job.tile.rows);
        let max_row_count = MAX_PANEL_VECTORS * S::LANE_COUNT;
        let word_alignment = if S::HAS_AMX { AMX_TILE_SIZE } else { 1 };
        let word_count = args.head_dim as usize / if S::HAS_BF16_DOT { 2 } else { 1 };
        job.kv_heads.clone().flat_map(move |kv_head| {
            (0..tile_row_count)
                .step_by(max_row_count)
                .map(move |first_row| {
                    let row_count = max_row_count.min((tile_row_count - first_row) as usize);
                    let vector_count = row_count.div_ceil(S::LANE_COUNT);
                    Self {
                        kv_head,
                        rows: first_row..first_row + row_count as u32,
                        vector_count,
                        lanes_per_row: [4, 2]
                            .into_iter()
                            .find(|lanes_per_row| {
                                !S::HAS_AMX && row_count * lanes_per_row <= S::LANE_COUNT
                            })
                            .unwrap_or(1),
                        lane_count: vector_count * S::LANE_COUNT,
                        query_word_count: word_count.next_multiple_of(word_alignment),
                        output_f32x8_count: args.value_dim as usize / 8,
                    }
                })
        })
    }

    /// The rows in groups of eight, the unit of a transpose.
    #[inline(always)]
    pub fn iter_row_groups(&self) -> impl Iterator<Item = Range<u32>> {
        self.rows
            .clone()
            .step_by(8)
            .map(|first_row| first_row..self.rows.end.min(first_row + 8))
    }

    #[inline(always)]
    fn query_vector_count(&self) -> usize {
        self.query_word_count / self.lanes_per_row * self.vector_count
    }

    /// Padded, because `gemm_pv` computes up to eight columns at a time, or one AMX tile.
    #[inline(always)]
    fn output_vector_count<S: Simd>(&self) -> usize {
        let column_count = 8 * self.output_f32x8_count.div_ceil(self.lanes_per_row);
        column_count.next_multiple_of(if S::HAS_AMX { AMX_TILE_SIZE } else { 1 })
            * self.vector_count
    }
}

/// The storage that a [`QueryPanel`] borrows.
#[derive(Zeroable)]
#[repr(C)]
pub struct PanelStorage {
    softmax: PanelBuffer<2>,
    queries: PanelBuffer<{ 8 * MAX_HEAD_F32X8_COUNT }>,
    outputs: PanelBuffer<{ 8 * MAX_HEAD_F32X8_COUNT }>,
}

impl PanelStorage {
    #[inline(always)]
    pub fn borrow_panel<'a, S: Simd>(
        &'a mut self,
        simd: S,
        tile_registers: &'a mut Option<S::TileRegisters>,
        layout: &PanelLayout,
        scores: &'a mut [S::Vector],
    ) -> QueryPanel<'a, S> {
        QueryPanel {
            simd,
            tile_registers,
            queries: &cast_slice(&self.queries)[..layout.query_vector_count()],
            outputs: &mut cast_slice_mut(&mut self.outputs)[..layout.output_vector_count::<S>()],
            softmax: cast_slice_mut(&mut self.softmax),
            scores,
        }
    }

    /// Resets the softmax state and the output accumulators.
    #[inline(always)]
    pub fn reset<S: Simd>(&mut self, layout: &PanelLayout) {
        let softmax: &mut [f32] = cast_slice_mut(&mut self.softmax);
        // A finite `row_max` avoids -inf - (-inf) in a fully masked row.
        softmax[..layout.lane_count].fill(f32::MIN);
        softmax[layout.lane_count..][..layout.lane_count].fill(0.0);
        cast_slice_mut(&mut self.outputs)[..layout.output_vector_count::<S>()]
            .fill(S::Vector::zeroed());
    }

    /// Transposes one group of [`PanelLayout::iter_row_groups`] from `staged` into the lanes. Zeroes unused lanes.
    #[inline(always)]
    pub fn pack_queries<S: Simd>(
        &mut self,
        simd: S,
        layout: &PanelLayout,
        rows: Range<u32>,
        staged: &mut [RowBuffer; 8],
    ) {
        let group_index = (rows.start - layout.rows.start) as usize / 8;
        if group_index == 0 && layout.rows.len() * layout.lanes_per_row < layout.lane_count {
            cast_slice_mut(&mut self.queries)[..layout.query_vector_count()]
                .fill(S::Vector::zeroed());
        }
        let queries: &mut [[f32; 8]] = cast_slice_mut(&mut self.queries);
        let (word_count, packed) = (layout.query_word_count, queries.as_flattened_mut());
        match layout.lanes_per_row {
            2 => return distribute_over_lanes::<S, 2>(&staged[..rows.len()], word_count, packed),
            4 => return distribute_over_lanes::<S, 4>(&staged[..rows.len()], word_count, packed),
            _ => {}
        }
        let f32x8_count = layout.query_word_count.div_ceil(8);
        for unused_row in &mut staged[rows.len()..] {
            unused_row[..f32x8_count].fill([0.0; 8]);
        }
        for (f32x8_index, columns) in queries
            .chunks_exact_mut(layout.lane_count)
            .take(f32x8_count)
            .enumerate()
        {
            let mut matrix = [[0.0; 8]; 8];
            for (matrix_row, row) in matrix.iter_mut().zip(&*staged) {
                *matrix_row = row[f32x8_index];
            }
            for (column_index, column) in simd.f32x8_ops().transpose(matrix).into_iter().enumerate()
            {
                columns[column_index * (layout.lane_count / 8) + group_index] = column;
            }
        }
    }

    /// Transposes the outputs of one group of [`PanelLayout::iter_row_groups`] into `staged`.
    #[inline(always)]
    pub fn unpack_outputs<S: Simd>(
        &self,
        simd: S,
        layout: &PanelLayout,
        rows: Range<u32>,
        staged: &mut [RowBuffer; 8],
    ) {
        let outputs: &[[f32; 8]] = cast_slice(&self.outputs);
        let (word_count, packed) = (8 * layout.output_f32x8_count, outputs.as_flattened());
        match layout.lanes_per_row {
            2 => return collect_from_lanes::<S, 2>(packed, word_count, &mut staged[..rows.len()]),
            4 => return collect_from_lanes::<S, 4>(packed, word_count, &mut staged[..rows.len()]),
            _ => {}
        }
        let group_index = (rows.start - layout.rows.start) as usize / 8;
        for (f32x8_index, columns) in outputs
            .chunks_exact(layout.lane_count)
            .take(layout.output_f32x8_count)
            .enumerate()
        {
            let mut matrix = [[0.0; 8]; 8];
            for (column_index, matrix_row) in matrix.iter_mut().enumerate() {
                *matrix_row = columns[column_index * (layout.lane_count / 8) + group_index];
            }
            for (staged, row) in staged.iter_mut().zip(simd.f32x8_ops().transpose(matrix)) {
                staged[f32x8_index] = row;
            }
        }
    }

    #[inline(always)]
    pub fn get_softmax_state(&self, layout: &PanelLayout, row: u32) -> SoftmaxState {
        let softmax: &[f32] = cast_slice(&self.softmax);
        let lane = (row - layout.rows.start) as usize * layout.lanes_per_row;
        let row_sum = softmax[layout.lane_count + lane];
        SoftmaxState {
            row_max: softmax[lane].into(),
            row_sum,
            normalizer: row_sum,
        }
    }
}

/// Copies the first `word_count` words of each row to its `LANES_PER_ROW` lanes of successive vectors.
#[inline(always)]
fn distribute_over_lanes<S: Simd, const LANES_PER_ROW: usize>(
    rows: &[RowBuffer],
    word_count: usize,
    vectors: &mut [f32],
) {
    for (row_index, row) in rows.iter().enumerate() {
        let groups = row.as_flattened()[..word_count]
            .as_chunks::<LANES_PER_ROW>()
            .0;
        for (vector, &group) in vectors.chunks_exact_mut(S::LANE_COUNT).zip(groups) {
            vector.as_chunks_mut().0[row_index] = group;
        }
    }
}

/// The inverse of [`distribute_over_lanes`].
#[inline(always)]
fn collect_from_lanes<S: Simd, const LANES_PER_ROW: usize>(
    vectors: &[f32],
    word_count: usize,
    rows: &mut [RowBuffer],
) {
    for (row_index, row) in rows.iter_mut().enumerate() {
        let groups = row.as_flattened_mut()[..word_count]
            .as_chunks_mut::<LANES_PER_ROW>()
            .0;
        for (vector, group) in vectors.chunks_exact(S::LANE_COUNT).zip(groups) {
            *group = vector.as_chunks().0[row_index];
        }
    }
}
