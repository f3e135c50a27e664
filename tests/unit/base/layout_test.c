/* Meshes, lists of axes, and the blocks that layouts give. */
#include "tests/unit/base/world.h"
#include "tests/unit/unit.h"

enum { X, Y, Z };
static world w = {.state = 1};
static ap_error err;

static void release(void) { ap_arena_release(&w.arena); }

static ap_axes two(int major, int minor) {
  return ap_axes_join(ap_axes_one(major), ap_axes_one(minor));
}

START_TEST(lists_of_axes_keep_their_order_at_full_length) {
  ap_axes reversed = 0;
  for (int axis = AP_MAX_AXES - 1; axis >= 0; axis--)
    reversed = ap_axes_join(reversed, ap_axes_one(axis));
  ck_assert_int_eq(ap_axes_count(reversed), AP_MAX_AXES);
  ck_assert_uint_eq(ap_axes_set(reversed), 0xFF);
  for (int count = 0; count <= AP_MAX_AXES; count++) {
    ap_axes head = ap_axes_take(reversed, count);
    ck_assert_int_eq(ap_axes_count(head), count);
    ck_assert_uint_eq(ap_axes_join(head, ap_axes_drop(reversed, count)), reversed);
    ck_assert_uint_eq(ap_axes_common_prefix(head, reversed), head);
    ck_assert(ap_axes_start_with(reversed, head));
  }
  ck_assert_uint_eq(ap_axes_filter(reversed, 1 << X | 1 << Z), two(Z, X));
  ck_assert_uint_eq(ap_axes_of(1 << X | 1 << Z), two(X, Z));
  ck_assert(!ap_axes_start_with(two(X, Z), ap_axes_one(Z)));
}

START_TEST(positions_are_row_major) {
  const ap_mesh *mesh = world_grid(&w, 2, 3, 4);
  int64_t position = 1 * 12 + 2 * 4 + 1;
  ck_assert_int_eq(ap_mesh_parts(mesh, two(Z, X)), 8);
  ck_assert_int_eq(ap_mesh_index(mesh, position, two(X, Z)), 1 * 4 + 1);
  ck_assert_int_eq(ap_mesh_index(mesh, position, two(Z, X)), 1 * 2 + 1);
  ck_assert_int_eq(ap_mesh_move(mesh, position, two(Z, X), 3 * 2 + 0), 0 * 12 + 2 * 4 + 3);
  ck_assert_uint_eq(ap_mesh_wide_axes(world_grid(&w, 2, 1, 4)), 1 << X | 1 << Z);
}

static ap_mesh pair_of(const int64_t *ranks) {
  ap_mesh mesh = {.num_axes = 1, .axis_names = {"x"}, .shape = {2}, .ranks = ranks};
  ASSERT_OK(ap_mesh_finish(&mesh, 2, &w.arena, &err));
  return mesh;
}

START_TEST(listed_ranks_may_have_gaps_and_any_order) {
  static const int64_t ranks[][2] = {{5, 3}, {3, 5}, {4, 6}, {0, 1}};
  ap_mesh down = pair_of(ranks[0]), up = pair_of(ranks[1]), between = pair_of(ranks[2]);
  ap_mesh listed = pair_of(ranks[3]), implied = pair_of(NULL);
  static const int64_t positions[] = {-1, -1, -1, 1, -1, 0, -1};
  for (int rank = 0; rank < AP_COUNT(positions); rank++)
    ck_assert_int_eq(ap_mesh_position(&down, rank), positions[rank]);
  ck_assert(ap_mesh_overlap(&down, &up) && !ap_mesh_same_grid(&down, &up));
  ck_assert(!ap_mesh_overlap(&down, &between));
  ck_assert(ap_mesh_same_grid(&listed, &implied));
}

START_TEST(a_dim_is_cut_once_with_short_blocks_last) {
  static const ap_range ten[] = {{0, 3}, {3, 3}, {6, 3}, {9, 1}};
  static const ap_range five[] = {{0, 2}, {2, 2}, {4, 1}, {5, 0}};
  for (int i = 0; i < 4; i++) {
    ap_range cuts[] = {ap_cut_range(10, 4, i), ap_cut_range(5, 4, i)};
    ck_assert_mem_eq(&cuts[0], &ten[i], sizeof *cuts);
    ck_assert_mem_eq(&cuts[1], &five[i], sizeof *cuts);
  }
}

START_TEST(nesting_agrees_with_the_elements) {
  for (int64_t size = 0; size <= 40; size++)
    for (int64_t coarse = 1; coarse <= 6; coarse++)
      for (int64_t finer = 1; finer <= 6; finer++) {
        int64_t fine = coarse * finer;
        bool nests = true;
        for (int64_t i = 0; i < size; i++)
          nests &= i / ((size + fine - 1) / fine) / finer == i / ((size + coarse - 1) / coarse);
        ck_assert(ap_cuts_nest(size, coarse, fine) == nests);
      }
}

static bool box_has(const ap_box *box, const ap_type *type, int64_t element) {
  for (int dim = type->rank - 1; dim >= 0; element /= type->shape[dim--]) {
    int64_t index = element % type->shape[dim] - box->dims[dim].offset;
    if (index < 0 || index >= box->dims[dim].extent)
      return false;
  }
  return true;
}

START_TEST(blocks_agree_with_the_elements) {
  for (int trial = 0; trial < 500; trial++) {
    ap_type type = world_tensor(&w);
    type.layout = world_layout(&w, world_mesh(&w), type.rank, true);
    ASSERT_OK(ap_type_check(&type, &err));
    int64_t largest = 0, wrong = 0;
    for (int rank = 0; rank < WORLD_RANKS; rank++) {
      ap_box box;
      bool inside = ap_type_block(&type, rank, &box);
      int64_t held = 0;
      for (int64_t element = 0; element < ap_type_elements(&type); element++) {
        bool holds = world_holds(&type, rank, element);
        held += holds;
        wrong += holds != (inside && box_has(&box, &type, element));
      }
      wrong += held != ap_box_elements(&box);
      largest = held > largest ? held : largest;
    }
    ck_assert_msg(!wrong, "trial %d: %s", trial, ap_layout_phrase(&type).text);
    ck_assert_int_eq(ap_type_block_elements(&type), largest);
  }
}

/* Plan files can hold these, though no text can. */
START_TEST(damaged_types_are_refused) {
  ap_type sound = {.rank = 1, .shape = {4}, .layout.mesh = world_grid(&w, 2, 2, 1)}, type = sound;
  type.shape[0] = -4;
  ASSERT_REFUSED(ap_type_check(&type, &err), "negative size");
  type = sound;
  type.layout.dims[1] = ap_axes_one(X);
  ASSERT_REFUSED(ap_type_check(&type, &err), "dim 1 does not fit");
  type = sound;
  type.layout.dims[0] = ap_axes_one(3);
  ASSERT_REFUSED(ap_type_check(&type, &err), "dim 0 does not fit");
  type = sound;
  type.layout.pending = 1 << 3;
  ASSERT_REFUSED(ap_type_check(&type, &err), "pending reduction does not fit");
  type = (ap_type){.rank = 3, .shape = {0, INT64_C(1) << 40, INT64_C(1) << 40}};
  ASSERT_REFUSED(ap_type_check(&type, &err), "2^48 elements");
}

START_TEST(types_print_as_messages_quote_them) {
  ap_type type = {AP_BF16, 2, {8, 4}, {world_grid(&w, 2, 2, 2), {0, two(Z, X)}, 1 << Y, AP_MAX}};
  ap_phrase shape = ap_shape_phrase(&type), layout = ap_layout_phrase(&type);
  ck_assert_str_eq(shape.text, "8x4xbf16");
  ck_assert_str_eq(layout.text, "[_, z+x] max(y)");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("layout");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, NULL, release);
  tcase_add_test(tests, lists_of_axes_keep_their_order_at_full_length);
  tcase_add_test(tests, positions_are_row_major);
  tcase_add_test(tests, listed_ranks_may_have_gaps_and_any_order);
  tcase_add_test(tests, a_dim_is_cut_once_with_short_blocks_last);
  tcase_add_test(tests, nesting_agrees_with_the_elements);
  tcase_add_test(tests, blocks_agree_with_the_elements);
  tcase_add_test(tests, damaged_types_are_refused);
  tcase_add_test(tests, types_print_as_messages_quote_them);
  suite_add_tcase(suite, tests);
  return suite;
}
