#include "codegen/plan_writer.h"

#include "base/checked.h"
#include "codegen/plan_names.h"
#include "codegen/renderer/renderer.h"
#include "ir/diagnostics.h"
#include "ir/program.h"
#include "runtime/plan/instructions.h"
#include "runtime/plan/job_loops.h"

typedef struct writer {
  ap_program program;
  ap_plan *plan;
  ap_arena *arena; /* the plan's */
  ap_error *err;
  ap_map indices; /* of meshes, types, kernels and buffers, each by its address */
  ap_map texts;   /* by location */
  AP_VEC(ap_type) types;
  AP_VEC(ap_binding) bindings;
  AP_VEC(ap_kernel) kernels;
  AP_VEC(ap_plan_program) programs;
  int64_t total_jobs;
  /* Of the program in hand. */
  AP_VEC(ap_job) jobs; /* one for each op */
  ap_job_loops loops;
} writer;

/* An embedder's pass may have changed the module since it was lowered. */
static ap_status malformed(writer *w, MlirOperation op, const char *problem) {
  return ap_fail_at(&w->program, mlirOperationGetLocation(op), "'%.*s' %s",
                    AP_REF_ARGS(ap_name_of(op)), problem);
}

static int64_t number_of(MlirOperation op, const char *name) {
  MlirAttribute attribute = ap_get(op, name);
  return attribute.ptr ? mlirIntegerAttrGetValueInt(attribute) : 0;
}

static double real_of(MlirOperation op, const char *name) {
  MlirAttribute attribute = ap_get(op, name);
  return attribute.ptr ? mlirFloatAttrGetValueDouble(attribute) : 0;
}

static int choice_of(MlirOperation op, const char *name, const char *const *words, int count) {
  int index = 0;
  while (index < count && !ap_ref_is(ap_string_of(ap_get(op, name)), words[index]))
    index++;
  return index;
}

static ap_status copy_text(writer *w, MlirStringRef text, const char **out_copy) {
  *out_copy = ap_arena_string(w->arena, text.data, text.length);
  return *out_copy ? AP_OK : ap_out_of_memory(w->err);
}

static ap_status remember(writer *w, const void *address, int64_t index) {
  int64_t *slot =
      ap_map_insert(&w->indices, &w->program.arena, &address, sizeof address, sizeof index, NULL);
  if (!slot)
    return ap_out_of_memory(w->err);
  *slot = index;
  return AP_OK;
}

static int64_t recall(const writer *w, const void *address) {
  const int64_t *slot = ap_map_find(&w->indices, &address, sizeof address);
  return slot ? *slot : -1;
}

static ap_status write_meshes(writer *w) {
  ap_plan *plan = w->plan;
  plan->world_size = ap_world_size(&w->program);
  plan->num_meshes = w->program.meshes.count;
  AP_TRY_NEW(w->arena, plan->meshes, plan->num_meshes, w->err);
  for (int64_t i = 0; i < plan->num_meshes; i++) {
    const ap_mesh *source = w->program.meshes.items[i];
    AP_TRY(ap_mesh_copy(source, w->arena, w->err, &plan->meshes[i]));
    AP_TRY(remember(w, source, i));
  }
  return AP_OK;
}

static ap_status mesh_index(writer *w, MlirAttribute symbol, int64_t *out_index) {
  const ap_mesh *mesh;
  AP_TRY(ap_find_mesh(&w->program, symbol, &mesh));
  *out_index = recall(w, mesh);
  return AP_OK;
}

static ap_status type_index(writer *w, MlirAttribute attribute, int64_t *out_index) {
  *out_index = attribute.ptr ? recall(w, attribute.ptr) : -1;
  if (!attribute.ptr || *out_index >= 0)
    return AP_OK;
  const ap_type *source;
  AP_TRY(ap_read_type(&w->program, mlirTypeAttrGetValue(attribute), &source));
  if (!source->layout.mesh)
    return ap_fail(w->err, AP_INVALID, "a tensor of the plan has no layout");
  ap_type type = *source;
  type.layout.mesh = &w->plan->meshes[recall(w, source->layout.mesh)];
  *out_index = w->types.count;
  AP_TRY_PUSH(w->arena, &w->types, w->err, type);
  return remember(w, attribute.ptr, *out_index);
}

static ap_status write_header(writer *w, MlirOperation op) {
  ap_plan *plan = w->plan;
  plan->target = (ap_target)choice_of(op, "target", ap_target_names, AP_COUNT(ap_target_names) - 1);
  plan->trains = ap_get(op, "learning_rate").ptr;
  plan->learning_rate = real_of(op, "learning_rate");
  plan->model_flops = real_of(op, "model_flops");
#define READ_SWITCH(name, help) plan->switches.name = ap_is_set(ap_get(op, #name));
  AP_SWITCHES(READ_SWITCH)
  plan->prelude = ap_renderer_of(plan->target)->prelude(w->arena);
  return plan->prelude ? AP_OK : ap_out_of_memory(w->err);
}

static ap_status write_binding(writer *w, MlirOperation op) {
  ap_binding binding = {.role = (ap_binding_role)choice_of(op, "role", ap_binding_role_names,
                                                           AP_COUNT(ap_binding_role_names)),
                        .is_batch = ap_is_set(ap_get(op, "batch")),
                        .center = real_of(op, "center"),
                        .spread = real_of(op, "spread"),
                        .index_bound = number_of(op, "index_bound")};
  AP_TRY(copy_text(w, ap_string_of(ap_get(op, "name")), &binding.name));
  AP_TRY(type_index(w, ap_get(op, "type"), &binding.type));
  AP_TRY_PUSH(w->arena, &w->bindings, w->err, binding);
  return AP_OK;
}

static ap_status write_kernel(writer *w, MlirOperation op) {
  ap_kernel kernel = {.work = number_of(op, "work"),
                      .worker_bytes = number_of(op, "worker_bytes"),
                      .blocks = number_of(op, "blocks"),
                      .threads = number_of(op, "threads"),
                      .shared_bytes = number_of(op, "shared_bytes")};
  MlirAttribute symbol =
      mlirFlatSymbolRefAttrGet(w->program.context, ap_string_of(ap_get(op, "sym_name")));
  AP_TRY(copy_text(w, ap_string_of(ap_get(op, "source")), &kernel.source));
  AP_TRY(remember(w, symbol.ptr, w->kernels.count));
  AP_TRY_PUSH(w->arena, &w->kernels, w->err, kernel);
  return AP_OK;
}

static bool is_cut(MlirAttribute pair) {
  return mlirAttributeIsAArray(pair) && mlirArrayAttrGetNumElements(pair) == 2 &&
         mlirAttributeIsAInteger(mlirArrayAttrGetElement(pair, 0)) &&
         mlirAttributeIsAArray(mlirArrayAttrGetElement(pair, 1));
}

static ap_status write_cuts(writer *w, MlirOperation op, MlirAttribute list,
                            ap_instruction *instruction) {
  ap_cut *cuts;
  instruction->num_cuts = (int)mlirArrayAttrGetNumElements(list);
  AP_TRY_NEW(w->arena, cuts, instruction->num_cuts, w->err);
  for (int i = 0; i < instruction->num_cuts; i++) {
    MlirAttribute pair = mlirArrayAttrGetElement(list, i);
    if (!is_cut(pair))
      return malformed(w, op, "has a cut that is not a size and a list of axes");
    cuts[i].size = mlirIntegerAttrGetValueInt(mlirArrayAttrGetElement(pair, 0));
    AP_TRY(ap_read_axes(&w->plan->meshes[instruction->mesh], mlirArrayAttrGetElement(pair, 1),
                        w->err, &cuts[i].axes));
  }
  instruction->cuts = cuts;
  return AP_OK;
}

static ap_status write_place(writer *w, MlirLocation location, const char **out_text) {
  const char **known =
      ap_map_insert(&w->texts, &w->program.arena, &location, sizeof location, sizeof(char *), NULL);
  if (known && !*known) {
    ap_text text = {0};
    ap_location_print(&text, location);
    *known = ap_text_finish(&text, w->arena);
  }
  *out_text = known ? *known : NULL;
  return *out_text ? AP_OK : ap_out_of_memory(w->err);
}

static ap_status write_list(writer *w, const ap_field *f, MlirAttribute attribute,
                            ap_numbers *list) {
  int64_t *items;
  list->count = f->kind == AP_FIELD_KERNEL    ? 1
                : f->kind == AP_FIELD_KERNELS ? mlirArrayAttrGetNumElements(attribute)
                                              : mlirDenseArrayGetNumElements(attribute);
  AP_TRY_NEW(w->arena, items, list->count, w->err);
  for (int64_t i = 0; i < list->count; i++)
    items[i] = f->kind == AP_FIELD_KERNEL    ? recall(w, attribute.ptr)
               : f->kind == AP_FIELD_KERNELS ? recall(w, mlirArrayAttrGetElement(attribute, i).ptr)
                                             : mlirDenseI64ArrayGetElement(attribute, i);
  list->items = items;
  return AP_OK;
}

static ap_status write_field(writer *w, MlirOperation op, const ap_field *f,
                             ap_instruction *instruction) {
  void *value = (char *)instruction + f->offset;
  if (f->kind == AP_FIELD_CAUSE)
    return copy_text(w, ap_location_cause(mlirOperationGetLocation(op)), (const char **)value);
  MlirAttribute attribute = ap_get(op, f->name);
  if (!attribute.ptr)
    return AP_OK;
  switch (f->kind) {
  case AP_FIELD_NUMBER:
    *(int64_t *)value = mlirIntegerAttrGetValueInt(attribute);
    return AP_OK;
  case AP_FIELD_FLAG:
    *(bool *)value = ap_is_set(attribute);
    return AP_OK;
  case AP_FIELD_TEXT:
    return copy_text(w, ap_string_of(attribute), (const char **)value);
  case AP_FIELD_MESH:
    return mesh_index(w, attribute, value);
  case AP_FIELD_CUTS:
    return write_cuts(w, op, attribute, instruction);
  default:
    return write_list(w, f, attribute, value);
  }
}

static const ap_instruction_def *row_of(MlirOperation op) {
  for (int row = 0; row < AP_NUM_INSTRUCTION_DEFS; row++)
    for (int target = 0; target < AP_NUM_TARGETS; target++)
      if (ap_is(op, ap_instruction_defs[row].ops[target]))
        return &ap_instruction_defs[row];
  return NULL;
}

static ap_status write_instruction(writer *w, MlirOperation op, ap_instruction *instruction) {
  const ap_instruction_def *def = row_of(op);
  if (!def)
    return malformed(w, op, "cannot be in a job");
  *instruction = ap_blank_instruction(def);
  instruction->stream =
      (ap_stream)choice_of(op, "stream", ap_stream_names, AP_COUNT(ap_stream_names));
  for (const ap_field *f = def->fields; f->name; f++)
    AP_TRY(write_field(w, op, f, instruction));
  MlirAttribute sizes = ap_get(op, "operandSegmentSizes");
  if (!sizes.ptr)
    return AP_OK;

  int64_t *buffers;
  instruction->num_buffers = (int)mlirOperationGetNumOperands(op);
  instruction->num_read = mlirDenseI32ArrayGetElement(sizes, 0);
  AP_TRY_NEW(w->arena, buffers, instruction->num_buffers, w->err);
  for (int i = 0; i < instruction->num_buffers; i++)
    buffers[i] = recall(w, mlirOperationGetOperand(op, i).ptr);
  instruction->buffers = buffers;
  return write_place(w, mlirOperationGetLocation(op), &instruction->location);
}

static ap_status write_buffer(writer *w, MlirOperation op, ap_plan_program *program) {
  if (!ap_is(op, "plan.buffer"))
    return malformed(w, op, "cannot be in a program");
  if (ap_get(op, "binding").ptr &&
      (number_of(op, "binding") < 0 || number_of(op, "binding") >= w->bindings.count))
    return malformed(w, op, "binds a tensor that the plan lacks");
  ap_buffer *buffer = &program->buffers[program->num_buffers];
  buffer->space = ap_get(op, "tensor").ptr ? AP_SPACE_HELD
                  : ap_get(op, "ring").ptr ? AP_SPACE_RING
                                           : AP_SPACE_ARENA;
  buffer->index = number_of(op, buffer->space == AP_SPACE_HELD ? "tensor" : "ring");
  buffer->offset = number_of(op, "offset");
  buffer->bytes = number_of(op, "bytes");
  AP_TRY(type_index(w, ap_get(op, "holds"), &buffer->type));
  if (ap_get(op, "binding").ptr)
    program->bound_buffers[number_of(op, "binding")] = program->num_buffers;
  return remember(w, mlirOperationGetResult(op, 0).ptr, program->num_buffers++);
}

static ap_status write_job(writer *w, MlirOperation op, ap_plan_program *program) {
  if (!ap_is(op, "plan.job"))
    return malformed(w, op, "cannot be in a loop");
  if (ap_string_of(ap_get(op, "kind")).length != 1)
    return malformed(w, op, "needs a kind of one letter");
  if (ap_get(op, "repeats").ptr &&
      (number_of(op, "repeats") < 0 || number_of(op, "repeats") >= w->jobs.count))
    return malformed(w, op, "repeats a job that does not come before it");
  ap_job *job = &w->jobs.items[w->jobs.count++];
  *job = (ap_job){.kind = ap_string_of(ap_get(op, "kind")).data[0],
                  .micro_batch = number_of(op, "micro_batch"),
                  .chunk = number_of(op, "chunk"),
                  .first = program->num_instructions};
  if (ap_get(op, "repeats").ptr) {
    job->first = w->jobs.items[number_of(op, "repeats")].first;
    job->count = w->jobs.items[number_of(op, "repeats")].count;
  }
  AP_FOR_EACH_OP (call, ap_body_of(op)) {
    ap_instruction *instruction = &program->instructions[program->num_instructions++];
    AP_TRY(write_instruction(w, call, instruction));
    int64_t end;
    if (ap_checked_add(instruction->event, ap_max(instruction->slots, 1), &end) &&
        instruction->opcode == AP_OP_RECORD)
      program->num_events = ap_max(program->num_events, end);
    job->count++;
  }
  return AP_OK;
}

/* A job by itself is a loop of one turn. */
static ap_status write_loop(writer *w, MlirOperation op, ap_plan_program *program) {
  ap_job_loop loop = {.turns = 1, .jobs = &w->jobs.items[w->jobs.count]};
  if (ap_is(op, "plan.job")) {
    AP_TRY(write_job(w, op, program));
  } else {
    loop.turns = number_of(op, "turns");
    loop.step = number_of(op, "step");
    AP_FOR_EACH_OP (job, ap_body_of(op))
      AP_TRY(write_job(w, job, program));
  }
  loop.num_jobs = &w->jobs.items[w->jobs.count] - loop.jobs;
  AP_TRY_PUSH(&w->program.arena, &w->loops, w->err, loop);
  return AP_OK;
}

typedef struct op_counts {
  int64_t rings, buffers, jobs, instructions;
} op_counts;

static void count_ops(MlirOperation parent, op_counts *counts) {
  bool is_job = ap_is(parent, "plan.job");
  counts->jobs += is_job;
  AP_FOR_EACH_BLOCK (body, parent)
    AP_FOR_EACH_OP (op, body) {
      counts->instructions += is_job;
      if (is_job)
        continue;
      counts->rings += ap_is(op, "plan.ring");
      counts->buffers += ap_is(op, "plan.buffer");
      count_ops(op, counts);
    }
}

static ap_status make_room(writer *w, MlirOperation op, ap_plan_program *program) {
  op_counts counts = {0};
  count_ops(op, &counts);
  w->jobs.count = w->loops.count = 0;
  AP_TRY_NEW(&w->program.arena, w->jobs.items, counts.jobs, w->err);
  AP_TRY_NEW(w->arena, program->rings, counts.rings, w->err);
  AP_TRY_NEW(w->arena, program->buffers, counts.buffers, w->err);
  AP_TRY_NEW(w->arena, program->instructions, counts.instructions, w->err);
  AP_TRY_NEW(w->arena, program->bound_buffers, w->bindings.count, w->err);
  memset(program->bound_buffers, -1, (size_t)w->bindings.count * sizeof(int64_t));
  return AP_OK;
}

static ap_status write_program(writer *w, MlirOperation op) {
  MlirAttribute symbols = ap_get(op, "meshes");
  ap_plan_program program = {.num_meshes = mlirArrayAttrGetNumElements(symbols),
                             .arena_bytes = number_of(op, "arena_bytes")};
  int64_t *meshes;
  AP_TRY_NEW(w->arena, meshes, program.num_meshes, w->err);
  for (int64_t i = 0; i < program.num_meshes; i++)
    AP_TRY(mesh_index(w, mlirArrayAttrGetElement(symbols, i), &meshes[i]));
  program.meshes = meshes;
  AP_TRY(make_room(w, op, &program));
  AP_FOR_EACH_OP (inner, ap_body_of(op)) {
    if (ap_is(inner, "plan.pool"))
      program.pool = (ap_range){number_of(inner, "offset"), number_of(inner, "bytes")};
    else if (ap_is(inner, "plan.ring"))
      program.rings[program.num_rings++] =
          (ap_ring){number_of(inner, "offset"), number_of(inner, "slot_bytes"),
                    number_of(inner, "slots"), .is_leased = !ap_get(inner, "offset").ptr};
    else if (ap_is(inner, "plan.job") || ap_is(inner, "plan.loop"))
      AP_TRY(write_loop(w, inner, &program));
    else
      AP_TRY(write_buffer(w, inner, &program));
  }
  AP_TRY(ap_unroll_jobs(&w->loops, &w->total_jobs, w->arena, w->err, &program));
  AP_TRY_PUSH(w->arena, &w->programs, w->err, program);
  return AP_OK;
}

static ap_status write_module(writer *w, MlirOperation module) {
  static const struct {
    const char *name;
    ap_status (*write)(writer *w, MlirOperation op);
  } parts[] = {{"plan.header", write_header},
               {"plan.binding", write_binding},
               {"plan.kernel", write_kernel},
               {"plan.program", write_program}};
  AP_TRY(ap_program_open(&w->program, module));
  AP_TRY(write_meshes(w));
  for (int i = 0; i < AP_COUNT(parts); i++)
    AP_FOR_EACH_OP (op, ap_body_of(module))
      if (ap_is(op, parts[i].name))
        AP_TRY(parts[i].write(w, op));
  ap_plan *plan = w->plan;
  if (!plan->prelude)
    return ap_fail(w->err, AP_INVALID, "the module holds no plan: run --ap-lower-to-plan first");
  plan->num_types = w->types.count;
  plan->types = w->types.items;
  plan->num_bindings = w->bindings.count;
  plan->bindings = w->bindings.items;
  plan->num_kernels = w->kernels.count;
  plan->kernels = w->kernels.items;
  plan->num_programs = w->programs.count;
  plan->programs = w->programs.items;
  return AP_OK;
}

ap_status ap_write_plan(MlirOperation module, ap_plan *plan, ap_error *err) {
  writer w = {.plan = plan, .arena = &plan->arena};
  w.err = &w.program.error;
  ap_status status = write_module(&w, module);
  if (status != AP_OK)
    ap_error_at(err, w.program.error_location, &w.program.error);
  ap_program_close(&w.program);
  return status;
}
