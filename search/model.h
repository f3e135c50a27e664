/* A program's forward pass, as the search sees it.
 *
 * The ops' rules say which dims of their tensors are split together. Following that through the
 * whole program sorts all dims into *families*, such as the batch, one layer's heads, or the
 * vocabulary. A layout for tensor parallelism is a choice of families, so it owes nothing to names.
 */
#ifndef AP_SEARCH_MODEL_H
#define AP_SEARCH_MODEL_H

#include "passes/passes.h"
#include "passes/work.h"

typedef struct ap_family {
  struct ap_family *parent; /* NULL for the one that stands for all its members */
  int64_t least_size;       /* of the factors that it is made of */
  int64_t divisor;          /* divides those that are only part of a dim; 0 if none is */
  bool is_in_input, is_batch, is_experts, is_twice_in_a_tensor;
  double weight_bytes;
  double seconds, traffic_bytes; /* of the work that a split of it divides, and what that moves */
  AP_VEC(struct ap_model_op *) ops; /* that a split of it divides */
  const struct ap_model_op *last_weighed;
  AP_VEC(struct ap_model_value *) weights;
} ap_family;

typedef struct ap_model_value {
  const ap_type *type;
  ap_family *dims[AP_MAX_DIMS];  /* NULL for a dim of size 1 */
  const char *name;              /* of an argument */
  const ap_shard_rule *rule;     /* the user's layout for it */
  const struct ap_model_op *op;  /* NULL for an argument */
  struct ap_model_value *viewed; /* whose bytes it has: itself, unless it is a view */
  bool is_batch, is_weight, is_param, has_gradient;
  bool is_saved;                /* for the backward pass */
  bool is_cheap;                /* to compute again from others that are saved */
  bool enters_layer;            /* so recomputation keeps it */
  const ap_family *summed_over; /* the last family that its gradient was counted for */
} ap_model_value;

typedef struct ap_model_op {
  ap_op op;
  ap_model_value **values; /* by tensor */
  ap_work work;
  double backward_factor;
  int64_t layer; /* -1 outside the numbered ones */
} ap_model_op;

typedef struct ap_model {
  ap_program *program;
  const ap_option_values *options;
  const ap_cluster *cluster;
  AP_VEC(ap_model_value *) values; /* the arguments first */
  int64_t num_arguments;
  AP_VEC(ap_model_op *) ops;
  AP_VEC(ap_family *) families;
  AP_VEC(const char *) layers; /* scopes */
  int64_t rows;                /* of the batch; 0 if there is none */
  int64_t tokens;              /* dim 1 of the batch, if attention runs along it; otherwise 0 */
  int64_t experts;             /* the fewest of any stack; 0 if there is none */
  int64_t heavy_ops;
} ap_model;

/* Of a function with its final dtypes. The program owns it. */
AP_NODISCARD ap_status ap_read_model(ap_program *program, MlirOperation function,
                                     const ap_option_values *options, ap_model *out_model);

static inline double ap_value_bytes(const ap_model_value *value) {
  return ap_type_whole_bytes(value->type);
}

/* -1 if no dim is in the family. */
int ap_dim_in(const ap_model_value *value, const ap_family *family);

/* The families that an axis of tensor parallelism splits. */
typedef struct ap_splits {
  int64_t degree;
  ap_map chosen;
  double traffic_bytes; /* of the tensors that are summed or gathered, in both passes */
  int64_t collectives;
} ap_splits;

/* The families of the dims that the user's layouts split over `axis` come first. */
AP_NODISCARD ap_status ap_choose_splits(const ap_model *model, const char *axis, int64_t degree,
                                        ap_splits *out_splits);
/* -1 if the value is whole. */
int ap_split_dim(const ap_splits *splits, const ap_model_value *value);

#endif
