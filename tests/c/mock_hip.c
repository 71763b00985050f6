// A HIP runtime with one GPU that rejects every code object. Define NAME and VERSION.
#include <stdio.h>
#include <string.h>

enum { ARCH_NAME_OFFSET = 396, UNKNOWN_ERROR = 12345 };

__attribute__((constructor)) static void report_load(void) { fputs("loaded " NAME "\n", stderr); }

int hipRuntimeGetVersion(int* version) { return *version = VERSION, 0; }
int hipGetDeviceCount(int* count) { return *count = 1, 0; }
int hipGetDevice(int* index) { return *index = 0, 0; }
int hipDeviceGet(int* device, int index) { return *device = index, 0; }
int hipDeviceGetName(char* name, int size, int device) { return snprintf(name, size, NAME), 0; }
int hipThreadExchangeStreamCaptureMode(int* mode) { return 0; }
int hipModuleLoadData(void** module, const void* image) { return UNKNOWN_ERROR; }
int hipGetLastError(void) { return fputs("cleared the error\n", stderr), UNKNOWN_ERROR; }
const char* hipGetErrorName(int status) { return "hipErrorUnknown"; }
const char* hipGetErrorString(int status) { return "unknown error"; }

int hipGetDeviceProperties(char* properties, int index) {
    strcpy(properties + ARCH_NAME_OFFSET, "gfx906:sramecc+:xnack-");
    return 0;
}
