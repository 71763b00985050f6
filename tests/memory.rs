//! The host memory that a call allocates beyond its inputs and outputs. The tests count every allocation
//! of the process, so they run serially in a separate test binary.

#[macro_use]
mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hiptile::check::{Case, Fixture, PagePlacement, read_floats};
use hiptile::{
    Backend, Capacity, DType, Error, PageTable, PlanOptions, PrefillPlan, Qkv, RunOptions, Stream,
    Tensor, bf16,
};

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static PEAK_BYTES: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn record_allocation(layout: Layout) {
    PEAK_BYTES.fetch_max(
        LIVE_BYTES.fetch_add(layout.size(), SeqCst) + layout.size(),
        SeqCst,
    );
}

// SAFETY: every call is forwarded unchanged to `System`.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout);
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout);
        // SAFETY: the caller guarantees that `layout` has a nonzero size.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller guarantees that this allocator returned `pointer` for `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn lock_allocation_counters() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    hiptile::set_num_threads(2).unwrap();
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the result of `work`, and its peak allocation in bytes.
fn measure_peak_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let initial_bytes = LIVE_BYTES.load(SeqCst);
    PEAK_BYTES.store(initial_bytes, SeqCst);
    (work(), PEAK_BYTES.load(SeqCst) - initial_bytes)
}

/// The peak allocation while one sequence of `token_count` is planned and run.
fn measure_prefill_bytes(token_count: usize, pool_page_count: usize) -> usize {
    let case = Case {
        heads: (1, 1),
        head_dims: (16, 16),
        page_placement: PagePlacement::Scattered(pool_page_count),
        ..Case::new(&[(token_count, token_count)])
    };
    let mut fixture = Fixture::new(Stream::cpu(), &case).unwrap();
    let tables = fixture.upload_indices(fixture.indices()).unwrap();
    let ((), peak_bytes) = measure_peak_bytes(|| {
        let mut plan = fixture.create_plan(&tables).unwrap();
        fixture.run(&mut plan).unwrap();
    });
    assert_eq!(fixture.verify().unwrap().failure, None);
    peak_bytes
}

#[test]
fn memory_is_independent_of_pair_count_and_pool_size() {
    let _lock = lock_allocation_counters();
    let baseline_bytes = measure_prefill_bytes(1024, 1024);
    // One bit per (query, key) pair would be 32 MiB, and one bit per page of the pool 2 MiB.
    let (long_sequence_bytes, large_pool_bytes) = (
        measure_prefill_bytes(16_384, 1024),
        measure_prefill_bytes(1024, 1 << 24),
    );
    // A plan has partial results for a few tiles per processor.
    let processor_count = std::thread::available_parallelism().unwrap().get().max(2);
    assert!(
        long_sequence_bytes < baseline_bytes + (processor_count << 18)
            && large_pool_bytes < baseline_bytes + (1 << 19),
        "{baseline_bytes}, {long_sequence_bytes} and {large_pool_bytes} bytes"
    );
}

/// Zero queries and keys, and V rows of 1 and 3, in a pool of page size 1.
struct Layer {
    zeros: Tensor,
    values: Tensor,
}

impl Layer {
    fn new(backend: Backend) -> Self {
        let stream = Stream::new(backend.device(0).unwrap()).unwrap();
        let values = [1.0, 3.0].map(|value| [bf16::from_f32(value); 8]);
        Self {
            zeros: Tensor::zeros(&stream, DType::BF16, &[2, 1, 8]).unwrap(),
            values: Tensor::from_slice(&stream, values.as_flattened(), &[2, 1, 8]).unwrap(),
        }
    }

    fn view_qkv(&self) -> Qkv<'_> {
        Qkv {
            q: self.zeros.view(),
            k_cache: self.zeros.view(),
            v_cache: self.values.view(),
        }
    }

    /// Returns the first output element of each of the two queries.
    fn run(&self, plan: &mut PrefillPlan, qkv: &Qkv<'_>) -> hiptile::Result<[f32; 2]> {
        let mut out = Tensor::empty(qkv.q.stream(), DType::BF16, &[2, 1, 8])?;
        plan.run(qkv, &RunOptions::default(), &mut out.view_mut()?, None)?;
        read_floats(out.view()).map(|out| [out[0], out[8]])
    }
}

on_every_backend! {
    fn plan_copies_only_the_used_block_table_entries(backend: Backend) {
        let (_lock, layer) = (lock_allocation_counters(), Layer::new(backend));
        let (qkv, options) = (layer.view_qkv(), PlanOptions::default());
        let mut plan = PrefillPlan::new(&qkv, &[0], &PageTable::ragged(&[0]), &options).unwrap();
        let mut page_ids = vec![-1; 2 << 20];
        (page_ids[0], page_ids[1 << 20], page_ids[(1 << 20) + 1]) = (1, 0, 1);
        let page_ids = Tensor::from_slice(qkv.q.stream(), &page_ids, &[2, 1 << 20]).unwrap();
        for column_count in [1 << 20, 1 << 19] {
            let table = page_ids.view().map(|layout| layout.slice(1, 0, column_count)).unwrap();
            let (result, peak_bytes) =
                measure_peak_bytes(|| plan.update(&[0, 1, 2], &PageTable::blocks(table, &[1, 2])));
            assert_eq!((result, layer.run(&mut plan, &qkv)), (Ok(()), Ok([3.0, 2.0])));
            assert!(peak_bytes < 1 << 18, "{peak_bytes} bytes");
        }
    }

    fn corrupt_indptr_is_rejected_before_allocation(backend: Backend) {
        const CORRUPT_OFFSET: i32 = 1 << 29;
        let (_lock, layer) = (lock_allocation_counters(), Layer::new(backend));
        let (qkv, default_options) = (layer.view_qkv(), PlanOptions::default());
        let capacity = Capacity { tokens: 2, sequences: 2, pages: 2 };
        for options in [&default_options, &default_options.clone().capacity(capacity)] {
            let mut plan = PrefillPlan::new(&qkv, &[0], &PageTable::ragged(&[0]), options).unwrap();
            for (qo_indptr, kv_indptr) in [
                ([0, 1, 2], [0, CORRUPT_OFFSET, 2]),
                ([0, 1, 2], [0, 1, CORRUPT_OFFSET]),
                ([0, 1, CORRUPT_OFFSET], [0, 1, 2]),
            ] {
                let (result, peak_bytes) = measure_peak_bytes(|| {
                    plan.update(&qo_indptr, &PageTable::ragged(&kv_indptr))?;
                    layer.run(&mut plan, &qkv)
                });
                assert!(
                    matches!(
                        result,
                        Err(Error::Sequence { .. } | Error::Shape { .. } | Error::Argument { .. })
                    ),
                    "{result:?}"
                );
                assert!(peak_bytes < 1 << 18, "{peak_bytes} bytes");
            }
            plan.update(&[0, 1, 2], &PageTable::ragged(&[0, 1, 2])).unwrap();
            assert_eq!(layer.run(&mut plan, &qkv), Ok([1.0, 3.0]));
        }
    }

    fn large_kv_offsets_are_accepted_with_a_large_enough_cache(backend: Backend) {
        const KEY_COUNT: i32 = 1 << 23;
        let (_lock, layer) = (lock_allocation_counters(), Layer::new(backend));
        let (small_qkv, options) = (layer.view_qkv(), PlanOptions::default());
        let mut plan =
            PrefillPlan::new(&small_qkv, &[0], &PageTable::ragged(&[0]), &options).unwrap();
        plan.update(&[0, 2], &PageTable::ragged(&[KEY_COUNT - 3, KEY_COUNT])).unwrap();
        layer.run(&mut plan, &small_qkv).unwrap_err();
        let [k_cache, v_cache] = [small_qkv.k_cache, small_qkv.v_cache].map(|cache| {
            cache.map(|layout| layout.select(0, 1)?.broadcast(&[KEY_COUNT.into(), 1, 8])).unwrap()
        });
        assert_eq!(layer.run(&mut plan, &Qkv { k_cache, v_cache, ..small_qkv }), Ok([3.0; 2]));
    }
}
