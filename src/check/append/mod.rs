//! Checks of `append_kv`: each value is rounded to nearest in the cache's type, and nothing else is written.

mod cases;
mod scales;
mod slot_mapping;

use std::collections::BTreeMap;

use fastrand::Rng;

pub(super) use self::cases::list_checks;
use self::slot_mapping::{SlotMapping, as_slots};
use super::floats::{read_floats, round_to_dtype};
use super::periodic::{TOKEN_PERIOD, fill_periodic_input, sample_tokens};
use super::test_tensor::TestTensor;
use super::{Layout, Outcome, fp8};
use crate::{AppendOptions, DType, Result, Scale, Stream, Tensor, View, append_kv};

/// A pool with at most this many slots is verified entirely.
const MAX_SMALL_POOL_SLOTS: usize = 1 << 16;

#[derive(Debug)]
struct Case {
    /// The type of `k` and `v`, and that of the caches.
    dtypes: [DType; 2],
    head_count: usize,
    kv_configs: [CacheConfig; 2],
    page_size: usize,
    page_count: usize,
    /// Rows of `k` and `v` after the last token that has a slot.
    padding_token_count: usize,
    indices_on_device: bool,
    /// Whether the values enumerate the 16-bit float patterns, instead of being random.
    uses_all_bit_patterns: bool,
    seed: u64,
    slot_mapping: SlotMapping,
}

/// The parameters of K or of V.
#[derive(Debug, Clone, Copy)]
struct CacheConfig {
    head_dim: usize,
    /// The layout of the new tokens, and that of the cache.
    layouts: [Layout; 2],
    granularity: ScaleGranularity,
}

#[derive(Debug, Clone, Copy)]
enum ScaleGranularity {
    None,
    Value(f32),
    PerHead,
    PerPage,
    /// One for each of four heads.
    ExplicitPerHead([f32; 4]),
}

impl CacheConfig {
    fn get_scale(&self, page: usize, head: usize) -> f32 {
        match self.granularity {
            ScaleGranularity::None => 1.0,
            ScaleGranularity::Value(scale) => scale,
            ScaleGranularity::PerHead => 0.25 + 0.37 * head as f32,
            ScaleGranularity::PerPage => 0.25 + 0.37 * head as f32 + 0.11 * page as f32,
            ScaleGranularity::ExplicitPerHead(scales) => scales[head],
        }
    }
}

impl Case {
    fn has_small_pool(&self) -> bool {
        self.page_count * self.page_size <= MAX_SMALL_POOL_SLOTS
    }

    fn sample_values(&self, rng: &mut Rng, count: usize) -> Vec<f32> {
        let sample_value = |index: usize| match self.dtypes[0] {
            DType::BF16 if self.uses_all_bit_patterns => {
                half::bf16::from_bits(index as u16).to_f32()
            }
            DType::F16 if self.uses_all_bit_patterns => half::f16::from_bits(index as u16).to_f32(),
            _ => (rng.f32() - 0.5) * 2f32.powi(rng.i32(-10..12)),
        };
        let mut values = Vec::from_iter((0..count).map(sample_value));
        round_to_dtype(self.dtypes[0], &mut values);
        values
    }

    fn check(&self, stream: &Stream) -> Result<Outcome> {
        let (rng, slots) = (
            &mut Rng::with_seed(self.seed),
            self.slot_mapping.compute_slots(self.page_size),
        );
        let index_stream = if self.indices_on_device {
            stream
        } else {
            Stream::cpu()
        };
        let indices = self.slot_mapping.upload_indices(
            index_stream,
            self.page_size,
            self.seed.is_multiple_of(2),
        )?;
        let token_count = slots.len() + self.padding_token_count;
        let mut make_tensors = |config: &CacheConfig| -> Result<_> {
            let [row_count, page_count, page_size, head_count, head_dim] = [
                token_count,
                self.page_count,
                self.page_size,
                self.head_count,
                config.head_dim,
            ]
            .map(|length| length as i64);
            let values = self.sample_values(
                rng,
                token_count.min(TOKEN_PERIOD) * self.head_count * config.head_dim,
            );
            let mut source = TestTensor::new_input(
                stream,
                self.dtypes[0],
                &[row_count, head_count, head_dim],
                config.layouts[0],
            )?;
            fill_periodic_input(&mut source, token_count, &values)?;
            let mut cache = TestTensor::new_output(
                stream,
                self.dtypes[1],
                &[page_count, page_size, head_count, head_dim],
                config.layouts[1],
            )?;
            if self.has_small_pool() {
                cache.fill_poison()?;
            }
            let lengths: &[i64] = if let ScaleGranularity::PerPage = config.granularity {
                &[page_count, head_count]
            } else {
                &[head_count]
            };
            let scales = (0..lengths.iter().product::<i64>() as usize)
                .map(|index| config.get_scale(index / self.head_count, index % self.head_count));
            Ok((
                values,
                source,
                cache,
                Tensor::from_slice(stream, &Vec::from_iter(scales), lengths)?,
            ))
        };
        let [k_config, v_config] = &self.kv_configs;
        let (k_values, k, mut k_cache, k_scales) = make_tensors(k_config)?;
        let (v_values, v, mut v_cache, v_scales) = make_tensors(v_config)?;
        let [k_scale, v_scale] =
            [(k_config, &k_scales), (v_config, &v_scales)].map(|(config, scales)| {
                match config.granularity {
                    ScaleGranularity::None => None,
                    ScaleGranularity::Value(value) => Some(Scale::Value(value)),
                    _ => Some(Scale::Tensor(scales.view())),
                }
            });
        append_kv(
            &k.view()?,
            &v.view()?,
            &mut k_cache
                .view_mut()?
                .map(|layout| k_config.layouts[1].permute_to_argument_order(layout))?,
            &mut v_cache
                .view_mut()?
                .map(|layout| v_config.layouts[1].permute_to_argument_order(layout))?,
            &as_slots(&indices),
            &AppendOptions { k_scale, v_scale },
        )?;

        for (name, config, values, cache) in [
            ("K", k_config, k_values, &mut k_cache),
            ("V", v_config, v_values, &mut v_cache),
        ] {
            let out_of_bounds_write = if self.has_small_pool() {
                cache.find_out_of_bounds_write()?
            } else {
                None
            };
            let out_of_bounds_write =
                out_of_bounds_write.map(|offset| format!("out-of-bounds write at byte {offset}"));
            if let Some(failure) = self
                .find_mismatch(config, &values, &slots, cache.view_mut()?.view())?
                .or(out_of_bounds_write)
            {
                let case = format!("{self:?}");
                return Ok(Outcome::Failed(format!("{name}: {failure}\n{case:.2000}")));
            }
        }
        Ok(Outcome::Passed(format!("{} tokens, exact", slots.len())))
    }

    /// Describes the first wrong element in the written slots; for a small pool, in any slot.
    fn find_mismatch(
        &self,
        config: &CacheConfig,
        values: &[f32],
        slots: &[i64],
        cache: View<'_>,
    ) -> Result<Option<String>> {
        let (dtype, elements_per_slot) = (self.dtypes[1], self.head_count * config.head_dim);
        let mut token_by_slot = BTreeMap::new();
        if self.has_small_pool() {
            token_by_slot.extend((0..self.page_count * self.page_size).map(|slot| (slot, None)));
        }
        token_by_slot.extend(
            sample_tokens(slots.len())
                .filter(|&token| slots[token] >= 0)
                .map(|token| (slots[token] as usize, Some(token))),
        );
        let poison = if dtype.is_fp8() {
            fp8::decode(dtype, 0xFF)
        } else {
            f32::NAN
        };
        let (mut loaded_page, mut page_values) = (None, Vec::new());
        for (slot, token) in token_by_slot {
            let page = slot / self.page_size;
            if loaded_page.replace(page) != Some(page) {
                page_values = read_as_f32(cache.map(|layout| layout.select(0, page as i64))?)?;
            }
            let expected = token.map_or(vec![poison; elements_per_slot], |token| {
                let row = values[token % TOKEN_PERIOD * elements_per_slot..][..elements_per_slot]
                    .iter()
                    .enumerate();
                round_to_nearest_even(
                    dtype,
                    row.map(|(index, value)| {
                        value / config.get_scale(page, index / config.head_dim)
                    })
                    .collect(),
                )
            });
            let mut pairs = page_values[slot % self.page_size * elements_per_slot..]
                .iter()
                .zip(expected)
                .enumerate();
            if let Some((index, (actual, expected))) = pairs.find(|&(_, (&actual, expected))| {
                actual != expected && !(actual.is_nan() && expected.is_nan())
            }) {
                return Ok(Some(format!(
                    "element {index} of slot {slot} is {actual:e}, expected {expected:e}"
                )));
            }
        }
        Ok(None)
    }
}

fn read_as_f32(view: View<'_>) -> Result<Vec<f32>> {
    if !view.dtype().is_fp8() {
        return read_floats(view);
    }
    let decoded: [_; 256] = std::array::from_fn(|code| fp8::decode(view.dtype(), code as u8));
    Ok(view
        .as_bytes()
        .to_vec::<u8>()?
        .into_iter()
        .map(|code| decoded[usize::from(code)])
        .collect())
}

fn round_to_nearest_even(dtype: DType, mut values: Vec<f32>) -> Vec<f32> {
    if !dtype.is_fp8() {
        round_to_dtype(dtype, &mut values);
        return values;
    }
    // `encode` rounds ties towards zero, so the next larger f32 has a different code only at a tie.
    let next_away_from_zero = Vec::from_iter(
        values
            .iter()
            .map(|value| value.abs().next_up().copysign(*value)),
    );
    let codes = fp8::encode(dtype, &values)
        .into_iter()
        .zip(fp8::encode(dtype, &next_away_from_zero));
    codes
        .map(|(code, next_code)| fp8::decode(dtype, if code % 2 == 0 { code } else { next_code }))
        .collect()
}
