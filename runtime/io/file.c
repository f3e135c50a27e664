#include "runtime/io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

static ap_status read_all(int file, int64_t limit_bytes, ap_error *err, ap_text *text) {
  struct stat info;
  bool too_large = fstat(file, &info) == 0 && S_ISREG(info.st_mode) && info.st_size > limit_bytes;
  while (!too_large) {
    char chunk[1 << 16];
    ssize_t got = read(file, chunk, sizeof chunk);
    if (got < 0 && errno == EINTR)
      continue;
    if (got < 0)
      return ap_fail(err, AP_IO, "cannot read it: %s", strerror(errno));
    ap_text_append(text, chunk, (size_t)got);
    if (text->failed)
      return ap_out_of_memory(err);
    if (got == 0)
      return AP_OK;
    too_large = (int64_t)text->length > limit_bytes;
  }
  return ap_fail(err, AP_INVALID, "the file is over the limit of %" PRId64 " bytes", limit_bytes);
}

ap_status ap_file_read(const char *path, int64_t limit_bytes, ap_error *err, ap_text *out_text) {
  *out_text = (ap_text){0};
  bool is_stdin = strcmp(path, "-") == 0;
  int file = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0)
    return ap_fail(err, AP_IO, "%s: cannot open it: %s", path, strerror(errno));
  ap_status status = read_all(file, limit_bytes, err, out_text);
  if (!is_stdin)
    close(file);
  if (status != AP_OK) {
    ap_text_release(out_text);
    ap_error_prefix(err, "%s", is_stdin ? "standard input" : path);
  }
  return status;
}

/* Beside the file, so that the rename stays on one file system. A link keeps pointing at the file,
 * and the file keeps its permissions. */
static int open_temporary(ap_file_writer *writer, const struct stat *existing) {
  if (!realpath(writer->name, writer->path) &&
      snprintf(writer->path, sizeof writer->path, "%s", writer->name) >= (int)sizeof writer->path) {
    errno = ENAMETOOLONG;
    return -1;
  }
  uint64_t noise;
  if (getrandom(&noise, sizeof noise, 0) != sizeof noise)
    return -1;
  const char *slash = strrchr(writer->path, '/');
  snprintf(writer->temporary, sizeof writer->temporary, "%.*s.autopar-%016" PRIx64,
           slash ? (int)(slash + 1 - writer->path) : 0, writer->path, noise);
  return open(writer->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
              existing ? existing->st_mode & 0777 : 0666);
}

static ap_status fail_to_write(ap_file_writer *writer, int error, ap_error *err) {
  ap_file_abandon(writer);
  return ap_fail(err, AP_IO, "%s: cannot write it: %s", writer->name, strerror(error));
}

ap_status ap_file_begin(const char *path, ap_error *err, ap_file_writer *out_writer) {
  *out_writer = (ap_file_writer){.name = path};
  struct stat info;
  bool exists = stat(path, &info) == 0;
  int file = exists && !S_ISREG(info.st_mode) ? open(path, O_WRONLY | O_CLOEXEC)
                                              : open_temporary(out_writer, exists ? &info : NULL);
  if (file < 0)
    return fail_to_write(out_writer, errno, err);
  out_writer->stream = fdopen(file, "wb");
  if (out_writer->stream)
    return AP_OK;
  close(file);
  return fail_to_write(out_writer, ENOMEM, err);
}

static void note_failure(ap_file_writer *writer, bool failed) {
  if (failed && !writer->error)
    writer->error = errno ? errno : EIO;
}

void ap_file_append(ap_file_writer *writer, const void *bytes, size_t size) {
  if (size > 0 && !writer->error)
    note_failure(writer, fwrite(bytes, 1, size, writer->stream) != size);
}

ap_status ap_file_commit(ap_file_writer *writer, bool durable, ap_error *err) {
  note_failure(writer, fflush(writer->stream) != 0);
  if (durable && *writer->temporary)
    note_failure(writer, fsync(fileno(writer->stream)) != 0);
  note_failure(writer, fclose(writer->stream) != 0);
  writer->stream = NULL;
  if (*writer->temporary && !writer->error)
    note_failure(writer, rename(writer->temporary, writer->path) != 0);
  return writer->error ? fail_to_write(writer, writer->error, err) : AP_OK;
}

void ap_file_abandon(ap_file_writer *writer) {
  if (writer->stream)
    fclose(writer->stream);
  writer->stream = NULL;
  if (*writer->temporary)
    unlink(writer->temporary);
}

ap_status ap_file_write(const char *path, const void *bytes, size_t size, ap_error *err) {
  ap_file_writer writer;
  AP_TRY(ap_file_begin(path, err, &writer));
  ap_file_append(&writer, bytes, size);
  return ap_file_commit(&writer, true, err);
}
