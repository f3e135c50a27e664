/* The files of --input, as one set of tensors. */
#ifndef AP_TOOLS_AUTOPAR_INPUT_FILES_H
#define AP_TOOLS_AUTOPAR_INPUT_FILES_H

#include "base/map.h"
#include "runtime/io/safetensors.h"
#include "runtime/plan/plan.h"

/* Starts as {0}. */
typedef struct input_files {
  ap_arena arena;
  AP_VEC(ap_tensor_file *) files;
  AP_VEC(const char *) indexes; /* the paths of those that were read */
  ap_map by_name;               /* of a tensor: its file */
} input_files;

/* Adds a safetensors file, a Hugging Face folder or such a folder's index. Borrows `path`. Whether
 * or not it fails, the caller ends with input_files_close(). */
AP_NODISCARD ap_status input_files_add(input_files *set, const char *path, ap_error *err);
void input_files_close(input_files *set);

/* Finds the plan's argument under its own name, or under that of a tensor tied to it. */
AP_NODISCARD ap_status input_files_find(const input_files *set, const ap_plan *plan,
                                        const char *name, ap_error *err,
                                        ap_stored_tensor *out_tensor);

/* The name of a tensor that looks like the scale of a quantized one, or NULL. */
const char *input_files_find_scale(const input_files *set, const ap_plan *plan, const char *name);

#endif
