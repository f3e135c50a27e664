/* The arena, vectors, maps, text and errors. */
#include <stdalign.h>

#include "base/checked.h"
#include "base/map.h"
#include "base/text.h"
#include "tests/unit/unit.h"

static ap_arena arena;

static void release(void) { ap_arena_release(&arena); }

START_TEST(allocations_are_zeroed_aligned_and_apart) {
  static const int64_t sizes[] = {0, 1, 3, 4096, 17, 3 << 20, 5, 100000};
  char *blocks[AP_COUNT(sizes)];
  for (int i = 0; i < AP_COUNT(sizes); i++) {
    blocks[i] = ap_arena_array(&arena, sizes[i], 1);
    ck_assert(blocks[i] && (uintptr_t)blocks[i] % alignof(max_align_t) == 0);
  }
  for (int i = 0; i < AP_COUNT(sizes); i++) {
    int64_t zeros = 0;
    for (int64_t j = 0; j < sizes[i]; j++)
      zeros += blocks[i][j] == 0;
    ck_assert_int_eq(zeros, sizes[i]);
    memset(blocks[i], 1, (size_t)sizes[i]);
  }
}

START_TEST(impossible_counts_give_null) {
  ck_assert_ptr_null(ap_arena_array(&arena, -1, 1));
  ck_assert_ptr_null(ap_arena_array(&arena, INT64_C(1) << 61, 8));
  ck_assert_ptr_null(ap_arena_array(&arena, INT64_MAX, 1));
  ck_assert_str_eq(ap_arena_string(&arena, "still usable", 5), "still");
}

START_TEST(formatted_text_of_any_length_is_whole) {
  ap_text text = {0};
  size_t total = 0;
  for (int width = 1; width < 300; width++) {
    const char *alone = ap_arena_printf(&arena, "%*d", width, 7);
    ck_assert_int_eq(strlen(alone), width);
    ap_text_printf(&text, "%*d", width, 7);
    ck_assert_str_eq(text.data + total, alone);
    total += (size_t)width;
  }
  ck_assert_uint_eq(strlen(ap_text_finish(&text, &arena)), total);
  ck_assert_str_eq(ap_text_finish(&text, &arena), "");
}

START_TEST(a_failed_append_is_remembered) {
  ap_text text = {0};
  ap_text_puts(&text, "start");
  ap_text_append(&text, "", SIZE_MAX / 2);
  ap_text_puts(&text, "more");
  ck_assert_str_eq(text.data, "start");
  ck_assert_ptr_null(ap_text_finish(&text, &arena));
}

START_TEST(a_vector_keeps_its_items_as_it_grows) {
  AP_VEC(int64_t) squares = {0};
  for (int64_t i = 0; i < 1000; i++)
    if (!AP_PUSH(&arena, &squares, i * i))
      ck_abort_msg("out of memory");
  ck_assert_int_eq(squares.count, 1000);
  for (int64_t i = 0; i < squares.count; i++)
    ck_assert_int_eq(squares.items[i], i * i);
}

START_TEST(map_values_never_move) {
  enum { COUNT = 2000 };
  ap_map map = {0};
  void *values[COUNT];
  bool added;
  ck_assert_ptr_null(ap_map_find(&map, "a", 1));
  for (int key = 0; key < COUNT; key++) {
    values[key] = ap_map_insert(&map, &arena, &key, sizeof key, sizeof key, &added);
    ck_assert(added && *(int *)values[key] == 0);
    *(int *)values[key] = -key;
  }
  for (int key = 0; key < COUNT; key++) {
    ck_assert_ptr_eq(ap_map_find(&map, &key, sizeof key), values[key]);
    ck_assert_ptr_eq(ap_map_insert(&map, &arena, &key, sizeof key, sizeof key, &added),
                     values[key]);
    ck_assert(!added && *(int *)values[key] == -key);
  }
  ck_assert_int_eq(map.count, COUNT);
  ck_assert_ptr_null(ap_map_find(&map, &(int){COUNT}, sizeof(int)));
  /* A prefix of a key is another key. */
  ck_assert_ptr_null(ap_map_find(&map, &(int){0}, 1));
}

/* Keys of one word take a path of their own. */
START_TEST(map_keys_of_every_size_differ_by_any_bit) {
  enum { LONGEST = 24 };
  ap_map map = {0};
  for (int round = 0; round < 2; round++)
    for (int size = 0; size <= LONGEST; size++)
      for (int bit = -1; bit < 8 * size; bit++) {
        unsigned char key[LONGEST] = {0};
        if (bit >= 0)
          key[bit / 8] = (unsigned char)(1 << bit % 8);
        bool added;
        int *value = ap_map_insert(&map, &arena, key, (size_t)size, sizeof *value, &added);
        ck_assert(added == (round == 0) && *value == (added ? 0 : 1000 * size + bit));
        *value = 1000 * size + bit;
      }
}

START_TEST(only_near_names_are_suggested) {
  static const char *const names[] = {"transpose", "transpose_b", "dims"};
  ap_nearest near = {.wanted = "tranpose_b"}, far = {.wanted = "causal"};
  for (int i = 0; i < AP_COUNT(names); i++) {
    ap_nearest_offer(&near, names[i]);
    ap_nearest_offer(&far, names[i]);
  }
  ap_error err = {"unknown"};
  ap_nearest_suggest(&far, &err);
  ap_nearest_suggest(&near, &err);
  ck_assert_str_eq(err.message, "unknown; did you mean 'transpose_b'?");
}

static const char *nearest_of(const char *wanted, bool is_glob) {
  static const char *const names[] = {"dp", "tp", "layers.0.up.weight", "layers.0.down.weight"};
  ap_nearest nearest = {.wanted = wanted, .is_glob = is_glob};
  for (int i = 0; i < AP_COUNT(names); i++)
    ap_nearest_offer(&nearest, names[i]);
  return nearest.best ? nearest.best : "none";
}

START_TEST(suggestions_see_through_case_swaps_prefixes_and_stars) {
  ck_assert_str_eq(nearest_of("TP", false), "tp");
  ck_assert_str_eq(nearest_of("pt", false), "tp");
  ck_assert_str_eq(nearest_of("a.long.wrapper.tp", false), "tp");
  ck_assert_str_eq(nearest_of("*.?.dwn.*", true), "layers.0.down.weight");
  ck_assert_str_eq(nearest_of("*.?.dwn.*", false), "none");
}

START_TEST(messages_are_printable_utf8) {
  static const char *const cases[][2] = {
      {"ü 模 🙂\nnext", "ü 模 🙂\nnext"},
      {"\033[2J\r\177", "?[2J??"},
      {"\xC2\x9B", "??"},           /* a control character in two bytes */
      {"\xC0\xAF", "??"},           /* '/' in too many */
      {"\xED\xA0\x80", "???"},      /* a surrogate */
      {"\xF4\x90\x80\x80", "????"}, /* past the last */
      {"cut \xE6\xA8", "cut ??"},
  };
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ap_error err;
    ap_error_set(&err, "%s", cases[i][0]);
    ck_assert_str_eq(err.message, cases[i][1]);
  }
}

START_TEST(errors_gain_places_and_are_cut_visibly) {
  ap_error err = {"cause"};
  ap_error_prefix(&err, "line %d", 3);
  ck_assert_str_eq(err.message, "line 3: cause");
  ap_error_set(&err, "%5000d", 1);
  ck_assert_str_eq(err.message + sizeof err.message - sizeof "...", "...");
}

START_TEST(size_arithmetic_does_not_wrap) {
  int64_t result;
  ck_assert(!ap_checked_add(INT64_MAX, 1, &result));
  ck_assert(!ap_checked_mul(INT64_C(1) << 32, INT64_C(1) << 31, &result));
  ck_assert_int_eq(ap_ceil_div(INT64_MAX, 2), INT64_C(1) << 62);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("containers");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, NULL, release);
  tcase_add_test(tests, allocations_are_zeroed_aligned_and_apart);
  tcase_add_test(tests, impossible_counts_give_null);
  tcase_add_test(tests, formatted_text_of_any_length_is_whole);
  tcase_add_test(tests, a_failed_append_is_remembered);
  tcase_add_test(tests, a_vector_keeps_its_items_as_it_grows);
  tcase_add_test(tests, map_values_never_move);
  tcase_add_test(tests, map_keys_of_every_size_differ_by_any_bit);
  tcase_add_test(tests, only_near_names_are_suggested);
  tcase_add_test(tests, suggestions_see_through_case_swaps_prefixes_and_stars);
  tcase_add_test(tests, messages_are_printable_utf8);
  tcase_add_test(tests, errors_gain_places_and_are_cut_visibly);
  tcase_add_test(tests, size_arithmetic_does_not_wrap);
  suite_add_tcase(suite, tests);
  return suite;
}
