// Checks the declarations that src/device/driver/rocm.rs uses from hip-sys, which binds HIP 5.4, against
// the installed headers. If HIP changes one of them, the build fails here.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#define CHECK(claim) _Static_assert(claim, "HIP no longer agrees with hip-sys: " #claim)
#define IS(function, result, ...) __builtin_types_compatible_p(__typeof__(function), result(__VA_ARGS__))

CHECK(hipSuccess == 0);
CHECK(hipErrorOutOfMemory == 2);
CHECK(hipDeviceAttributeMultiprocessorCount == 63);
CHECK(hipStreamNonBlocking == 1);
CHECK(hipEventDisableTiming == 2);
CHECK(hipStreamCaptureStatusNone == 0 && hipStreamCaptureModeRelaxed == 2);
CHECK(hipStreamCaptureStatusActive == 1 && hipUserObjectNoDestructorSync == 1);
CHECK(hipErrorStreamCaptureIsolation == 905);
CHECK(sizeof(hipError_t) == 4 && sizeof(hipDeviceAttribute_t) == 4);
CHECK(sizeof(hipStream_t) == 8 && sizeof(hipEvent_t) == 8);
CHECK(sizeof(hipModule_t) == 8 && sizeof(hipFunction_t) == 8);

// The unversioned symbol hipGetDeviceProperties takes HIP 5's struct, which later headers keep here.
#if __has_include(<hip/hip_deprecated.h>)
#include <hip/hip_deprecated.h>
CHECK(sizeof(hipDeviceProp_tR0000) == 792 && __builtin_offsetof(hipDeviceProp_tR0000, gcnArchName) == 396);
#endif

// A header that gives a function a new version renames it, as it does hipGetDeviceProperties.
#define NAME_OF(function) #function
#define EXPANDED_NAME_OF(function) NAME_OF(function)
#define CHECK_FUNCTION(function, ...)                                                                        \
    CHECK(sizeof(#function) == sizeof(EXPANDED_NAME_OF(function)));                                          \
    CHECK(IS(function, hipError_t, __VA_ARGS__))

CHECK(IS(hipGetErrorName, const char*, hipError_t));
CHECK(IS(hipGetErrorString, const char*, hipError_t));

CHECK_FUNCTION(hipGetLastError, void);
CHECK_FUNCTION(hipRuntimeGetVersion, int*);
CHECK_FUNCTION(hipGetDeviceCount, int*);
CHECK_FUNCTION(hipGetDevice, int*);
CHECK_FUNCTION(hipSetDevice, int);
CHECK_FUNCTION(hipDeviceGet, int*, int);
CHECK_FUNCTION(hipDeviceGetName, char*, int, int);
CHECK_FUNCTION(hipDeviceGetAttribute, int*, hipDeviceAttribute_t, int);
CHECK_FUNCTION(hipDeviceSynchronize, void);

CHECK_FUNCTION(hipMemGetInfo, size_t*, size_t*);
CHECK_FUNCTION(hipMalloc, void**, size_t);
CHECK_FUNCTION(hipFree, void*);
CHECK_FUNCTION(hipMemcpyDtoHAsync, void*, void*, size_t, hipStream_t);
CHECK_FUNCTION(hipMemcpyDtoDAsync, void*, void*, size_t, hipStream_t);
CHECK_FUNCTION(hipMemsetD8Async, void*, unsigned char, size_t, hipStream_t);
// The source is `const` in ROCm 7, and not in ROCm 6.
CHECK(IS(hipMemcpyHtoDAsync, hipError_t, void*, void*, size_t, hipStream_t) ||
      IS(hipMemcpyHtoDAsync, hipError_t, void*, const void*, size_t, hipStream_t));

CHECK_FUNCTION(hipStreamCreateWithFlags, hipStream_t*, unsigned);
CHECK_FUNCTION(hipStreamDestroy, hipStream_t);
CHECK_FUNCTION(hipStreamSynchronize, hipStream_t);
CHECK_FUNCTION(hipStreamWaitEvent, hipStream_t, hipEvent_t, unsigned);
CHECK_FUNCTION(hipStreamIsCapturing, hipStream_t, hipStreamCaptureStatus*);
CHECK_FUNCTION(hipStreamGetCaptureInfo_v2, hipStream_t, hipStreamCaptureStatus*, unsigned long long*,
               hipGraph_t*, const hipGraphNode_t**, size_t*);
CHECK_FUNCTION(hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode*);

CHECK_FUNCTION(hipUserObjectCreate, hipUserObject_t*, void*, hipHostFn_t, unsigned, unsigned);
CHECK_FUNCTION(hipUserObjectRelease, hipUserObject_t, unsigned);
CHECK_FUNCTION(hipGraphRetainUserObject, hipGraph_t, hipUserObject_t, unsigned, unsigned);

CHECK_FUNCTION(hipEventCreateWithFlags, hipEvent_t*, unsigned);
CHECK_FUNCTION(hipEventDestroy, hipEvent_t);
CHECK_FUNCTION(hipEventRecord, hipEvent_t, hipStream_t);
CHECK_FUNCTION(hipEventSynchronize, hipEvent_t);
CHECK_FUNCTION(hipEventElapsedTime, float*, hipEvent_t, hipEvent_t);

CHECK_FUNCTION(hipModuleLoadData, hipModule_t*, const void*);
CHECK_FUNCTION(hipModuleGetFunction, hipFunction_t*, hipModule_t, const char*);
CHECK_FUNCTION(hipModuleGetGlobal, void**, size_t*, hipModule_t, const char*);
CHECK_FUNCTION(hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned,
               unsigned, unsigned, hipStream_t, void**, void**);
