/* One row an option. A parser reads the text, and writes it again in its canonical spelling. */
#include "passes/options.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "autopar/search.h"
#include "codegen/schedule_list.h"

typedef struct parser {
  ap_arena *arena;
  ap_option_values *values;
  ap_text *canonical;
  ap_error *err;
} parser;

static char *trim(char *text) {
  text += strspn(text, " \t\r\n");
  size_t length = strlen(text);
  while (length > 0 && strchr(" \t\r\n", text[length - 1]))
    text[--length] = '\0';
  return text;
}

/* Cuts the next item off `*list`, which becomes NULL after the last. */
static char *next_item(char **list, const char *separator) { return trim(strsep(list, separator)); }

static ap_status parse_word(parser *p, const char *text, const char *const *words, int num_words,
                            int *out_index) {
  for (*out_index = 0; *out_index < num_words; ++*out_index)
    if (strcmp(text, words[*out_index]) == 0) {
      ap_text_puts(p->canonical, text);
      return AP_OK;
    }
  ap_nearest nearest = {.wanted = text};
  ap_error_set(p->err, "expected %s", words[0]);
  for (int i = 1; i < num_words; i++) {
    ap_error so_far = *p->err;
    ap_error_set(p->err, "%s%s%s", so_far.message, i + 1 < num_words ? ", " : " or ", words[i]);
  }
  for (int i = 0; i < num_words; i++)
    ap_nearest_offer(&nearest, words[i]);
  ap_nearest_suggest(&nearest, p->err);
  return AP_BAD_OPTION;
}

static ap_status parse_switch(parser *p, const char *text, bool *out_value) {
  static const char *const words[] = {"false", "true"};
  int index;
  AP_TRY(parse_word(p, *text ? text : "true", words, AP_COUNT(words), &index));
  *out_value = index;
  return AP_OK;
}

/* A number from 0 up to, but without, `limit`. */
static ap_status parse_real(parser *p, const char *text, double limit, double *out_value) {
  char *end;
  *out_value = strtod(text, &end);
  if (end == text || *end || !(*out_value >= 0 && *out_value < limit))
    return limit == 1 ? ap_fail(p->err, AP_BAD_OPTION, "expected a number from 0 to below 1")
                      : ap_fail(p->err, AP_BAD_OPTION, "expected a finite number, 0 or more");
  char shortest[32];
  for (int digits = 6; digits <= 17; digits++) {
    snprintf(shortest, sizeof shortest, "%.*g", digits, *out_value);
    if (strtod(shortest, NULL) == *out_value)
      break;
  }
  ap_text_puts(p->canonical, shortest);
  return AP_OK;
}

static ap_status parse_count(parser *p, const char *text, int64_t least, int64_t most,
                             int64_t *out_value) {
  char *end;
  *out_value = strtoll(text, &end, 10);
  if (end == text || *end || *out_value < least || *out_value > most)
    return ap_fail(p->err, AP_BAD_OPTION,
                   "expected a whole number from %" PRId64 " to the limit of %" PRId64, least,
                   most);
  ap_text_printf(p->canonical, "%" PRId64, *out_value);
  return AP_OK;
}

static ap_status parse_name(parser *p, const char *text, const char **out_name) {
  *out_name = text;
  ap_text_puts(p->canonical, text);
  return *text ? AP_OK : ap_fail(p->err, AP_BAD_OPTION, "expected a name");
}

static ap_status parse_recompute(parser *p, char *text) {
  const char *glob;
  AP_TRY(parse_name(p, text, &glob));
  AP_TRY_PUSH(p->arena, &p->values->recompute, p->err, glob);
  return AP_OK;
}

static ap_status parse_amp(parser *p, char *text) {
  static const char *const words[] = {"bf16"};
  int index;
  p->values->amp = true;
  return parse_word(p, text, words, AP_COUNT(words), &index);
}

#define SCHEDULE_WORD(name, ...) (name),
#define SCHEDULE_CHOICE(name, ...) "|" name

static ap_status parse_schedule(parser *p, char *text) {
  static const char *const words[] = {AP_SCHEDULES(SCHEDULE_WORD)};
  int index;
  p->values->schedule = text;
  return parse_word(p, text, words, AP_COUNT(words), &index);
}

static ap_status parse_mesh(parser *p, char *text) {
  ap_mesh *mesh;
  AP_TRY_NEW(p->arena, mesh, 1, p->err);
  for (; text; mesh->num_axes++) {
    char *size = next_item(&text, ",");
    const char *name = next_item(&size, "=");
    if (mesh->num_axes == AP_MAX_AXES)
      return ap_fail(p->err, AP_BAD_OPTION, "over the limit of %d axes", AP_MAX_AXES);
    char *end = size;
    int64_t count = size ? strtoll(size, &end, 10) : 0;
    if (end == size || *end)
      return ap_fail(p->err, AP_BAD_OPTION, "expected axes with sizes, as in dp=2,tp=2");
    ap_text_printf(p->canonical, "%s%s=%" PRId64, mesh->num_axes ? "," : "", name, count);
    mesh->axis_names[mesh->num_axes] = name;
    mesh->shape[mesh->num_axes] = count;
  }
  p->values->mesh = mesh;
  return ap_mesh_finish(mesh, 0, p->arena, p->err) == AP_OK ? AP_OK : AP_BAD_OPTION;
}

static ap_status parse_shard_dim(parser *p, char *text, ap_shard_rule *rule) {
  int dim = rule->num_dims++;
  ap_text_puts(p->canonical, dim ? "," : "");
  if (strcmp(text, "_") == 0) {
    ap_text_puts(p->canonical, "_");
    return AP_OK;
  }
  while (text) {
    const char *axis = next_item(&text, "+");
    if (!*axis)
      return ap_fail(p->err, AP_BAD_OPTION, "dim %d lacks an axis; write _ to keep it whole", dim);
    if (rule->num_axes[dim] == AP_MAX_AXES)
      return ap_fail(p->err, AP_BAD_OPTION, "over the limit of %d axes", AP_MAX_AXES);
    ap_text_printf(p->canonical, "%s%s", rule->num_axes[dim] ? "+" : "", axis);
    rule->axes[dim][rule->num_axes[dim]++] = axis;
  }
  return AP_OK;
}

static ap_status parse_rule(parser *p, char *text, ap_shard_rule *out_rule) {
  ap_shard_rule rule = {.text = ap_arena_string(p->arena, text, strlen(text))};
  if (!rule.text)
    return ap_out_of_memory(p->err);
  char *dims = strrchr(text, '=');
  if (!dims)
    return ap_fail(p->err, AP_BAD_OPTION, "expected a glob and a layout, as in '*.weight=tp,_'");
  *dims = '\0';
  dims = trim(dims + 1);
  rule.glob = trim(text);
  ap_text_printf(p->canonical, "%s=", rule.glob);
  for (dims = *dims ? dims : NULL; dims;) {
    if (rule.num_dims == AP_MAX_DIMS)
      return ap_fail(p->err, AP_BAD_OPTION, "over the limit of %d dims", AP_MAX_DIMS);
    AP_TRY(parse_shard_dim(p, next_item(&dims, ","), &rule));
  }
  *out_rule = rule;
  return AP_OK;
}

static ap_status parse_shard(parser *p, char *text) {
  ap_shard_rule rule;
  AP_TRY(parse_rule(p, text, &rule));
  AP_TRY_PUSH(p->arena, &p->values->shards, p->err, rule);
  return AP_OK;
}

static ap_status parse_held(parser *p, char *text) {
  ap_shard_rule rule;
  AP_TRY(parse_rule(p, text, &rule));
  if (!strchr(rule.glob, ':'))
    return ap_fail(p->err, AP_BAD_OPTION, "expected a mesh, a name and a layout, as in m:w=tp,_");
  AP_TRY_PUSH(p->arena, &p->values->held, p->err, rule);
  return AP_OK;
}

static ap_status parse_optimizer(parser *p, char *text) {
  static const char *const words[] = {"none", "sgd", "adamw", "own"};
  int index;
  AP_TRY(parse_word(p, text, words, AP_COUNT(words), &index));
  p->values->optimizer = (ap_optimizer)(AP_OPTIMIZER_NONE + index);
  return AP_OK;
}

static ap_status parse_context_method(parser *p, char *text) {
  static const char *const words[] = {"gather", "heads", "ring"};
  int index;
  AP_TRY(parse_word(p, text, words, AP_COUNT(words), &index));
  p->values->context_method = (ap_context_method)(AP_CONTEXT_GATHER + index);
  return AP_OK;
}

static ap_status parse_target(parser *p, char *text) {
  static const char *const words[] = {[AP_TARGET_CPU] = "cpu", [AP_TARGET_CUDA] = "cuda"};
  int index;
  /* The nearest spelling is the opposite of what is meant. */
  if (strcasecmp(text, "gpu") == 0)
    return ap_fail(p->err, AP_BAD_OPTION, "expected cpu or cuda; did you mean 'cuda'?");
  AP_TRY(parse_word(p, text, words, AP_COUNT(words), &index));
  p->values->target = (ap_target)index;
  return AP_OK;
}

static ap_status parse_betas(parser *p, char *text) {
  const char *first = next_item(&text, ",");
  if (!text)
    return ap_fail(p->err, AP_BAD_OPTION, "expected two numbers, as in 0.9,0.999");
  AP_TRY(parse_real(p, first, 1, &p->values->betas[0]));
  ap_text_puts(p->canonical, ",");
  return parse_real(p, trim(text), 1, &p->values->betas[1]);
}

static ap_status parse_clip_norm(parser *p, char *text) {
  AP_TRY(parse_real(p, text, INFINITY, &p->values->clip_norm));
  return p->values->clip_norm > 0 ? AP_OK
                                  : ap_fail(p->err, AP_BAD_OPTION, "expected a number above 0");
}

static ap_status parse_expert_capacity(parser *p, char *text) {
  AP_TRY(parse_real(p, text, INFINITY, &p->values->expert_capacity));
  return p->values->expert_capacity >= 1
             ? AP_OK
             : ap_fail(p->err, AP_BAD_OPTION, "expected a number of 1 or more");
}

static ap_status parse_arch(parser *p, char *text) {
  for (bool first = true; text; first = false) {
    const char *arch = next_item(&text, ",");
    size_t digits = strncmp(arch, "sm_", 3) == 0 ? strspn(arch + 3, "0123456789") : 0;
    if (digits < 2 || digits > 3 || strlen(arch + 3 + digits) > 1)
      return ap_fail(p->err, AP_BAD_OPTION, "expected architectures, as in sm_80,sm_90");
    ap_text_printf(p->canonical, "%s%s", first ? "" : ",", arch);
  }
  return AP_OK;
}

static ap_status parse_cluster(parser *p, char *text) {
  ap_cluster *cluster;
  const char *name;
  AP_TRY(parse_name(p, text, &name));
  AP_TRY_NEW(p->arena, cluster, 1, p->err);
  p->values->cluster = cluster;
  return ap_cluster_read(name, p->err, cluster);
}

#define REAL_PARSER(field)                                                                         \
  static ap_status parse_##field(parser *p, char *text) {                                          \
    return parse_real(p, text, INFINITY, &p->values->field);                                       \
  }
REAL_PARSER(learning_rate)
REAL_PARSER(eps)
REAL_PARSER(momentum)
REAL_PARSER(weight_decay)

#define SWITCH_PARSER(field)                                                                       \
  static ap_status parse_##field(parser *p, char *text) {                                          \
    return parse_switch(p, text, &p->values->field);                                               \
  }
SWITCH_PARSER(tf32)
SWITCH_PARSER(deterministic)
SWITCH_PARSER(keep_gathered)
SWITCH_PARSER(recomputes_cheap)
SWITCH_PARSER(grad_norm)
SWITCH_PARSER(independent)

#define COUNT_PARSER(field, least, most)                                                           \
  static ap_status parse_##field(parser *p, char *text) {                                          \
    return parse_count(p, text, (least), (most), &p->values->field);                               \
  }
COUNT_PARSER(zero, 0, 3)
COUNT_PARSER(micro_batches, 1, AP_MAX_MICRO_BATCHES)
COUNT_PARSER(chunks, 1, AP_MAX_CHUNKS)
COUNT_PARSER(overlap_pieces, 1, AP_MAX_OVERLAP_PIECES)
COUNT_PARSER(loss_chunks, 1, AP_MAX_LOSS_CHUNKS)
COUNT_PARSER(rank, 0, AP_MAX_RANKS - 1)

#define NAME_PARSER(field)                                                                         \
  static ap_status parse_##field(parser *p, char *text) {                                          \
    return parse_name(p, text, &p->values->field);                                                 \
  }
NAME_PARSER(zero_axis)
NAME_PARSER(sequence_axis)
NAME_PARSER(context_axis)
NAME_PARSER(pipeline_axis)

enum { SPREADS_WORK = 1, REPEATS = 2 };

typedef struct option_row {
  ap_option_info info;
  ap_status (*parse)(parser *p, char *text);
  int traits;
} option_row;

static const option_row rows[] = {
    {{"mesh", "dp=2,tp=2", "the mesh, for a program that declares none"}, parse_mesh, SPREADS_WORK},
    {{"shard", "GLOB=dp+tp,_", "a layout for the arguments that match; the last match wins"},
     parse_shard,
     SPREADS_WORK | REPEATS},
    {{"optimizer", "none|sgd|adamw|own",
      "train, with the first result as the loss; a parameter's ap.optimizer comes first"},
     parse_optimizer,
     0},
    {{"lr", "X", "the learning rate (0.001)"}, parse_learning_rate, 0},
    {{"betas", "X,Y", "AdamW's decay rates (0.9,0.999)"}, parse_betas, 0},
    {{"eps", "X", "AdamW's epsilon (1e-08)"}, parse_eps, 0},
    {{"momentum", "X", "SGD's momentum (0)"}, parse_momentum, 0},
    {{"weight-decay", "X", "weight decay (0 for SGD, 0.01 for AdamW)"}, parse_weight_decay, 0},
    {{"clip-norm", "X", "scale the gradients down to this global norm"}, parse_clip_norm, 0},
    {{"grad-norm", NULL, "report the gradients' global norm, before clipping"}, parse_grad_norm, 0},
    {{"zero", "1|2|3",
      "split optimizer state; also gradients; also parameters, frozen ones included"},
     parse_zero,
     SPREADS_WORK},
    {{"zero-axis", "dp+cp", "the axes that ZeRO splits over (the batch's)"},
     parse_zero_axis,
     SPREADS_WORK},
    {{"keep-gathered", NULL,
      "ZeRO-3 keeps gathered weights for the backward pass, and sequence parallelism all its "
      "gathered activations"},
     parse_keep_gathered,
     SPREADS_WORK},
    {{"sequence-parallel", "AXIS",
      "split the sequence wherever activations are copies over this axis"},
     parse_sequence_axis,
     SPREADS_WORK},
    {{"context-parallel", "AXIS",
      "split the sequence everywhere, attention included (an axis cp that has no other use)"},
     parse_context_axis,
     SPREADS_WORK},
    {{"context-method", "gather|heads|ring",
      "how the queries meet the other ranks' keys (the one with the least traffic)"},
     parse_context_method,
     SPREADS_WORK},
    {{"loss-chunks", "N",
      "compute the logits and their loss in up to N chunks of rows (by their size)"},
     parse_loss_chunks,
     SPREADS_WORK},
    {{"micro-batches", "M", "cut the batch into M parts, and accumulate (1)"},
     parse_micro_batches,
     SPREADS_WORK},
    {{"independent-micro-batches", NULL,
      "the program is one micro-batch, and the loss is the mean of theirs"},
     parse_independent,
     0},
    {{"overlap-pieces", "N",
      "on CUDA, cut tensor parallelism's collectives and their products into N pieces (by an "
      "estimate)"},
     parse_overlap_pieces,
     SPREADS_WORK},
    {{"expert-capacity", "X",
      "a rank's experts take X times their even share of rows at once, and the rest in further "
      "rounds (2)"},
     parse_expert_capacity,
     SPREADS_WORK},
    {{"recompute", "GLOB", "recompute the scopes that match in the backward pass"},
     parse_recompute,
     SPREADS_WORK | REPEATS},
    {{"recompute-cheap", NULL, "recompute norms and element-wise ops, but no product or attention"},
     parse_recomputes_cheap,
     SPREADS_WORK},
    {{"pipeline-axis", "AXIS", "cut the program into a stage for each rank on this axis"},
     parse_pipeline_axis,
     SPREADS_WORK},
    {{"chunks", "V", "the parts of the model on each stage (1; 2 under zbv)"},
     parse_chunks,
     SPREADS_WORK},
    {{"schedule", &AP_SCHEDULES(SCHEDULE_CHOICE)[1],
      "the order of pipeline jobs (" AP_DEFAULT_SCHEDULE ")"},
     parse_schedule,
     SPREADS_WORK},
    {{"amp", "bf16", "bf16 products and activations; f32 weights, statistics and updates"},
     parse_amp,
     0},
    {{"target", "cpu|cuda", "where the plan runs (cpu)"}, parse_target, SPREADS_WORK},
    {{"arch", "sm_90,...", "embed cubins for these GPUs in a CUDA plan"}, parse_arch, SPREADS_WORK},
    {{"tf32", NULL, "let cuBLAS round f32 products to TF32"}, parse_tf32, SPREADS_WORK},
    {{"deterministic", NULL, "on CUDA, use only kernels that repeat bit for bit"},
     parse_deterministic,
     SPREADS_WORK},
    {{"cluster", "NAME|FILE",
      "the machines that times are predicted for: cpu, a100, h100, h200, b200 or a file (cpu, or "
      "h100 on CUDA)"},
     parse_cluster,
     SPREADS_WORK},
    /* Last, since only passes take them. */
    {{"held", "MESH:NAME=dp,_", "where a session holds a copy of a weight, a buffer or a state"},
     parse_held,
     SPREADS_WORK | REPEATS},
    {{"rank", "N", "the rank whose ops to keep"}, parse_rank, SPREADS_WORK},
};

static int find_row(const char *name) {
  for (int i = 0; i < AP_COUNT(rows); i++)
    if (strcmp(rows[i].info.name, name) == 0)
      return i;
  return -1;
}

const ap_option_info *ap_any_option_at(int index) {
  return index >= 0 && index < AP_COUNT(rows) ? &rows[index].info : NULL;
}

const ap_option_info *ap_option_info_at(int index) {
  return index < AP_COUNT(rows) - 2 ? ap_any_option_at(index) : NULL;
}

bool ap_offers_context_axis(const ap_option_values *values) {
  const char *const others[] = {values->pipeline_axis, values->sequence_axis};
  for (int i = 0; i < AP_COUNT(others); i++)
    if (others[i] && strcmp(others[i], AP_CONTEXT_AXIS) == 0)
      return false;
  return values->mesh && ap_mesh_axis(values->mesh, AP_CONTEXT_AXIS, strlen(AP_CONTEXT_AXIS)) >= 0;
}

bool ap_option_spreads_work(const char *name) {
  int row = find_row(name);
  return row >= 0 && rows[row].traits & SPREADS_WORK;
}

ap_status ap_options_create(ap_error *err, ap_options **out_options) {
  ap_options *options = *out_options = calloc(1, sizeof *options);
  if (!options)
    return ap_out_of_memory(err);
  options->values = (ap_option_values){.learning_rate = 1e-3,
                                       .betas = {0.9, 0.999},
                                       .eps = 1e-8,
                                       .weight_decay = -1,
                                       .expert_capacity = 2,
                                       .micro_batches = 1,
                                       .chunks = 1,
                                       .rank = -1};
  options->canonical = ap_arena_array(&options->arena, AP_COUNT(rows), sizeof(ap_option_text));
  if (options->canonical)
    return AP_OK;
  ap_options_destroy(options);
  *out_options = NULL;
  return ap_out_of_memory(err);
}

void ap_options_destroy(ap_options *options) {
  if (options)
    ap_arena_release(&options->arena);
  free(options);
}

const char *ap_options_get(const ap_options *options, const char *name) {
  int row = find_row(name);
  return row < 0 ? NULL : options->canonical[row].items;
}

const char *ap_option_default(const char *name, const char *optimizer) {
  static const ap_setting defaults[] = {
      {"betas", "0.9,0.999"},     {"eps", "1e-08"},
      {"momentum", "0"},          {"zero", "0"},
      {"micro-batches", "1"},     {"chunks", "1"},
      {"expert-capacity", "2"},   {"schedule", AP_DEFAULT_SCHEDULE},
      {"tf32", "false"},          {"deterministic", "false"},
      {"grad-norm", "false"},     {"independent-micro-batches", "false"},
      {"keep-gathered", "false"}, {"recompute-cheap", "false"}};
  if (strcmp(name, "weight-decay") == 0)
    return optimizer && strcmp(optimizer, "adamw") == 0 ? "0.01" : "0";
  for (int i = 0; i < AP_COUNT(defaults); i++)
    if (strcmp(defaults[i].name, name) == 0)
      return defaults[i].value;
  return NULL;
}

/* A host program's locale must not change what "0.9" means. */
static ap_status parse_in_c_locale(const option_row *row, parser *p, char *text) {
  locale_t c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (!c_locale)
    return ap_out_of_memory(p->err);
  locale_t previous = uselocale(c_locale);
  ap_status status = row->parse(p, text);
  uselocale(previous);
  freelocale(c_locale);
  return status;
}

bool ap_parse_bytes(const char *text, int64_t *out_bytes) {
  static const char *const units[] = {"B", "KB", "KiB", "MB", "MiB", "GB", "GiB", "TB", "TiB"};
  locale_t c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
  if (!c_locale)
    return false;
  char *unit;
  double amount = strtod_l(text, &unit, c_locale);
  freelocale(c_locale);
  for (int i = 0; i < AP_COUNT(units); i++) {
    int power = (i + 1) / 2;
    double bytes = amount * pow(i % 2 ? 1000 : 1024, power);
    if (strcasecmp(unit + (*unit == ' '), units[i]) == 0 && bytes >= 1 && bytes < 0x1p62) {
      *out_bytes = (int64_t)bytes;
      return true;
    }
  }
  return false;
}

static ap_status refuse_unknown(const char *name, ap_error *err) {
  ap_nearest nearest = {.wanted = name};
  for (int i = 0; i < AP_COUNT(rows); i++)
    ap_nearest_offer(&nearest, rows[i].info.name);
  ap_error_set(err, "there is no option '%.200s'", name);
  ap_nearest_suggest(&nearest, err);
  return AP_BAD_OPTION;
}

ap_status ap_options_set(ap_options *options, const char *name, const char *value, ap_error *err) {
  int index = find_row(name);
  if (index < 0)
    return refuse_unknown(name, err);
  const option_row *row = &rows[index];
  ap_setting given = {row->info.name, ap_arena_string(&options->arena, value, strlen(value))};
  char *text = ap_arena_string(&options->arena, value, strlen(value));
  if (!given.value || !text)
    return ap_out_of_memory(err);

  ap_option_values values = options->values;
  ap_text spelling = {0};
  ap_text_puts(&spelling, "");
  ap_status status =
      parse_in_c_locale(row, &(parser){&options->arena, &values, &spelling, err}, trim(text));
  ap_option_text canonical =
      row->traits & REPEATS ? options->canonical[index] : (ap_option_text){0};
  int64_t earlier = canonical.count;
  bool is_kept = !spelling.failed;
  for (size_t i = 0; is_kept && status == AP_OK && i <= spelling.length; i++)
    is_kept = AP_PUSH(&options->arena, &canonical, spelling.data[i]);
  ap_text_release(&spelling);
  if (status != AP_OK) {
    /* What is wrong inside a file comes with the file's name. */
    ap_error_prefix(err, status == AP_BAD_OPTION ? "--%s '%.200s'" : "--%s", name, value);
    return status;
  }
  if (!is_kept || !AP_PUSH(&options->arena, &options->given, given))
    return ap_out_of_memory(err);
  if (earlier > 0)
    canonical.items[earlier - 1] = ' ';
  options->values = values;
  options->canonical[index] = canonical;
  return AP_OK;
}

ap_status ap_options_extend(ap_options *options, const ap_options *more, ap_error *err) {
  for (int64_t i = 0; i < more->given.count; i++)
    AP_TRY(ap_options_set(options, more->given.items[i].name, more->given.items[i].value, err));
  return AP_OK;
}
