/* Routes between seeded random layouts: legal steps, at the least traffic there can be. */
#include "base/checked.h"
#include "ir/route.h"
#include "tests/unit/base/world.h"
#include "tests/unit/unit.h"

enum { TRIALS = 3000 };
static world w = {.state = 3};

static void release(void) { ap_arena_release(&w.arena); }

#define ASSERT_OF_PAIR(holds, from, to)                                                            \
  ck_assert_msg((holds), "%s, for %s from %s to %s", #holds, ap_shape_phrase(from).text,           \
                ap_layout_phrase(from).text, ap_layout_phrase(to).text)

typedef struct traffic {
  int64_t received[WORLD_RANKS], busiest;
} traffic;

/* Takes the route, and fails unless each hop is a single step and the last ends at `to`. */
static traffic follow(const ap_type *from, const ap_type *to, ap_route *out_route) {
  traffic t = {0};
  ap_type at = *from;
  ap_plan_route(from, &to->layout, out_route);
  int collectives = 0;
  for (int i = 0; i < out_route->num_steps; i++) {
    ap_type next = ap_type_in(from, &out_route->stops[i]);
    ap_step step;
    ap_error err;
    ASSERT_OK(ap_type_check(&next, &err));
    ASSERT_OF_PAIR(ap_step_classify(&at, &next, &step), from, to);
    collectives += step.kind < (int)AP_NUM_COLLECTIVES;
    for (int rank = 0; rank < WORLD_RANKS; rank++) {
      t.received[rank] += ap_step_received_bytes(&step, &at, &next, rank);
      t.busiest = ap_max(t.busiest, t.received[rank]);
    }
    at = next;
  }
  ASSERT_OF_PAIR(ap_type_equal(&at, to) && collectives == out_route->num_collectives, from, to);
  return t;
}

static void draw_pair(bool may_be_pending, ap_type *from, ap_type *to) {
  *from = *to = world_tensor(&w);
  const ap_mesh *mesh = world_mesh(&w);
  from->layout = world_layout(&w, mesh, from->rank, may_be_pending);
  mesh = world_draw(&w, 3) ? mesh : world_mesh(&w);
  to->layout = world_layout(&w, mesh, to->rank, may_be_pending);
}

START_TEST(each_rank_receives_exactly_what_it_lacks) {
  for (int trial = 0; trial < TRIALS; trial++) {
    ap_type from, to;
    ap_route route;
    draw_pair(false, &from, &to);
    traffic t = follow(&from, &to, &route);
    bool at_floor = true;
    for (int rank = 0; rank < WORLD_RANKS; rank++)
      at_floor &= t.received[rank] == world_lacking_bytes(&from, &to, rank);
    ASSERT_OF_PAIR(at_floor, &from, &to);
  }
}

START_TEST(a_pending_value_costs_no_more_than_reducing_it_first) {
  for (int trial = 0; trial < TRIALS; trial++) {
    ap_type from, to;
    ap_route route, first, second;
    draw_pair(true, &from, &to);
    follow(&from, &to, &route);
    ap_layout resolved = ap_layout_resolved(from.layout);
    ap_type middle = ap_type_in(&from, &resolved);
    follow(&from, &middle, &first);
    follow(&middle, &to, &second);
    /* An axis that is pending at both ends stays so, even where that costs more. */
    if (!(from.layout.pending & to.layout.pending))
      ASSERT_OF_PAIR(route.bytes <= first.bytes + second.bytes, &from, &to);
  }
}

/* The cost looks at no rank, so for uneven blocks it is only an estimate. */
START_TEST(with_equal_blocks_no_rank_receives_more_than_the_cost) {
  for (int trial = 0; trial < TRIALS; trial++) {
    ap_type from, to;
    ap_route route;
    draw_pair(true, &from, &to);
    for (int dim = 0; dim < from.rank; dim++)
      from.shape[dim] = to.shape[dim] = 24;
    traffic t = follow(&from, &to, &route);
    ASSERT_OF_PAIR((double)t.busiest <= route.bytes, &from, &to);
  }
}

START_TEST(reductions_cost_what_the_textbook_says) {
  enum { X = 1, Y = 2, ALL = 16 * 16 * 4 };
  static const struct {
    ap_axis_set pending;
    ap_axis_set split;
    int bytes;
  } cases[] = {
      {X | Y, 0, 2 * ALL * 7 / 8},
      {X | Y, X | Y, ALL * 7 / 8},
      {X, Y, 2 * (ALL / 2) * 3 / 4},
      {X, X | Y, ALL / 2 * 3 / 4},
      {X | Y, X, ALL * 3 / 4 + 2 * (ALL / 4) / 2},
      /* The copies along y reduce a half each, and then gather. */
      {X, 0, 2 * (ALL / 2) * 3 / 4 + ALL / 2},
      {X, X, ALL / 2 * 3 / 4 + ALL / 8},
  };
  ap_type whole = {AP_F32, 2, {16, 16}, {.mesh = world_grid(&w, 4, 2, 1)}};
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ap_type from = whole, to = whole;
    ap_route route;
    from.layout.pending = cases[i].pending;
    to.layout.dims[0] = ap_axes_of(cases[i].split);
    ASSERT_OF_PAIR(follow(&from, &to, &route).busiest == cases[i].bytes, &from, &to);
  }
}

Suite *test_suite(void) {
  Suite *suite = suite_create("routes");
  TCase *tests = tcase_create("all");
  tcase_set_timeout(tests, 120);
  tcase_add_checked_fixture(tests, NULL, release);
  tcase_add_test(tests, each_rank_receives_exactly_what_it_lacks);
  tcase_add_test(tests, a_pending_value_costs_no_more_than_reducing_it_first);
  tcase_add_test(tests, with_equal_blocks_no_rank_receives_more_than_the_cost);
  tcase_add_test(tests, reductions_cost_what_the_textbook_says);
  suite_add_tcase(suite, tests);
  return suite;
}
