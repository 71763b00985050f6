//! The library under HIP's rules for captures, events, streams and errors.
//!
//! Each test runs in its own process, which has the emulator's settings for that test. A real GPU
//! ignores those settings, and does not run the tests that have `emulated` in their names.
#![cfg(target_os = "linux")]

#[path = "../emulator/tests/common/child_process.rs"]
mod child_process;
#[path = "common/hip.rs"]
mod hip;

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::thread;

use child_process::run_in_child_process;
use hip::{ExternalStream, Handle, call_hip};
use hiptile::check::{Case, Fixture, IndexTensors};
use hiptile::device::Buffer;
use hiptile::{
    AppendOptions, Backend, Capacity, DType, Device, Error, PrefillPlan, Slots, State, Stream,
    Tensor, View, append_kv, f16, merge_states_into,
};
use rstest::rstest;
use serde_json::Value;

/// The last release in which an event cannot be synchronized while its stream is capturing, even if
/// it was recorded before the capture, and the first release in which it can.
const OLD_EVENT_RULES: &str = "7.2.0";
const NEW_EVENT_RULES: &str = "7.2.1";

const HIP_ERROR_OUT_OF_MEMORY: i32 = 2;

/// Runs `body` with the emulator's `settings`. Fails if it leaves a sticky error, or if the emulator
/// diagnoses a call, which includes the calls whose errors a destructor ignores.
fn run_on_device(settings: &[(&str, &str)], body: impl FnOnce(Device)) {
    let stderr = run_in_child_process(settings, || {
        body(Backend::Rocm.device(0).unwrap());
        assert_no_sticky_error();
    });
    assert!(!stderr.contains("emulator:"), "{stderr}");
}

#[track_caller]
fn assert_no_sticky_error() {
    assert_eq!(call_hip!(hipPeekAtLastError()), 0);
}

#[track_caller]
fn assert_correct(fixture: &Fixture) {
    assert_eq!(fixture.verify().unwrap().failure, None);
}

/// The second sequence uses split-KV, so a run has partial results in its workspace.
fn make_case(seed: u64) -> Case {
    Case {
        heads: (2, 1),
        head_dims: (16, 16),
        batch_invariant: true,
        seed,
        ..Case::new(&[(3, 40), (1, 4200)])
    }
}

fn create_fixture(stream: &Stream, case: &Case) -> (Fixture, IndexTensors) {
    let fixture = Fixture::new(stream, case).unwrap();
    let tables = fixture.upload_indices(fixture.indices()).unwrap();
    // Otherwise a test's first wait for this stream would also cover the fixture's own copies.
    stream.synchronize().unwrap();
    (fixture, tables)
}

fn create_plan_with_capacity(fixture: &Fixture, tables: &IndexTensors) -> PrefillPlan {
    let capacity = Capacity {
        tokens: 4,
        sequences: 2,
        pages: 300,
    };
    let (qkv, options) = (
        fixture.view_qkv().unwrap(),
        fixture.get_plan_options(tables).capacity(capacity),
    );
    PrefillPlan::new(&qkv, tables.qo_indptr(), &tables.page_table(), &options).unwrap()
}

fn update_plan(plan: &mut PrefillPlan, tables: &IndexTensors) {
    plan.update(tables.qo_indptr(), &tables.page_table())
        .unwrap();
}

/// Makes the next call of `function` return `code` and have no other effect.
fn inject_status(function: &CStr, code: i32) {
    call_hip!(hiptileEmulatorFailNext(function.as_ptr() => *const c_char, code => i32) -> ());
}

/// Returns the names of the kernels that `body` launches.
fn collect_kernel_names(body: impl FnOnce()) -> Vec<String> {
    call_hip!(hiptileEmulatorStartCounts() -> ());
    body();
    let reports = call_hip!(hiptileEmulatorTakeCounts() -> *const c_char);
    // SAFETY: the emulator returns a static C string after `hiptileEmulatorStartCounts`.
    let reports = unsafe { CStr::from_ptr(reports) }.to_str().unwrap();
    let get_name = |line: &str| {
        line.parse::<Value>().unwrap()["kernel"]
            .as_str()
            .unwrap()
            .into()
    };
    reports.lines().map(get_name).collect()
}

/// The sequence of vLLM and SGLang.
#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_warm_up_capture_update_and_replay_on_one_stream(
    #[values("6.4", OLD_EVENT_RULES, NEW_EVENT_RULES)] version: &str,
) {
    run_on_device(&[("ROCM", version)], |device| {
        let external = ExternalStream::new(device);
        let (mut fixture, tables) = create_fixture(&external.stream, &make_case(1));
        let mut indices = fixture.indices().clone();
        indices.qo_indptr[2] = indices.qo_indptr[1];
        let first_sequence_tables = fixture.upload_indices(&indices).unwrap();
        let mut plan = create_plan_with_capacity(&fixture, &first_sequence_tables);
        // Several graphs, as for several batch sizes.
        let graphs = [(); 2].map(|()| {
            fixture.run(&mut plan).unwrap();
            external.capture(|| fixture.run(&mut plan).unwrap())
        });
        assert_no_sticky_error();
        for graph in graphs {
            for (tables, is_whole_batch) in [(&tables, true), (&first_sequence_tables, false)] {
                fixture.poison_outputs().unwrap();
                update_plan(&mut plan, tables);
                graph.launch(&external);
                let failure = fixture.verify().unwrap().failure;
                assert_eq!(failure.is_none(), is_whole_batch, "{failure:?}");
            }
        }
    });
}

#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_call_is_planned_in_a_capture_after_a_warm_up(
    #[values(OLD_EVENT_RULES, NEW_EVENT_RULES)] version: &str,
    #[values(false, true)] tables_on_device: bool,
) {
    run_on_device(&[("ROCM", version)], |device| {
        let external = ExternalStream::new(device);
        let case = Case {
            tables_on_device,
            ..make_case(1)
        };
        let (mut fixture, tables) = create_fixture(&external.stream, &case);
        fixture.run_one_shot(&tables).unwrap();
        let graph = external.capture(|| fixture.run_one_shot(&tables).unwrap());
        device.empty_cache();
        for _ in 0..2 {
            fixture.poison_outputs().unwrap();
            graph.launch(&external);
            assert_correct(&fixture);
        }
        drop(graph);
        device.empty_cache();
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_graph_keeps_its_batch_when_its_plan_is_updated_and_dropped() {
    run_on_device(&[], |device| {
        let external = ExternalStream::new(device);
        let [(mut first, first_tables), (mut second, second_tables)] =
            [1, 2].map(|seed| create_fixture(&external.stream, &make_case(seed)));
        let mut plan = first.create_plan(&first_tables).unwrap();
        let graph = external.capture(|| first.run(&mut plan).unwrap());
        update_plan(&mut plan, &second_tables);
        second.run(&mut plan).unwrap();
        drop(plan);
        graph.launch(&external);
        // The launch is pending when its graph is destroyed and the library reuses what it can.
        drop(graph);
        let other_stream = Stream::new(device).unwrap();
        let (mut third, third_tables) = create_fixture(&other_stream, &make_case(3));
        third.run_one_shot(&third_tables).unwrap();
        [third, second, first].iter().for_each(assert_correct);
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_capture_survives_rejected_calls_and_released_memory() {
    run_on_device(&[], |device| {
        let external = ExternalStream::new(device);
        let case = Case {
            tables_on_device: true,
            ..make_case(1)
        };
        let (mut fixture, tables) = create_fixture(&external.stream, &case);
        let mut plan = create_plan_with_capacity(&fixture, &tables);
        let old_graph = external.capture(|| fixture.run(&mut plan).unwrap());
        let graph = external.capture(|| {
            let error = fixture.create_plan(&tables).unwrap_err();
            assert!(
                matches!(error, Error::Argument { name: "stream", .. }),
                "{error}"
            );
            drop((plan, old_graph));
            device.empty_cache();
            fixture.run_one_shot(&tables).unwrap();
        });
        graph.launch(&external);
        assert_correct(&fixture);
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_calls_are_captured_on_concurrent_branches() {
    let enqueue_wait = |waiting: &ExternalStream, recording: &ExternalStream| {
        let mut event = null_mut();
        let statuses = [
            call_hip!(hipEventCreateWithFlags(&mut event => *mut Handle, 0 => u32)),
            call_hip!(hipEventRecord(event => Handle, recording.handle => Handle)),
            call_hip!(hipStreamWaitEvent(waiting.handle => Handle, event => Handle, 0 => u32)),
        ];
        assert_eq!(statuses, [0; 3]);
    };
    run_on_device(&[], |device| {
        let [origin, branch] = [(); 2].map(|()| ExternalStream::new(device));
        let (mut first, first_tables) = create_fixture(&origin.stream, &make_case(1));
        let (mut second, second_tables) = create_fixture(&branch.stream, &make_case(2));
        let graph = origin.capture(|| {
            enqueue_wait(&branch, &origin);
            first.run_one_shot(&first_tables).unwrap();
            second.run_one_shot(&second_tables).unwrap();
            enqueue_wait(&origin, &branch);
        });
        graph.launch(&origin);
        [first, second].iter().for_each(assert_correct);
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_append_with_host_slots_and_merge_are_captured() {
    run_on_device(&[], |device| {
        let external = ExternalStream::new(device);
        let [k, v] = [4.0, 8.0].map(|value| {
            Tensor::from_slice(&external.stream, &[f16::from_f32(value); 8], &[1, 1, 8]).unwrap()
        });
        let allocate =
            |dtype, lengths: &[i64]| Tensor::zeros(&external.stream, dtype, lengths).unwrap();
        let [mut k_cache, mut v_cache] = [(); 2].map(|()| allocate(DType::F16, &[1, 2, 1, 8]));
        let [input_lse, mut lse] = [(); 2].map(|()| allocate(DType::F32, &[1, 1]));
        let mut out = allocate(DType::F16, &[1, 1, 8]);
        let graph = external.capture(|| {
            let slots = Slots::Listed(View::from(&[1]));
            let (mut k_cache, mut v_cache) =
                (k_cache.view_mut().unwrap(), v_cache.view_mut().unwrap());
            append_kv(
                &k.view(),
                &v.view(),
                &mut k_cache,
                &mut v_cache,
                &slots,
                &AppendOptions::default(),
            )
            .unwrap();
            let [a, b] = [&k, &v].map(|out| State {
                out: out.view(),
                lse: input_lse.view(),
            });
            merge_states_into(
                &a,
                &b,
                &mut out.view_mut().unwrap(),
                &mut lse.view_mut().unwrap(),
            )
            .unwrap();
        });
        let download = |tensor: &Tensor| -> Vec<f32> {
            tensor
                .to_vec::<f16>()
                .unwrap()
                .into_iter()
                .map(f32::from)
                .collect()
        };
        assert_eq!(download(&k_cache), [0.0; 16]);
        device.empty_cache();
        graph.launch(&external);
        assert_eq!(download(&k_cache), [[0.0; 8], [4.0; 8]].concat());
        assert_eq!(download(&v_cache), [[0.0; 8], [8.0; 8]].concat());
        assert_eq!(download(&out), [6.0; 8]);
    });
}

/// Runs a plan on `streams[0]`, updates it on `streams[1]` and runs it on `streams[2]`, with no host
/// synchronization. Returns the fixtures of the second and the first run.
fn use_plan_on_three_streams(streams: &[Stream; 3], before_update: impl FnOnce()) -> [Fixture; 2] {
    let (mut first, first_tables) = create_fixture(&streams[0], &make_case(1));
    let (mut second, second_tables) = create_fixture(&streams[2], &make_case(2));
    let mut plan = first.create_plan(&first_tables).unwrap();
    // If the plan's upload were pending too, it would undo an update that overtook the run.
    streams[0].synchronize().unwrap();
    first.run(&mut plan).unwrap();
    plan.set_stream(&streams[1]).unwrap();
    before_update();
    update_plan(&mut plan, &second_tables);
    plan.set_stream(&streams[2]).unwrap();
    second.run(&mut plan).unwrap();
    [second, first]
}

#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_plan_keeps_its_order_across_streams(#[values(false, true)] is_external: bool) {
    run_on_device(&[], |device| {
        let streams = [(); 3].map(|()| match is_external {
            true => ExternalStream::new(device).stream,
            false => Stream::new(device).unwrap(),
        });
        use_plan_on_three_streams(&streams, || ())
            .iter()
            .for_each(assert_correct);
    });
}

/// Shows that the previous test depends on the library's waits.
#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_skipped_wait_corrupts_the_first_run() {
    run_in_child_process(&[], || {
        let streams = [(); 3].map(|()| Stream::new(Backend::Rocm.device(0).unwrap()).unwrap());
        let fixtures =
            use_plan_on_three_streams(&streams, || inject_status(c"hipStreamWaitEvent", 0));
        let is_correct = |fixture: Fixture| {
            fixture
                .verify()
                .is_ok_and(|result| result.failure.is_none())
        };
        assert!(!fixtures.into_iter().all(is_correct));
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_threads_with_their_own_streams_share_a_plan() {
    run_on_device(&[], |device| {
        let (fixture, tables) = create_fixture(&Stream::new(device).unwrap(), &make_case(0));
        let plan = &Mutex::new(fixture.create_plan(&tables).unwrap());
        let run_thread = move |seed| {
            let stream = ExternalStream::new(device).stream;
            let (mut fixture, tables) = create_fixture(&stream, &make_case(seed));
            let mut plan = plan.lock().unwrap();
            plan.set_stream(&stream).unwrap();
            update_plan(&mut plan, &tables);
            fixture.run(&mut plan).unwrap();
            drop(plan);
            assert_correct(&fixture);
        };
        thread::scope(|scope| {
            for seed in 1..=3 {
                scope.spawn(move || run_thread(seed));
            }
        });
    });
}

#[rstest]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_plan_and_cache_outlive_a_destroyed_stream(
    #[values(false, true)] is_captured: bool,
) {
    run_on_device(&[], |device| {
        let [destroyed, external] = [(); 2].map(|()| ExternalStream::new(device));
        let (mut fixture, tables) = create_fixture(&destroyed.stream, &make_case(1));
        let mut plan = fixture.create_plan(&tables).unwrap();
        fixture.run_one_shot(&tables).unwrap();
        drop((fixture, tables));
        assert_eq!(call_hip!(hipStreamDestroy(destroyed.handle => Handle)), 0);

        device.empty_cache();
        let (mut fixture, _) = create_fixture(&external.stream, &make_case(1));
        plan.set_stream(&external.stream).unwrap();
        let mut run_plan = || fixture.run(&mut plan).unwrap();
        match is_captured {
            true => external.capture(run_plan).launch(&external),
            false => run_plan(),
        }
        assert_correct(&fixture);
    });
}

/// A replay that directly follows a copy from the host is reported to read stale data (ROCm/hip#3902).
#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_update_of_a_captured_plan_ends_with_a_launch() {
    run_on_device(&[], |device| {
        let external = ExternalStream::new(device);
        let (mut fixture, tables) = create_fixture(&external.stream, &make_case(1));
        let mut plan = create_plan_with_capacity(&fixture, &tables);
        assert_eq!(
            collect_kernel_names(|| update_plan(&mut plan, &tables)),
            [""; 0]
        );
        let _graph = external.capture(|| fixture.run(&mut plan).unwrap());
        assert_eq!(
            collect_kernel_names(|| update_plan(&mut plan, &tables)),
            ["hiptile_probe"]
        );
    });
}

#[test]
#[ignore = "needs an AMD GPU, or scripts/emulate"]
fn rocm_runtime_caught_out_of_memory_error_is_not_sticky() {
    run_on_device(&[], |device| {
        let result = Buffer::new(&Stream::new(device).unwrap(), 1 << 46);
        assert!(
            matches!(result, Err(Error::OutOfMemory { .. })),
            "{result:?}"
        );
        assert_no_sticky_error();
    });
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_retried_allocation_leaves_no_sticky_error() {
    run_on_device(&[], |device| {
        inject_status(c"hipMalloc", HIP_ERROR_OUT_OF_MEMORY);
        let _buffer = Buffer::new(&Stream::new(device).unwrap(), 1 << 20).unwrap();
        assert_no_sticky_error();
    });
}

#[test]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_error_codes_that_hip_sys_lacks_are_reported() {
    run_on_device(&[], |device| {
        let stream = Stream::new(device).unwrap();
        for code in [911, 912, 12345] {
            inject_status(c"hipStreamSynchronize", code);
            let message = stream.synchronize().unwrap_err().to_string();
            assert!(
                message.starts_with("hipStreamSynchronize failed"),
                "{message}"
            );
            assert!(message.contains(&format!("code {code}")), "{message}");
            assert_no_sticky_error();
        }
        stream.synchronize().unwrap();
    });
}

#[rstest]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_unsupported_gpu_is_named(#[values("7.0", "7.1")] version: &str) {
    run_in_child_process(&[("ARCH", "gfx1030"), ("ROCM", version)], || {
        let error = Backend::Rocm.device(0).unwrap_err();
        assert!(matches!(error, Error::NoDevice { .. }), "{error}");
        assert!(error.to_string().contains("gfx1030"), "{error}");
        assert_ne!(Device::auto().backend(), Backend::Rocm);
        assert_no_sticky_error();
    });
}

/// 304 is the count of an MI300X.
#[rstest]
#[ignore = "needs scripts/emulate"]
fn rocm_runtime_emulated_split_kv_is_correct_for_the_compute_unit_count(
    #[values(4, 304)] count: u32,
) {
    run_on_device(&[("COMPUTE_UNITS", &count.to_string())], |device| {
        assert_eq!(device.compute_unit_count(), count);
        let external = ExternalStream::new(device);
        let case = Case {
            batch_invariant: false,
            ..make_case(1)
        };
        let (mut fixture, tables) = create_fixture(&external.stream, &case);
        let mut plan = fixture.create_plan(&tables).unwrap();
        let kernel_names = collect_kernel_names(|| fixture.run(&mut plan).unwrap());
        assert!(
            kernel_names.last().unwrap().contains("merge"),
            "{kernel_names:?}"
        );
        assert_correct(&fixture);

        let mut plan = create_plan_with_capacity(&fixture, &tables);
        fixture.poison_outputs().unwrap();
        external
            .capture(|| fixture.run(&mut plan).unwrap())
            .launch(&external);
        assert_correct(&fixture);

        let case = Case {
            tables_on_device: true,
            ..case
        };
        let (mut fixture, tables) = create_fixture(&external.stream, &case);
        fixture.run_one_shot(&tables).unwrap();
        assert_correct(&fixture);
    });
}
