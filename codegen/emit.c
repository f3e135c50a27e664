/* Writes what the stages of schedule.h have decided as the plan dialect. */
#include "codegen/emit.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/hash.h"
#include "codegen/plan_names.h"

enum { MAX_FIELDS = 8 };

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
  ap_map bodies;  /* by what a job does: the number of the first job to do it */
  int64_t num_jobs;
  MlirOperation *calls; /* by action: the latest op that does it */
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

/* Fields that are given in the state pass through a dictionary, which the context keeps for good.
 */
static MlirOperation create(MlirOperationState state, const field *fields) {
  MlirOperation op = mlirOperationCreate(&state);
  for (; fields->name; fields++)
    if (fields->value.ptr)
      mlirOperationSetInherentAttributeByName(op, ap_ref(fields->name), fields->value);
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
  bool is_fed = binding->role == AP_BINDING_INPUT || binding->role == AP_BINDING_PARAM;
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

/* The far side of a collective has no bytes. */
static ap_range place_of(const ap_span *span) {
  return span ? (ap_range){span->owner->offset, span->bytes} : (ap_range){AP_CONTROL_BYTES, 0};
}

static ap_status emit_buffer(emitter *e, ap_range place, const ap_type *type, int64_t binding,
                             MlirValue *out_buffer) {
  struct {
    ap_range place;
    const ap_type *type;
  } key = {place, type};
  MlirValue *known =
      ap_map_insert(&e->buffers, &e->timeline->arena, &key, sizeof key, sizeof *known, NULL);
  if (!known)
    return ap_out_of_memory(e->schedule->err);
  if (!known->ptr || binding != AP_NONE) {
    MlirAttribute holds = mlirAttributeGetNull();
    if (type)
      AP_TRY(type_attr(e, type, &holds));
    MlirOperationState state = start_op("plan.buffer", e->location);
    mlirOperationStateAddResults(&state, 1, &e->buffer_type);
    MlirOperation op = create(
        state,
        FIELDS({"offset", number(e, place.offset)}, {"bytes", number(e, place.extent)},
               {"holds", holds},
               {"binding", binding != AP_NONE ? number(e, binding) : mlirAttributeGetNull()}));
    mlirBlockInsertOwnedOperationBefore(e->program, e->first_job, op);
    *known = mlirOperationGetResult(op, 0);
  }
  *out_buffer = *known;
  return AP_OK;
}

static MlirAttribute cuts_attr(const emitter *e, const ap_action *action) {
  MlirAttribute cuts[AP_MAX_KERNEL_CUTS];
  for (int i = 0; i < action->num_cuts; i++) {
    MlirAttribute pair[] = {number(e, action->cuts[i].size),
                            ap_axes_attr(e->context, action->meshes[0], action->cuts[i].axes)};
    cuts[i] = mlirArrayAttrGet(e->context, 2, pair);
  }
  return action->num_cuts ? mlirArrayAttrGet(e->context, action->num_cuts, cuts)
                          : mlirAttributeGetNull();
}

static MlirOperation create_call(const emitter *e, const ap_moment *moment, MlirValue *buffers) {
  const ap_action *action = moment->action;
  bool on_gpu = e->schedule->target == AP_TARGET_CUDA;
  int32_t sizes[] = {action->num_read, action->num_uses - action->num_read};
  field fields[MAX_FIELDS] = {{"stream", word(e, ap_stream_names[moment->stream])},
                              {"operandSegmentSizes", mlirDenseI32ArrayGet(e->context, 2, sizes)}};
  ap_phrase name = {"plan.launch"};
  if (action->opcode == AP_OP_LAUNCH) {
    fields[2] = (field){"kernel", symbol(e, kernel_name(action->kernel).text)};
    fields[3] = (field){"mesh", symbol(e, action->meshes[0]->name)};
    fields[4] = (field){"cuts", cuts_attr(e, action)};
  } else if (action->opcode == AP_OP_MATMUL) {
    snprintf(name.text, sizeof name.text, "plan.%s.gemm", on_gpu ? "cublas" : "blas");
    fields[2] = (field){"spec", word(e, action->spec)};
  } else {
    snprintf(name.text, sizeof name.text, "plan.%s.%s", on_gpu ? "nccl" : "host",
             ap_step_name(action->step.kind));
    fields[2] = (field){"axes", ap_axes_attr(e->context,
                                             action->meshes[action->step.kind != AP_STEP_EXCHANGE],
                                             action->step.group)};
    fields[3] = (field){"joins_next", flag(e, action->rest_of_bucket > 0)};
  }
  MlirOperationState state = start_op(name.text, mlirOperationGetLocation(action->origin));
  mlirOperationStateAddOperands(&state, action->num_uses, buffers);
  return create(state, fields);
}

/* Micro-batches repeat an action in other buffers, and a copy is much quicker than a new op. */
static ap_status emit_call(emitter *e, MlirBlock job, const ap_moment *moment) {
  const ap_action *action = moment->action;
  MlirValue buffers[AP_MAX_KERNEL_BUFFERS];
  for (int i = 0; i < action->num_uses; i++)
    AP_TRY(emit_buffer(e, place_of(ap_span_at(e->timeline, moment, i)), action->uses[i].type,
                       AP_NONE, &buffers[i]));
  MlirOperation *call = &e->calls[action - e->schedule->actions.items];
  if (call->ptr) {
    *call = mlirOperationClone(*call);
    mlirOperationSetOperands(*call, action->num_uses, buffers);
  } else {
    *call = create_call(e, moment, buffers);
  }
  mlirBlockAppendOwnedOperation(job, *call);
  return AP_OK;
}

static void emit_event(const emitter *e, MlirBlock job, const char *name, int64_t event,
                       ap_stream stream) {
  mlirBlockAppendOwnedOperation(job, create(start_op(name, e->location),
                                            FIELDS({"event", number(e, event)},
                                                   {"stream", word(e, ap_stream_names[stream])})));
}

static ap_status emit_moment(emitter *e, MlirBlock job, const ap_moment *moment) {
  if (moment->waits_for != AP_NONE)
    emit_event(e, job, "plan.wait", moment->waits_for, AP_STREAM_COMPUTE);
  if (moment->syncs) {
    emit_event(e, job, "plan.record", 0, AP_STREAM_COMPUTE);
    emit_event(e, job, "plan.wait", 0, moment->stream);
  }
  AP_TRY(emit_call(e, job, moment));
  if (moment->event != AP_NONE)
    emit_event(e, job, "plan.record", moment->event, moment->stream);
  return AP_OK;
}

/* Micro-batches that do the same in the same bytes share their instructions. */
static ap_status find_equal_job(emitter *e, const ap_timeline_job *job, int64_t *out_number) {
  ap_text summary = {0};
  for (int64_t i = job->first; i < job->first + job->count; i++) {
    const ap_moment *moment = &e->timeline->moments.items[i];
    int64_t facts[] = {moment->action - e->schedule->actions.items, moment->waits_for,
                       moment->syncs, moment->event};
    ap_text_append(&summary, facts, sizeof facts);
    for (int j = 0; j < moment->action->num_uses; j++) {
      ap_range place = place_of(ap_span_at(e->timeline, moment, j));
      ap_text_append(&summary, &place.offset, sizeof place.offset);
    }
  }
  ap_digest digest = ap_digest_of(summary.data, summary.length);
  bool added;
  int64_t *first = summary.failed ? NULL
                                  : ap_map_insert(&e->bodies, &e->timeline->arena, &digest,
                                                  sizeof digest, sizeof *first, &added);
  ap_text_release(&summary);
  if (!first)
    return ap_out_of_memory(e->schedule->err);
  if (added)
    *first = e->num_jobs;
  *out_number = added || job->count == 0 ? AP_NONE : *first;
  return AP_OK;
}

static ap_status emit_job(emitter *e, const ap_timeline_job *job) {
  static const char *const kinds[AP_NUM_ROLES] = {"P", "F", "B", "W", "O"};
  int64_t equal;
  AP_TRY(find_equal_job(e, job, &equal));
  MlirOperation op = create_with_body(
      start_op("plan.job", e->location),
      FIELDS({"kind", word(e, job->is_transfer ? "T" : kinds[job->job->key.role])},
             {"micro_batch", number(e, job->job->micro_batch)},
             {"chunk", number(e, job->job->key.chunk)},
             {"repeats", equal != AP_NONE ? number(e, equal) : mlirAttributeGetNull()}));
  mlirBlockAppendOwnedOperation(e->program, op);
  e->first_job = e->first_job.ptr ? e->first_job : op;
  e->num_jobs++;
  for (int64_t i = job->first; equal == AP_NONE && i < job->first + job->count; i++)
    AP_TRY(emit_moment(e, ap_body_of(op), &e->timeline->moments.items[i]));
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
  for (int64_t i = 0; i < s->bindings.count; i++) {
    const ap_value *value = s->bindings.items[i].value;
    MlirValue buffer;
    if (timeline->spans[value->storage->id])
      AP_TRY(
          emit_buffer(e, place_of(timeline->spans[value->storage->id]), value->type, i, &buffer));
  }
  for (int64_t i = 0; i < timeline->jobs.count; i++)
    AP_TRY(emit_job(e, &timeline->jobs.items[i]));
  return AP_OK;
}

static emitter emitter_for(ap_schedule *s) {
  MlirContext context = s->program->context;
  return (emitter){.schedule = s,
                   .context = context,
                   .location = mlirOperationGetLocation(s->function),
                   .buffer_type = mlirTypeParseGet(context, ap_ref("!plan.buffer"))};
}

ap_status ap_emit_shared(ap_schedule *s, bool allow_tf32) {
  emitter e = emitter_for(s);
  insert_at_top(&e, create(start_op("plan.header", e.location),
                           FIELDS({"target", word(&e, ap_target_names[s->target])},
                                  {"learning_rate", ap_get(s->function, "ap.learning_rate")},
                                  {"tf32", flag(&e, allow_tf32)})));
  for (int64_t i = 0; i < s->bindings.count; i++)
    AP_TRY(emit_binding(&e, &s->bindings.items[i]));
  for (int64_t i = 0; i < s->kernels.count; i++)
    emit_kernel(&e, i);
  return AP_OK;
}

ap_status ap_emit_program(ap_schedule *s, ap_timeline *timeline) {
  emitter e = emitter_for(s);
  e.timeline = timeline;
  AP_TRY_NEW(&timeline->arena, e.calls, s->actions.count, s->err);
  return emit_program(&e);
}
