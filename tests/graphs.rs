//! Workspace memory and captured graphs, in the emulator. These tests measure the device's free memory,
//! so they run serially in a separate process.
#![cfg(target_os = "linux")]

#[path = "common/hip.rs"]
mod hip;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hip::{ExternalStream, GraphExec, Handle, call_hip};
use hiptile::check::{Case, Fixture, IndexTensors};
use hiptile::device::Buffer;
use hiptile::views::{Reduction, Scan, ScanOptions};
use hiptile::{Backend, Capacity, DType, Device, PageTable, PlanOptions, PrefillPlan, Qkv, Tensor};
use rstest::rstest;

const HIP_ERROR_NOT_FOUND: i32 = 500;
const MIB: usize = 1 << 20;
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);

/// Exclusive use of the device, and a stream that can be captured.
struct TestContext {
    device: Device,
    external: ExternalStream,
    _lock: MutexGuard<'static, ()>,
}

impl TestContext {
    fn new() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        let _lock = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        let device = Backend::Rocm.device(0).unwrap();
        device.empty_cache();
        Self {
            device,
            external: ExternalStream::new(device),
            _lock,
        }
    }

    fn get_free_bytes(&self) -> usize {
        self.device.get_memory_info().unwrap().unwrap().free
    }

    /// The free memory when no block is cached or waiting to be released.
    fn get_free_bytes_without_cache(&self) -> usize {
        self.device.empty_cache();
        self.get_free_bytes()
    }

    /// The batch uses split-KV, so a run writes partial results and then merges them.
    fn create_fixture(&self, seed: u64, tables_on_device: bool) -> (Fixture, IndexTensors) {
        let case = Case {
            heads: (2, 1),
            head_dims: (16, 16),
            batch_invariant: true,
            tables_on_device,
            seed,
            ..Case::new(&[(1, 4200)])
        };
        let fixture = Fixture::new(&self.external.stream, &case).unwrap();
        let tables = fixture.upload_indices(fixture.indices()).unwrap();
        (fixture, tables)
    }

    /// A plan whose workspace holds a mask of `mask_bytes`, a multiple of 4096.
    fn create_masked_plan(&self, mask_bytes: usize) -> PrefillPlan {
        let (query_count, key_count) = (mask_bytes as i64 / 4096, 4096);
        let [q, kv] = [query_count, key_count].map(|count| {
            Tensor::empty(&self.external.stream, DType::BF16, &[count, 1, 16]).unwrap()
        });
        let qkv = Qkv {
            q: q.view(),
            k_cache: kv.view(),
            v_cache: kv.view(),
        };
        let mask = Tensor::empty(&self.external.stream, DType::Bool, &[mask_bytes as i64]).unwrap();
        let mut options = PlanOptions::default();
        options.mask = Some(mask.view());
        PrefillPlan::new(
            &qkv,
            &[0, query_count],
            &PageTable::ragged(&[0, key_count]),
            &options,
        )
        .unwrap()
    }
}

impl GraphExec {
    /// Returns whether the graph has a node with `index`.
    fn run_node(&self, index: usize) -> bool {
        let status = call_hip!(hiptileEmulatorRunNode(self.0 => Handle, index => usize));
        assert!(
            [0, HIP_ERROR_NOT_FOUND].contains(&status),
            "node {index} failed with {status}"
        );
        status == 0
    }
}

/// Interleaves the replays of two graphs, node by node. Returns the node count of each.
fn launch_interleaved(graphs: &[GraphExec; 2]) -> usize {
    let run_nodes =
        |index: &usize| graphs.each_ref().map(|graph| graph.run_node(*index)) == [true; 2];
    (0..).take_while(run_nodes).count()
}

#[track_caller]
fn assert_correct(fixture: &Fixture) {
    assert_eq!(fixture.verify().unwrap().failure, None);
}

#[rstest]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_overlapping_runs_of_one_plan_are_correct(
    #[values(false, true)] has_capacity: bool,
) {
    let context = TestContext::new();
    let (mut first, tables) = context.create_fixture(1, false);
    let (mut second, _) = context.create_fixture(2, false);
    let mut options = first.get_plan_options(&tables);
    options.capacity = has_capacity.then_some(Capacity {
        tokens: 1,
        sequences: 1,
        pages: 300,
    });
    let qkv = first.view_qkv().unwrap();
    let mut plan =
        PrefillPlan::new(&qkv, tables.qo_indptr(), &tables.page_table(), &options).unwrap();
    // `second` is read through the page table of `first`, so its uncaptured run is the reference.
    second.run(&mut plan).unwrap();
    let expected_hash = second.hash_results().unwrap();
    second.poison_outputs().unwrap();

    let graphs = [&mut first, &mut second]
        .map(|fixture| context.external.capture(|| fixture.run(&mut plan).unwrap()));
    assert_eq!(
        launch_interleaved(&graphs),
        2,
        "the nodes are the attention and the merge"
    );
    assert_correct(&first);
    assert_eq!(second.hash_results().unwrap(), expected_hash);

    first.poison_outputs().unwrap();
    graphs[0].run_node(0);
    second.run(&mut plan).unwrap();
    graphs[0].run_node(1);
    assert_correct(&first);
}

#[rstest]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_overlapping_one_shot_calls_are_correct(
    #[values(false, true)] tables_on_device: bool,
) {
    let context = TestContext::new();
    let mut calls = [1, 2].map(|seed| context.create_fixture(seed, tables_on_device));
    let graphs = (calls.each_mut()).map(|(fixture, tables)| {
        context
            .external
            .capture(|| fixture.run_one_shot(tables).unwrap())
    });
    // A block that the graphs did not retain would be freed here.
    context.device.empty_cache();
    assert_eq!(
        launch_interleaved(&graphs),
        2 + usize::from(tables_on_device)
    );
    calls
        .iter()
        .for_each(|(fixture, _)| assert_correct(fixture));
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_overlapping_reductions_and_scans_are_correct() {
    const LENGTH: usize = 1 << 17;
    let context = TestContext::new();
    let stream = &context.external.stream;
    let mut calls = [1f32, 2.0].map(|value| {
        let input = Tensor::from_slice(stream, &vec![value; LENGTH], &[LENGTH as i64]).unwrap();
        let sum = Tensor::empty(stream, DType::F32, &[]).unwrap();
        let scan = Tensor::empty(stream, DType::F32, &[LENGTH as i64]).unwrap();
        (value, input, sum, scan)
    });
    let graphs = calls.each_mut().map(|(_, input, sum, scan)| {
        context.external.capture(|| {
            let (mut sum, mut scan) = (sum.view_mut().unwrap(), scan.view_mut().unwrap());
            Reduction::Sum
                .run_into(input.view(), None, false, &mut sum)
                .unwrap();
            Scan::Sum
                .run_into(input.view(), 0, ScanOptions::default(), &mut scan)
                .unwrap();
        })
    });
    assert_eq!(
        launch_interleaved(&graphs),
        4,
        "both operations must use scratch"
    );
    for (value, _, sum, scan) in calls {
        let expected: Vec<_> = (1..=LENGTH).map(|count| count as f32 * value).collect();
        assert_eq!(sum.to_vec::<f32>().unwrap(), expected[LENGTH - 1..]);
        assert!(scan.to_vec::<f32>().unwrap() == expected);
    }
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_graph_outlives_its_plan_and_layers_share_scratch() {
    let context = TestContext::new();
    let (mut fixture, tables) = context.create_fixture(1, false);
    fixture.run_one_shot(&tables).unwrap();
    let initial_bytes = context.get_free_bytes_without_cache();
    let mut measure_graph = |layer_count| {
        let mut plan = fixture.create_plan(&tables).unwrap();
        let graph = context
            .external
            .capture(|| (0..layer_count).for_each(|_| fixture.run(&mut plan).unwrap()));
        drop(plan);
        let graph_bytes = initial_bytes - context.get_free_bytes_without_cache();
        fixture.poison_outputs().unwrap();
        assert!(graph.run_node(0) && graph.run_node(1));
        assert_correct(&fixture);
        drop(graph);
        assert_eq!(context.get_free_bytes_without_cache(), initial_bytes);
        graph_bytes
    };
    assert_eq!(measure_graph(1), measure_graph(40));
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_plan_made_in_a_capture_also_runs_uncaptured() {
    let context = TestContext::new();
    let (mut fixture, tables) = context.create_fixture(1, false);
    let mut plan = None;
    drop(context.external.capture(|| {
        fixture
            .run(plan.insert(fixture.create_plan(&tables).unwrap()))
            .unwrap()
    }));
    context.device.empty_cache();
    fixture.run(plan.as_mut().unwrap()).unwrap();
    assert_correct(&fixture);
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_replay_follows_an_update_on_another_stream() {
    let context = TestContext::new();
    let (mut fixture, tables) = context.create_fixture(1, false);
    let mut indices = fixture.indices().clone();
    indices.qo_indptr[1] = 0;
    let empty = fixture.upload_indices(&indices).unwrap();
    let options = (fixture.get_plan_options(&empty)).capacity(Capacity {
        tokens: 1,
        sequences: 1,
        pages: 300,
    });
    let qkv = fixture.view_qkv().unwrap();
    let mut plan =
        PrefillPlan::new(&qkv, empty.qo_indptr(), &empty.page_table(), &options).unwrap();
    let graph = context.external.capture(|| fixture.run(&mut plan).unwrap());
    plan.update(empty.qo_indptr(), &empty.page_table()).unwrap();
    let other = ExternalStream::new(context.device);
    // The stream of the plan's last use is capturing during this update.
    context.external.capture(|| {
        plan.set_stream(&other.stream).unwrap();
        plan.update(tables.qo_indptr(), &tables.page_table())
            .unwrap();
    });
    graph.launch(&other);
    other.stream.synchronize().unwrap();
    assert_correct(&fixture);
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_destroyed_graphs_release_memory_without_another_call() {
    let context = TestContext::new();
    let case = Case {
        tables_on_device: true,
        ..Case::new(&[(2000, 1), (1, 9000)])
    };
    let mut fixture = Fixture::new(
        &context.external.stream,
        &Case {
            heads: (2, 1),
            head_dims: (128, 128),
            ..case
        },
    )
    .unwrap();
    let tables = fixture.upload_indices(fixture.indices()).unwrap();
    drop(
        context
            .external
            .capture(|| fixture.run_one_shot(&tables).unwrap()),
    );
    let initial_bytes = context.get_free_bytes_without_cache();
    let graphs = [(); 20].map(|()| {
        context
            .external
            .capture(|| fixture.run_one_shot(&tables).unwrap())
    });
    assert!(initial_bytes - context.get_free_bytes() > 20 * MIB);
    drop(graphs);
    let start = Instant::now();
    while context.get_free_bytes() != initial_bytes {
        assert!(
            start.elapsed() < RELEASE_TIMEOUT,
            "the graphs' memory was not freed"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_emulated_cache_is_bounded_and_freed_before_out_of_memory() {
    let context = TestContext::new();
    drop(context.create_masked_plan(MIB));
    let initial_bytes = context.get_free_bytes_without_cache();
    drop([100, 100, 100, 300].map(|mebibytes| context.create_masked_plan(mebibytes * MIB)));
    let cached_bytes = initial_bytes - context.get_free_bytes();
    assert!(
        (100 * MIB..=256 * MIB).contains(&cached_bytes),
        "{cached_bytes} bytes are cached"
    );
    Buffer::new(&context.external.stream, initial_bytes).unwrap();
}
