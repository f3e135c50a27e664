/* One row an option. A parser reads the text, and writes it again in its canonical spelling. */
#include "passes/options.h"

#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "autopar/search.h"
#include "codegen/schedule_list.h"

typedef struct parser {
  const struct option_row *row;
  ap_arena *arena;
  ap_option_values *values;
  void *field; /* the row's, in `values` */
  ap_text *canonical;
  ap_error *err;
} parser;

/* STARTS_UNSET: the search needs to know that it was left out. */
enum { SPREADS_WORK = 1, REPEATS = 2, STARTS_UNSET = 4 };

typedef struct option_row {
  ap_option_info info;
  const char *default_value; /* canonical; NULL for a switch, and where no value is the default */
  ap_status (*parse)(parser *p, char *text);
  size_t field; /* an offset in ap_option_values */
  int64_t least, most;
  int traits;
} option_row;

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

/* For an option whose value only goes into a field. */
static ap_status parse_real_field(parser *p, char *text) {
  return parse_real(p, text, INFINITY, p->field);
}
static ap_status parse_switch_field(parser *p, char *text) {
  return parse_switch(p, text, p->field);
}
static ap_status parse_name_field(parser *p, char *text) { return parse_name(p, text, p->field); }
static ap_status parse_count_field(parser *p, char *text) {
  return parse_count(p, text, p->row->least, p->row->most, p->field);
}

#define FLAG(name, value_name, help) .info = {name, value_name, help}
#define FLAG_WITH_DEFAULT(name, value_name, help, value)                                           \
  FLAG(name, value_name, help " (" value ")"), .default_value = (value)
#define PARSER_OF(field)                                                                           \
  _Generic((field),                                                                                \
      double: parse_real_field,                                                                    \
      bool: parse_switch_field,                                                                    \
      const char *: parse_name_field,                                                              \
      int64_t: parse_count_field)
#define FIELD(name)                                                                                \
  .field = offsetof(ap_option_values, name), .parse = PARSER_OF(((ap_option_values *)0)->name)
#define COUNT(name, low, high) FIELD(name), .least = (low), .most = (high)
#define SWITCH(name, help) {FLAG(#name, NULL, help), FIELD(switches.name), .traits = SPREADS_WORK},
#define QUOTED(text) #text
#define VALUE_OF(macro) QUOTED(macro)

static const option_row rows[] = {
    {FLAG("mesh", "dp=2,tp=2", "the mesh, for a program that declares none"), .parse = parse_mesh,
     .traits = SPREADS_WORK},
    {FLAG("shard", "GLOB=dp+tp,_", "a layout for the arguments that match; the last match wins"),
     .parse = parse_shard, .traits = SPREADS_WORK | REPEATS},
    {FLAG("optimizer", "none|sgd|adamw|own",
          "train, with the first result as the loss; a parameter's ap.optimizer comes first"),
     .parse = parse_optimizer},
    {FLAG_WITH_DEFAULT("lr", "X", "the learning rate", "0.001"), FIELD(learning_rate)},
    {FLAG_WITH_DEFAULT("betas", "X,Y", "AdamW's decay rates", "0.9,0.999"), .parse = parse_betas},
    {FLAG_WITH_DEFAULT("eps", "X", "AdamW's epsilon", "1e-08"), FIELD(eps)},
    {FLAG_WITH_DEFAULT("momentum", "X", "SGD's momentum", "0"), FIELD(momentum)},
    {FLAG("weight-decay", "X", "weight decay (0 for SGD, " VALUE_OF(AP_ADAMW_DECAY) " for AdamW)"),
     FIELD(weight_decay)},
    {FLAG("clip-norm", "X", "scale the gradients down to this global norm"),
     .parse = parse_clip_norm},
    {FLAG("grad-norm", NULL, "report the gradients' global norm, before clipping"),
     FIELD(grad_norm)},
    {FLAG("zero", "1|2|3",
          "split optimizer state; also gradients; also parameters, frozen ones included"),
     COUNT(zero, 0, 3), .default_value = "0", .traits = SPREADS_WORK},
    {FLAG("zero-axis", "dp+cp", "the axes that ZeRO splits over (the batch's)"), FIELD(zero_axis),
     .traits = SPREADS_WORK},
    {FLAG("keep-gathered", NULL,
          "ZeRO-3 keeps gathered weights for the backward pass, and sequence parallelism all its "
          "gathered activations"),
     FIELD(keep_gathered), .traits = SPREADS_WORK},
    {FLAG("sequence-parallel", "AXIS",
          "split the sequence wherever activations are copies over this axis"),
     FIELD(sequence_axis), .traits = SPREADS_WORK},
    {FLAG("context-parallel", "AXIS",
          "split the sequence everywhere, attention included (an axis cp that has no other use)"),
     FIELD(context_axis), .traits = SPREADS_WORK},
    {FLAG("context-method", "gather|heads|ring",
          "how the queries meet the other ranks' keys (the one with the least traffic)"),
     .parse = parse_context_method, .traits = SPREADS_WORK},
    {FLAG("loss-chunks", "N",
          "compute the logits and their loss in up to N chunks of rows (by their size)"),
     COUNT(loss_chunks, 1, AP_MAX_LOSS_CHUNKS), .traits = SPREADS_WORK},
    {FLAG_WITH_DEFAULT("micro-batches", "M", "cut the batch into M parts, and accumulate", "1"),
     COUNT(micro_batches, 1, AP_MAX_MICRO_BATCHES), .traits = SPREADS_WORK},
    {FLAG("independent-micro-batches", NULL,
          "the program is one micro-batch, and the loss is the mean of theirs"),
     FIELD(independent)},
    {FLAG("overlap-pieces", "N",
          "on CUDA, cut tensor parallelism's collectives and their products into N pieces (by an "
          "estimate)"),
     COUNT(overlap_pieces, 1, AP_MAX_OVERLAP_PIECES), .traits = SPREADS_WORK},
    {FLAG_WITH_DEFAULT(
         "expert-capacity", "X",
         "a rank's experts take X times their even share of rows at once, and the rest in further "
         "rounds",
         "2"),
     .parse = parse_expert_capacity, .traits = SPREADS_WORK},
    {FLAG("recompute", "GLOB", "recompute the scopes that match in the backward pass"),
     .parse = parse_recompute, .traits = SPREADS_WORK | REPEATS},
    {FLAG("recompute-cheap", NULL,
          "recompute norms and element-wise ops, but no product or attention"),
     FIELD(recomputes_cheap), .traits = SPREADS_WORK},
    {FLAG("pipeline-axis", "AXIS", "cut the program into a stage for each rank on this axis"),
     FIELD(pipeline_axis), .traits = SPREADS_WORK},
    {FLAG_WITH_DEFAULT("chunks", "V", "the parts of the model on each stage; zbv has 2", "1"),
     COUNT(chunks, 1, AP_MAX_CHUNKS), .traits = SPREADS_WORK},
    {FLAG_WITH_DEFAULT("schedule", &AP_SCHEDULES(SCHEDULE_CHOICE)[1], "the order of pipeline jobs",
                       AP_DEFAULT_SCHEDULE),
     .parse = parse_schedule, .traits = SPREADS_WORK | STARTS_UNSET},
    {FLAG("amp", "bf16", "bf16 products and activations; f32 weights, statistics and updates"),
     .parse = parse_amp},
    {FLAG_WITH_DEFAULT("target", "cpu|cuda", "where the plan runs", "cpu"), .parse = parse_target,
     .traits = SPREADS_WORK},
    {FLAG("arch", "sm_90,...", "embed cubins for these GPUs in a CUDA plan"), .parse = parse_arch,
     .traits = SPREADS_WORK},
    AP_SWITCHES(SWITCH) /* from runtime/plan/switches.h */
    {FLAG("cluster", "NAME|FILE",
          "the machines that times are predicted for: cpu, a100, h100, h200, b200 or a file (cpu, "
          "or h100 on CUDA)"),
     .parse = parse_cluster, .traits = SPREADS_WORK},
    /* Last, since only passes take them. */
    {FLAG("held", "MESH:NAME=dp,_",
          "where a session holds a copy of a weight, a buffer or a state"),
     .parse = parse_held, .traits = SPREADS_WORK | REPEATS},
    {FLAG("rank", "N", "the rank whose ops to keep"), COUNT(rank, 0, AP_MAX_RANKS - 1),
     .traits = SPREADS_WORK},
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

/* A host program's locale must not change what "0.9" means. */
static ap_status parse_value(const option_row *row, const char *value, ap_arena *arena,
                             ap_option_values *values, ap_text *canonical, ap_error *err) {
  char *text = ap_arena_string(arena, value, strlen(value));
  locale_t c_locale = text ? newlocale(LC_ALL_MASK, "C", (locale_t)0) : (locale_t)0;
  if (!c_locale)
    return ap_out_of_memory(err);
  locale_t previous = uselocale(c_locale);
  parser p = {row, arena, values, (char *)values + row->field, canonical, err};
  ap_status status = row->parse(&p, trim(text));
  uselocale(previous);
  freelocale(c_locale);
  return status;
}

static ap_status set_defaults(ap_options *options, ap_error *err) {
  options->values = (ap_option_values){.weight_decay = -1, .rank = -1};
  AP_TRY_NEW(&options->arena, options->canonical, AP_COUNT(rows), err);
  ap_text unused = {0};
  ap_status status = AP_OK;
  for (const option_row *row = rows; status == AP_OK && row < rows + AP_COUNT(rows); row++)
    if (row->default_value && !(row->traits & STARTS_UNSET))
      status =
          parse_value(row, row->default_value, &options->arena, &options->values, &unused, err);
  ap_text_release(&unused);
  return status;
}

ap_status ap_options_create(ap_error *err, ap_options **out_options) {
  *out_options = calloc(1, sizeof **out_options);
  ap_status status = *out_options ? set_defaults(*out_options, err) : ap_out_of_memory(err);
  if (status != AP_OK) {
    ap_options_destroy(*out_options);
    *out_options = NULL;
  }
  return status;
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
  if (strcmp(name, "weight-decay") == 0)
    return optimizer && strcmp(optimizer, "adamw") == 0 ? VALUE_OF(AP_ADAMW_DECAY) : "0";
  int row = find_row(name);
  return row < 0 ? NULL : rows[row].info.value_name ? rows[row].default_value : "false";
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
  if (!given.value)
    return ap_out_of_memory(err);

  ap_option_values values = options->values;
  ap_text spelling = {0};
  ap_text_puts(&spelling, "");
  ap_status status = parse_value(row, value, &options->arena, &values, &spelling, err);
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
