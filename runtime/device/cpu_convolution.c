#include "runtime/device/cpu_convolution.h"

#include <dnnl.h>
#include <pthread.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/device/onednn.h"

enum { CHANNEL_BLOCK = 16, PRODUCTS_A_SHARE = 1 << 20 };

#define ONEDNN_FUNCTIONS(X)                                                                        \
  X(dnnl_dilated_convolution_backward_data_desc_init)                                              \
  X(dnnl_dilated_convolution_backward_weights_desc_init)                                           \
  X(dnnl_dilated_convolution_forward_desc_init)                                                    \
  X(dnnl_engine_create)                                                                            \
  X(dnnl_memory_create)                                                                            \
  X(dnnl_memory_desc_equal)                                                                        \
  X(dnnl_memory_desc_get_size)                                                                     \
  X(dnnl_memory_desc_init_by_strides)                                                              \
  X(dnnl_memory_desc_init_by_tag)                                                                  \
  X(dnnl_memory_destroy)                                                                           \
  X(dnnl_memory_set_data_handle)                                                                   \
  X(dnnl_primitive_attr_create)                                                                    \
  X(dnnl_primitive_attr_set_scratchpad_mode)                                                       \
  X(dnnl_primitive_create)                                                                         \
  X(dnnl_primitive_desc_create)                                                                    \
  X(dnnl_primitive_desc_destroy)                                                                   \
  X(dnnl_primitive_desc_query_md)                                                                  \
  X(dnnl_primitive_destroy)                                                                        \
  X(dnnl_primitive_execute)                                                                        \
  X(dnnl_reorder_primitive_desc_create)                                                            \
  X(dnnl_stream_create)                                                                            \
  X(dnnl_stream_destroy)

static struct {
#define POINTER(name) __typeof__(name) *(name);
  ONEDNN_FUNCTIONS(POINTER)
  dnnl_engine_t engine;
  dnnl_primitive_attr_t attributes;
  bool is_loaded;
} onednn;

static void load(void) {
#define FIND(name) (onednn.name = (__typeof__(onednn.name))ap_onednn_find(#name)) &&
  onednn.is_loaded =
      ONEDNN_FUNCTIONS(FIND) !onednn.dnnl_engine_create(&onednn.engine, dnnl_cpu, 0) &&
      !onednn.dnnl_primitive_attr_create(&onednn.attributes) &&
      !onednn.dnnl_primitive_attr_set_scratchpad_mode(onednn.attributes, dnnl_scratchpad_mode_user);
}

typedef struct operand {
  int buffer, argument;
  int64_t offset, workspace_offset;
  dnnl_memory_t outer, inner; /* the plan's tensor, and a copy if the primitive needs one */
  dnnl_primitive_t reorder;
} operand;

typedef struct ap_convolution_share {
  ap_convolution_role result;
  operand operands[AP_CONV_ROLES];
  dnnl_memory_t scratchpad; /* at the start of the workspace */
  dnnl_primitive_t primitive;
  dnnl_stream_t stream;
  int64_t bytes;
} share;

static void narrow(ap_convolution_call *c, share *s, ap_convolution_role role, int dim,
                   ap_range range, int64_t unit) {
  ap_convolution_tensor *t = &c->tensors[role];
  s->operands[role].offset = range.offset * unit * t->strides[dim] * ap_dtype_bytes(c->dtype);
  t->dims[dim] = range.extent * unit;
}

/* Cuts a dim that the result has, so that no sum crosses workers. Returns the number of shares that
 * are not empty. */
static int64_t cut_share(ap_convolution_call *c, share *s, int64_t parts, int64_t index) {
  const int64_t *w = c->tensors[AP_CONV_W].dims, rows = c->tensors[AP_CONV_X].dims[0];
  bool by_rows = c->result != AP_CONV_W && rows >= parts, by_inputs = c->result == AP_CONV_X;
  int64_t size = by_rows ? rows : c->groups > 1 ? c->groups : w[by_inputs];
  int64_t block = ap_ceil_div(size, parts);
  if (!by_rows && (c->groups == 1 || w[1] == 1))
    block = ap_round_up(block, CHANNEL_BLOCK);
  ap_range range = {index * block, ap_min(block, size - index * block)};
  if (by_rows) {
    narrow(c, s, AP_CONV_X, 0, range, 1);
    narrow(c, s, AP_CONV_Y, 0, range, 1);
  } else if (c->groups > 1) {
    narrow(c, s, AP_CONV_X, 1, range, w[1]);
    narrow(c, s, AP_CONV_Y, 1, range, w[0] / c->groups);
    narrow(c, s, AP_CONV_W, 0, range, w[0] / c->groups);
    c->groups = range.extent;
  } else {
    narrow(c, s, c->result == AP_CONV_X ? AP_CONV_X : AP_CONV_Y, 1, range, 1);
    narrow(c, s, AP_CONV_W, by_inputs, range, 1);
  }
  return ap_ceil_div(size, block);
}

/* `inner` is in f32, with the channels last, and leaves the weights' format to oneDNN. */
static bool describe(const ap_convolution_call *c, ap_convolution_role role,
                     dnnl_memory_desc_t *out_outer, dnnl_memory_desc_t *out_inner) {
  dnnl_format_tag_t channels_last = c->num_space == 1   ? dnnl_nwc
                                    : c->num_space == 2 ? dnnl_nhwc
                                                        : dnnl_ndhwc;
  const ap_convolution_tensor *t = &c->tensors[role];
  int has_groups = role == AP_CONV_W && c->groups > 1, rank = 2 + c->num_space + has_groups;
  dnnl_dims_t dims = {c->groups}, strides = {t->dims[0] / c->groups * t->strides[0]};
  memcpy(dims + has_groups, t->dims, sizeof t->dims);
  memcpy(strides + has_groups, t->strides, sizeof t->strides);
  if (has_groups)
    dims[1] /= c->groups;
  return !onednn.dnnl_memory_desc_init_by_strides(
             out_outer, rank, dims, c->dtype == AP_F32 ? dnnl_f32 : dnnl_bf16, strides) &&
         !onednn.dnnl_memory_desc_init_by_tag(out_inner, rank, dims, dnnl_f32,
                                              role == AP_CONV_W ? dnnl_format_tag_any
                                                                : channels_last);
}

/* A backward primitive is chosen to suit its forward one. NULL if there is none. */
static dnnl_primitive_desc_t choose(const ap_convolution_call *c, const dnnl_memory_desc_t *inner) {
  const dnnl_memory_desc_t *x = &inner[AP_CONV_X], *y = &inner[AP_CONV_Y], *w = &inner[AP_CONV_W];
  dnnl_dims_t strides = {0}, gaps = {0}, before = {0}, after = {0};
  for (int i = 0; i < AP_MAX_SPACE_DIMS; i++) {
    strides[i] = c->strides[i];
    gaps[i] = c->dilations[i] - 1;
    before[i] = c->before[i];
    after[i] = c->after[i];
  }
  dnnl_convolution_desc_t wanted;
  dnnl_primitive_desc_t forward = NULL, backward = NULL;
  if (onednn.dnnl_dilated_convolution_forward_desc_init(&wanted, dnnl_forward_training,
                                                        dnnl_convolution_direct, x, w, NULL, y,
                                                        strides, gaps, before, after) ||
      onednn.dnnl_primitive_desc_create(&forward, &wanted, onednn.attributes, onednn.engine, NULL))
    return NULL;
  if (c->result == AP_CONV_Y)
    return forward;
  if (!(c->result == AP_CONV_X
            ? onednn.dnnl_dilated_convolution_backward_data_desc_init(
                  &wanted, dnnl_convolution_direct, x, w, y, strides, gaps, before, after)
            : onednn.dnnl_dilated_convolution_backward_weights_desc_init(
                  &wanted, dnnl_convolution_direct, x, w, NULL, y, strides, gaps, before, after)))
    onednn.dnnl_primitive_desc_create(&backward, &wanted, onednn.attributes, onednn.engine,
                                      forward);
  onednn.dnnl_primitive_desc_destroy(forward);
  return backward;
}

static bool make_memory(const dnnl_memory_desc_t *format, dnnl_memory_t *out_memory) {
  return format && !onednn.dnnl_memory_create(out_memory, format, onednn.engine, DNNL_MEMORY_NONE);
}

static int64_t reserve(share *s, const dnnl_memory_desc_t *format) {
  int64_t offset = s->bytes;
  s->bytes += ap_round_up((int64_t)onednn.dnnl_memory_desc_get_size(format), AP_BUFFER_ALIGNMENT);
  return offset;
}

static bool prepare_operand(share *s, ap_convolution_role role, const dnnl_memory_desc_t *outer,
                            const dnnl_memory_desc_t *inner) {
  operand *o = &s->operands[role];
  if (!inner || !make_memory(outer, &o->outer))
    return false;
  if (onednn.dnnl_memory_desc_equal(outer, inner))
    return true;
  o->workspace_offset = reserve(s, inner);
  dnnl_primitive_desc_t chosen = NULL;
  bool is_written = role == s->result;
  bool made =
      make_memory(inner, &o->inner) &&
      !onednn.dnnl_reorder_primitive_desc_create(&chosen, is_written ? inner : outer, onednn.engine,
                                                 is_written ? outer : inner, onednn.engine, NULL) &&
      !onednn.dnnl_primitive_create(&o->reorder, chosen);
  onednn.dnnl_primitive_desc_destroy(chosen);
  return made;
}

static bool prepare_share(const ap_convolution_call *c, share *s) {
  static const int arguments[AP_CONV_ROLES][AP_CONV_ROLES] = {
      [AP_CONV_Y] = {DNNL_ARG_DST, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS},
      [AP_CONV_X] = {DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS},
      [AP_CONV_W] = {DNNL_ARG_DIFF_DST, DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS}};
  dnnl_memory_desc_t outer[AP_CONV_ROLES], inner[AP_CONV_ROLES];
  s->result = c->result;
  for (ap_convolution_role role = AP_CONV_Y; role < AP_CONV_ROLES; role++)
    if (!describe(c, role, &outer[role], &inner[role]))
      return false;
  dnnl_primitive_desc_t chosen = choose(c, inner);
  if (!chosen)
    return false;
  const dnnl_memory_desc_t *scratchpad =
      onednn.dnnl_primitive_desc_query_md(chosen, dnnl_query_scratchpad_md, 0);
  bool made = make_memory(scratchpad, &s->scratchpad) && reserve(s, scratchpad) == 0 &&
              !onednn.dnnl_primitive_create(&s->primitive, chosen) &&
              !onednn.dnnl_stream_create(&s->stream, onednn.engine, dnnl_stream_default_flags);
  for (ap_convolution_role role = AP_CONV_Y; made && role < AP_CONV_ROLES; role++) {
    operand *o = &s->operands[role];
    o->buffer = c->tensors[role].buffer;
    o->argument = arguments[c->result][role];
    made = prepare_operand(
        s, role, &outer[role],
        onednn.dnnl_primitive_desc_query_md(chosen, dnnl_query_exec_arg_md, o->argument));
  }
  onednn.dnnl_primitive_desc_destroy(chosen);
  return made;
}

static int64_t worthwhile_shares(const ap_convolution_call *c, int64_t workers) {
  double products = (double)c->tensors[AP_CONV_Y].dims[0];
  for (int dim = 1; dim < 2 + c->num_space; dim++)
    products *= (double)c->tensors[AP_CONV_Y].dims[dim] * (double)c->tensors[AP_CONV_W].dims[dim];
  return products / PRODUCTS_A_SHARE < (double)workers ? 1 + (int64_t)products / PRODUCTS_A_SHARE
                                                       : workers;
}

ap_status ap_cpu_convolution_prepare(const ap_convolution_call *call, int64_t workers,
                                     ap_arena *arena, ap_error *err,
                                     ap_cpu_convolution *out_convolution) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  ap_cpu_convolution *p = out_convolution;
  *p = (ap_cpu_convolution){0};
  AP_TRY(ap_onednn_load(err));
  pthread_once(&once, load);
  if (!onednn.is_loaded)
    return ap_fail(err, AP_UNAVAILABLE, "oneDNN cannot be set up for convolutions");
  int64_t parts = worthwhile_shares(call, workers);
  AP_TRY_NEW(arena, p->shares, parts, err);
  ap_onednn_caller caller = ap_onednn_enter();
  bool made = true;
  for (int64_t count = 1; made && p->num_shares < count; p->num_shares++) {
    ap_convolution_call part = *call;
    share *s = &p->shares[p->num_shares];
    count = cut_share(&part, s, parts, p->num_shares);
    made = prepare_share(&part, s);
    p->worker_bytes = ap_max(p->worker_bytes, s->bytes);
  }
  ap_onednn_leave(&caller);
  return made ? AP_OK : ap_fail(err, AP_UNAVAILABLE, "oneDNN has no primitive for it");
}

static bool reorder(const share *s, const operand *o, dnnl_memory_t from, dnnl_memory_t to) {
  const dnnl_exec_arg_t arguments[] = {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}};
  return !o->reorder ||
         !onednn.dnnl_primitive_execute(o->reorder, s->stream, AP_COUNT(arguments), arguments);
}

static bool run_share(const share *s, void *const *data, char *workspace) {
  dnnl_exec_arg_t arguments[AP_CONV_ROLES + 1] = {
      [AP_CONV_ROLES] = {DNNL_ARG_SCRATCHPAD, s->scratchpad}};
  for (ap_convolution_role role = AP_CONV_Y; role < AP_CONV_ROLES; role++) {
    const operand *o = &s->operands[role];
    arguments[role] = (dnnl_exec_arg_t){o->argument, o->inner ? o->inner : o->outer};
    if (onednn.dnnl_memory_set_data_handle(o->outer, (char *)data[o->buffer] + o->offset) ||
        (o->inner &&
         onednn.dnnl_memory_set_data_handle(o->inner, workspace + o->workspace_offset)) ||
        (role != s->result && !reorder(s, o, o->outer, o->inner)))
      return false;
  }
  /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): ap_convolution_read() checks the role */
  const operand *result = &s->operands[s->result];
  return !onednn.dnnl_memory_set_data_handle(s->scratchpad, workspace) &&
         !onednn.dnnl_primitive_execute(s->primitive, s->stream, AP_COUNT(arguments), arguments) &&
         reorder(s, result, result->inner, result->outer);
}

bool ap_cpu_convolution_run(const ap_cpu_convolution *convolution, int64_t share_index,
                            void *const *data, char *workspace) {
  ap_onednn_caller caller = ap_onednn_enter();
  bool ran = run_share(&convolution->shares[share_index], data, workspace);
  ap_onednn_leave(&caller);
  return ran;
}

/* Each of these accepts NULL. */
void ap_cpu_convolution_release(ap_cpu_convolution *convolution) {
  for (int64_t i = 0; i < convolution->num_shares; i++) {
    share *s = &convolution->shares[i];
    for (operand *o = s->operands; o < s->operands + AP_CONV_ROLES; o++) {
      onednn.dnnl_memory_destroy(o->outer);
      onednn.dnnl_memory_destroy(o->inner);
      onednn.dnnl_primitive_destroy(o->reorder);
    }
    onednn.dnnl_memory_destroy(s->scratchpad);
    onednn.dnnl_primitive_destroy(s->primitive);
    onednn.dnnl_stream_destroy(s->stream);
  }
  *convolution = (ap_cpu_convolution){0};
}
