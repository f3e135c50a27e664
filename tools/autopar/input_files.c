#include "tools/autopar/input_files.h"

#include <glob.h>
#include <jansson.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/io/ties.h"
#include "runtime/plan/query.h"

enum { MOST_JSON_BYTES = 64 << 20 };

static ap_tensor_file *file_with(const input_files *set, const char *name) {
  ap_tensor_file **file = ap_map_find(&set->by_name, name, strlen(name));
  return file ? *file : NULL;
}

static ap_status add_file(input_files *set, const char *path, ap_error *err) {
  ap_tensor_file *file;
  AP_TRY(ap_tensor_file_open_unmapped(path, err, &file));
  if (!AP_PUSH(&set->arena, &set->files, file)) {
    ap_tensor_file_close(file);
    return ap_out_of_memory(err);
  }
  for (const char *name = NULL; (name = ap_tensor_file_next(file, name));) {
    ap_tensor_file **holder =
        ap_map_insert(&set->by_name, &set->arena, name, strlen(name), sizeof *holder, NULL);
    if (!holder)
      return ap_out_of_memory(err);
    if (*holder)
      return ap_fail(err, AP_INVALID, "'%.200s' is in both %.300s and %.300s; keep it in one", name,
                     ap_tensor_file_name(*holder), ap_tensor_file_name(file));
    *holder = file;
  }
  return AP_OK;
}

static ap_status read_json(const char *path, ap_error *err, json_t **out_root) {
  static const char mark[] = "\xef\xbb\xbf";
  ap_text text;
  AP_TRY(ap_file_read(path, MOST_JSON_BYTES, err, &text));
  size_t start = strncmp(text.data, mark, strlen(mark)) == 0 ? strlen(mark) : 0;
  json_error_t fault;
  *out_root = json_loadb(text.data + start, text.length - start, 0, &fault);
  ap_text_release(&text);
  return *out_root ? AP_OK
                   : ap_fail(err, AP_INVALID, "%s:%d: this is not JSON: %s", path, fault.line,
                             fault.text);
}

static const char *beside(input_files *set, const char *path, const char *name) {
  const char *slash = strrchr(path, '/');
  return ap_arena_printf(&set->arena, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, name);
}

static ap_status add_shards(input_files *set, const char *index, json_t *weight_map,
                            ap_error *err) {
  if (json_object_size(weight_map) == 0)
    return ap_fail(err, AP_INVALID,
                   "%s: expected safetensors or their index, but this JSON has no weight_map",
                   index);
  ap_map shards = {0};
  const char *name;
  json_t *entry;
  json_object_foreach(weight_map, name, entry) {
    const char *shard = json_string_value(entry);
    if (!shard)
      return ap_fail(err, AP_INVALID, "%s: it names no file for '%.200s'", index, name);
    bool is_new;
    if (!ap_map_insert(&shards, &set->arena, shard, strlen(shard), 0, &is_new))
      return ap_out_of_memory(err);
    if (is_new) {
      const char *path = beside(set, index, shard);
      AP_TRY(path ? add_file(set, path, err) : ap_out_of_memory(err));
    }
    if (!file_with(set, name))
      return ap_fail(err, AP_INVALID, "%s: it puts '%.200s' in %.200s, which lacks it", index, name,
                     shard);
  }
  return AP_OK;
}

/* Python writes JSON that is not strict, so a configuration that does not parse is passed over. */
static ap_status check_configuration(input_files *set, const char *weights, ap_error *err) {
  const char *path = beside(set, weights, "config.json");
  json_t *root;
  ap_error ignored;
  if (!path || read_json(path, &ignored, &root) != AP_OK)
    return AP_OK;
  bool is_quantized = json_object_size(json_object_get(root, "quantization_config")) > 0;
  json_decref(root);
  if (is_quantized)
    return ap_fail(err, AP_INVALID,
                   "%s: the model is quantized, and autopar reads only plain weights; dequantize "
                   "it first",
                   path);
  return AP_OK;
}

static ap_status add_index(input_files *set, const char *path, ap_error *err) {
  AP_TRY_PUSH(&set->arena, &set->indexes, err, path);
  AP_TRY(check_configuration(set, path, err));
  json_t *root;
  AP_TRY(read_json(path, err, &root));
  ap_status status = add_shards(set, path, json_object_get(root, "weight_map"), err);
  json_decref(root);
  return status;
}

static bool is_index(const char *path) {
  const char *extension = strrchr(path, '.');
  return extension && strcmp(extension, ".json") == 0;
}

/* Counts the folder's files that match, and names the first. */
static size_t match_in(const char *folder, const char *pattern, ap_path *out_first) {
  ap_text text = {0};
  for (const char *at = folder; *at; at++)
    ap_text_printf(&text, "%s%c", strchr("*?[\\", *at) ? "\\" : "", *at);
  glob_t found = {0};
  size_t count = !text.failed && glob(ap_path_in(text.data, pattern).text, 0, NULL, &found) == 0
                     ? found.gl_pathc
                     : 0;
  if (count > 0)
    snprintf(out_first->text, sizeof out_first->text, "%s", found.gl_pathv[0]);
  globfree(&found);
  ap_text_release(&text);
  return count;
}

/* The first two are in the order in which transformers looks. */
static ap_status add_folder(input_files *set, const char *folder, ap_error *err) {
  static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                         "*.safetensors.index.json", "*.safetensors"};
  ap_path first;
  size_t count = 0;
  for (int i = 0; count == 0 && i < AP_COUNT(patterns); i++)
    count = match_in(folder, patterns[i], &first);
  if (count == 0 && match_in(folder, "pytorch_model*.bin", &first) > 0)
    return ap_fail(err, AP_INVALID, "%s: its weights are pickles; save them as safetensors",
                   folder);
  if (!ap_folder_lacks_index(folder) && (count != 1 || ap_is_checkpoint_file(first.text)))
    return ap_fail(err, AP_INVALID, "%s: this is a checkpoint, which --resume reads", folder);
  if (count != 1)
    return ap_fail(err, AP_INVALID, "%s: the folder has %s", folder,
                   count ? "several sets of weights and no model.safetensors.index.json; give the "
                           "files that you mean"
                         : "no safetensors");
  const char *path = ap_arena_string(&set->arena, first.text, strlen(first.text));
  if (!path)
    return ap_out_of_memory(err);
  if (is_index(path))
    return add_index(set, path, err);
  AP_TRY(check_configuration(set, path, err));
  return add_file(set, path, err);
}

ap_status input_files_add(input_files *set, const char *path, ap_error *err) {
  struct stat info;
  if (strcmp(path, "-") != 0 && stat(path, &info) == 0 && S_ISDIR(info.st_mode))
    return add_folder(set, path, err);
  return is_index(path) ? add_index(set, path, err) : add_file(set, path, err);
}

void input_files_close(input_files *set) {
  for (int64_t i = 0; i < set->files.count; i++)
    ap_tensor_file_close(set->files.items[i]);
  ap_arena_release(&set->arena);
}

static ap_status refuse_missing(const input_files *set, const char *name, ap_error *err) {
  ap_nearest nearest = {.wanted = name};
  for (int64_t i = 0; i < set->files.count; i++)
    for (const char *known = NULL; (known = ap_tensor_file_next(set->files.items[i], known));)
      ap_nearest_offer(&nearest, known);
  ap_error_set(err, "%s%s: there is no tensor '%.200s'", ap_tensor_file_name(set->files.items[0]),
               set->files.count > 1 ? " and the other inputs" : "", name);
  ap_nearest_suggest(&nearest, err);
  return AP_INVALID;
}

/* Taking either one would drop the other's values. */
static ap_status check_tie(const ap_stored_tensor *one, const ap_stored_tensor *other,
                           ap_error *err) {
  uint64_t hashes[2];
  AP_TRY(ap_stored_tensor_hash(one, one->bytes, err, &hashes[0]));
  AP_TRY(ap_stored_tensor_hash(other, other->bytes, err, &hashes[1]));
  if (hashes[0] != hashes[1])
    return ap_fail(err, AP_INVALID,
                   "%s: '%.200s' and '%.200s' differ, but the program ties them to one tensor",
                   ap_tensor_file_name(one->file), one->name, other->name);
  return AP_OK;
}

/* Leaves `tensor` as it is if no file has the name. */
static ap_status offer(const input_files *set, const char *name, ap_error *err,
                       ap_stored_tensor *tensor) {
  if (!name || !file_with(set, name))
    return AP_OK;
  ap_stored_tensor found;
  AP_TRY(ap_tensor_file_find(file_with(set, name), name, err, &found));
  if (tensor->name)
    return check_tie(tensor, &found, err);
  *tensor = found;
  return AP_OK;
}

ap_status input_files_find(const input_files *set, const ap_plan *plan, const char *name,
                           ap_error *err, ap_stored_tensor *out_tensor) {
  *out_tensor = (ap_stored_tensor){0};
  AP_TRY(offer(set, name, err, out_tensor));
  for (int64_t i = 0; i < plan->num_settings; i++) {
    const char *argument = ap_tied_argument(&plan->settings[i]);
    if (argument && strcmp(argument, name) == 0)
      AP_TRY(offer(set, plan->settings[i].value, err, out_tensor));
  }
  /* safetensors' save_model() lists each name that it drops, with the one that it keeps. */
  for (int64_t i = 0; !out_tensor->name && i < set->files.count; i++)
    AP_TRY(offer(set, ap_tensor_file_metadata(set->files.items[i], name), err, out_tensor));
  return out_tensor->name ? AP_OK : refuse_missing(set, name, err);
}

static bool is_argument(const ap_plan *plan, const char *name) {
  for (int64_t i = 0; i < plan->num_tensors; i++)
    if (strcmp(ap_tensor_binding(plan, i)->name, name) == 0)
      return true;
  return false;
}

/* Libraries keep a scale in the weight's module, as in `up.weight_scale` or `up.SCB`. A program
 * that takes the scale as an argument applies it itself. */
const char *input_files_find_scale(const input_files *set, const ap_plan *plan, const char *name) {
  static const char *const words[] = {"scale", "absmax", "SCB", "zero_point", "quant"};
  const char *dot = strrchr(name, '.');
  size_t module = dot ? (size_t)(dot + 1 - name) : 0;
  for (int64_t i = 0; i < set->files.count; i++)
    for (const char *other = NULL; (other = ap_tensor_file_next(set->files.items[i], other));)
      for (int w = 0; w < AP_COUNT(words) && strncmp(other, name, module) == 0; w++)
        if (strstr(other + module, words[w]) && !is_argument(plan, other))
          return other;
  return NULL;
}
