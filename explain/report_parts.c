#include "explain/report_parts.h"

#include "runtime/io/ties.h"

/* The values of a flag that repeats are stored with spaces between. A name in a rule of --shard may
 * have spaces too, but the dims after its '=' have none. */
static size_t first_value_length(const char *name, const char *values) {
  bool is_rule = strcmp(name, "shard") == 0;
  if (!is_rule && strcmp(name, "recompute") != 0)
    return strlen(values);
  size_t glob = is_rule ? strcspn(values, "=") : 0;
  return glob + strcspn(values + glob, " ");
}

json_t *ap_describe_strategy(const ap_plan *plan) {
  json_t *words = json_array();
  for (const ap_setting *s = plan->settings; words && s < plan->settings + plan->num_settings; s++)
    for (const char *value = s->value; *value && !ap_tied_argument(s); value += *value == ' ') {
      int length = (int)first_value_length(s->name, value);
      json_t *word = strcmp(value, "true") == 0 ? json_sprintf("--%s", s->name)
                                                : json_sprintf("--%s=%.*s", s->name, length, value);
      /* A file's name need not be UTF-8. */
      if (json_array_append_new(words, word ? word : json_sprintf("--%s=?", s->name))) {
        json_decref(words);
        return NULL;
      }
      value += length;
    }
  return words;
}

json_t *ap_describe_prediction(const ap_prediction *p) {
  return json_pack("{sfsfsfsfsb}", "step_seconds", p->step_seconds, "exposed_communication_seconds",
                   p->exposed_seconds, "bubble_seconds", p->bubble_seconds, "mfu", p->mfu, "fits",
                   p->fits);
}
