//! Tests the device headers, compiled for the host, against the Rust implementation.

use std::fmt::Display;
use std::fs;
use std::process::Command;

use bytemuck::Pod;
use fastrand::Rng;
use hiptile::abi::{hiptile_chain, hiptile_strided};
use hiptile::descriptor::{
    Chain, CppHeader, Descriptor, DescriptorError, Distribution, SpaceFillingCurve, Swizzle,
    TensorView, Tile, TileWindow,
};

use crate::reference::ChainSample;
use crate::subprocess::{
    format_offset, get_repository_path, join_with_commas, make_command, run_command,
};

const STATIC_CHAIN_COUNT: usize = 40;

/// The stdin of `device_header.cpp`, and its expected output lines, each with a failure message.
#[derive(Default)]
struct TestCases {
    input: Vec<u8>,
    expected_lines: Vec<(String, String)>,
}

impl TestCases {
    fn push_input(&mut self, value: impl Pod) {
        self.input.extend(bytemuck::bytes_of(&value));
    }

    fn push_input_list(&mut self, values: &[i64]) {
        self.push_input(values.len() as i64);
        self.input.extend(bytemuck::cast_slice(values));
    }

    fn push_expected_line(&mut self, values: impl IntoIterator<Item: Display>, context: String) {
        self.expected_lines
            .push((join_with_commas(values) + ", ", context));
    }

    /// Adds a sequence of coordinate moves over `sample`, most of them along a single dimension.
    fn add_coordinate_moves(&mut self, sample: &ChainSample, rng: &mut Rng) {
        let mut indices = vec![sample.generate_index(rng)];
        for i in 0..30 {
            let (mut next, dim) = (sample.generate_index(rng), rng.usize(..sample.chain.rank()));
            if i % 3 > 0 {
                next = [&indices[i][..dim], &next[dim..=dim], &indices[i][dim + 1..]].concat();
            }
            indices.push(next);
        }
        self.push_input_list(&indices.concat());
        let offsets = indices
            .iter()
            .map(|index| format_offset(sample.chain.locate_with_table(index, &sample.table)));
        self.push_expected_line(offsets, format!("{indices:?} {sample:?}"));
    }

    /// Adds a window copy from a paged cache to a strided matrix, with a random origin, row width
    /// and alignment.
    fn add_window_copy(
        &mut self,
        operand: Distribution<2>,
        rng: &mut Rng,
    ) -> Result<(), DescriptorError> {
        let (width, alignment) = (
            rng.i64(2..=4) * [4, 4, 3][rng.usize(..3)],
            [1, 4][rng.usize(..2)],
        );
        let keys = Chain::new(Descriptor::packed([8, 4, width])?)
            .gather(0, 5)?
            .merge([0, 1])?;
        let matrix_layout =
            Descriptor::aligned([20, width], alignment)?.with_offset([0, 4, 1][rng.usize(..3)])?;
        let table: Vec<_> = (0..5).map(|_| rng.i64(-1..=8)).collect();
        let origin = [rng.i64(-8..16), rng.i64(-2..3) * [4, 4, 1][rng.usize(..3)]];
        self.push_input(hiptile_chain::from(&keys));
        self.push_input(hiptile_strided::from(&matrix_layout));
        self.push_input_list(&table);
        self.push_input(origin);

        let (kv_cache, mut matrix): (Vec<i64>, _) = ((1..=512).collect(), [-1; 512]);
        let window = TileWindow::new(operand, origin);
        let loaded = window.load(&TensorView::new(&kv_cache, keys, &table)?);
        let tile = Tile::from_fn(operand, |index| {
            loaded.get(operand.holder(index).unwrap()).unwrap() + 1000 * index[0]
        });
        window.store(
            &mut TensorView::new_mut(&mut matrix, matrix_layout.into(), &[])?,
            &tile,
        )?;
        self.push_expected_line(matrix, format!("{origin:?} {matrix_layout:?} {table:?}"));
        Ok(())
    }
}

#[test]
fn chains_coordinates_and_windows_match_rust() -> Result<(), DescriptorError> {
    let mut rng = Rng::with_seed(18);
    let (mut cases, mut header) = (TestCases::default(), CppHeader::new("cases"));
    for i in 0..STATIC_CHAIN_COUNT + 2000 {
        let sample = if i % 2 == 0 {
            ChainSample::generate_small(&mut rng)
        } else {
            ChainSample::generate_huge(&mut rng)
        };
        if i == STATIC_CHAIN_COUNT {
            cases.push_input(2000_i64);
        }
        if i < STATIC_CHAIN_COUNT {
            header = header.chain(&format!("Static{i}"), &sample.chain);
        } else {
            cases.push_input(hiptile_chain::from(&sample.chain));
        }
        cases.push_input_list(&sample.table);
        cases.add_coordinate_moves(&sample, &mut rng);
    }
    cases.push_input(100_i64);
    for _ in 0..100 {
        let layout = Descriptor::strided(
            [3, 1 << 20, 5],
            [(); 3].map(|()| rng.i64(-(1 << 40)..1 << 40)),
        )?
        .with_offset(rng.i64(0..99))?;
        cases.push_input(hiptile_strided::from(&layout));
        cases.add_coordinate_moves(
            &ChainSample {
                chain: *Chain::new(layout),
                table: vec![],
                transforms: vec![],
            },
            &mut rng,
        );
    }
    let operand = Distribution::row_major([16, 8], 1, 32, 2)?;
    cases.push_input(300_i64);
    for _ in 0..300 {
        cases.add_window_copy(operand, &mut rng)?;
    }
    let curve = SpaceFillingCurve::new([4, 6], [1, 0], [1, 2])?.snake();
    cases.push_expected_line(curve.indices().flatten(), "the curve".into());

    let swizzle = Swizzle {
        vector: 4,
        rows_per_phase: 2,
        phases: 2,
    };
    let header = header
        .chain(
            "Lds",
            &*Chain::new(Descriptor::packed([16, 8])?).swizzle(0, 1, swizzle)?,
        )
        .distribution("Copy", &Distribution::row_major([16, 8], 2, 8, 4)?)
        .distribution("Operand", &operand)
        .curve("Curve", &curve);
    let static_chain_names =
        join_with_commas((0..STATIC_CHAIN_COUNT).map(|i| format!("Static{i}")));
    let source = format!(
        "{header}namespace cases {{ template <class...> struct List {{}}; using Statics = List<{static_chain_names}>; }}"
    );
    let output = build_and_run(&source, &cases.input);
    assert_eq!(output.lines().count(), cases.expected_lines.len());
    for (actual, (expected, context)) in output.lines().zip(&cases.expected_lines) {
        assert_eq!(actual, expected, "{context}");
    }
    Ok(())
}

/// Compiles `device_header.cpp` with `cases` as cases.hpp, and runs it on `input`. UBSan traps on
/// signed overflow and on misaligned vector accesses.
fn build_and_run(cases: &str, input: &[u8]) -> String {
    let build_directory = tempfile::tempdir().unwrap();
    let program = build_directory.path().join("program");
    fs::write(build_directory.path().join("cases.hpp"), cases).unwrap();
    let mut compiler = make_command("CXX", "c++");
    compiler.args([
        "-std=c++20",
        "-Wall",
        "-Werror",
        "-fsanitize=undefined",
        "-fsanitize-undefined-trap-on-error",
    ]);
    compiler
        .arg("-I")
        .arg(get_repository_path("include"))
        .arg("-I")
        .arg(build_directory.path());
    run_command(
        compiler
            .arg(get_repository_path("tests/descriptors/device_header.cpp"))
            .arg("-o")
            .arg(&program),
        &[],
    );
    run_command(&mut Command::new(program), input)
}
