/* Where a session holds the state, for a plan that must share it. See ap_options_share_state(). */
#ifndef AP_PASSES_LAYOUT_HELD_H
#define AP_PASSES_LAYOUT_HELD_H

#include "passes/passes.h"

typedef AP_VEC(ap_layout) ap_layouts;
typedef struct ap_held_layouts {
  ap_map by_name;
} ap_held_layouts;

/* Leaves out those on a mesh that the program lacks. */
AP_NODISCARD ap_status ap_read_held_layouts(ap_program *program, const ap_option_values *options,
                                            ap_held_layouts *out_held);

/* NULL unless the argument is a weight, a buffer or a state that the session holds. */
const ap_layouts *ap_held_copies(const ap_held_layouts *held, MlirOperation function,
                                 int64_t argument);
const ap_layout *ap_held_layout(const ap_held_layouts *held, MlirOperation function,
                                int64_t argument, const ap_mesh *mesh);

#endif
