/* UTF-8, as far as names and messages need it. Independent of the locale. */
#ifndef AP_BASE_UNICODE_H
#define AP_BASE_UNICODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The length of the character that `size` bytes start with, or 0 if they do not start as UTF-8. */
size_t ap_utf8_next(const char *bytes, size_t size, uint32_t *out_code);
bool ap_utf8_is_valid(const char *bytes, size_t size);

/* Whether a terminal or a page would only show the character, and not obey it. */
bool ap_is_printable(uint32_t code);

/* Puts '?' for each byte that is not part of a printable character or among those of `kept`. Names
 * come from other people's files, and must not steer a terminal. Returns `text`. */
char *ap_make_printable(char *text, size_t length, const char *kept);

#endif
