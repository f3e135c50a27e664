/* Stream capture and graphs, under the rules of CUDA's programming guide.
 *
 * A capture keeps the work of its streams in lanes. A launch puts lane 0 into the launching stream,
 * and the others into streams of the graph's own, so only captured events order them. */
#include <stdlib.h>

#include "tests/gpu/stand_ins/context.h"

enum { MOST_LANES = 4 };

typedef struct node {
  struct node *next;
  int lane;
  fake_work *work; /* NULL for a wait */
  fake_captured_point awaited;
} node;

struct CUgraph_st {
  CUcontext context;
  int references; /* the graph's handle, each executable's, and work in flight */
  node *first, *last;
  int num_lanes;
  CUstream sources[MOST_LANES], own[MOST_LANES];
  int64_t lengths[MOST_LANES]; /* in nodes */
  int64_t busy_until[MOST_LANES], joined_until[MOST_LANES];
  long number;
  bool is_invalid;
};

static _Thread_local CUgraph thread_capture;

static void release(CUgraph graph) {
  if (--graph->references > 0)
    return;
  for (node *n; (n = graph->first); free(n)) {
    graph->first = n->next;
    if (n->work)
      fake_free_work(n->work);
  }
  free(graph);
}

static CUresult spoil(CUgraph graph, CUresult result, const char *what) {
  graph->is_invalid = true;
  return fake_refuse(result, "%s is not permitted in a stream capture", what);
}

CUresult fake_refuse_in_capture(CUstream stream, const char *call) {
  CUgraph graph = stream ? stream->capture : thread_capture;
  return graph ? spoil(graph, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, call) : CUDA_SUCCESS;
}

bool fake_is_capturing(CUstream stream) {
  return stream != CU_STREAM_LEGACY && stream && stream->capture;
}

static CUresult append(CUstream stream, node added) {
  CUgraph graph = stream->capture;
  added.lane = stream->lane;
  node *n = fake_allocate(sizeof *n);
  *n = added;
  *(graph->first ? &graph->last->next : &graph->first) = n;
  graph->last = n;
  graph->lengths[n->lane]++;
  if (n->work)
    graph->busy_until[n->lane] = graph->lengths[n->lane];
  return graph->is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult fake_capture_work(CUstream stream, fake_work *work) {
  return append(stream, (node){.work = work});
}

fake_captured_point fake_capture_record(CUstream stream) {
  const struct CUgraph_st *graph = stream->capture;
  return graph ? (fake_captured_point){graph->number, stream->lane, graph->lengths[stream->lane]}
               : (fake_captured_point){0};
}

static void add_lane(CUgraph graph, CUstream stream) {
  stream->capture = graph;
  stream->lane = graph->num_lanes;
  graph->sources[graph->num_lanes++] = stream;
}

CUresult fake_capture_wait(CUstream stream, CUevent event) {
  CUgraph graph = stream->capture;
  for (CUstream other = stream->context->streams; other && !graph; other = other->next)
    if (other->capture && other->capture->number == event->captured.capture)
      graph = other->capture;
  if (!graph)
    return fake_refuse(CUDA_ERROR_CAPTURED_EVENT,
                       "a wait for an event of a capture that has ended");
  if (event->captured.capture != graph->number)
    return spoil(graph, CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a wait for work outside it");
  if (!stream->capture && (stream == stream->context->legacy || graph->num_lanes == MOST_LANES))
    return spoil(graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the default stream, or a fifth one,");
  if (!stream->capture)
    add_lane(graph, stream);
  if (stream->lane == 0 && event->captured.count > graph->joined_until[event->captured.lane])
    graph->joined_until[event->captured.lane] = event->captured.count;
  return append(stream, (node){.awaited = event->captured});
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
  FAKE_ENTER(context);
  if (mode != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    return fake_refuse(CUDA_ERROR_NOT_SUPPORTED,
                       "a capture in another mode disturbs other threads");
  if (hStream == CU_STREAM_LEGACY || !fake_own_stream(context, hStream) || hStream->capture ||
      thread_capture)
    return fake_refuse(CUDA_ERROR_ILLEGAL_STATE, "this stream or thread cannot begin a capture");
  thread_capture = fake_allocate(sizeof *thread_capture);
  *thread_capture =
      (struct CUgraph_st){.context = context, .references = 1, .number = ++context->num_captures};
  add_lane(thread_capture, hStream);
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
  CUgraph graph = thread_capture;
  *phGraph = NULL;
  if (!graph || graph->sources[0] != hStream)
    return fake_refuse(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
                       "a capture ends on the thread and stream that began it");
  thread_capture = NULL;
  CUresult result = graph->is_invalid ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
  for (int lane = 0; lane < graph->num_lanes; lane++) {
    graph->sources[lane]->capture = NULL;
    if (result == CUDA_SUCCESS && lane > 0 && graph->joined_until[lane] < graph->busy_until[lane])
      result =
          fake_refuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a stream has not joined its capture");
  }
  if (result == CUDA_SUCCESS)
    *phGraph = graph;
  else
    release(graph);
  return result;
}

CUresult cuGraphDestroy(CUgraph hGraph) {
  release(hGraph);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *phGraphExec, CUgraph hGraph,
                                     unsigned long long flags) {
  FAKE_ENTER(context);
  (void)flags; /* priorities order nothing */
  if (context->gpu == fake_setting("FAKE_GPU_WITHOUT_GRAPHS", -1))
    return CUDA_ERROR_OUT_OF_MEMORY;
  for (int lane = 1; lane < hGraph->num_lanes; lane++)
    hGraph->own[lane] = fake_hidden_stream(context, hGraph->sources[lane]->is_eager);
  hGraph->references++;
  *phGraphExec = (CUgraphExec)hGraph;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) { return cuGraphDestroy((CUgraph)hGraphExec); }

/* One run of a node's work, which keeps the graph alive. */
typedef struct replay {
  fake_work work;
  CUgraph graph;
  fake_work *original, *made; /* the second where the original makes a new one for each run */
} replay;

static CUresult run_replay(fake_work *work) {
  const replay *job = (replay *)work;
  fake_work *inner = job->made ? job->made : job->original;
  return inner->run(inner);
}

static void release_replay(fake_work *work) {
  const replay *job = (replay *)work;
  if (job->made)
    fake_free_work(job->made);
  release(job->graph);
}

static fake_work *replay_of(CUgraph graph, fake_work *original) {
  replay *job = fake_allocate(sizeof *job);
  *job =
      (replay){{.run = run_replay, .release = release_replay, .needs_peers = original->needs_peers},
               graph,
               original,
               original->make_run ? original->make_run(original) : NULL};
  graph->references++;
  return &job->work;
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
  FAKE_ENTER(context);
  CUgraph graph = (CUgraph)hGraphExec;
  graph->own[0] = fake_own_stream(context, hStream);
  if (graph->context != context || !graph->own[0] || graph->own[0]->capture)
    return fake_refuse(CUDA_ERROR_INVALID_VALUE,
                       "a graph is launched on another GPU, or in a capture");
  int64_t starts[MOST_LANES] = {0};
  for (int lane = 0; lane < graph->num_lanes; lane++)
    starts[lane] = graph->own[lane]->num_issued;
  for (const node *n = graph->first; n; n = n->next)
    fake_push(graph->own[n->lane],
              n->work ? replay_of(graph, n->work)
                      : fake_wait_for((fake_point){graph->own[n->awaited.lane],
                                                   starts[n->awaited.lane] + n->awaited.count}));
  fake_counts.graph_launches++;
  return CUDA_SUCCESS;
}
