/* As much of libcuda as Triton's own launcher calls. Launches go to a function that Python sets. */
#include <stdint.h>

int (*on_launch)(const unsigned *config, uintptr_t function, void **parameters);
int shared_limit;
char last_error[400];
static uintptr_t functions;

int cuLaunchKernelEx(const unsigned *config, uintptr_t function, void **parameters, void **extra) {
    return on_launch(config, function, parameters);
}

int cuGetErrorString(int code, const char **text) { return *text = last_error, 0; }
int cuCtxGetCurrent(uintptr_t *context) { return *context = 1, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuModuleLoadData(uintptr_t *module, const void *image) { return *module = 1, 0; }
int cuModuleGetFunction(uintptr_t *function, uintptr_t module, const char *name) { return *function = ++functions, 0; }
int cuPointerGetAttribute(uintptr_t *value, int attribute, uintptr_t pointer) { return *value = pointer, 0; }

/* Attribute 0 of a function is its most threads; 97 of a device is the most shared memory of a block. */
int cuFuncGetAttribute(int *value, int attribute, uintptr_t function) { return *value = attribute ? 0 : 1024, 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return *value = attribute == 97 ? shared_limit : 1, 0; }

#define ACCEPT(name) int name(void) { return 0; }
ACCEPT(cuFuncSetAttribute) ACCEPT(cuFuncSetCacheConfig) ACCEPT(cuModuleUnload)

/* These must exist for the launcher to load. */
#define REFUSE(name) int name(void) { return 801; }
REFUSE(cuCtxGetDevice) REFUSE(cuCtxGetLimit) REFUSE(cuCtxSetCurrent) REFUSE(cuCtxSetLimit)
REFUSE(cuDevicePrimaryCtxRetain) REFUSE(cuDriverGetVersion) REFUSE(cuInit) REFUSE(cuStreamIsCapturing)
