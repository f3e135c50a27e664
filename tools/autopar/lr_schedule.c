#include "tools/autopar/lr_schedule.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

static bool take_word(char **rest, const char *word) {
  bool found = strncmp(*rest, word, strlen(word)) == 0;
  *rest += found ? strlen(word) : 0;
  return found;
}

static bool take_count(char **rest, int64_t *out_count) {
  bool has_digit = isdigit((unsigned char)**rest);
  errno = 0;
  *out_count = strtoll(*rest, rest, 10);
  return has_digit && !errno;
}

static bool take_part(char **rest, double *out_part) {
  const char *start = *rest;
  *out_part = strtod(start, rest);
  return *rest != start && *out_part >= 0 && *out_part <= 1;
}

static bool take_item(char **rest, lr_schedule *s) {
  if (take_word(rest, "warmup="))
    return take_count(rest, &s->warmup_steps);
  if (take_word(rest, "min="))
    return take_part(rest, &s->floor);
  s->decays = take_word(rest, "cosine");
  return s->decays &&
         (!take_word(rest, "=") || (take_count(rest, &s->total_steps) && s->total_steps > 0));
}

const char *lr_schedule_parse(const char *text, lr_schedule *out_schedule) {
  lr_schedule *s = out_schedule;
  *s = (lr_schedule){0};
  if (strcmp(text, "constant") == 0)
    return NULL;
  char *rest = (char *)text;
  bool understood;
  do
    understood = take_item(&rest, s);
  while (understood && take_word(&rest, ","));
  if (!understood || *rest)
    return "constant, or any of warmup=STEPS, cosine[=STEPS] and min=PART (0 to 1) joined by "
           "commas";
  if (s->floor > 0 && !s->decays)
    return "cosine with min, which is where the decay ends";
  if (s->total_steps > 0 && s->total_steps <= s->warmup_steps)
    return "more steps for cosine than for warmup, since it counts those too";
  return NULL;
}

ap_phrase lr_schedule_phrase(const lr_schedule *s) {
  char items[128] = {0}, *end = items;
  if (s->warmup_steps > 0)
    end += sprintf(end, ",warmup=%" PRId64, s->warmup_steps);
  if (s->decays)
    end += sprintf(end, ",cosine");
  if (s->total_steps > 0)
    end += sprintf(end, "=%" PRId64, s->total_steps);
  if (s->floor > 0)
    sprintf(end, ",min=%.9g", s->floor);
  ap_phrase phrase;
  snprintf(phrase.text, sizeof phrase.text, "%s", items + 1);
  return phrase;
}

double lr_schedule_factor(const lr_schedule *s, int64_t done, int64_t run_steps) {
  if (done < s->warmup_steps)
    return (double)done / (double)s->warmup_steps;
  if (!s->decays)
    return 1;
  int64_t length = ap_max((s->total_steps ? s->total_steps : run_steps) - s->warmup_steps, 1);
  double progress = fmin((double)(done - s->warmup_steps) / (double)length, 1);
  return s->floor + (1 - s->floor) * 0.5 * (1 + cos(M_PI * progress));
}
