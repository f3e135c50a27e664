/* Tensor parallelism's collectives stand between a product and what needs it, so nothing else can
 * hide them. Cut along the rows, they hide behind that product: a piece is reduced while the next
 * is multiplied, or multiplied while the next is gathered.
 *
 * The cut goes through the first dim in which a rank has several rows, so that a piece is one run
 * of bytes and costs no copy. A split dim cannot be sliced, so it is first reshaped into two: the
 * parts, and the rows within one. */
#include <math.h>

#include "base/checked.h"
#include "ir/call.h"
#include "ir/rule.h"
#include "passes/pipeline/overlap.h"

enum { MAX_PIECES = 16, MAX_ESTIMATED_PIECES = 8, MAX_PRODUCTS = 8 };

/* The estimate is rough, so pieces must save this share of the time. */
static const double least_gain = 0.05;

typedef struct product {
  ap_op op;
  ap_trail trail; /* of the dim that is cut */
} product;

/* A collective, and the products that are cut with it. */
typedef struct cut {
  const ap_ordering *ordering;
  ap_op collective;
  bool gathers;
  int dim;
  int64_t parts, rows; /* of that dim where it is split finest, and in one part */
  int64_t num_pieces;
  int num_products;
  product products[MAX_PRODUCTS];
  double hidden_seconds; /* of other products that run during the collective as it is */
} cut;

typedef struct cutter {
  ap_ordering *ordering;
  const ap_operations *job;
  ap_map places; /* by op. One that is moved or made has the place of the op that it precedes. */
} cutter;

static ap_status set_place(cutter *c, MlirOperation op, int64_t place) {
  ap_program *program = c->ordering->program;
  int64_t *slot = ap_map_insert(&c->places, &program->arena, &op, sizeof op, sizeof place, NULL);
  if (!slot)
    return ap_out_of_memory(&program->error);
  *slot = place;
  return AP_OK;
}

static int64_t place_of(const cutter *c, MlirOperation op, int64_t otherwise) {
  const int64_t *place = ap_map_find(&c->places, &op, sizeof op);
  return place ? *place : otherwise;
}

/* A piece of an earlier cut has no place, and may be anywhere in the job. */
static int64_t place_of_user(const cutter *c, MlirOperation user) {
  ap_job_key job = ap_job_of(c->job->items[0]);
  bool is_piece = mlirOperationGetNumResults(user) > 0 && ap_is_in_job(user, &job);
  return place_of(c, user, is_piece ? -1 : c->job->count);
}

static bool has_equal_blocks(const ap_type *type) {
  for (int dim = 0; dim < type->rank; dim++)
    if (type->shape[dim] % ap_mesh_parts(type->layout.mesh, type->layout.dims[dim]) != 0)
      return false;
  return true;
}

/* The type of one of `num_pieces`; for 1, of the whole as it is sliced. */
static ap_type piece_type(const cut *k, const ap_type *whole, int dim, int64_t num_pieces) {
  ap_type piece = *whole;
  if (k->parts > 1) {
    for (int moved = piece.rank++; moved > dim; moved--) {
      piece.shape[moved] = whole->shape[moved - 1];
      piece.layout.dims[moved] = whole->layout.dims[moved - 1];
    }
    piece.shape[dim++] = k->parts;
  }
  piece.layout.dims[dim] = 0;
  piece.shape[dim] = k->rows / num_pieces;
  return piece;
}

/* Finding the products. */

/* Whether the rows in that dim pass through the op one by one, and are not its innermost dim. */
static bool follow_rows(const ap_op *op, int tensor, int dim, product *out_product) {
  ap_trail *trail = &out_product->trail;
  out_product->op = *op;
  bool passes = op->def->form == AP_FORM_CONTRACT && ap_follow_dim(op, tensor, dim, trail) &&
                trail->dims[op->num_operands] >= 0;
  for (int i = 0; passes && i <= op->num_operands; i++)
    passes = trail->dims[i] < op->tensors[i]->rank - 1 && op->tensors[i]->rank < AP_MAX_DIMS;
  return passes;
}

/* A reduction's operand must be a product, or a sum of products, that nothing else needs. */
static ap_status find_terms(const cutter *c, cut *k, MlirValue value, bool *out_found) {
  MlirOperation producer = ap_producer_of(value);
  ap_op op;
  *out_found = place_of(c, producer, -1) >= 0 && ap_only_user(value).ptr &&
               mlirTypeEqual(mlirValueGetType(value),
                             mlirValueGetType(mlirOperationGetOperand(k->collective.handle, 0)));
  if (!*out_found)
    return AP_OK;
  AP_TRY(ap_read_op(c->ordering->program, producer, &op));
  if (!op.def->adds) {
    *out_found = k->num_products < MAX_PRODUCTS &&
                 follow_rows(&op, op.num_operands, k->dim, &k->products[k->num_products]);
    k->num_products += *out_found;
    return AP_OK;
  }
  for (int i = 0; *out_found && i < op.num_operands; i++)
    AP_TRY(find_terms(c, k, mlirOperationGetOperand(producer, i), out_found));
  return AP_OK;
}

/* Whether the value is there before that place, or is a weight whose casts and views can be. */
static bool can_be_ready(const cutter *c, MlirValue value, int64_t place) {
  MlirOperation producer = ap_producer_of(value);
  return place_of(c, producer, -1) < place ||
         (ap_is_in(&c->ordering->weights, producer) && !ap_is_collective(c->ordering, producer) &&
          can_be_ready(c, mlirOperationGetOperand(producer, 0), place));
}

/* The use of `value` that comes next after that place, or null. */
static MlirOpOperand next_use(const cutter *c, MlirValue value, int64_t after, int64_t *out_place) {
  MlirOpOperand next = {0};
  *out_place = c->job->count;
  AP_FOR_EACH_USE (use, value) {
    int64_t place = place_of_user(c, mlirOpOperandGetOwner(use));
    if (place > after && place < *out_place) {
      next = use;
      *out_place = place;
    }
  }
  return next;
}

/* A gather's products are its first users, up to one that needs all of it. They go together. */
static ap_status find_users(const cutter *c, cut *k) {
  MlirValue gathered = mlirOperationGetResult(k->collective.handle, 0);
  for (int64_t place = INT64_MIN, first = 0; k->num_products < MAX_PRODUCTS; k->num_products++) {
    MlirOpOperand use = next_use(c, gathered, place, &place);
    if (!use.ptr || place < 0 || !ap_is_product(c->ordering, mlirOpOperandGetOwner(use)))
      break;
    ap_op op;
    int operand = (int)mlirOpOperandGetOperandNumber(use);
    AP_TRY(ap_read_op(c->ordering->program, mlirOpOperandGetOwner(use), &op));
    MlirValue other = mlirOperationGetOperand(op.handle, 1 - operand);
    first = k->num_products == 0 ? place : first;
    if (mlirValueEqual(other, gathered) || !can_be_ready(c, other, first) ||
        !follow_rows(&op, operand, k->dim, &k->products[k->num_products]))
      break;
  }
  return AP_OK;
}

/* Leaves `num_products` 0 if the collective cannot be cut. */
static ap_status find_cut(const cutter *c, MlirOperation handle, cut *k) {
  *k = (cut){0};
  AP_TRY(ap_read_op(c->ordering->program, handle, &k->collective));
  ap_step_kind kind = k->collective.def->step;
  k->gathers = kind == AP_STEP_ALL_GATHER;
  const ap_type *fine = k->collective.tensors[!k->gathers];
  if ((!k->gathers && kind != AP_STEP_ALL_REDUCE && kind != AP_STEP_REDUCE_SCATTER) ||
      !has_equal_blocks(fine) || ap_type_elements(fine) == 0)
    return AP_OK;
  while (k->dim < fine->rank && ap_type_block_extent(fine, k->dim) == 1)
    k->dim++;
  if (k->dim == fine->rank)
    return AP_OK;
  k->rows = ap_type_block_extent(fine, k->dim);
  k->parts = fine->shape[k->dim] / k->rows;
  if (k->gathers)
    return find_users(c, k);
  bool found;
  AP_TRY(find_terms(c, k, mlirOperationGetOperand(handle, 0), &found));
  if (!found)
    k->num_products = 0;
  return AP_OK;
}

/* Choosing how many pieces. */

static ap_status find_hidden_seconds(const cutter *c, cut *k) {
  int64_t end;
  next_use(c, mlirOperationGetResult(k->collective.handle, 0), INT64_MIN, &end);
  for (int64_t i = place_of(c, k->collective.handle, end); i < end; i++) {
    ap_op op;
    if (!ap_is_product(c->ordering, c->job->items[i]))
      continue;
    AP_TRY(ap_read_op(c->ordering->program, c->job->items[i], &op));
    k->hidden_seconds += ap_product_seconds(k->ordering, &op, 1);
  }
  return AP_OK;
}

/* Lowering gives a piece its place in the whole if it is one aligned run of bytes on every rank. */
static double copy_seconds(const cut *k, const ap_type *whole, int dim, int64_t num_pieces) {
  if (dim < 0 || num_pieces == 1)
    return 0;
  ap_type piece = piece_type(k, whole, dim, num_pieces);
  bool is_run = has_equal_blocks(whole) && ap_type_block_bytes(&piece) % AP_BUFFER_ALIGNMENT == 0;
  for (int outer = 0; outer < dim + (k->parts > 1); outer++)
    is_run &= ap_type_block_extent(&piece, outer) == 1;
  return is_run ? 0 : ap_copy_seconds(k->ordering, whole, num_pieces);
}

/* The copies that pieces cost, of the tensors that are sliced or joined. */
static double all_copy_seconds(const cut *k, int64_t num_pieces) {
  MlirValue middle = ap_tensor_value(&k->collective, k->gathers);
  int outer = !k->gathers, users = 0;
  double seconds = copy_seconds(k, k->collective.tensors[outer], k->dim, num_pieces);
  for (const product *p = k->products; p < k->products + k->num_products; p++)
    for (int i = 0; i < p->op.num_operands + k->gathers; i++)
      if (!mlirValueEqual(ap_tensor_value(&p->op, i), middle))
        seconds += copy_seconds(k, p->op.tensors[i], p->trail.dims[i], num_pieces);
  AP_FOR_EACH_USE (use, middle)
    users++;
  if (users > k->num_products)
    seconds += copy_seconds(k, k->collective.tensors[1 - outer], k->dim, num_pieces);
  return seconds;
}

/* Until both streams are done. The slower one works throughout, but for one piece of the other. */
static double total_seconds(const cut *k, int64_t num_pieces) {
  double moving = ap_collective_seconds(k->ordering, &k->collective, num_pieces);
  double computing = all_copy_seconds(k, num_pieces);
  for (int i = 0; i < k->num_products; i++)
    computing += ap_product_seconds(k->ordering, &k->products[i].op, num_pieces);
  return fmax(computing + k->hidden_seconds,
              fmax(moving, computing) + fmin(moving, computing) / (double)num_pieces);
}

/* An all-reduce's bytes are rounded, so not every even cut keeps their sum. */
static bool divides(const cut *k, int64_t num_pieces) {
  if (k->rows % num_pieces != 0)
    return false;
  const ap_type *const *whole = k->collective.tensors;
  ap_type from = piece_type(k, whole[0], k->dim, num_pieces);
  ap_type to = piece_type(k, whole[1], k->dim, num_pieces);
  return num_pieces * ap_received_bytes(&k->collective, &from, &to) ==
         ap_received_bytes(&k->collective, whole[0], whole[1]);
}

static int64_t count_pieces(const cut *k, int64_t wanted) {
  int64_t best = 1, most = wanted > 0 ? ap_min(wanted, MAX_PIECES) : MAX_ESTIMATED_PIECES;
  double to_beat = (1 - least_gain) * total_seconds(k, 1);
  for (int64_t count = 2; count <= most; count++)
    if (divides(k, count) && (wanted > 0 || total_seconds(k, count) < to_beat)) {
      best = count;
      to_beat = total_seconds(k, count);
    }
  return best;
}

/* Building them. */

/* Every layout follows from that of the op being cut, so the builder is given none to choose. */
static ap_builder builder_for(const cutter *c, MlirOperation op, MlirOperation before) {
  ap_builder b = ap_builder_at(c->ordering->program, op);
  b.before = before;
  b.mesh = NULL;
  return b;
}

static MlirValue laid_out(ap_builder *b, MlirValue value, const ap_type *like) {
  if (b->status == AP_OK)
    ap_builder_check(b, ap_set_layout(b->program, value, &like->layout));
  return value;
}

/* A dim of one part keeps its shape, but may name axes of size 1. */
static MlirValue reshaped(ap_builder *b, MlirValue value, const ap_type *like) {
  const ap_type *type = ap_type_of(b, value);
  if (!ap_type_same_shape(type, like))
    return laid_out(b, ap_build_reshape_like(b, value, like), like);
  return ap_layout_equal(&type->layout, &like->layout)
             ? value
             : ap_build_layout_op(b, "ap.relabel", value, &like->layout, NULL);
}

static MlirValue piece_of(ap_builder *b, const cut *k, MlirValue value, int dim, int64_t index) {
  if (dim < 0)
    return value;
  ap_type whole = piece_type(k, ap_type_of(b, value), dim, 1);
  ap_dims starts = {.count = whole.rank}, ends = starts;
  memcpy(ends.at, whole.shape, sizeof ends.at);
  dim += k->parts > 1;
  starts.at[dim] = index * (k->rows / k->num_pieces);
  ends.at[dim] = starts.at[dim] + k->rows / k->num_pieces;
  return laid_out(b, ap_build_slice(b, reshaped(b, value, &whole), starts, ends), &whole);
}

/* The product's letters, with one more for the parts of the dim that is cut. */
static MlirAttribute piece_spec(ap_builder *b, const cut *k, const product *p) {
  static const char *const endings[] = {",", "->", ""};
  ap_call_request whole = {0};
  ap_text piece = {0};
  p->op.def->call(&p->op, &whole);
  char letter = 'z';
  while (memchr(whole.letters, letter, sizeof whole.letters))
    letter = letter == 'a' ? 'Z' : (char)(letter - 1);
  for (int tensor = 0; tensor < AP_COUNT(endings); tensor++) {
    for (int dim = 0; whole.letters[tensor][dim]; dim++) {
      if (k->parts > 1 && dim == p->trail.dims[tensor])
        ap_text_append(&piece, &letter, 1);
      ap_text_append(&piece, &whole.letters[tensor][dim], 1);
    }
    ap_text_puts(&piece, endings[tensor]);
  }
  ap_builder_check(b, piece.failed ? ap_out_of_memory(&b->program->error) : AP_OK);
  MlirAttribute spec = ap_string_attr(b->program->context, piece.failed ? "" : piece.data);
  ap_text_release(&piece);
  return spec;
}

/* `gathered` is that piece of the collective's result, if the product reads it. */
static MlirValue product_piece(ap_builder *b, const cut *k, const product *p, int64_t index,
                               MlirValue gathered) {
  MlirValue operands[2];
  for (int i = 0; i < 2; i++) {
    MlirValue whole = mlirOperationGetOperand(p->op.handle, i);
    operands[i] = mlirValueEqual(whole, mlirOperationGetResult(k->collective.handle, 0))
                      ? gathered
                      : piece_of(b, k, whole, p->trail.dims[i], index);
  }
  MlirValue piece = AP_BUILD(b, "ap.contract", AP_OPERANDS(operands[0], operands[1]),
                             .like = &(ap_type){.dtype = ap_result_of(&p->op)->dtype},
                             .attrs = {{"spec", .raw = piece_spec(b, k, p)}});
  ap_type like = piece_type(k, ap_result_of(&p->op), p->trail.dims[2], k->num_pieces);
  return laid_out(b, piece, &like);
}

static MlirValue collective_piece(ap_builder *b, const cut *k, MlirValue operand) {
  ap_type like = piece_type(k, ap_result_of(&k->collective), k->dim, k->num_pieces);
  return ap_build_layout_op(b, k->collective.def->name, operand, &like.layout, NULL);
}

/* Puts the pieces together, in place of the op's result. */
static ap_status replace(cutter *c, const cut *k, const ap_op *op, int dim, const MlirValue *pieces,
                         MlirOperation before) {
  ap_builder b = builder_for(c, op->handle, before);
  ap_type whole = piece_type(k, ap_result_of(op), dim, 1);
  MlirValue joined = ap_build_concat(&b, (int)k->num_pieces, pieces, dim + (k->parts > 1));
  joined = reshaped(&b, laid_out(&b, joined, &whole), ap_result_of(op));
  AP_TRY(b.status);
  mlirValueReplaceAllUsesOfWith(mlirOperationGetResult(op->handle, 0), joined);
  c->ordering->has_dead_ops = true;
  return set_place(c, ap_producer_of(joined), place_of(c, before, 0));
}

static MlirValue sum_piece(ap_builder *b, const cut *k, MlirValue sum, int64_t index) {
  MlirOperation op = ap_producer_of(sum);
  for (const product *p = k->products; p < k->products + k->num_products; p++)
    if (mlirOperationEqual(p->op.handle, op)) {
      b->location = mlirOperationGetLocation(op);
      b->origin = ap_origin_of(op);
      return product_piece(b, k, p, index, (MlirValue){0});
    }
  MlirValue first = sum_piece(b, k, mlirOperationGetOperand(op, 0), index);
  MlirValue second = sum_piece(b, k, mlirOperationGetOperand(op, 1), index);
  return laid_out(b, AP_ADD(b, first, second), ap_type_of(b, first));
}

static ap_status cut_reduction(cutter *c, const cut *k) {
  MlirOperation handle = k->collective.handle;
  MlirValue reduced[MAX_PIECES];
  for (int64_t i = 0; i < k->num_pieces; i++) {
    ap_builder b = builder_for(c, handle, handle), terms = b;
    MlirValue sum = sum_piece(&terms, k, mlirOperationGetOperand(handle, 0), i);
    AP_TRY(terms.status);
    reduced[i] = collective_piece(&b, k, sum);
    AP_TRY(b.status);
  }
  return replace(c, k, &k->collective, k->dim, reduced, handle);
}

static ap_status make_ready(cutter *c, MlirValue value, MlirOperation before) {
  MlirOperation producer = ap_producer_of(value);
  if (place_of(c, producer, -1) < place_of(c, before, 0))
    return AP_OK;
  AP_TRY(make_ready(c, mlirOperationGetOperand(producer, 0), before));
  mlirOperationMoveBefore(producer, before);
  return set_place(c, producer, place_of(c, before, 0) - 1);
}

static ap_status cut_gather(cutter *c, const cut *k) {
  MlirOperation handle = k->collective.handle, first = k->products[0].op.handle;
  MlirValue gathered[MAX_PIECES], results[MAX_PRODUCTS][MAX_PIECES];
  ap_builder b = builder_for(c, handle, handle);
  for (int64_t i = 0; i < k->num_pieces; i++)
    gathered[i] =
        collective_piece(&b, k, piece_of(&b, k, mlirOperationGetOperand(handle, 0), k->dim, i));
  AP_TRY(b.status);
  for (int j = 0; j < k->num_products; j++)
    for (int operand = 0; operand < 2; operand++)
      AP_TRY(make_ready(c, mlirOperationGetOperand(k->products[j].op.handle, operand), first));
  for (int64_t i = 0; i < k->num_pieces; i++)
    for (int j = 0; j < k->num_products; j++) {
      b = builder_for(c, k->products[j].op.handle, first);
      results[j][i] = product_piece(&b, k, &k->products[j], i, gathered[i]);
      AP_TRY(b.status);
    }
  for (int j = 0; j < k->num_products; j++)
    AP_TRY(replace(c, k, &k->products[j].op, k->products[j].trail.dims[2], results[j], first));
  return replace(c, k, &k->collective, k->dim, gathered, first);
}

ap_status ap_cut_into_pieces(ap_ordering *o, const ap_operations *job) {
  cutter c = {.ordering = o, .job = job};
  for (int64_t i = 0; i < job->count; i++) {
    if (!ap_moves_activations(o, job->items[i]))
      continue;
    if (c.places.count == 0)
      for (int64_t j = 0; j < job->count; j++)
        AP_TRY(set_place(&c, job->items[j], j));
    cut k;
    AP_TRY(find_cut(&c, job->items[i], &k));
    if (k.num_products == 0)
      continue;
    k.ordering = o;
    AP_TRY(find_hidden_seconds(&c, &k));
    k.num_pieces = count_pieces(&k, o->num_pieces);
    if (k.num_pieces > 1)
      AP_TRY((k.gathers ? cut_gather : cut_reduction)(&c, &k));
  }
  return AP_OK;
}
