#include "tools/autopar/outputs.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "runtime/host/elements.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/query.h"

static int64_t bytes_of(const ap_plan *plan, int64_t tensor) {
  ap_tensor_info info;
  return ap_plan_tensor(plan, tensor, &info) ? info.bytes : 0;
}

ap_status fetch_whole(const ap_plan *plan, ap_session *session, int64_t tensor, ap_error *err,
                      void **out_data) {
  int64_t bytes = bytes_of(plan, tensor);
  *out_data = calloc((size_t)bytes + 1, 1);
  return *out_data ? ap_session_fetch(session, tensor, *out_data, bytes, err)
                   : ap_out_of_memory(err);
}

/* A pipe is left alone, since its reader would take this test for the file. */
static ap_status try_writing(const char *path, ap_error *err) {
  struct stat info;
  if (!path || (stat(path, &info) == 0 && S_ISFIFO(info.st_mode)))
    return AP_OK;
  ap_file_writer writer;
  AP_TRY(ap_file_begin(path, err, &writer));
  ap_file_abandon(&writer);
  return AP_OK;
}

static bool is_written(const command *c, const ap_plan *plan, const ap_binding *binding) {
  ap_binding_role role = binding->role;
  return (role == AP_BINDING_RESULT && !ap_binding_counts_faults(binding)) ||
         role == AP_BINDING_BUFFER || (role == AP_BINDING_PARAM && plan->trains) ||
         (role == AP_BINDING_GRADIENT && c->grads);
}

ap_status outputs_prepare(outputs *out, const command *c, const ap_plan *plan, ap_error *err) {
  AP_TRY(try_writing(c->output, err));
  AP_TRY(try_writing(c->report, err));
  AP_TRY(try_writing(c->trace, err));
  if (!c->output)
    return AP_OK;
  AP_VEC(ap_tensor_entry) entries = {0};
  /* Wider elements come first, so that every tensor is aligned. */
  for (int64_t width = 8; width > 0; width /= 2)
    for (int64_t i = 0; i < plan->num_tensors; i++) {
      const ap_binding *binding = ap_tensor_binding(plan, i);
      const ap_type *type = &plan->types[binding->type];
      if (ap_dtype_bytes(type->dtype) != width || !is_written(c, plan, binding))
        continue;
      const char *name = ap_arena_printf(&out->arena, "%s%s", binding->name,
                                         binding->role == AP_BINDING_GRADIENT ? ".grad" : "");
      if (!name || !AP_PUSH(&out->arena, &out->tensors, i) ||
          !ap_map_insert(&out->names, &out->arena, name, strlen(name), 0, NULL))
        return ap_out_of_memory(err);
      AP_TRY_PUSH(&out->arena, &entries, err,
                  (ap_tensor_entry){name, type->dtype, type->rank, type->shape});
    }
  ap_status status = ap_tensor_file_header(entries.items, entries.count, err, &out->header);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", c->output);
  return status;
}

void outputs_release(outputs *out) {
  ap_arena_release(&out->arena);
  ap_text_release(&out->header);
}

ap_status outputs_write(const outputs *out, const char *path, const ap_plan *plan,
                        ap_session *session, ap_error *err) {
  ap_file_writer writer;
  AP_TRY(ap_file_begin(path, err, &writer));
  ap_file_append(&writer, out->header.data, out->header.length);
  ap_status status = AP_OK;
  for (int64_t i = 0; status == AP_OK && i < out->tensors.count; i++) {
    void *data;
    status = fetch_whole(plan, session, out->tensors.items[i], err, &data);
    if (status == AP_OK)
      ap_file_append(&writer, data, (size_t)bytes_of(plan, out->tensors.items[i]));
    free(data);
  }
  if (status == AP_OK)
    return ap_file_commit(&writer, true, err);
  ap_file_abandon(&writer);
  return status;
}

static void summarize(FILE *stream, const char *name, const ap_type *type, const void *data) {
  enum { MOST_LISTED = 8 };
  int64_t count = ap_type_elements(type);
  double sum = 0, least = NAN, most = NAN;
  fprintf(stream, "%s: %s", ap_name_phrase(name).text, ap_shape_phrase(type).text);
  for (int64_t i = 0; i < count; i++) {
    double value = ap_element_get(type->dtype, data, i);
    if (count <= MOST_LISTED)
      fprintf(stream, "%s%.*g", i ? ", " : " = ", ap_dtype_is_float(type->dtype) ? 6 : 16, value);
    sum += value;
    least = fmin(least, value);
    most = fmax(most, value);
  }
  if (count > MOST_LISTED)
    fprintf(stream, ", min %g, mean %g, max %g", least, sum / (double)count, most);
  fputc('\n', stream);
}

ap_status outputs_summarize(FILE *stream, const ap_plan *plan, ap_session *session, ap_error *err) {
  ap_status status = AP_OK;
  for (int64_t i = 0; status == AP_OK && i < plan->num_tensors; i++) {
    const ap_binding *binding = ap_tensor_binding(plan, i);
    if (binding->role != AP_BINDING_RESULT)
      continue;
    void *data;
    status = fetch_whole(plan, session, i, err, &data);
    if (status == AP_OK)
      summarize(stream, binding->name, &plan->types[binding->type], data);
    free(data);
  }
  return status;
}
