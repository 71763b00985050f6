//! The last error, and error injection.

use rstest::rstest;

use crate::api::*;
use crate::run_with_settings;

#[rstest]
#[case("6.4", 0)]
#[case("7.0", OUT_OF_MEMORY)]
fn error_survives_a_successful_call_from_rocm_7(#[case] version: &str, #[case] expected: i32) {
    run_with_settings(&[("ROCM", version)], || {
        assert_eq!(hipMalloc(&mut 0, 1 << 50), OUT_OF_MEMORY);
        assert_eq!(
            [hipPeekAtLastError(), hipPeekAtLastError()],
            [OUT_OF_MEMORY; 2]
        );
        assert_eq!(std::thread::spawn(|| hipGetLastError()).join().unwrap(), 0);
        allocate_byte();
        assert_eq!([hipGetLastError(), hipGetLastError()], [expected, 0]);
    });
}

#[rstest]
#[case(911, "hipErrorInvalidChannelDescriptor")]
#[case(12345, "hipErrorUnknown")]
fn injected_error_fails_one_call_of_one_function(#[case] code: i32, #[case] expected_string: &str) {
    run_with_settings(&[], || {
        // SAFETY: the name is NUL-terminated.
        unsafe { hiptileEmulatorFailNext(c"hipFree".as_ptr(), code) };
        let address = allocate_byte();
        assert_eq!(
            [hipFree(address), hipFree(address), hipGetLastError()],
            [code, 0, code]
        );
        assert_eq!(get_error_string(code), expected_string);
    });
}
