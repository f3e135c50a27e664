/* A checkpoint's index: what was saved, and which shard holds each piece.
 * docs/reference/checkpoints.md gives the format. */
#ifndef AP_RUNTIME_CHECKPOINT_INDEX_H
#define AP_RUNTIME_CHECKPOINT_INDEX_H

#include "autopar/options.h"
#include "base/layout.h"

enum { AP_CHECKPOINT_VERSION = 2, AP_MAX_INDEX_BYTES = 64 << 20 };

/* The file that one rank wrote. */
typedef struct ap_shard {
  int64_t bytes; /* 0 if the rank had nothing to write, and there is no file */
  uint64_t checksum;
} ap_shard;

/* A tensor is cut into a grid of blocks, none of them empty. A block is one piece or, if a
 * reduction is pending, one for each addend. */
typedef struct ap_saved_tensor {
  const char *name;
  ap_binding_role role; /* a parameter, a buffer or state */
  ap_type type;         /* of its layout, only the reduction is set */
  int64_t block[AP_MAX_DIMS];
  int64_t addends;
  int64_t num_pieces;
  int64_t *shards; /* by block, row-major, and then by addend */
} ap_saved_tensor;

/* Weights that the run had, and that the checkpoint does not hold. */
typedef struct ap_frozen_tensor {
  const char *name;
  int64_t bytes;
  uint64_t checksum;
} ap_frozen_tensor;

typedef struct ap_checkpoint_index {
  int64_t steps_done, seed;
  const char *optimizer;
  int64_t num_notes;
  const ap_setting *notes; /* the saver's own; the library does not read them */
  int64_t num_shards;
  ap_shard *shards; /* by rank */
  int64_t num_tensors;
  ap_saved_tensor *tensors;
  int64_t num_frozen;
  ap_frozen_tensor *frozen;
  uint64_t checksum; /* set by decoding */
} ap_checkpoint_index;

/* How many blocks the dim has. */
int64_t ap_saved_blocks(const ap_saved_tensor *tensor, int dim);
/* The first piece of the block that holds the first element of `box`. */
int64_t ap_saved_piece_at(const ap_saved_tensor *tensor, const ap_box *box);
/* The elements that the piece stands for. */
ap_box ap_saved_piece_box(const ap_saved_tensor *tensor, int64_t piece);

/* The shard's file. It is named after its contents, so a save never overwrites what the previous
 * index needs with anything else. */
ap_phrase ap_shard_name(int64_t rank, uint64_t checksum);

/* The caller releases `*out_text`, even on failure. */
AP_NODISCARD ap_status ap_checkpoint_index_encode(const ap_checkpoint_index *index, ap_error *err,
                                                  ap_text *out_text);
/* Ends the members of an index with their checksum. */
void ap_checkpoint_index_seal(ap_text *text);

/* Takes any bytes. What `*out_index` points to is in `arena`. */
AP_NODISCARD ap_status ap_checkpoint_index_decode(const char *bytes, size_t size, ap_arena *arena,
                                                  ap_error *err, ap_checkpoint_index *out_index);

#endif
