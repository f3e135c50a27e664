/* Kernels as CUDA C. A team is a thread, a warp or a block, and a thread's lanes are 16 bytes.
 *
 * The grid depends only on the shapes, and nothing is added atomically, so runs repeat exactly. */
#include <inttypes.h>

#include "base/checked.h"
#include "codegen/renderer/slices.h"
#include "codegen/renderer/targets.h"
#include "codegen/renderer/templates.h"
#include "codegen/renderer/walker.h"

enum {
  WARP = 32,
  BLOCK = 256,
  MAX_BLOCKS = 1 << 20,    /* teams loop over the items beyond */
  ENOUGH_BLOCKS = 512,     /* to fill a large GPU */
  THREAD_ROW = 8,          /* the most columns for which a thread does a row */
  TURNS = 8,               /* that a thread takes along a row before more threads are worth it */
  PART_TERMS = 32,         /* the least rows that are worth a part of a reduction across them */
  MAX_SLAB_CHUNKS = 2,     /* of attention's sums, which must fit the registers */
  MAX_LINKING_WARPS = 1024 /* each reads all the ids */
};

/* Of text/cuda_flash_attention.inc. */
enum {
  FLASH_ROWS = 128,
  MAX_FLASH_DEPTH = 256,
  MAX_FLASH_LENGTH = 1 << 29,
  MAX_JOINT_DEPTH = 64, /* for dk and dv in one launch */
};

static ap_sharing share_along(const ap_workload *load) {
  int64_t lanes = ap_power_of_two(load->columns, 16 / load->narrowest);
  int64_t packs = ap_max(ap_ceil_div(load->columns, lanes), 1);
  if (load->can_split && !load->accumulates)
    return (ap_sharing){1, lanes, packs};
  if (load->columns <= THREAD_ROW)
    return (ap_sharing){1, lanes, 1};
  if (packs <= (int64_t)WARP * TURNS)
    return (ap_sharing){WARP, lanes, 1};
  int64_t parts = ap_min(ENOUGH_BLOCKS / ap_max(load->rows, 1), packs / BLOCK / TURNS);
  return (ap_sharing){BLOCK, lanes, load->can_split ? ap_max(parts, 1) : 1};
}

/* A thread of the second launch reads all the parts, so they are no more than a part's terms. */
static ap_sharing share_across(const ap_workload *load) {
  int64_t lanes = ap_power_of_two(load->columns, 16 / load->narrowest);
  if (!load->can_split)
    return (ap_sharing){1, lanes, 1};
  int64_t wanted = (int64_t)ENOUGH_BLOCKS * BLOCK / load->rows / ap_ceil_div(load->columns, lanes);
  int64_t parts = 1;
  while (2 * parts <= wanted && load->terms / (2 * parts) >= ap_max(PART_TERMS, parts / 2))
    parts *= 2;
  return (ap_sharing){1, lanes, parts};
}

static void begin(ap_writer *w) {
  const ap_signature *s = &w->signature;
  const char *parameters = "ap_control *control";
  for (int i = 0; i < s->num_buffers; i++)
    parameters = ap_say(w, "%s, %s%s *b%d", parameters, i < s->num_read ? "const " : "",
                        ap_element_type(s->buffers[i].dtype), i);
  if (w->out->scratch_bytes > 0)
    parameters = ap_say(w, "%s, void *scratch", parameters);
  for (int i = 0; i < s->num_cuts; i++)
    parameters = ap_say(w, "%s, ap_i64 offset%d, ap_i64 extent%d", parameters, i, i);
  ap_line(w, "extern \"C\" __global__ void __launch_bounds__(%d%s)", BLOCK,
          s->wants_registers ? ", 1" : "");
  ap_open(w, "AP_KERNEL(%s)", parameters);
}

static void set_grid(ap_writer *w, int64_t items, int64_t team) {
  ap_kernel *kernel = ap_launch_current(w);
  int64_t teams = ap_power_of_two(ap_max(items, WARP / team), BLOCK / team);
  kernel->threads = teams * team;
  kernel->blocks = ap_max(1, ap_min(ap_ceil_div(items, teams), MAX_BLOCKS));
}

/* Dividing in 32 bits is several times faster. */
static void for_items(ap_writer *w, const char *count, int64_t most, int64_t team) {
  set_grid(w, most, team);
  ap_open(w, "AP_FOR_ITEMS(%s, item, %s, %" PRId64 ")", most <= INT32_MAX ? "unsigned" : "ap_i64",
          count, team);
}

static const ap_idiom idiom = {true, share_along, share_across, begin, for_items};

static const char *prelude(ap_arena *arena) {
  static const char text[] = {
#include "cuda_prelude.bytes"
  };
  return ap_arena_string(arena, text, sizeof text);
}

static ap_status loops(const ap_loops *kernel, ap_arena *arena, ap_error *err, ap_launches *out) {
  return ap_render_loops(&idiom, kernel, arena, err, out);
}

/* A launch of attention, by what it writes. */
typedef enum attention_part { OUT, DQ, DK_AND_DV, DK, DV } attention_part;

static int64_t larger_depth(const ap_attention *a) { return ap_max(a->depth, a->value_depth); }

/* Kernels on tensor cores index a head in 32 bits, and hold whole rows in registers. */
static bool suits_tensor_cores(const ap_attention *a) {
  return a->dtype == AP_BF16 && a->depth > 0 && larger_depth(a) <= MAX_FLASH_DEPTH &&
         ap_max(ap_max(a->all_keys, a->all_queries), a->window) <= MAX_FLASH_LENGTH;
}

/* Returns how many blocks share `length` rows of a head. */
static int64_t write_scalar_call(ap_writer *w, const ap_attention *a, attention_part part,
                                 int64_t length) {
  int64_t depth_tiles = ap_max(ap_ceil_div(larger_depth(a), AP_ATTENTION_TILE), 1);
  int64_t chunks = ap_min(depth_tiles, MAX_SLAB_CHUNKS);
  if (part != DV) /* it has come with dk */
    ap_line(w, "ap_attend%s<%s, %" PRId64 ">(&a%s);",
            part == OUT  ? ""
            : part == DQ ? "_dq"
                         : "_dkv",
            ap_element_type(a->dtype), chunks, a->backward ? ", (ap_query_facts *)scratch" : "");
  return ap_times(w, ap_ceil_div(length, AP_ATTENTION_TILE), ap_ceil_div(depth_tiles, chunks));
}

/* The same. Sizes count squares of 16, and are the largest that leave no register to spill. */
static int64_t write_flash_call(ap_writer *w, const ap_attention *a, attention_part part,
                                int64_t length) {
  int64_t width = ap_ceil_div(larger_depth(a), 16), slab = width, count = 2;
  bool is_plain = !a->has_dropout && !a->has_documents && a->softcap == 0;
  if (width > 8) {
    width = ap_round_up(width, 4);
    slab = part == OUT || part == DV ? width / 2 : 4;
    count = 1;
  } else if (part == OUT && width <= 4 && is_plain) {
    count = 4;
  } else if (!is_plain && (part == DK_AND_DV || (part != OUT && width > 6))) {
    count = 1;
  }
  const char *sizes = ap_say(w, "%" PRId64 ", %" PRId64 ", %" PRId64, width, slab, count);
  if (part == OUT)
    ap_line(w, "ap_flash_forward<%s>(&a);", sizes);
  else if (part == DQ)
    ap_line(w, "ap_flash_dq<%s>(&a, (ap_flash_facts *)scratch);", sizes);
  else
    ap_line(w, "ap_flash_dkv<%s, %d, %d>(&a, (ap_flash_facts *)scratch);", sizes, part != DV,
            part != DK);
  return ap_ceil_div(length, FLASH_ROWS) * (width / slab);
}

/* Scratch space has the facts of the backward pass's queries, and then the tiles' documents. */
static int64_t facts_bytes(ap_writer *w, const ap_attention *a) {
  enum { QUERY_FACTS_BYTES = 16 };
  int64_t planes = ap_times(w, a->batch.largest, a->heads.largest);
  int64_t queries = ap_max(ap_times(w, planes, a->queries.largest), 1);
  return a->backward ? ap_times(w, queries, QUERY_FACTS_BYTES) : 0;
}

static void begin_attention(ap_writer *w, const ap_attention *a) {
  ap_attention_begin(w, a);
  if (a->has_documents)
    ap_line(w, "a.tile_documents = (char *)scratch + %" PRId64 ";", facts_bytes(w, a));
}

static void write_tile_documents(ap_writer *w, const ap_attention *a) {
  int64_t tiles =
      ap_ceil_div(a->queries.largest, AP_ATTENTION_TILE) + ap_ceil_div(a->keys, AP_ATTENTION_TILE);
  tiles = ap_max(ap_times(w, a->batch.largest, tiles), 1);
  w->out->scratch_bytes = ap_plus(w, facts_bytes(w, a), ap_times(w, tiles, AP_DOCUMENT_SPAN_BYTES));
  begin_attention(w, a);
  ap_line(w, "ap_find_tile_documents(&a);");
  set_grid(w, tiles, 1);
  ap_launch_end(w);
}

/* A plan serves every GPU, so the source chooses between the calls. Either works on any grid. */
static void write_attention(ap_writer *w, const ap_attention *a, attention_part part) {
  bool of_queries = part == OUT || part == DQ;
  int64_t length = of_queries ? a->queries.largest : a->keys, shares;
  int64_t planes = ap_times(w, a->batch.largest, (of_queries ? a->heads : a->kv_heads).largest);
  begin_attention(w, a);
  if (suits_tensor_cores(a)) {
    ap_line(w, "#ifdef AP_HAS_BF16");
    shares = write_flash_call(w, a, part, length);
    ap_line(w, "#else");
    write_scalar_call(w, a, part, length);
    ap_line(w, "#endif");
  } else {
    shares = write_scalar_call(w, a, part, length);
  }
  set_grid(w, ap_times(w, planes, shares), BLOCK);
  ap_launch_end(w);
}

static ap_status attention(const ap_attention *a, ap_arena *arena, ap_error *err,
                           ap_launches *out) {
  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS];
  ap_writer w = ap_writer_start(&idiom, ap_attention_signature(a, room), arena, out);
  /* As the fallback of a library call, it is given that call's workspace. */
  out->scratch_bytes = ap_max(facts_bytes(&w, a), a->dtype == AP_BF16 && !a->has_dropout);
  if (a->has_documents)
    write_tile_documents(&w, a);
  if (!a->backward) {
    write_attention(&w, a, OUT);
    return ap_writer_finish(&w, err);
  }
  write_attention(&w, a, DQ);
  if (suits_tensor_cores(a) && larger_depth(a) > MAX_JOINT_DEPTH) {
    write_attention(&w, a, DK);
    write_attention(&w, a, DV);
  } else {
    write_attention(&w, a, DK_AND_DV);
  }
  return ap_writer_finish(&w, err);
}

static ap_status scatter(const ap_scatter *s, ap_arena *arena, ap_error *err, ap_launches *out) {
  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS];
  ap_writer w = ap_writer_start(&idiom, ap_scatter_signature(s, room), arena, out);
  out->scratch_bytes = ap_scatter_link_bytes(&w, s);

  ap_scatter_begin(&w, s);
  ap_line(&w, "ap_link_ids(&s, (ap_i64 *)scratch);");
  int64_t busiest = ap_max(ap_scatter_ids(&w, s), s->table_rows.largest);
  set_grid(&w, ap_power_of_two(busiest / WARP, MAX_LINKING_WARPS), WARP);
  ap_launch_end(&w);

  int64_t lanes =
      s->width.cut == AP_NO_CUT ? ap_gcd(s->width.largest, 16 / ap_dtype_bytes(s->dtype)) : 1;
  ap_scatter_begin(&w, s);
  ap_line(&w, "ap_sum_linked<%s, %" PRId64 ">(&s, (ap_i64 *)scratch);", ap_element_type(s->dtype),
          lanes);
  set_grid(&w, ap_times(&w, s->table_rows.largest, s->width.largest / lanes), 1);
  ap_launch_end(&w);
  return ap_writer_finish(&w, err);
}

static ap_status slices(const ap_slices *kernel, ap_arena *arena, ap_error *err, ap_launches *out) {
  return ap_render_slices(&idiom, kernel, arena, err, out);
}

const ap_renderer ap_cuda_renderer = {prelude, loops, attention, scatter, slices};
