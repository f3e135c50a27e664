/* A tensor's global shape, how it is spread over a mesh, and the box that each rank holds.
 *
 * A rank stores its block dense and row-major, whatever the block's size. */
#ifndef AP_BASE_LAYOUT_H
#define AP_BASE_LAYOUT_H

#include "autopar/tensor.h"
#include "base/mesh.h"
#include "base/text.h"

/* Bounds every tensor, counting an empty dim as 1, so products of its sizes cannot overflow. */
#define AP_MAX_ELEMENTS (INT64_C(1) << 48)

/* Plans store these numbers. */
typedef enum ap_reduction { AP_SUM = 0, AP_MAX = 1, AP_MIN = 2 } ap_reduction;

/* Unused entries are zero and neither struct has padding, so both compare and hash as bytes. */
typedef struct ap_layout {
  const ap_mesh *mesh; /* NULL while the compiler has not decided */
  ap_axes dims[AP_MAX_DIMS];
  ap_axis_set pending;    /* the value is the reduction of what the ranks on these axes hold */
  ap_reduction reduction; /* AP_SUM when nothing is pending */
} ap_layout;

typedef struct ap_type {
  ap_dtype dtype;
  int rank;
  int64_t shape[AP_MAX_DIMS];
  ap_layout layout;
} ap_type;

typedef struct ap_range {
  int64_t offset, extent;
} ap_range;

typedef struct ap_box {
  int rank;
  ap_range dims[AP_MAX_DIMS];
} ap_box;

int64_t ap_dtype_bytes(ap_dtype dtype);
const char *ap_dtype_name(ap_dtype dtype);
static inline bool ap_dtype_is_float(ap_dtype dtype) { return dtype == AP_F32 || dtype == AP_BF16; }
const char *ap_reduction_name(ap_reduction reduction);

bool ap_layout_equal(const ap_layout *a, const ap_layout *b);
/* The axes that split some dim. */
ap_axis_set ap_layout_split_axes(const ap_layout *layout);
/* The axes that neither split a dim nor are pending. */
ap_axis_set ap_layout_copy_axes(const ap_layout *layout);
/* `layout` with only these axes pending. */
ap_layout ap_layout_with_pending(ap_layout layout, ap_axis_set pending, ap_reduction reduction);
/* Neither split nor pending over these. */
ap_layout ap_layout_without(ap_layout layout, ap_axis_set axes);
static inline ap_layout ap_layout_resolved(ap_layout layout) {
  return ap_layout_with_pending(layout, 0, AP_SUM);
}

static inline ap_type ap_type_in(const ap_type *type, const ap_layout *layout) {
  ap_type moved = *type;
  moved.layout = *layout;
  return moved;
}

/* Whether `fine` parts cut each of `coarse` parts on its own. 10 in 3,3,3,1 does not nest in 5,5.
 */
bool ap_cuts_nest(int64_t size, int64_t coarse, int64_t fine);

/* Holds a type from outside to the limits above, and its layout, if any, to its mesh. */
AP_NODISCARD ap_status ap_type_check(const ap_type *type, ap_error *err);
bool ap_type_equal(const ap_type *a, const ap_type *b);
bool ap_type_same_shape(const ap_type *a, const ap_type *b);
int64_t ap_type_elements(const ap_type *type);
/* Of the whole tensor, for estimates. */
double ap_type_whole_bytes(const ap_type *type);

/* The size of a dim in the first block, which is the largest. */
int64_t ap_type_block_extent(const ap_type *type, int dim);
int64_t ap_type_block_elements(const ap_type *type);
int64_t ap_type_block_bytes(const ap_type *type);

/* Block `index` of a dim cut into `parts`. An empty block starts at `size`. */
ap_range ap_cut_range(int64_t size, int64_t parts, int64_t index);
/* Stores the block of `rank`. False, and an empty box of one dim, for a rank outside the mesh. */
bool ap_type_block(const ap_type *type, int64_t rank, ap_box *out_box);

int64_t ap_box_elements(const ap_box *box);
/* For boxes of equal rank. */
ap_box ap_box_intersect(const ap_box *a, const ap_box *b);

/* As "[dp, _, x+y] sum(tp)". */
void ap_layout_print(ap_text *text, const ap_type *type);
/* As "dp+tp", or "_" for no axis. */
void ap_axes_print(ap_text *text, const ap_mesh *mesh, ap_axes axes);

/* For messages: "8x4xf32", and the form of ap_layout_print(). Long text is cut short. */
typedef struct ap_phrase {
  char text[256];
} ap_phrase;
/* The start of a name, safe to print. */
ap_phrase ap_name_phrase(const char *name);
ap_phrase ap_shape_phrase(const ap_type *type);
ap_phrase ap_layout_phrase(const ap_type *type);

#endif
