#include "explain/phrases.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

ap_phrase phrase(const char *format, ...) {
  ap_phrase made;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(made.text, sizeof made.text, format, arguments);
  va_end(arguments);
  return made;
}

ap_phrase amount_phrase(double amount, const char *unit) {
  static const char *const prefixes[] = {"", "k", "M", "G", "T", "P", "E"};
  int power = 0;
  for (; amount >= 999.95 && power < AP_COUNT(prefixes) - 1; power++)
    amount /= 1000;
  int decimals = power == 0 ? 0 : amount < 9.995 ? 2 : 1;
  return phrase("%.*f %s%s", decimals, amount, prefixes[power], unit);
}

ap_phrase ranks_phrase(const rank_list *ranks) {
  enum { ENOUGH_CHARACTERS = 18 };
  const int64_t *r = ranks->items;
  ap_phrase made = {""};
  for (int64_t i = 0, last; i < ranks->count; i = last + 1) {
    if (strlen(made.text) >= ENOUGH_CHARACTERS)
      return phrase("%s, ... (%" PRId64 ")", made.text, ranks->count);
    int64_t step = i + 1 < ranks->count ? r[i + 1] - r[i] : 1;
    for (last = i; last + 1 < ranks->count && r[last + 1] - r[last] == step;)
      last++;
    if (step > 1 && last < i + 3)
      last = i;
    made = phrase("%s%s%" PRId64, made.text, i ? ", " : "", r[i]);
    if (last > i)
      made = phrase("%s-%" PRId64, made.text, r[last]);
    if (last > i && step > 1)
      made = phrase("%s by %" PRId64, made.text, step);
  }
  return made;
}

ap_phrase line_phrase(const char *location) {
  const char *slash = strrchr(location, '/');
  ap_phrase made = phrase("%s", slash ? slash + 1 : location);
  char *column = strrchr(made.text, ':');
  if (column && column != strchr(made.text, ':'))
    *column = '\0';
  return made;
}

ap_phrase seconds_phrase(double seconds) {
  if (seconds >= 999.5)
    return phrase("%.0f s", seconds);
  return seconds >= 0.9995 || seconds == 0 ? phrase("%.3g s", seconds)
         : seconds >= 0.9995e-3            ? phrase("%.3g ms", seconds * 1e3)
                                           : phrase("%.3g us", seconds * 1e6);
}
