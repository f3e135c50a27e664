/* Whole files: read within a limit, and replaced all at once or not at all. */
#ifndef AP_RUNTIME_IO_FILE_H
#define AP_RUNTIME_IO_FILE_H

#include <limits.h>
#include <stdio.h>

#include "base/layout.h"
#include "base/text.h"

typedef struct ap_path {
  char text[PATH_MAX + sizeof(ap_phrase)]; /* so that one cut short is too long to open */
} ap_path;

/* Reads the file, or standard input for "-". On success `out_text->data` is never NULL, and the
 * caller frees it with ap_text_release(). Messages name the file. */
AP_NODISCARD ap_status ap_file_read(const char *path, int64_t limit_bytes, ap_error *err,
                                    ap_text *out_text);

/* A file being written. It has no name or, where the file system needs one, a temporary one. A
 * device, a pipe or a descriptor such as /dev/stdout is written directly. */
typedef struct ap_file_writer {
  FILE *stream;
  const char *name;
  char path[PATH_MAX];           /* what a commit replaces; empty if it replaces nothing */
  char temporary[PATH_MAX + 32]; /* what a failure removes; may be empty */
  int error;                     /* the errno of the first failure */
} ap_file_writer;

/* The absolute path, free of links, that a write to `path` would give its file. */
ap_path ap_file_target(const char *path);

/* A link keeps pointing at the file, and the file keeps its permissions. Borrows `path`. On success
 * the caller ends with ap_file_commit() or ap_file_abandon(). */
AP_NODISCARD ap_status ap_file_begin(const char *path, ap_error *err, ap_file_writer *out_writer);
/* As ap_file_begin(), for a new file that has its name from the start. */
AP_NODISCARD ap_status ap_file_create(const char *path, ap_error *err, ap_file_writer *out_writer);
/* A failure shows in ap_file_commit(). */
void ap_file_append(ap_file_writer *writer, const void *bytes, size_t size);
/* `durable` puts the bytes on the disk before they take the name, and then the name. */
AP_NODISCARD ap_status ap_file_commit(ap_file_writer *writer, bool durable, ap_error *err);
void ap_file_abandon(ap_file_writer *writer);

/* Begins, appends and commits durably. */
AP_NODISCARD ap_status ap_file_write(const char *path, const void *bytes, size_t size,
                                     ap_error *err);

/* Waits for flock()'s lock of that kind. False only if another still holds it: a file system
 * without locks grants them all. */
bool ap_file_lock(int descriptor, int kind, double patience_seconds);

/* Makes the folder and its parents durably, where they are missing. */
AP_NODISCARD ap_status ap_folder_make(const char *folder, unsigned mode, ap_error *err);
/* Puts the names in a folder on the disk. */
AP_NODISCARD ap_status ap_folder_sync(const char *folder, ap_error *err);

#endif
