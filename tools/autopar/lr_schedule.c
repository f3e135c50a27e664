#include "tools/autopar/lr_schedule.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"

static void skip_spaces(char **rest) { *rest += strspn(*rest, " \t\r\n"); }

static bool take_word(char **rest, const char *word) {
  skip_spaces(rest);
  bool found = strncmp(*rest, word, strlen(word)) == 0;
  *rest += found ? strlen(word) : 0;
  skip_spaces(rest);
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
  if (take_word(rest, "warmup"))
    return take_word(rest, "=") && take_count(rest, &s->warmup_steps);
  if (take_word(rest, "min"))
    return take_word(rest, "=") && take_part(rest, &s->floor);
  s->decays = take_word(rest, "cosine");
  return s->decays &&
         (!take_word(rest, "=") || (take_count(rest, &s->total_steps) && s->total_steps > 0));
}

static ap_status refuse_item(const char *item, ap_error *err) {
  static const char *const words[] = {"constant", "warmup", "cosine", "min"};
  char word[64];
  snprintf(word, sizeof word, "%.*s", (int)strcspn(item, "=, "), item);
  ap_nearest nearest = {.wanted = word};
  for (int i = 0; i < AP_COUNT(words); i++)
    ap_nearest_offer(&nearest, words[i]);
  ap_error_set(err, "expected constant, or any of warmup=STEPS, cosine[=STEPS] and min=PART (0 to "
                    "1) joined by commas");
  if (nearest.best && strcmp(nearest.best, word) != 0)
    ap_nearest_suggest(&nearest, err);
  return AP_BAD_OPTION;
}

ap_status lr_schedule_parse(const char *text, ap_error *err, lr_schedule *out_schedule) {
  lr_schedule *s = out_schedule;
  *s = (lr_schedule){0};
  char *rest = (char *)text;
  if (take_word(&rest, "constant"))
    return *rest ? refuse_item(text, err) : AP_OK;
  const char *item;
  do {
    item = rest;
    if (!take_item(&rest, s))
      return refuse_item(item, err);
  } while (take_word(&rest, ","));
  if (*rest)
    return refuse_item(item, err);
  if (s->floor > 0 && !s->decays)
    return ap_fail(err, AP_BAD_OPTION, "expected cosine with min, which is where the decay ends");
  if (s->total_steps > 0 && s->total_steps <= s->warmup_steps)
    return ap_fail(err, AP_BAD_OPTION,
                   "expected more steps for cosine than for warmup, since it counts those too");
  return AP_OK;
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
