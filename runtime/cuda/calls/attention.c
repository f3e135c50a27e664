/* The rows for attention and its gradients, through cuDNN. */
#include "runtime/cuda/calls/attention_documents.h"
#include "runtime/cuda/calls/cudnn_handle.h"

typedef struct prepared_attention {
  ap_attention_pieces pieces;
  ap_cudnn_graph graphs[AP_MAX_ATTENTION_PIECES];
} prepared_attention;

static bool is_part_of_a_block(const ap_attention_call *piece) {
  return piece->places[AP_SLOT_WHOLE_LSE].buffer >= 0;
}

static void release(ap_device *device, void *prepared) {
  (void)device;
  prepared_attention *p = prepared;
  for (int i = 0; i < p->pieces.count; i++)
    ap_cudnn_release(&p->graphs[i]);
}

static ap_status prepare_piece(ap_cuda_device *device, const ap_attention_call *piece,
                               ap_cudnn_graph *graph, ap_error *err) {
  AP_TRY(ap_cuda_open_dnn(device, err, &graph->target));
  AP_TRY(piece->keys > 0 ? ap_attention_compile(piece, graph, err) : AP_OK);
  bool has_kernels = piece->has_mask || piece->has_documents || is_part_of_a_block(piece);
  return has_kernels ? ap_mask_kernels_load(device, &device->handles.dnn->mask_kernels, err)
                     : AP_OK;
}

static ap_status prepare(ap_cuda_device *device, const ap_library_call *call, bool backward,
                         ap_arena *arena, ap_error *err, void **out_prepared) {
  prepared_attention *p;
  AP_TRY_NEW(arena, p, 1, err);
  AP_TRY(ap_attention_read(call, backward, err, &p->pieces));
  ap_status status = AP_OK;
  for (int i = 0; status == AP_OK && i < p->pieces.count; i++)
    status = prepare_piece(device, &p->pieces.at[i], &p->graphs[i], err);
  if (status == AP_OK)
    *out_prepared = p;
  else
    release(&device->base, p);
  return status;
}

static ap_status prepare_forward(ap_device *device, const ap_library_call *call, ap_arena *arena,
                                 ap_error *err, void **out_prepared) {
  return prepare((ap_cuda_device *)device, call, false, arena, err, out_prepared);
}

static ap_status prepare_backward(ap_device *device, const ap_library_call *call, ap_arena *arena,
                                  ap_error *err, void **out_prepared) {
  return prepare((ap_cuda_device *)device, call, true, arena, err, out_prepared);
}

static ap_status run_graph(const ap_masked_run *run, ap_cudnn_graph *graph, ap_error *err) {
  if (run->attention->has_documents)
    return ap_documents_run(run, graph, err);
  if (run->attention->has_mask)
    AP_TRY(ap_make_mask_safe(run, err));
  AP_TRY(ap_cuda_admit(run->device, run->stream, err));
  AP_TRY(ap_cudnn_run(graph, run->device->streams[run->stream].handle, run->slots,
                      run->slots[AP_SLOT_ENGINE], err));
  return run->attention->has_mask ? ap_redo_rows(run, err) : AP_OK;
}

static ap_status run_piece(ap_cuda_device *device, ap_stream stream, const ap_attention_call *a,
                           ap_cudnn_graph *graph, void *const *data, ap_error *err) {
  void *slots[AP_NUM_SLOTS] = {0};
  for (int slot = 0; slot < AP_NUM_SLOTS; slot++)
    if (a->places[slot].buffer >= 0)
      slots[slot] = (char *)data[a->places[slot].buffer] + a->places[slot].offset;
  for (int i = 0; i < AP_COUNT(a->cleared_bytes) && a->cleared_bytes[i] > 0; i++)
    AP_TRY(device->base.table->zero(&device->base, stream, data[a->places[AP_SLOT_DK + i].buffer],
                                    a->cleared_bytes[i], err));

  ap_masked_run run = {device, stream, &device->handles.dnn->mask_kernels, a, slots};
  if (is_part_of_a_block(a) && a->backward && a->keys > 0)
    AP_TRY(ap_enter_piece(&run, err));
  if (a->keys > 0)
    AP_TRY(run_graph(&run, graph, err));
  bool is_in_place = a->backward && a->keys > 0 && !slots[AP_SLOT_WHOLE_DK];
  return is_part_of_a_block(a) && !is_in_place ? ap_leave_piece(&run, err) : AP_OK;
}

static ap_status run(ap_device *base, ap_stream stream, void *prepared, void *const *data,
                     int64_t micro_batch, ap_error *err) {
  (void)micro_batch;
  prepared_attention *p = prepared;
  for (int i = 0; i < p->pieces.count; i++)
    AP_TRY(run_piece((ap_cuda_device *)base, stream, &p->pieces.at[i], &p->graphs[i], data, err));
  return AP_OK;
}

const ap_library ap_cuda_attention = {
    .name = AP_ATTENTION, .prepare = prepare_forward, .run = run, .release = release};
const ap_library ap_cuda_attention_backward = {
    .name = AP_ATTENTION_BACKWARD, .prepare = prepare_backward, .run = run, .release = release};
