//! Events whose stream has begun a capture or was destroyed.

use rstest::rstest;

use crate::api::*;
use crate::run_with_settings;

#[rstest]
#[case("6.4", CAPTURED_EVENT, CAPTURE_INVALIDATED)]
#[case("7.2.0", CAPTURED_EVENT, CAPTURE_INVALIDATED)]
#[case("7.2.1", 0, 0)]
fn event_recorded_before_a_capture(
    #[case] version: &str,
    #[case] expected_synchronize_status: i32,
    #[case] expected_end_status: i32,
) {
    run_with_settings(&[("ROCM", version)], || {
        let stream = create_stream();
        let event = record_new_event(stream);
        assert_eq!(hipStreamBeginCapture(stream, RELAXED), 0);
        for waiting_stream in [stream, create_stream()] {
            assert_eq!(
                hipStreamWaitEvent(waiting_stream, event, 0),
                CAPTURE_ISOLATION
            );
        }
        assert_eq!(hipEventSynchronize(event), expected_synchronize_status);
        assert_eq!(hipStreamEndCapture(stream, &mut 0), expected_end_status);
        assert_eq!(hipEventSynchronize(event), 0);
    });
}

#[rstest]
fn captured_event_cannot_be_synchronized_until_the_capture_ends(
    #[values("7.2.0", "7.2.1")] version: &str,
) {
    run_with_settings(&[("ROCM", version)], || {
        let stream = create_stream();
        assert_eq!(hipStreamBeginCapture(stream, RELAXED), 0);
        let event = record_new_event(stream);
        assert_eq!(hipEventQuery(event), CAPTURED_EVENT);
        assert_eq!(hipStreamEndCapture(stream, &mut 0), CAPTURE_INVALIDATED);
        assert_eq!(hipStreamDestroy(stream), 0);
        assert_eq!(hipEventSynchronize(event), 0);
    });
}

#[rstest]
fn event_of_another_stream_follows_the_capture_mode(#[values("7.2.0", "7.2.1")] version: &str) {
    run_with_settings(&[("ROCM", version)], || {
        let (event, stream) = (record_new_event(create_stream()), create_stream());
        assert_eq!(hipStreamBeginCapture(stream, GLOBAL), 0);
        let mut mode = RELAXED;
        for expected in [0, CAPTURE_UNSUPPORTED] {
            assert_eq!(hipThreadExchangeStreamCaptureMode(&mut mode), 0);
            assert_eq!(hipEventSynchronize(event), expected);
        }
    });
}

#[rstest]
fn host_wait_for_an_event_of_a_destroyed_stream_is_diagnosed(
    #[values("7.2.0", "7.2.1")] version: &str,
) {
    run_with_settings(&[("ROCM", version)], || {
        let stream = create_stream();
        let event = record_new_event(stream);
        assert_eq!(hipStreamDestroy(stream), 0);
        for wait in [hipEventSynchronize, hipEventQuery] {
            assert_eq!(wait(event), CONTEXT_IS_DESTROYED);
            assert!(get_error_string(CONTEXT_IS_DESTROYED).contains("use after free"));
        }
        assert_eq!(hipStreamWaitEvent(create_stream(), event, 0), 0);
        assert_eq!(hipStreamSynchronize(stream), CONTEXT_IS_DESTROYED);
        assert_eq!(
            [(); 2].map(|()| hipEventDestroy(event)),
            [0, INVALID_HANDLE]
        );
    });
}
