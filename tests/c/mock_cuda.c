// A CUDA driver with one GPU that rejects every cubin. Define VERSION and COMPUTE_CAPABILITY_MAJOR.
#include <stdio.h>

enum { ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, INVALID_VALUE = 1, UNKNOWN_ERROR = 12345 };

static char primary_context;

int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Mock GPU"), 0; }
int cuCtxGetCurrent(void** context) { return *context = &primary_context, 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return 0; }
int cuGetErrorName(int status, const char** text) { return *text = NULL, INVALID_VALUE; }
int cuGetErrorString(int status, const char** text) { return *text = NULL, INVALID_VALUE; }
int cuDevicePrimaryCtxRelease_v2(int device) { return fputs("released\n", stderr), 0; }

int cuDevicePrimaryCtxRetain(void** context, int device) {
    fputs("retained\n", stderr);
    *context = &primary_context;
    return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? COMPUTE_CAPABILITY_MAJOR : 0;
    return 0;
}

#ifndef OMIT_MODULE_LOAD
int cuModuleLoadData(void** module, const void* image) { return UNKNOWN_ERROR; }
#endif
