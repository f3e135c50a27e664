#include "tests/unit/runtime/sketch.h"

#include <ctype.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/checked.h"
#include "runtime/plan/calls.h"
#include "runtime/plan/check.h"
#include "runtime/plan/collective.h"
#include "runtime/plan/query.h"

ap_target test_target(void) {
  const char *name = getenv("AUTOPAR_TEST_TARGET");
  if (!name || strcmp(name, "cpu") == 0)
    return AP_TARGET_CPU;
  if (strcmp(name, "cuda") == 0)
    return AP_TARGET_CUDA;
  fprintf(stderr, "AUTOPAR_TEST_TARGET is '%s', not cpu or cuda\n", name);
  exit(EXIT_FAILURE);
}

int64_t test_random(uint64_t *state, int64_t bound) {
  *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return (int64_t)(*state >> 33) % bound;
}

static char folder[64];
static ap_arena paths;

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
  (void)info, (void)kind, (void)walk;
  return remove(path);
}

static void remove_folder(void) {
  nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
  ap_arena_release(&paths);
}

const char *test_folder(void) {
  if (!*folder) {
    snprintf(folder, sizeof folder, "/tmp/autopar-test-XXXXXX");
    ck_assert(mkdtemp(folder) && atexit(remove_folder) == 0);
  }
  return folder;
}

static void *present(void *memory) {
  if (!memory)
    abort();
  return memory;
}

const char *test_path(const char *name) {
  return present(ap_arena_printf(&paths, "%s/%s", test_folder(), name));
}

#define ROOM(plan, pointer)                                                                        \
  ((pointer) = present(ap_arena_array(&(plan)->arena, SKETCH_ROOM, sizeof(__typeof__(*(pointer))))))
#define COPY(plan, items, count)                                                                   \
  present(ap_arena_copy(&(plan)->arena, (items), (count), sizeof(__typeof__(*(items)))))

static ap_plan *plan_of(sketch *s) {
  if (!s->plan) {
    ap_plan *plan = s->plan = present(calloc(1, sizeof *plan));
    plan->target = test_target();
    plan->prelude =
        "typedef long long i64;\n"
        "typedef struct ap_control {\n"
        "  i64 step, seed; double learning_rate; i64 faulted, fault_value, fault_bound;\n"
        "} ap_control;\n";
    ROOM(plan, plan->meshes);
    ROOM(plan, plan->types);
    ROOM(plan, plan->bindings);
    ROOM(plan, plan->kernels);
    ROOM(plan, plan->programs);
  }
  return s->plan;
}

const ap_mesh *sketch_mesh(sketch *s, const char *axes, const int64_t *ranks) {
  ap_plan *plan = plan_of(s);
  ap_mesh *mesh = &plan->meshes[plan->num_meshes++];
  int64_t size = 1;
  for (char *rest = (char *)axes; *rest; rest += *rest == ' ') {
    mesh->axis_names[mesh->num_axes] = present(ap_arena_string(&plan->arena, rest, 1));
    size *= mesh->shape[mesh->num_axes++] = strtol(rest + 1, &rest, 10);
  }
  mesh->name = "mesh";
  mesh->ranks = ranks ? COPY(plan, ranks, size) : NULL;
  ap_error err;
  ASSERT_OK(ap_mesh_finish(mesh, size, &plan->arena, &err));
  plan->world_size = ap_max(plan->world_size, mesh->highest_rank + 1);
  return mesh;
}

ap_type sketch_type(const ap_mesh *mesh, ap_dtype dtype, const char *dims) {
  ap_type type = {.dtype = dtype, .layout.mesh = mesh};
  for (char *rest = (char *)dims; *rest; rest += *rest == ' ') {
    bool is_dim = isdigit(*rest);
    if (is_dim)
      type.shape[type.rank] = strtol(rest, &rest, 10);
    else
      type.layout.reduction = (ap_reduction)(*rest == '>'   ? AP_MAX
                                             : *rest == '<' ? AP_MIN
                                                            : AP_SUM);
    ap_axes axes = 0;
    for (rest += !is_dim; isalpha(*rest); rest++)
      axes = ap_axes_join(axes, ap_axes_one(ap_mesh_axis(mesh, rest, 1)));
    if (is_dim)
      type.layout.dims[type.rank++] = axes;
    else
      type.layout.pending = ap_axes_set(axes);
  }
  return type;
}

static int64_t add_buffer(sketch *s, int64_t type, int64_t bytes) {
  ck_assert_int_lt(s->num_buffers, SKETCH_ROOM);
  s->buffers[s->num_buffers] = (ap_buffer){.type = type, .bytes = bytes};
  return s->num_buffers++;
}

int64_t sketch_tensor(sketch *s, ap_type type) {
  ap_plan *plan = plan_of(s);
  int64_t tensor = add_buffer(s, plan->num_types, ap_type_block_bytes(&type));
  plan->types[plan->num_types++] = type;
  return tensor;
}

int64_t sketch_bind(sketch *s, const char *name, ap_binding_role role, ap_type type) {
  int64_t tensor = sketch_tensor(s, type);
  s->bound_buffers[s->plan->num_bindings] = tensor;
  s->plan->bindings[s->plan->num_bindings++] = (ap_binding){
      .name = name, .role = role, .type = s->buffers[tensor].type, .spread = 1, .index_bound = 10};
  return tensor;
}

int64_t sketch_kernel(sketch *s, const char *source, int64_t work) {
  ap_plan *plan = plan_of(s);
  plan->kernels[plan->num_kernels] =
      (ap_kernel){.source = source, .work = work, .blocks = 2, .threads = 32};
  return plan->num_kernels++;
}

static ap_instruction *add(sketch *s, ap_opcode opcode, int num_read, int num_buffers,
                           const int64_t *buffers) {
  ck_assert_int_lt(s->num_instructions, SKETCH_ROOM);
  s->instructions[s->num_instructions] =
      (ap_instruction){.opcode = opcode,
                       .num_buffers = num_buffers,
                       .num_read = num_read,
                       .buffers = COPY(s->plan, buffers, num_buffers),
                       .location = "model.mlir:3:8"};
  return &s->instructions[s->num_instructions++];
}

static const ap_type *type_of(const sketch *s, int64_t tensor) {
  return &s->plan->types[s->buffers[tensor].type];
}

ap_instruction *sketch_launch(sketch *s, int64_t kernel, int num_read, int num_buffers,
                              const int64_t *tensors) {
  ap_instruction *launch = add(s, AP_OP_LAUNCH, num_read, num_buffers, tensors);
  launch->kernels = (ap_numbers){1, COPY(s->plan, &kernel, 1)};
  launch->mesh = type_of(s, tensors[0])->layout.mesh - s->plan->meshes;
  return launch;
}

ap_instruction *sketch_matmul(sketch *s, const char *spec, int64_t a, int64_t b, int64_t result) {
  ap_instruction *matmul = add(s, AP_OP_CALL, 2, 3, (int64_t[]){a, b, result});
  matmul->name = AP_MATMUL;
  matmul->spec = spec;
  return matmul;
}

ap_instruction *sketch_collective(sketch *s, ap_step_kind kind, int64_t source, int64_t target) {
  int64_t bytes = ap_collective_scratch_bytes(kind, type_of(s, source), type_of(s, target));
  int64_t buffers[] = {source, target, bytes > 0 ? add_buffer(s, -1, bytes) : -1};
  ap_instruction *call = add(s, AP_OP_COLLECTIVE, 1, bytes > 0 ? 3 : 2, buffers);
  call->collective = kind;
  return call;
}

void sketch_event(sketch *s, ap_opcode opcode, ap_stream stream, int64_t event) {
  ap_instruction *instruction = add(s, opcode, 0, 0, &event);
  instruction->stream = stream;
  instruction->event = event;
}

static bool holds(const sketch *s, const ap_plan_program *program, int64_t tensor) {
  return s->buffers[tensor].type >= 0 &&
         ap_program_has_mesh(s->plan, program, type_of(s, tensor)->layout.mesh);
}

static void fill_program(const sketch *s, ap_plan_program *program) {
  ap_plan *plan = s->plan;
  program->arena_bytes = AP_BUFFER_ALIGNMENT;
  program->num_events = 4;
  program->num_buffers = s->num_buffers;
  program->buffers = COPY(plan, s->buffers, SKETCH_ROOM);
  for (int64_t i = 0; i < s->num_buffers; i++) {
    ap_buffer *buffer = &program->buffers[i];
    buffer->offset = program->arena_bytes;
    buffer->bytes = buffer->type < 0 || holds(s, program, i) ? buffer->bytes : 0;
    program->arena_bytes += ap_round_up(buffer->bytes, AP_BUFFER_ALIGNMENT) + AP_BUFFER_ALIGNMENT;
  }
  ROOM(plan, program->bound_buffers);
  for (int64_t i = 0; i < plan->num_bindings; i++) {
    int64_t tensor = s->bound_buffers[i];
    ap_buffer *buffer = &program->buffers[tensor];
    program->bound_buffers[i] = holds(s, program, tensor) ? tensor : -1;
    if (holds(s, program, tensor) && ap_role_is_held(plan->bindings[i].role))
      *buffer = (ap_buffer){buffer->type, AP_SPACE_HELD, i, 0, buffer->bytes};
  }
  ROOM(plan, program->instructions);
  for (int64_t i = 0; i < s->num_instructions; i++) {
    ap_instruction instruction = s->instructions[i];
    bool takes_part = instruction.num_buffers == 0;
    for (int j = 0; j < instruction.num_buffers; j++)
      takes_part |= holds(s, program, instruction.buffers[j]);
    if (takes_part)
      program->instructions[program->num_instructions++] = instruction;
    else if (!instruction.joins_next && program->num_instructions > 0)
      program->instructions[program->num_instructions - 1].joins_next = false;
  }
  ROOM(plan, program->jobs);
  program->jobs[program->num_jobs++] = (ap_job){.kind = 'F', .count = program->num_instructions};
}

ap_plan *sketch_finish(sketch *s) {
  ap_plan *plan = plan_of(s);
  for (int64_t rank = 0; rank < plan->world_size; rank++) {
    if (ap_plan_meshes_of(plan, rank) == 0 || ap_plan_program_of(plan, rank))
      continue;
    ap_plan_program *program = &plan->programs[plan->num_programs++];
    int64_t *meshes;
    program->meshes = ROOM(plan, meshes);
    for (int64_t i = 0; i < plan->num_meshes; i++)
      if (ap_mesh_position(&plan->meshes[i], rank) >= 0)
        meshes[program->num_meshes++] = i;
    fill_program(s, program);
  }
  ap_error err;
  ap_arena scratch = {0};
  ASSERT_OK(ap_link_copies(plan, &scratch, &err));
  ap_arena_release(&scratch);
  return plan;
}

ap_session *sketch_open(ap_plan *plan, int64_t seed) {
  ap_error err;
  ap_session *session;
  ASSERT_OK(ap_plan_check(plan, &err));
  ASSERT_OK(ap_session_open(plan, &(ap_session_config){.seed = seed, .timeout_seconds = 60}, &err,
                            &session));
  return session;
}
