//! The tile layouts of the AMD prefill kernel, for each target and padded `head_dim`.
//!
//! Both GEMMs are transposed (`S^T = K Q^T` and `O^T = V^T P^T`), so that each lane holds one
//! query, and K and V are the A operands. The rows of A, which the C++ names call slots, are a
//! permutation of the keys (for K) or of the columns (for V). It puts consecutive elements in one
//! lane's registers and avoids LDS bank conflicts.

use crate::descriptor::{
    Access, AmdArch, Banks, Chain, CppHeader, Descriptor, DescriptorError, Digit, Distribution,
    Holder, Mma, Swizzle,
};

type Result<T> = std::result::Result<T, DescriptorError>;

const THREAD_COUNT: i64 = 256;
/// The number of 16-bit elements in a 16-byte vector.
const VECTOR_LENGTH: i64 = 8;
const KEY_DIM: usize = 0;
const COLUMN_DIM: usize = 1;

/// Generates the C++ namespace `hiptile::layouts::amd`.
pub fn generate_header() -> CppHeader {
    let mut header = CppHeader::new("amd");
    // A generic target uses the layouts of gfx1100 or gfx1201.
    for arch in AmdArch::ALL.into_iter().filter(|arch| !arch.is_generic()) {
        for head_dim in [64, 128, 256] {
            let layouts = generate_tile_layouts(arch, head_dim);
            header = header
                .nest(&layouts.unwrap_or_else(|error| panic!("{arch}, d{head_dim}: {error}")));
        }
    }
    header
}

fn generate_tile_layouts(arch: AmdArch, head_dim: i64) -> Result<CppHeader> {
    // Before gfx950, two 32x32x8 instructions consume the operands of one 32x32x16.
    let mma = if arch.is_cdna() {
        Mma::MFMA_32X32X16
    } else {
        Mma::of(arch)[0]
    };
    let accumulator_vector_length = mma.c.vector_length(0);
    // The K and V tiles together use at most 32 KiB.
    let block_n = if head_dim > 128 { 32 } else { 64 };

    // K is stored as [vector, A row, element]. The vectors of one key are written by one
    // instruction, so they must be in different banks. Padding needs fewer address registers than a
    // swizzle, but on gfx90a and gfx942 two unpadded workgroups already fill the LDS.
    let is_swizzled = matches!(arch, AmdArch::Gfx90a | AmdArch::Gfx942);
    let (phases, k_padded_rows) = if is_swizzled {
        (8, block_n)
    } else {
        (1, block_n + 1)
    };
    let swizzle = Swizzle {
        vector: 1,
        rows_per_phase: 1,
        phases,
    };
    let k_storage = Descriptor::strided(
        [head_dim / VECTOR_LENGTH, block_n, VECTOR_LENGTH],
        [k_padded_rows * VECTOR_LENGTH, VECTOR_LENGTH, 1],
    )?;
    let k_operand = Chain::new(k_storage)
        .swizzle(0, 1, swizzle)?
        .merge([0, 2])?
        .permute([1, 0])?;
    let key_factors = [
        block_n / 16,
        VECTOR_LENGTH / accumulator_vector_length,
        2,
        accumulator_vector_length,
    ];
    let k_tile = k_operand.unmerge(0, key_factors)?.merge([0, 2, 1, 3])?;
    let key_to_a_row = Chain::new(Descriptor::packed([block_n])?).unmerge(0, key_factors)?;
    check_score_register_order(&mma, &key_to_a_row.merge([0, 2, 1, 3])?)?;

    // V is stored as [vector of keys, A row, key]. Columns at a stride of 8 are written by one
    // instruction, so they map to adjacent A rows.
    let v_storage = Chain::new(Descriptor::packed([
        block_n / VECTOR_LENGTH,
        head_dim,
        VECTOR_LENGTH,
    ])?);
    let v_operand = v_storage.merge([0, 2])?.permute([1, 0])?;
    let vector_split_count = if accumulator_vector_length == VECTOR_LENGTH {
        2
    } else {
        1
    };
    let v_tile = v_operand.unmerge(
        0,
        [
            head_dim / 64,
            VECTOR_LENGTH / vector_split_count,
            vector_split_count,
            8,
        ],
    )?;
    let v_tile = v_tile.merge([0, 3, 2, 1])?.permute([1, 0])?;
    let columns = Chain::new(Descriptor::packed([head_dim])?);
    let a_row_to_column = columns
        .unmerge(
            0,
            [
                head_dim / 64,
                8,
                vector_split_count,
                VECTOR_LENGTH / vector_split_count,
            ],
        )?
        .merge([0, 3, 2, 1])?;
    for a_row in 0..head_dim {
        let column = a_row_to_column.locate([a_row]);
        assert_eq!(
            column.and_then(|column| v_tile.locate([0, column])),
            v_operand.locate([a_row, 0])
        );
    }

    let keys_per_thread = block_n * head_dim / VECTOR_LENGTH / THREAD_COUNT;
    let register_digits = [
        Digit::along(KEY_DIM, keys_per_thread, 1),
        Digit::along(COLUMN_DIM, VECTOR_LENGTH, 1),
    ];
    let k_copy = make_copy_distribution(arch, [block_n, head_dim], register_digits)?;
    let v_copy = make_copy_distribution(
        arch,
        [block_n, head_dim],
        [register_digits[1], register_digits[0]],
    )?;
    let accesses = [
        (Access::Write, &k_tile, &k_copy, 16),
        (Access::Read, &k_operand, &mma.a, 16),
        (
            Access::Write,
            &v_tile,
            &v_copy,
            2 * keys_per_thread as usize,
        ),
        (Access::Read, &v_operand, &mma.a, 16),
    ];
    for (access, tile, distribution, expected_bytes) in accesses {
        tile.check_no_overlap()?;
        assert_eq!(
            Banks::of(arch).check_conflict_free(access, tile, distribution, 2)?,
            expected_bytes
        );
    }

    k_tile.check_inside(k_padded_rows * head_dim)?;
    v_tile.check_inside(block_n * head_dim)?;

    Ok(CppHeader::new(&format!("{arch}::d{head_dim}"))
        .constant("key_elements", k_padded_rows * head_dim)
        .constant("key_swizzle", (phases - 1) * VECTOR_LENGTH)
        .chain("Keys", &k_tile)
        .chain("KeySlots", &k_operand)
        .chain("Values", &v_tile)
        .chain("ValueSlots", &v_operand)
        .chain("ColumnOfSlot", &a_row_to_column)
        .distribution("Copy", &k_copy))
}

/// The distribution for copying a KV block, indexed as [key, column], to the LDS. A thread copies
/// one vector from each of `keys_per_thread` consecutive keys, eight lanes copy one cache line, and
/// a wave copies at most 16 keys, which are in one page of 16 tokens.
fn make_copy_distribution(
    arch: AmdArch,
    lengths: [i64; 2],
    registers: [Digit; 2],
) -> Result<Distribution<2>> {
    let [block_n, head_dim] = lengths;
    let keys_per_thread = block_n * head_dim / VECTOR_LENGTH / THREAD_COUNT;
    let modes = [
        (KEY_DIM, block_n / 8, 8),
        (COLUMN_DIM, head_dim / 64, 64),
        (KEY_DIM, 8 / keys_per_thread, keys_per_thread),
        (COLUMN_DIM, 8, VECTOR_LENGTH),
    ];
    let bits = modes.into_iter().flat_map(|(tile_dim, length, stride)| {
        (0..length.ilog2())
            .rev()
            .map(move |bit| Digit::along(tile_dim, 2, stride << bit))
    });
    let bits: Vec<_> = bits.collect();
    let (waves, lanes) = bits.split_at(bits.len() - arch.wave_size().ilog2() as usize);
    Distribution::new(lengths, waves, lanes, &registers)
}

/// Checks that a lane's score register `i` belongs to key `16 * (i / 8) + 8 * half_wave + i % 8`.
/// The masks rely on this order, and it makes eight scores one half wave's fragment of the B
/// operand `P^T`.
fn check_score_register_order(mma: &Mma, key_to_a_row: &Chain<1>) -> Result<()> {
    let (size_mn, [block_n]) = (mma.c.lengths()[0], key_to_a_row.lengths());
    for (Holder { lane, register, .. }, [a_row, query]) in
        mma.c.repeat_to([block_n, size_mn])?.assignments()
    {
        let key = 16 * (register / VECTOR_LENGTH)
            + VECTOR_LENGTH * (lane / size_mn)
            + register % VECTOR_LENGTH;
        assert_eq!(
            (key_to_a_row.locate([key]), query),
            (Some(a_row), lane % size_mn)
        );
    }
    Ok(())
}
