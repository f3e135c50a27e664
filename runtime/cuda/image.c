/* Joins the copy kernel, the prelude and the plan's kernels into one source, and builds it. */
#include "runtime/cuda/image.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/cuda/copy_kernel.h"
#include "runtime/cuda/libraries.h"
#include "runtime/device/kernel_cache.h"

enum { MAX_CAPABILITY_DIGITS = 3 };

ap_kernel_name ap_cuda_kernel_name(int64_t kernel) {
  ap_kernel_name name;
  snprintf(name.text, sizeof name.text, "ap_kernel_%" PRId64, kernel);
  return name;
}

typedef struct architecture {
  int capability; /* 90 for sm_90 */
  char suffix;    /* 'a' for one GPU's own features, 'f' for a family's, or 0 */
} architecture;

/* The capability is -1 for text of any other form than "sm_90", "sm_90a" or "sm_100f". */
static architecture parse_architecture(const char *text) {
  size_t digits = strncmp(text, "sm_", 3) == 0 ? strspn(text + 3, "0123456789") : 0;
  if (digits == 0 || digits > MAX_CAPABILITY_DIGITS)
    return (architecture){-1, 0};
  const char *suffix = text + 3 + digits;
  if (*suffix && strcmp(suffix, "a") != 0 && strcmp(suffix, "f") != 0)
    return (architecture){-1, 0};
  return (architecture){(int)strtol(text + 3, NULL, 10), *suffix};
}

/* A cubin runs on GPUs of its major version whose minor version is no lower, and one with the
 * suffix a on its own version alone. A family is a major version too, except that 10.1, which
 * CUDA 13 calls 11.0, is a family by itself. */
static bool runs_on(architecture built, int capability) {
  bool is_exact = built.suffix == 'a' ||
                  (built.suffix == 'f' && (built.capability == 101 || capability == 101));
  return is_exact ? built.capability == capability
                  : built.capability / 10 == capability / 10 && built.capability <= capability;
}

/* The newest that runs and, among those, the most specific. */
static const ap_image *best_embedded(const ap_plan *plan, int capability) {
  const ap_image *best = NULL;
  int best_merit = 0;
  for (int64_t i = 0; i < plan->num_images; i++) {
    architecture built = parse_architecture(plan->images[i].arch);
    int merit = 3 * built.capability + (built.suffix == 'a' ? 2 : built.suffix == 'f');
    if (runs_on(built, capability) && merit > best_merit) {
      best = &plan->images[i];
      best_merit = merit;
    }
  }
  return best;
}

static ap_status check_supported(const ap_nvrtc *nvrtc, int capability, ap_arena *scratch,
                                 ap_error *err) {
  int count = 0, *supported;
  nvrtcResult result = nvrtc->nvrtcGetNumSupportedArchs(&count);
  AP_TRY_NEW(scratch, supported, count, err);
  if (result != NVRTC_SUCCESS || nvrtc->nvrtcGetSupportedArchs(supported) != NVRTC_SUCCESS)
    return ap_fail(err, AP_UNAVAILABLE, "%s does not tell what it builds for", nvrtc->path);
  ap_text names = {0};
  for (int i = 0; i < count; i++)
    ap_text_printf(&names, "%ssm_%d", i ? ", " : "", supported[i]);
  const char *list = ap_text_finish(&names, scratch);
  if (!list)
    return ap_out_of_memory(err);
  for (int i = 0; i < count; i++)
    if (supported[i] == capability)
      return AP_OK;
  return ap_fail(err, AP_UNAVAILABLE, "NVRTC %d.%d cannot build for sm_%d; it knows %s",
                 nvrtc->major, nvrtc->minor, capability, list);
}

/* The first line names the compiler's file and the options, so the text alone is the cache's key,
 * and two compilers that claim one version never share an entry. */
static const char *source_of(const ap_plan *plan, const ap_nvrtc *nvrtc, const char *const *options,
                             int num_options, ap_arena *scratch) {
  struct stat file = {0};
  if (stat(nvrtc->path, &file) != 0)
    file.st_size = -1;
  ap_text text = {0};
  ap_text_printf(&text, "// NVRTC %d.%d %" PRIx64 " %jd %jd.%ld", nvrtc->major, nvrtc->minor,
                 ap_hash(nvrtc->path, strlen(nvrtc->path)), (intmax_t)file.st_size,
                 (intmax_t)file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
  for (int i = 0; i < num_options; i++)
    ap_text_printf(&text, " %s", options[i]);
  ap_text_printf(&text, "\n%s%s\n", ap_copy_kernel_source(), plan->prelude ? plan->prelude : "");
  for (int64_t i = 0; i < plan->num_kernels; i++)
    ap_text_printf(&text, "#define AP_KERNEL %s\n%s\n#undef AP_KERNEL\n",
                   ap_cuda_kernel_name(i).text, plan->kernels[i].source);
  return ap_text_finish(&text, scratch);
}

static ap_status explain_failure(const ap_nvrtc *nvrtc, nvrtcProgram program, nvrtcResult result,
                                 const char *arch, ap_arena *scratch, ap_error *err) {
  size_t size = 0;
  char *log = nvrtc->nvrtcGetProgramLogSize(program, &size) == NVRTC_SUCCESS
                  ? ap_arena_array(scratch, (int64_t)size + 1, 1)
                  : NULL;
  if (log && nvrtc->nvrtcGetProgramLog(program, log) != NVRTC_SUCCESS)
    log = NULL;
  return ap_fail(err, AP_FAILED, "NVRTC could not build the plan's kernels for %s: %s\n%s", arch,
                 nvrtc->nvrtcGetErrorString(result), log ? log : "");
}

static ap_status compile(const ap_nvrtc *nvrtc, const char *source, const char *const *options,
                         int num_options, ap_arena *scratch, ap_error *err, ap_image *image) {
  nvrtcProgram program;
  nvrtcResult result = nvrtc->nvrtcCreateProgram(&program, source, "kernels.cu", 0, NULL, NULL);
  if (result != NVRTC_SUCCESS)
    return ap_fail(err, AP_FAILED, "NVRTC did not start: %s", nvrtc->nvrtcGetErrorString(result));
  size_t size = 0;
  char *bytes = NULL;
  result = nvrtc->nvrtcCompileProgram(program, num_options, options);
  if (result == NVRTC_SUCCESS)
    result = nvrtc->nvrtcGetCUBINSize(program, &size);
  if (result == NVRTC_SUCCESS) {
    bytes = ap_arena_array(scratch, (int64_t)size, 1);
    result = bytes ? nvrtc->nvrtcGetCUBIN(program, bytes) : NVRTC_ERROR_OUT_OF_MEMORY;
  }
  ap_status status = result == NVRTC_SUCCESS
                         ? AP_OK
                         : explain_failure(nvrtc, program, result, image->arch, scratch, err);
  nvrtc->nvrtcDestroyProgram(&program);
  image->bytes = bytes;
  image->size = (int64_t)size;
  return status;
}

/* Fills in the bytes, in `scratch`, of an image that has its architecture. */
static ap_status find_or_compile(const ap_plan *plan, ap_kernel_cache *cache, ap_arena *scratch,
                                 ap_error *err, ap_image *image) {
  ap_nvrtc nvrtc;
  AP_TRY(ap_nvrtc_load(err, &nvrtc));
  AP_TRY(check_supported(&nvrtc, parse_architecture(image->arch).capability, scratch, err));
  char target[64];
  snprintf(target, sizeof target, "--gpu-architecture=%s", image->arch);
  /* Left to the compiler, which products are fused would differ from kernel to kernel. */
  const char *options[] = {target, "--std=c++17", "--fmad=false", "--disable-warnings"};
  const char *source = source_of(plan, &nvrtc, options, AP_COUNT(options), scratch);
  if (!source)
    return ap_out_of_memory(err);

  ap_digest key = ap_digest_of(source, strlen(source));
  ap_text cached = {0};
  if (ap_kernel_cache_read(cache, key, "cubin", &cached)) {
    image->size = (int64_t)cached.length;
    image->bytes = ap_arena_copy(scratch, cached.data, image->size, 1);
    ap_text_release(&cached);
    return image->bytes ? AP_OK : ap_out_of_memory(err);
  }
  AP_TRY(compile(&nvrtc, source, options, AP_COUNT(options), scratch, err, image));
  return ap_kernel_cache_write(cache, key, "cubin", image->bytes, (size_t)image->size, err);
}

static ap_status build(const ap_plan *plan, architecture arch, ap_arena *arena, ap_error *err,
                       ap_image *out_image) {
  ap_image image = {.arch = ap_arena_printf(arena, "sm_%d%.1s", arch.capability, &arch.suffix)};
  if (!image.arch)
    return ap_out_of_memory(err);
  ap_kernel_cache cache;
  AP_TRY(ap_kernel_cache_open(err, &cache));
  ap_arena scratch = {0};
  ap_status status = find_or_compile(plan, &cache, &scratch, err, &image);
  if (status == AP_OK) {
    image.bytes = ap_arena_copy(arena, image.bytes, image.size, 1);
    status = image.bytes ? AP_OK : ap_out_of_memory(err);
  }
  ap_arena_release(&scratch);
  ap_kernel_cache_close(&cache);
  if (status == AP_OK)
    *out_image = image;
  return status;
}

ap_status ap_cuda_image_for(const ap_plan *plan, int capability, ap_arena *arena, ap_error *err,
                            ap_image *out_image) {
  const ap_image *embedded = best_embedded(plan, capability);
  if (!embedded)
    return build(plan, (architecture){capability, 0}, arena, err, out_image);
  /* The driver reads the cubin's headers in place, so they must be aligned. */
  *out_image = *embedded;
  out_image->bytes = ap_arena_copy(arena, embedded->bytes, embedded->size, 1);
  return out_image->bytes ? AP_OK : ap_out_of_memory(err);
}

ap_status ap_cuda_embed_images(ap_plan *plan, const char *archs, ap_error *err) {
  if (plan->target != AP_TARGET_CUDA)
    return ap_fail(err, AP_BAD_OPTION, "--arch needs --target cuda");
  char *rest = ap_arena_string(&plan->arena, archs, strlen(archs));
  if (!rest)
    return ap_out_of_memory(err);
  AP_VEC(architecture) wanted = {0};
  for (const char *arch; (arch = strtok_r(rest, ", ", &rest));) {
    architecture parsed = parse_architecture(arch);
    if (parsed.capability < 0)
      return ap_fail(err, AP_BAD_OPTION,
                     "--arch: '%s' is not an architecture such as sm_90, sm_90a or sm_100f", arch);
    int oldest = parsed.suffix == 'a' ? 90 : parsed.suffix == 'f' ? 100 : 0;
    if (parsed.capability < oldest)
      return ap_fail(err, AP_BAD_OPTION, "--arch: there is no %s; the suffix %c starts at sm_%d%c",
                     arch, parsed.suffix, oldest, parsed.suffix);
    int64_t at = 0;
    while (at < wanted.count && (wanted.items[at].capability != parsed.capability ||
                                 wanted.items[at].suffix != parsed.suffix))
      at++;
    if (at == wanted.count)
      AP_TRY_PUSH(&plan->arena, &wanted, err, parsed);
  }
  if (wanted.count == 0)
    return ap_fail(err, AP_BAD_OPTION, "--arch needs a list such as sm_80,sm_90");

  ap_image *images;
  AP_TRY_NEW(&plan->arena, images, wanted.count, err);
  for (int64_t i = 0; i < wanted.count; i++)
    AP_TRY(build(plan, wanted.items[i], &plan->arena, err, &images[i]));
  plan->images = images;
  plan->num_images = wanted.count;
  return AP_OK;
}
