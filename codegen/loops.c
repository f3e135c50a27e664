#include "codegen/loops.h"

#include <math.h>

#include "ir/element.h"

/* With more pieces than this, the rest of a concat is chosen element by element. */
enum { MAX_SPLITS = 63 };

typedef struct walker {
  ap_schedule *schedule;
  ap_element element;
  ap_map computed; /* by pass, value and index */
  int num_row_dims;
  ap_stage *stage;
  ap_index at[AP_MAX_DIMS]; /* where the stage is */

  /* NULL while probing. */
  const ap_group *group;
  const ap_action *action;
  AP_VEC(ap_kernel_pass) passes;
  AP_VEC(ap_sink) sinks;
  AP_VEC(ap_accumulator) accumulators;
  ap_kernel_pass pass;
} walker;

static bool same_indices(const ap_index *a, const ap_index *b, int count) {
  return memcmp(a, b, (size_t)count * sizeof *a) == 0;
}

static int note_load(walker *w, ap_value *value, const ap_index *at) {
  const ap_type *type = value->type, *space = w->stage->source->type;
  ap_load load = {value, type->rank >= w->num_row_dims && same_indices(at, w->at, w->num_row_dims),
                  ap_type_same_shape(type, space) && same_indices(at, w->at, type->rank)};
  int64_t i = 0;
  while (i < w->stage->loads.count && w->stage->loads.items[i].value != value)
    i++;
  if (i == w->stage->loads.count) {
    w->element.failed |= !AP_PUSH(w->schedule->arena, &w->stage->loads, load);
  } else {
    w->stage->loads.items[i].same_row &= load.same_row;
    w->stage->loads.items[i].same_element &= load.same_element;
  }
  return ap_element_node(&w->element, (ap_node){.kind = AP_NODE_ACCUMULATOR, .dtype = type->dtype});
}

static int buffer_of(const ap_action *action, const ap_value *value) {
  ap_use use = ap_use_of(value);
  int buffer = 0;
  while (buffer < action->num_uses &&
         (action->uses[buffer].storage != use.storage ||
          memcmp(&action->uses[buffer].bytes, &use.bytes, sizeof use.bytes) != 0))
    buffer++;
  return buffer;
}

static int load(walker *w, const ap_value *value, const ap_index *at) {
  const ap_stage *maker = value->stage && value->stage->group == w->group ? value->stage : NULL;
  if (maker && (maker->reduces || !maker->is_loop || maker->phase == w->stage->phase))
    return maker->node;
  w->pass.reads_earlier_stores |= maker != NULL;
  ap_access access = ap_element_access(&w->element, buffer_of(w->action, value), value->type, at);
  return ap_element_node(
      &w->element, (ap_node){.kind = AP_NODE_LOAD, .dtype = value->type->dtype, .access = access});
}

static int read_through_reshape(walker *w, const ap_op *op, const ap_index *at) {
  ap_index there[AP_MAX_DIMS];
  for (int dim = 0, next = 0; dim < op->tensors[0]->rank; dim++) {
    there[dim] = (ap_index){0};
    if (op->tensors[0]->shape[dim] == 1)
      continue;
    while (op->tensors[1]->shape[next] == 1)
      next++;
    there[dim] = at[next++];
  }
  return ap_element_read(&w->element, op, 0, there);
}

static int compute(walker *w, const ap_value *value, const ap_index *at) {
  struct {
    int64_t pass;
    const ap_value *value;
    ap_index at[AP_MAX_DIMS];
  } key = {w->element.pass, value, {{0}}};
  size_t rank = (size_t)value->type->rank;
  memcpy(key.at, at, rank * sizeof *at);
  bool added = false;
  int *node = ap_map_insert(&w->computed, w->element.arena, &key,
                            sizeof key - (AP_MAX_DIMS - rank) * sizeof *at, sizeof *node, &added);
  w->element.failed |= !node;
  if (added && node)
    *node = ap_element_of(&w->element, value->op, at);
  return node ? *node : 0;
}

static int read_value(walker *w, ap_value *value, const ap_index *at) {
  if (value->op && ap_is_unit_reshape(value->op))
    return read_through_reshape(w, value->op, at);
  if (!value->is_stored)
    return compute(w, value, at);
  if (value->transposed) {
    ap_strided_value strided = ap_strided_value_of(w->schedule, value);
    ap_index there[AP_MAX_DIMS];
    for (int dim = 0; dim < value->type->rank; dim++)
      there[dim] = at[strided.order[dim]];
    return read_value(w, value->transposed, there);
  }
  return w->group ? load(w, value, at) : note_load(w, value, at);
}

static int read_operand(void *context, const ap_op *op, int operand, const ap_index *at) {
  walker *w = context;
  return read_value(w, ap_operand_value(w->schedule, op, operand), at);
}

static void start_walker(walker *w, ap_schedule *schedule, ap_arena *scratch, int num_row_dims) {
  *w = (walker){.schedule = schedule, .num_row_dims = num_row_dims};
  ap_element_start(&w->element, scratch);
  w->element.read = read_operand;
  w->element.context = w;
}

/* A dim of size 1 is always at index 0, which lets a row's statistics be found under any shape. */
static void go_to(walker *w, ap_stage *stage, const ap_type *type) {
  w->stage = stage;
  for (int dim = 0; dim < type->rank; dim++) {
    w->at[dim] = (ap_index){0};
    if (type->shape[dim] != 1 && dim >= w->num_row_dims)
      w->at[dim].has_column = true;
    else if (type->shape[dim] != 1)
      w->at[dim].node = ap_element_node(
          &w->element, (ap_node){.kind = AP_NODE_ROW, .dtype = AP_I64, .number = dim});
  }
}

/* The first micro-batch ignores what the buffer holds, so nothing has to clear it. */
static int accumulate(walker *w, ap_value *total, int term) {
  static const char *const floats[] = {"$0 + $1", "ap_max($0, $1)", "ap_min($0, $1)"};
  static const char *const integers[] = {"$0 + $1", "$0 > $1 ? $0 : $1", "$0 < $1 ? $0 : $1"};
  ap_element *e = &w->element;
  ap_dtype dtype = total->type->dtype;
  int64_t reduction = ap_attr_of(total->op, "kind")->number;
  int so_far = read_value(w, total, w->at);
  int both = ap_element_formula(e, dtype, AP_ARGS(so_far, term), "%s",
                                (ap_dtype_is_float(dtype) ? floats : integers)[reduction]);
  int is_first = ap_element_formula(e, AP_I1, AP_ARGS(ap_element_micro_batch(e)), "$0 == 0");
  return ap_element_select(e, dtype, is_first, term, both);
}

static int evaluate(walker *w, ap_stage *stage) {
  go_to(w, stage, stage->source->type);
  if (stage->source == stage->target)
    return compute(w, stage->source, w->at);
  int node = read_value(w, stage->source, w->at);
  return stage->accumulates ? accumulate(w, stage->target, node) : node;
}

static void set_columns(walker *w, int64_t first, int64_t end) {
  w->element.pass++;
  w->element.first_column = w->element.split_column = first;
  w->element.end_column = end;
}

/* Loads seen over a wider range stay listed; reading a buffer that is not needed does no harm. */
static void probe_columns(walker *w, ap_stage *stage, int64_t first, int64_t end, int budget) {
  set_columns(w, first, end);
  evaluate(w, stage);
  int64_t split = w->element.split_column;
  if (split <= first || split >= end || budget == 0 || stage->splits.count >= MAX_SPLITS)
    return;
  probe_columns(w, stage, first, split, budget - 1);
  w->element.failed |= !AP_PUSH(w->schedule->arena, &stage->splits, split);
  probe_columns(w, stage, split, end, budget - 1);
}

ap_status ap_probe_stage(ap_schedule *schedule, ap_stage *stage, int num_row_dims, bool may_split) {
  ap_arena scratch = {0};
  walker w;
  start_walker(&w, schedule, &scratch, num_row_dims);
  stage->splits.count = stage->loads.count = 0;
  ap_extent columns = stage->is_loop
                          ? ap_element_extent(&w.element, stage->source->type, num_row_dims)
                          : (ap_extent){1, AP_NO_CUT};
  probe_columns(&w, stage, 0, columns.largest,
                may_split && columns.cut == AP_NO_CUT ? MAX_SPLITS : 0);
  ap_arena_release(&scratch);
  return w.element.failed ? ap_out_of_memory(schedule->err) : AP_OK;
}

static bool writes(const ap_group *group, const ap_storage *storage) {
  for (int64_t i = 0; i < group->stages.count; i++)
    if (group->stages.items[i]->target->storage == storage)
      return true;
  return false;
}

static void add_use(ap_action *action, const ap_value *value) {
  if (buffer_of(action, value) == action->num_uses)
    action->uses[action->num_uses++] = ap_use_of(value);
}

/* An output may take the bytes of an input that is read only where the output is then written. */
static bool can_donate(const ap_group *group, const ap_stage *writer, const ap_value *input) {
  ap_use given = ap_use_of(input);
  if (!writer->is_loop || writer->reduces || !ap_is_whole(&given) ||
      !ap_type_equal(input->type, writer->target->type))
    return false;
  for (int64_t i = 0; i < group->stages.count; i++) {
    const ap_stage *stage = group->stages.items[i];
    for (int64_t j = 0; j < stage->loads.count; j++) {
      const ap_load *read = &stage->loads.items[j];
      if (read->value->storage == input->storage &&
          (!read->same_element || read->value != input || stage->phase > writer->phase))
        return false;
    }
  }
  return true;
}

static void list_donors(const ap_group *group, const ap_stage *writer, ap_use *use) {
  int count = 0;
  for (int64_t i = 0; i < writer->loads.count && count < AP_MAX_DONORS; i++) {
    const ap_value *input = writer->loads.items[i].value;
    if (!writes(group, input->storage) && can_donate(group, writer, input))
      use->donors[count++] = input->storage;
  }
}

static ap_status list_uses(ap_schedule *schedule, const ap_group *group, ap_action *action) {
  AP_TRY_NEW(schedule->arena, action->uses, group->num_buffers + 1, schedule->err);
  for (int64_t i = 0; i < group->stages.count; i++) {
    const ap_stage *stage = group->stages.items[i];
    for (int64_t j = 0; j < stage->loads.count; j++)
      if (!writes(group, stage->loads.items[j].value->storage))
        add_use(action, stage->loads.items[j].value);
  }
  action->instruction.num_read = action->num_uses;
  for (int64_t i = 0; i < group->stages.count; i++) {
    const ap_stage *stage = group->stages.items[i];
    if (!stage->target->in_memory)
      continue;
    add_use(action, stage->target);
    list_donors(group, stage, &action->uses[action->num_uses - 1]);
  }
  return AP_OK;
}

/* A kernel reads no more of a buffer than its stages have elements, as of an embedding's table. */
static int64_t bytes_moved(const ap_group *group, const ap_action *action) {
  double total = 0;
  for (int i = 0; i < action->num_uses; i++) {
    const ap_use *use = &action->uses[i];
    bool is_written = i >= action->instruction.num_read;
    double read = 0;
    for (int64_t j = 0; j < group->stages.count; j++) {
      const ap_stage *stage = group->stages.items[j];
      for (int64_t k = 0; k < stage->loads.count; k++) {
        const ap_value *value = stage->loads.items[k].value;
        if (value->storage == use->storage && !(value->stage && value->stage->group == group))
          read += (double)(ap_type_block_elements(stage->source->type) *
                           ap_dtype_bytes(value->type->dtype));
      }
    }
    total += fmin(read, (double)use->bytes.extent) + (is_written ? (double)use->bytes.extent : 0);
  }
  return (int64_t)fmin(total, 0x1p62);
}

static void begin_pass(walker *w, bool is_loop, int64_t first, ap_extent end) {
  set_columns(w, first, end.largest);
  const ap_kernel_pass *last = w->passes.count ? &w->passes.items[w->passes.count - 1] : NULL;
  w->pass = (ap_kernel_pass){.is_loop = is_loop,
                             .begin = first,
                             .end = end,
                             .first_node = last ? last->first_node + last->num_nodes : 0,
                             .first_sink = (int)w->sinks.count};
}

static void end_pass(walker *w) {
  w->pass.num_nodes = (int)w->element.nodes.count - w->pass.first_node;
  w->pass.num_sinks = (int)w->sinks.count - w->pass.first_sink;
  w->element.failed |= !AP_PUSH(w->element.arena, &w->passes, w->pass);
}

static void store(walker *w, ap_stage *stage) {
  const ap_value *target = stage->target;
  if (!target->in_memory)
    return;
  go_to(w, stage, target->type);
  ap_sink sink = {
      stage->node, -1,
      ap_element_access(&w->element, buffer_of(w->action, target), target->type, w->at)};
  w->element.failed |= !AP_PUSH(w->element.arena, &w->sinks, sink);
}

static void build_pass(walker *w, ap_stage *const *stages, int64_t count, int first_accumulator) {
  for (int64_t i = 0; i < count; i++) {
    stages[i]->node = evaluate(w, stages[i]);
    if (stages[i]->reduces)
      w->element.failed |=
          !AP_PUSH(w->element.arena, &w->sinks,
                   (ap_sink){.node = stages[i]->node, .accumulator = first_accumulator++});
    else
      store(w, stages[i]);
  }
  end_pass(w);
}

static ap_dtype accumulator_dtype(const ap_stage *stage) {
  ap_dtype dtype = stage->source->type->dtype;
  return ap_dtype_is_float(dtype) ? AP_F32 : dtype;
}

static void finish_reductions(walker *w, ap_stage *const *stages, int64_t count, int accumulator) {
  begin_pass(w, false, 0, (ap_extent){0, AP_NO_CUT});
  for (int64_t i = 0; i < count; i++) {
    if (!stages[i]->reduces)
      continue;
    ap_node total = {.kind = AP_NODE_ACCUMULATOR,
                     .dtype = accumulator_dtype(stages[i]),
                     .number = accumulator++};
    stages[i]->node = ap_element_node(&w->element, total);
    if (stages[i]->target->type->dtype != total.dtype)
      stages[i]->node = ap_element_formula(&w->element, stages[i]->target->type->dtype,
                                           AP_ARGS(stages[i]->node), "$0");
    store(w, stages[i]);
  }
  end_pass(w);
}

static ap_extent extent_of(walker *w, const ap_type *type, int dim) {
  return dim == 0 && w->group->round ? ap_element_ragged_extent(&w->element, type)
                                     : ap_element_extent(&w->element, type, dim);
}

/* Only a phase of one stage has splits. */
static void build_phase(walker *w, ap_stage *const *stages, int64_t count) {
  const ap_stage *lead = stages[0];
  int first_accumulator = (int)w->accumulators.count;
  for (int64_t i = 0; i < count; i++) {
    unsigned dims;
    if (stages[i]->reduces)
      w->element.failed |= !AP_PUSH(
          w->element.arena, &w->accumulators,
          (ap_accumulator){accumulator_dtype(stages[i]), ap_reduce_of(stages[i]->reduces, &dims)});
  }
  ap_extent columns =
      lead->is_loop ? extent_of(w, lead->source->type, w->num_row_dims) : (ap_extent){0, AP_NO_CUT};
  for (int64_t i = 0; i <= lead->splits.count; i++) {
    begin_pass(w, lead->is_loop, i > 0 ? lead->splits.items[i - 1] : 0,
               i < lead->splits.count ? (ap_extent){lead->splits.items[i], AP_NO_CUT} : columns);
    build_pass(w, stages, count, first_accumulator);
  }
  if (w->accumulators.count > first_accumulator && !w->group->reduced_rows)
    finish_reductions(w, stages, count, first_accumulator);
}

ap_status ap_build_loops(ap_schedule *schedule, const ap_group *group, ap_arena *scratch,
                         ap_action *action, ap_loops *out_loops) {
  AP_TRY(list_uses(schedule, group, action));
  action->instruction.kernel_bytes = bytes_moved(group, action);
  walker w;
  start_walker(&w, schedule, scratch, group->num_row_dims);
  w.group = group;
  w.action = action;
  *out_loops = (ap_loops){.num_row_dims = group->num_row_dims, .reduced_rows = group->reduced_rows};
  out_loops->may_contract = group->job.role == AP_ROLE_OPTIMIZER;
  for (int dim = 0; dim < group->num_row_dims; dim++)
    out_loops->rows[dim] = extent_of(&w, group->rows, dim);

  ap_stage *const *stages = group->stages.items;
  for (int64_t first = 0, end = 0; first < group->stages.count; first = end) {
    while (end < group->stages.count && stages[end]->phase == stages[first]->phase)
      end++;
    build_phase(&w, &stages[first], end - first);
  }

  ap_kernel_buffer *buffers = ap_arena_array(scratch, action->num_uses, sizeof *buffers);
  action->instruction.num_cuts = (int)w.element.cuts.count;
  action->instruction.cuts = ap_arena_copy(schedule->arena, w.element.cuts.items,
                                           action->instruction.num_cuts, sizeof(ap_cut));
  action->instruction.checks = ap_element_list_checks(&w.element, schedule->arena);
  if (w.element.failed || !buffers || !action->instruction.cuts)
    return ap_out_of_memory(schedule->err);
  for (int i = 0; i < action->num_uses; i++)
    buffers[i] = (ap_kernel_buffer){action->uses[i].type->dtype,
                                    ap_type_block_elements(action->uses[i].type)};
  out_loops->num_cuts = action->instruction.num_cuts;
  out_loops->num_buffers = action->num_uses;
  out_loops->num_read = action->instruction.num_read;
  out_loops->buffers = buffers;
  out_loops->num_nodes = (int)w.element.nodes.count;
  out_loops->nodes = w.element.nodes.items;
  out_loops->sinks = w.sinks.items;
  out_loops->num_accumulators = (int)w.accumulators.count;
  out_loops->accumulators = w.accumulators.items;
  out_loops->num_passes = (int)w.passes.count;
  out_loops->passes = w.passes.items;
  ap_flatten_loops(out_loops, w.element.nodes.items, w.sinks.items, w.passes.items, scratch);
  return AP_OK;
}
