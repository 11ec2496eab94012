/* A stand-in for libcuda.so.1, compiled against NVIDIA's cuda.h. Its GPUs hold real memory, and keep time by script.
 *
 * The file named by FAKE_CUDA holds cuInit's result, then a line for each GPU with the members of `struct gpu` up to
 * `link`. A result of -1 hangs and -2 crashes. Each cuInit adds its process id to the file of the same name with
 * ".log", and each new context adds that and its GPU's address to the one with ".contexts". */
#include <cuda.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#undef cuEventElapsedTime /* Drivers before CUDA 12.8 have only the plain name. */

#define MOST 64
/* Handles differ from ordinals, so that taking one for the other fails. */
#define HANDLE 100
/* Addresses on a GPU need all 64 bits, and the host cannot use them. */
#define SPAN (1ULL << 40)

static struct gpu {
    char pci[16], uuid[48];
    size_t total, free;
    double to_gpu, from_gpu, to_peer; /* GB/s; no peer access with 0 */
    long stuck_at;                    /* The byte whose lowest bit is always `stuck_to`, or -1 */
    int stuck_to;
    size_t wraps_at;                  /* A broken address line: the memory repeats after this many bytes */
    int garbles_peers, integrated;
    char fails_in[32];                /* The function that gives `result` */
    int result;
    char link[1024];                  /* A file to which a copy writes "16", as a link widens under load */
    unsigned char *memory;
    size_t used;
    int sticky, peers[MOST];
    double clock;
} gpus[MOST];
static int count, started;
static __thread struct gpu *current;
struct CUevent_st { struct gpu *gpu; double time; };

static void note(const char *suffix, const char *text) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("FAKE_CUDA"), suffix);
    FILE *log = fopen(path, "a");
    fprintf(log, "%d %s\n", getpid(), text);
    fclose(log);
}

static int act(int result) {
    if (result == -1) sleep(120);
    if (result == -2) raise(SIGKILL);
    return result;
}

/* As in the real library, an error on the device stays until the process ends. */
static int state(struct gpu *gpu, const char *function) {
    if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
    if (gpu->sticky || strncmp(function, gpu->fails_in, strlen(gpu->fails_in))) return gpu->sticky;
    if (act(gpu->result) != CUDA_ERROR_OUT_OF_MEMORY) gpu->sticky = gpu->result;
    return gpu->result;
}
#define CHECK(gpu) do { int error = state(gpu, __func__); if (error) return error; } while (0)
#define DEVICE(name, handle) \
    if (handle < HANDLE || handle >= HANDLE + count) return CUDA_ERROR_INVALID_DEVICE; \
    struct gpu *name = &gpus[handle - HANDLE]

CUresult cuInit(unsigned flags) {
    static struct gpu all[MOST];
    int result = CUDA_ERROR_UNKNOWN, listed = 0;
    FILE *file = fopen(getenv("FAKE_CUDA"), "r");
    if (fscanf(file, "%d", &result) == 1)
        for (struct gpu *g = all; listed < MOST; g++, listed++)
            if (fscanf(file, "%15s %47s %zu %zu %lf %lf %lf %ld %d %zu %d %d %31s %d %1023s", g->pci, g->uuid,
                       &g->total, &g->free, &g->to_gpu, &g->from_gpu, &g->to_peer, &g->stuck_at, &g->stuck_to,
                       &g->wraps_at, &g->garbles_peers, &g->integrated, g->fails_in, &g->result, g->link) != 15) break;
    fclose(file);
    note("log", "");
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (act(result)) return result;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) memcpy(gpus, all, sizeof all), count = listed;
    /* The list ends at the first entry that names no GPU. */
    for (char *name = visible ? strtok(strdup(visible), ",") : NULL; name; name = strtok(NULL, ",")) {
        int n = 0;
        while (n < listed && strcmp(all[n].uuid, name)) n++;
        if (n == listed) break;
        gpus[count++] = all[n];
    }
    if (visible && !count) return CUDA_ERROR_NO_DEVICE;
    started = 1;
    return 0;
}

CUresult cuDeviceGetCount(int *found) { *found = count; return started ? 0 : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal + HANDLE;
    return ordinal < count ? 0 : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice device) {
    DEVICE(gpu, device);
    snprintf(id, length, "%s", gpu->pci);
    return 0;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { DEVICE(gpu, device); *bytes = gpu->total; return 0; }

CUresult cuGetErrorName(CUresult error, const char **name) {
#define NAME(code) case code: *name = #code; return 0
    switch (error) {
        NAME(CUDA_ERROR_OUT_OF_MEMORY); NAME(CUDA_ERROR_STUB_LIBRARY); NAME(CUDA_ERROR_DEVICE_UNAVAILABLE);
        NAME(CUDA_ERROR_NO_DEVICE); NAME(CUDA_ERROR_ECC_UNCORRECTABLE); NAME(CUDA_ERROR_NVLINK_UNCORRECTABLE);
        NAME(CUDA_ERROR_CONTAINED); NAME(CUDA_ERROR_SYSTEM_NOT_READY); NAME(CUDA_ERROR_UNKNOWN);
        default: *name = NULL; return CUDA_ERROR_INVALID_VALUE;
    }
}

#ifndef ONLY_LISTS

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    DEVICE(gpu, device);
    *value = gpu->integrated;
    return attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    DEVICE(gpu, device);
    if (!gpu->memory) note("contexts", gpu->pci), gpu->memory = calloc(1, gpu->free);
    CHECK(gpu);
    *context = (CUcontext)gpu;
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { current = (struct gpu *)context; return 0; }

CUresult cuCtxSynchronize(void) { CHECK(current); return 0; }

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    CHECK(current);
    *free = current->free - current->used, *total = current->total;
    return 0;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    CHECK(current);
    if (size > current->free - current->used) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = (current - gpus + 1) * SPAN + current->used;
    current->used += size;
    return size ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocHost(void **buffer, size_t size) { CHECK(current); *buffer = malloc(size); return 0; }

static int owns(struct gpu *gpu, CUdeviceptr address, size_t size) {
    return address / SPAN == gpu - gpus + 1 && address % SPAN + size <= gpu->used;
}

/* Between the current GPU and the host. */
static int copy(const char *function, CUdeviceptr address, unsigned char *host, size_t size, int writes) {
    struct gpu *gpu = current;
    int error = state(gpu, function);
    if (error || !owns(gpu, address, size)) return error ? error : CUDA_ERROR_INVALID_VALUE;
    for (size_t done = 0, part; done < size; done += part) {
        size_t at = (address % SPAN + done) % gpu->wraps_at;
        part = size - done < gpu->wraps_at - at ? size - done : gpu->wraps_at - at;
        writes ? memcpy(gpu->memory + at, host + done, part) : memcpy(host + done, gpu->memory + at, part);
    }
    if (gpu->stuck_at >= 0) gpu->memory[gpu->stuck_at] = (gpu->memory[gpu->stuck_at] & ~1) | gpu->stuck_to;
    gpu->clock += size / (writes ? gpu->to_gpu : gpu->from_gpu) / 1e6;
    FILE *link = strcmp(gpu->link, "-") ? fopen(gpu->link, "w") : NULL;
    if (link) fputs("16\n", link), fclose(link), strcpy(gpu->link, "-");
    return 0;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    return copy(__func__, to, (void *)from, size, 1);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { return copy(__func__, from, to, size, 0); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    return stream ? CUDA_ERROR_INVALID_HANDLE : copy(__func__, to, (void *)from, size, 1);
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    return stream ? CUDA_ERROR_INVALID_HANDLE : copy(__func__, from, to, size, 0);
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer_device) {
    DEVICE(gpu, device);
    DEVICE(peer, peer_device);
    *can = gpu != peer && gpu->to_peer && peer->to_peer;
    return 0;
}

CUresult cuCtxEnablePeerAccess(CUcontext context, unsigned flags) {
    struct gpu *peer = (struct gpu *)context;
    CHECK(current);
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (!current->to_peer || !peer->to_peer) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return current->peers[peer - gpus]++ ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : 0;
}

CUresult cuCtxDisablePeerAccess(CUcontext context) {
    CHECK(current);
    int *enabled = &current->peers[(struct gpu *)context - gpus], was = *enabled;
    *enabled = 0;
    return was ? 0 : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size,
                           CUstream stream) {
    struct gpu *target = (struct gpu *)to_context, *source = (struct gpu *)from_context;
    CHECK(source);
    CHECK(target);
    if (stream || !owns(target, to, size) || !owns(source, from, size)) return CUDA_ERROR_INVALID_VALUE;
    memcpy(target->memory + to % SPAN, source->memory + from % SPAN, size);
    target->memory[to % SPAN + size / 2] ^= source->garbles_peers;
    /* Without peer access the copy goes through the host. */
    double rate = source->to_peer < target->to_peer ? source->to_peer : target->to_peer;
    current->clock += size / (source->peers[target - gpus] ? rate : source->from_gpu / 2) / 1e6;
    return 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    CHECK(current);
    *event = calloc(1, sizeof **event);
    (*event)->gpu = current;
    return flags == CU_EVENT_DEFAULT ? 0 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CHECK(current);
    event->time = current->clock;
    return stream || event->gpu != current ? CUDA_ERROR_INVALID_HANDLE : 0;
}

CUresult cuEventSynchronize(CUevent event) { CHECK(event->gpu); return 0; }

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    *milliseconds = end->time - start->time;
    return 0;
}

#endif
