/* Suggestions for a misspelt name, by edit distance. */
#include <ctype.h>
#include <string.h>

#include "base/checked.h"
#include "base/text.h"

enum { LONGEST_COMPARED_NAME = 255 };

static bool same(char a, char b) { return tolower((unsigned char)a) == tolower((unsigned char)b); }

/* Case is free, as is what a glob's * and ? stand for. Two swapped letters are one edit. */
static size_t edit_distance(const ap_nearest *nearest, size_t length, const char *name) {
  const char *wanted = nearest->wanted;
  int64_t rows[3][LONGEST_COMPARED_NAME + 1];
  rows[0][0] = 0;
  for (size_t j = 1; j <= length; j++)
    rows[0][j] = rows[0][j - 1] + !(nearest->is_glob && wanted[j - 1] == '*');
  size_t i = 0;
  for (; name[i]; i++) {
    const int64_t *older = rows[(i + 2) % 3], *old = rows[i % 3];
    int64_t *row = rows[(i + 1) % 3];
    row[0] = old[0] + 1;
    for (size_t j = 1; j <= length; j++) {
      char letter = wanted[j - 1];
      bool is_star = nearest->is_glob && letter == '*';
      bool fits = same(letter, name[i]) || (nearest->is_glob && letter == '?');
      row[j] = ap_min(old[j - 1] + !fits, ap_min(old[j], row[j - 1]) + !is_star);
      if (i > 0 && j > 1 && same(letter, name[i - 1]) && same(wanted[j - 2], name[i]))
        row[j] = ap_min(row[j], older[j - 2] + 1);
    }
  }
  return (size_t)rows[i % 3][length];
}

/* As "module.fc.weight" is to "fc.weight", or "ap.gelu" to "gelu". */
static bool is_prefixed(const char *longer, const char *shorter) {
  int64_t extra = (int64_t)strlen(longer) - (int64_t)strlen(shorter);
  return extra > 0 && longer[extra - 1] == '.' && strcmp(longer + extra, shorter) == 0;
}

void ap_nearest_offer(ap_nearest *nearest, const char *name) {
  size_t length = strlen(nearest->wanted);
  if (length > LONGEST_COMPARED_NAME || strlen(name) > LONGEST_COMPARED_NAME)
    return;
  size_t distance = is_prefixed(name, nearest->wanted) || is_prefixed(nearest->wanted, name)
                        ? 0
                        : edit_distance(nearest, length, name);
  if (distance <= 1 + length / 3 && (!nearest->best || distance < nearest->distance)) {
    nearest->best = name;
    nearest->distance = distance;
  }
}

void ap_nearest_suggest(const ap_nearest *nearest, ap_error *err) {
  if (!nearest->best)
    return;
  ap_error cause = *err;
  ap_error_set(err, "%s; did you mean '%s'?", cause.message, nearest->best);
}
