#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>

#include "base/checked.h"
#include "search/strategy.h"

typedef struct writer {
  const ap_model *model;
  const ap_strategy *strategy;
  const ap_options *given;
  ap_options *options;
  ap_arena arena;
  ap_error *err;
} writer;

/* Releases the text. */
static ap_status set_text(writer *w, const char *name, ap_text *text) {
  const char *value = ap_text_finish(text, &w->arena);
  return value ? ap_options_set(w->options, name, value, w->err) : ap_out_of_memory(w->err);
}

static ap_status set_word(writer *w, const char *name, const char *value) {
  return value && !ap_options_get(w->given, name) ? ap_options_set(w->options, name, value, w->err)
                                                  : AP_OK;
}

static ap_status set_number(writer *w, const char *name, int64_t value, int64_t usual) {
  char text[24];
  snprintf(text, sizeof text, "%" PRId64, value);
  return set_word(w, name, value == usual ? NULL : text);
}

/* A glob for the name alone or, with `any_number`, for those that differ in the numbers between its
 * dots. */
static void put_glob(ap_text *text, const char *name, bool any_number) {
  for (const char *at = name; *at; at++) {
    size_t digits = any_number && at > name && at[-1] == '.' ? strspn(at, "0123456789") : 0;
    if (digits > 0 && (at[digits] == '.' || !at[digits])) {
      ap_text_puts(text, "*");
      at += digits - 1;
    } else if (strchr("*?[\\", *at)) {
      ap_text_printf(text, "\\%c", *at);
    } else {
      ap_text_append(text, isspace((unsigned char)*at) || *at == '=' ? "?" : at, 1);
    }
  }
}

static bool has_usual_data_axis(const ap_grid *grid) {
  for (int axis = 0; axis < grid->mesh.num_axes; axis++)
    if (grid->roles[axis] == AP_DATA && strcmp(grid->mesh.axis_names[axis], "dp") != 0)
      return false;
  return true;
}

/* The dims of the argument's rule; NULL if it needs none, or if memory ran out. */
static const char *layout_of(writer *w, const ap_model_value *argument) {
  const ap_grid *grid = w->strategy->grid;
  int split = argument->is_weight ? ap_split_dim(grid->splits, argument) : -1;
  bool splits_rows = argument->is_batch && !has_usual_data_axis(grid);
  if (argument->rule || (split < 0 && !splits_rows))
    return NULL;
  ap_text dims = {0};
  for (int axis = 0; splits_rows && axis < grid->mesh.num_axes; axis++)
    if (grid->roles[axis] == AP_DATA || grid->roles[axis] == AP_EXPERT)
      ap_text_printf(&dims, "%s%s", dims.length ? "+" : "", grid->mesh.axis_names[axis]);
  for (int dim = splits_rows; dim < argument->type->rank; dim++)
    ap_text_printf(&dims, "%s%s", dim ? "," : "", dim == split ? ap_axis_of(grid, AP_TENSOR) : "_");
  return ap_text_finish(&dims, &w->arena);
}

/* Whether all the arguments that the glob matches have these dims. */
static bool is_exact(const writer *w, const char *const *layouts, const char *glob,
                     const char *dims) {
  for (int64_t i = 0; i < w->model->num_arguments; i++)
    if ((!layouts[i] || strcmp(layouts[i], dims) != 0) &&
        fnmatch(glob, w->model->values.items[i]->name, 0) == 0)
      return false;
  return true;
}

static ap_status set_layout(writer *w, const char *const *layouts, int64_t index, ap_map *globs) {
  const char *name = w->model->values.items[index]->name;
  ap_text text = {0};
  put_glob(&text, name, true);
  const char *glob = ap_text_finish(&text, &w->arena);
  bool is_new;
  bool *serves_all =
      glob ? ap_map_insert(globs, &w->arena, glob, strlen(glob), sizeof(bool), &is_new) : NULL;
  if (!serves_all)
    return ap_out_of_memory(w->err);
  if (is_new)
    *serves_all = strchr(glob, '*') && is_exact(w, layouts, glob, layouts[index]);
  if (*serves_all && !is_new)
    return AP_OK;
  put_glob(&text, name, *serves_all);
  ap_text_printf(&text, "=%s", layouts[index]);
  return set_text(w, "shard", &text);
}

static ap_status set_layouts(writer *w) {
  const char **layouts;
  ap_map globs = {0};
  AP_TRY_NEW(&w->arena, layouts, w->model->num_arguments, w->err);
  for (int64_t i = 0; i < w->model->num_arguments; i++)
    layouts[i] = layout_of(w, w->model->values.items[i]);
  for (int64_t i = 0; i < w->model->num_arguments; i++)
    AP_TRY(layouts[i] ? set_layout(w, layouts, i, &globs) : AP_OK);
  return AP_OK;
}

static ap_status set_mesh(writer *w) {
  const ap_mesh *mesh = &w->strategy->grid->mesh;
  ap_text text = {0};
  for (int axis = 0; axis < mesh->num_axes; axis++)
    ap_text_printf(&text, "%s%s=%" PRId64, axis ? "," : "", mesh->axis_names[axis],
                   mesh->shape[axis]);
  AP_TRY(mesh->num_axes > 0 ? set_text(w, "mesh", &text) : AP_OK);
  return set_layouts(w);
}

/* The layers are spread evenly, so that every stage has its share. */
static ap_status set_recomputed_layers(writer *w) {
  int64_t eighths = w->strategy->recompute;
  ap_map globs = {0};
  for (int64_t i = 0; i < w->model->layers.count; i++) {
    if (ap_ceil_div((i + 1) * eighths, AP_RECOMPUTE_ALL) ==
        ap_ceil_div(i * eighths, AP_RECOMPUTE_ALL))
      continue;
    ap_text text = {0};
    put_glob(&text, w->model->layers.items[i], eighths == AP_RECOMPUTE_ALL);
    const char *glob = ap_text_finish(&text, &w->arena);
    bool is_new;
    if (!glob || !ap_map_insert(&globs, &w->arena, glob, strlen(glob), 0, &is_new))
      return ap_out_of_memory(w->err);
    AP_TRY(is_new ? ap_options_set(w->options, "recompute", glob, w->err) : AP_OK);
  }
  return AP_OK;
}

static ap_status set_all(writer *w) {
  const ap_strategy *s = w->strategy;
  const ap_grid *grid = s->grid;
  if (!grid->is_written) {
    AP_TRY(set_mesh(w));
    AP_TRY(set_word(w, "pipeline-axis", ap_axis_of(grid, AP_PIPELINE)));
  }
  bool has_usual_schedule = !s->schedule || strcmp(s->schedule, AP_DEFAULT_SCHEDULE) == 0;
  AP_TRY(set_word(w, "schedule", has_usual_schedule ? NULL : s->schedule));
  AP_TRY(set_word(w, "sequence-parallel", s->splits_sequence ? ap_axis_of(grid, AP_TENSOR) : NULL));
  AP_TRY(set_word(w, "keep-gathered", s->keeps_gathered ? "true" : NULL));
  AP_TRY(set_word(w, "recompute-cheap", s->recompute == AP_RECOMPUTE_CHEAP ? "true" : NULL));
  AP_TRY(set_number(w, "micro-batches", s->micro_batches, 1));
  AP_TRY(set_number(w, "chunks", s->chunks, ap_is_v_schedule(s->schedule) ? 2 : 1));
  AP_TRY(set_number(w, "zero", s->zero, 0));
  if (s->recompute > 0 && !ap_options_get(w->given, "recompute"))
    AP_TRY(set_recomputed_layers(w));
  return ap_options_extend(w->options, w->given, w->err);
}

ap_status ap_strategy_options(const ap_model *model, const ap_strategy *strategy,
                              const ap_options *given, ap_error *err, ap_options **out_options) {
  writer w = {.model = model, .strategy = strategy, .given = given, .err = err};
  ap_status status = ap_options_create(err, &w.options);
  if (status == AP_OK)
    status = set_all(&w);
  ap_arena_release(&w.arena);
  if (status != AP_OK)
    ap_options_destroy(w.options);
  *out_options = status == AP_OK ? w.options : NULL;
  return status;
}

void ap_describe_flags(const ap_options *options, ap_text *text) {
  const ap_option_values *values = &options->values;
  ap_text_puts(text, "");
  const ap_option_info *info;
  for (int i = 0; (info = ap_option_info_at(i)); i++) {
    const char *value = ap_options_get(options, info->name);
    if (!value || !ap_option_spreads_work(info->name) || strcmp(info->name, "shard") == 0 ||
        strcmp(info->name, "target") == 0 || strcmp(info->name, "cluster") == 0)
      continue;
    ap_text_printf(text, "%s--%s", text->length ? " " : "", info->name);
    if (strcmp(info->name, "recompute") == 0 && values->recompute.count > 1)
      ap_text_printf(text, "=(%" PRId64 " scopes)", values->recompute.count);
    else if (strcmp(value, "true") != 0)
      ap_text_printf(text, "=%s", value);
  }
  if (values->shards.count > 0)
    ap_text_printf(text, " --shard=(%" PRId64 " rules)", values->shards.count);
  ap_text_puts(text, text->length ? "" : "no flags");
}
