#include "runtime/io/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime/host/machine.h"
#include "runtime/io/reader.h"

ap_status ap_file_read(const char *path, int64_t limit_bytes, ap_error *err, ap_text *out_text) {
  ap_reader reader;
  *out_text = (ap_text){0};
  ap_status status = ap_reader_open(path, err, &reader);
  if (status == AP_OK)
    status = ap_reader_finish(&reader, limit_bytes, err, out_text);
  ap_reader_close(&reader);
  return status;
}

static int folder_length(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? (int)(slash + 1 - path) : 0;
}

static ap_path folder_of(const char *path) {
  ap_path folder;
  snprintf(folder.text, sizeof folder.text, "%.*s.", folder_length(path), path);
  return folder;
}

static ap_path link_to(int descriptor) {
  ap_path link;
  snprintf(link.text, sizeof link.text, "/proc/self/fd/%d", descriptor);
  return link;
}

/* The descriptor of this process that the link stands for, or -1. */
static int descriptor_of(const char *link) {
  char folder[PATH_MAX], descriptors[PATH_MAX];
  if (!realpath(folder_of(link).text, folder) || !realpath("/proc/self/fd", descriptors) ||
      strcmp(folder, descriptors) != 0)
    return -1;
  return (int)strtol(link + folder_length(link), NULL, 10);
}

/* Follows links to a file, which need not exist, or to a descriptor. */
static bool follow_links(const char *name, char path[PATH_MAX], int *out_descriptor) {
  enum { MOST_LINKS = 40 };
  *out_descriptor = -1;
  bool fits = snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
  for (int i = 0; fits && i < MOST_LINKS; i++) {
    char target[PATH_MAX];
    ssize_t length = readlink(path, target, sizeof target - 1);
    if (length < 0)
      return errno == EINVAL || errno == ENOENT;
    *out_descriptor = descriptor_of(path);
    if (*out_descriptor >= 0)
      return true;
    int kept = *target == '/' ? 0 : folder_length(path), room = PATH_MAX - kept;
    fits = snprintf(path + kept, (size_t)room, "%.*s", (int)length, target) < room;
  }
  errno = fits ? ELOOP : ENAMETOOLONG;
  return false;
}

/* A folder that is still to be made has no links, so only its spelling is tidied. */
static ap_path resolve(const char *path) {
  ap_path resolved;
  if (realpath(path, resolved.text))
    return resolved;
  int length = folder_length(path);
  const char *name = path + length;
  ap_path folder;
  snprintf(folder.text, sizeof folder.text, "%.*s", length > 1 ? length - 1 : 1,
           length ? path : ".");
  resolved = strcmp(folder.text, path) == 0 ? folder : resolve(folder.text);
  size_t end = strlen(resolved.text);
  char *slash = strrchr(resolved.text, '/');
  if (strcmp(name, "..") == 0 && slash)
    *slash = '\0';
  else if (*name && strcmp(name, ".") != 0)
    snprintf(resolved.text + end, sizeof resolved.text - end, "/%s", name);
  return resolved;
}

ap_path ap_file_target(const char *path) {
  enum { MOST_FOLDERS = 64 };
  ap_path followed;
  int descriptor, depth = 0;
  if (!follow_links(path, followed.text, &descriptor))
    snprintf(followed.text, sizeof followed.text, "%s", path);
  for (const char *at = followed.text; *at; at++)
    depth += *at == '/';
  return depth > MOST_FOLDERS ? followed : resolve(followed.text);
}

/* Beside the file, so that the rename stays on one file system. */
static bool name_temporary(ap_file_writer *writer) {
  uint64_t noise;
  if (getrandom(&noise, sizeof noise, 0) != sizeof noise)
    return false;
  snprintf(writer->temporary, sizeof writer->temporary, "%.*s.autopar-%016" PRIx64,
           folder_length(writer->path), writer->path, noise);
  return true;
}

/* A file with no name goes with the process, however that ends. */
static int open_temporary(ap_file_writer *writer, mode_t mode) {
  int file = open(folder_of(writer->path).text, O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  if (file >= 0 && access(link_to(file).text, F_OK) == 0)
    return file;
  if (file >= 0)
    close(file);
  return name_temporary(writer)
             ? open(writer->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)
             : -1;
}

/* Replacing the file behind a descriptor would lose what else the process writes there. */
static int open_for(ap_file_writer *writer) {
  struct stat info;
  bool exists = stat(writer->name, &info) == 0;
  int descriptor;
  if (!follow_links(writer->name, writer->path, &descriptor))
    return -1;
  if (descriptor >= 0 || (exists && !S_ISREG(info.st_mode))) {
    *writer->path = '\0';
    return descriptor >= 0 ? fcntl(descriptor, F_DUPFD_CLOEXEC, 0)
                           : open(writer->name, O_WRONLY | O_CLOEXEC);
  }
  int file = open_temporary(writer, exists ? info.st_mode & 0777 : 0666);
  if (file >= 0 && exists)
    fchmod(file, info.st_mode & 0777);
  return file;
}

static ap_status fail_to_write(ap_file_writer *writer, int error, ap_error *err) {
  ap_file_abandon(writer);
  return ap_fail(err, AP_IO, "%s: cannot write it: %s", writer->name, strerror(error));
}

static ap_status start_stream(ap_file_writer *writer, int file, ap_error *err) {
  writer->stream = file < 0 ? NULL : fdopen(file, "wb");
  if (writer->stream)
    return AP_OK;
  int error = errno;
  if (file >= 0)
    close(file);
  return fail_to_write(writer, error, err);
}

ap_status ap_file_begin(const char *path, ap_error *err, ap_file_writer *out_writer) {
  *out_writer = (ap_file_writer){.name = path};
  errno = ENOENT;
  return start_stream(out_writer, *path ? open_for(out_writer) : -1, err);
}

ap_status ap_file_create(const char *path, ap_error *err, ap_file_writer *out_writer) {
  *out_writer = (ap_file_writer){.name = path};
  int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file >= 0)
    snprintf(out_writer->temporary, sizeof out_writer->temporary, "%s", path);
  return start_stream(out_writer, file, err);
}

static void note_failure(ap_file_writer *writer, bool failed) {
  if (failed && !writer->error)
    writer->error = errno ? errno : EIO;
}

void ap_file_append(ap_file_writer *writer, const void *bytes, size_t size) {
  if (size > 0 && !writer->error)
    note_failure(writer, fwrite(bytes, 1, size, writer->stream) != size);
}

/* A folder that we may not read, or one on a file system that has no such call, is left as it is.
 */
static bool sync_folder(const char *path) {
  int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0)
    return errno == EACCES;
  int error = fsync(folder) == 0 ? 0 : errno;
  close(folder);
  errno = error;
  return error == 0 || error == EINVAL || error == ENOTSUP;
}

bool ap_file_lock(int descriptor, int kind, double patience_seconds) {
  enum { RETRY_NANOSECONDS = 5000000 };
  double end = ap_seconds_now() + patience_seconds;
  while (flock(descriptor, kind | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (ap_seconds_now() >= end)
      return false;
    nanosleep(&(struct timespec){.tv_nsec = RETRY_NANOSECONDS}, NULL);
  }
  return true;
}

ap_status ap_folder_sync(const char *folder, ap_error *err) {
  return sync_folder(folder)
             ? AP_OK
             : ap_fail(err, AP_IO, "%s: cannot write it: %s", folder, strerror(errno));
}

ap_status ap_folder_make(const char *folder, unsigned mode, ap_error *err) {
  ap_path path;
  snprintf(path.text, sizeof path.text, "%s/", folder);
  for (char *slash = strchr(path.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    struct stat info;
    if (stat(path.text, &info) != 0 && ((mkdir(path.text, mode) != 0 && errno != EEXIST) ||
                                        !sync_folder(folder_of(path.text).text)))
      return ap_fail(err, AP_IO, "%s: cannot make the folder: %s", folder, strerror(errno));
    *slash = '/';
  }
  return AP_OK;
}

ap_status ap_file_commit(ap_file_writer *writer, bool durable, ap_error *err) {
  int file = fileno(writer->stream);
  note_failure(writer, fflush(writer->stream) != 0);
  if (durable && (*writer->path || *writer->temporary) && !writer->error)
    note_failure(writer, fsync(file) != 0);
  if (*writer->path && !*writer->temporary && !writer->error)
    note_failure(writer, !name_temporary(writer) || linkat(AT_FDCWD, link_to(file).text, AT_FDCWD,
                                                           writer->temporary, AT_SYMLINK_FOLLOW));
  note_failure(writer, fclose(writer->stream) != 0);
  writer->stream = NULL;
  if (*writer->path && !writer->error)
    note_failure(writer, rename(writer->temporary, writer->path) != 0 ||
                             (durable && !sync_folder(folder_of(writer->path).text)));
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
