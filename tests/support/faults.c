/* Preloaded into a job, which sets `fault` when it wants its disk, or our code, to go wrong. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { NONE, FULL_DISK, STALLED_DISK, PANIC_IN_JOB_THREAD, PANIC_IN_OUR_THREADS };
volatile int fault;

static int is_a_recording(int descriptor) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/rank=");
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    if (fault && is_a_recording(descriptor)) {
        while (fault == STALLED_DISK) usleep(10000);
        /* As on a real disk, what fits is written before the error comes. */
        if (fault == FULL_DISK && count <= 100) return errno = ENOSPC, -1;
        if (fault == FULL_DISK) count -= 100;
    }
    return syscall(SYS_write, descriptor, bytes, count);
}

int mkdir(const char *path, mode_t mode) {
    while (fault == STALLED_DISK && strstr(path, "/rank=")) usleep(10000);
    return mkdirat(AT_FDCWD, path, mode);
}

/* Rust panics if it cannot read the clock, so the extension needs no switch for a test. */
int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    Dl_info caller;
    if (fault >= PANIC_IN_JOB_THREAD && (fault == PANIC_IN_JOB_THREAD) == (gettid() == getpid()) &&
        dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "_native.abi3"))
        return errno = EINVAL, -1;
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    return real(clock, time);
}
