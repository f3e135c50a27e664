/* Streams and events, scheduled against the program.
 *
 * Nothing runs until the host asks whether it has. Then one stream, the eager one, goes as far as
 * its waits allow, and the others run only as far as it or the host needs them. Of two streams,
 * that puts all the eager one's work before any of the other's that no event orders it after.
 * Odd GPUs make the other stream eager, so two ranks between them try both orders: a consumer
 * before its producer, and a writer before an earlier reader. */
#include <stdlib.h>

#include "tests/gpu/stand_ins/context.h"

/* As on a GPU, the host blocks in a call that finds the queue full. */
enum { QUEUE_DEPTH = 1024 };

typedef fake_point point;

fake_tally fake_counts;

/* Work with no `run`. */
typedef struct wait_work {
  fake_work work;
  point awaited;
} wait_work;

static bool is_reached(point at) { return !at.stream || at.stream->num_done >= at.count; }
static point end_of(CUstream stream) { return (point){stream, stream->num_issued}; }

void fake_free_work(fake_work *work) {
  if (work->release)
    work->release(work);
  free(work);
}

static void pop(CUstream stream) {
  fake_work *work = stream->head;
  stream->head = work->next;
  stream->num_done++;
  stream->num_needing_peers -= work->needs_peers;
  fake_free_work(work);
}

/* Runs the stream's next piece of work, or the next that it waits for. False if that is stuck. */
static bool step(CUstream stream) {
  while (!stream->head->run && !is_reached(((wait_work *)stream->head)->awaited))
    stream = ((wait_work *)stream->head)->awaited.stream;
  CUresult result = stream->head->run ? stream->head->run(stream->head) : CUDA_SUCCESS;
  if (result == CUDA_ERROR_NOT_READY)
    return false;
  stream->context->fault = result;
  pop(stream);
  return true;
}

/* While one stream waits for peers the rest are held back, unless peers may be waiting for them. */
static bool step_any(CUcontext context, CUstream wanted) {
  for (CUstream stream = context->streams; stream; stream = stream->next)
    if (stream->is_eager && stream->head)
      wanted = stream;
  if (step(wanted))
    return true;
  for (CUstream stream = context->streams; stream; stream = stream->next)
    if (stream != wanted && stream->num_needing_peers > 0 && wanted->num_needing_peers > 0 &&
        step(stream))
      return true;
  return false;
}

static CUresult query(CUcontext context, point at) {
  pthread_mutex_lock(&context->lock);
  while (context->fault == CUDA_SUCCESS && !is_reached(at) && step_any(context, at.stream))
    continue;
  CUresult result = context->fault;
  if (result == CUDA_SUCCESS && !is_reached(at))
    result = CUDA_ERROR_NOT_READY;
  pthread_mutex_unlock(&context->lock);
  return result;
}

/* Work that is stuck has slept a little, so this does not spin. */
static CUresult await(CUcontext context, point at) {
  CUresult result;
  while ((result = query(context, at)) == CUDA_ERROR_NOT_READY)
    continue;
  return result;
}

CUstream fake_hidden_stream(CUcontext context, bool is_eager) {
  CUstream stream = fake_allocate(sizeof *stream);
  pthread_mutex_lock(&context->lock);
  *stream = (struct CUstream_st){
      .context = context, .next = context->streams, .is_eager = is_eager, .is_hidden = true};
  context->streams = stream;
  pthread_mutex_unlock(&context->lock);
  return stream;
}

CUstream fake_own_stream(CUcontext context, CUstream handle) {
  if (handle == CU_STREAM_LEGACY && !context->legacy)
    context->legacy = fake_hidden_stream(context, fake_setting("FAKE_GPU_EAGER_DEFAULT_STREAM", 0));
  CUstream stream = handle == CU_STREAM_LEGACY ? context->legacy : handle;
  /* NOLINTNEXTLINE(clang-analyzer-core.FixedAddressDereference): that handle was replaced */
  if (stream && stream->context == context && !stream->is_destroyed)
    return stream;
  return fake_refuse(NULL, "a stream is null, destroyed, or another GPU's");
}

/* Starts a call on the stream that `handle` names. */
#define ENTER_STREAM(context, stream, handle)                                                      \
  FAKE_ENTER(context);                                                                             \
  CUstream stream = fake_own_stream((context), (handle));                                          \
  if (!(stream))                                                                                   \
  return CUDA_ERROR_INVALID_HANDLE

void fake_push(CUstream stream, fake_work *work) {
  pthread_mutex_lock(&stream->context->lock);
  *(stream->head ? &stream->tail->next : &stream->head) = work;
  stream->tail = work;
  stream->num_issued++;
  stream->num_needing_peers += work->needs_peers;
  pthread_mutex_unlock(&stream->context->lock);
}

fake_work *fake_wait_for(point awaited) {
  wait_work *wait = fake_allocate(sizeof *wait);
  wait->awaited = awaited;
  return &wait->work;
}

CUresult fake_enqueue(CUcontext context, CUstream handle, fake_work *work) {
  CUstream stream = fake_own_stream(context, handle);
  if (stream && stream->capture)
    return fake_capture_work(stream, work);
  CUresult result = stream ? await(context, (point){stream, stream->num_issued + 1 - QUEUE_DEPTH})
                           : CUDA_ERROR_INVALID_HANDLE;
  if (result == CUDA_SUCCESS)
    fake_push(stream, work);
  else
    fake_free_work(work);
  fake_counts.enqueued++;
  return result;
}

CUresult fake_synchronize(CUcontext context) {
  FAKE_TRY(fake_refuse_in_capture(NULL, "waiting for the whole GPU"));
  for (CUstream stream = context->streams; stream; stream = stream->next)
    await(context, end_of(stream));
  return context->fault;
}

typedef struct fake_kernel_key {
  struct fake_kernel_key *next;
  uint64_t key;
} fake_kernel_key;

CUresult fake_load_kernel(CUcontext context, uint64_t key) {
  for (const fake_kernel_key *known = context->loaded_kernels; known; known = known->next)
    if (known->key == key)
      return CUDA_SUCCESS;
  FAKE_TRY(fake_refuse_in_capture(NULL, "loading a kernel"));
  for (CUstream stream = context->streams; stream; stream = stream->next)
    if (stream->num_needing_peers > 0)
      return fake_refuse(CUDA_ERROR_LAUNCH_TIMEOUT,
                         "a kernel is loaded with a collective in flight, which can hang");
  fake_kernel_key *loaded = fake_allocate(sizeof *loaded);
  *loaded = (fake_kernel_key){context->loaded_kernels, key};
  context->loaded_kernels = loaded;
  return CUDA_SUCCESS;
}

void fake_release_streams(CUcontext context) {
  for (fake_kernel_key *known; (known = context->loaded_kernels); free(known))
    context->loaded_kernels = known->next;
  for (CUstream stream; (stream = context->streams); free(stream)) {
    if (!stream->is_destroyed && !stream->is_hidden && context->fault == CUDA_SUCCESS)
      fake_complain("a stream of GPU %d was never destroyed", context->gpu);
    while (stream->head)
      pop(stream);
    context->streams = stream->next;
  }
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority) {
  FAKE_ENTER(context);
  (void)priority; /* a hint, which orders nothing */
  if (flags != CU_STREAM_NON_BLOCKING)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "only non-blocking streams are modelled");
  long eager = fake_setting("FAKE_GPU_EAGER_STREAM", context->gpu % 2);
  *phStream = fake_hidden_stream(context, context->num_streams++ % 2 == eager);
  (*phStream)->is_hidden = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  FAKE_ENTER(context);
  if (hStream == CU_STREAM_LEGACY || !fake_own_stream(context, hStream))
    return CUDA_ERROR_INVALID_HANDLE;
  hStream->is_destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream) {
  ENTER_STREAM(context, stream, hStream);
  FAKE_TRY(fake_refuse_in_capture(stream, __func__));
  fake_counts.host_waits++;
  return query(context, end_of(stream));
}

CUresult cuStreamSynchronize(CUstream hStream) {
  ENTER_STREAM(context, stream, hStream);
  FAKE_TRY(fake_refuse_in_capture(stream, __func__));
  fake_counts.host_waits++;
  return await(context, end_of(stream));
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  ENTER_STREAM(context, stream, hStream);
  if (Flags != CU_EVENT_WAIT_DEFAULT || hEvent->context != context)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "only plain waits within a GPU are modelled");
  if (hEvent->captured.capture || (stream->capture && hEvent->recorded.stream))
    return fake_capture_wait(stream, hEvent);
  return stream->capture ? CUDA_SUCCESS
                         : fake_enqueue(context, stream, fake_wait_for(hEvent->recorded));
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
  FAKE_ENTER(context);
  if (Flags != CU_EVENT_DISABLE_TIMING)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "events do not keep time here");
  *phEvent = fake_allocate(sizeof **phEvent);
  (*phEvent)->context = context;
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent) {
  free(hEvent);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  ENTER_STREAM(context, stream, hStream);
  if (hEvent->context != context)
    return CUDA_ERROR_INVALID_HANDLE;
  hEvent->recorded = end_of(stream);
  hEvent->captured = fake_capture_record(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) {
  FAKE_TRY(fake_refuse_in_capture(NULL, __func__));
  if (hEvent->captured.capture)
    return fake_refuse(CUDA_ERROR_CAPTURED_EVENT, "an event of a capture is queried");
  return query(hEvent->context, hEvent->recorded);
}
