// Loads the library at PATH before `main`, outside the global scope, as a Python package does.
#include <dlfcn.h>

__attribute__((constructor)) static void load_library(void) { dlopen(PATH, RTLD_NOW | RTLD_LOCAL); }
