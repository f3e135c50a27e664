/* The embedding's gradient, with ids that repeat, that belong to other ranks, or that are absent.
 */
#include "tests/unit/renderer/draft.h"

typedef struct example {
  const char *name;
  ap_dtype dtype;
  dim outer, inner, table_rows, width; /* a cut table starts at row `largest` */
  double lowest_id, highest_id;
} example;

static const example examples[] = {
    {"repeats", AP_F32, {3}, {50}, {40}, {16}, 0, 40},
    {"one id", AP_BF16, {1}, {1000}, {5}, {8}, 3, 3},
    {"a long list", AP_F32, {1}, {16000}, {2}, {4}, 1, 1},
    {"a large table", AP_F32, {2}, {33}, {3000}, {3}, 0, 3000},
    {"wide", AP_BF16, {1}, {9}, {4}, {1030}, 0, 4},
    {"uneven", AP_F32, {2, 3}, {20, 21}, {9, 10}, {5, 8}, -5, 30},
    {"no ids", AP_F32, {0, 2}, {4}, {6}, {4}, 0, 6},
    {"no rows", AP_F32, {2}, {4}, {0, 6}, {4}, 0, 6},
};

static void add_kernel_case(const example *e) {
  kernel_case *t = new_case(e->name);
  int64_t most_ids = room_of(e->outer) * room_of(e->inner), width = e->width.size;
  const tensor *rows = add_tensor(t, e->dtype, most_ids * room_of(e->width), -1, 2);
  const tensor *ids = add_tensor(t, AP_I64, most_ids, e->lowest_id, e->highest_id);
  tensor *table = add_tensor(t, e->dtype, room_of(e->table_rows) * room_of(e->width), 7, 7);
  for (int64_t i = 0; i < e->table_rows.size * width; i++)
    table->expected[i] = 0;
  for (int64_t i = 0; i < e->outer.size * e->inner.size; i++) {
    int64_t row = (int64_t)ids->before[i] - e->table_rows.largest;
    for (int64_t c = 0; row >= 0 && row < e->table_rows.size && c < width; c++)
      table->expected[row * width + c] += rows->before[i * width + c];
  }
  for (int64_t i = 0; i < table->count; i++)
    table->expected[i] = round_to(e->dtype, table->expected[i]);

  ap_scatter s = {.dtype = e->dtype, .num_id_dims = 2};
  s.id_dims[0] = extent_of(t, e->outer), s.id_dims[1] = extent_of(t, e->inner);
  s.table_rows = extent_of(t, e->table_rows), s.width = extent_of(t, e->width);
  s.row_cut = s.table_rows.cut, s.num_cuts = t->num_cuts;
  ap_error err;
  ASSERT_OK(tested_renderer()->scatter(&s, &test_arena, &err, &t->launches));
}

START_TEST(sums_in_order) {
  for (int i = 0; i < AP_COUNT(examples); i++)
    add_kernel_case(&examples[i]);
  run_cases();
}

Suite *test_suite(void) {
  Suite *suite = suite_create("scatter");
  tcase_add_test(add_test_case(suite), sums_in_order);
  return suite;
}
