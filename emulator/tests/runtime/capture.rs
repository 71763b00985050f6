//! Stream capture and graph replay.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rstest::rstest;

use crate::api::*;
use crate::run_with_settings;

#[test]
fn captured_commands_run_in_the_stream_of_each_launch() {
    run_with_settings(&[], || {
        let (source, destination) = (allocate_byte(), allocate_byte());
        let (stream, other_stream) = (create_stream(), create_stream());
        write_byte(source, 1, stream);
        assert_eq!(hipStreamBeginCapture(stream, GLOBAL), 0);
        assert_eq!(hipMemcpyDtoDAsync(destination, source, 1, stream), 0);
        let executable = Executable::from_capture(stream, drop);
        assert_eq!(read_byte(destination, stream), 0);
        for value in [2, 3] {
            write_byte(source, value, other_stream);
            executable.launch(other_stream);
            assert_ne!(read_byte(destination, stream), value);
            assert_eq!(read_byte(destination, other_stream), value);
        }
    });
}

#[rstest]
#[case::same_thread_global(GLOBAL, GLOBAL, true, CAPTURE_UNSUPPORTED)]
#[case::same_thread_local(THREAD_LOCAL, THREAD_LOCAL, true, CAPTURE_UNSUPPORTED)]
#[case::relaxed_capture(RELAXED, GLOBAL, true, 0)]
#[case::relaxed_thread(GLOBAL, RELAXED, true, 0)]
#[case::other_thread_global(GLOBAL, GLOBAL, false, CAPTURE_UNSUPPORTED)]
#[case::other_thread_local_capture(THREAD_LOCAL, GLOBAL, false, 0)]
#[case::other_thread_local_thread(GLOBAL, THREAD_LOCAL, false, 0)]
fn allocation_and_synchronization_follow_the_capture_mode(
    #[case] capture_mode: i32,
    #[case] thread_mode: i32,
    #[case] is_same_thread: bool,
    #[case] expected: i32,
) {
    run_with_settings(&[], || {
        let calls: [fn() -> i32; 3] = [
            || hipMalloc(&mut 0, 1),
            || hipFree(0),
            || hipStreamSynchronize(create_stream()),
        ];
        for call in calls {
            let stream = create_stream();
            assert_eq!(hipStreamBeginCapture(stream, capture_mode), 0);
            let call_in_mode = move || {
                assert_eq!(hipThreadExchangeStreamCaptureMode(&mut { thread_mode }), 0);
                call()
            };
            let status = if is_same_thread {
                call_in_mode()
            } else {
                thread::spawn(call_in_mode).join().unwrap()
            };
            assert_eq!(status, expected);
            let expected_end_status = if expected == 0 {
                0
            } else {
                CAPTURE_INVALIDATED
            };
            assert_eq!(hipStreamEndCapture(stream, &mut 0), expected_end_status);
        }
    });
}

#[rstest]
#[case::device_synchronize(|_, _| hipDeviceSynchronize())]
#[case::stream_synchronize(|stream, _| hipStreamSynchronize(stream))]
// SAFETY: the source is a static byte.
#[case::pageable_copy(|stream, address| unsafe { hipMemcpyHtoDAsync(address, &1, 1, stream) })]
fn call_invalidates_a_relaxed_capture(#[case] call: fn(Handle, Handle) -> i32) {
    run_with_settings(&[], || {
        let (address, stream) = (allocate_byte(), create_stream());
        assert_eq!(hipStreamBeginCapture(stream, RELAXED), 0);
        assert_eq!(call(stream, address), CAPTURE_UNSUPPORTED);
        assert_eq!(hipMemsetD8Async(address, 1, 1, stream), CAPTURE_INVALIDATED);
        assert_eq!(hipStreamEndCapture(stream, &mut 0), CAPTURE_INVALIDATED);
        assert_eq!(read_byte(address, stream), 0);
    });
}

#[test]
fn capture_is_tied_to_its_thread_and_excludes_the_null_stream() {
    run_with_settings(&[], || {
        assert_eq!(
            hipStreamBeginCapture(NULL_STREAM, GLOBAL),
            CAPTURE_UNSUPPORTED
        );
        for (stream, expected) in [
            (create_stream(), 0),
            (create_blocking_stream(), CAPTURE_IMPLICIT),
        ] {
            assert_eq!(hipStreamBeginCapture(stream, GLOBAL), 0);
            assert_eq!(hipStreamIsCapturing(NULL_STREAM, &mut 0), expected);
            let thread = thread::spawn(move || hipStreamEndCapture(stream, &mut 0));
            assert_eq!(thread.join().unwrap(), CAPTURE_WRONG_THREAD);
            assert_eq!(hipStreamEndCapture(stream, &mut 0), 0);
        }
    });
}

#[rstest]
fn forked_stream_is_a_concurrent_branch(#[values(false, true)] joins_before_copy: bool) {
    run_with_settings(&[], || {
        let (source, destination) = (allocate_byte(), allocate_byte());
        let (origin, branch) = (create_stream(), create_stream());
        let fork = || {
            assert_eq!(hipStreamBeginCapture(origin, GLOBAL), 0);
            assert_eq!(hipStreamWaitEvent(branch, record_new_event(origin), 0), 0);
            write_byte(source, 1, branch);
        };
        let join = || assert_eq!(hipStreamWaitEvent(origin, record_new_event(branch), 0), 0);
        fork();
        assert_eq!(hipStreamEndCapture(branch, &mut 0), CAPTURE_UNMATCHED);
        assert_eq!(hipStreamEndCapture(origin, &mut 0), CAPTURE_UNJOINED);

        fork();
        joins_before_copy.then(join);
        assert_eq!(hipMemcpyDtoDAsync(destination, source, 1, origin), 0);
        join();
        Executable::from_capture(origin, drop).launch(branch);
        assert_eq!(read_byte(source, branch), 1);
        assert_eq!(read_byte(destination, branch), u8::from(joins_before_copy));
    });
}

#[test]
fn each_replay_reads_pinned_memory() {
    run_with_settings(&[], || {
        let (address, stream, pinned) = (allocate_byte(), create_stream(), allocate_pinned_byte());
        assert_eq!(hipStreamBeginCapture(stream, GLOBAL), 0);
        // SAFETY: `pinned` is valid for one byte until it is freed, which the emulator then detects.
        unsafe {
            assert_eq!(hipMemcpyHtoDAsync(address, pinned, 1, stream), 0);
            let executable = Executable::from_capture(stream, drop);
            pinned.write(7);
            executable.launch(stream);
            assert_eq!(read_byte(address, stream), 7);
            assert_eq!(hipHostFree(pinned), 0);
            executable.launch(stream);
        }
        assert_eq!(hipStreamSynchronize(stream), LAUNCH_FAILURE);
        assert!(get_error_string(LAUNCH_FAILURE).contains("freed host memory"));
    });
}

#[test]
fn pending_launch_retains_user_objects() {
    static DESTROYED_PAYLOAD: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn store_payload(payload: usize) {
        DESTROYED_PAYLOAD.store(payload, Ordering::Relaxed);
    }
    run_with_settings(&[], || {
        let (address, stream) = (allocate_byte(), create_stream());
        assert_eq!(hipStreamBeginCapture(stream, GLOBAL), 0);
        write_byte(address, 1, stream);
        let object = create_handle(|object| hipUserObjectCreate(object, 5, store_payload, 1, 1));
        let retain_object = |graph| {
            // SAFETY: the graph is live, and takes the object's only reference.
            let status = unsafe { hipGraphRetainUserObject(graph, object, 1, 1) };
            assert_eq!(status, 0);
        };
        Executable::from_capture(stream, retain_object).launch(stream);
        assert_eq!(DESTROYED_PAYLOAD.load(Ordering::Relaxed), 0);
        assert_eq!(read_byte(address, stream), 1);
        assert_eq!(DESTROYED_PAYLOAD.load(Ordering::Relaxed), 5);
    });
}
