/* Reads a file or a stream as far as its start says is needed, so that an endless one ends. */
#ifndef AP_RUNTIME_IO_READER_H
#define AP_RUNTIME_IO_READER_H

#include "base/text.h"

typedef struct ap_reader {
  const char *name; /* for messages */
  int descriptor;
  int64_t file_bytes; /* -1 for a stream */
  ap_text bytes;      /* all that has been read */
} ap_reader;

/* Opens the file, or standard input for "-". Borrows `path`. Whether or not it fails, the caller
 * ends with ap_reader_close(). All messages name the file. */
AP_NODISCARD ap_status ap_reader_open(const char *path, ap_error *err, ap_reader *out_reader);

/* Reads until it has `size` bytes in all, or the file ends. `bytes.data` is then not NULL. */
AP_NODISCARD ap_status ap_reader_fill(ap_reader *reader, int64_t size, ap_error *err);

/* Reads to the end, and hands over the bytes, which the caller frees with ap_text_release(). */
AP_NODISCARD ap_status ap_reader_finish(ap_reader *reader, int64_t limit_bytes, ap_error *err,
                                        ap_text *out_bytes);

void ap_reader_close(ap_reader *reader);

#endif
