//! Compares each instruction set with an f64 reference. Tests that need x86 extensions are `#[ignore]`d.

use half::{bf16, f16};
use num_traits::NumCast;

use crate::check::{self, Check, MaskPattern, Outcome, list_checks};
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::{Avx2, Avx512};
use crate::cpu::simd::{FORCED_INSTRUCTION_SET, InstructionSet, Portable};
use crate::descriptor::DynDescriptor;
use crate::{DType, Element, PageTable, PlanOptions, Qkv, RunOptions, View, prefill};
use crate::{Device, Stream};

/// One sequence on shuffled pages, with NaN in every slot that no query attends to.
#[derive(Debug, Clone)]
struct Case {
    seed: u64,
    q_len: usize,
    kv_len: usize,
    kv_head_count: usize,
    gqa_group_size: usize,
    head_dims: [usize; 2],
    page_size: usize,
    window: [Option<u64>; 2],
    scale: f32,
    /// The stride of the `head_dim` dimension, in elements.
    element_stride: usize,
    /// Added to every element of V, so that summation errors accumulate instead of cancelling.
    value_offset: f64,
}

impl Case {
    fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut pick = |choices: &[usize]| choices[rng.usize(..choices.len())];
        let head_dims = [pick(&[8, 24, 64, 256]), pick(&[8, 40, 72, 256])];
        let mut pick_window_size = |choices| Some(pick(choices) as u64).filter(|&size| size < 999);
        Self {
            seed,
            window: [
                pick_window_size(&[0, 5, 140, 999, 999]),
                pick_window_size(&[0, 0, 3, 999]),
            ],
            q_len: pick(&[1, 1, 2, 3, 5, 13, 29, 70]),
            kv_len: pick(&[0, 1, 7, 32, 61, 130, 301]),
            kv_head_count: pick(&[1, 3]),
            gqa_group_size: pick(&[1, 2, 3, 7]),
            head_dims,
            page_size: pick(&[1, 5, 16]),
            scale: [1.0, 1.0, 4.0, -1.0, 0.0][pick(&[0, 1, 2, 3, 4])]
                / (head_dims[0] as f32).sqrt(),
            element_stride: pick(&[1, 1, 2]),
            value_offset: 0.0,
        }
    }

    fn attends_to(&self, token: usize, key: usize) -> bool {
        let relative_position = (key + self.q_len) as i64 - (self.kv_len + token) as i64;
        let [left, right] = self
            .window
            .map(|size| size.map_or(i64::MAX, |size| size as i64));
        (-left..=right).contains(&relative_position)
    }

    /// Runs the case, and asserts the documented tolerances.
    fn run_and_compare<T: Element>(&self) {
        let Self {
            q_len,
            kv_len,
            kv_head_count,
            gqa_group_size,
            head_dims: [head_dim, head_dim_v],
            page_size,
            element_stride,
            ..
        } = *self;
        let (head_count, page_count) = (kv_head_count * gqa_group_size, kv_len.div_ceil(page_size));
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let mut page_indices: Vec<i32> = (0..page_count as i32).collect();
        rng.shuffle(&mut page_indices);
        let find_slot =
            |key: usize| page_indices[key / page_size] as usize * page_size + key % page_size;
        let attended_slots: Vec<_> = (0..kv_len)
            .filter(|&key| (0..q_len).any(|token| self.attends_to(token, key)))
            .map(find_slot)
            .collect();

        let cast = |value: f64| <T as NumCast>::from(value).unwrap();
        let mut make_tensor =
            |row_count: usize, used_rows: &[usize], width: usize, value_offset: f64| {
                let mut data = vec![cast(f64::NAN); row_count * width * element_stride];
                for index in used_rows
                    .iter()
                    .flat_map(|row| row * width..(row + 1) * width)
                {
                    data[index * element_stride] = cast(rng.f64() * 4.0 - 2.0 + value_offset);
                }
                data
            };
        let q = make_tensor(q_len, &Vec::from_iter(0..q_len), head_count * head_dim, 0.0);
        let k = make_tensor(
            page_count * page_size,
            &attended_slots,
            kv_head_count * head_dim,
            0.0,
        );
        let v = make_tensor(
            page_count * page_size,
            &attended_slots,
            kv_head_count * head_dim_v,
            self.value_offset,
        );
        let make_view = |data, lengths: &[usize]| {
            let lengths: Vec<_> = lengths
                .iter()
                .chain([&element_stride])
                .map(|&length| length as i64)
                .collect();
            let layout = DynDescriptor::packed(&lengths)
                .unwrap()
                .select(lengths.len() - 1, 0)
                .unwrap();
            View::new::<T>(data, layout).unwrap()
        };
        let qkv = Qkv {
            q: make_view(&q, &[q_len, head_count, head_dim]),
            k_cache: make_view(&k, &[page_count, page_size, kv_head_count, head_dim]),
            v_cache: make_view(&v, &[page_count, page_size, kv_head_count, head_dim_v]),
        };
        let seq_lens = [kv_len as i32];
        let table = PageTable::blocks(
            View::packed(&page_indices, &[1, page_count as i64]).unwrap(),
            &seq_lens,
        );
        let plan_options = PlanOptions::default().window(self.window[0], self.window[1]);
        let run_options = RunOptions::default().scale(self.scale);
        let result = prefill(
            &qkv,
            &[0, q_len as i32],
            &table,
            &plan_options,
            &run_options,
        )
        .unwrap();
        let (out, lse) = (
            result.out.to_vec::<T>().unwrap(),
            result.lse.to_vec::<f32>().unwrap(),
        );

        let to_f64_vector = |data: &[T]| {
            Vec::from_iter(
                data.iter()
                    .step_by(element_stride)
                    .map(|x| x.to_f64().unwrap()),
            )
        };
        let (q, k, v) = (to_f64_vector(&q), to_f64_vector(&k), to_f64_vector(&v));
        let (mut squared_error, mut squared_norm) = (0.0, 0.0);
        for row in 0..q_len * head_count {
            let keys = (0..kv_len).filter(|&key| self.attends_to(row / head_count, key));
            let slots: Vec<_> = keys
                .map(|key| find_slot(key) * kv_head_count + row % head_count / gqa_group_size)
                .collect();
            let dot = |index: usize| {
                q[row * head_dim..][..head_dim]
                    .iter()
                    .zip(&k[index * head_dim..])
                    .map(|(a, b)| a * b)
                    .sum::<f64>()
            };
            let logits: Vec<_> = slots
                .iter()
                .map(|&index| dot(index) * self.scale as f64)
                .collect();
            let max = logits.iter().copied().fold(f64::MIN, f64::max);
            let sum: f64 = logits.iter().map(|logit| (logit - max).exp()).sum();
            let (actual, expected) = (lse[row] as f64, max + sum.ln());
            let is_close =
                expected.is_finite() && (actual - expected).abs() <= 1e-3 + 1e-5 * expected.abs();
            assert!(
                is_close || lse[row] == expected as f32,
                "row {row}: LSE is {actual}, expected {expected}: {self:?}"
            );

            let mut expected = vec![0.0; head_dim_v];
            for (index, logit) in slots.iter().zip(logits) {
                let probability = (logit - max).exp() / sum;
                expected
                    .iter_mut()
                    .zip(&v[index * head_dim_v..])
                    .for_each(|(accumulated, value)| *accumulated += probability * value);
            }
            for (actual, expected) in out[row * head_dim_v..].iter().zip(expected) {
                squared_error += (actual.to_f64().unwrap() - expected).powi(2);
                squared_norm += expected.powi(2);
            }
        }
        let tolerance = match T::DTYPE {
            DType::BF16 => 4e-3,
            DType::F16 => 6e-4,
            _ => 1e-5,
        } * if out.len() < 64 { 2.0 } else { 1.0 };
        assert!(
            squared_error.sqrt() <= tolerance * squared_norm.sqrt(),
            "{} error {}: {self:?}",
            T::DTYPE,
            (squared_error / squared_norm).sqrt()
        );
    }
}

fn check_random_cases<T: Element>(instruction_set: InstructionSet) {
    FORCED_INSTRUCTION_SET.set(Some(instruction_set));
    (0..60).for_each(|seed| Case::random(seed).run_and_compare::<T>());
    let base_case = Case {
        window: [None, Some(0)],
        head_dims: [8, 8],
        kv_head_count: 1,
        gqa_group_size: 1,
        scale: 0.3,
        ..Case::random(0)
    };
    // Every panel width, as the only panel and after a full one.
    (1..=100).for_each(|q_len| {
        Case {
            q_len,
            kv_len: 101,
            ..base_case.clone()
        }
        .run_and_compare::<T>()
    });
    // Long enough for several accumulation intervals and for split-KV.
    for (q_len, kv_head_count) in [(2, 4), (50, 1)] {
        Case {
            q_len,
            kv_head_count,
            kv_len: 20_001,
            ..base_case.clone()
        }
        .run_and_compare::<T>();
    }
    for scale in [f32::MAX, -1e30, 1e-42] {
        Case {
            q_len: 3,
            kv_len: 3000,
            scale,
            ..base_case.clone()
        }
        .run_and_compare::<T>();
    }
}

/// Runs the `hiptile check` cases for the options, and random combinations of them.
fn check_options(instruction_set: InstructionSet) {
    FORCED_INSTRUCTION_SET.set(Some(instruction_set));
    let prefixes = [
        "fp8/",
        "layout/5-d",
        "scale/",
        "logit/",
        "kept/",
        "custom/",
        "extreme/non-finite",
        "extreme/v-near",
        "random/",
    ];
    let checks = list_checks(Device::CPU, 1000, 12);
    for prefix in prefixes {
        let selected = checks
            .iter()
            .filter(|check| check.name().starts_with(prefix));
        assert!(
            selected.clone().next().is_some(),
            "no check name starts with {prefix}"
        );
        selected.for_each(assert_passes);
    }
}

fn assert_passes(check: &Check) {
    let outcome = check.run(Stream::cpu());
    assert!(
        matches!(outcome, Outcome::Passed(_)),
        "{check:?}: {outcome:?}"
    );
}

fn check_bf16(instruction_set: InstructionSet) {
    check_options(instruction_set);
    check_random_cases::<bf16>(instruction_set);
}

fn check_all_types(instruction_set: InstructionSet) {
    check_bf16(instruction_set);
    check_random_cases::<f16>(instruction_set);
    check_random_cases::<f32>(instruction_set);
}

#[test]
fn fastest_instruction_set_matches_f64() {
    check_random_cases::<bf16>(InstructionSet::select_fastest(DType::BF16));
    FORCED_INSTRUCTION_SET.set(None);
    check_random_cases::<f16>(InstructionSet::select_fastest(DType::F16));
    check_random_cases::<f32>(InstructionSet::select_fastest(DType::F32));
}

#[test]
fn portable_matches_f64() {
    check_all_types(InstructionSet::Portable(Portable));
}

#[test]
fn avx512_bf16_emulation_matches_f64() {
    check_bf16(InstructionSet::EmulatedAvx512Bf16(Portable));
}

#[test]
fn amx_emulation_matches_f64() {
    check_bf16(InstructionSet::EmulatedAmx(Portable));
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs AVX2"]
fn avx2_matches_f64() {
    check_all_types(InstructionSet::Avx2(Avx2::detect().expect("AVX2")));
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs AVX-512"]
fn avx512_matches_f64() {
    check_all_types(InstructionSet::Avx512(Avx512::detect().expect("AVX-512")));
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs AVX-512 with bf16"]
fn avx512_bf16_matches_f64() {
    check_bf16(InstructionSet::Avx512Bf16(
        Avx512::detect().expect("AVX-512 with bf16"),
    ));
}

#[cfg(target_arch = "x86_64")]
#[test]
#[ignore = "needs AMX"]
fn intel_amx_matches_f64() {
    check_bf16(InstructionSet::Amx(Avx512::detect().expect("AMX")));
}

#[test]
fn f32_keeps_precision_with_large_alibi_bias_and_soft_cap() {
    // Queries far from the key with the largest ALiBi bias: before the first key, masked, or a negative slope.
    for (lengths, mask) in [
        ((900, 20), None),
        ((9, 3000), Some(MaskPattern::Random)),
        ((9, 3000), None),
    ] {
        let case = check::Case {
            dtype: DType::F32,
            causal: false,
            mask,
            alibi_slopes: vec![0.7, -0.7],
            soft_cap: Some(50.0),
            ..check::Case::new(&[lengths])
        };
        assert_passes(&Check::prefill("large-alibi-bias", case));
    }
}

#[test]
fn f32_error_is_bounded_over_a_million_keys() {
    let base_case = Case {
        q_len: 1,
        kv_head_count: 1,
        gqa_group_size: 2,
        head_dims: [8, 8],
        element_stride: 1,
        ..Case::random(0)
    };
    for scale in [0.0, 0.3] {
        Case {
            kv_len: 1 << 20,
            window: [None, None],
            scale,
            value_offset: 1000.1,
            ..base_case.clone()
        }
        .run_and_compare::<f32>();
    }
}
