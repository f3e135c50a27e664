#include "tools/autopar/clashes.h"

#include <string.h>
#include <sys/stat.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/io/reader.h"

typedef struct written {
  const char *flag, *path;
} written;

enum { MOST_WRITTEN = 3 };

/* Some of the paths may be NULL. */
static void list_written(const command *c, written list[MOST_WRITTEN]) {
  bool runs = c->verb == VERB_RUN;
  list[0] = runs                      ? (written){"--output", c->output}
            : c->verb != VERB_EXPLAIN ? (written){"-o", c->plan_path}
                                      : (written){"--html", c->html};
  list[1] = (written){"--report", runs ? c->report : NULL};
  list[2] = (written){"--trace", runs ? c->trace : NULL};
}

bool is_same_file(const char *one, const char *other) {
  struct stat a, b;
  return one && other && stat(one, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

static bool is_regular(const char *path) {
  struct stat info;
  return path && stat(path, &info) == 0 && S_ISREG(info.st_mode);
}

/* A device such as /dev/null may take both. */
static bool would_clash(const char *one, const char *other) {
  struct stat info;
  if (!one || !other)
    return false;
  if (strcmp(one, "/dev/stdout") == 0 && strcmp(one, other) == 0)
    return true;
  return stat(one, &info) == 0 ? S_ISREG(info.st_mode) && is_same_file(one, other)
                               : strcmp(ap_file_target(one).text, ap_file_target(other).text) == 0;
}

static bool replaces(const char *path, const char *read) {
  return is_regular(path) && is_same_file(path, strcmp(read, "-") == 0 ? "/dev/stdin" : read);
}

/* A safetensors file starts with its header's length in eight bytes, and then a brace. */
static bool holds_tensors(const char *path) {
  enum { START_BYTES = 9 };
  if (!is_regular(path))
    return false;
  ap_reader reader;
  ap_error ignored;
  bool holds = ap_reader_open(path, &ignored, &reader) == AP_OK &&
               ap_reader_fill(&reader, START_BYTES, &ignored) == AP_OK &&
               reader.bytes.length == START_BYTES &&
               memcmp(reader.bytes.data + 4, "\0\0\0\0{", 5) == 0;
  ap_reader_close(&reader);
  return holds;
}

/* What the file is to the user, if it must stay. */
static const char *victim_of(const command *c, const char *path) {
  if (ap_is_checkpoint_file(ap_file_target(path).text))
    return "a file of a checkpoint";
  if (c->source && replaces(path, c->source))
    return "the program";
  const char *cluster = ap_options_get(c->options, "cluster");
  if (c->verb != VERB_PROBE && cluster && replaces(path, cluster))
    return "the cluster's file";
  if (c->verb == VERB_RUN && path == c->output)
    return NULL;
  for (int i = 0; i < c->num_inputs; i++)
    if (replaces(path, c->inputs[i]))
      return "the input";
  return strcmp(path, "/dev/stdout") != 0 && holds_tensors(path) ? "a file of tensors" : NULL;
}

static ap_status refuse(written file, const char *victim, ap_error *err) {
  return ap_fail(err, AP_BAD_OPTION, "%s %.500s would replace %s", file.flag, file.path, victim);
}

ap_status clashes_check_flags(const command *c, ap_error *err) {
  if (c->verb == VERB_RUN && c->json && would_clash("/dev/stdout", c->output))
    return ap_fail(err, AP_BAD_OPTION, "--json and --output both need standard output");
  written list[MOST_WRITTEN];
  list_written(c, list);
  for (int i = 0; i < MOST_WRITTEN; i++) {
    for (int j = 0; j < i; j++)
      if (would_clash(list[i].path, list[j].path))
        return ap_fail(err, AP_BAD_OPTION, "%s and %s name one file, %.500s", list[j].flag,
                       list[i].flag, list[i].path);
    const char *victim = list[i].path ? victim_of(c, list[i].path) : NULL;
    if (victim)
      return refuse(list[i], victim, err);
  }
  return AP_OK;
}

static ap_status check_dropped(const char *output, const ap_tensor_file *file, const outputs *out,
                               ap_error *err) {
  for (const char *name = NULL; (name = ap_tensor_file_next(file, name));)
    if (!ap_map_find(&out->names, name, strlen(name)))
      return ap_fail(err, AP_BAD_OPTION,
                     "--output %.500s would replace the input and drop its tensor '%.200s'; write "
                     "to another file",
                     output, name);
  return AP_OK;
}

ap_status clashes_check_inputs(const command *c, const input_files *read, const outputs *out,
                               ap_error *err) {
  written list[MOST_WRITTEN];
  list_written(c, list);
  for (int i = 0; i < MOST_WRITTEN; i++)
    for (int64_t j = 0; j < read->indexes.count; j++)
      if (replaces(list[i].path, read->indexes.items[j]))
        return refuse(list[i], "the input's index", err);
  for (int64_t i = 0; c->output && i < read->files.count; i++)
    if (ap_tensor_file_is_at(read->files.items[i], c->output))
      AP_TRY(check_dropped(c->output, read->files.items[i], out, err));
  return AP_OK;
}
