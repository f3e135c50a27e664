#include "runtime/plan/attention.h"

#include "base/checked.h"

/* Beyond this, tiles are taken together, so that no plan takes long to count. */
enum { MAX_COUNTED_TILES = 1 << 14 };

ap_tokens ap_zigzag_block(int64_t length, int64_t blocks, int64_t block) {
  int64_t size = ap_ceil_div(length, blocks), half = size / 2;
  return (ap_tokens){ap_cut_range(length, blocks, block).extent, block * half, half,
                     ap_max(length - (block + 1) * size, 0)};
}

static int64_t tokens_before(const ap_tokens *tokens, int64_t position) {
  int64_t count = position - tokens->first;
  if (count > tokens->split)
    count = ap_max(count - tokens->gap, tokens->split);
  return ap_max(ap_min(count, tokens->count), 0);
}

ap_range ap_visible_keys(const int64_t *numbers, const ap_tokens *keys, int64_t first,
                         int64_t last) {
  int64_t window = numbers[AP_ATTENTION_WINDOW], ahead = numbers[AP_ATTENTION_CAUSAL] ? 1 : window;
  int64_t begin = window ? tokens_before(keys, first - window + 1) : 0;
  return (ap_range){begin, (ahead ? tokens_before(keys, last + ahead) : keys->count) - begin};
}

ap_status ap_check_tiles(const ap_instruction *instruction, ap_error *err) {
  const int64_t *n = instruction->tiles.items;
  if (instruction->tiles.count == 0)
    return AP_OK;
  bool fits = instruction->tiles.count == AP_TILES_NUMBERS;
  for (int i = 0; fits && i < AP_TILES_NUMBERS; i++) {
    bool is_cut = i == AP_TILES_BATCH_CUT || i == AP_TILES_HEAD_CUT || i == AP_TILES_QUERY_CUT;
    fits =
        is_cut ? n[i] >= -1 && n[i] < instruction->num_cuts : n[i] >= 0 && n[i] <= AP_MAX_ELEMENTS;
  }
  if (fits && n[AP_TILES_HEIGHT] > 0 && n[AP_ATTENTION_ZIGZAG] <= AP_MAX_RANKS &&
      n[AP_ATTENTION_RING_STEP] <= n[AP_ATTENTION_ZIGZAG])
    return AP_OK;
  return ap_fail(err, AP_INVALID, "its tiles are not those of an attention");
}

/* The rank's block of the dim whose size is that entry of the tiles. Its cut is the next. */
static ap_range block_of(const ap_plan *plan, const ap_instruction *instruction, int64_t rank,
                         int entry) {
  int64_t size = instruction->tiles.items[entry], cut = instruction->tiles.items[entry + 1];
  if (cut < 0)
    return (ap_range){0, size};
  const ap_mesh *mesh = &plan->meshes[instruction->mesh];
  ap_axes axes = instruction->cuts[cut].axes;
  return ap_cut_range(size, ap_mesh_parts(mesh, axes),
                      ap_mesh_index(mesh, ap_mesh_position(mesh, rank), axes));
}

int64_t ap_attention_flops(const ap_plan *plan, const ap_instruction *instruction, int64_t rank) {
  const int64_t *n = instruction->tiles.items;
  ap_range own = block_of(plan, instruction, rank, AP_TILES_QUERIES);
  ap_tokens queries = {.count = own.extent, .first = own.offset},
            keys = {.count = n[AP_TILES_KEYS]};
  int64_t blocks = n[AP_ATTENTION_ZIGZAG], step = n[AP_ATTENTION_RING_STEP];
  if (blocks > 0 && own.extent > 0) {
    int64_t block = own.offset / ap_ceil_div(n[AP_TILES_QUERIES], blocks);
    queries = ap_zigzag_block(n[AP_TILES_QUERIES], blocks, block);
    if (step > 0)
      keys = ap_zigzag_block(n[AP_TILES_QUERIES], blocks, (block + blocks + 1 - step) % blocks);
  }
  int64_t height = ap_max(n[AP_TILES_HEIGHT], queries.count / MAX_COUNTED_TILES), flops = 0;
  for (int64_t first = 0; first < queries.count; first += height) {
    int64_t count = ap_min(height, queries.count - first), scores;
    ap_range seen = ap_visible_keys(n, &keys, ap_token_position(&queries, first),
                                    ap_token_position(&queries, first + count - 1));
    if (!ap_checked_mul(count, seen.extent, &scores) || !ap_checked_add(flops, scores, &flops))
      return INT64_MAX;
  }
  bool fits =
      ap_checked_mul(flops, block_of(plan, instruction, rank, AP_TILES_BATCH).extent, &flops) &&
      ap_checked_mul(flops, block_of(plan, instruction, rank, AP_TILES_HEADS).extent, &flops) &&
      ap_checked_mul(flops, n[AP_TILES_SCORE_FLOPS], &flops);
  return fits ? flops : INT64_MAX;
}
