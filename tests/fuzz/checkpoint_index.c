/* A checkpoint's index, as it is and with its checksum put right, so that changes reach the parser.
 * In one that is accepted, the pieces must tile each tensor, and it must be stored unchanged. */
#include <string.h>

#include "runtime/checkpoint/index.h"
#include "tests/fuzz/target.h"

static void check_pieces(const ap_checkpoint_index *index, const ap_saved_tensor *tensor) {
  int64_t elements = 0;
  for (int64_t piece = 0; piece < tensor->num_pieces; piece++) {
    int64_t shard = tensor->shards[piece];
    HOLDS(shard >= 0 && shard < index->num_shards && index->shards[shard].bytes > 0);
    ap_box box = ap_saved_piece_box(tensor, piece);
    HOLDS(ap_box_elements(&box) > 0);
    HOLDS(ap_saved_piece_at(tensor, &box) == piece - piece % tensor->addends);
    elements += piece % tensor->addends == 0 ? ap_box_elements(&box) : 0;
  }
  HOLDS(elements == ap_type_elements(&tensor->type));
}

static void store_twice(const ap_checkpoint_index *index, ap_arena *arena) {
  ap_error err;
  ap_checkpoint_index again;
  ap_text first, second;
  HOLDS(ap_checkpoint_index_encode(index, &err, &first) == AP_OK);
  HOLDS(ap_checkpoint_index_decode(first.data, first.length, arena, &err, &again) == AP_OK);
  HOLDS(ap_checkpoint_index_encode(&again, &err, &second) == AP_OK);
  HOLDS(first.length == second.length && memcmp(first.data, second.data, first.length) == 0);
  ap_text_release(&first);
  ap_text_release(&second);
}

static void try_index(const char *bytes, size_t size) {
  ap_error err = {""};
  ap_arena arena = {0};
  ap_checkpoint_index index;
  if (ap_checkpoint_index_decode(bytes, size, &arena, &err, &index) == AP_OK) {
    HOLDS(index.steps_done >= 0);
    for (int64_t i = 0; i < index.num_tensors; i++)
      check_pieces(&index, &index.tensors[i]);
    store_twice(&index, &arena);
  } else {
    HOLDS(*err.message && !strchr(err.message, '\n'));
  }
  ap_arena_release(&arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const size_t seal_bytes = strlen("\"checksum\": \"0123456789abcdef\"}\n");
  try_index((const char *)data, size);
  ap_text sealed = {0};
  ap_text_append(&sealed, data, size > seal_bytes ? size - seal_bytes : size);
  ap_checkpoint_index_seal(&sealed);
  HOLDS(!sealed.failed);
  try_index(sealed.data, sealed.length);
  ap_text_release(&sealed);
  return 0;
}
