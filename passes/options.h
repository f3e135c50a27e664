/* The options as passes read them. Free of MLIR. */
#ifndef AP_PASSES_OPTIONS_H
#define AP_PASSES_OPTIONS_H

#include "autopar/options.h"
#include "base/layout.h"
#include "timing/cluster.h"

enum { AP_MAX_OVERLAP_PIECES = 16 };

#define AP_ADAMW_DECAY 0.01

typedef enum ap_optimizer {
  AP_FORWARD_ONLY,
  AP_OPTIMIZER_NONE,
  AP_OPTIMIZER_SGD,
  AP_OPTIMIZER_ADAMW,
  AP_OPTIMIZER_OWN,
} ap_optimizer;

typedef enum ap_context_method {
  AP_CONTEXT_CHEAPEST,
  AP_CONTEXT_GATHER,
  AP_CONTEXT_HEADS,
  AP_CONTEXT_RING,
} ap_context_method;

/* One --shard. Axes stay names until the program's meshes are known. */
typedef struct ap_shard_rule {
  const char *text, *glob;
  int num_dims;
  int num_axes[AP_MAX_DIMS];
  const char *axes[AP_MAX_DIMS][AP_MAX_AXES];
} ap_shard_rule;

enum { AP_MAX_MICRO_BATCHES = 4096, AP_MAX_CHUNKS = 64, AP_MAX_LOSS_CHUNKS = 32 };

typedef struct ap_option_values {
  const ap_mesh *mesh; /* NULL if not given */
  AP_VEC(ap_shard_rule) shards;
  AP_VEC(ap_shard_rule) held; /* each `glob` is MESH:NAME */
  ap_optimizer optimizer;
  double learning_rate, betas[2], eps, momentum;
  double weight_decay; /* negative for the optimizer's own default */
  double clip_norm;    /* 0 for no clipping */
  double expert_capacity;
  int64_t zero;
  const char *zero_axis, *sequence_axis, *context_axis, *pipeline_axis; /* NULL if not given */
  ap_context_method context_method;
  bool keep_gathered, recomputes_cheap, amp, grad_norm, independent;
  AP_VEC(const char *) recompute;
  int64_t micro_batches, chunks;
  int64_t overlap_pieces, loss_chunks; /* 0 if not given */
  const char *schedule;                /* NULL for the default */
  int64_t rank;                        /* -1 if not given */
  ap_target target;
  ap_switches switches;
  const ap_cluster *cluster; /* NULL if not given */
} ap_option_values;

/* Terminated, or empty. It grows in place, since a large model may have a rule for each weight. */
typedef AP_VEC(char) ap_option_text;

struct ap_options {
  ap_arena arena;
  ap_option_values values;
  AP_VEC(ap_setting) given;  /* each accepted call of ap_options_set(), in order */
  ap_option_text *canonical; /* by index of the option */
};

/* Sets all that `more` was given, in its order. */
AP_NODISCARD ap_status ap_options_extend(ap_options *options, const ap_options *more,
                                         ap_error *err);

/* As ap_option_info_at(), with the options that only a pass takes. */
const ap_option_info *ap_any_option_at(int index);

/* The canonical value that means the same as leaving the option out, or NULL if none does.
 * `optimizer` is that option's value, or NULL. */
const char *ap_option_default(const char *name, const char *optimizer);

#define AP_CONTEXT_AXIS "cp"
/* Whether --mesh has that axis, and no other flag has a use for it. */
bool ap_offers_context_axis(const ap_option_values *values);

/* Whether the option decides where work happens, rather than what is computed. */
bool ap_option_spreads_work(const char *name);

#endif
