/* An optimizer is a function from a weight, its gradient and its state to their next values. The
 * program brings it, or the options name a built-in one. */
#ifndef AP_PASSES_TRAIN_UPDATE_H
#define AP_PASSES_TRAIN_UPDATE_H

#include "passes/passes.h"

/* On a parameter, the symbol of its update function. On that function, a mark. */
#define AP_UPDATE_FUNCTION "ap.optimizer"
#define AP_GROUP_TABLE "optimizer.groups"

enum { AP_MAX_GROUPS = 1 << 16 };

/* A function's values are numbered: these two, its states, its settings, its ops' results. */
enum { AP_WEIGHT, AP_GRADIENT, AP_FIRST_STATE };

typedef struct ap_update_op {
  ap_op op;
  int *operands;
} ap_update_op;

typedef struct ap_update_function {
  MlirBlock body;
  int num_states, num_settings, num_arguments, num_ops;
  const char **state_names;
  int *next; /* of the weight, and then of each state */
  ap_update_op *ops;
  const ap_type **types; /* by value */
  bool *is_shared;       /* by value: it is the same for all the parameters of a group */
  /* The ops that one rank runs for a whole parameter: its matrix products and what lies among them.
   * Both are `num_ops` if there are none. */
  int first_dealt, after_dealt;
} ap_update_function;

/* A function of scalars serves each element of any parameter. */
static inline bool ap_is_elementwise(const ap_update_function *f) {
  return f->types[AP_WEIGHT]->rank == 0;
}

AP_NODISCARD ap_status ap_read_update_function(ap_program *program, MlirOperation function,
                                               ap_update_function *out_function);
/* For a function whose `body`, `num_states` and `state_names` are set. */
AP_NODISCARD ap_status ap_index_update_function(ap_program *program, const MlirValue *next,
                                                ap_update_function *function);

/* The optimizer that the options name, with their numbers or with those of a group. The caller
 * destroys its `body`, also on failure. */
AP_NODISCARD ap_status ap_make_built_in(ap_program *program, const ap_option_values *options,
                                        bool reads_group, MlirLocation location,
                                        ap_update_function *out_function);

/* A function while it is built for one parameter. */
typedef struct ap_update {
  const ap_update_function *function;
  /* Room for two of each value. The caller sets the weight, the gradient and the states. */
  MlirValue *values;
  MlirValue *shared; /* kept from one parameter of a group to the next */
  MlirValue table;   /* whose row `group` holds the settings */
  int64_t group;
  MlirValue skipped;   /* counts the steps that left out their update; may be null */
  const ap_mesh *home; /* the parameter's */
  const ap_mesh *own;  /* of the one rank that runs the dealt ops, or NULL */
} ap_update;

/* These come first, so that the ops on the parameter make one kernel. */
void ap_build_shared_values(ap_builder *builder, ap_update *update);

/* So that no rank waits for another's products, several updates take each phase in turn. */
typedef enum ap_update_phase { AP_BEFORE_DEALT, AP_DEALT, AP_AFTER_DEALT } ap_update_phase;
void ap_build_update_phase(ap_builder *builder, ap_update *update, ap_update_phase phase);

/* After the last phase: the next value of the weight or of a state. */
MlirValue ap_build_next(ap_builder *builder, ap_update *update, int argument);

/* The type of that state, split where the gradient is split along a dim that both have. */
ap_type ap_state_type(const ap_update_function *function, int state, const ap_type *gradient);

/* The argument's `ap.group`, or -1 if it has none. */
AP_NODISCARD ap_status ap_read_group(MlirOperation function, int64_t argument, ap_error *err,
                                     int64_t *out_group);

#endif
