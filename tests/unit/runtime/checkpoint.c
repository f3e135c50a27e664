/* Saving and loading through the library: any layout to any other, and what is refused. */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include "runtime/checkpoint/folder.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sketch.h"

enum { COUNT = 35 };

typedef struct holder {
  ap_plan *plan;
  ap_session *session;
} holder;

static holder hold(const char *mesh, ap_dtype dtype, const char *dims, int64_t seed) {
  sketch s = {0};
  sketch_bind(&s, "w", AP_BINDING_PARAM, sketch_type(sketch_mesh(&s, mesh, NULL), dtype, dims));
  holder h = {.plan = sketch_finish(&s)};
  h.session = sketch_open(h.plan, seed);
  ap_error err;
  ASSERT_OK(ap_session_feed_seeded(h.session, 0, &err));
  return h;
}

static void release(holder h) {
  ap_session_close(h.session);
  ap_plan_destroy(h.plan);
}

static bool hold_the_same(holder a, holder b) {
  ap_error err;
  ap_tensor_info info;
  int64_t one[COUNT] = {0}, other[COUNT] = {0};
  ck_assert(ap_plan_tensor(a.plan, 0, &info));
  ASSERT_OK(ap_session_fetch(a.session, 0, one, info.bytes, &err));
  ASSERT_OK(ap_session_fetch(b.session, 0, other, info.bytes, &err));
  return memcmp(one, other, sizeof one) == 0;
}

/* 5 rows on 4 ranks leave one of them empty. */
START_TEST(any_layout_loads_from_any_other) {
  static const char *const layouts[][2] = {
      {"x1", "5 7"},        {"x4 y2", "5x 7y"}, {"x3 y2", "5 7yx"},   {"x2 y3", "5y 7"},
      {"x3 y2", "5y 7 +x"}, {"x3", "5 7 >x"},   {"x2 y2", "5 7x <y"}, {"x2", "5 7 +x"}};
  ap_dtype dtype = (ap_dtype)_i;
  ap_error err;
  for (int from = 0; from < AP_COUNT(layouts); from++) {
    if (dtype == AP_I1 && strchr(layouts[from][1], '+'))
      continue;
    holder saver = hold(layouts[from][0], dtype, layouts[from][1], 1);
    ASSERT_OK(ap_session_overwrite(saver.session, test_folder(), &err));
    for (int to = 0; to < AP_COUNT(layouts); to++) {
      if (dtype == AP_I1 && strchr(layouts[to][1], '+'))
        continue;
      holder loader = hold(layouts[to][0], dtype, layouts[to][1], 2);
      ck_assert(!hold_the_same(saver, loader));
      ASSERT_OK(ap_session_load(loader.session, test_folder(), &err));
      ck_assert_msg(hold_the_same(saver, loader), "%s to %s", layouts[from][1], layouts[to][1]);
      release(loader);
    }
    release(saver);
  }
}
END_TEST

START_TEST(addends_return_to_their_ranks) {
  ap_error err;
  holder saver = hold("x3", AP_F32, "5 7 +x", 1), loader = hold("x3", AP_F32, "5 7 +x", 2);
  ASSERT_OK(ap_session_save(saver.session, test_folder(), &err));
  ASSERT_OK(ap_session_load(loader.session, test_folder(), &err));
  for (int rank = 0; rank < 3; rank++)
    ck_assert_mem_eq(ap_bound_region(&saver.session->ranks[rank], 0).data,
                     ap_bound_region(&loader.session->ranks[rank], 0).data, COUNT * sizeof(float));
  release(saver);
  release(loader);
}
END_TEST

START_TEST(a_tensor_with_no_elements_needs_no_shard) {
  ap_error err;
  holder saver = hold("x2", AP_F32, "0x 7", 1), loader = hold("x3", AP_F32, "0 7x", 2);
  ASSERT_OK(ap_session_save(saver.session, test_folder(), &err));
  ASSERT_OK(ap_session_load(loader.session, test_folder(), &err));
  ck_assert_int_eq(loader.session->config.seed, 1);
  release(saver);
  release(loader);
}
END_TEST

START_TEST(a_load_replaces_the_count_and_the_notes) {
  ap_error err;
  double loss;
  holder h = hold("x2", AP_F32, "5x 7", 1);
  ASSERT_OK(ap_session_step(h.session, 0, &err, &loss));
  ASSERT_OK(ap_session_set_note(h.session, "place", "first", &err));
  ASSERT_OK(ap_session_set_note(h.session, "gone", "soon", &err));
  ASSERT_OK(ap_session_set_note(h.session, "place", "\"模型\"\n", &err));
  ASSERT_OK(ap_session_set_note(h.session, "gone", NULL, &err));
  ASSERT_OK(ap_session_save(h.session, test_folder(), &err));
  ASSERT_OK(ap_session_step(h.session, 0, &err, &loss));
  ASSERT_OK(ap_session_set_note(h.session, "later", "\xff", &err));
  ASSERT_REFUSED(ap_session_save(h.session, test_folder(), &err), "not UTF-8");
  ck_assert_int_eq(ap_session_steps_done(h.session), 2);

  ASSERT_OK(ap_session_load(h.session, test_folder(), &err));
  ck_assert_int_eq(ap_session_steps_done(h.session), 1);
  ck_assert_str_eq(ap_session_note(h.session, "place"), "\"模型\"\n");
  ck_assert(!ap_session_note(h.session, "gone") && !ap_session_note(h.session, "later"));
  release(h);
}
END_TEST

START_TEST(a_failed_save_leaves_the_checkpoint_and_the_session) {
  ap_error err;
  holder old = hold("x1", AP_F32, "5 7", 1), new = hold("x2", AP_F32, "5x 7", 2);
  holder loader = hold("x1", AP_F32, "5 7", 3);
  ASSERT_OK(ap_session_save(old.session, test_folder(), &err));
  signal(SIGXFSZ, SIG_IGN);
  struct rlimit usual;
  ck_assert_int_eq(getrlimit(RLIMIT_FSIZE, &usual), 0);
  /* Too small for both shards, for one of them, and for the index alone. */
  const rlim_t limits[] = {10, 140, 300};
  for (int i = 0; i < AP_COUNT(limits); i++) {
    /* Check records each assertion in a file, so there is none under the limit. */
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){limits[i], usual.rlim_max});
    ap_status status = ap_session_overwrite(new.session, test_folder(), &err);
    setrlimit(RLIMIT_FSIZE, &usual);
    ASSERT_REFUSED(status, i < 2 ? "rank-0.draft: cannot write" : "index.draft: cannot write");
    ASSERT_OK(ap_session_load(loader.session, test_folder(), &err));
    ck_assert(hold_the_same(old, loader));
  }
  ASSERT_OK(ap_session_overwrite(new.session, test_folder(), &err));
  ASSERT_OK(ap_session_load(loader.session, test_folder(), &err));
  ck_assert(hold_the_same(new, loader));
  release(old);
  release(new);
  release(loader);
}
END_TEST

START_TEST(a_save_replaces_only_what_its_session_loaded_or_wrote) {
  ap_error err;
  holder one = hold("x1", AP_F32, "5 7", 1), other = hold("x2", AP_F32, "5x 7", 2);
  ASSERT_OK(ap_session_save(one.session, test_folder(), &err));
  ASSERT_OK(ap_session_save(one.session, test_folder(), &err));
  ASSERT_REFUSED(ap_session_save(other.session, test_folder(), &err), "neither resumed nor wrote");
  ASSERT_OK(ap_session_load(other.session, test_folder(), &err));
  ck_assert(hold_the_same(one, other));
  ASSERT_OK(ap_session_save(other.session, test_folder(), &err));
  ASSERT_REFUSED(ap_session_save(one.session, test_folder(), &err), "neither resumed nor wrote");
  float values[COUNT] = {[COUNT - 1] = INFINITY};
  ASSERT_OK(ap_session_feed(other.session, 0, values, sizeof values, &err));
  ASSERT_REFUSED(ap_session_overwrite(other.session, test_folder(), &err), "or an infinity");
  release(one);
  release(other);
}
END_TEST

START_TEST(a_refused_load_changes_nothing) {
  ap_error err;
  holder saver = hold("x2", AP_F32, "5x 7", 1), loader = hold("x2", AP_F32, "5x 7", 2);
  holder witness = hold("x1", AP_F32, "5 7", 2), other = hold("x1", AP_F32, "7 5", 1);
  ASSERT_REFUSED(ap_session_load(loader.session, test_folder(), &err), "there is no checkpoint");
  ASSERT_REFUSED(ap_session_load(loader.session, NULL, &err), "has no name");
  ASSERT_OK(ap_session_save(saver.session, test_folder(), &err));
  ASSERT_REFUSED(ap_session_load(other.session, test_folder(), &err),
                 "'w' is 5x7xf32 in the checkpoint, but 7x5xf32 in the program");
  ap_arena arena = {0};
  ap_checkpoint_index index;
  ASSERT_OK(ap_folder_read_index(test_folder(), &arena, &err, &index));
  ck_assert_int_eq(truncate(test_path(ap_shard_name(1, index.shards[1].checksum).text), 9), 0);
  ASSERT_REFUSED(ap_session_load(loader.session, test_folder(), &err), "has 9 bytes");
  ck_assert(hold_the_same(loader, witness) && loader.session->config.seed == 2);
  ap_arena_release(&arena);
  release(saver);
  release(loader);
  release(witness);
  release(other);
}
END_TEST

START_TEST(a_save_waits_for_a_reader_but_not_forever) {
  ap_error err;
  holder h = hold("x1", AP_F32, "5 7", 1);
  h.session->config.timeout_seconds = 0.02;
  ASSERT_OK(ap_session_save(h.session, test_folder(), &err));
  int reader = open(test_folder(), O_RDONLY);
  ck_assert(reader >= 0 && flock(reader, LOCK_SH) == 0);
  ASSERT_OK(ap_session_load(h.session, test_folder(), &err));
  ASSERT_REFUSED(ap_session_save(h.session, test_folder(), &err), "locked for 0.01 s");
  close(reader);
  ASSERT_OK(ap_session_save(h.session, test_folder(), &err));
  release(h);
}
END_TEST

/* Each row changes a right index, and puts its checksum right. */
START_TEST(an_index_is_held_to_its_format) {
  static const char right[] =
      "{\"format\": \"autopar-checkpoint\", \"version\": 1, \"step\": 3, \"seed\": 0, "
      "\"optimizer\": \"sgd\", \"notes\": {}, \"shards\": [null, {\"bytes\": 9, "
      "\"file\": \"autopar-rank-1-000000000000000f.safetensors\", \"checksum\": \"f\"}], "
      "\"tensors\": [{\"name\": \"w\", \"role\": \"state\", \"dtype\": \"F32\", \"shape\": [5], "
      "\"block\": [3], \"shards\": [1, 1]}], ";
  static const char *const rows[][3] = {
      {"\"step\": 3", "\"step\": 4", NULL},
      {"\"version\": 1", "\"version\": 3", "has version 3, and this autopar reads up to version 2"},
      {"\"state\"", "\"result\"", "name or type"},
      {"\"step\": 3", "\"step\": -1", "its step"},
      {"autopar-rank", "../autopar-rank", "a shard's entry"},
      {"F32", "F64", "name or type"},
      {"[3]", "[0]", "name or type"},
      {"[5]", "[281474976710657]", "name or type"},
      {"[1, 1]", "[1]", "the entry of 'w'"},
      {"[1, 1]", "[1, 1, 1, 1]", "the entry of 'w'"},
      {"[1, 1]", "[1, 0]", "the entry of 'w'"},
      {"[1, 1]", "[1, 2]", "the entry of 'w'"},
      {"[1, 1]", "[1, 1", "its JSON"}};
  for (int i = 0; i < AP_COUNT(rows); i++) {
    const char *at = strstr(right, rows[i][0]);
    ap_text text = {0};
    ap_text_printf(&text, "%.*s%s%s", (int)(at - right), right, rows[i][1],
                   at + strlen(rows[i][0]));
    ap_checkpoint_index_seal(&text);
    ap_error err;
    ap_arena arena = {0};
    ap_checkpoint_index index;
    ap_status status = ap_checkpoint_index_decode(text.data, text.length, &arena, &err, &index);
    if (rows[i][2])
      ASSERT_REFUSED(status, rows[i][2]);
    else
      ck_assert(status == AP_OK && index.steps_done == 4);
    ap_arena_release(&arena);
    ap_text_release(&text);
  }
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("checkpoint");
  TCase *tests = tcase_create("checkpoint");
  tcase_set_timeout(tests, 120);
  tcase_add_loop_test(tests, any_layout_loads_from_any_other, AP_F32, AP_I1 + 1);
  tcase_add_test(tests, addends_return_to_their_ranks);
  tcase_add_test(tests, a_tensor_with_no_elements_needs_no_shard);
  tcase_add_test(tests, a_load_replaces_the_count_and_the_notes);
  tcase_add_test(tests, a_failed_save_leaves_the_checkpoint_and_the_session);
  tcase_add_test(tests, a_save_replaces_only_what_its_session_loaded_or_wrote);
  tcase_add_test(tests, a_refused_load_changes_nothing);
  tcase_add_test(tests, a_save_waits_for_a_reader_but_not_forever);
  tcase_add_test(tests, an_index_is_held_to_its_format);
  suite_add_tcase(suite, tests);
  return suite;
}
