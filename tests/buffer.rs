//! Invalid arguments of `buffer_load` and `buffer_store`. The `buffer/` checks test their results.

use hiptile::{Addressing, Error, View, ViewMut, buffer_load, buffer_store};
use rstest::rstest;

#[rstest]
#[case::too_few_tile_origins(&[1, 2], &[2, 2], "`tile_origins` has shape [1, 2], but it must have shape [2, 2]")]
#[case::too_few_coordinates(&[2, 1], &[2, 2], "`tile_origins` has shape [2, 1], but it must have shape [2, 2]")]
#[case::tiles_of_a_higher_rank(&[1, 2], &[1, 1, 2, 2], "`tiles` has shape [1, 1, 2, 2], but it must be")]
#[case::no_tile_axis(&[1, 2], &[], "`tiles` has shape [], but it must be")]
fn wrong_shapes_are_rejected_and_nothing_is_written(
    #[case] origin_lengths: &[i64],
    #[case] tile_lengths: &[i64],
    #[case] message: &str,
) {
    let (mut tensor, mut tiles) = (
        [1u8; 6],
        vec![2u8; tile_lengths.iter().product::<i64>() as usize],
    );
    let tile_origins = View::packed(&[0, 0], origin_lengths).unwrap();
    let mut tensor_view = ViewMut::packed(&mut tensor, &[2, 3]).unwrap();
    let mut tile_view = ViewMut::packed(&mut tiles, tile_lengths).unwrap();

    let load = buffer_load(
        tensor_view.view(),
        tile_origins,
        &mut tile_view,
        Addressing::Windows,
    );
    let store = buffer_store(
        &mut tensor_view,
        tile_origins,
        tile_view.view(),
        Addressing::Windows,
    );
    assert_eq!(load, store);
    let error = load.unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
    assert!(tensor == [1; 6] && tiles.iter().all(|&byte| byte == 2));
}

#[test]
fn wrong_types_are_rejected() {
    let mut tile = [0i32];
    let mut tiles = ViewMut::packed(&mut tile, &[1]).unwrap();
    let (integers, floats) = (
        View::packed(&[0], &[1, 1]).unwrap(),
        View::packed(&[0f32], &[1, 1]).unwrap(),
    );

    let result = buffer_load(
        View::from(&[1i64]),
        integers,
        &mut tiles,
        Addressing::Windows,
    );
    assert!(
        matches!(result, Err(Error::Type { name: "tiles", .. })),
        "{result:?}"
    );
    let result = buffer_load(View::from(&[1i32]), floats, &mut tiles, Addressing::Windows);
    assert!(
        matches!(
            result,
            Err(Error::Type {
                name: "tile_origins",
                ..
            })
        ),
        "{result:?}"
    );
}
