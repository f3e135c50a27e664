#include "tools/autopar/source.h"

#include <stdlib.h>
#include <string.h>

#include "autopar/compiler.h"
#include "passes/driver/source.h"
#include "passes/options.h"
#include "runtime/host/machine.h"
#include "runtime/plan/format.h"
#include "runtime/plan/query.h"
#include "runtime/transport/launcher.h"
#include "tools/autopar/resume.h"
#include "tools/bytecode_sandbox.h"

static bool is_plan(const char *name, const ap_text *bytes) {
  const char *extension = strrchr(name, '.');
  return ap_plan_recognize(bytes->data, bytes->length) ||
         (extension && strcmp(extension, ".plan") == 0);
}

/* The axis that ZeRO takes if none is named. */
static const char *batch_axis(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    const ap_layout *layout = &plan->types[plan->bindings[i].type].layout;
    if (plan->bindings[i].is_batch && ap_axes_count(layout->dims[0]) == 1)
      return layout->mesh->axis_names[ap_axes_at(layout->dims[0], 0)];
  }
  return plan->num_meshes > 0 && plan->meshes->num_axes == 1 ? plan->meshes->axis_names[0] : NULL;
}

/* The value that the plan stands for, whether or not it was given. May be NULL. */
static const char *value_in(const ap_plan *plan, const char *name) {
  if (ap_plan_setting(plan, name))
    return ap_plan_setting(plan, name);
  if (strcmp(name, "target") == 0)
    return plan->target == AP_TARGET_CUDA ? "cuda" : "cpu";
  if (strcmp(name, "zero-axis") == 0)
    return batch_axis(plan);
  return ap_option_default(name, ap_plan_setting(plan, "optimizer"));
}

/* The learning rate is an input of a step, and any cluster can be asked about. Every other option
 * is part of the plan. */
static ap_status apply_options(const command *c, source *s, ap_error *err) {
  const ap_option_info *option;
  for (int i = 0; (option = ap_option_info_at(i)); i++) {
    const char *given = ap_options_get(c->options, option->name);
    const char *compiled = value_in(s->plan, option->name);
    if (given && strcmp(option->name, "lr") == 0)
      s->plan->learning_rate = strtod(given, NULL);
    else if (given && strcmp(option->name, "cluster") == 0)
      AP_TRY(ap_plan_set_cluster(s->plan, given, err));
    else if (given && (!compiled || strcmp(given, compiled) != 0))
      return ap_fail(err, AP_BAD_OPTION,
                     "--%s %.500s contradicts %s, which was compiled %s --%s%s%.500s", option->name,
                     given, s->name, compiled ? "with" : "without", option->name,
                     compiled ? " " : "", compiled ? compiled : "");
  }
  if (c->verb == VERB_RUN && c->check)
    return ap_fail(err, AP_BAD_OPTION, "--check needs the program, but %s is a plan", s->name);
  return AP_OK;
}

static ap_status read_file(const command *c, source *s, ap_error *err) {
  *s = (source){.name = strcmp(c->source, "-") == 0 ? "<stdin>" : c->source};
  AP_TRY(ap_read_source(c->source, err, &s->program));
  if (!is_plan(s->name, &s->program))
    return try_bytecode(&s->program, s->name, err);
  if (c->chooses || c->verb == VERB_SEARCH)
    return ap_fail(err, AP_BAD_OPTION, "%s needs the program, but %s is a plan",
                   c->verb == VERB_SEARCH ? "search" : "--auto", s->name);
  return AP_OK;
}

static ap_status search(const command *c, const source *s, ap_error *err, ap_search **out_search) {
  ap_launcher launcher = {0};
  AP_TRY(c->verb == VERB_RUN ? ap_launcher_detect(err, &launcher) : AP_OK);
  return ap_search_strategies(s->program.data, s->program.length, s->name, c->options,
                              c->ranks ? c->ranks : launcher.world_size, c->memory_bytes, err,
                              out_search);
}

ap_status source_search(const command *c, ap_error *err, ap_search **out_search) {
  source s;
  *out_search = NULL;
  ap_status status = read_file(c, &s, err);
  if (status == AP_OK)
    status = search(c, &s, err, out_search);
  source_close(&s);
  return status;
}

static ap_status choose_strategy(command *c, const source *s, ap_error *err) {
  ap_search *found;
  ap_options *best;
  AP_TRY(search(c, s, err, &found));
  ap_status status = ap_search_best(found, err, &best);
  ap_search_destroy(found);
  AP_TRY(status);
  ap_options_destroy(c->options);
  c->options = best;
  return AP_OK;
}

ap_status source_open(command *c, ap_error *err, source *out_source) {
  source *s = out_source;
  AP_TRY(read_file(c, s, err));
  if (is_plan(s->name, &s->program)) {
    AP_TRY(ap_plan_decode(s->program.data, s->program.length, s->name, err, &s->plan));
    ap_text_release(&s->program);
    AP_TRY(resume_inherit_flags(c, s->plan, err));
    return apply_options(c, s, err);
  }
  AP_TRY(resume_inherit_flags(c, NULL, err));
  double start = ap_seconds_now();
  AP_TRY(c->chooses ? choose_strategy(c, s, err) : AP_OK);
  AP_TRY(ap_compile(s->program.data, s->program.length, s->name, c->options, err, &s->plan));
  s->compile_seconds = ap_seconds_now() - start;
  return AP_OK;
}

void source_close(source *s) {
  ap_text_release(&s->program);
  ap_plan_destroy(s->plan);
}
