//! Random layout generators, and a reference implementation of each transform.

use fastrand::Rng;
use hiptile::descriptor::{DescriptorError, DynChain, DynDescriptor, Swizzle};

/// Lists every index within `lengths`, in row-major order.
pub fn list_indices(lengths: &[i64]) -> Vec<Vec<i64>> {
    lengths.iter().fold(vec![vec![]], |prefixes, &length| {
        prefixes
            .iter()
            .flat_map(|prefix| (0..length).map(move |i| [prefix, &[i][..]].concat()))
            .collect()
    })
}

/// Computes the offset of `index` in `i128`, which cannot overflow.
pub fn compute_reference_offset(layout: &DynDescriptor, index: &[i64]) -> i128 {
    let terms = index
        .iter()
        .zip(layout.strides())
        .map(|(&i, &stride)| i as i128 * stride as i128);
    layout.offset() as i128 + terms.sum::<i128>()
}

pub fn generate_permutation(rng: &mut Rng, count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    rng.shuffle(&mut order);
    order
}

/// Generates a log-uniform integer below `2^bits`.
pub fn generate_log_uniform(rng: &mut Rng, bits: u32) -> i64 {
    (rng.u64(..) >> rng.u32(64 - bits..64)) as i64
}

/// Generates a small layout with arbitrary strides: negative, zero or overlapping.
pub fn generate_small_layout(rng: &mut Rng) -> DynDescriptor {
    let lengths: Vec<_> = (0..rng.usize(0..=4)).map(|_| rng.i64(1..=5)).collect();
    let strides: Vec<_> = lengths.iter().map(|_| rng.i64(-12..=12)).collect();
    DynDescriptor::strided(&lengths, &strides)
        .unwrap()
        .with_offset(rng.i64(-50..50))
        .unwrap()
}

/// Generates a permutation of a row-major layout, with or without padding.
pub fn generate_nested_layout(rng: &mut Rng) -> DynDescriptor {
    let lengths: Vec<_> = (0..rng.usize(1..=3))
        .map(|_| [1, 2, 2, 3, 4, 4, 6, 8][rng.usize(..8)])
        .collect();
    let (mut strides, mut inner_span) = (lengths.clone(), 1);
    for dim in generate_permutation(rng, lengths.len()) {
        strides[dim] = inner_span * [1, 1, 1, 2, 3][rng.usize(..5)];
        inner_span = strides[dim] * lengths[dim];
    }
    DynDescriptor::strided(&lengths, &strides).unwrap()
}

#[derive(Clone, Debug)]
pub enum Transform {
    Permute(Vec<usize>),
    Pad(usize, i64, i64),
    Offset(usize, i64),
    Slice(usize, i64, i64),
    Freeze(usize, i64),
    Replicate(usize, i64),
    Embed(usize, Vec<i64>, Vec<i64>),
    Unmerge(usize, Vec<i64>),
    Merge(Vec<usize>),
    Modulo(usize, i64, i64),
    Xor(usize, usize),
    Swizzle(usize, usize, Swizzle),
    Gather(usize, Vec<i64>),
}

impl Transform {
    /// Generates a transform, which may be invalid for `lengths`.
    fn generate(rng: &mut Rng, lengths: &[i64]) -> Self {
        let order = generate_permutation(rng, lengths.len());
        let (dim, other_dim, length) = (order[0], order[order.len() - 1], lengths[order[0]]);
        let mut generate_power_of_two = || 1 << rng.u32(0..3);
        let swizzle = Swizzle {
            vector: generate_power_of_two(),
            rows_per_phase: generate_power_of_two(),
            phases: generate_power_of_two(),
        };
        let (index, small_count) = (rng.i64(0..length), rng.i64(1..=4));
        match rng.u8(0..15) {
            0 => Self::Permute(order),
            1 => Self::Pad(dim, rng.i64(0..=4), small_count),
            2 => Self::Offset(dim, rng.i64(-2..=2)),
            3 => Self::Slice(dim, index, rng.i64(index + 1..=length)),
            4 => Self::Freeze(dim, index),
            5 => Self::Replicate(rng.usize(..=lengths.len()), small_count),
            6 => Self::Embed(
                dim,
                vec![small_count, index / 2 + 1],
                vec![rng.i64(0..=4), rng.i64(1..=2)],
            ),
            7 => Self::Unmerge(dim, vec![length / small_count, small_count]),
            8 => Self::Unmerge(dim, vec![2, length / 2 / small_count, small_count]),
            9 | 10 => Self::Merge(order[..rng.usize(1..=order.len())].to_vec()),
            11 => Self::Modulo(dim, index + 1, length.saturating_add(small_count - 2)),
            12 => Self::Xor(other_dim, dim),
            13 => Self::Swizzle(other_dim, dim, swizzle),
            _ => Self::Gather(
                dim,
                (0..small_count).map(|_| rng.i64(-1..=length)).collect(),
            ),
        }
    }

    pub fn apply(&self, chain: &DynChain) -> Result<DynChain, DescriptorError> {
        match *self {
            Self::Permute(ref order) => chain.permute(order),
            Self::Pad(dim, left, right) => chain.pad(dim, left, right),
            Self::Offset(dim, shift) => chain.offset(dim, shift),
            Self::Slice(dim, start, end) => chain.slice(dim, start, end),
            Self::Freeze(dim, index) => chain.freeze(dim, index),
            Self::Replicate(dim, length) => chain.replicate(dim, length),
            Self::Embed(dim, ref lengths, ref coefficients) => {
                chain.embed(dim, lengths, coefficients)
            }
            Self::Unmerge(dim, ref parts) => chain.unmerge(dim, parts),
            Self::Merge(ref dims) => chain.merge(dims),
            Self::Modulo(dim, modulus, length) => chain.modulo(dim, modulus, length),
            Self::Xor(row, column) => chain.xor(row, column),
            Self::Swizzle(row, column, swizzle) => chain.swizzle(row, column, swizzle),
            Self::Gather(dim, ref entries) => chain.gather(dim, entries.len() as i64),
        }
    }

    /// Converts the upper `index` in place to the lower index, whose lengths are `lengths`.
    fn lower_index(&self, lengths: &[i64], index: &mut Vec<i64>) {
        match *self {
            Self::Permute(ref order) => {
                for (&dim, value) in order.iter().zip(index.clone()) {
                    index[dim] = value;
                }
            }
            Self::Pad(dim, left, _) => index[dim] -= left,
            Self::Offset(dim, shift) | Self::Slice(dim, shift, _) => index[dim] += shift,
            Self::Freeze(dim, value) => index.insert(dim, value),
            Self::Replicate(dim, _) => _ = index.remove(dim),
            Self::Embed(dim, _, ref coefficients) => {
                let value = coefficients
                    .iter()
                    .map(|coefficient| coefficient * index.remove(dim))
                    .sum();
                index.insert(dim, value);
            }
            Self::Unmerge(dim, ref parts) => {
                let value = parts
                    .iter()
                    .fold(0, |value, part| value * part + index.remove(dim));
                index.insert(dim, value);
            }
            Self::Merge(ref dims) => {
                let mut quotient = index.remove(*dims.iter().min().unwrap());
                for dim in (0..lengths.len()).filter(|dim| dims.contains(dim)) {
                    index.insert(dim, 0);
                }
                for &dim in dims.iter().rev() {
                    (index[dim], quotient) = (quotient % lengths[dim], quotient / lengths[dim]);
                }
            }
            Self::Modulo(dim, modulus, _) => index[dim] %= modulus,
            Self::Xor(row, column) => index[column] ^= index[row] % lengths[column],
            Self::Swizzle(row, column, swizzle) => {
                index[column] ^=
                    index[row] / swizzle.rows_per_phase % swizzle.phases * swizzle.vector
            }
            Self::Gather(dim, ref entries) => index[dim] = entries[index[dim] as usize],
        }
    }
}

/// A chain, with the list of transforms that the reference evaluates.
#[derive(Debug)]
pub struct ChainSample {
    pub chain: DynChain,
    pub table: Vec<i64>,
    /// Each transform, with its lower lengths.
    pub transforms: Vec<(Transform, Vec<i64>)>,
}

impl ChainSample {
    /// Generates up to six transforms that satisfy `filter`, over a non-empty `base` of rank at
    /// least 1.
    pub fn generate_with_base(
        rng: &mut Rng,
        base: DynDescriptor,
        filter: impl Fn(&Transform) -> bool,
    ) -> Self {
        let mut sample = Self {
            chain: base.into(),
            table: Vec::new(),
            transforms: Vec::new(),
        };
        let transform_count = rng.usize(1..=6);
        while sample.transforms.len() < transform_count {
            let transform = Transform::generate(rng, sample.chain.lengths());
            let is_usable =
                |chain: &DynChain| chain.rank() > 0 && chain.elements() > 0 && filter(&transform);
            let Some(chain) = transform.apply(&sample.chain).ok().filter(is_usable) else {
                continue;
            };
            if let Transform::Gather(_, entries) = &transform {
                sample.table.extend(entries);
            }
            sample
                .transforms
                .push((transform, sample.chain.lengths().to_vec()));
            sample.chain = chain;
        }
        sample
    }

    /// Generates a chain small enough to check exhaustively.
    pub fn generate_small(rng: &mut Rng) -> Self {
        let base = generate_nested_layout(rng);
        Self::generate_with_base(rng, base, |_| true)
    }

    /// Generates a chain with lengths and offsets up to 2^60, and some negative strides.
    pub fn generate_huge(rng: &mut Rng) -> Self {
        let rank = rng.u32(1..=3);
        let lengths: Vec<_> = (0..rank)
            .map(|_| (1 + (rng.i64(0..1 << (57 / rank)) >> rng.u32(..8))) << rng.u32(..2))
            .collect();
        let base = DynDescriptor::packed(&lengths)
            .unwrap()
            .step(0, [1, -1][rng.usize(..2)])
            .unwrap();
        Self::generate_with_base(rng, base, |_| true)
    }

    /// Generates an index that is usually in bounds, and often at a boundary.
    pub fn generate_index(&self, rng: &mut Rng) -> Vec<i64> {
        let generate_component = |&length: &i64| match rng.u8(0..24) {
            0 => -1,
            1 => length,
            2..5 => length - 1,
            _ => rng.i64(0..length),
        };
        self.chain
            .lengths()
            .iter()
            .map(generate_component)
            .collect()
    }

    /// Computes the expected result of `locate_with_table` for `index`.
    pub fn compute_expected_offset(&self, index: &[i64]) -> Option<i64> {
        let check_bounds = |index: &[i64], lengths: &[i64]| {
            assert_eq!(index.len(), lengths.len());
            index
                .iter()
                .zip(lengths)
                .all(|(i, &length)| (0..length).contains(i))
                .then_some(())
        };
        check_bounds(index, self.chain.lengths())?;
        let mut index = index.to_vec();
        for (transform, lengths) in self.transforms.iter().rev() {
            transform.lower_index(lengths, &mut index);
            check_bounds(&index, lengths)?;
        }
        Some(
            compute_reference_offset(self.chain.base(), &index)
                .try_into()
                .unwrap(),
        )
    }
}
