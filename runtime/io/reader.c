#include "runtime/io/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/checked.h"

ap_status ap_reader_open(const char *path, ap_error *err, ap_reader *out_reader) {
  bool is_stdin = strcmp(path, "-") == 0;
  int descriptor =
      is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
  *out_reader = (ap_reader){
      .name = is_stdin ? "standard input" : path, .descriptor = descriptor, .file_bytes = -1};
  if (descriptor < 0)
    return ap_fail(err, AP_IO, "%s: cannot open it: %s", out_reader->name, strerror(errno));
  struct stat info;
  if (fstat(descriptor, &info) == 0 && S_ISREG(info.st_mode) && lseek(descriptor, 0, SEEK_CUR) == 0)
    out_reader->file_bytes = info.st_size;
  return AP_OK;
}

ap_status ap_reader_fill(ap_reader *reader, int64_t size, ap_error *err) {
  ap_text *bytes = &reader->bytes;
  ap_text_puts(bytes, "");
  for (ssize_t got = 1; got != 0 && !bytes->failed && (int64_t)bytes->length < size;) {
    char chunk[1 << 16];
    got = read(reader->descriptor, chunk,
               (size_t)ap_min(sizeof chunk, size - (int64_t)bytes->length));
    if (got < 0 && errno != EINTR)
      return ap_fail(err, AP_IO, "%s: cannot read it: %s", reader->name, strerror(errno));
    ap_text_append(bytes, chunk, (size_t)ap_max(got, 0));
  }
  return bytes->failed ? ap_fail(err, AP_NO_MEMORY, "%s: out of memory", reader->name) : AP_OK;
}

ap_status ap_reader_finish(ap_reader *reader, int64_t limit_bytes, ap_error *err,
                           ap_text *out_bytes) {
  *out_bytes = (ap_text){0};
  if (reader->file_bytes <= limit_bytes)
    AP_TRY(ap_reader_fill(reader, limit_bytes + (limit_bytes < INT64_MAX), err));
  if (ap_max(reader->file_bytes, (int64_t)reader->bytes.length) > limit_bytes)
    return ap_fail(err, AP_INVALID, "%s: the file is over the limit of %" PRId64 " bytes",
                   reader->name, limit_bytes);
  *out_bytes = reader->bytes;
  reader->bytes = (ap_text){0};
  return AP_OK;
}

void ap_reader_close(ap_reader *reader) {
  if (reader->descriptor >= 0)
    close(reader->descriptor);
  reader->descriptor = -1;
  ap_text_release(&reader->bytes);
}
