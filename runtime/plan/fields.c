#include "runtime/plan/fields.h"

#include "runtime/plan/instructions.h"
#include "runtime/plan/job_loops.h"

static void setting(ap_codec *c, ap_setting *s) {
  ap_code_string(c, &s->name);
  ap_code_string(c, &s->value);
}

/* Ranks that step evenly along each axis are stored as their steps, so that the file does not grow
 * with the mesh. */
typedef struct lattice {
  int64_t first, steps[AP_MAX_AXES];
} lattice;

static int64_t lattice_rank(const ap_mesh *m, const lattice *l, int64_t position) {
  uint64_t rank = (uint64_t)l->first;
  for (int axis = 0; axis < m->num_axes; axis++)
    rank += (uint64_t)l->steps[axis] * (uint64_t)ap_mesh_index(m, position, ap_axes_one(axis));
  return (int64_t)rank;
}

static bool fit_lattice(const ap_mesh *m, lattice *l) {
  l->first = ap_mesh_rank(m, 0);
  for (int axis = 0; axis < m->num_axes; axis++)
    l->steps[axis] = m->shape[axis] > 1 ? ap_mesh_rank(m, m->strides[axis]) - l->first : 0;
  for (int64_t position = 0; position < m->size; position++)
    if (lattice_rank(m, l, position) != ap_mesh_rank(m, position))
      return false;
  return true;
}

static void finish_mesh(ap_codec *c, ap_mesh *m, int64_t num_ranks) {
  if (c->output || c->status != AP_OK)
    return;
  c->status = ap_mesh_finish(m, num_ranks, &c->plan->arena, c->err);
}

static void mesh(ap_codec *c, ap_mesh *m) {
  ap_code_string(c, &m->name);
  AP_CODE_SMALL(c, m->num_axes, AP_MAX_AXES);
  for (int axis = 0; axis < m->num_axes; axis++) {
    ap_code_string(c, &m->axis_names[axis]);
    AP_CODE_NUMBER(c, m->shape[axis]);
  }
  finish_mesh(c, m, 0);

  lattice l = {0};
  int64_t num_ranks = m->size;
  if (ap_code_bounded(c, c->output && fit_lattice(m, &l), 1, "the form of a mesh's ranks")) {
    AP_CODE_NUMBER(c, l.first);
    for (int axis = 0; axis < m->num_axes; axis++)
      AP_CODE_NUMBER(c, l.steps[axis]);
    if (c->output)
      return;
    int64_t *ranks =
        ap_codec_allocated(c, ap_arena_array(&c->plan->arena, num_ranks, sizeof *ranks));
    for (int64_t position = 0; ranks && position < num_ranks; position++)
      ranks[position] = lattice_rank(m, &l, position);
    m->ranks = ranks;
  } else {
    AP_CODE_LIST(c, m->ranks, num_ranks, ap_code_number);
  }
  finish_mesh(c, m, num_ranks);
  if (!c->output && c->status == AP_OK)
    c->total_span += m->highest_rank - m->lowest_rank;
  if (c->total_span > AP_MAX_TOTAL_SPAN)
    ap_codec_refuse(c, "the size of all the meshes together");
}

static void type(ap_codec *c, ap_type *t) {
  ap_mesh *meshes = c->plan->meshes;
  AP_CODE_SMALL(c, t->dtype, AP_I1);
  int64_t index = ap_code_bounded(c, c->output ? t->layout.mesh - meshes : 0,
                                  c->plan->num_meshes - 1, "the mesh of a type");
  AP_KEEP(t->layout.mesh, &meshes[index]);
  AP_CODE_SMALL(c, t->rank, AP_MAX_DIMS);
  for (int dim = 0; dim < t->rank; dim++) {
    AP_CODE_NUMBER(c, t->shape[dim]);
    AP_CODE_SMALL(c, t->layout.dims[dim], UINT32_MAX);
  }
  AP_CODE_SMALL(c, t->layout.pending, UINT32_MAX);
  AP_CODE_SMALL(c, t->layout.reduction, AP_MIN);
}

static void binding(ap_codec *c, ap_binding *b) {
  ap_code_string(c, &b->name);
  AP_CODE_SMALL(c, b->role, AP_NUM_BINDING_ROLES - 1);
  AP_CODE_NUMBER(c, b->type);
  AP_CODE_SMALL(c, b->is_batch, 1);
  ap_code_real(c, &b->center);
  ap_code_real(c, &b->spread);
  AP_CODE_NUMBER(c, b->index_bound);
}

static void kernel(ap_codec *c, ap_kernel *k) {
  ap_code_string(c, &k->source);
  AP_CODE_NUMBER(c, k->work);
  AP_CODE_NUMBER(c, k->worker_bytes);
  AP_CODE_NUMBER(c, k->blocks);
  AP_CODE_NUMBER(c, k->threads);
  AP_CODE_NUMBER(c, k->shared_bytes);
}

static void image(ap_codec *c, ap_image *i) {
  ap_code_string(c, &i->arch);
  AP_KEEP(i->bytes, ap_code_bytes(c, i->bytes, &i->size));
}

static void ring(ap_codec *c, ap_ring *r) {
  AP_CODE_NUMBER(c, r->offset);
  AP_CODE_NUMBER(c, r->slot_bytes);
  AP_CODE_NUMBER(c, r->slots);
  AP_CODE_SMALL(c, r->is_leased, 1);
}

static void buffer(ap_codec *c, ap_buffer *b) {
  AP_CODE_NUMBER(c, b->type);
  AP_CODE_SMALL(c, b->space, AP_SPACE_HELD);
  AP_CODE_NUMBER(c, b->index);
  AP_CODE_NUMBER(c, b->offset);
  AP_CODE_NUMBER(c, b->bytes);
}

void ap_code_cut(ap_codec *c, ap_cut *cut) {
  AP_CODE_NUMBER(c, cut->size);
  AP_CODE_SMALL(c, cut->axes, UINT32_MAX);
}

static void field(ap_codec *c, ap_instruction *i, const ap_field *f) {
  void *value = (char *)i + f->offset;
  switch (f->kind) {
  case AP_FIELD_NUMBER:
  case AP_FIELD_MESH:
    ap_code_number(c, value);
    break;
  case AP_FIELD_FLAG:
    AP_CODE_SMALL(c, *(bool *)value, 1);
    break;
  case AP_FIELD_TEXT:
  case AP_FIELD_CAUSE:
    ap_code_string(c, value);
    break;
  case AP_FIELD_NUMBERS:
  case AP_FIELD_KERNEL:
  case AP_FIELD_KERNELS:
    AP_CODE_LIST(c, ((ap_numbers *)value)->items, ((ap_numbers *)value)->count, ap_code_number);
    break;
  case AP_FIELD_CUTS:
    AP_CODE_LIST(c, i->cuts, i->num_cuts, ap_code_cut);
    break;
  }
}

static void instruction(ap_codec *c, ap_instruction *i) {
  int64_t row = c->output ? ap_instruction_def_of(i) - ap_instruction_defs : 0;
  const ap_instruction_def *def =
      &ap_instruction_defs[ap_code_bounded(c, row, AP_NUM_INSTRUCTION_DEFS - 1, "an instruction")];
  if (!c->output)
    *i = ap_blank_instruction(def);
  AP_CODE_SMALL(c, i->stream, AP_NUM_STREAMS - 1);
  AP_CODE_LIST(c, i->buffers, i->num_buffers, ap_code_number);
  AP_CODE_SMALL(c, i->num_read, i->num_buffers);
  ap_code_string(c, &i->location);
  for (const ap_field *f = def->fields; f->name; f++)
    if (f->since <= c->version)
      field(c, i, f);
}

void ap_code_job(ap_codec *c, ap_job *job) {
  AP_CODE_SMALL(c, job->kind, 'Z');
  AP_CODE_NUMBER(c, job->micro_batch);
  AP_CODE_NUMBER(c, job->chunk);
  AP_CODE_NUMBER(c, job->first);
  AP_CODE_NUMBER(c, job->count);
}

static void job_loop(ap_codec *c, ap_job_loop *loop) {
  /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a list with no memory is not walked */
  AP_CODE_SMALL(c, loop->turns, AP_MAX_JOBS);
  AP_CODE_SMALL(c, loop->step, AP_MAX_JOBS);
  AP_CODE_LIST(c, loop->jobs, loop->num_jobs, ap_code_job);
}

static void jobs(ap_codec *c, ap_plan_program *p) {
  ap_arena scratch = {0};
  ap_job_loops loops = {0};
  if (c->output && !ap_roll_jobs(p->jobs, p->num_jobs, &scratch, &loops))
    c->output->failed = true;
  AP_CODE_LIST(c, loops.items, loops.count, job_loop);
  if (!c->output && c->status == AP_OK)
    c->status = ap_unroll_jobs(&loops, &c->total_jobs, &c->plan->arena, c->err, p);
  ap_arena_release(&scratch);
}

void ap_code_bound_buffers(ap_codec *c, ap_plan_program *p) {
  int64_t count = c->plan->num_bindings;
  AP_CODE_LIST(c, p->bound_buffers, count, ap_code_number);
  if (count != c->plan->num_bindings)
    ap_codec_refuse(c, "the number of a program's bindings");
}

static void program(ap_codec *c, ap_plan_program *p) {
  AP_CODE_LIST(c, p->meshes, p->num_meshes, ap_code_number);
  AP_CODE_NUMBER(c, p->arena_bytes);
  AP_CODE_NUMBER(c, p->num_events);
  AP_CODE_NUMBER(c, p->pool.offset);
  AP_CODE_NUMBER(c, p->pool.extent);
  AP_CODE_LIST(c, p->rings, p->num_rings, ring);
  AP_CODE_LIST(c, p->buffers, p->num_buffers, buffer);
  ap_code_bound_buffers(c, p);
  AP_CODE_LIST(c, p->instructions, p->num_instructions, instruction);
  jobs(c, p);
}

void ap_code_shared_fields(ap_codec *c) {
  ap_plan *p = c->plan;
  AP_CODE_SMALL(c, p->target, AP_TARGET_CUDA);
  AP_CODE_SMALL(c, p->trains, 1);
  AP_CODE_SMALL(c, p->switches.tf32, 1);
  ap_code_real(c, &p->learning_rate);
  AP_CODE_NUMBER(c, p->world_size);
  AP_CODE_LIST(c, p->settings, p->num_settings, setting);
  AP_CODE_LIST(c, p->warnings, p->num_warnings, ap_code_string);
  AP_CODE_LIST(c, p->meshes, p->num_meshes, mesh);
  AP_CODE_LIST(c, p->types, p->num_types, type);
  AP_CODE_LIST(c, p->bindings, p->num_bindings, binding);
  ap_code_string(c, &p->prelude);
  AP_CODE_LIST(c, p->kernels, p->num_kernels, kernel);
  AP_CODE_LIST(c, p->images, p->num_images, image);
}

void ap_code_plan(ap_codec *c) {
  ap_code_shared_fields(c);
  AP_CODE_SMALL(c, c->plan->switches.deterministic, 1);
  if (c->version >= 4)
    ap_code_real(c, &c->plan->model_flops);
  AP_CODE_LIST(c, c->plan->programs, c->plan->num_programs, program);
}
