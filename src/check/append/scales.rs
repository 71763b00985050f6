//! Checks of `append_kv` with scale tensors that hold 0, NaN or an infinity.

use super::read_as_f32;
use crate::check::test_tensor::TestTensor;
use crate::check::{Check, Layout, Outcome, lock_error_record};
use crate::{AppendOptions, DType, Result, Slots, Stream, Tensor, View, append_kv, check_errors};

const PAGE_COUNT: usize = 4;
const PAGE_SIZE: usize = 2;
const HEAD_COUNT: usize = 2;
const HEAD_DIM: usize = 16;
/// Token 1 is padding, and page 3 receives no token.
const SLOTS: [i64; 5] = [4, -1, 0, 3, 2];
/// The token, in page 1, whose head 1 has the value under test in its last element.
const TESTED_TOKEN: usize = 4;
const INITIAL_VALUE: f32 = 3.0;

/// `(scale, value, is_valid)`, where `append_kv` stores `value / scale`.
const SCALE_VALUE_VALIDITY_CASES: [(f32, f32, bool); 10] = [
    (0.0, 0.0, true),
    (-0.0, -0.0, true),
    (0.0, 1.0, false),
    (-0.0, -1.0, false),
    (0.0, 6e-8, false),
    (0.0, f32::NAN, false),
    (0.0, f32::INFINITY, false),
    (f32::NAN, 0.0, false),
    (f32::INFINITY, 1.0, false),
    (f32::NEG_INFINITY, 0.0, false),
];

#[derive(Debug)]
struct Case {
    /// The type of `k` and `v`, and that of the caches.
    dtypes: [DType; 2],
    layout: Layout,
    /// 0 for K, 1 for V.
    cache_index: usize,
    is_per_page: bool,
    /// The scale of head 1; if `is_per_page`, only in page 1. Every other scale in use is 0.5.
    scale: f32,
    value: f32,
    is_valid: bool,
}

pub(super) fn make_check() -> Check {
    Check::new("append/zero-and-non-finite-scales", |stream| {
        let _error_record = lock_error_record();
        let configurations = [
            ([DType::BF16, DType::F8E4M3Fn], Layout::Packed, 0, false),
            ([DType::F16, DType::F8E5M2], Layout::Unaligned, 1, true),
            ([DType::BF16, DType::F8E4M3Fnuz], Layout::Packed, 0, true),
            ([DType::BF16; 2], Layout::Unaligned, 1, false),
            ([DType::F16; 2], Layout::Packed, 1, true),
        ];
        for (dtypes, layout, cache_index, is_per_page) in configurations {
            for (scale, value, is_valid) in SCALE_VALUE_VALIDITY_CASES {
                let case = Case {
                    dtypes,
                    layout,
                    cache_index,
                    is_per_page,
                    scale,
                    value,
                    is_valid,
                };
                if let Some(failure) = case.find_failure(stream)? {
                    return Ok(Outcome::Failed(format!("{failure}\n{case:?}")));
                }
            }
        }
        let case_count = configurations.len() * SCALE_VALUE_VALIDITY_CASES.len();
        Ok(Outcome::Passed(format!("{case_count} cases")))
    })
}

impl Case {
    fn has_tested_scale(&self, cache_index: usize, page: usize, head: usize) -> bool {
        cache_index == self.cache_index && head == 1 && (page == 1 || !self.is_per_page)
    }

    /// 0 where the tested scale applies, except for the tested value, and 1 elsewhere.
    fn make_source_values(&self, cache_index: usize) -> Vec<f32> {
        let mut values = vec![1.0; SLOTS.len() * HEAD_COUNT * HEAD_DIM];
        for (row, values) in values.chunks_mut(HEAD_DIM).enumerate() {
            let (token, head) = (row / HEAD_COUNT, row % HEAD_COUNT);
            if let Ok(slot) = usize::try_from(SLOTS[token])
                && self.has_tested_scale(cache_index, slot / PAGE_SIZE, head)
            {
                values.fill(0.0);
                if token == TESTED_TOKEN {
                    values[HEAD_DIM - 1] = self.value;
                }
            }
        }
        values
    }

    fn make_scales(&self, stream: &Stream, cache_index: usize) -> Result<Tensor> {
        let page_count = if self.is_per_page { PAGE_COUNT } else { 1 };
        let scales = (0..page_count * HEAD_COUNT).map(|index| match index / HEAD_COUNT {
            3 => f32::NAN,
            page if self.has_tested_scale(cache_index, page, index % HEAD_COUNT) => self.scale,
            _ => 0.5,
        });
        Tensor::from_slice(
            stream,
            &Vec::from_iter(scales),
            &[page_count as i64, HEAD_COUNT as i64],
        )
    }

    fn find_failure(&self, stream: &Stream) -> Result<Option<String>> {
        let make_operand = |dtype, lengths: &[usize], values: &[f32]| -> Result<_> {
            let signed_lengths = Vec::from_iter(lengths.iter().map(|&length| length as i64));
            let mut operand = TestTensor::new_output(stream, dtype, &signed_lengths, self.layout)?;
            operand.scatter_rows(&Vec::from_iter(0..lengths[0]), values)?;
            Ok(operand)
        };
        let [k, v] = [0, 1].map(|cache_index| {
            let lengths = [SLOTS.len(), HEAD_COUNT, HEAD_DIM];
            make_operand(
                self.dtypes[0],
                &lengths,
                &self.make_source_values(cache_index),
            )
        });
        let make_cache = || {
            let values = [INITIAL_VALUE; PAGE_COUNT * PAGE_SIZE * HEAD_COUNT * HEAD_DIM];
            make_operand(
                self.dtypes[1],
                &[PAGE_COUNT, PAGE_SIZE, HEAD_COUNT, HEAD_DIM],
                &values,
            )
        };
        let (mut k_cache, mut v_cache) = (make_cache()?, make_cache()?);
        let (k_scale, v_scale) = (self.make_scales(stream, 0)?, self.make_scales(stream, 1)?);
        let result = append_kv(
            &k?.view()?,
            &v?.view()?,
            &mut k_cache.view_mut()?,
            &mut v_cache.view_mut()?,
            &Slots::Listed(View::from(&SLOTS)),
            &AppendOptions::default()
                .k_scale(k_scale.view())
                .v_scale(v_scale.view()),
        );
        let is_written = result.is_ok();
        let result = match stream.device().is_cpu() {
            true => result,
            false => result.map(|()| check_errors(stream.device()))?,
        };

        let name = ["k_scale", "v_scale"][self.cache_index];
        // Every token under a non-finite scale is invalid, and a GPU reports any one of them.
        let location = if self.scale == 0.0 {
            format!("{TESTED_TOKEN}, head 1")
        } else {
            String::new()
        };
        let expected_message = format!("`{name}` is {} for token {location}", self.scale);
        match result.map_err(|error| error.to_string()) {
            Ok(()) if self.is_valid => {}
            Err(message) if !self.is_valid && message.starts_with(&expected_message) => {}
            result => return Ok(Some(format!("the result is {result:?}"))),
        }
        for (cache_index, cache) in [k_cache, v_cache].iter().enumerate() {
            for (index, actual) in read_as_f32(cache.view()?)?.into_iter().enumerate() {
                let (slot, head) = (index / HEAD_DIM / HEAD_COUNT, index / HEAD_DIM % HEAD_COUNT);
                let expected = if !is_written || !SLOTS.contains(&(slot as i64)) {
                    INITIAL_VALUE
                } else if self.has_tested_scale(cache_index, slot / PAGE_SIZE, head) {
                    0.0
                } else {
                    2.0
                };
                if actual.to_bits() != expected.to_bits() {
                    return Ok(Some(format!(
                        "element {index} of cache {cache_index} is {actual}, expected {expected}"
                    )));
                }
            }
        }
        Ok(None)
    }
}
