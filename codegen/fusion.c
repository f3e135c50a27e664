/* Gathers the stored values into kernels.
 *
 * A kernel runs over rows: all dims but the last. Neighbouring stages share one if they have the
 * same rows, have data in common, and need of each other only their own row. They share a loop too
 * if they need only their own element. So a norm is one kernel, and an AdamW update one loop. */
#include "codegen/loops.h"
#include "runtime/plan/query.h"

/* A longer row is worth spreading over workers, which stages that wait for each other prevent. */
enum { LONGEST_SERIAL_ROW = 1 << 14 };

typedef struct fuser {
  ap_schedule *schedule;
  ap_job_key job;
  int64_t added;              /* the ops whose terms have been added to their totals */
  AP_VEC(ap_value *) put_off; /* terms that collectives are bringing */
  int64_t num_overlapped;     /* of those: a product or the like has come since */
  ap_group *open;             /* NULL if the next stage starts a kernel */
} fuser;

static bool same_dim(const ap_type *a, const ap_type *b, int dim) {
  return a->shape[dim] == b->shape[dim] && a->layout.dims[dim] == b->layout.dims[dim];
}

static bool has_rows_of(const ap_stage *stage, const ap_group *group) {
  const ap_type *space = stage->source->type;
  int rows = group->num_row_dims;
  bool fits = space->layout.mesh == group->rows->layout.mesh &&
              (space->rank == rows + 1 || (space->rank == rows && !stage->reduces));
  for (int dim = 0; fits && dim < rows; dim++)
    fits = same_dim(space, group->rows, dim);
  return fits;
}

static ap_status probe(fuser *f, ap_stage *stage, int num_row_dims, bool may_split) {
  const ap_type *space = stage->source->type;
  stage->is_loop =
      stage->reduces || (space->rank > num_row_dims &&
                         (space->shape[num_row_dims] != 1 || space->layout.dims[num_row_dims]));
  return ap_probe_stage(f->schedule, stage, num_row_dims, may_split);
}

/* How the group's stages read `storage`, taken together; `value` is NULL if none does. */
static ap_load reads_of(const ap_group *group, const ap_storage *storage) {
  ap_load all = {NULL, true, true};
  for (int64_t i = 0; i < group->stages.count; i++)
    for (int64_t j = 0; j < group->stages.items[i]->loads.count; j++) {
      const ap_load *load = &group->stages.items[i]->loads.items[j];
      if (load->value->storage == storage)
        all = (ap_load){load->value, all.same_row && load->same_row,
                        all.same_element && load->same_element};
    }
  return all;
}

static const ap_stage *last_stage(const ap_group *group) {
  return group->stages.items[group->stages.count - 1];
}

static bool shares_loop(const ap_group *group, const ap_stage *stage) {
  const ap_stage *last = last_stage(group);
  if (!stage->is_loop || !last->is_loop)
    return stage->is_loop == last->is_loop;
  if (stage->splits.count > 0 || last->splits.count > 0 ||
      !same_dim(stage->source->type, last->source->type, group->num_row_dims))
    return false;
  for (int64_t i = 0; i < stage->loads.count; i++) {
    const ap_load *load = &stage->loads.items[i];
    const ap_stage *maker = load->value->stage;
    if (load->value->storage->writer == group && maker->phase == last->phase &&
        (maker->reduces || !load->same_element))
      return false;
  }
  return true;
}

static bool can_join(const ap_group *group, const ap_stage *stage) {
  const ap_type *space = stage->source->type;
  bool related = !stage->is_loop && (group->num_row_dims > 0 || !last_stage(group)->is_loop);
  for (int64_t i = 0; i < stage->loads.count; i++) {
    const ap_load *load = &stage->loads.items[i];
    bool made_here = load->value->storage->writer == group;
    if (made_here && (!load->value->stage || !load->same_row))
      return false;
    related |= made_here || (load->same_element && reads_of(group, load->value->storage).value);
  }
  /* An update must not reach an argument before the group's other stages have read it. */
  if (stage->target->storage->is_argument && reads_of(group, stage->target->storage).value &&
      !(reads_of(group, stage->target->storage).same_element && last_stage(group)->phase == 0 &&
        shares_loop(group, stage)))
    return false;
  bool is_long = group->num_row_dims == 0 && ap_type_block_elements(space) > LONGEST_SERIAL_ROW;
  return related && group->num_buffers + stage->loads.count + 1 < AP_MAX_KERNEL_BUFFERS &&
         (!is_long || (last_stage(group)->phase == 0 && shares_loop(group, stage)));
}

static ap_status start_group(fuser *f, MlirOperation origin) {
  ap_schedule *s = f->schedule;
  AP_TRY_NEW(s->arena, f->open, 1, s->err);
  f->open->origin = origin;
  f->open->job = f->job;
  AP_TRY_PUSH(s->arena, &s->groups, s->err, f->open);
  return AP_OK;
}

static ap_status check_current(ap_schedule *s, const ap_value *value, MlirOperation reader) {
  if (!value->storage->is_overwritten)
    return AP_OK;
  return ap_fail_at(s->program, mlirOperationGetLocation(reader),
                    "this needs an argument after ap.update has overwritten it");
}

static ap_status append(fuser *f, ap_stage *stage, MlirOperation origin) {
  ap_schedule *s = f->schedule;
  ap_group *group = f->open;
  if (group->stages.count > 0)
    stage->phase = last_stage(group)->phase + !shares_loop(group, stage);
  for (int64_t i = 0; i < stage->loads.count; i++) {
    ap_value *value = stage->loads.items[i].value;
    AP_TRY(check_current(s, value, origin));
    bool made_here = value->storage->writer == group;
    value->in_memory |= !made_here || (value->stage->is_loop && !value->stage->reduces &&
                                       value->stage->phase != stage->phase);
    ap_use use = ap_use_of(value);
    group->num_buffers +=
        !made_here && (!ap_is_whole(&use) || reads_of(group, value->storage).value != value);
  }
  group->num_buffers++;
  stage->target->storage->writer = group;
  stage->target->storage->is_overwritten = stage->target->storage->is_argument;
  stage->target->stage = stage->target->storage->is_argument || stage->accumulates ? NULL : stage;
  stage->group = group;
  AP_TRY_PUSH(s->arena, &group->stages, s->err, stage);
  return AP_OK;
}

static ap_status add_stage(fuser *f, ap_stage wanted, MlirOperation origin) {
  const ap_type *space = wanted.source->type;
  if (ap_type_elements(wanted.target->type) == 0)
    return AP_OK;
  ap_stage *stage = ap_arena_copy(f->schedule->arena, &wanted, 1, sizeof wanted);
  if (!stage)
    return ap_out_of_memory(f->schedule->err);
  unsigned reduced = 0;
  if (stage->reduces)
    ap_reduce_of(stage->reduces, &reduced);
  int num_row_dims = space->rank > 0 ? space->rank - 1 : 0;
  unsigned reduced_rows = reduced & ((1U << num_row_dims) - 1);

  bool probed = false;
  if (f->open && !reduced_rows && has_rows_of(stage, f->open) &&
      ap_same_condition(f->open->condition, stage->target->condition) &&
      ap_name_same_round(f->open->round, stage->target->round)) {
    AP_TRY(probe(f, stage, f->open->num_row_dims, true));
    if (can_join(f->open, stage))
      return append(f, stage, origin);
    probed = f->open->num_row_dims == num_row_dims;
  }
  if (!probed)
    AP_TRY(probe(f, stage, num_row_dims, !reduced_rows));
  AP_TRY(start_group(f, origin));
  f->open->condition = stage->target->condition;
  f->open->round = stage->target->round;
  f->open->rows = space;
  f->open->num_row_dims = num_row_dims;
  f->open->reduced_rows = reduced_rows;
  AP_TRY(append(f, stage, origin));
  if (reduced_rows) {
    stage->target->in_memory = true;
    f->open = NULL;
  }
  return AP_OK;
}

/* An output that shares an argument's bytes must keep the value from before the update. */
static ap_status protect_outputs(fuser *f) {
  ap_schedule *s = f->schedule;
  for (int64_t i = 0; i < s->bindings.count; i++) {
    ap_bound *bound = &s->bindings.items[i];
    ap_value *original = bound->value;
    if (ap_role_is_held(bound->binding.role))
      continue;
    if (original->storage->is_updated) {
      AP_TRY_NEW(s->arena, bound->value, 1, s->err);
      *bound->value = (ap_value){.type = original->type, .is_stored = true, .in_memory = true};
      AP_TRY(ap_add_storage(s, original->storage->bytes, original->storage->mesh,
                            &bound->value->storage));
      AP_TRY(add_stage(f, (ap_stage){.target = bound->value, .source = original}, s->function));
    }
    bound->value->storage->is_output = true;
  }
  return AP_OK;
}

static ap_status add_op(fuser *f, const ap_op *op) {
  ap_schedule *s = f->schedule;

  switch (op->def->form) {
  case AP_FORM_ELEMENTS:
  case AP_FORM_VIEW: {
    ap_value *result = ap_result_value(s, op, 0);
    return result->is_stored && !result->needs_no_stage
               ? add_stage(f, (ap_stage){.target = result, .source = result}, op->handle)
               : AP_OK;
  }
  case AP_FORM_REDUCE:
    return add_stage(f,
                     (ap_stage){.target = ap_result_value(s, op, 0),
                                .source = ap_operand_value(s, op, 0),
                                .reduces = op},
                     op->handle);
  case AP_FORM_UPDATE:
    for (int i = 0; i < op->num_operands; i += 2) {
      ap_stage copy = {.target = ap_operand_value(s, op, i),
                       .source = ap_operand_value(s, op, i + 1)};
      if (copy.source->storage != copy.target->storage)
        AP_TRY(add_stage(f, copy, op->handle));
    }
    f->open = NULL;
    return AP_OK;
  case AP_FORM_MARKER:
    return ap_fail_at(s->program, mlirOperationGetLocation(op->handle),
                      "a plan needs the whole function, not one rank's view");
  case AP_FORM_ACCUMULATE:
  case AP_FORM_RESHAPE:
  case AP_FORM_PARAM_GRAD:
    return AP_OK;
  default:
    for (int i = 0; i < op->num_operands; i++)
      AP_TRY(
          check_current(s, ap_strided_value_of(s, ap_operand_value(s, op, i)).stored, op->handle));
    f->num_overlapped = op->def->is_step ? f->num_overlapped : f->put_off.count;
    ap_storage *written = ap_result_value(s, op, 0)->storage;
    if (written)
      written->is_overwritten = written->is_argument;
    AP_TRY(start_group(f, op->handle));
    f->open->op = op;
    f->open->round = op->def->is_routed && ap_own_round(op).counts.ptr ? op : NULL;
    if (!op->def->is_step && !op->def->exchanges)
      f->open->condition = ap_result_value(s, op, 0)->condition;
    f->open = NULL;
    return AP_OK;
  }
}

static ap_status add_term(fuser *f, ap_value *term) {
  return add_stage(f, (ap_stage){.target = term->total, .source = term, .accumulates = true},
                   term->op->handle);
}

static ap_status add_put_off_terms(fuser *f, int64_t count) {
  for (int64_t i = 0; i < f->put_off.count; i++)
    if (i < count)
      AP_TRY(add_term(f, f->put_off.items[i]));
    else
      f->put_off.items[i - count] = f->put_off.items[i];
  f->put_off.count -= count;
  f->num_overlapped = 0;
  return AP_OK;
}

static bool is_from_collective(const ap_schedule *s, const ap_value *value) {
  while (value->op && value->op->def->form == AP_FORM_RESHAPE)
    value = ap_operand_value(s, value->op, 0);
  for (int i = 0; !value->is_stored && i < value->num_leaves; i++)
    if (is_from_collective(s, value->leaves[i]))
      return true;
  return value->op && value->op->def->form == AP_FORM_COLLECTIVE;
}

/* A term is added as soon as it exists, in its own job, so that it can be freed. On a GPU, one that
 * a collective brings is put off until the next layer's are on their way, or compute would wait. */
static ap_status add_terms(fuser *f, const ap_op *op) {
  ap_schedule *s = f->schedule;
  for (int i = 0; i < op->num_results; i++) {
    ap_value *term = ap_result_value(s, op, i);
    if (!term->total)
      continue;
    if (s->options.target != AP_TARGET_CUDA || !is_from_collective(s, term)) {
      AP_TRY(add_term(f, term));
      continue;
    }
    AP_TRY(add_put_off_terms(f, f->num_overlapped));
    AP_TRY_PUSH(s->arena, &f->put_off, s->err, term);
  }
  return AP_OK;
}

ap_status ap_fuse(ap_schedule *schedule) {
  fuser f = {.schedule = schedule, .job = {.role = AP_ROLE_PROLOGUE, .micro = -1}};
  AP_TRY(protect_outputs(&f));
  for (int64_t i = 0; i < schedule->num_ops; i++) {
    const ap_op *op = &schedule->ops[i];
    ap_job_key job = ap_job_of(op->handle);
    if (ap_compare_jobs(&job, &f.job) < 0)
      return ap_fail_at(schedule->program, mlirOperationGetLocation(op->handle),
                        "this op comes after those of a later job");
    if (ap_compare_jobs(&job, &f.job) > 0) {
      AP_TRY(add_put_off_terms(&f, f.put_off.count));
      f.open = NULL;
    }
    f.job = job;
    AP_TRY(add_op(&f, op));
    /* A bucket's members must stay next to each other. */
    if (i + 1 < schedule->num_ops && ap_in_one_bucket(op->handle, schedule->ops[i + 1].handle))
      continue;
    for (; f.added <= i; f.added++)
      AP_TRY(add_terms(&f, &schedule->ops[f.added]));
  }
  return add_put_off_terms(&f, f.put_off.count);
}
