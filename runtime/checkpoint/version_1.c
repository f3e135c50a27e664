/* Version 1 has no buffers among its tensors. The Python package kept them in a note, as the JSON
 * {"version": 1, "buffers": {NAME: [ELEMENT, ...]}}, and they are read from there. */
#include "runtime/checkpoint/version_1.h"

#include <inttypes.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

#include "runtime/host/elements.h"
#include "runtime/plan/query.h"

static const char note_name[] = "python.state";
static const struct {
  const char *word;
  double value;
} specials[] = {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}};

static size_t special_length(const char *at) {
  for (int i = 0; i < AP_COUNT(specials); i++)
    if (*at == specials[i].word[0] && strncmp(at, specials[i].word, strlen(specials[i].word)) == 0)
      return strlen(specials[i].word);
  return 0;
}

/* Python writes those words bare, which JSON does not allow, so they get quotes. */
static json_t *parse_note(const char *note) {
  ap_text text = {0};
  bool in_string = false;
  for (const char *at = note; *at;) {
    size_t special = in_string ? 0 : special_length(at);
    size_t length = special ? special : in_string && at[0] == '\\' && at[1] ? 2 : 1;
    in_string ^= *at == '"';
    ap_text_puts(&text, special ? "\"" : "");
    ap_text_append(&text, at, length);
    ap_text_puts(&text, special ? "\"" : "");
    at += length;
  }
  json_t *root = text.data && !text.failed ? json_loadb(text.data, text.length, 0, NULL) : NULL;
  ap_text_release(&text);
  return root;
}

static bool read_real(const json_t *element, double *out_value) {
  *out_value = json_number_value(element);
  for (int i = 0; json_is_string(element) && i < AP_COUNT(specials); i++)
    if (strcmp(json_string_value(element), specials[i].word) == 0) {
      *out_value = specials[i].value;
      return true;
    }
  return json_is_number(element);
}

static bool read_element(const json_t *element, ap_dtype dtype, void *data, int64_t index) {
  if (dtype == AP_I1) {
    ((unsigned char *)data)[index] = json_is_true(element);
    return json_is_boolean(element);
  }
  if (dtype == AP_I64) {
    ((int64_t *)data)[index] = json_integer_value(element);
    return json_is_integer(element);
  }
  double value;
  bool valid = read_real(element, &value);
  ap_element_set(dtype, data, index, value);
  return valid;
}

static ap_status read_buffer(const json_t *elements, const char *name, const ap_type *type,
                             ap_arena *arena, ap_error *err, const void **out_data) {
  int64_t count = (int64_t)json_array_size(elements), *data;
  if (!json_is_array(elements) || count != ap_type_elements(type))
    return ap_fail(err, AP_INVALID,
                   "'%.200s' has %" PRId64 " elements in the checkpoint, but is %s in the program",
                   name, count, ap_shape_phrase(type).text);
  AP_TRY_NEW(arena, data, count + 1, err);
  for (int64_t i = 0; i < count; i++)
    if (!read_element(json_array_get(elements, (size_t)i), type->dtype, data, i))
      return ap_fail(err, AP_INVALID,
                     "'%.200s' is %s in the program, but has other elements in the checkpoint",
                     name, ap_shape_phrase(type).text);
  *out_data = data;
  return AP_OK;
}

static bool lacks_buffer(const ap_plan *plan, const ap_checkpoint_sources *sources,
                         int64_t tensor) {
  return ap_tensor_binding(plan, tensor)->role == AP_BINDING_BUFFER && !sources->saved[tensor];
}

static ap_status read_buffers(const json_t *root, const ap_plan *plan, ap_arena *arena,
                              ap_error *err, ap_checkpoint_sources *sources) {
  if (!root)
    return ap_fail(err, AP_INVALID, "the checkpoint is damaged: its note '%s' is not JSON",
                   note_name);
  for (int64_t i = 0; i < plan->num_tensors; i++) {
    const char *name = ap_tensor_binding(plan, i)->name;
    const json_t *elements = json_object_get(json_object_get(root, "buffers"), name);
    if (elements && lacks_buffer(plan, sources, i))
      AP_TRY(read_buffer(elements, name, ap_tensor_type(plan, i), arena, err, &sources->noted[i]));
  }
  return AP_OK;
}

ap_status ap_read_noted_buffers(const ap_checkpoint_index *index, const ap_plan *plan,
                                ap_arena *arena, ap_error *err, ap_checkpoint_sources *sources) {
  const char *note = NULL;
  bool is_needed = false;
  for (int64_t i = 0; i < index->num_notes; i++)
    if (strcmp(index->notes[i].name, note_name) == 0)
      note = index->notes[i].value;
  for (int64_t i = 0; i < plan->num_tensors; i++)
    is_needed |= lacks_buffer(plan, sources, i);
  if (!note || !is_needed)
    return AP_OK;
  json_t *root = parse_note(note);
  ap_status status = read_buffers(root, plan, arena, err, sources);
  json_decref(root);
  return status;
}
