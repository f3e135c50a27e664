/* Collective instructions between random layouts: every rank ends with the right values, receives
 * only what it lacks, and stays inside its buffers. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/host/elements.h"
#include "runtime/plan/collective.h"
#include "runtime/plan/exchange.h"
#include "runtime/plan/query.h"
#include "runtime/session/session.h"
#include "tests/unit/runtime/sketch.h"

enum { SOURCE, TARGET, MOST_RANKS = 14 };

/* Whole numbers below 16, so that bf16 holds any sum of them here exactly. */
static int64_t value_of(ap_dtype dtype, int64_t element, int64_t addend) {
  uint64_t state = (uint64_t)(element * 31 + addend * 1000003);
  test_random(&state, 2);
  return dtype == AP_I1 ? test_random(&state, 2) : 1 + test_random(&state, 15);
}

static int64_t global_index(const ap_type *type, const ap_box *box, int64_t local) {
  int64_t index = 0, stride = 1;
  for (int dim = box->rank - 1; dim >= 0; stride *= type->shape[dim--]) {
    index += (box->dims[dim].offset + local % box->dims[dim].extent) * stride;
    local /= box->dims[dim].extent;
  }
  return index;
}

static bool contains(const ap_type *type, int64_t rank, int64_t element) {
  ap_box box;
  bool inside = ap_type_block(type, rank, &box);
  for (int dim = type->rank - 1; inside && dim >= 0; element /= type->shape[dim--]) {
    int64_t at = element % type->shape[dim] - box.dims[dim].offset;
    inside = at >= 0 && at < box.dims[dim].extent;
  }
  return inside;
}

/* The addends that `rank` reduces are those that agree with it on the axes that stay pending. */
static int64_t expected(const ap_type *from, const ap_type *to, int64_t rank, int64_t element) {
  const ap_mesh *mesh = from->layout.mesh;
  ap_axes reduced = ap_axes_of(from->layout.pending & ~to->layout.pending);
  int64_t start = to->layout.pending ? ap_mesh_position(mesh, rank) : 0, total = 0;
  for (int64_t i = 0; i < ap_mesh_parts(mesh, reduced); i++) {
    int64_t addend = ap_mesh_index(mesh, ap_mesh_move(mesh, start, reduced, i),
                                   ap_axes_of(from->layout.pending));
    int64_t value = value_of(from->dtype, element, addend);
    ap_reduction reduction = from->layout.reduction;
    total = i == 0 || reduction == AP_SUM ? total + value
            : reduction == AP_MAX         ? ap_max(total, value)
                                          : ap_min(total, value);
  }
  return total;
}

static ap_status write_source(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  (void)context;
  const ap_type *type = &session->plan->types[SOURCE];
  ap_region block = ap_bound_region(e, SOURCE);
  if (!block.data)
    return AP_OK;
  const ap_mesh *mesh = type->layout.mesh;
  int64_t addend =
      ap_mesh_index(mesh, ap_mesh_position(mesh, e->rank), ap_axes_of(type->layout.pending));
  int64_t count = ap_box_elements(&block.box);
  int64_t *data = calloc((size_t)count, sizeof *data);
  if (!data)
    return ap_out_of_memory(err);
  for (int64_t i = 0; i < count; i++) {
    int64_t value = value_of(type->dtype, global_index(type, &block.box, i), addend);
    if (ap_dtype_is_float(type->dtype))
      ap_element_set(type->dtype, data, i, (double)value);
    else
      memcpy((char *)data + i * ap_dtype_bytes(type->dtype), &value, sizeof value);
  }
  ap_status status = e->device->table->write(e->device, block.data, data,
                                             count * ap_dtype_bytes(type->dtype), err);
  free(data);
  return status;
}

static ap_status check_arena(const ap_executor *e, char *arena, ap_error *err) {
  const ap_type *from = &e->plan->types[SOURCE], *to = &e->plan->types[TARGET];
  ap_region block = ap_bound_region(e, TARGET);
  int64_t floor = 0, addends = ap_mesh_parts(
                         from->layout.mesh, ap_axes_of(from->layout.pending & ~to->layout.pending));
  for (int64_t i = 0; block.data && i < ap_box_elements(&block.box); i++) {
    int64_t element = global_index(to, &block.box, i), want = expected(from, to, e->rank, element);
    double got = ap_element_get(to->dtype, arena + (block.data - e->memory.arena), i);
    if (got != (double)want)
      return ap_fail(err, AP_FAILED, "element %d is %g, not %d", (int)element, got, (int)want);
    floor += (addends - contains(from, e->rank, element)) * ap_dtype_bytes(to->dtype);
  }
  if (e->counted.received_bytes != floor && !e->counted.collectives[AP_STEP_ALL_REDUCE])
    return ap_fail(err, AP_FAILED, "received %d bytes, but lacked %d",
                   (int)e->counted.received_bytes, (int)floor);
  for (int64_t i = 0; i < e->program->num_buffers; i++)
    if (e->program->buffers[i].space == AP_SPACE_ARENA)
      memset(arena + e->program->buffers[i].offset, 0, (size_t)e->program->buffers[i].bytes);
  for (int64_t i = 0; i < e->program->arena_bytes; i++)
    if (arena[i])
      return ap_fail(err, AP_FAILED, "wrote byte %d, which is in no buffer", (int)i);
  return AP_OK;
}

static ap_status check_rank(ap_session *session, ap_executor *e, void *context, ap_error *err) {
  (void)session, (void)context;
  char *arena = malloc((size_t)e->program->arena_bytes);
  if (!arena)
    return ap_out_of_memory(err);
  ap_status status =
      e->device->table->read(e->device, arena, e->memory.arena, e->program->arena_bytes, err);
  if (status == AP_OK)
    status = check_arena(e, arena, err);
  free(arena);
  return status;
}

static void run_step(sketch *s, ap_step_kind kind, ap_type from, ap_type to) {
  sketch_bind(s, "x", AP_BINDING_STATE, from);
  sketch_bind(s, "y", AP_BINDING_RESULT, to);
  sketch_collective(s, kind, SOURCE, TARGET);
  ap_plan *plan = sketch_finish(s);
  ap_session *session = sketch_open(plan, 0);
  ap_error err;
  double loss;
  char *predicted, *counted;
  ASSERT_OK(ap_session_each_rank(session, write_source, NULL, &err));
  for (int step = 0; step < 2; step++)
    ASSERT_OK(ap_session_step(session, 0, &err, &loss));
  ck_assert_msg(ap_session_each_rank(session, check_rank, NULL, &err) == AP_OK,
                "%s of %s from %s to %s: %s", ap_step_name(kind), ap_shape_phrase(&from).text,
                ap_layout_phrase(&from).text, ap_layout_phrase(&to).text, err.message);
  ASSERT_OK(ap_plan_report(plan, AP_ALL_RANKS, 0, &err, &predicted));
  ASSERT_OK(ap_session_report(session, AP_ALL_RANKS, 0, &err, &counted));
  ck_assert(strcmp(strstr(predicted, "\"ranks\""), strstr(counted, "\"ranks\"")) == 0);
  if (!(from.layout.pending & ~to.layout.pending))
    ck_assert_int_le(ap_collective_scratch_bytes(kind, &from, &to),
                     ap_max(ap_type_block_bytes(&from), ap_type_block_bytes(&to)));
  free(predicted);
  free(counted);
  ap_session_close(session);
  ap_plan_destroy(plan);
}

static const ap_mesh *random_mesh(sketch *s, uint64_t *state) {
  static const char *const grids[] = {"x1",    "x2",       "x3",       "x5",       "x2 y2",
                                      "x3 y2", "x2 y1 z3", "x2 y2 z2", "x2 y3 z2", "x4 y2"};
  int64_t ranks[MOST_RANKS], first = test_random(state, 3);
  for (int64_t i = 0; i < MOST_RANKS; i++)
    ranks[i] = (i + first) % MOST_RANKS;
  for (int64_t i = test_random(state, 2) ? MOST_RANKS - 1 : 0; i > 0; i--) {
    int64_t other = test_random(state, i + 1), kept = ranks[i];
    ranks[i] = ranks[other];
    ranks[other] = kept;
  }
  return sketch_mesh(s, grids[test_random(state, AP_COUNT(grids))], ranks);
}

static ap_type random_layout(ap_type type, const ap_mesh *mesh, ap_reduction reduction,
                             uint64_t *state) {
  ap_layout layout = {.mesh = mesh};
  int first = (int)test_random(state, mesh->num_axes), step = test_random(state, 2) ? 1 : -1;
  for (int i = 0; i < mesh->num_axes; i++) {
    int axis = (first + step * i + mesh->num_axes) % mesh->num_axes;
    int64_t use = test_random(state, type.rank + 2);
    if (use < type.rank)
      layout.dims[use] = ap_axes_join(layout.dims[use], ap_axes_one(axis));
    else if (use == type.rank && test_random(state, 2))
      layout.pending |= 1U << axis;
  }
  type.layout = ap_layout_with_pending(layout, layout.pending, reduction);
  return type;
}

/* Draws until the two layouts are one step of this kind apart. */
static void draw(sketch *s, ap_step_kind kind, uint64_t *state, ap_type *from, ap_type *to) {
  static const int64_t sizes[] = {0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 12, 12, 24};
  for (;;) {
    *s = (sketch){0};
    const ap_mesh *source = random_mesh(s, state), *target = source;
    if (kind == AP_STEP_BROADCAST || (kind == AP_STEP_EXCHANGE && test_random(state, 2)))
      target = random_mesh(s, state);
    for (int attempt = 0; attempt < 20; attempt++) {
      ap_type type = {.dtype = (ap_dtype)test_random(state, 4), .rank = (int)test_random(state, 4)};
      for (int dim = 0; dim < type.rank; dim++)
        type.shape[dim] = sizes[test_random(state, AP_COUNT(sizes))];
      int least = type.dtype == AP_I1;
      ap_reduction reduction = (ap_reduction)(least + test_random(state, 3 - least));
      *from = random_layout(type, source, reduction, state);
      *to = random_layout(type, target, reduction, state);
      ap_step step;
      if (ap_step_match(kind, from, to, &step))
        return;
    }
    ap_plan_destroy(s->plan);
  }
}

START_TEST(random_steps_are_right_and_at_the_floor) {
  uint64_t state = (uint64_t)_i;
  for (int round = 0; round < (_i == AP_STEP_EXCHANGE ? 400 : 60); round++) {
    sketch s;
    ap_type from, to;
    draw(&s, (ap_step_kind)_i, &state, &from, &to);
    run_step(&s, (ap_step_kind)_i, from, to);
  }
}
END_TEST

START_TEST(awkward_steps_are_right) {
  static const struct {
    ap_step_kind kind;
    const char *mesh, *from, *to;
  } cases[] = {
      {AP_STEP_ALL_GATHER, "x2 y3", "3 6y 4x", "3 6 4"},
      {AP_STEP_REDUCE_SCATTER, "x2 y3", "3 6 4 +xy", "3 6y 4x"},
      /* Rows that are long enough to be segments, but in the last case are not in order. */
      {AP_STEP_ALL_GATHER, "x2 y2", "3y 2 4x 4096", "3y 2 4 4096"},
      {AP_STEP_REDUCE_SCATTER, "x2 y2", "2 4 8192 +xy", "2 4yx 8192"},
      {AP_STEP_ALL_GATHER, "x2 y2", "2 4x 8192y", "2 4 8192"},
      {AP_STEP_ALL_TO_ALL, "x2 y3", "6xy 6", "6 6yx"},
      {AP_STEP_ALL_TO_ALL, "x2 y2", "2 4x 4 4y 4", "2 4 4y 4 4x"},
      {AP_STEP_EXCHANGE, "x2 y2", "10xy", "10x"},
      {AP_STEP_EXCHANGE, "x2 y2", "40 41x 43", "40 41 43xy"},
      {AP_STEP_EXCHANGE, "x2 y2", "40 41 43xy", "40 41x 43"},
      {AP_STEP_EXCHANGE, "x3 y2", "9 7 +xy", "9 7x +y"},
  };
  for (int i = 0; i < AP_COUNT(cases); i++) {
    sketch s = {0};
    const ap_mesh *mesh = sketch_mesh(&s, cases[i].mesh, NULL);
    run_step(&s, cases[i].kind, sketch_type(mesh, AP_F32, cases[i].from),
             sketch_type(mesh, AP_F32, cases[i].to));
  }
}
END_TEST

/* Seven axes and the seven dims that they cut are more than one copy can describe. */
START_TEST(a_gather_of_many_dims_is_right) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "a2 b2 c2 d2 e2 f2 g2", NULL);
  run_step(&s, AP_STEP_ALL_GATHER, sketch_type(mesh, AP_I1, "4a 4b 4c 4d 4e 4f 4g"),
           sketch_type(mesh, AP_I1, "4 4 4 4 4 4 4"));
}
END_TEST

static bool count_piece(void *context, const ap_piece *piece) {
  (void)piece;
  ++*(int64_t *)context;
  return true;
}

START_TEST(holders_of_copies_share_the_sending) {
  uint64_t state = 99;
  for (int round = 0; round < 2000; round++) {
    sketch s;
    ap_type from, to;
    draw(&s, AP_STEP_EXCHANGE, &state, &from, &to);
    const ap_mesh *mesh = &s.plan->meshes[0];
    ap_axes copies = ap_axes_of(ap_layout_copy_axes(&from.layout));
    int64_t sent[MOST_RANKS] = {0}, spread = 0;
    for (int64_t i = 0; i < mesh->size; i++)
      ap_exchange_sends(&from, &to, ap_mesh_rank(mesh, i), count_piece, &sent[i]);
    for (int64_t i = 0; i < mesh->size; i++)
      for (int64_t copy = 0; copy < ap_mesh_parts(mesh, copies); copy++)
        spread = ap_max(spread, sent[i] - sent[ap_mesh_move(mesh, i, copies, copy)]);
    ck_assert_int_le(spread, 1);
    ap_plan_destroy(s.plan);
  }
}
END_TEST

START_TEST(dense_pieces_need_no_scratch) {
  sketch s = {0};
  const ap_mesh *mesh = sketch_mesh(&s, "x4", NULL);
  ap_type rows = sketch_type(mesh, AP_F32, "8x 12"), columns = sketch_type(mesh, AP_F32, "8 12x");
  ap_type whole = sketch_type(mesh, AP_F32, "8 12"), sum = sketch_type(mesh, AP_F32, "8 12 +x");
  ck_assert_int_eq(ap_collective_scratch_bytes(AP_STEP_ALL_GATHER, &rows, &whole), 0);
  ck_assert_int_eq(ap_collective_scratch_bytes(AP_STEP_REDUCE_SCATTER, &sum, &rows), 0);
  ck_assert_int_eq(ap_collective_scratch_bytes(AP_STEP_ALL_REDUCE, &sum, &whole), 0);
  ck_assert_int_eq(ap_collective_scratch_bytes(AP_STEP_ALL_GATHER, &columns, &whole), 384);
  ck_assert_int_eq(ap_collective_scratch_bytes(AP_STEP_ALL_TO_ALL, &rows, &columns), 96);
  ap_plan_destroy(s.plan);
}
END_TEST

START_TEST(a_copy_past_the_cache_takes_any_alignment_and_size) {
  enum { ROOM = 320 };
  _Alignas(64) char source[ROOM], got[ROOM], want[ROOM];
  for (int i = 0; i < ROOM; i++)
    source[i] = (char)(i % 251 + 1);
  for (int start = 0; start < 70; start += 3)
    for (int bytes = 0; bytes < 240; bytes += 7) {
      memset(got, 0, ROOM);
      memset(want, 0, ROOM);
      memcpy(want + start, source + 5, (size_t)bytes);
      ap_copy_past_cache(got + start, source + 5, bytes);
      ck_assert_mem_eq(got, want, ROOM);
    }
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("collectives");
  TCase *tests = tcase_create("collectives");
  tcase_set_timeout(tests, 240);
  tcase_add_loop_test(tests, random_steps_are_right_and_at_the_floor, 0, AP_NUM_COLLECTIVES);
  tcase_add_test(tests, awkward_steps_are_right);
  if (test_target() == AP_TARGET_CPU)
    tcase_add_test(tests, a_gather_of_many_dims_is_right);
  tcase_add_test(tests, holders_of_copies_share_the_sending);
  tcase_add_test(tests, dense_pieces_need_no_scratch);
  tcase_add_test(tests, a_copy_past_the_cache_takes_any_alignment_and_size);
  suite_add_tcase(suite, tests);
  return suite;
}
