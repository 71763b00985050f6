//! Deferred execution: a missing wait gives a wrong result, and each kind of wait corrects it.

use rstest::rstest;

use crate::api::*;
use crate::run_with_settings;

#[rstest]
#[case::no_wait(|_, _| 0, 0)]
#[case::stream_wait_event(|producer, consumer| hipStreamWaitEvent(consumer, record_new_event(producer), 0), 1)]
#[case::event_synchronize(|producer, _| hipEventSynchronize(record_new_event(producer)), 1)]
#[case::stream_synchronize(|producer, _| hipStreamSynchronize(producer), 1)]
#[case::null_stream_synchronize(|_, _| hipStreamSynchronize(NULL_STREAM), 0)]
#[case::device_synchronize(|_, _| hipDeviceSynchronize(), 1)]
#[case::stream_destroy(|producer, _| hipStreamDestroy(producer), 1)]
#[case::free(|_, _| hipFree(allocate_byte()), 1)]
#[case::free_null(|_, _| hipFree(0), 0)]
fn read_observes_another_stream_only_after_a_wait(
    #[case] wait: fn(Handle, Handle) -> i32,
    #[case] expected: u8,
) {
    run_with_settings(&[], || {
        let (address, producer, consumer) = (allocate_byte(), create_stream(), create_stream());
        write_byte(address, 1, producer);
        assert_eq!(wait(producer, consumer), 0);
        assert_eq!(read_byte(address, consumer), expected);
    });
}

#[test]
fn event_does_not_cover_later_commands() {
    run_with_settings(&[], || {
        let (address, producer, consumer) = (allocate_byte(), create_stream(), create_stream());
        write_byte(address, 1, producer);
        let event = record_new_event(producer);
        write_byte(address, 2, producer);
        assert_eq!(hipStreamWaitEvent(consumer, event, 0), 0);
        assert_eq!(read_byte(address, consumer), 1);
    });
}

#[rstest]
#[case("deferred", 1)]
#[case("immediate", 0)]
fn unordered_write_overtakes_a_read(#[case] execution: &str, #[case] expected: u8) {
    run_with_settings(&[("EXECUTION", execution)], || {
        let (source, destination) = (allocate_byte(), allocate_byte());
        let (reader, writer) = (create_stream(), create_stream());
        assert_eq!(hipMemcpyDtoDAsync(destination, source, 1, reader), 0);
        write_byte(source, 1, writer);
        record_new_event(reader);
        assert_eq!(hipDeviceSynchronize(), 0);
        assert_eq!(read_byte(destination, reader), expected);
    });
}

#[test]
fn null_stream_is_ordered_with_blocking_streams_only() {
    run_with_settings(&[], || {
        let (address, blocking) = (allocate_byte(), create_blocking_stream());
        write_byte(address, 1, NULL_STREAM);
        assert_eq!(read_byte(address, create_stream()), 0);
        assert_eq!(read_byte(address, blocking), 1);
        write_byte(address, 2, blocking);
        assert_eq!(read_byte(address, create_blocking_stream()), 1);
        assert_eq!(read_byte(address, NULL_STREAM), 2);
    });
}

#[test]
fn copy_accesses_pinned_memory_when_it_runs_and_pageable_memory_in_the_call() {
    run_with_settings(&[], || {
        let (address, stream, pinned) = (allocate_byte(), create_stream(), allocate_pinned_byte());
        let mut pageable = 0;
        // SAFETY: both pointers are valid for one byte, and a copy runs only during a wait on this thread.
        unsafe {
            for (source, expected) in [(&raw mut pageable, 1), (pinned, 2)] {
                source.write(1);
                assert_eq!(hipMemcpyHtoDAsync(address, source, 1, stream), 0);
                source.write(2);
                assert_eq!(read_byte(address, stream), expected);
            }
            write_byte(address, 3, stream);
            assert_eq!(hipMemcpyDtoHAsync(pinned, address, 1, stream), 0);
            assert_eq!(pinned.read(), 2);
            assert_eq!(hipStreamSynchronize(stream), 0);
            assert_eq!(pinned.read(), 3);
        }
    });
}

#[test]
fn polling_is_not_ready_once_and_then_completes() {
    run_with_settings(&[], || {
        let (address, stream) = (allocate_byte(), create_stream());
        write_byte(address, 1, stream);
        assert_eq!([(); 2].map(|()| hipStreamQuery(stream)), [NOT_READY, 0]);
        assert_eq!(read_byte(address, create_stream()), 1);
        let (start, end) = (record_new_event(stream), record_new_event(stream));
        assert_eq!(hipEventElapsedTime(&mut 0.0, start, end), NOT_READY);
        assert_eq!([(); 2].map(|()| hipEventQuery(end)), [NOT_READY, 0]);
        assert_eq!(hipEventElapsedTime(&mut 0.0, start, end), 0);
        assert_eq!(hipGetLastError(), 0);
    });
}

#[test]
fn long_stream_runs_in_order_while_another_thread_waits_for_it() {
    run_with_settings(&[], || {
        let (address, stream) = (allocate_byte(), create_stream());
        (0..=100_000u32).for_each(|index| write_byte(address, index as u8, stream));
        let thread = std::thread::spawn(move || read_byte(address, stream));
        let expected = 100_000u32 as u8;
        assert_eq!(
            [read_byte(address, stream), thread.join().unwrap()],
            [expected; 2]
        );
    });
}
