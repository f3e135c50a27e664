/* Device memory. A device pointer is a host address plus a bit that no mapping has, so the host
 * crashes if it follows one. An allocation starts as garbage and lies between unmapped pages. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/gpu/stand_ins/context.h"

#define DEVICE_BIT (UINT64_C(1) << 54)
enum { ALIGNMENT = 256, GUARD_BYTES = 1 << 20, TILE_BYTES = 1 << 20 };

typedef struct fake_allocation {
  struct fake_allocation *next;
  char *mapping, *data;
  size_t mapped_bytes, bytes;
} fake_allocation;

/* Mapping one file of garbage over and over costs nothing for pages that are never touched. */
static int garbage_file = -1;

static void make_garbage(void) {
  void *tile = memset(fake_allocate(TILE_BYTES), 0xff, TILE_BYTES); /* NaN as f32 and as bf16 */
  int file = memfd_create("garbage", MFD_CLOEXEC);
  if (file >= 0 && write(file, tile, TILE_BYTES) == TILE_BYTES)
    garbage_file = file;
  free(tile);
}

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
static size_t total_bytes(void) { return (size_t)fake_setting("FAKE_GPU_MEMORY_MIB", 8192) << 20; }

static bool map_garbage(fake_allocation *allocation) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_garbage);
  size_t usable = round_up(allocation->bytes, TILE_BYTES);
  allocation->mapped_bytes = GUARD_BYTES + usable + GUARD_BYTES;
  allocation->mapping =
      mmap(NULL, allocation->mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (allocation->mapping == MAP_FAILED)
    return false;
  char *first = allocation->mapping + GUARD_BYTES;
  allocation->data = first + usable - round_up(allocation->bytes, ALIGNMENT);
  for (size_t at = 0; at < usable; at += TILE_BYTES) {
    if (mmap(first + at, TILE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, garbage_file,
             0) == MAP_FAILED) {
      munmap(allocation->mapping, allocation->mapped_bytes);
      return false;
    }
  }
  return true;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
  FAKE_ENTER(context);
  FAKE_TRY(fake_refuse_in_capture(NULL, __func__));
  if (bytesize == 0)
    return CUDA_ERROR_INVALID_VALUE;
  fake_allocation allocation = {.bytes = bytesize};
  pthread_mutex_lock(&context->lock);
  bool fits = bytesize <= total_bytes() - context->allocated_bytes && map_garbage(&allocation);
  if (fits) {
    allocation.next = context->allocations;
    context->allocations = fake_allocate(sizeof allocation);
    *context->allocations = allocation;
    context->allocated_bytes += bytesize;
    *dptr = (uintptr_t)allocation.data + DEVICE_BIT;
  }
  pthread_mutex_unlock(&context->lock);
  return fits ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static void drop(CUcontext context, fake_allocation **link) {
  fake_allocation *allocation = *link;
  *link = allocation->next;
  context->allocated_bytes -= allocation->bytes;
  munmap(allocation->mapping, allocation->mapped_bytes);
  free(allocation);
}

CUresult cuMemFree(CUdeviceptr dptr) {
  FAKE_ENTER(context);
  FAKE_TRY(fake_refuse_in_capture(NULL, __func__));
  CUresult result = fake_synchronize(context);
  pthread_mutex_lock(&context->lock);
  fake_allocation **link = &context->allocations;
  while (*link && (uintptr_t)(*link)->data + DEVICE_BIT != dptr)
    link = &(*link)->next;
  if (*link)
    drop(context, link);
  else
    result = fake_refuse(CUDA_ERROR_INVALID_VALUE, "cuMemFree: not an allocation of this GPU");
  pthread_mutex_unlock(&context->lock);
  return result;
}

void fake_release_memory(CUcontext context) {
  if (context->allocations && context->fault == CUDA_SUCCESS)
    fake_complain("%zu bytes of GPU %d were never freed", context->allocated_bytes, context->gpu);
  while (context->allocations)
    drop(context, &context->allocations);
  for (fake_allocation *each; (each = context->pinned); free(each)) {
    context->pinned = each->next;
    free(each->data);
  }
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  FAKE_ENTER(context);
  *total = total_bytes();
  *free = *total - context->allocated_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **pp, size_t bytesize) {
  FAKE_ENTER(context);
  FAKE_TRY(fake_refuse_in_capture(NULL, __func__));
  fake_allocation *allocation = fake_allocate(sizeof *allocation);
  *allocation =
      (fake_allocation){context->pinned, .data = fake_allocate(bytesize), .bytes = bytesize};
  context->pinned = allocation;
  *pp = allocation->data;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *p) {
  FAKE_ENTER(context);
  FAKE_TRY(fake_synchronize(context));
  for (fake_allocation **link = &context->pinned, *each; (each = *link); link = &each->next)
    if (each->data == p) {
      *link = each->next;
      free(p);
      free(each);
      return CUDA_SUCCESS;
    }
  return fake_refuse(CUDA_ERROR_INVALID_VALUE, "cuMemFreeHost: not pinned memory of this GPU");
}

static bool is_pinned(CUcontext context, const void *host, size_t bytes) {
  for (const fake_allocation *each = context->pinned; each; each = each->next) {
    size_t offset = (uintptr_t)host - (uintptr_t)each->data;
    if (offset <= each->bytes && bytes <= each->bytes - offset)
      return true;
  }
  return false;
}

static void *find(CUcontext context, uint64_t address, size_t bytes) {
  char *found = NULL;
  pthread_mutex_lock(&context->lock);
  for (fake_allocation *each = context->allocations; each && !found; each = each->next) {
    uint64_t offset = address - DEVICE_BIT - (uintptr_t)each->data;
    if (offset <= each->bytes && bytes <= each->bytes - offset)
      found = each->data + offset;
  }
  pthread_mutex_unlock(&context->lock);
  return found;
}

bool fake_holds(CUcontext context, CUdeviceptr address) { return find(context, address, 1); }

static void *resolve(CUcontext context, uint64_t address, size_t bytes, const char *what) {
  void *found = find(context, address, bytes);
  if (!found)
    fake_complain("%s: %zu bytes at %#llx are not inside an allocation of GPU %d", what, bytes,
                  (unsigned long long)address, context->gpu);
  return found;
}

void *fake_resolve(CUcontext context, const void *pointer, size_t bytes, const char *what) {
  return resolve(context, (uintptr_t)pointer, bytes, what);
}

/* Copies `source`, or fills with `value` where there is none. */
typedef struct transfer {
  fake_work work;
  void *target;
  const void *source;
  size_t bytes;
  int value;
  size_t more_rows, source_pitch, target_pitch;
} transfer;

static CUresult run_transfer(fake_work *work) {
  transfer *job = (transfer *)work;
  for (size_t row = 0; job->source && row <= job->more_rows; row++)
    memcpy((char *)job->target + row * job->target_pitch,
           (const char *)job->source + row * job->source_pitch, job->bytes);
  if (!job->source)
    memset(job->target, job->value, job->bytes);
  return CUDA_SUCCESS;
}

static CUresult enqueue_transfer(CUcontext context, CUstream stream, transfer job) {
  job.work.run = run_transfer;
  return fake_enqueue(context, stream, memcpy(fake_allocate(sizeof job), &job, sizeof job));
}

/* Pinned memory is read or written when the stream gets there. Any other makes the host wait. */
static CUresult cross(CUcontext context, CUstream stream, transfer job, const void *host) {
  if (is_pinned(context, host, job.bytes))
    return enqueue_transfer(context, stream, job);
  FAKE_TRY(fake_refuse_in_capture(NULL, "a copy of pageable memory"));
  FAKE_TRY(enqueue_transfer(context, stream, job));
  return cuStreamSynchronize(stream);
}

CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *pCopy, CUstream hStream) {
  FAKE_ENTER(context);
  const CUDA_MEMCPY3D_PEER *c = pCopy;
  if (c->Depth != 1 || c->Height == 0 || c->srcMemoryType != CU_MEMORYTYPE_DEVICE ||
      c->dstMemoryType != CU_MEMORYTYPE_DEVICE || c->srcPitch < c->WidthInBytes ||
      c->dstPitch < c->WidthInBytes || c->srcHeight < c->Height || c->dstHeight < c->Height ||
      (c->Height > 1 && (c->srcPitch | c->dstPitch) > INT32_MAX))
    return fake_refuse(CUDA_ERROR_INVALID_VALUE, "a copy between GPUs has wrong pitches or kinds");
  transfer job = {.bytes = c->WidthInBytes,
                  .more_rows = c->Height - 1,
                  .source_pitch = c->srcPitch,
                  .target_pitch = c->dstPitch};
  job.source = resolve(c->srcContext, c->srcDevice, job.more_rows * c->srcPitch + job.bytes,
                       "a copy's source");
  job.target = resolve(c->dstContext, c->dstDevice, job.more_rows * c->dstPitch + job.bytes,
                       "a copy's target");
  return job.source && job.target ? enqueue_transfer(context, hStream, job)
                                  : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
                           CUcontext srcContext, size_t ByteCount, CUstream hStream) {
  FAKE_ENTER(context);
  transfer job = {.source = resolve(srcContext, srcDevice, ByteCount, "a copy's source"),
                  .target = resolve(dstContext, dstDevice, ByteCount, "a copy's target"),
                  .bytes = ByteCount};
  return job.source && job.target ? enqueue_transfer(context, hStream, job)
                                  : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
  FAKE_ENTER(context);
  transfer job = {.source = srcHost, .bytes = ByteCount};
  job.target = resolve(context, dstDevice, ByteCount, "a copy to the GPU");
  return job.target && srcHost ? cross(context, hStream, job, srcHost) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
  FAKE_ENTER(context);
  transfer job = {.target = dstHost, .bytes = ByteCount};
  job.source = resolve(context, srcDevice, ByteCount, "a copy from the GPU");
  return job.source && dstHost ? cross(context, hStream, job, dstHost) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
  FAKE_ENTER(context);
  transfer job = {.target = resolve(context, dstDevice, N, "a fill"), .bytes = N, .value = uc};
  return job.target ? enqueue_transfer(context, hStream, job) : CUDA_ERROR_INVALID_VALUE;
}
