/* Stands in for NVRTC: builds CUDA source as host C++ into a shared object, behind a header that
 * no real driver takes for a cubin. */
#include <ctype.h>
#include <fcntl.h>
#include <nvrtc.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/gpu/stand_ins/kernel_abi.h"

extern const char kernel_abi_text[];
__asm__(".section .rodata\n"
        "kernel_abi_text: .incbin \"" KERNEL_ABI_PATH "\"\n"
        ".byte 0\n"
        ".previous\n");

static const int architectures[] = {75, 80, 86, 89, 90, 100, 103, 120};
enum { NUM_ARCHITECTURES = sizeof architectures / sizeof architectures[0] };

typedef struct contents {
  char *bytes; /* terminated */
  size_t size;
} contents;

typedef struct _nvrtcProgram { /* NOLINT(bugprone-reserved-identifier): nvrtc.h names it */
  char *source;
  contents log, object;
  int capability, suffix;
} program;

typedef struct span {
  const char *begin, *end;
} span;

static int length(span text) { return (int)(text.end - text.begin); }

static bool is_word(char c) { return isalnum((unsigned char)c) || c == '_'; }

static span last_word(span text) {
  while (text.end > text.begin && !is_word(text.end[-1]))
    text.end--;
  const char *begin = text.end;
  while (begin > text.begin && is_word(begin[-1]))
    begin--;
  return (span){begin, text.end};
}

/* Up to the first comma or closing bracket that is not nested. */
static span item_at(const char *begin) {
  const char *end = begin;
  for (int depth = 0; *end && (depth > 0 || (*end != ',' && *end != ')')); end++)
    depth += (*end == '(') - (*end == ')');
  return (span){begin, end};
}

/* Prints `format` with the type and the number of each parameter, or `for_pointer` if given and the
 * type is a pointer. Returns how many there are. */
static int print_parameters(FILE *out, const char *list, const char *format,
                            const char *for_pointer) {
  int count = 0;
  for (span item = item_at(list); length(last_word(item)) > 0; item = item_at(item.end + 1)) {
    span type = {item.begin, last_word(item).begin};
    fputs(count ? ", " : "", out);
    if (for_pointer && memchr(type.begin, '*', (size_t)length(type)))
      fputs(for_pointer, out);
    else
      fprintf(out, format, length(type), type.begin, count);
    count++;
    if (*item.end != ',')
      break;
  }
  return count;
}

/* Describes the kernel that starts at `text`, on lines that go before it. Its name may be a macro,
 * which still has its meaning there. */
static void print_export(FILE *out, const char *text) {
  span bound = {"1024", NULL};
  bound.end = bound.begin + strlen(bound.begin);
  const char *open = text + strcspn(text, "(");
  if (*open && strncmp(last_word((span){text, open}).begin, "__launch_bounds__", 17) == 0) {
    bound = item_at(open + 1);
    open = bound.end + strcspn(bound.end, "(");
  }
  if (!*open)
    return;
  span name = last_word((span){text, open});
  fprintf(out, "extern \"C\" __global__ void %.*s(", length(name), name.begin);
  int count = print_parameters(out, open + 1, "%.*s p%d", NULL);
  fprintf(out, "); static const int FAKE_JOIN(fake_bytes_, %.*s)[] = {", length(name), name.begin);
  print_parameters(out, open + 1, "sizeof(%.*s) /* %d */", "0");
  fprintf(out,
          "}; extern \"C\" FAKE_EXPORT const fake_kernel FAKE_JOIN(fake_kernel_, %.*s) = {"
          "[](void **p) { %.*s(",
          length(name), name.begin, length(name), name.begin);
  print_parameters(out, open + 1, "*(%.*s *)p[%d]", NULL);
  fprintf(out, "); }, %.*s, %d, FAKE_JOIN(fake_bytes_, %.*s)};", length(bound), bound.begin, count,
          length(name), name.begin);
}

/* The expression of operand `number`, in lists such as `: "=r"(x) : "r"(y), "f"(z)`. */
static span operand_of(span lists, long number) {
  for (const char *at = lists.begin; at < lists.end; at++) {
    if (*at != '(')
      continue;
    span operand = item_at(at + 1);
    if (number-- == 0)
      return operand;
    at = operand.end;
  }
  return (span){lists.end, lists.end};
}

/* Prints an asm statement of one instruction as a call, and returns where the statement ends. */
static const char *print_asm(FILE *out, const char *statement) {
  const char *text = statement + strcspn(statement, "\""), *end = text + strcspn(text, ";");
  span lists = {end + (*end != '\0'), NULL};
  lists.end = lists.begin + strcspn(lists.begin, ";");
  fputs("ptx_", out);
  for (text += *text != '\0'; is_word(*text) || *text == '.'; text++)
    fputc(*text == '.' ? '_' : *text, out);
  fputc('(', out);
  while (text < end) {
    if (*text == '%') {
      char *after;
      span operand = operand_of(lists, strtol(text + 1, &after, 10));
      fprintf(out, "%.*s", length(operand), operand.begin);
      text = after;
    } else {
      fputc(strchr("\"{}[]", *text) ? ' ' : *text, out);
      text++;
    }
  }
  fputc(')', out);
  for (const char *at = lists.begin; at < lists.end; at++)
    if (*at == '\n')
      fputc('\n', out);
  return lists.end;
}

static bool starts_with(const char *text, const char *prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool write_source(const char *path, const program *prog) {
  FILE *out = fopen(path, "w");
  if (!out)
    return false;
  fprintf(out,
          "#define __CUDA_ARCH__ %d0\n%s"
          "#define FAKE_PASTE(a, b) a##b\n#define FAKE_JOIN(a, b) FAKE_PASTE(a, b)\n#line 1\n",
          prog->capability, kernel_abi_text);
  for (const char *at = prog->source; *at;) {
    if (starts_with(at, "extern \"C\" __global__"))
      print_export(out, at);
    if ((at == prog->source || !is_word(at[-1])) &&
        (starts_with(at, "asm(") || starts_with(at, "asm volatile(")))
      at = print_asm(out, at);
    else
      fputc(*at++, out);
  }
  return fclose(out) == 0;
}

/* Reads a file and removes it. */
static contents take_file(const char *path) {
  contents file = {0};
  FILE *in = fopen(path, "rb"), *copy = open_memstream(&file.bytes, &file.size);
  char chunk[1 << 14];
  while (in && copy && !feof(in) && !ferror(in))
    fwrite(chunk, 1, fread(chunk, 1, sizeof chunk, in), copy);
  if (in)
    fclose(in);
  if (copy)
    fclose(copy);
  unlink(path);
  return file;
}

static bool run_compiler(char *source, char *object, const char *log) {
  char *command[] = {"g++",
                     "-std=c++17",
                     "-O1",
                     "-w",
                     "-pipe",
                     "-march=native",
                     "-ffp-contract=off",
                     "-fno-math-errno",
                     "-fno-exceptions",
                     "-fno-gnu-unique",
                     "-fno-asynchronous-unwind-tables",
                     "-fsanitize=alignment",
                     "-fno-sanitize-recover=alignment",
                     "-fPIC",
                     "-fvisibility=hidden",
                     "-shared",
                     "-nostdlib",
                     "-Wl,-Bsymbolic,-z,defs",
                     source,
                     "-o",
                     object,
                     "-lm",
                     "-lc",
                     "-lgcc",
                     NULL};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT, 0600);
  pid_t child;
  int status = -1;
  if (posix_spawnp(&child, command[0], &actions, NULL, command, environ) == 0)
    waitpid(child, &status, 0);
  else
    fputs("stand-in GPU: g++ could not be started\n", stderr);
  posix_spawn_file_actions_destroy(&actions);
  return status == 0;
}

/* Kernels rely on --fmad=false, and a virtual architecture would give no cubin. */
static bool read_options(program *prog, int num_options, const char *const *options) {
  static const char prefix[] = "--gpu-architecture=sm_";
  bool contracts = true, is_known = false;
  for (int i = 0; i < num_options; i++) {
    if (starts_with(options[i], prefix)) {
      char *suffix;
      prog->capability = (int)strtol(options[i] + strlen(prefix), &suffix, 10);
      prog->suffix = (unsigned char)*suffix;
    }
    contracts &= strcmp(options[i], "--fmad=false") != 0;
  }
  for (int i = 0; i < NUM_ARCHITECTURES; i++)
    is_known |= architectures[i] == prog->capability;
  return is_known && !contracts &&
         (!prog->suffix || (prog->suffix == 'a' && prog->capability >= 90) ||
          (prog->suffix == 'f' && prog->capability >= 100));
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options) {
  if (!read_options(prog, numOptions, options))
    return NVRTC_ERROR_INVALID_OPTION;
  char folder[] = "/tmp/fake-nvrtc-XXXXXX", source[64], object[64], log[64];
  if (!mkdtemp(folder))
    return NVRTC_ERROR_INTERNAL_ERROR;
  snprintf(source, sizeof source, "%s/kernels.cc", folder);
  snprintf(object, sizeof object, "%s/kernels.so", folder);
  snprintf(log, sizeof log, "%s/log", folder);
  bool built = write_source(source, prog) && run_compiler(source, object, log);
  prog->object = take_file(object);
  prog->log = take_file(log);
  unlink(source);
  rmdir(folder);
  return built && prog->object.size ? NVRTC_SUCCESS : NVRTC_ERROR_COMPILATION;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name,
                               int numHeaders, const char *const *headers,
                               const char *const *includeNames) {
  if (!name || numHeaders || headers || includeNames)
    return NVRTC_ERROR_INVALID_INPUT;
  *prog = calloc(1, sizeof(program));
  if (*prog)
    (*prog)->source = strdup(src);
  return *prog && (*prog)->source ? NVRTC_SUCCESS : NVRTC_ERROR_OUT_OF_MEMORY;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog) {
  free((*prog)->source);
  free((*prog)->log.bytes);
  free((*prog)->object.bytes);
  free(*prog);
  *prog = NULL;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet) {
  *cubinSizeRet = sizeof(fake_cubin_header) + prog->object.size;
  return prog->object.size ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin) {
  fake_cubin_header header = {FAKE_CUBIN_MAGIC, prog->capability, prog->suffix,
                              (long long)prog->object.size};
  memcpy(cubin, &header, sizeof header);
  memcpy(cubin + sizeof header, prog->object.bytes, prog->object.size);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet) {
  *logSizeRet = prog->log.size + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log) {
  memcpy(log, prog->log.bytes ? prog->log.bytes : "", prog->log.size + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int *numArchs) {
  *numArchs = NUM_ARCHITECTURES;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int *supportedArchs) {
  memcpy(supportedArchs, architectures, sizeof architectures);
  return NVRTC_SUCCESS;
}

/* No real NVRTC is version 0, so not even the version is shared in the kernel cache. */
nvrtcResult nvrtcVersion(int *major, int *minor) {
  *major = *minor = 0;
  return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_ERROR_COMPILATION      ? "NVRTC_ERROR_COMPILATION"
         : result == NVRTC_ERROR_INVALID_OPTION ? "NVRTC_ERROR_INVALID_OPTION"
                                                : "an error in the NVRTC stand-in";
}
