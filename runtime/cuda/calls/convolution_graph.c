#include "runtime/cuda/calls/convolution_graph.h"

#include "base/checked.h"
#include "runtime/plan/plan.h"

static void push_front(int64_t *pair, int64_t first) {
  pair[1] = pair[0];
  pair[0] = first;
}

/* cuDNN has no convolution of a single dim. */
static void add_height(ap_convolution_call *c) {
  for (ap_convolution_tensor *t = c->tensors; t < c->tensors + AP_CONV_ROLES; t++) {
    push_front(t->dims + 2, 1);
    push_front(t->strides + 2, 0);
  }
  push_front(c->strides, 1);
  push_front(c->dilations, 1);
  push_front(c->before, 0);
  push_front(c->after, 0);
  c->num_space = 2;
}

/* Dims of size 1 get the strides of a dense tensor too, since cuDNN tells the order by them. */
static ap_cudnn_shape channels_last(const ap_convolution_call *c, int role) {
  const int64_t *dims = c->tensors[role].dims;
  ap_cudnn_shape shape = {.type = c->dtype == AP_BF16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT,
                          .is_volume = c->num_space == 3,
                          .dims = {dims[0], dims[1]},
                          .strides = {dims[1], 1},
                          .slot = role};
  for (int dim = c->num_space + 1; dim >= 2; dim--) {
    shape.dims[dim] = dims[dim];
    shape.strides[dim] = shape.strides[0];
    shape.strides[0] *= dims[dim];
  }
  return shape;
}

ap_status ap_convolution_compile(const ap_library_call *call, ap_cudnn_graph *graph, ap_error *err,
                                 ap_cudnn_convolution *out_convolution) {
  ap_convolution_call *c = &out_convolution->call;
  AP_TRY(ap_convolution_read(call, err, c));
  if (c->sums_nothing)
    return AP_OK;
  if (c->num_space == 1)
    add_height(c);
  for (int i = 0; i < c->num_space; i++)
    if (c->after[i] < 0)
      return ap_fail(err, AP_UNAVAILABLE, "cuDNN cannot leave out the end of an image");
  for (int role = 0; role < AP_CONV_ROLES; role++)
    out_convolution->shapes[role] = channels_last(c, role);
  const ap_cudnn_shape *w = &out_convolution->shapes[AP_CONV_W];
  int64_t bytes = w->dims[0] * w->strides[0] * ap_dtype_bytes(c->dtype);
  bool is_in_order = w->dims[1] == 1 || w->dims[1] == w->strides[0];
  out_convolution->copy_bytes = is_in_order ? 0 : ap_round_up(bytes, AP_BUFFER_ALIGNMENT);

  /* The engines that do not repeat are those that sum with atomics. */
  ap_cudnn_demands demands = {.workspace_bytes =
                                  call->workspace_bytes - out_convolution->copy_bytes,
                              .deterministic = true,
                              .full_f32 = c->dtype == AP_F32 && !call->switches.tf32};
  if (demands.workspace_bytes < 0)
    return ap_fail(err, AP_UNAVAILABLE, "the plan leaves no room for cuDNN's copy of the weights");
  ap_cudnn_convolve(graph, c, out_convolution->shapes);
  if (ap_cudnn_compile(graph, demands, err) == AP_OK)
    return AP_OK;
  demands.last_resort = true;
  return ap_cudnn_compile(graph, demands, err);
}
