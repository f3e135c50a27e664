/* Every step that matches two random layouts is held to what its kind can really do, and its
 * traffic to a count of elements. */
#include "base/reshard_step.h"
#include "tests/unit/base/world.h"
#include "tests/unit/unit.h"

static world w = {.state = 2};

static void release(void) { ap_arena_release(&w.arena); }

typedef struct move {
  ap_type from, to;
  ap_step step;
} move;

/* What the members of one rank's group hold of one element. */
typedef struct member_counts {
  int64_t members, before, after;
  bool own_before, own_after, root_before;
} member_counts;

static member_counts count_members(const move *m, int64_t position, int64_t element) {
  const ap_mesh *mesh = m->to.layout.mesh;
  int64_t rank = ap_mesh_rank(mesh, position);
  member_counts c = {.members = ap_mesh_parts(mesh, m->step.group),
                     .own_before = world_holds(&m->from, rank, element),
                     .own_after = world_holds(&m->to, rank, element)};
  for (int64_t i = 0; i < c.members; i++) {
    int64_t member = ap_mesh_rank(mesh, ap_mesh_move(mesh, position, m->step.group, i));
    bool held = world_holds(&m->from, member, element);
    c.before += held;
    c.after += world_holds(&m->to, member, element);
    c.root_before |= held && i == m->step.root;
  }
  return c;
}

static bool element_arrives(ap_step_kind kind, member_counts c) {
  switch (kind) {
  case AP_STEP_RELABEL:
  case AP_STEP_ALL_REDUCE:
    return c.own_before == c.own_after && c.before == c.own_before * c.members;
  case AP_STEP_ALL_GATHER:
    return c.before == c.own_after;
  case AP_STEP_REDUCE_SCATTER:
    return c.before == c.after * c.members && c.after <= 1;
  case AP_STEP_ALL_TO_ALL:
    return c.before == c.after && c.after <= 1;
  case AP_STEP_BROADCAST:
    return c.root_before == c.own_after;
  case AP_STEP_LOCAL_SLICE:
    return c.own_before || !c.own_after;
  default:
    return c.own_after == (c.before > 0);
  }
}

static bool data_arrives(const move *m) {
  bool arrives = true;
  for (int64_t position = 0; position < m->to.layout.mesh->size; position++)
    for (int64_t element = 0; element < ap_type_elements(&m->to); element++)
      arrives &= element_arrives(m->step.kind, count_members(m, position, element));
  return arrives;
}

static bool reduces(ap_step_kind kind) {
  return kind == AP_STEP_ALL_REDUCE || kind == AP_STEP_REDUCE_SCATTER || kind == AP_STEP_EXCHANGE;
}

/* Only a reduction's group stops being pending, and only a pad's starts. */
static bool pending_adds_up(const move *m) {
  ap_axis_set wide = ap_mesh_wide_axes(m->from.layout.mesh), group = ap_axes_set(m->step.group);
  ap_axis_set before = m->from.layout.pending & wide;
  ap_axis_set after = m->to.layout.pending & ap_mesh_wide_axes(m->to.layout.mesh);
  if (before & after && m->from.layout.reduction != m->to.layout.reduction)
    return false;
  if (m->step.kind == AP_STEP_LOCAL_PAD)
    return after == (before | group) && !(before & group);
  group = reduces(m->step.kind) ? group & wide : 0;
  return before == (after | group) && !(after & group);
}

static int64_t counted_bytes(const move *m, int64_t rank) {
  int64_t addends = reduces(m->step.kind) ? ap_mesh_parts(m->from.layout.mesh, m->step.group) : 1;
  int64_t block = 0;
  for (int64_t element = 0; element < ap_type_elements(&m->to); element++)
    block += world_holds(&m->to, rank, element) * ap_dtype_bytes(m->to.dtype);
  if (m->step.kind == AP_STEP_LOCAL_PAD)
    return 0;
  if (m->step.kind == AP_STEP_ALL_REDUCE)
    return 2 * (addends - 1) * block / addends;
  return (addends - 1) * block + world_lacking_bytes(&m->from, &m->to, rank);
}

/* A named collective has one count for its whole group. */
static bool counts_are_equal(const move *m, int64_t rank) {
  const ap_mesh *mesh = m->to.layout.mesh;
  int64_t position = ap_mesh_position(mesh, rank);
  if (m->step.kind >= AP_STEP_BROADCAST || position < 0)
    return true;
  int64_t first = ap_mesh_rank(mesh, ap_mesh_move(mesh, position, m->step.group, 0));
  return counted_bytes(m, first) == counted_bytes(m, rank);
}

static const char *fault_of(const move *m) {
  if (m->step.kind != AP_STEP_EXCHANGE && !data_arrives(m))
    return "cannot deliver the blocks";
  if (!pending_adds_up(m))
    return "loses or invents a pending axis";
  for (int rank = 0; rank < WORLD_RANKS; rank++) {
    if (ap_step_received_bytes(&m->step, &m->from, &m->to, rank) != counted_bytes(m, rank))
      return "miscounts its bytes";
    if (!counts_are_equal(m, rank))
      return "has unequal counts";
  }
  return NULL;
}

START_TEST(a_step_that_matches_does_the_job) {
  enum { WANTED = 150, MAX_TRIALS = 200000 };
  int found = 0;
  for (int trial = 0; trial < MAX_TRIALS && found < WANTED; trial++) {
    move m = {.from = world_tensor(&w)};
    m.to = m.from;
    const ap_mesh *mesh = world_mesh(&w);
    m.from.layout = world_layout(&w, mesh, m.from.rank, true);
    m.to.layout = world_layout(&w, world_draw(&w, 3) ? mesh : world_mesh(&w), m.to.rank, true);
    if (ap_step_match((ap_step_kind)_i, &m.from, &m.to, &m.step)) {
      const char *fault = fault_of(&m);
      ck_assert_msg(!fault, "trial %d: %s of %s from %s to %s %s", trial, ap_step_name(m.step.kind),
                    ap_shape_phrase(&m.to).text, ap_layout_phrase(&m.from).text,
                    ap_layout_phrase(&m.to).text, fault);
      found++;
    }
    release();
  }
  ck_assert_int_eq(found, WANTED);
}

START_TEST(too_many_bytes_saturate) {
  const ap_mesh *mesh = world_grid(&w, 1 << 20, 1, 1);
  ap_type to = {AP_I64, 1, {AP_MAX_ELEMENTS}, {.mesh = mesh}}, from = to;
  from.layout.pending = 1;
  ap_step step;
  ck_assert(ap_step_match(AP_STEP_EXCHANGE, &from, &to, &step));
  ck_assert_int_eq(ap_step_received_bytes(&step, &from, &to, 0), INT64_MAX);
}

Suite *test_suite(void) {
  Suite *suite = suite_create("steps");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, NULL, release);
  tcase_add_loop_test(tests, a_step_that_matches_does_the_job, 0, AP_NUM_STEP_KINDS);
  tcase_add_test(tests, too_many_bytes_saturate);
  suite_add_tcase(suite, tests);
  return suite;
}
