#include "runtime/plan/fields.h"

#include <inttypes.h>
#include <string.h>

/* Writes to `output` if there is one, and then never changes the plan; otherwise reads. After a
 * failure every read yields zeros and every list is empty, so the walk checks once, at its end. */
typedef struct codec {
  ap_text *output;
  const char *next, *end;
  ap_plan *plan;
  int64_t total_span;
  ap_status status;
  ap_error *err;
} codec;

void ap_word_store(void *bytes, uint64_t word) {
  for (int i = 0; i < AP_WORD_BYTES; i++)
    ((unsigned char *)bytes)[i] = (unsigned char)(word >> 8 * i);
}

uint64_t ap_word_load(const void *bytes) {
  uint64_t word = 0;
  for (int i = 0; i < AP_WORD_BYTES; i++)
    word |= (uint64_t)((const unsigned char *)bytes)[i] << 8 * i;
  return word;
}

static void refuse(codec *c, const char *what) {
  if (c->status == AP_OK)
    c->status = ap_fail(c->err, AP_INVALID, "%s is out of range", what);
}

static void *allocated(codec *c, void *memory) {
  if (!memory && c->status == AP_OK)
    c->status = ap_out_of_memory(c->err);
  return memory;
}

static int64_t word(codec *c, int64_t value) {
  if (c->output) {
    char bytes[AP_WORD_BYTES];
    ap_word_store(bytes, (uint64_t)value);
    ap_text_append(c->output, bytes, sizeof bytes);
    return value;
  }
  if (c->end - c->next < AP_WORD_BYTES)
    refuse(c, "the length of the contents");
  if (c->status != AP_OK)
    return 0;
  c->next += AP_WORD_BYTES;
  return (int64_t)ap_word_load(c->next - AP_WORD_BYTES);
}

static int64_t bounded(codec *c, int64_t value, int64_t most, const char *what) {
  value = word(c, value);
  if (c->output || (value >= 0 && value <= most))
    return value;
  refuse(c, what);
  return 0;
}

/* Stores only what differs, which keeps a plan that is being written untouched. */
#define KEEP(field, value)                                                                         \
  do {                                                                                             \
    __typeof__(field) kept = (__typeof__(field))(value);                                           \
    if (kept != (field))                                                                           \
      (field) = kept;                                                                              \
  } while (0)
#define NUMBER(c, field) KEEP(field, word((c), (field)))
#define SMALL(c, field, most) KEEP(field, bounded((c), (field), (most), #field))

static void real(codec *c, double *field) {
  int64_t bits;
  memcpy(&bits, field, sizeof bits);
  bits = word(c, bits);
  if (!c->output)
    memcpy(field, &bits, sizeof bits);
}

/* The copy that is read is terminated. */
static const void *run_of_bytes(codec *c, const void *bytes, int64_t *size) {
  SMALL(c, *size, c->output ? 0 : c->end - c->next - AP_WORD_BYTES);
  if (c->output) {
    ap_text_append(c->output, bytes, (size_t)*size);
    return bytes;
  }
  c->next += *size;
  return allocated(c, ap_arena_string(&c->plan->arena, c->next - *size, (size_t)*size));
}

static void string(codec *c, const char **field) {
  int64_t size = *field ? (int64_t)strlen(*field) : 0;
  KEEP(*field, run_of_bytes(c, *field, &size));
}

/* Every item takes a word or more, so the file's size bounds the allocation. */
static const void *list(codec *c, const void *items, int64_t *count, size_t item_size) {
  SMALL(c, *count, c->output ? 0 : (c->end - c->next) / AP_WORD_BYTES);
  if (c->output)
    return items;
  items = allocated(c, ap_arena_array(&c->plan->arena, *count, item_size));
  if (!items)
    *count = 0;
  return items;
}

/* `code` takes the codec and a pointer to one item. */
#define LIST(c, items, count, code)                                                                \
  do {                                                                                             \
    int64_t length = (count);                                                                      \
    KEEP(items, list((c), (items), &length, sizeof(__typeof__(*(items)))));                        \
    KEEP(count, length);                                                                           \
    for (int64_t item = 0; item < length && (c)->status == AP_OK; item++)                          \
      (code)((c), (void *)&(items)[item]);                                                         \
  } while (0)

static void number(codec *c, int64_t *field) { NUMBER(c, *field); }

static void setting(codec *c, ap_setting *s) {
  string(c, &s->name);
  string(c, &s->value);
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

static void finish_mesh(codec *c, ap_mesh *m, int64_t num_ranks) {
  if (c->output || c->status != AP_OK)
    return;
  c->status = ap_mesh_finish(m, num_ranks, &c->plan->arena, c->err);
}

static void mesh(codec *c, ap_mesh *m) {
  string(c, &m->name);
  SMALL(c, m->num_axes, AP_MAX_AXES);
  for (int axis = 0; axis < m->num_axes; axis++) {
    string(c, &m->axis_names[axis]);
    NUMBER(c, m->shape[axis]);
  }
  finish_mesh(c, m, 0);

  lattice l = {0};
  int64_t num_ranks = m->size;
  if (bounded(c, c->output && fit_lattice(m, &l), 1, "the form of a mesh's ranks")) {
    NUMBER(c, l.first);
    for (int axis = 0; axis < m->num_axes; axis++)
      NUMBER(c, l.steps[axis]);
    if (c->output)
      return;
    int64_t *ranks = allocated(c, ap_arena_array(&c->plan->arena, num_ranks, sizeof *ranks));
    for (int64_t position = 0; ranks && position < num_ranks; position++)
      ranks[position] = lattice_rank(m, &l, position);
    m->ranks = ranks;
  } else {
    LIST(c, m->ranks, num_ranks, number);
  }
  finish_mesh(c, m, num_ranks);
  if (!c->output && c->status == AP_OK)
    c->total_span += m->highest_rank - m->lowest_rank;
  if (c->total_span > AP_MAX_TOTAL_SPAN)
    refuse(c, "the size of all the meshes together");
}

static void type(codec *c, ap_type *t) {
  ap_mesh *meshes = c->plan->meshes;
  SMALL(c, t->dtype, AP_I1);
  int64_t index = bounded(c, c->output ? t->layout.mesh - meshes : 0, c->plan->num_meshes - 1,
                          "the mesh of a type");
  KEEP(t->layout.mesh, &meshes[index]);
  SMALL(c, t->rank, AP_MAX_DIMS);
  for (int dim = 0; dim < t->rank; dim++) {
    NUMBER(c, t->shape[dim]);
    SMALL(c, t->layout.dims[dim], UINT32_MAX);
  }
  SMALL(c, t->layout.pending, UINT32_MAX);
  SMALL(c, t->layout.reduction, AP_MIN);
}

static void binding(codec *c, ap_binding *b) {
  string(c, &b->name);
  SMALL(c, b->role, AP_BINDING_SKIPPED);
  NUMBER(c, b->type);
  SMALL(c, b->is_batch, 1);
  real(c, &b->center);
  real(c, &b->spread);
  NUMBER(c, b->index_bound);
}

static void kernel(codec *c, ap_kernel *k) {
  string(c, &k->source);
  NUMBER(c, k->work);
  NUMBER(c, k->worker_bytes);
  NUMBER(c, k->blocks);
  NUMBER(c, k->threads);
  NUMBER(c, k->shared_bytes);
}

static void image(codec *c, ap_image *i) {
  string(c, &i->arch);
  KEEP(i->bytes, run_of_bytes(c, i->bytes, &i->size));
}

static void buffer(codec *c, ap_buffer *b) {
  NUMBER(c, b->type);
  NUMBER(c, b->offset);
  NUMBER(c, b->bytes);
}

static void cut(codec *c, ap_cut *k) {
  NUMBER(c, k->size);
  SMALL(c, k->axes, UINT32_MAX);
}

static void instruction(codec *c, ap_instruction *i) {
  SMALL(c, i->opcode, AP_OP_WAIT);
  SMALL(c, i->stream, AP_NUM_STREAMS - 1);
  LIST(c, i->buffers, i->num_buffers, number);
  SMALL(c, i->num_read, i->num_buffers);
  string(c, &i->location);
  switch (i->opcode) {
  case AP_OP_LAUNCH:
    NUMBER(c, i->kernel);
    NUMBER(c, i->mesh);
    LIST(c, i->cuts, i->num_cuts, cut);
    break;
  case AP_OP_MATMUL:
    string(c, &i->spec);
    break;
  case AP_OP_COLLECTIVE:
    SMALL(c, i->collective, AP_NUM_COLLECTIVES - 1);
    SMALL(c, i->joins_next, 1);
    string(c, &i->cause);
    break;
  case AP_OP_RECORD:
  case AP_OP_WAIT:
    NUMBER(c, i->event);
    break;
  }
}

static void job(codec *c, ap_job *j) {
  SMALL(c, j->kind, 'Z');
  NUMBER(c, j->micro_batch);
  NUMBER(c, j->chunk);
  NUMBER(c, j->first);
  NUMBER(c, j->count);
}

static void program(codec *c, ap_plan_program *p) {
  LIST(c, p->meshes, p->num_meshes, number);
  NUMBER(c, p->arena_bytes);
  NUMBER(c, p->num_events);
  LIST(c, p->buffers, p->num_buffers, buffer);
  int64_t num_bound = c->plan->num_bindings;
  LIST(c, p->bound_buffers, num_bound, number);
  if (num_bound != c->plan->num_bindings)
    refuse(c, "the number of a program's bindings");
  LIST(c, p->instructions, p->num_instructions, instruction);
  LIST(c, p->jobs, p->num_jobs, job);
}

static void whole_plan(codec *c, ap_plan *p) {
  SMALL(c, p->target, AP_TARGET_CUDA);
  SMALL(c, p->trains, 1);
  SMALL(c, p->allow_tf32, 1);
  real(c, &p->learning_rate);
  NUMBER(c, p->world_size);
  LIST(c, p->settings, p->num_settings, setting);
  LIST(c, p->warnings, p->num_warnings, string);
  LIST(c, p->meshes, p->num_meshes, mesh);
  LIST(c, p->types, p->num_types, type);
  LIST(c, p->bindings, p->num_bindings, binding);
  string(c, &p->prelude);
  LIST(c, p->kernels, p->num_kernels, kernel);
  LIST(c, p->images, p->num_images, image);
  LIST(c, p->programs, p->num_programs, program);
}

void ap_fields_write(const ap_plan *plan, ap_text *bytes) {
  codec c = {.output = bytes, .plan = (ap_plan *)plan};
  whole_plan(&c, c.plan);
}

ap_status ap_fields_read(const char *bytes, size_t size, ap_plan *plan, ap_error *err) {
  codec c = {.next = bytes, .end = bytes + size, .plan = plan, .err = err};
  whole_plan(&c, plan);
  if (c.next != c.end)
    refuse(&c, "the length of the contents");
  return c.status;
}
