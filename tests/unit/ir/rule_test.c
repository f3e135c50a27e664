/* Sharding rules: which layouts an op accepts, and which placements are offered for it. */
#include "ir/context.h"
#include "ir/ops/builtin.h"
#include "ir/placement.h"
#include "tests/unit/base/world.h"
#include "tests/unit/unit.h"

/* As lists of axes. */
enum { WHOLE = 0, X = 1, Y = 2, XY = 0x21 };
static world w = {.state = 4};
static const ap_mesh *mesh;

static void prepare(void) { mesh = world_grid(&w, 2, 2, 1); }
static void release(void) { ap_arena_release(&w.arena); }

static const ap_type *tensor(ap_dims shape) {
  ap_type *type = ap_arena_array(&w.arena, 1, sizeof *type);
  ck_assert(type);
  type->rank = shape.count;
  memcpy(type->shape, shape.at, sizeof shape.at);
  return type;
}

/* An op with one result, which is the last of the shapes, and with no attribute set. */
static ap_op op_of(const char *name, int num_tensors, const ap_dims *shapes) {
  static const ap_attr unset[AP_MAX_ATTRS];
  const ap_type **tensors = ap_arena_array(&w.arena, num_tensors, sizeof(const ap_type *));
  ck_assert(tensors);
  for (int i = 0; i < num_tensors; i++)
    tensors[i] = tensor(shapes[i]);
  return (ap_op){.def = ap_find_row(&ap_builtin_ops, ap_ref(name)),
                 .num_operands = num_tensors - 1,
                 .num_results = 1,
                 .tensors = tensors,
                 .attrs = unset};
}

#define OP(name, ...) op_of((name), AP_COUNT(((ap_dims[]){__VA_ARGS__})), (ap_dims[]){__VA_ARGS__})
#define SPLIT(...) ((ap_layout){.mesh = mesh, .dims = {__VA_ARGS__}})
#define SUM(axes, ...) ap_layout_with_pending(SPLIT(__VA_ARGS__), ap_axes_set(axes), AP_SUM)
#define FITS(op, ...) ap_match_placement(&(op), (ap_layout[]){__VA_ARGS__}, &placement)

static ap_placement placement;

START_TEST(a_product_splits_any_letter) {
  ap_op op = OP("ap.matmul", AP_DIMS(8, 6), AP_DIMS(6, 4), AP_DIMS(8, 4));
  ck_assert(FITS(op, SPLIT(X, WHOLE), SPLIT(WHOLE, Y), SPLIT(X, Y)));
  ck_assert(FITS(op, SPLIT(X, Y), SPLIT(Y, WHOLE), SUM(Y, X, WHOLE)));
  ck_assert(!FITS(op, SPLIT(X, Y), SPLIT(Y, WHOLE), SPLIT(X, WHOLE)));
  ck_assert(!FITS(op, SPLIT(X, WHOLE), SPLIT(WHOLE, X), SPLIT(X, WHOLE)));
}

START_TEST(a_product_is_linear_in_one_operand_at_a_time) {
  ap_op op = OP("ap.matmul", AP_DIMS(8, 6), AP_DIMS(6, 4), AP_DIMS(8, 4));
  ck_assert(FITS(op, SPLIT(WHOLE), SUM(X, WHOLE), SUM(X, WHOLE)));
  ck_assert(!FITS(op, SUM(X, WHOLE), SUM(X, WHOLE), SUM(X, WHOLE)));
}

START_TEST(a_broadcast_dim_stays_whole) {
  ap_op op = OP("ap.add", AP_DIMS(8, 1), AP_DIMS(4), AP_DIMS(8, 4));
  ck_assert(FITS(op, SPLIT(X, WHOLE), SPLIT(Y), SPLIT(X, Y)));
  ck_assert(!FITS(op, SPLIT(X, Y), SPLIT(Y), SPLIT(X, Y)));
}

static bool keep_first(void *context, const ap_placement *offer) {
  *(ap_placement *)context = *offer;
  return false;
}

static ap_placement most_split(const ap_op *op, ap_layout first_operand) {
  ap_placement first = {0};
  ap_visit_placements(op, mesh, 1, &(ap_suggestion){0, &first_operand}, keep_first, &first);
  return first;
}

START_TEST(a_split_row_costs_statistics) {
  ap_op op = OP("ap.rms_norm", AP_DIMS(8, 4), AP_DIMS(4), AP_DIMS(8, 4));
  ap_placement rows = most_split(&op, SPLIT(X, WHOLE)), tiles = most_split(&op, SPLIT(X, Y));
  ck_assert(rows.parts == 2 && rows.statistic_bytes == 0);
  ck_assert(tiles.parts == 4 && tiles.statistic_bytes > 0);
  ck_assert(tiles.layouts[1].dims[0] == Y && !tiles.layouts[2].pending);
  /* An all-reduce, between two ranks, of one number for each of their four rows. */
  ck_assert_int_eq(tiles.statistic_bytes, 4 * sizeof(float));
}

START_TEST(attention_splits_keys_only_by_whole_heads) {
  ap_dims q = AP_DIMS(1, 4, 8, 8), kv = AP_DIMS(1, 2, 8, 8);
  ap_op op = OP("ap.attention", q, kv, kv, q);
  ap_layout by_two = SPLIT(WHOLE, X), by_four = SPLIT(WHOLE, XY), rows = SPLIT(WHOLE, WHOLE, X);
  ck_assert(FITS(op, by_two, by_two, by_two, by_two));
  ck_assert(FITS(op, by_four, by_two, by_two, by_four));
  ck_assert(!FITS(op, by_four, by_four, by_four, by_four));
  ck_assert(FITS(op, rows, SPLIT(WHOLE), SPLIT(WHOLE), rows));
  ck_assert(!FITS(op, rows, rows, rows, rows));
}

typedef struct audit {
  const ap_op *op;
  int offered, split;
} audit;

/* A reshape moves no data, so each rank must hold the same elements before and after it. */
static bool audit_reshape(void *context, const ap_placement *offer) {
  audit *a = context;
  ap_type from = ap_type_in(a->op->tensors[0], &offer->layouts[0]);
  ap_type to = ap_type_in(a->op->tensors[1], &offer->layouts[1]);
  int64_t misplaced = 0;
  for (int rank = 0; rank < WORLD_RANKS; rank++)
    misplaced += world_lacking_bytes(&from, &to, rank) + world_lacking_bytes(&to, &from, rank);
  ck_assert_msg(!misplaced && from.layout.pending == to.layout.pending, "%s in %s is not %s in %s",
                ap_shape_phrase(&from).text, ap_layout_phrase(&from).text,
                ap_shape_phrase(&to).text, ap_layout_phrase(&to).text);
  ck_assert(ap_match_placement(a->op, offer->layouts, &placement));
  a->offered++;
  a->split += offer->parts > 1;
  return true;
}

static ap_dims draw_factoring(int64_t elements) {
  ap_dims shape = {.count = 1 + (int)world_draw(&w, 4)};
  for (int dim = 0; dim < shape.count; elements /= shape.at[dim++])
    do
      shape.at[dim] = dim + 1 == shape.count ? elements : 1 + world_draw(&w, elements);
    while (elements % shape.at[dim] != 0);
  return shape;
}

START_TEST(every_placement_of_a_reshape_keeps_the_elements_in_place) {
  static const int64_t totals[] = {10, 24, 30, 36, 64};
  enum { TRIALS = 2000 };
  int split = 0;
  for (int trial = 0; trial < TRIALS; trial++) {
    ap_dims shapes[2];
    ap_layout layouts[2];
    mesh = world_mesh(&w);
    for (int i = 0; i < 2; i++) {
      shapes[i] = draw_factoring(totals[trial % AP_COUNT(totals)]);
      layouts[i] = world_layout(&w, mesh, shapes[i].count, true);
    }
    ap_op op = op_of("ap.reshape", 2, shapes);
    audit a = {.op = &op};
    ap_visit_placements(&op, mesh, 2, (ap_suggestion[]){{0, &layouts[0]}, {1, &layouts[1]}},
                        audit_reshape, &a);
    ck_assert_int_gt(a.offered, 0);
    split += a.split > 0;
  }
  /* A rule that never splits would pass the rest. */
  ck_assert_int_gt(split, TRIALS / 10);
}

START_TEST(every_row_is_an_op_of_the_dialect) {
  MlirContext context = ap_context_create();
  for (int group = 0; group < ap_builtin_ops.num_groups; group++)
    for (const ap_op_def *def = ap_builtin_ops.groups[group]; def->name; def++) {
      ck_assert_msg(mlirContextIsRegisteredOperation(context, ap_ref(def->name)), "%s", def->name);
      ck_assert_ptr_eq(ap_find_row(&ap_builtin_ops, ap_ref(def->name)), def);
    }
  mlirContextDestroy(context);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("rules");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, prepare, release);
  tcase_add_test(tests, a_product_splits_any_letter);
  tcase_add_test(tests, a_product_is_linear_in_one_operand_at_a_time);
  tcase_add_test(tests, a_broadcast_dim_stays_whole);
  tcase_add_test(tests, a_split_row_costs_statistics);
  tcase_add_test(tests, attention_splits_keys_only_by_whole_heads);
  tcase_add_test(tests, every_placement_of_a_reshape_keeps_the_elements_in_place);
  tcase_add_test(tests, every_row_is_an_op_of_the_dialect);
  suite_add_tcase(suite, tests);
  return suite;
}
