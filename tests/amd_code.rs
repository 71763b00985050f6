//! Instruction counts and resource usage of the AMD prefill kernels, from the emulator and the compiler.
//! With `--nocapture` it prints the figures of docs/amd.md.
#![cfg(unix)]

use std::ffi::{CStr, c_char};

use hiptile::check::{Case, Fixture, InputDistribution, Layout, PagePlacement};
use hiptile::{Backend, DType, Stream};
use libloading::os::unix::Library;
use rstest::rstest;
use serde_json::Value;

/// The unit of the instruction ratios: one 32x32x8 MFMA.
const FLOPS_PER_MFMA: f64 = 16384.0;

/// Runs and verifies `case`, and returns the emulator's report for each launch.
fn run_and_get_launch_reports(case: &Case) -> Vec<Value> {
    let stream = Stream::new(Backend::Rocm.device(0).unwrap()).unwrap();
    let mut fixture = Fixture::new(&stream, case).unwrap();
    let mut plan = fixture
        .create_plan(&fixture.upload_indices(fixture.indices()).unwrap())
        .unwrap();
    let process = Library::this();
    // SAFETY: the signatures match the emulator's, and the string is valid until this thread's next call.
    let reports = unsafe {
        let start_counts = process.get::<extern "C" fn()>(b"hiptileEmulatorStartCounts");
        let take_counts =
            process.get::<extern "C" fn() -> *const c_char>(b"hiptileEmulatorTakeCounts");
        start_counts.expect("this test needs scripts/emulate")();
        fixture.run(&mut plan).unwrap();
        CStr::from_ptr(take_counts.unwrap()())
            .to_str()
            .unwrap()
            .to_owned()
    };
    assert_eq!(fixture.verify().unwrap().failure, None);
    let reports: Vec<Value> = reports.lines().map(|line| line.parse().unwrap()).collect();
    for report in &reports {
        let (resources, total) = (&report["resources"], &report["total"]);
        for field in ["vgpr_spills", "sgpr_spills", "scratch_bytes"] {
            assert_eq!(resources[field], 0, "{field} of {}", report["kernel"]);
        }
        for field in ["waterfall_turns", "bank_conflicts"] {
            assert_eq!(total[field], 0, "{field} of {}", report["kernel"]);
        }
    }
    reports
}

#[rstest]
#[case("d128_pages", "page 16", |_: &mut Case| ())]
#[case("d128", "page 1", |case: &mut Case| case.page_size = 1)]
// With this slope, every KV block updates `row_max` and recomputes its softmax.
#[case("d128_pages", "rising logits", |case: &mut Case| case.distribution = InputDistribution::LogitRamp(0.0, case.sequences[0].1 as f32 / 2.0))]
#[case("d64_pages", "page 16", |case: &mut Case| case.head_dims = (64, 64))]
#[case("d64", "page 1", |case: &mut Case| (case.head_dims, case.page_size) = ((64, 64), 1))]
#[case("d256", "page 16", |case: &mut Case| (case.head_dims, case.heads) = ((256, 256), (2, 1)))]
#[case("d128_options", "soft cap", |case: &mut Case| case.soft_cap = Some(30.0))]
#[case("d128_options", "e4m3fnuz", |case: &mut Case| case.cache_dtype = Some(DType::F8E4M3Fnuz))]
#[case("d128_options", "e4m3fn", |case: &mut Case| case.cache_dtype = Some(DType::F8E4M3Fn))]
#[case("d128_options", "five-dimensional", |case: &mut Case| case.layouts[1..3].copy_from_slice(&[Layout::BlockedKeys, Layout::BlockedValues]))]
#[case("d256_options", "scaled", |case: &mut Case| (case.head_dims, case.scale) = ((192, 128), Some(-0.1)))]
#[ignore = "needs scripts/emulate"]
fn emulated_rocm_unmasked_mainloop_stays_within_budget(
    #[case] kernel: &str,
    #[case] description: &str,
    #[case] modify_case: fn(&mut Case),
    #[values(DType::BF16, DType::F16)] dtype: DType,
) {
    // Eight full tiles fill the device, so there is no split-KV. The longer run only adds unmasked KV blocks.
    let [short_report, long_report] = [128, 256].map(|kv_len| {
        let mut case = Case {
            dtype,
            heads: (4, 1),
            causal: false,
            ..Case::new(&[(256, kv_len)])
        };
        modify_case(&mut case);
        run_and_get_launch_reports(&case).swap_remove(0)
    });
    assert_eq!(
        long_report["kernel"],
        format!("hiptile_prefill_{dtype}_{kernel}")
    );
    let get_increase = |field: &str| {
        long_report["total"][field].as_f64().unwrap()
            - short_report["total"][field].as_f64().unwrap()
    };
    // `block_m` is 128. `block_n` is 64 for head dims 64 and 128, and 32 for head dims (256, 128).
    let (block_count, flops_per_block) = match &kernel[..3] {
        "d64" => (2.0, 2.0 * 128.0 * 64.0 * 128.0),
        "d12" => (2.0, 2.0 * 128.0 * 64.0 * 256.0),
        _ => (4.0, 2.0 * 128.0 * 32.0 * 384.0),
    };
    let (arch, flops) = (
        long_report["arch"].as_str().unwrap(),
        8.0 * block_count * flops_per_block,
    );
    // gfx90a repeats the f16 MFMAs that have a subnormal operand, which are frequent with rising logits.
    let max_repeated_fraction = match (arch, dtype, description) {
        ("gfx90a", DType::F16, "rising logits") => 0.5,
        ("gfx90a", DType::F16, _) => 0.05,
        _ => 0.0,
    };
    assert!((1.0..=1.0 + max_repeated_fraction).contains(&(get_increase("matrix_flop") / flops)));

    let [vector_per_mfma, lds_per_mfma, scalar_per_mfma] =
        ["vector", "lds", "scalar"].map(|kind| get_increase(kind) * FLOPS_PER_MFMA / flops);
    let wave_count = if arch.starts_with("gfx9") { 4.0 } else { 8.0 };
    // On gfx90a each instruction is one 32x32x8 MFMA. Counting by FLOPs excludes the repeated ones.
    let matrix_count = if arch == "gfx90a" {
        flops / FLOPS_PER_MFMA
    } else {
        get_increase("matrix")
    };
    let mfmas_per_block = matrix_count / (8.0 * wave_count * block_count);
    let prefetch_distance =
        get_increase("load_cover") / get_increase("loads_awaited") / mfmas_per_block;
    let [vgpr_count, lds_bytes] =
        ["vgprs", "lds_bytes"].map(|field| long_report["resources"][field].as_u64().unwrap());
    println!(
        "{arch} {dtype} {kernel}, {description}: vector {vector_per_mfma:.2}, LDS {lds_per_mfma:.2}, scalar {scalar_per_mfma:.2}, \
         loads {prefetch_distance:.2} KV blocks ahead, {vgpr_count} registers, {lds_bytes} bytes of LDS"
    );

    if kernel.starts_with("d128") && description.starts_with("page") && arch.starts_with("gfx9") {
        let max_vector = match (arch, dtype) {
            ("gfx950", _) => 3.9,
            // Testing the operands for subnormal values.
            ("gfx90a", DType::F16) => 14.0,
            _ => 6.5,
        };
        assert!(vector_per_mfma <= max_vector);
        assert!(lds_per_mfma <= 0.75);
    }
    // In the kernels with options, the page-id load of a KV block overlaps only the vector phase.
    assert!(
        prefetch_distance
            >= if kernel.ends_with("options") {
                0.8
            } else {
                1.0
            }
    );
    // Two workgroups must fit in a compute unit, for two or four waves per SIMD.
    let compute_unit_lds_bytes = match arch {
        "gfx90a" | "gfx942" => 64 << 10,
        "gfx950" => 160 << 10,
        _ => 128 << 10,
    };
    assert!(vgpr_count <= 256 && 2 * lds_bytes <= compute_unit_lds_bytes);
}

#[rstest]
#[case::heads_first(48, Layout::HeadsFirst, "d128_pages")]
#[case::interleaved(16, Layout::InterleavedKv(1), "d128_pages")]
#[case::a_wave_across_pages(24, Layout::Packed, "d128")]
#[case::descending_rows(16, Layout::RowsReversed, "d128")]
#[case::a_page_across_4_gib(16, Layout::Across4Gib, "d128")]
#[case::strided_elements(16, Layout::TokensLast, "d128_options")]
#[ignore = "needs scripts/emulate"]
fn emulated_rocm_caches_go_through_srds_where_those_are_safe(
    #[case] page_size: usize,
    #[case] layout: Layout,
    #[case] kernel: &str,
) {
    // With an odd page count, the middle of the pool is inside a page. The long sequence uses split-KV.
    let case = Case {
        page_size,
        page_placement: PagePlacement::Scattered(201),
        layouts: [Layout::Packed, layout, layout, Layout::Packed],
        ..Case::new(&[(1, 2000), (40, 70)])
    };
    let kernels: Vec<_> = run_and_get_launch_reports(&case)
        .into_iter()
        .map(|report| report["kernel"].clone())
        .collect();
    assert_eq!(
        kernels,
        [
            &format!("hiptile_prefill_bf16_{kernel}"),
            "hiptile_prefill_merge_bf16"
        ]
    );
}

/// Returns the bytes loaded and the matrix instructions per sequence, the merge included, and the
/// maximum matrix instruction count of a wave.
fn measure_work(case: &Case) -> [f64; 3] {
    let (reports, sequence_count) = (
        run_and_get_launch_reports(case),
        case.sequences.len() as f64,
    );
    let fields = ["/total/bytes_loaded", "/total/matrix", "/busiest_wave"];
    let [bytes, matrix_count, max_wave_matrix_count] = fields.map(|field| {
        let get_count = |report: &Value| report.pointer(field).unwrap().as_f64().unwrap();
        reports.iter().map(get_count).sum::<f64>()
    });
    [
        bytes / sequence_count,
        matrix_count / sequence_count,
        max_wave_matrix_count,
    ]
}

/// `enable_optimization` changes the batch so that a scheduling optimization applies. On every target,
/// the results of `measure_work` must then fall by the factors `min_reductions`. The device runs 8
/// workgroups concurrently.
#[rstest]
#[case("GQA", &[(4, 256); 8], (8, 8), |case: &mut Case| case.heads.1 = 1, [7.0, 4.0, 1.0])]
#[case("split", &[(32, 4096); 8], (1, 1), |case: &mut Case| case.sequences.truncate(1), [0.8, 1.0, 7.0])]
#[case("prefix", &[(1, 1088); 16], (8, 1), |case: &mut Case| case.shared_page_count = 64, [4.0, 1.8, 1.5])]
#[case("causal", &[(1024, 1024)], (1, 1), |case: &mut Case| case.causal = true, [1.6, 1.7, 1.0])]
#[case("window", &[(256, 1024)], (4, 1), |case: &mut Case| case.window = (Some(127), Some(0)), [4.0, 4.0, 4.0])]
#[ignore = "needs scripts/emulate"]
fn emulated_rocm_scheduling_saves_work(
    #[case] name: &str,
    #[case] sequences: &[(usize, usize)],
    #[case] heads: (usize, usize),
    #[case] enable_optimization: fn(&mut Case),
    #[case] min_reductions: [f64; 3],
) {
    let mut case = Case {
        heads,
        causal: false,
        ..Case::new(sequences)
    };
    let baseline = measure_work(&case);
    enable_optimization(&mut case);
    let optimized = measure_work(&case);
    println!(
        "{name}: [bytes loaded, matrix instructions, maximum per wave] fall from {baseline:?} to {optimized:?}"
    );
    assert!((0..3).all(|index| optimized[index] > 0.0
        && optimized[index] * min_reductions[index] <= baseline[index]));
}
