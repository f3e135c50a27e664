/* Finds the strategies that train a program fastest on a described cluster. */
#ifndef AUTOPAR_SEARCH_H
#define AUTOPAR_SEARCH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "autopar/options.h"

AP_BEGIN_DECLS

typedef struct ap_search ap_search;

/* Searches for the program that ap_compile() would take. Whatever `options` sets stays fixed, and
 * its "cluster" says what the times are predicted for. `ranks` may be 0 if there is a mesh.
 * `memory_bytes` is that of a rank, or 0 for the cluster's. The same arguments give the same answer
 * in every process.
 *
 * Borrows its arguments. The caller owns `*out_search`, which has at least one candidate. If
 * nothing fits it is NULL, and `err` says what comes closest and how many ranks would do. */
AP_NODISCARD ap_status ap_search_strategies(const void *source, size_t size, const char *name,
                                            const ap_options *options, int64_t ranks,
                                            int64_t memory_bytes, ap_error *err,
                                            ap_search **out_search);

/* Reads an amount above 0 with a unit, such as "70GB" or "1.5 GiB". False for any other text. */
bool ap_parse_bytes(const char *text, int64_t *out_bytes);

/* Accepts NULL. */
void ap_search_destroy(ap_search *search);

/* The options that were given, with the fastest candidate's choices. The caller owns them. */
AP_NODISCARD ap_status ap_search_best(const ap_search *search, ap_error *err,
                                      ap_options **out_options);

/* What `autopar search` prints, with and without --json. The caller frees the text with free(). */
AP_NODISCARD ap_status ap_search_report(const ap_search *search, ap_error *err, char **out_json);
AP_NODISCARD ap_status ap_search_explain(const ap_search *search, ap_error *err, char **out_text);

AP_END_DECLS

#endif
