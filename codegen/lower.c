/* Runs the stages of schedule.h, and writes what they decide as the plan dialect. */
#include "codegen/lower.h"

#include <inttypes.h>
#include <stdio.h>

#include "codegen/plan_names.h"
#include "codegen/timeline.h"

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
  const ap_timeline *timeline;
  MlirBlock program;
  MlirOperation first_job;
  ap_map buffers; /* by storage and type */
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

static MlirOperationState start_op(const emitter *e, const char *name, MlirLocation location,
                                   const field *fields) {
  MlirOperationState state = mlirOperationStateGet(ap_ref(name), location);
  MlirNamedAttribute attributes[MAX_FIELDS];
  int count = 0;
  for (; fields->name; fields++)
    if (fields->value.ptr)
      attributes[count++] = ap_named(e->context, fields->name, fields->value);
  mlirOperationStateAddAttributes(&state, count, attributes);
  return state;
}

#define FIELDS(...) ((field[]){__VA_ARGS__, {0}})

static MlirOperation insert(MlirOperationState state, MlirBlock block, MlirOperation before) {
  MlirOperation op = mlirOperationCreate(&state);
  mlirBlockInsertOwnedOperationBefore(block, before, op);
  return op;
}

static MlirOperation insert_with_body(MlirOperationState state, MlirBlock block,
                                      MlirOperation before) {
  MlirRegion region = mlirRegionCreate();
  mlirRegionAppendOwnedBlock(region, mlirBlockCreate(0, NULL, NULL));
  mlirOperationStateAddOwnedRegions(&state, 1, &region);
  return insert(state, block, before);
}

static void insert_at_top(const emitter *e, MlirOperationState state) {
  insert(state, ap_body_of(e->schedule->program->module), e->schedule->function);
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
      start_op(
          e, "plan.binding", bound->location,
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
      e, start_op(e, "plan.kernel", e->location,
                  FIELDS({"sym_name", word(e, kernel_name(index).text)},
                         {"source", word(e, kernel->source)}, {"work", number(e, kernel->work)},
                         {"worker_bytes", unless_zero(e, kernel->worker_bytes)},
                         {"blocks", unless_zero(e, kernel->blocks)},
                         {"threads", unless_zero(e, kernel->threads)},
                         {"shared_bytes", unless_zero(e, kernel->shared_bytes)})));
}

static ap_status emit_buffer(emitter *e, const ap_storage *storage, const ap_type *type,
                             int64_t binding, MlirValue *out_buffer) {
  const void *key[] = {storage, type};
  MlirValue *known =
      ap_map_insert(&e->buffers, e->schedule->arena, key, sizeof key, sizeof *known, NULL);
  if (!known)
    return ap_out_of_memory(e->schedule->err);
  if (!known->ptr || binding != AP_NONE) {
    const ap_span *span = &e->timeline->spans[storage->id];
    MlirAttribute holds = mlirAttributeGetNull();
    if (type)
      AP_TRY(type_attr(e, type, &holds));
    MlirOperationState state = start_op(
        e, "plan.buffer", e->location,
        FIELDS({"offset", number(e, span->is_used ? span->offset : AP_CONTROL_BYTES)},
               {"bytes", number(e, span->bytes)}, {"holds", holds},
               {"binding", binding != AP_NONE ? number(e, binding) : mlirAttributeGetNull()}));
    mlirOperationStateAddResults(&state, 1, &e->buffer_type);
    *known = mlirOperationGetResult(insert(state, e->program, e->first_job), 0);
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

static ap_status emit_call(emitter *e, MlirBlock job, const ap_moment *moment) {
  const ap_action *action = moment->action;
  bool on_gpu = e->schedule->target == AP_TARGET_CUDA;
  MlirValue buffers[AP_MAX_KERNEL_BUFFERS];
  for (int i = 0; i < action->num_uses; i++)
    AP_TRY(emit_buffer(e, action->uses[i].storage, action->uses[i].type, AP_NONE, &buffers[i]));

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
  }
  MlirOperationState state =
      start_op(e, name.text, mlirOperationGetLocation(action->origin), fields);
  mlirOperationStateAddOperands(&state, action->num_uses, buffers);
  insert(state, job, (MlirOperation){0});
  return AP_OK;
}

static void emit_event(const emitter *e, MlirBlock job, const char *name, int64_t event,
                       ap_stream stream) {
  insert(
      start_op(e, name, e->location,
               FIELDS({"event", number(e, event)}, {"stream", word(e, ap_stream_names[stream])})),
      job, (MlirOperation){0});
}

static ap_status emit_moment(emitter *e, MlirBlock job, const ap_moment *moment) {
  if (moment->waits_for != AP_NONE)
    emit_event(e, job, "plan.wait", e->timeline->moments.items[moment->waits_for].event,
               AP_STREAM_COMPUTE);
  if (moment->syncs) {
    emit_event(e, job, "plan.record", 0, AP_STREAM_COMPUTE);
    emit_event(e, job, "plan.wait", 0, moment->stream);
  }
  AP_TRY(emit_call(e, job, moment));
  if (moment->event != AP_NONE)
    emit_event(e, job, "plan.record", moment->event, moment->stream);
  return AP_OK;
}

static ap_status emit_program(emitter *e, const ap_timeline *timeline) {
  static const char *const job_kinds[AP_NUM_ROLES] = {"F", "B", "O"};
  ap_schedule *s = e->schedule;
  MlirAttribute *meshes;
  int64_t count = timeline->meshes.count;
  AP_TRY_NEW(s->arena, meshes, count, s->err);
  for (int64_t i = 0; i < count; i++)
    meshes[count - 1 - i] = symbol(e, timeline->meshes.items[i]->name);
  e->timeline = timeline;
  e->buffers = (ap_map){0};
  e->first_job = (MlirOperation){0};
  e->program = ap_body_of(
      insert_with_body(start_op(e, "plan.program", e->location,
                                FIELDS({"meshes", mlirArrayAttrGet(e->context, count, meshes)},
                                       {"arena_bytes", number(e, timeline->arena_bytes)})),
                       ap_body_of(s->program->module), s->function));
  for (int64_t i = 0; i < s->bindings.count; i++) {
    const ap_value *value = s->bindings.items[i].value;
    MlirValue buffer;
    if (ap_timeline_holds(timeline, value->storage))
      AP_TRY(emit_buffer(e, value->storage, value->type, i, &buffer));
  }

  ap_role last =
      s->actions.count > 0 ? s->actions.items[s->actions.count - 1].role : AP_ROLE_FORWARD;
  int64_t next = 0;
  for (ap_role role = AP_ROLE_FORWARD; role <= last && role < AP_NUM_ROLES; role++) {
    MlirOperation job =
        insert_with_body(start_op(e, "plan.job", e->location,
                                  FIELDS({"kind", word(e, job_kinds[role])},
                                         {"micro_batch", number(e, 0)}, {"chunk", number(e, 0)})),
                         e->program, (MlirOperation){0});
    e->first_job = e->first_job.ptr ? e->first_job : job;
    for (; next < timeline->moments.count && timeline->moments.items[next].action->role == role;
         next++)
      AP_TRY(emit_moment(e, ap_body_of(job), &timeline->moments.items[next]));
  }
  return AP_OK;
}

ap_status ap_lower_to_plan(ap_program *program, MlirOperation function, ap_target target,
                           bool allow_tf32) {
  ap_schedule s = {.program = program,
                   .arena = &program->arena,
                   .err = &program->error,
                   .function = function,
                   .target = target};
  ap_timelines timelines;
  AP_FOR_EACH_OP (op, ap_body_of(program->module))
    if (!ap_is(op, "ap.mesh") && !ap_is(op, "func.func"))
      return ap_fail_at(program, mlirOperationGetLocation(op),
                        "a program holds meshes and functions, not '%.*s'",
                        AP_REF_ARGS(ap_name_of(op)));
  AP_TRY(ap_choose_stored_values(&s));
  AP_TRY(ap_list_bindings(&s));
  AP_TRY(ap_fuse(&s));
  AP_TRY(ap_list_actions(&s));
  AP_TRY(ap_list_rank_kinds(&s, &timelines));

  emitter e = {.schedule = &s,
               .context = program->context,
               .location = mlirOperationGetLocation(function),
               .buffer_type = mlirTypeParseGet(program->context, ap_ref("!plan.buffer"))};
  insert_at_top(&e, start_op(&e, "plan.header", e.location,
                             FIELDS({"target", word(&e, ap_target_names[target])},
                                    {"learning_rate", ap_get(function, "ap.learning_rate")},
                                    {"tf32", flag(&e, allow_tf32)})));
  for (int64_t i = 0; i < s.bindings.count; i++)
    AP_TRY(emit_binding(&e, &s.bindings.items[i]));
  for (int64_t i = 0; i < s.kernels.count; i++)
    emit_kernel(&e, i);
  for (int64_t i = 0; i < timelines.count; i++) {
    AP_TRY(ap_build_timeline(&s, &timelines.items[i]));
    AP_TRY(ap_place_buffers(&s, &timelines.items[i]));
    AP_TRY(emit_program(&e, &timelines.items[i]));
  }
  mlirOperationDestroy(function);
  return AP_OK;
}
