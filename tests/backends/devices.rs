//! Device discovery and device memory.

use hiptile::device::Buffer;
use hiptile::{Backend, DType, Device, Error, Tensor};
use rstest::rstest;

use crate::create_stream;

#[rstest]
fn a_malformed_device_name_is_rejected(
    #[values("", "gpu", "cuda:", "rocm:-1", "cpu:0:0")] name: &str,
) {
    assert!(matches!(
        name.parse::<Device>(),
        Err(Error::Argument { name: "device", .. })
    ));
}

/// The error is the same if the back end is not compiled in, has no driver, or has too few devices.
#[test]
fn a_missing_device_is_a_typed_error() {
    for backend in Backend::ALL {
        let error = backend.device(9999).unwrap_err();
        assert!(
            matches!(error, Error::NoDevice { backend: reported, .. } if reported == backend),
            "{error:?}"
        );
    }
}

on_every_backend! {
    fn device_round_trips_through_display_and_parse(backend: Backend) {
        let device = backend.device(0).unwrap();
        assert_eq!(device.to_string().parse(), Ok(device));
        assert_eq!(device.backend(), backend);
    }

    fn failed_allocation_is_a_typed_error_and_the_stream_stays_usable(backend: Backend) {
        let stream = create_stream(backend);
        for bytes in [1 << 60, usize::MAX] {
            let expected = Error::OutOfMemory { device: stream.device(), bytes: bytes as u128 };
            assert_eq!(Buffer::new(&stream, bytes).unwrap_err(), expected);
        }
        let overflow_result = Tensor::empty(&stream, DType::F32, &[1 << 31, 1 << 31]);
        assert!(matches!(overflow_result, Err(Error::Descriptor(_))), "{overflow_result:?}");
        assert_eq!(
            Tensor::zeros(&stream, DType::I32, &[3]).unwrap().to_vec::<i32>().unwrap(),
            [0; 3]
        );
    }

    fn strided_views_are_read_and_written_in_row_major_order(backend: Backend) {
        let mut tensor =
            Tensor::from_slice(&create_stream(backend), &[1, 2, 3, 4, 5, 6], &[2, 3]).unwrap();
        let rotated = tensor.view().map(|layout| layout.permute(&[1, 0])?.step(0, -1)).unwrap();
        assert_eq!(rotated.to_vec::<i32>().unwrap(), [3, 6, 2, 5, 1, 4]);
        let mut outer_columns =
            tensor.view_mut().unwrap().map(|layout| layout.step(1, -2)).unwrap();
        outer_columns.copy_from_slice(&[7, 8, 9, 10]).unwrap();
        assert_eq!(tensor.to_vec::<i32>().unwrap(), [8, 2, 7, 10, 5, 9]);
    }
}
