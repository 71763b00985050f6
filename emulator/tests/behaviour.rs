//! The buffer range check, cross-lane operations, launch dimensions, lazy allocation and counts.

mod common;

use std::sync::LazyLock;

use common::Fixture;
use hiptile_emulator::{LaunchConfig, Memory};

static BUNDLE: LazyLock<Vec<u8>> = LazyLock::new(|| common::compile_bundle("behaviour"));

#[test]
fn buffer_range_check_applies_per_dword() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        for (range, dwords_in_range) in [(0, 0), (3, 0), (4, 1), (40, 10), (42, 10), (256, 64)] {
            let mut data: Vec<u32> = (1..=128).collect();
            fixture
                .run("buffer_load", LaunchConfig::new(1, 16), &mut data, range)
                .unwrap();
            let expected_after_load =
                (1..=64).map(|word| if word <= dwords_in_range { word } else { 0 });
            assert_eq!(
                data[64..],
                Vec::from_iter(expected_after_load),
                "range {range}"
            );

            fixture
                .run("buffer_store", LaunchConfig::new(1, 16), &mut data, range)
                .unwrap();
            let expected_after_store =
                (1..=64).map(|word| if word <= dwords_in_range { 0 } else { word });
            assert_eq!(
                data[..64],
                Vec::from_iter(expected_after_store),
                "range {range}"
            );
        }
    }
}

#[test]
fn max_buffer_range_ends_one_dword_below_4_gib() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let memory = &fixture.device.memory;
        let address = memory.allocate(5 << 30, Some((7 << 32) - 256)).unwrap();
        assert_eq!(address, (7 << 32) - 256);
        memory.fill(address, 5 << 30, 1).unwrap();
        memory.write(address + (1 << 32) - 8, &[2; 4]).unwrap();
        fixture
            .launch("buffer_end", LaunchConfig::new(1, 2), address, u32::MAX)
            .unwrap();
        let mut actual = [0; 9];
        memory.read(address, &mut actual).unwrap();
        assert_eq!(actual, [2, 2, 2, 2, 0, 0, 0, 0, 1]);
    }
}

#[test]
fn pages_are_allocated_on_first_write() {
    // `CAPACITY` exceeds the RAM of a test machine, so eager allocation would fail.
    let (memory, size) = (Memory::default(), Memory::CAPACITY);
    let address = memory.allocate(size, None).unwrap();
    memory.fill(address + 1, size as usize - 2, 7).unwrap();
    let mut ends = [[0; 2]; 2];
    memory.read(address, &mut ends[0]).unwrap();
    memory.read(address + size - 2, &mut ends[1]).unwrap();
    assert_eq!(ends, [[0xFF, 7], [7, 0xFF]]);
    assert_eq!(memory.allocate(1, None), None);
    memory.free(address).unwrap();
    assert_eq!(memory.available_bytes(), size);
}

#[test]
fn allocations_do_not_overlap() {
    let memory = Memory::default();
    let try_allocate = |size, address| memory.allocate(size, Some(address)).is_some();
    assert!(try_allocate(256, 1024));
    assert!(!try_allocate(1, 1279) && !try_allocate(257, 768) && !try_allocate(1024, 512));
    assert!(try_allocate(256, 768) && try_allocate(1, 1280));
}

#[test]
fn llvm_wave_scan_computes_prefix_sums() {
    let mut random = fastrand::Rng::with_seed(0);
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        for lane_mask in [u32::MAX, 1 << 31, random.u32(..), random.u32(..)] {
            let mut data: Vec<u32> = (0..128).map(|_| random.u32(..1 << 20)).chain([0]).collect();
            let (mut expected, mut sum) = (data.clone(), 0);
            for thread in (0..128).filter(|thread| lane_mask >> (thread % 32) & 1 != 0) {
                (expected[thread], sum) = (sum, sum + data[thread]);
                expected[128] = expected[128].max(data[thread]);
            }
            fixture
                .run(
                    "scan_by_atomics",
                    LaunchConfig::new(1, 128),
                    &mut data,
                    lane_mask,
                )
                .unwrap();
            assert_eq!(data, expected, "lanes {lane_mask:#x}");
        }
    }
}

#[test]
fn shuffles_read_the_specified_source_lanes() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let wave_size = fixture.device.gpu.arch.wave_size();
        let mut data = [0; 6 * 64];
        fixture
            .run("shuffles", LaunchConfig::new(1, 64), &mut data, 7)
            .unwrap();
        for thread in 0..64 {
            let rotate_lane =
                |shift, width| thread - thread % width + (thread + width - shift) % width;
            let shifted = if thread % 16 < 14 && thread % 16 / 4 != 1 {
                thread + 2
            } else {
                99
            };
            let expected = [
                thread ^ 5,
                thread ^ 3,
                rotate_lane(7, wave_size),
                rotate_lane(3, 16),
                thread ^ 7,
                shifted,
            ];
            let actual = std::array::from_fn(|row| data[64 * row + thread as usize]);
            assert_eq!(actual, expected, "thread {thread}");
        }
    }
}

#[test]
fn three_dimensional_launch_runs_every_thread() {
    let config = LaunchConfig {
        grid: [2, 3, 4],
        block: [5, 7, 3],
        ..LaunchConfig::new(1, 1)
    };
    let pack_coordinates = |index: u32| (index % 10) | (index / 10 % 21) << 8 | (index / 210) << 16;
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let mut data = vec![0; 10 * 21 * 12];
        fixture.run("coordinates", config, &mut data, 2).unwrap();
        assert_eq!(
            data,
            Vec::from_iter((0..10 * 21 * 12).map(pack_coordinates))
        );
    }
}

#[test]
fn main_loop_is_detected_and_counted() {
    for fixture in Fixture::for_all_targets(&BUNDLE) {
        let wave_size = fixture.device.gpu.arch.wave_size();
        let config = LaunchConfig {
            collect_performance_counters: true,
            ..LaunchConfig::new(1, wave_size)
        };
        // At a stride of 32 dwords, all lanes map to one of 32 banks, or to two of gfx950's 64.
        let max_conflicts = if fixture.device.gpu.arch.name() == "gfx950" {
            31
        } else {
            31 * u64::from(wave_size / 32)
        };
        for (stride, expected_conflicts) in [(1, 0), (32, max_conflicts)] {
            let mut data = [0; 128];
            let report = fixture
                .run("counted", config, &mut data, stride)
                .unwrap()
                .unwrap();
            assert_eq!(data[64], 30 * 16);

            assert_eq!(report.max_wave_matrix_instructions, 30);
            let (total, main_loop) = (report.total, report.main_loop.unwrap());
            let bytes_per_wave = 4 * u64::from(wave_size);
            assert_eq!(
                [
                    main_loop.matrix,
                    main_loop.lds,
                    main_loop.memory,
                    main_loop.scratch
                ],
                [30, 30, 30, 0]
            );
            assert_eq!([total.matrix, total.lds, total.memory], [30, 31, 33]);
            assert_eq!(
                [
                    main_loop.bytes_loaded,
                    main_loop.lds_bytes,
                    main_loop.bytes_stored
                ],
                [30 * bytes_per_wave, 30 * bytes_per_wave, 0]
            );
            assert_eq!(total.bytes_stored, 3 * bytes_per_wave);
            // Each matrix instruction depends on the preceding load, so the distance is 0.
            assert_eq!(
                [main_loop.loads_awaited, main_loop.load_to_wait_distance],
                [30, 0]
            );
            assert_eq!(main_loop.matrix_flop, 30 * 2 * 16 * 16 * 16);
            assert_eq!(main_loop.lds_per_16k_flop, Some(2.0));
            assert_eq!(main_loop.bank_conflict_cycles, 30 * expected_conflicts);
        }
    }
}
