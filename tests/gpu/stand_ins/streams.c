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

struct CUstream_st {
  CUcontext context;
  CUstream next;
  bool is_eager, is_destroyed;
  fake_work *head, *tail;
  int64_t num_issued, num_done, num_needing_peers;
};

/* Reached once the stream has done `count` pieces of work. No stream: never recorded. */
typedef struct point {
  CUstream stream;
  int64_t count;
} point;

struct CUevent_st {
  CUcontext context;
  point recorded;
};

/* Work with no `run`. */
typedef struct wait_work {
  fake_work work;
  point awaited;
} wait_work;

static bool is_reached(point at) { return !at.stream || at.stream->num_done >= at.count; }
static point end_of(CUstream stream) { return (point){stream, stream->num_issued}; }

static void pop(CUstream stream) {
  fake_work *work = stream->head;
  stream->head = work->next;
  stream->num_done++;
  stream->num_needing_peers -= work->needs_peers;
  free(work);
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

static bool owns(CUcontext context, CUstream stream) {
  if (stream && stream->context == context && !stream->is_destroyed)
    return true;
  return fake_refuse(false, "a stream is the default one, destroyed, or another GPU's");
}

CUresult fake_enqueue(CUcontext context, CUstream stream, fake_work *work) {
  CUresult result = owns(context, stream)
                        ? await(context, (point){stream, stream->num_issued + 1 - QUEUE_DEPTH})
                        : CUDA_ERROR_INVALID_HANDLE;
  if (result != CUDA_SUCCESS) {
    free(work);
    return result;
  }
  pthread_mutex_lock(&context->lock);
  *(stream->head ? &stream->tail->next : &stream->head) = work;
  stream->tail = work;
  stream->num_issued++;
  stream->num_needing_peers += work->needs_peers;
  pthread_mutex_unlock(&context->lock);
  return CUDA_SUCCESS;
}

CUresult fake_synchronize(CUcontext context) {
  for (CUstream stream = context->streams; stream; stream = stream->next)
    await(context, end_of(stream));
  return context->fault;
}

void fake_release_streams(CUcontext context) {
  for (CUstream stream; (stream = context->streams); free(stream)) {
    if (!stream->is_destroyed && context->fault == CUDA_SUCCESS)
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
  CUstream stream = *phStream = fake_allocate(sizeof *stream);
  pthread_mutex_lock(&context->lock);
  long eager = fake_setting("FAKE_GPU_EAGER_STREAM", context->gpu % 2);
  *stream = (struct CUstream_st){.context = context,
                                 .next = context->streams,
                                 .is_eager = context->num_streams++ % 2 == eager};
  context->streams = stream;
  pthread_mutex_unlock(&context->lock);
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream) {
  FAKE_ENTER(context);
  if (!owns(context, hStream))
    return CUDA_ERROR_INVALID_HANDLE;
  hStream->is_destroyed = true;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream) {
  FAKE_ENTER(context);
  return owns(context, hStream) ? query(context, end_of(hStream)) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamSynchronize(CUstream hStream) {
  FAKE_ENTER(context);
  return owns(context, hStream) ? await(context, end_of(hStream)) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
  FAKE_ENTER(context);
  if (Flags != CU_EVENT_WAIT_DEFAULT || hEvent->context != context)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED, "only plain waits within a GPU are modelled");
  wait_work *wait = fake_allocate(sizeof *wait);
  wait->awaited = hEvent->recorded;
  return fake_enqueue(context, hStream, &wait->work);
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
  FAKE_ENTER(context);
  if (!owns(context, hStream) || hEvent->context != context)
    return CUDA_ERROR_INVALID_HANDLE;
  hEvent->recorded = end_of(hStream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent) { return query(hEvent->context, hEvent->recorded); }
