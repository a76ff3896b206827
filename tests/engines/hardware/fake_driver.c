/* Two GPUs behind the calls of cuda.h and nvml.h. NVML refuses the second, as it does a MIG slice. */
#include <stdio.h>
#include <string.h>

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int *version) { return *version = 12040, 0; }
int cuDeviceGetCount(int *count) { return *count = 2, 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = 10 + ordinal, 0; }
int cuDeviceGetName(char *name, int size, int device) { return snprintf(name, size, "Fake %d", device), 0; }
int cuDeviceGetPCIBusId(char *bus, int size, int device) { return snprintf(bus, size, "0000:%d:00.0", device), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { return *bytes = device == 10 ? 80000000000 : 10000000000, 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 36 ? 2619000 : attribute == 37 ? 5120 : attribute == 75 ? 9 : 0;
    return 0;
}

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) {
    *device = (void *)0x7f0000001234;
    return strcmp(bus, "0000:10:00.0") ? 4 : 0;
}

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long *memory) {
    memory[0] = 80000000000, memory[1] = 7000000000, memory[2] = 73000000000;
    return device != (void *)0x7f0000001234;
}
