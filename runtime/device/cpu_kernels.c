/* Kernels are built in libraries of a few each: one compiler for all would leave cores idle, and
 * one for each would spend its time starting. How they are grouped depends on the plan alone, so
 * the cache holds whatever the number of cores. */
#include "runtime/device/cpu_kernels.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/checked.h"
#include "runtime/device/c_compiler.h"
#include "runtime/host/team.h"

enum {
  SMALL_WORK = 4096, /* optimizing a plan of such kernels takes longer than all it could save */
  TINY_WORK = 256,   /* in any other plan, a larger kernel would show if it ran 20 times slower */
  OPTIMIZED_LIBRARY_BYTES = 12 << 10,
  PLAIN_LIBRARY_BYTES = 64 << 10,
};

#define KERNEL_NAME "ap_kernel_%" PRId64

typedef struct ap_kernel_library {
  bool optimize;
  AP_VEC(int64_t) kernels;
  int64_t kernel_bytes;
  ap_text source;
  ap_digest key;
  bool is_built;
  void *handle;
} library;

typedef struct build {
  ap_path compiler;
  ap_kernel_cache cache;
  AP_VEC(library *) missing;
  bool waits; /* for a library that another run is building */
  _Atomic int64_t next;
  atomic_bool failed;
  ap_status status; /* of the first failure, as is `err` */
  ap_error *err;
} build;

static int64_t most_plain_work(const ap_plan *plan) {
  for (int64_t i = 0; i < plan->num_kernels; i++)
    if (plan->kernels[i].work > SMALL_WORK)
      return TINY_WORK;
  return SMALL_WORK;
}

static ap_status group_kernels(ap_cpu_kernels *kernels, const ap_plan *plan, bool optimize,
                               ap_error *err) {
  library *open = NULL;
  int64_t plain_work = most_plain_work(plan);
  for (int64_t i = 0; i < plan->num_kernels; i++) {
    const ap_kernel *kernel = &plan->kernels[i];
    if ((kernel->work > plain_work) != optimize)
      continue;
    if (!open || open->kernel_bytes > (optimize ? OPTIMIZED_LIBRARY_BYTES : PLAIN_LIBRARY_BYTES)) {
      AP_TRY_NEW(&kernels->arena, open, 1, err);
      AP_TRY_PUSH(&kernels->arena, &kernels->libraries, err, open);
      open->optimize = optimize;
      ap_text_puts(&open->source, plan->prelude);
    }
    ap_text_printf(&open->source, "\n#define AP_KERNEL " KERNEL_NAME "\n%s\n#undef AP_KERNEL\n",
                   open->kernels.count, kernel->source);
    if (open->source.failed || !AP_PUSH(&kernels->arena, &open->kernels, i))
      return ap_out_of_memory(err);
    open->kernel_bytes += (int64_t)strlen(kernel->source);
  }
  return AP_OK;
}

static bool is_cached(const build *b, library *l) {
  ap_text cached = {0};
  l->is_built = l->is_built || ap_kernel_cache_read(&b->cache, l->key, "so", &cached);
  ap_text_release(&cached);
  return l->is_built;
}

static ap_status find_missing(ap_cpu_kernels *kernels, build *b, ap_error *err) {
  ap_text tools = {0};
  ap_c_compiler_describe(&b->compiler, &tools);
  bool described = !tools.failed;
  ap_digest tools_key = ap_digest_of(tools.data, tools.length);
  ap_text_release(&tools);
  if (!described)
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < kernels->libraries.count; i++) {
    library *l = kernels->libraries.items[i];
    ap_digest parts[] = {
        tools_key, ap_digest_of(l->source.data, l->source.length), {l->optimize, 0}};
    l->key = ap_digest_of(parts, sizeof parts);
    if (!is_cached(b, l))
      AP_TRY_PUSH(&kernels->arena, &b->missing, err, l);
  }
  return AP_OK;
}

static ap_status build_library(build *b, library *l, ap_error *err) {
  ap_text code;
  AP_TRY(ap_c_compiler_build(&b->compiler, &b->cache, &l->source, l->optimize, err, &code));
  ap_status status = ap_kernel_cache_write(&b->cache, l->key, "so", code.data, code.length, err);
  ap_text_release(&code);
  l->is_built = status == AP_OK;
  return status;
}

static void build_libraries(void *context, int64_t member, int64_t members) {
  (void)member, (void)members;
  build *b = context;
  for (int64_t i; !b->failed && (i = b->next++) < b->missing.count;) {
    library *l = b->missing.items[i];
    int claim;
    if (l->is_built || !ap_kernel_cache_claim(&b->cache, l->key, b->waits, &claim))
      continue;
    ap_error err;
    ap_status status = is_cached(b, l) ? AP_OK : build_library(b, l, &err);
    ap_kernel_cache_unclaim(&b->cache, l->key, claim);
    if (status != AP_OK && !atomic_exchange(&b->failed, true)) {
      b->status = status;
      *b->err = err;
    }
  }
}

static ap_status open_library(ap_cpu_kernels *kernels, library *l, const build *b, ap_error *err) {
  l->handle = dlopen(ap_kernel_cache_path(&b->cache, l->key, "so").text, RTLD_NOW | RTLD_LOCAL);
  for (int64_t i = 0; i < l->kernels.count; i++) {
    char name[64];
    snprintf(name, sizeof name, KERNEL_NAME, i);
    void *function = l->handle ? dlsym(l->handle, name) : NULL;
    if (!function)
      return ap_fail(err, AP_FAILED, "cannot load the kernels: %s", dlerror());
    *(void **)&kernels->functions[l->kernels.items[i]] = function;
  }
  return AP_OK;
}

static ap_status load_through_cache(ap_cpu_kernels *kernels, build *b, int64_t cores,
                                    ap_error *err) {
  AP_TRY(find_missing(kernels, b, err));
  if (b->missing.count > 0) {
    ap_team *team;
    int64_t builders = ap_min(cores, b->missing.count);
    AP_TRY(ap_team_start(builders, false, err, &team));
    ap_team_run(team, builders, build_libraries, b);
    b->waits = true;
    b->next = 0;
    ap_team_run(team, builders, build_libraries, b);
    ap_team_stop(team);
    AP_TRY(b->status);
  }
  for (int64_t i = 0; i < kernels->libraries.count; i++)
    AP_TRY(open_library(kernels, kernels->libraries.items[i], b, err));
  return AP_OK;
}

ap_status ap_cpu_kernels_load(ap_cpu_kernels *kernels, const ap_plan *plan, int64_t cores,
                              ap_error *err) {
  if (plan->num_kernels == 0)
    return AP_OK;
  AP_TRY_NEW(&kernels->arena, kernels->functions, plan->num_kernels, err);
  AP_TRY(group_kernels(kernels, plan, true, err));
  AP_TRY(group_kernels(kernels, plan, false, err));
  build b = {.err = err};
  AP_TRY(ap_c_compiler_find(err, &b.compiler));
  AP_TRY(ap_kernel_cache_open(err, &b.cache));
  ap_status status = load_through_cache(kernels, &b, cores, err);
  ap_kernel_cache_close(&b.cache);
  return status;
}

void ap_cpu_kernels_release(ap_cpu_kernels *kernels) {
  for (int64_t i = 0; i < kernels->libraries.count; i++) {
    library *l = kernels->libraries.items[i];
    ap_text_release(&l->source);
    if (l->handle)
      dlclose(l->handle);
  }
  ap_arena_release(&kernels->arena);
  *kernels = (ap_cpu_kernels){0};
}
