/* Writes what the stages of schedule.h have decided as the plan dialect. */
#include "codegen/emit.h"

#include <inttypes.h>
#include <stdio.h>

#include "codegen/plan_names.h"
#include "runtime/plan/instructions.h"
#include "runtime/plan/job_loops.h"
#include "runtime/plan/query.h"

typedef struct field {
  const char *name;
  MlirAttribute value; /* null to leave it out */
} field;

typedef struct emitter {
  ap_schedule *schedule;
  MlirContext context;
  MlirLocation location;
  MlirType buffer_type;
  ap_timeline *timeline; /* of the program in hand, whose arena holds the tables below */
  MlirBlock program;
  MlirOperation first_job;
  ap_map buffers; /* by place and type */
  int64_t num_jobs;
  int64_t *first_jobs; /* by body: 1 + the number of the job op that has its instructions, or 0 */
} emitter;

static MlirAttribute number(const emitter *e, int64_t value) {
  return ap_int_attr(e->context, value);
}
static MlirAttribute word(const emitter *e, const char *text) {
  return ap_string_attr(e->context, text);
}

static MlirAttribute unless_zero(const emitter *e, int64_t value) {
  return value ? number(e, value) : mlirAttributeGetNull();
}

static MlirAttribute flag(const emitter *e, bool is_set) {
  return is_set ? mlirUnitAttrGet(e->context) : mlirAttributeGetNull();
}

static MlirAttribute symbol(const emitter *e, const char *name) {
  return mlirFlatSymbolRefAttrGet(e->context, ap_ref(name));
}

#define FIELDS(...) ((field[]){__VA_ARGS__, {0}})

static MlirOperationState start_op(const char *name, MlirLocation location) {
  return mlirOperationStateGet(ap_ref(name), location);
}

static void set_fields(MlirOperation op, const field *fields) {
  for (; fields->name; fields++)
    if (fields->value.ptr)
      mlirOperationSetInherentAttributeByName(op, ap_ref(fields->name), fields->value);
}

/* Fields that are given in the state pass through a dictionary, which the context keeps for good.
 */
static MlirOperation create(MlirOperationState state, const field *fields) {
  MlirOperation op = mlirOperationCreate(&state);
  set_fields(op, fields);
  return op;
}

static MlirOperation create_with_body(MlirOperationState state, const field *fields) {
  MlirRegion region = mlirRegionCreate();
  mlirRegionAppendOwnedBlock(region, mlirBlockCreate(0, NULL, NULL));
  mlirOperationStateAddOwnedRegions(&state, 1, &region);
  return create(state, fields);
}

static void insert_at_top(const emitter *e, MlirOperation op) {
  mlirBlockInsertOwnedOperationBefore(ap_body_of(e->schedule->program->module),
                                      e->schedule->function, op);
}

/* The dot keeps it apart from the names that users give their meshes. */
static ap_phrase kernel_name(int64_t index) {
  ap_phrase name;
  snprintf(name.text, sizeof name.text, "kernel.%" PRId64, index);
  return name;
}

static ap_status type_attr(const emitter *e, const ap_type *type, MlirAttribute *out_attribute) {
  MlirType handle;
  AP_TRY(ap_type_handle(e->schedule->program, type, &handle));
  *out_attribute = mlirTypeAttrGet(handle);
  return AP_OK;
}

static ap_status emit_binding(const emitter *e, const ap_bound *bound) {
  const ap_binding *binding = &bound->binding;
  bool is_fed = ap_role_is_held(binding->role) && binding->role != AP_BINDING_STATE;
  bool is_float = ap_dtype_is_float(bound->value->type->dtype);
  MlirAttribute type, none = mlirAttributeGetNull();
  AP_TRY(type_attr(e, bound->value->type, &type));
  insert_at_top(
      e,
      create(
          start_op("plan.binding", bound->location),
          FIELDS({"role", word(e, ap_binding_role_names[binding->role])},
                 {"name", word(e, binding->name)}, {"type", type},
                 {"batch", flag(e, binding->is_batch)},
                 {"center", is_fed && is_float ? ap_real_attr(e->context, binding->center) : none},
                 {"spread", is_fed && is_float ? ap_real_attr(e->context, binding->spread) : none},
                 {"index_bound", is_fed && !is_float ? number(e, binding->index_bound) : none})));
  return AP_OK;
}

static void emit_kernel(const emitter *e, int64_t index) {
  const ap_kernel *kernel = &e->schedule->kernels.items[index];
  insert_at_top(
      e, create(start_op("plan.kernel", e->location),
                FIELDS({"sym_name", word(e, kernel_name(index).text)},
                       {"source", word(e, kernel->source)}, {"work", number(e, kernel->work)},
                       {"worker_bytes", unless_zero(e, kernel->worker_bytes)},
                       {"blocks", unless_zero(e, kernel->blocks)},
                       {"threads", unless_zero(e, kernel->threads)},
                       {"shared_bytes", unless_zero(e, kernel->shared_bytes)})));
}

/* The far side of a collective has no bytes. The type is left for the caller. */
static ap_buffer place_of(const emitter *e, const ap_use *use) {
  const ap_span *span = e->timeline->spans[use->storage->id];
  if (!span)
    return (ap_buffer){0};
  span = span->owner;
  ap_buffer place = {.offset = span->offset + use->bytes.offset, .bytes = use->bytes.extent};
  if (span->storage->is_argument) {
    place.space = AP_SPACE_HELD;
    place.index = span->storage->argument;
  } else if (span->ring) {
    place.space = AP_SPACE_RING;
    place.index = span->ring->index;
  }
  return place;
}

static ap_status emit_buffer(emitter *e, const ap_use *use, int64_t binding,
                             MlirValue *out_buffer) {
  ap_buffer place = place_of(e, use);
  int64_t key[] = {place.space, place.index, place.offset, place.bytes, (intptr_t)use->type};
  MlirValue *known =
      ap_map_insert(&e->buffers, &e->timeline->arena, key, sizeof key, sizeof *known, NULL);
  if (!known)
    return ap_out_of_memory(e->schedule->err);
  if (!known->ptr || binding != AP_NONE) {
    MlirAttribute holds = mlirAttributeGetNull(), none = holds;
    if (use->type)
      AP_TRY(type_attr(e, use->type, &holds));
    MlirOperationState state = start_op("plan.buffer", e->location);
    mlirOperationStateAddResults(&state, 1, &e->buffer_type);
    MlirOperation op = create(
        state,
        FIELDS({"offset", number(e, place.offset)}, {"bytes", number(e, place.bytes)},
               {"ring", place.space == AP_SPACE_RING ? number(e, place.index) : none},
               {"tensor", place.space == AP_SPACE_HELD ? number(e, place.index) : none},
               {"holds", holds}, {"binding", binding != AP_NONE ? number(e, binding) : none}));
    mlirBlockInsertOwnedOperationBefore(e->program, e->first_job, op);
    *known = mlirOperationGetResult(op, 0);
  }
  *out_buffer = *known;
  return AP_OK;
}

static MlirAttribute cuts_attr(const emitter *e, const ap_instruction *instruction,
                               const ap_mesh *mesh) {
  MlirAttribute cuts[AP_MAX_KERNEL_CUTS];
  for (int i = 0; i < instruction->num_cuts; i++) {
    MlirAttribute pair[] = {number(e, instruction->cuts[i].size),
                            ap_axes_attr(e->context, mesh, instruction->cuts[i].axes)};
    cuts[i] = mlirArrayAttrGet(e->context, 2, pair);
  }
  return mlirArrayAttrGet(e->context, instruction->num_cuts, cuts);
}

static MlirAttribute kernels_attr(const emitter *e, const ap_numbers *kernels) {
  MlirAttribute symbols[AP_MAX_LAUNCHES];
  for (int64_t i = 0; i < kernels->count; i++)
    symbols[i] = symbol(e, kernel_name(kernels->items[i]).text);
  return mlirArrayAttrGet(e->context, kernels->count, symbols);
}

/* Null for a field that is left out. */
static MlirAttribute field_attr(const emitter *e, const ap_instruction *instruction,
                                const ap_mesh *mesh, const ap_field *f) {
  const void *value = (const char *)instruction + f->offset;
  const ap_numbers *list = value;
  MlirAttribute none = mlirAttributeGetNull();
  switch (f->kind) {
  case AP_FIELD_NUMBER:
    return f->is_optional ? unless_zero(e, *(const int64_t *)value)
                          : number(e, *(const int64_t *)value);
  case AP_FIELD_FLAG:
    return flag(e, *(const bool *)value);
  case AP_FIELD_TEXT:
    return *(const char *const *)value ? word(e, *(const char *const *)value) : none;
  case AP_FIELD_NUMBERS:
    return list->count > 0 ? mlirDenseI64ArrayGet(e->context, list->count, list->items) : none;
  case AP_FIELD_KERNEL:
    return symbol(e, kernel_name(list->items[0]).text);
  case AP_FIELD_KERNELS:
    return list->count > 0 ? kernels_attr(e, list) : none;
  case AP_FIELD_MESH:
    return mesh ? symbol(e, mesh->name) : none;
  case AP_FIELD_CUTS:
    return mesh && instruction->num_cuts > 0 ? cuts_attr(e, instruction, mesh) : none;
  default:
    return none;
  }
}

/* `state` has the operands and the location. */
static MlirOperation emit_instruction(const emitter *e, MlirBlock job, MlirOperationState state,
                                      const ap_instruction *instruction, const ap_mesh *mesh) {
  const ap_instruction_def *def = ap_instruction_def_of(instruction);
  state.name = ap_ref(def->ops[e->schedule->options.target]);
  MlirOperation op =
      create(state, FIELDS({"stream", word(e, ap_stream_names[instruction->stream])}));
  for (const ap_field *f = def->fields; f->name; f++)
    set_fields(op, FIELDS({f->name, field_attr(e, instruction, mesh, f)}));
  mlirBlockAppendOwnedOperation(job, op);
  return op;
}

static void emit_syncs(const emitter *e, MlirBlock job, const ap_syncs *syncs) {
  for (int64_t i = 0; i < syncs->count; i++) {
    const ap_sync *sync = &syncs->items[i];
    emit_instruction(e, job, start_op("", e->location),
                     &(ap_instruction){.opcode = sync->opcode,
                                       .stream = sync->stream,
                                       .event = sync->event,
                                       .slots = sync->slots},
                     NULL);
  }
}

static ap_status emit_moment(emitter *e, MlirBlock job, const ap_moment *moment) {
  const ap_action *action = moment->action;
  MlirValue buffers[AP_MAX_KERNEL_BUFFERS];
  for (int i = 0; i < action->num_uses; i++)
    AP_TRY(emit_buffer(e, &action->uses[i], AP_NONE, &buffers[i]));
  emit_syncs(e, job, &moment->before);
  ap_instruction instruction = action->instruction;
  instruction.stream = moment->stream;
  MlirOperationState state = start_op("", mlirOperationGetLocation(action->origin));
  mlirOperationStateAddOperands(&state, action->num_uses, buffers);
  MlirOperation op = emit_instruction(e, job, state, &instruction, action->meshes[0]);
  int32_t sizes[] = {instruction.num_read, action->num_uses - instruction.num_read};
  set_fields(op, FIELDS({"operandSegmentSizes", mlirDenseI32ArrayGet(e->context, 2, sizes)}));
  /* Only for people: the runtime derives the group from the types. */
  if (instruction.opcode == AP_OP_COLLECTIVE)
    set_fields(op,
               FIELDS({"axes", ap_axes_attr(e->context,
                                            action->meshes[action->step.kind != AP_STEP_EXCHANGE],
                                            action->step.group)}));
  emit_syncs(e, job, &moment->after);
  return AP_OK;
}

static void append_to_program(emitter *e, MlirOperation op) {
  mlirBlockAppendOwnedOperation(e->program, op);
  e->first_job = e->first_job.ptr ? e->first_job : op;
}

/* The `first` of these jobs is the number of their body. */
static ap_status emit_job(emitter *e, const ap_job *job, MlirOperation loop) {
  const ap_body *body = e->timeline->bodies.items[job->first];
  int64_t *first_job = &e->first_jobs[job->first];
  MlirOperation op = create_with_body(
      start_op("plan.job", e->location),
      FIELDS({"kind", word(e, (char[]){job->kind, 0})},
             {"micro_batch", number(e, job->micro_batch)}, {"chunk", number(e, job->chunk)},
             {"repeats",
              *first_job && body->count > 0 ? number(e, *first_job - 1) : mlirAttributeGetNull()}));
  if (loop.ptr)
    mlirBlockAppendOwnedOperation(ap_body_of(loop), op);
  else
    append_to_program(e, op);
  e->num_jobs++;
  if (*first_job)
    return AP_OK;
  *first_job = e->num_jobs;
  for (int64_t i = body->first; i < body->first + body->count; i++)
    AP_TRY(emit_moment(e, ap_body_of(op), &e->timeline->moments.items[i]));
  return AP_OK;
}

static ap_status emit_jobs(emitter *e) {
  ap_timeline *t = e->timeline;
  ap_job *jobs;
  ap_job_loops loops;
  AP_TRY_NEW(&t->arena, jobs, t->jobs.count, e->schedule->err);
  for (int64_t i = 0; i < t->jobs.count; i++) {
    const ap_body *body = t->jobs.items[i].body;
    jobs[i] = (ap_job){"PFBWOT"[body->is_transfer ? AP_NUM_ROLES : body->key.role],
                       t->jobs.items[i].micro_batch, body->key.chunk, body->order, body->count};
  }
  if (!ap_roll_jobs(jobs, t->jobs.count, &t->arena, &loops))
    return ap_out_of_memory(e->schedule->err);
  for (int64_t i = 0; i < loops.count; i++) {
    const ap_job_loop *loop = &loops.items[i];
    MlirOperation op = {0};
    if (loop->turns > 1) {
      op = create_with_body(
          start_op("plan.loop", e->location),
          FIELDS({"turns", number(e, loop->turns)}, {"step", number(e, loop->step)}));
      append_to_program(e, op);
    }
    for (int64_t j = 0; j < loop->num_jobs; j++)
      AP_TRY(emit_job(e, &loop->jobs[j], op));
  }
  return AP_OK;
}

static ap_status emit_program(emitter *e) {
  ap_schedule *s = e->schedule;
  const ap_timeline *timeline = e->timeline;
  MlirAttribute *meshes;
  int64_t count = timeline->meshes.count;
  AP_TRY_NEW(s->arena, meshes, count, s->err);
  for (int64_t i = 0; i < count; i++)
    meshes[count - 1 - i] = symbol(e, timeline->meshes.items[i]->name);
  MlirOperation program =
      create_with_body(start_op("plan.program", e->location),
                       FIELDS({"meshes", mlirArrayAttrGet(e->context, count, meshes)},
                              {"arena_bytes", number(e, timeline->arena_bytes)}));
  insert_at_top(e, program);
  e->program = ap_body_of(program);
  if (timeline->rings.count > 0)
    mlirBlockAppendOwnedOperation(e->program,
                                  create(start_op("plan.pool", e->location),
                                         FIELDS({"offset", number(e, timeline->all_rings.offset)},
                                                {"bytes", number(e, timeline->pool_bytes)})));
  for (int64_t i = 0; i < timeline->rings.count; i++) {
    const ap_ring *ring = &timeline->rings.items[i]->place;
    mlirBlockAppendOwnedOperation(
        e->program, create(start_op("plan.ring", e->location),
                           FIELDS({"offset", ring->is_leased ? mlirAttributeGetNull()
                                                             : number(e, ring->offset)},
                                  {"slots", number(e, ring->slots)},
                                  {"slot_bytes", number(e, ring->slot_bytes)})));
  }
  for (int64_t i = 0; i < s->bindings.count; i++) {
    ap_use use = ap_use_of(s->bindings.items[i].value);
    MlirValue buffer;
    if (timeline->spans[use.storage->id])
      AP_TRY(emit_buffer(e, &use, i, &buffer));
  }
  return emit_jobs(e);
}

static emitter emitter_for(ap_schedule *s) {
  MlirContext context = s->program->context;
  return (emitter){.schedule = s,
                   .context = context,
                   .location = mlirOperationGetLocation(s->function),
                   .buffer_type = mlirTypeParseGet(context, ap_ref("!plan.buffer"))};
}

#define SWITCH_FIELD(name, help) {#name, flag(&e, s->options.switches.name)},

ap_status ap_emit_shared(ap_schedule *s) {
  emitter e = emitter_for(s);
  insert_at_top(&e, create(start_op("plan.header", e.location),
                           FIELDS({"target", word(&e, ap_target_names[s->options.target])},
                                  {"learning_rate", ap_get(s->function, "ap.learning_rate")},
                                  AP_SWITCHES(SWITCH_FIELD){"model_flops",
                                                            ap_get(s->function, AP_MODEL_FLOPS)})));
  for (int64_t i = 0; i < s->bindings.count; i++)
    AP_TRY(emit_binding(&e, &s->bindings.items[i]));
  for (int64_t i = 0; i < s->kernels.count; i++)
    emit_kernel(&e, i);
  return AP_OK;
}

ap_status ap_emit_program(ap_schedule *s, ap_timeline *timeline) {
  emitter e = emitter_for(s);
  e.timeline = timeline;
  AP_TRY_NEW(&timeline->arena, e.first_jobs, timeline->bodies.count, s->err);
  return emit_program(&e);
}
