#include "tools/autopar/source.h"

#include <stdlib.h>
#include <string.h>

#include "autopar/compiler.h"
#include "passes/driver/source.h"
#include "passes/options.h"
#include "runtime/host/machine.h"
#include "runtime/plan/format.h"
#include "runtime/plan/query.h"
#include "tools/autopar/resume.h"
#include "tools/bytecode_trial.h"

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

/* The learning rate is an input of a step. Every other option is part of the plan. */
static ap_status apply_options(const command *c, source *s, ap_error *err) {
  const ap_option_info *option;
  for (int i = 0; (option = ap_option_info_at(i)); i++) {
    const char *given = ap_options_get(c->options, option->name);
    const char *compiled = value_in(s->plan, option->name);
    if (given && strcmp(option->name, "lr") == 0)
      s->plan->learning_rate = strtod(given, NULL);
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

ap_status source_open(command *c, ap_error *err, source *out_source) {
  source *s = out_source;
  *s = (source){.name = strcmp(c->source, "-") == 0 ? "<stdin>" : c->source};
  AP_TRY(ap_read_source(c->source, err, &s->program));
  if (is_plan(s->name, &s->program)) {
    AP_TRY(ap_plan_decode(s->program.data, s->program.length, s->name, err, &s->plan));
    ap_text_release(&s->program);
    AP_TRY(resume_inherit_flags(c, s->plan, err));
    return apply_options(c, s, err);
  }
  AP_TRY(resume_inherit_flags(c, NULL, err));
  AP_TRY(try_bytecode(&s->program, s->name, err));
  double start = ap_seconds_now();
  AP_TRY(ap_compile(s->program.data, s->program.length, s->name, c->options, err, &s->plan));
  s->compile_seconds = ap_seconds_now() - start;
  return AP_OK;
}

void source_close(source *s) {
  ap_text_release(&s->program);
  ap_plan_destroy(s->plan);
}
