/* Kernels are built in libraries of a few each: one compiler for all would leave cores idle, and
 * one for each would spend its time starting. How they are grouped depends on the plans alone, so
 * the cache holds whatever the number of cores.
 *
 * A session's first plan gets kernels for exactly its sizes. Where a later one differs only in some
 * numbers, its kernel takes those as arguments, and then serves all further shapes.
 *
 * A kernel that only calls the prelude, as attention does, gains nothing from knowing its numbers,
 * and the code that it calls is slow to build. So those share a library, and serve all shapes. */
#include "runtime/device/cpu_kernels.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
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

typedef struct ap_built_kernel {
  ap_outline outline;
  struct ap_kernel_library *library;
  ap_cpu_kernel *function;
} built_kernel;

typedef struct ap_kernel_library {
  struct ap_kernel_library *next; /* on the shelf */
  ap_arena arena;
  int64_t users;
  bool optimize;
  AP_VEC(built_kernel *) kernels;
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

typedef enum kernel_kind { FORWARDING, OPTIMIZED, PLAIN, NUM_KINDS } kernel_kind;

static kernel_kind kind_of(const ap_kernel *kernel, int64_t plain_work) {
  if (kernel->work <= plain_work)
    return PLAIN;
  bool passes_on = strstr(kernel->source, "workspace, worker, workers);") != NULL;
  return passes_on && !strstr(kernel->source, "for (") ? FORWARDING : OPTIMIZED;
}

/* But for 0 and 1, which may be flags or null pointers. */
static void take_all_numbers(ap_outline *outline) {
  for (int64_t i = 0; i < outline->literals.count; i++)
    outline->literals.items[i].is_argument = outline->literals.items[i].value > 1;
  ap_outline_widen(outline, outline);
}

static int64_t count_arguments(const ap_outline *outline) {
  int64_t count = 0;
  for (int64_t i = 0; i < outline->literals.count; i++)
    count += outline->literals.items[i].is_argument;
  return count;
}

/* Of the kernels that differ least, the one with the most numbers compiled in. Within one plan,
 * kernels that differ stay apart. */
static built_kernel *nearest(const ap_kernel_shelf *shelf, const ap_outline *wanted, bool optimize,
                             int64_t *out_distance) {
  built_kernel *best = NULL;
  for (const library *l = shelf->first; l; l = l->next)
    for (int64_t i = 0; i < l->kernels.count; i++) {
      built_kernel *k = l->kernels.items[i];
      int64_t distance = ap_outline_distance(&k->outline, wanted);
      if (distance < 0 || (distance > 0 && !l->handle) ||
          (distance == 0 && optimize && !l->optimize))
        continue;
      if (!best || distance < *out_distance ||
          (distance == *out_distance &&
           count_arguments(&k->outline) < count_arguments(&best->outline))) {
        best = k;
        *out_distance = distance;
      }
    }
  return best;
}

static ap_status retain(ap_cpu_kernels *kernels, library *l, ap_error *err) {
  for (int64_t i = 0; i < kernels->libraries.count; i++)
    if (kernels->libraries.items[i] == l)
      return AP_OK;
  AP_TRY_PUSH(&kernels->arena, &kernels->libraries, err, l);
  l->users++;
  return AP_OK;
}

static ap_status start_library(ap_cpu_kernels *kernels, const ap_plan *plan, bool optimize,
                               ap_error *err, library **out_library) {
  library *l = calloc(1, sizeof *l);
  if (!l || retain(kernels, l, err) != AP_OK) {
    free(l);
    return ap_out_of_memory(err);
  }
  l->next = kernels->shelf->first;
  l->optimize = optimize;
  *out_library = kernels->shelf->first = l;
  ap_text_puts(&l->source, plan->prelude);
  return AP_OK;
}

static ap_status add_kernel(library *l, const ap_outline *outline, const char *source,
                            ap_error *err, built_kernel **out_kernel) {
  built_kernel *k;
  AP_TRY_NEW(&l->arena, k, 1, err);
  *k = (built_kernel){.outline.digest = outline->digest, .library = l};
  for (int64_t i = 0; i < outline->literals.count; i++)
    AP_TRY_PUSH(&l->arena, &k->outline.literals, err, outline->literals.items[i]);
  ap_text_printf(&l->source, "\n#define AP_KERNEL " KERNEL_NAME "\n", l->kernels.count);
  ap_outline_print(&l->source, outline, source);
  ap_text_puts(&l->source, "\n#undef AP_KERNEL\n");
  l->kernel_bytes += (int64_t)strlen(source);
  *out_kernel = k;
  return !l->source.failed && AP_PUSH(&l->arena, &l->kernels, k) ? AP_OK : ap_out_of_memory(err);
}

static ap_status take_kernel(ap_cpu_kernels *kernels, int64_t index, const built_kernel *k,
                             const ap_outline *own, ap_error *err) {
  ap_loaded_kernel *loaded = &kernels->loaded[index];
  loaded->built = k;
  for (int64_t i = 0; i < own->literals.count; i++)
    if (k->outline.literals.items[i].is_argument)
      AP_TRY_PUSH(&kernels->arena, &loaded->arguments, err, own->literals.items[i].value);
  return retain(kernels, k->library, err);
}

static ap_status group_kernels(ap_cpu_kernels *kernels, const ap_plan *plan, kernel_kind kind,
                               ap_arena *scratch, ap_error *err) {
  bool optimize = kind != PLAIN;
  library *open = NULL;
  int64_t plain_work = most_plain_work(plan);
  for (int64_t i = 0; i < plan->num_kernels; i++) {
    const ap_kernel *kernel = &plan->kernels[i];
    if (kind_of(kernel, plain_work) != kind)
      continue;
    ap_outline outline;
    int64_t distance = 0;
    AP_TRY(ap_outline_of(kernel->source, scratch, err, &outline));
    built_kernel *k = nearest(kernels->shelf, &outline, optimize, &distance);
    if (k && distance > 0)
      ap_outline_widen(&k->outline, &outline);
    else if (!k && kind == FORWARDING)
      take_all_numbers(&outline);
    if (!k || distance > 0) {
      if (!open || open->kernel_bytes > (optimize ? OPTIMIZED_LIBRARY_BYTES : PLAIN_LIBRARY_BYTES))
        AP_TRY(start_library(kernels, plan, optimize, err, &open));
      AP_TRY(add_kernel(open, &outline, kernel->source, err, &k));
    }
    AP_TRY(take_kernel(kernels, i, k, &outline, err));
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
    if (l->handle)
      continue;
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

static ap_status open_library(library *l, const build *b, ap_error *err) {
  ap_text_release(&l->source);
  l->handle = dlopen(ap_kernel_cache_path(&b->cache, l->key, "so").text, RTLD_NOW | RTLD_LOCAL);
  for (int64_t i = 0; i < l->kernels.count; i++) {
    char name[64];
    snprintf(name, sizeof name, KERNEL_NAME, i);
    void *function = l->handle ? dlsym(l->handle, name) : NULL;
    if (!function)
      return ap_fail(err, AP_FAILED, "cannot load the kernels: %s", dlerror());
    *(void **)&l->kernels.items[i]->function = function;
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
    if (!kernels->libraries.items[i]->handle)
      AP_TRY(open_library(kernels->libraries.items[i], b, err));
  return AP_OK;
}

ap_status ap_cpu_kernels_load(ap_cpu_kernels *kernels, ap_kernel_shelf *shelf, const ap_plan *plan,
                              int64_t cores, ap_error *err) {
  if (plan->num_kernels == 0)
    return AP_OK;
  kernels->shelf = shelf;
  AP_TRY_NEW(&kernels->arena, kernels->loaded, plan->num_kernels, err);
  ap_arena scratch = {0};
  ap_status status = AP_OK;
  for (kernel_kind kind = 0; status == AP_OK && kind < NUM_KINDS; kind++)
    status = group_kernels(kernels, plan, kind, &scratch, err);
  ap_arena_release(&scratch);
  AP_TRY(status);
  bool has_all = true;
  for (int64_t i = 0; i < kernels->libraries.count; i++)
    has_all &= kernels->libraries.items[i]->handle != NULL;
  if (has_all)
    return AP_OK;
  build b = {.err = err};
  AP_TRY(ap_c_compiler_find(err, &b.compiler));
  AP_TRY(ap_kernel_cache_open(err, &b.cache));
  status = load_through_cache(kernels, &b, cores, err);
  ap_kernel_cache_close(&b.cache);
  return status;
}

ap_cpu_kernel *ap_cpu_kernel_for(const ap_loaded_kernel *kernel, int num_cuts, const int64_t **cuts,
                                 int64_t room[AP_FIRST_ARGUMENT + AP_MAX_KERNEL_ARGUMENTS]) {
  if (kernel->arguments.count > 0) {
    for (int i = 0; i < 2 * num_cuts; i++)
      room[i] = (*cuts)[i];
    memcpy(room + AP_FIRST_ARGUMENT, kernel->arguments.items,
           (size_t)kernel->arguments.count * sizeof *room);
    *cuts = room;
  }
  return kernel->built->function;
}

void ap_cpu_kernels_release(ap_cpu_kernels *kernels) {
  for (int64_t i = 0; i < kernels->libraries.count; i++) {
    library *l = kernels->libraries.items[i];
    if (--l->users > 0)
      continue;
    library **link = &kernels->shelf->first;
    while (*link != l)
      link = &(*link)->next;
    *link = l->next;
    ap_text_release(&l->source);
    ap_arena_release(&l->arena);
    if (l->handle)
      dlclose(l->handle);
    free(l);
  }
  ap_arena_release(&kernels->arena);
  *kernels = (ap_cpu_kernels){0};
}
