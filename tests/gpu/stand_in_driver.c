// A stand-in for libcuda, for testing how gantrain behaves on a card with little memory.
//
// Allocations and copies are real. Kernels do nothing, so computed values are all zero.
// STAND_IN_CONTROL names a file that holds `struct Control`, through which a test reads the
// counters and changes the card while it runs. Without it the card has STAND_IN_MIB mebibytes.
// STAND_IN_KERNELS names a folder that gets a copy of each kernel's PTX.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, ILLEGAL_ADDRESS = 700 };
enum { HEADER = 512 };
enum { GRID_SIDE = 65535, BLOCK_THREADS = 1024, BLOCK_DEPTH = 64, SHARED_BYTES = 101376 };

// `Field` in stand_in.rs lists the same fields in the same order.
static struct Control {
  _Atomic uint64_t capacity, neighbour;
  // Allocations numbered from `refuse_from` to just before `refuse_until` fail.
  _Atomic uint64_t refuse_from, refuse_until;
  _Atomic uint64_t poisoned;
  // What every launch answers, and whether the host has no memory to pin.
  _Atomic uint64_t launch_result, host_is_full;
  _Atomic uint64_t used, peak, allocations, refused, launches, waits;
} private_control, *card = &private_control;

// This process's part of `used`, which goes back to the card when it ends.
static _Atomic uint64_t own;

__attribute__((destructor)) static void power_off(void) { card->used -= own; }

static long setting(const char *name, long fallback) {
  const char *text = getenv(name);
  return text ? atol(text) : fallback;
}

__attribute__((constructor)) static void power_on(void) {
  const char *path = getenv("STAND_IN_CONTROL");
  if (path) card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (card == MAP_FAILED) abort();
  if (!card->capacity) card->capacity = (uint64_t)setting("STAND_IN_MIB", 8192) << 20;
  card->used = 0;
}

static int health(void) { return card->poisoned ? ILLEGAL_ADDRESS : SUCCESS; }

static uint64_t free_bytes(void) {
  uint64_t taken = card->used + card->neighbour;
  return taken < card->capacity ? card->capacity - taken : 0;
}

// Memory

int cuMemAlloc_v2(char **pointer, size_t bytes) {
  if (health()) return health();
  uint64_t number = ++card->allocations;
  if (bytes > free_bytes() || (number >= card->refuse_from && number < card->refuse_until)) {
    card->refused++;
    return OUT_OF_MEMORY;
  }
  char *block = calloc(1, HEADER + bytes);
  if (!block) abort();
  *(size_t *)block = bytes;
  own += bytes;
  uint64_t used = card->used += bytes;
  if (used > card->peak) card->peak = used;
  *pointer = block + HEADER;
  return SUCCESS;
}

int cuMemFree_v2(char *pointer) {
  size_t bytes = *(size_t *)(pointer - HEADER);
  own -= bytes;
  card->used -= bytes;
  free(pointer - HEADER);
  return health();
}

int cuMemAllocAsync(char **pointer, size_t bytes) { return cuMemAlloc_v2(pointer, bytes); }
int cuMemFreeAsync(char *pointer) { return cuMemFree_v2(pointer); }

// Pinned memory is a shared mapping, which the kernel does not count as anonymous.
int cuMemAllocHost_v2(char **pointer, size_t bytes) {
  if (card->host_is_full) return OUT_OF_MEMORY;
  char *block = mmap(NULL, HEADER + bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (block == MAP_FAILED) return OUT_OF_MEMORY;
  *(size_t *)block = bytes;
  *pointer = block + HEADER;
  return SUCCESS;
}

int cuMemFreeHost(char *pointer) { return munmap(pointer - HEADER, HEADER + *(size_t *)(pointer - HEADER)); }
int cuDeviceTotalMem_v2(size_t *total) { *total = card->capacity; return SUCCESS; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { *left = free_bytes(), *total = card->capacity; return health(); }
int cuMemPoolGetAttribute(void *pool, int attribute, uint64_t *reserved) { *reserved = own; return health(); }

static int copy(void *to, const void *from, size_t bytes) {
  if (!health()) memcpy(to, from, bytes);
  return health();
}

int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t bytes) { return copy(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void *to, void *from, size_t bytes) { return copy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes) { return copy(to, from, bytes); }

struct Plane { size_t x, y; enum { HOST = 1 } kind; char *host, *device; void *array; size_t pitch; };
struct Copy2D { struct Plane from, to; size_t row_bytes, rows; };

static char *row_of(const struct Plane *plane, size_t row) {
  return (plane->kind == HOST ? plane->host : plane->device) + (plane->y + row) * plane->pitch + plane->x;
}

int cuMemcpy2DAsync_v2(const struct Copy2D *job) {
  for (size_t row = 0; row < job->rows; row++) copy(row_of(&job->to, row), row_of(&job->from, row), job->row_bytes);
  return health();
}

int cuModuleLoadData(void **module, const char *ptx) {
  static _Atomic int count;
  const char *folder = getenv("STAND_IN_KERNELS");
  if (folder) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d-%d.ptx", folder, getpid(), count++);
    FILE *file = fopen(path, "w");
    if (!file || fputs(ptx, file) < 0 || fclose(file)) abort();
  }
  *module = malloc(1);
  return health();
}

// Launches are refused where a real driver refuses them.

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes) {
  card->launches++;
  if (health()) return health();
  uint64_t threads = (uint64_t)block_x * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || grid_x > INT32_MAX || grid_y > GRID_SIDE || grid_z > GRID_SIDE) return INVALID_VALUE;
  if (!threads || threads > BLOCK_THREADS || block_z > BLOCK_DEPTH || shared_bytes > SHARED_BYTES) return INVALID_VALUE;
  return card->launch_result;
}

// Time. Every launch takes the same, so autotune prefers the kernels with the fewest.

int cuEventCreate(uint64_t **event) { *event = calloc(1, sizeof **event); return SUCCESS; }
int cuEventDestroy_v2(uint64_t *event) { free(event); return SUCCESS; }
int cuEventRecord(uint64_t *event) { *event = card->launches; return health(); }
int cuEventElapsedTime(float *ms, uint64_t *start, uint64_t *end) { *ms = 0.001f + 10.0f * (*end - *start); return health(); }
int cuEventElapsedTime_v2(float *ms, uint64_t *start, uint64_t *end) { return cuEventElapsedTime(ms, start, end); }

// The card: an Ampere with compute capability 8.6.

int cuDeviceGetAttribute(int *value, int attribute) {
  static const int known[128] = {
      [1] = BLOCK_THREADS,
      [2] = BLOCK_THREADS, [3] = BLOCK_THREADS, [4] = BLOCK_DEPTH,  // a block's sides
      [5] = INT32_MAX, [6] = GRID_SIDE, [7] = GRID_SIDE,            // a grid's sides
      [10] = 32,                                                    // threads in a warp
      [16] = 82,                                                    // multiprocessors
      [75] = 8, [76] = 6,
      [97] = SHARED_BYTES,
  };
  *value = attribute < 128 ? known[attribute] : 0;
  return SUCCESS;
}

int cuDeviceGetCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = !visible || visible[0] == '0';
  return SUCCESS;
}

int cuInit(void) {
  int count;
  cuDeviceGetCount(&count);
  return count ? SUCCESS : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { *version = setting("STAND_IN_VERSION", 13000); return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "stand-in card"); return SUCCESS; }
int cuDeviceGetPCIBusId(char *id, int size) { snprintf(id, size, "0000:01:00.0"); return SUCCESS; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = *greatest = 0; return SUCCESS; }

int cuGetErrorName(int code, const char **name) {
  *name = code == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
          : code == INVALID_VALUE   ? "CUDA_ERROR_INVALID_VALUE"
                                    : "CUDA_ERROR";
  return SUCCESS;
}

int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }

#define GIVES_HANDLE(name) int name(void **handle) { *handle = malloc(1); return health(); }
GIVES_HANDLE(cuCtxGetCurrent)
GIVES_HANDLE(cuDeviceGetDefaultMemPool)
GIVES_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_HANDLE(cuModuleGetFunction)
GIVES_HANDLE(cuStreamCreate)
GIVES_HANDLE(cuStreamCreateWithPriority)

#define REPORTS_HEALTH(name) int name(void) { return health(); }
REPORTS_HEALTH(cuEventQuery)
REPORTS_HEALTH(cuFuncSetAttribute)
REPORTS_HEALTH(cuMemPoolSetAttribute)
REPORTS_HEALTH(cuMemPoolTrimTo)
REPORTS_HEALTH(cuStreamWaitEvent)

#define WAITS(name) int name(void) { card->waits++; return health(); }
WAITS(cuCtxSynchronize)
WAITS(cuEventSynchronize)
WAITS(cuStreamSynchronize)

#define SUCCEEDS(name) int name(void) { return SUCCESS; }
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuDeviceGetLuid)
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamDestroy_v2)
