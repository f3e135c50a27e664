#include "tools/bytecode_sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ir/context.h"
#include "ir/mlir.h"
#include "passes/driver/source.h"
#include "passes/driver/text_limits.h"
#include "runtime/io/file.h"

/* Each limit is a base, and a part that grows with the file. */
enum { BASE_SECONDS = 3, BYTES_A_SECOND = 1 << 17, BASE_MEMORY = 1 << 29, MEMORY_A_BYTE = 256 };
enum { LARGEST_PRINTED_CONSTANT = 16 };

typedef struct verdict {
  ap_status status;
  ap_error error;
} verdict;

static void lower_limit(int resource, rlim_t most) {
  struct rlimit limit;
  if (getrlimit(resource, &limit) == 0 && most < limit.rlim_cur)
    setrlimit(resource, &(struct rlimit){most, most});
}

/* Its last words and its stack are of no use to the user. */
static void confine(size_t size) {
  static const int fatal_signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP};
  for (int i = 0; i < AP_COUNT(fatal_signals); i++)
    signal(fatal_signals[i], SIG_DFL);
  int nowhere = open("/dev/null", O_WRONLY);
  if (nowhere >= 0)
    dup2(nowhere, STDERR_FILENO);
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_CPU, BASE_SECONDS + size / BYTES_A_SECOND);
  ap_error ignored;
  ap_text pages;
  if (ap_file_read("/proc/self/statm", BUFSIZ, &ignored, &pages) == AP_OK)
    lower_limit(RLIMIT_AS, strtoull(pages.data, NULL, 10) * (rlim_t)getpagesize() + BASE_MEMORY +
                               size * MEMORY_A_BYTE);
  ap_text_release(&pages);
}

/* Printing visits all that was read, and lets the limits of text apply. */
static ap_status print(MlirModule module, const char *name, ap_error *err) {
  MlirOpPrintingFlags flags = mlirOpPrintingFlagsCreate();
  mlirOpPrintingFlagsEnableDebugInfo(flags, true, false);
  mlirOpPrintingFlagsElideLargeElementsAttrs(flags, LARGEST_PRINTED_CONSTANT);
  ap_text text = {0};
  mlirOperationPrintWithFlags(mlirModuleGetOperation(module), flags, ap_append_ref, &text);
  mlirOpPrintingFlagsDestroy(flags);
  size_t offset;
  ap_status status =
      text.failed ? ap_out_of_memory(err) : ap_check_text_limits(text.data, err, &offset);
  ap_text_release(&text);
  if (status != AP_OK)
    ap_error_prefix(err, "%s", name);
  return status;
}

/* The verifier's errors have a place in the original text. The reader's have only the file. */
static void blame_file(const char *name, ap_error *err) {
  ap_error said = *err;
  size_t length = strlen(name);
  bool is_readers = strncmp(said.message, name, length) == 0 && said.message[length] == ':' &&
                    said.message[length + 1] == ' ';
  if (is_readers)
    ap_error_set(err, "%s: the bytecode is cut short, damaged or of another MLIR%s", name,
                 said.message + length);
  else
    ap_error_prefix(err, "%s", name);
}

/* All is released, since that is when a damaged heap shows. */
static ap_status read_and_print(const ap_text *source, const char *name, ap_error *err) {
  MlirContext context = ap_context_create();
  mlirContextSetAllowUnregisteredDialects(context, true);
  MlirModule module;
  ap_status status = ap_parse(context, source->data, source->length, name, err, &module);
  if (status == AP_OK) {
    status = print(module, name, err);
    mlirModuleDestroy(module);
  } else {
    blame_file(name, err);
  }
  mlirContextDestroy(context);
  return status;
}

static ap_status ask_child(const ap_text *source, const char *name, const int *ends,
                           ap_error *err) {
  verdict found = {0};
  pid_t child = fork();
  if (child == 0) {
    confine(source->length);
    found.status = read_and_print(source, name, &found.error);
    _exit(write(ends[1], &found, sizeof found) != sizeof found);
  }
  if (child < 0)
    return ap_fail(err, AP_FAILED, "%s: cannot start a process to read it: %s", name,
                   strerror(errno));
  while (waitpid(child, NULL, 0) < 0 && errno == EINTR)
    continue;
  if (read(ends[0], &found, sizeof found) != sizeof found)
    return ap_fail(
        err, AP_INVALID,
        "%s: the bytecode is damaged: reading it crashes, or goes over the limit of time or "
        "memory",
        name);
  *err = found.error;
  return found.status;
}

ap_status try_bytecode(const ap_text *source, const char *name, ap_error *err) {
  if (!ap_is_bytecode(source->data, source->length))
    return AP_OK;
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
    return ap_fail(err, AP_FAILED, "%s: cannot make a pipe: %s", name, strerror(errno));
  ap_status status = ask_child(source, name, ends, err);
  close(ends[0]);
  close(ends[1]);
  return status;
}
