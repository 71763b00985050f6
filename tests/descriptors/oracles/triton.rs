//! Tests lane layouts and swizzles against Triton's. Its layouts are linear over GF(2), so the test
//! compares their bases: the element at each power-of-two id or offset.

use hiptile::descriptor::{AmdArch, Chain, Descriptor, Distribution, Holder, Mma, Swizzle};

fn list_powers_of_two_below(count: i64) -> impl Iterator<Item = i64> {
    (0..count.ilog2()).map(|bit| 1 << bit)
}

fn make_distribution_case(triton_layout: String, tile: Distribution<2>) -> (String, String) {
    let get_element_index = |wave, lane, register| {
        tile.element(Holder {
            wave,
            lane,
            register,
        })
        .unwrap()
    };
    let bases: [Vec<_>; 3] = [
        list_powers_of_two_below(tile.waves())
            .map(|wave| get_element_index(wave, 0, 0))
            .collect(),
        list_powers_of_two_below(tile.lanes())
            .map(|lane| get_element_index(0, lane, 0))
            .collect(),
        list_powers_of_two_below(tile.registers())
            .map(|register| get_element_index(0, 0, register))
            .collect(),
    ];
    (
        format!("{triton_layout}, {:?}", tile.lengths()),
        format!("{bases:?}"),
    )
}

fn make_swizzle_case(triton_layout: &str, swizzle: Swizzle) -> (String, String) {
    let lds = Chain::new(Descriptor::packed([64, 64]).unwrap())
        .swizzle(0, 1, swizzle)
        .unwrap();
    let find_index = |offset| {
        (0..64)
            .map(|column| [offset / 64, column])
            .find(|&index| lds.locate(index) == Some(offset))
            .unwrap()
    };
    (
        format!("{triton_layout}, [64, 64]"),
        format!(
            "{:?}",
            list_powers_of_two_below(64 * 64)
                .map(find_index)
                .collect::<Vec<_>>()
        ),
    )
}

#[test]
#[ignore = "needs the Python package triton"]
fn lane_layouts_and_swizzles_match_triton() {
    let mut cases = Vec::new();
    for (arch, version) in AmdArch::ALL.into_iter().zip([2, 3, 4, 1, 2, 1, 2]) {
        for mma in Mma::of(arch) {
            let ([m, k], k_width) = (mma.a.lengths(), mma.a.registers());
            let accumulator = if arch.is_cdna() {
                format!("amd.AMDMFMALayout({version}, [{m}, {m}, {k}], False, [1, 1])")
            } else {
                format!("amd.AMDWMMALayout({version}, False, [])")
            };
            cases.push(make_distribution_case(
                format!("DotOperandLayout(0, {accumulator}, {k_width})"),
                mma.a,
            ));
            cases.push(make_distribution_case(
                format!("DotOperandLayout(1, {accumulator}, {k_width})"),
                mma.b.permute([1, 0]).unwrap(),
            ));
            cases.push(make_distribution_case(accumulator, mma.c));
        }
    }
    let format_hopper_layout =
        |columns| format!("NVMMADistributedLayout([3, 0], [4, 1], [16, {columns}, 16])");
    cases.extend([8, 64, 256].map(|columns| {
        make_distribution_case(format_hopper_layout(columns), Mma::wgmma(columns).unwrap())
    }));
    cases.push(make_distribution_case(
        format!("DotOperandLayout(0, {}, 2)", format_hopper_layout(64)),
        Mma::wgmma(16).unwrap(),
    ));
    cases.push(make_swizzle_case(
        "NVMMASharedLayout(128, 16, 2)",
        Swizzle {
            vector: 8,
            rows_per_phase: 1,
            phases: 8,
        },
    ));
    cases.push(make_swizzle_case(
        "SwizzledSharedLayout(4, 2, 16, [1, 0])",
        Swizzle {
            vector: 4,
            rows_per_phase: 2,
            phases: 16,
        },
    ));

    let input: String = cases
        .iter()
        .map(|(triton_layout, _)| format!("{triton_layout}\n"))
        .collect();
    let output = super::run_python("triton_bases.py", &input);
    assert_eq!(output.lines().count(), cases.len());
    for ((triton_layout, actual), expected) in cases.iter().zip(output.lines()) {
        assert_eq!(actual, expected, "{triton_layout}");
    }
}
