/* A step as a CUDA graph. The communication stream forks from the compute stream when the capture
 * begins, and joins it at the end. */
#include <stdlib.h>

#include "runtime/cuda/device.h"

struct ap_step_graph {
  CUgraphExec handle; /* NULL once the transport has had to destroy it */
  ap_step_graph *next;
};

static CUstream stream_of(const ap_cuda_device *device, ap_stream stream) {
  return device->streams[stream].handle;
}

/* The mode is the thread's own, since other ranks of the process, and the caller, go on as usual.
 */
ap_status ap_cuda_begin_capture(ap_device *base, ap_error *err) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  AP_TRY(ap_cuda_admit(device, AP_STREAM_COMMUNICATION, err));
  AP_TRY(AP_DRIVER_CALL(device->driver, err, cuStreamBeginCapture,
                        stream_of(device, AP_STREAM_COMPUTE), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  device->is_capturing = true;
  return ap_cuda_order(device, stream_of(device, AP_STREAM_COMPUTE),
                       stream_of(device, AP_STREAM_COMMUNICATION), err);
}

static ap_status finish_capture(ap_cuda_device *device, ap_error *err, CUgraph *out_graph) {
  *out_graph = NULL;
  if (!device->is_capturing)
    return ap_fail(err, AP_FAILED, "the capture has ended early");
  device->is_capturing = false;
  ap_status joined = ap_cuda_order(device, stream_of(device, AP_STREAM_COMMUNICATION),
                                   stream_of(device, AP_STREAM_COMPUTE), err);
  ap_status ended = AP_DRIVER_CALL(device->driver, err, cuStreamEndCapture,
                                   stream_of(device, AP_STREAM_COMPUTE), out_graph);
  return ended != AP_OK ? ended : joined;
}

ap_status ap_cuda_end_capture(ap_device *base, ap_error *err, ap_step_graph **out_graph) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  CUgraph captured;
  *out_graph = NULL;
  ap_status status = finish_capture(device, err, &captured);
  ap_step_graph *graph = status == AP_OK ? calloc(1, sizeof *graph) : NULL;
  /* Without the flag, collectives would lose their stream's priority. */
  if (status == AP_OK)
    status = graph
                 ? AP_DRIVER_CALL(device->driver, err, cuGraphInstantiateWithFlags, &graph->handle,
                                  captured, CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)
                 : ap_out_of_memory(err);
  if (captured)
    device->driver->cuGraphDestroy(captured);
  if (status != AP_OK) {
    free(graph);
    return status;
  }
  graph->next = device->graphs;
  *out_graph = device->graphs = graph;
  return AP_OK;
}

ap_status ap_cuda_replay(ap_device *base, ap_step_graph *graph, ap_error *err) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  if (!graph->handle)
    return ap_fail(err, AP_FAILED, "the step's graph was destroyed by an earlier failure");
  AP_TRY(ap_cuda_admit(device, AP_STREAM_COMPUTE, err));
  return AP_DRIVER_CALL(device->driver, err, cuGraphLaunch, graph->handle,
                        stream_of(device, AP_STREAM_COMPUTE));
}

static void destroy(const ap_cuda_device *device, ap_step_graph *graph) {
  if (graph->handle)
    device->driver->cuGraphExecDestroy(graph->handle);
  graph->handle = NULL;
}

void ap_cuda_drop_graph(ap_device *base, ap_step_graph *graph) {
  ap_cuda_device *device = (ap_cuda_device *)base;
  ap_step_graph **link = &device->graphs;
  while (*link != graph)
    link = &(*link)->next;
  *link = graph->next;
  device->driver->cuCtxSetCurrent(device->context);
  destroy(device, graph);
  free(graph);
}

void ap_cuda_destroy_graphs(ap_cuda_device *device) {
  CUgraph unfinished;
  ap_error ignored;
  (void)!finish_capture(device, &ignored, &unfinished);
  if (unfinished)
    device->driver->cuGraphDestroy(unfinished);
  for (ap_step_graph *graph = device->graphs; graph; graph = graph->next)
    destroy(device, graph);
}
