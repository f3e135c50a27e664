#include "runtime/device/c_compiler.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/host/machine.h"
#include "runtime/io/file.h"

/* Never -ffast-math: infinities and NaN must survive, and sums must keep their order. */
static const char *const flags[] = {
#if defined(__x86_64__)
    "-march=native",   "-mprefer-vector-width=512",
#elif defined(__aarch64__)
    "-mcpu=native",
#endif
    "-fopenmp-simd",   "-ffp-contract=off",
    "-fno-math-errno", "-fno-trapping-math",
    "-fwrapv",         "-fPIC",
    "-shared",
};

static const int64_t largest_output_bytes = INT64_C(1) << 30;

static bool is_program(const char *path) {
  struct stat info;
  return stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
}

ap_status ap_c_compiler_find(ap_error *err, ap_path *out_compiler) {
  const char *name = getenv("AUTOPAR_CC"), *folders = getenv("PATH");
  name = name && *name ? name : "cc";
  folders = strchr(name, '/') ? "" : folders ? folders : "/usr/bin:/bin";
  while (folders) {
    size_t length = strcspn(folders, ":");
    snprintf(out_compiler->text, sizeof out_compiler->text, "%.*s%s%s", (int)length, folders,
             length ? "/" : "", name);
    if (is_program(out_compiler->text))
      return AP_OK;
    const char *colon = strchr(folders, ':');
    folders = colon ? colon + 1 : NULL;
  }
  return ap_fail(err, AP_UNAVAILABLE,
                 "kernels for the CPU need a C compiler, but '%s' was not found; install gcc or "
                 "clang, or set AUTOPAR_CC",
                 name);
}

void ap_c_compiler_describe(const ap_path *compiler, ap_text *text) {
  char real[PATH_MAX];
  struct stat info;
  if (realpath(compiler->text, real) && stat(real, &info) == 0)
    ap_text_printf(text, "%s %jd %jd\n", real, (intmax_t)info.st_size, (intmax_t)info.st_mtime);
  for (int i = 0; i < AP_COUNT(flags); i++)
    ap_text_printf(text, "%s\n", flags[i]);
  ap_machine_describe_processor(text);
}

typedef struct files {
  char source[sizeof(ap_path) + 16], library[sizeof(ap_path) + 16], log[sizeof(ap_path) + 16];
} files;

/* Returns an errno. */
static int spawn(const ap_path *compiler, const files *f, bool optimize, pid_t *out_child) {
  const char *words[AP_COUNT(flags) + 7] = {
      compiler->text, optimize ? "-O3" : "-O0", "-o", f->library, f->source, "-lm"};
  memcpy(words + 6, flags, sizeof flags);
  posix_spawn_file_actions_t actions;
  int error = posix_spawn_file_actions_init(&actions);
  if (error)
    return error;
  if (posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0) ||
      posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, f->log, O_WRONLY | O_CREAT, 0600) ||
      posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO))
    error = ENOMEM;
  else
    error = posix_spawn(out_child, compiler->text, &actions, NULL, (char *const *)words, environ);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

static ap_status build_in(const ap_path *folder, const ap_path *compiler, const ap_text *source,
                          bool optimize, ap_error *err, ap_text *out_library) {
  files f;
  snprintf(f.source, sizeof f.source, "%s/kernels.c", folder->text);
  snprintf(f.library, sizeof f.library, "%s/kernels.so", folder->text);
  snprintf(f.log, sizeof f.log, "%s/log", folder->text);
  ap_file_writer writer;
  AP_TRY(ap_file_begin(f.source, err, &writer));
  ap_file_append(&writer, source->data, source->length);
  AP_TRY(ap_file_commit(&writer, false, err));

  pid_t child = 0;
  int error = spawn(compiler, &f, optimize, &child), outcome = 0;
  if (error)
    return ap_fail(err, AP_UNAVAILABLE, "cannot start the C compiler %s: %s", compiler->text,
                   strerror(error));
  while (waitpid(child, &outcome, 0) < 0 && errno == EINTR)
    continue;
  if (outcome == 0 && ap_file_read(f.library, largest_output_bytes, err, out_library) == AP_OK)
    return AP_OK;
  ap_text log;
  AP_TRY(ap_file_read(f.log, largest_output_bytes, err, &log));
  ap_error_set(err, "the C compiler %s could not build the kernels%s%.1200s", compiler->text,
               log.length ? ":\n" : "", log.data);
  ap_text_release(&log);
  return AP_FAILED;
}

ap_status ap_c_compiler_build(const ap_path *compiler, const ap_kernel_cache *cache,
                              const ap_text *source, bool optimize, ap_error *err,
                              ap_text *out_library) {
  *out_library = (ap_text){0};
  ap_path folder;
  AP_TRY(ap_kernel_cache_make_workspace(cache, err, &folder));
  ap_status status = build_in(&folder, compiler, source, optimize, err, out_library);
  ap_kernel_cache_remove_workspace(folder.text);
  return status;
}
