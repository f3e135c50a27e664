/* A command line, with a word on each line. What is accepted must be in range, and each option's
 * canonical spelling must mean itself. */
#include <string.h>

#include "base/text.h"
#include "passes/options.h"
#include "tests/fuzz/target.h"
#include "tools/autopar/command.h"

enum { MOST_WORDS = 64 };

static void set_again(const char *name, const char *value) {
  ap_error err;
  ap_options *first, *second;
  HOLDS(ap_options_create(&err, &first) == AP_OK && ap_options_create(&err, &second) == AP_OK);
  HOLDS(ap_options_set(first, name, value, &err) == AP_OK);
  HOLDS(ap_options_set(second, name, ap_options_get(first, name), &err) == AP_OK);
  HOLDS(strcmp(ap_options_get(first, name), ap_options_get(second, name)) == 0);
  ap_options_destroy(first);
  ap_options_destroy(second);
}

static void check_accepted(const command *c) {
  HOLDS(c->steps >= 1 && c->rank >= AP_ALL_RANKS && c->timeout_seconds >= 0);
  const int64_t moments[] = {0, c->steps / 2, c->steps - 1};
  for (int i = 0; i < AP_COUNT(moments); i++) {
    double factor = lr_schedule_factor(&c->lr_schedule, moments[i], c->steps);
    HOLDS(factor >= 0 && factor <= 1);
  }
  for (int64_t i = 0; i < c->options->given.count; i++)
    set_again(c->options->given.items[i].name, c->options->given.items[i].value);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  ap_text line = {0};
  ap_text_append(&line, data, size);
  char *words[MOST_WORDS + 1] = {strdup("autopar")};
  int count = 1;
  for (char *rest = line.data; rest && *rest && count < MOST_WORDS;)
    words[count++] = strdup(strsep(&rest, "\n"));

  ap_error err = {""};
  command c;
  ap_status status = command_parse(count, words, &err, &c);
  HOLDS(status == AP_OK || (status == AP_BAD_OPTION && *err.message));
  if (status == AP_OK)
    check_accepted(&c);
  ap_options_destroy(c.options);
  for (int i = 0; i < count; i++)
    free(words[i]);
  ap_text_release(&line);
  return 0;
}
