//! Safe code cannot access memory out of bounds, or free memory that a queued kernel uses.
//! `tests/borrows.md` has the misuses that fail to compile.

use std::fs::File;

use hiptile::check::read_floats;
use hiptile::descriptor::{DescriptorError, DynDescriptor};
use hiptile::device::Buffer;
use hiptile::{
    Backend, DType, Error, PageTable, PlanOptions, Qkv, RunOptions, View, bf16, prefill,
};
use memmap2::{MmapMut, MmapOptions};

use crate::{create_stream, make_constant_rows, run_unpaged_prefill, view_qkv};

on_every_backend! {
    fn views_and_copies_stay_within_their_allocation(backend: Backend) {
        let mut buffer = Buffer::new(&create_stream(backend), 24).unwrap();
        let packed = DynDescriptor::packed(&[2, 3]).unwrap();
        buffer.view(DType::F32, packed).unwrap();
        let reversed = DynDescriptor::strided(&[2], &[-1]).unwrap();
        for out_of_bounds in
            [packed.with_offset(1).unwrap(), packed.with_offset(-1).unwrap(), reversed]
        {
            let error = buffer.view(DType::F32, out_of_bounds).unwrap_err();
            assert!(
                matches!(error, Error::Descriptor(DescriptorError::BufferOutOfBounds { .. })),
                "{error:?}"
            );
        }
        assert!(
            buffer.view(DType::F32, packed).unwrap().map(|layout| layout.with_offset(1)).is_err()
        );
        assert!(matches!(
            buffer.write(21, &[0; 4]),
            Err(Error::Limit { value: 25, limit: 24, .. })
        ));
        assert!(matches!(buffer.write(usize::MAX, &[0; 4]), Err(Error::Limit { .. })));
        assert!(matches!(buffer.copy_within(0..8, 20), Err(Error::Limit { .. })));
    }

    fn a_writable_view_never_overlaps_itself(backend: Backend) {
        let mut buffer = Buffer::new(&create_stream(backend), 64).unwrap();
        for strides in [[0, 1], [2, 1]] {
            let error = buffer
                .view_mut(DType::F32, DynDescriptor::strided(&[2, 3], &strides).unwrap())
                .unwrap_err();
            assert!(
                matches!(error, Error::Descriptor(DescriptorError::Overlap { .. })),
                "{error:?}"
            );
        }
    }

    fn inputs_plan_and_stream_may_be_dropped_in_flight(backend: Backend) {
        let make_inputs = |stream: &_, value: f32| {
            [3, 1200, 1200]
                .map(|token_count| make_constant_rows(stream, &[token_count, 1, 64], |_| value))
        };
        let attention = run_unpaged_prefill(
            &view_qkv(&make_inputs(&create_stream(backend), 0.5)),
            &PlanOptions::default(),
        )
        .unwrap();
        // These allocations reuse the freed inputs and the workspace of the dropped plan.
        let next_inputs = make_inputs(attention.out.view().stream(), -8.0);
        let next_attention =
            run_unpaged_prefill(&view_qkv(&next_inputs), &PlanOptions::default()).unwrap();
        assert_eq!(read_floats(attention.out.view()).unwrap(), [0.5; 192]);
        assert_eq!(read_floats(next_attention.out.view()).unwrap(), [-8.0; 192]);
    }
}

/// Bytes that end at the end of a mapped file, so that reading past them raises SIGBUS.
struct GuardPageBuffer {
    map: MmapMut,
    bytes: std::ops::Range<usize>,
}

impl GuardPageBuffer {
    fn new(name: &str, bytes: &[u8]) -> Self {
        const PAGE_BYTES: usize = 64 << 10;
        let path = format!(
            "{}/guard-page-{}-{name}",
            env!("CARGO_TARGET_TMPDIR"),
            std::process::id()
        );
        let (file, end) = (
            File::create_new(&path).unwrap(),
            bytes.len().next_multiple_of(PAGE_BYTES),
        );
        std::fs::remove_file(path).unwrap();
        file.set_len(end as u64).unwrap();
        // SAFETY: the file is unlinked, so nothing else can modify it, and only its first `end` bytes are accessed.
        let mut map = unsafe {
            MmapOptions::new()
                .len(end + PAGE_BYTES)
                .map_mut(&file)
                .unwrap()
        };
        map[end - bytes.len()..end].copy_from_slice(bytes);
        Self {
            map,
            bytes: end - bytes.len()..end,
        }
    }

    fn view(&self, dtype: DType, lengths: &[i64]) -> View<'_> {
        View::from_bytes(
            &self.map[self.bytes.clone()],
            dtype,
            DynDescriptor::packed(lengths).unwrap(),
        )
        .unwrap()
    }
}

/// On a GPU, the emulator and compute-sanitizer detect reads past the inputs of every check.
#[test]
fn the_host_reads_nothing_past_the_last_page_id_query_or_key() {
    let page_ids: Vec<i32> = (0..128).collect();
    let page_ids = GuardPageBuffer::new("ids", bytemuck::cast_slice(&page_ids));
    let values = GuardPageBuffer::new(
        "values",
        bytemuck::cast_slice(&vec![bf16::from_f32(0.5); 2048 * 24]),
    );
    let view_at_end = |lengths: &[i64]| {
        let offset = 2048 * 24 - lengths.iter().product::<i64>();
        let buffer_view = values.view(DType::BF16, &[2048 * 24]);
        buffer_view
            .map(|_| DynDescriptor::packed(lengths)?.with_offset(offset))
            .unwrap()
    };
    for (q_len, last_page_len) in [(1, 16), (37, 16), (37, 10)] {
        let cache = view_at_end(&[128, 16, 1, 24]);
        let qkv = Qkv {
            q: view_at_end(&[q_len, 10, 24]),
            k_cache: cache,
            v_cache: cache,
        };
        let last_page_len = [last_page_len];
        let table = PageTable::csr(&[0, 128], page_ids.view(DType::I32, &[128]), &last_page_len);
        let causal = PlanOptions::default().causal(true);
        let attention =
            prefill(&qkv, &[0, q_len], &table, &causal, &RunOptions::default()).unwrap();
        assert!(
            read_floats(attention.out.view())
                .unwrap()
                .iter()
                .all(|&value| value == 0.5)
        );
    }
}
