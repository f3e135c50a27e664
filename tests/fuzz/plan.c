/* A plan file, as it is and with its size and checksum put right, so that changes reach the
 * checker. What is accepted goes on to the forecast and to `explain`, and must be stored unchanged.
 */
#include <string.h>

#include "autopar/runtime.h"
#include "base/hash.h"
#include "explain/explanation.h"
#include "runtime/plan/fields.h"
#include "runtime/plan/format.h"
#include "tests/fuzz/target.h"

enum { SIZE_AT = 16, HEADER_BYTES = 24, CHECKSUM_BYTES = 16, MOST_LISTED_RANKS = 64 };

static void seal(char *bytes, size_t size) {
  ap_word_store(bytes + SIZE_AT, size);
  ap_digest digest = ap_digest_of(bytes, size - CHECKSUM_BYTES);
  ap_word_store(bytes + size - CHECKSUM_BYTES, digest.low);
  ap_word_store(bytes + size - CHECKSUM_BYTES + AP_WORD_BYTES, digest.high);
}

static void explain(const ap_plan *plan) {
  int64_t rank = plan->world_size <= MOST_LISTED_RANKS ? AP_ALL_RANKS : plan->world_size - 1;
  ap_error err;
  char *report;
  if (ap_plan_report(plan, rank, 0, &err, &report) == AP_OK)
    free(report);
  explanation found;
  if (explain_plan(plan, "a.plan", rank, &err, &found) == AP_OK) {
    FILE *nowhere = fopen("/dev/null", "w");
    HOLDS(nowhere);
    explanation_print(&found, nowhere);
    fclose(nowhere);
    HOLDS(explanation_write_html(&found, "/dev/null", &err) == AP_OK);
  }
  ap_arena_release(&found.arena);
}

static void store_twice(const ap_plan *plan) {
  ap_error err;
  ap_plan *again;
  ap_text first = {0}, second = {0};
  HOLDS(ap_plan_encode(plan, &first, &err) == AP_OK);
  HOLDS(ap_plan_decode(first.data, first.length, "a.plan", &err, &again) == AP_OK);
  HOLDS(ap_plan_encode(again, &second, &err) == AP_OK);
  HOLDS(first.length == second.length && memcmp(first.data, second.data, first.length) == 0);
  ap_plan_destroy(again);
  ap_text_release(&first);
  ap_text_release(&second);
}

static bool try_plan(const void *bytes, size_t size) {
  ap_error err;
  ap_plan *plan;
  if (ap_plan_decode(bytes, size, "a.plan", &err, &plan) != AP_OK) {
    HOLDS(!plan && strstr(err.message, "a.plan: "));
    return false;
  }
  ap_tensor_info info;
  for (int64_t i = 0; ap_plan_tensor(plan, i, &info); i++)
    HOLDS(info.bytes >= 0 && info.rank <= AP_MAX_DIMS);
  explain(plan);
  store_twice(plan);
  ap_plan_destroy(plan);
  return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (try_plan(data, size) || size < HEADER_BYTES + CHECKSUM_BYTES)
    return 0;
  char *sealed = malloc(size);
  HOLDS(sealed);
  memcpy(sealed, data, size);
  seal(sealed, size);
  try_plan(sealed, size);
  free(sealed);
  return 0;
}
