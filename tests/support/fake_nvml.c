/* A stand-in for libnvidia-ml with three GPUs and one MIG instance. FAKE_NVML picks a fault.
 *
 * GPU n has used (n + 1) * 1000 MiB. Its utilization is 10 + n and its memory's 20 + n. GPU 1 is
 * shared by the calling process (1200 MiB), pid 4000001 (500 MiB) and pid 4000002 (290 MiB). With
 * "desktop", it has used 5000 MiB more, for pid 4000003, which only draws. With "unlisted", no list has that
 * process. With "unified", the GPUs share the host's memory, and only processes have sizes.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9, GPU_LOST = 15 };
static const unsigned long long MIB = 1 << 20, TOTAL = 16000ULL << 20, DRIVER = 300ULL << 20;
static const intptr_t MIG = 3;

typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned long long total, free, used; } MemoryV1;
typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, compute_instance; } Process;

static int fault(const char *name) {
    const char *chosen = getenv("FAKE_NVML");
    return chosen && strcmp(chosen, name) == 0;
}
static intptr_t number(void *handle) { return (intptr_t)handle - 1; }
static unsigned long long used(void *handle) {
    int draws = number(handle) == 1 && (fault("desktop") || fault("unlisted"));
    return (number(handle) + 1 + 5 * draws) * 1000 * MIB;
}

int nvmlInit_v2(void) {
    if (fault("hung")) sleep(3600);
    return fault("no-driver") ? NO_DRIVER : OK;
}
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)(intptr_t)(index + 1); return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **handle) {
    *handle = (void *)(MIG + 1);
    return strcmp(uuid, "MIG-slice") == 0 ? OK : NOT_FOUND;
}
int nvmlDeviceGetUUID(void *handle, char *text, unsigned size) { snprintf(text, size, "GPU-fake-%d", (int)number(handle)); return OK; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { snprintf(text, size, "Fake GPU"); return OK; }

int nvmlDeviceGetMemoryInfo_v2(void *handle, MemoryV2 *memory) {
    if (fault("lost") && number(handle) == 2) return GPU_LOST;
    if (fault("old-driver") || fault("unified") || memory->version != 0x02000028) return NOT_SUPPORTED;
    *memory = (MemoryV2){memory->version, TOTAL, DRIVER, TOTAL - DRIVER - used(handle), used(handle)};
    return OK;
}
int nvmlDeviceGetMemoryInfo(void *handle, MemoryV1 *memory) {
    if (fault("lost") && number(handle) == 2) return GPU_LOST;
    if (fault("unified")) return NOT_SUPPORTED;
    *memory = (MemoryV1){TOTAL, TOTAL - DRIVER - used(handle), DRIVER + used(handle)};
    return OK;
}
int nvmlDeviceGetUtilizationRates(void *handle, unsigned rates[2]) {
    while (fault("hangs-later")) sleep(1);
    if (number(handle) == MIG) return NOT_SUPPORTED;
    rates[0] = 10 + number(handle);
    rates[1] = 20 + number(handle);
    return OK;
}
/* Counter 0 is what the GPU sends, and 1 what it receives, in KiB a second. */
int nvmlDeviceGetPcieThroughput(void *handle, int counter, unsigned *rate) { *rate = counter ? 7000 : 3000; return OK; }

int nvmlDeviceGetComputeRunningProcesses_v2(void *handle, unsigned *count, Process *processes) {
    const char *peer = getenv("FAKE_NVML_PEER");
    Process listed[] = {
        {fault("container") ? 4000000 : getpid(), 1200 * MIB},
        {peer ? atoi(peer) : 4000001, 500 * MIB},
        {4000002, 290 * MIB},
    };
    unsigned room = *count;
    *count = number(handle) == 1 ? 3 : 0;
    if (room < *count) return TOO_SMALL;
    if (*count) memcpy(processes, listed, sizeof listed);
    return OK;
}

/* As in drivers 535.43 to 535.86, whose entries in this version have a field more than its callers expect. */
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, void *processes) {
    typedef struct { Process process; unsigned long long protected_memory; } Wide;
    Process listed[3];
    int status = nvmlDeviceGetComputeRunningProcesses_v2(handle, count, listed);
    for (unsigned at = 0; status == OK && at < *count; at++) ((Wide *)processes)[at] = (Wide){listed[at]};
    return status;
}

/* A process that both computes and draws is in each list, with all of its memory. */
int nvmlDeviceGetGraphicsRunningProcesses_v2(void *handle, unsigned *count, Process *processes) {
    Process listed[] = {{4000002, 290 * MIB}, {4000003, 5000 * MIB}};
    unsigned room = *count;
    if (fault("old-driver")) return NOT_SUPPORTED;
    *count = number(handle) == 1 && fault("desktop") ? 2 : 0;
    if (room < *count) return TOO_SMALL;
    if (*count) memcpy(processes, listed, sizeof listed);
    return OK;
}
