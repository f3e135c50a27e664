/* Recomputation. The backward pass of a segment keeps none of its activations: it first runs again
 * the forward ops that it needs, from the segment's inputs. Copies keep their attributes, so
 * dropout draws the same mask. */
#include <fnmatch.h>

#include "passes/passes.h"

typedef struct segment {
  ap_operations ops;
  MlirOperation first_user; /* in the backward pass */
} segment;

typedef struct member {
  segment *segment;
  bool is_needed;
  bool keeps[AP_MAX_RESULTS];
  MlirOperation copy;
} member;

typedef struct recomputing {
  ap_program *program;
  const ap_option_values *options;
  bool *matched;
  ap_map names;    /* by scope: its segment's name, or null */
  ap_map segments; /* by name and chunk */
  ap_map members;  /* by forward op */
  AP_VEC(segment *) list;
} recomputing;

/* The shortest dotted prefix of the scope that some glob matches. */
static ap_status match_scope(recomputing *r, MlirStringRef scope, MlirAttribute *out_name) {
  char *prefix = ap_arena_string(&r->program->arena, scope.data, scope.length);
  if (!prefix)
    return ap_out_of_memory(&r->program->error);
  for (size_t end = 1; end <= scope.length; end++) {
    if (end < scope.length && prefix[end] != '.')
      continue;
    prefix[end] = '\0';
    for (int64_t i = 0; i < r->options->recompute.count; i++)
      if (fnmatch(r->options->recompute.items[i], prefix, 0) == 0) {
        r->matched[i] = true;
        *out_name = out_name->ptr ? *out_name : ap_string_attr(r->program->context, prefix);
      }
    prefix[end] = end < scope.length ? '.' : '\0';
  }
  return AP_OK;
}

static ap_status segment_name(recomputing *r, MlirAttribute scope, MlirAttribute *out_name) {
  bool added;
  MlirAttribute *name =
      ap_map_insert(&r->names, &r->program->arena, &scope, sizeof scope, sizeof *name, &added);
  if (!name)
    return ap_out_of_memory(&r->program->error);
  if (added)
    AP_TRY(match_scope(r, ap_string_of(scope), name));
  *out_name = *name;
  return AP_OK;
}

static member *member_making(const recomputing *r, MlirValue value) {
  MlirOperation producer = ap_producer_of(value);
  return ap_map_find(&r->members, &producer, sizeof producer);
}

/* A view or cast of a weight is no activation. */
static ap_status is_weight(recomputing *r, MlirOperation handle, bool *out_is_weight) {
  ap_op op;
  for (*out_is_weight = true; handle.ptr && *out_is_weight;
       handle = ap_producer_of(mlirOperationGetOperand(handle, 0))) {
    AP_TRY(ap_read_op(r->program, handle, &op));
    *out_is_weight = ap_only_moves_or_casts(&op);
    if (!*out_is_weight)
      break;
  }
  return AP_OK;
}

static ap_status sort_into_segment(recomputing *r, MlirOperation op) {
  ap_program *program = r->program;
  ap_origin origin = ap_origin_of(op);
  bool skipped;
  AP_TRY(segment_name(r, origin.scope, &origin.segment));
  if (!origin.segment.ptr)
    return AP_OK;
  if (ap_role_of(op) == AP_ROLE_BACKWARD)
    ap_set_origin(op, &origin);
  AP_TRY(is_weight(r, op, &skipped));
  if (ap_role_of(op) != AP_ROLE_FORWARD || skipped)
    return AP_OK;

  MlirAttribute key[] = {origin.segment, origin.chunk};
  bool added;
  segment *own = ap_map_insert(&r->segments, &program->arena, key, sizeof key, sizeof *own, &added);
  member *entry = ap_map_insert(&r->members, &program->arena, &op, sizeof op, sizeof *entry, NULL);
  if (!own || !entry)
    return ap_out_of_memory(&program->error);
  entry->segment = own;
  if (added)
    AP_TRY_PUSH(&program->arena, &r->list, &program->error, own);
  AP_TRY_PUSH(&program->arena, &own->ops, &program->error, op);
  return AP_OK;
}

/* What a later segment starts from is kept for that one anyway. */
static bool is_kept(const recomputing *r, MlirValue value, const segment *own) {
  AP_FOR_EACH_USE (use, value) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    const member *other = ap_map_find(&r->members, &user, sizeof user);
    if (ap_role_of(user) == AP_ROLE_FORWARD && (!other || other->segment != own))
      return true;
  }
  return false;
}

/* Once for each value, since one that every layer reads has as many uses. */
static void find_kept(const recomputing *r, const segment *own) {
  for (int64_t i = 0; i < own->ops.count; i++) {
    MlirOperation op = own->ops.items[i];
    member *entry = ap_map_find(&r->members, &op, sizeof op);
    for (intptr_t j = 0; j < mlirOperationGetNumResults(op); j++)
      entry->keeps[j] = is_kept(r, mlirOperationGetResult(op, j), own);
  }
}

/* NULL if the value is kept. */
static member *to_recompute(const recomputing *r, MlirValue value) {
  member *maker = member_making(r, value);
  return maker && !maker->keeps[mlirOpResultGetResultNumber(value)] ? maker : NULL;
}

static void use_copies(const recomputing *r, MlirOperation user) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    MlirValue value = mlirOperationGetOperand(user, i);
    const member *maker = to_recompute(r, value);
    if (maker && maker->copy.ptr)
      mlirOperationSetOperand(
          user, i, mlirOperationGetResult(maker->copy, mlirOpResultGetResultNumber(value)));
  }
}

static void need_operands(const recomputing *r, MlirOperation user) {
  for (intptr_t i = 0; i < mlirOperationGetNumOperands(user); i++) {
    member *maker = to_recompute(r, mlirOperationGetOperand(user, i));
    if (!maker)
      continue;
    maker->is_needed = true;
    if (!maker->segment->first_user.ptr)
      maker->segment->first_user = user;
  }
}

static ap_status copy_segment(recomputing *r, const segment *own) {
  for (int64_t i = own->ops.count - 1; i >= 0; i--) {
    const member *entry = ap_map_find(&r->members, &own->ops.items[i], sizeof(MlirOperation));
    if (entry->is_needed)
      need_operands(r, own->ops.items[i]);
  }
  ap_builder b = ap_builder_at(r->program, own->first_user);
  for (int64_t i = 0; i < own->ops.count; i++) {
    member *entry = ap_map_find(&r->members, &own->ops.items[i], sizeof(MlirOperation));
    if (!entry->is_needed)
      continue;
    ap_builder_inherit(&b, own->ops.items[i], AP_ROLE_BACKWARD);
    AP_TRY(segment_name(r, b.origin.scope, &b.origin.segment));
    entry->copy = ap_build_copy(&b, own->ops.items[i]);
    use_copies(r, entry->copy);
  }
  return b.status;
}

/* A prefix with fewer parts than the glob is not suggested, since it would merge segments. */
static ap_status refuse_unmatched(ap_program *program, const ap_operations *ops, const char *glob) {
  ap_nearest nearest = {.wanted = glob, .is_glob = true};
  ap_map seen = {0};
  int64_t glob_dots = 0;
  for (const char *c = glob; *c; c++)
    glob_dots += *c == '.';
  for (int64_t i = 0; i < ops->count; i++) {
    MlirStringRef scope = ap_string_of(ap_get(ops->items[i], "ap.scope"));
    int64_t dots = 0;
    for (size_t end = 1; end <= scope.length; end++) {
      bool is_new = false;
      if (end == scope.length || (scope.data[end] == '.' && ++dots > glob_dots))
        ap_map_insert(&seen, &program->arena, scope.data, end, 0, &is_new);
      const char *prefix = is_new ? ap_arena_string(&program->arena, scope.data, end) : NULL;
      if (prefix)
        ap_nearest_offer(&nearest, prefix);
    }
  }
  ap_error_set(&program->error, "--recompute '%.200s' matches no ap.scope", glob);
  ap_nearest_suggest(&nearest, &program->error);
  return AP_INVALID;
}

AP_DEFINE_PASS(ap_recompute) {
  recomputing r = {.program = program, .options = &options->values};
  ap_operations ops;
  ap_erase_unused(program, function, false);
  AP_TRY_NEW(&program->arena, r.matched, r.options->recompute.count, &program->error);
  AP_TRY(ap_list_operations(ap_body_of(function), &program->arena, &program->error, &ops));
  for (int64_t i = 0; i < ops.count; i++)
    AP_TRY(sort_into_segment(&r, ops.items[i]));
  for (int64_t i = 0; i < r.options->recompute.count; i++)
    if (!r.matched[i])
      return refuse_unmatched(program, &ops, r.options->recompute.items[i]);

  for (int64_t i = 0; i < r.list.count; i++)
    find_kept(&r, r.list.items[i]);
  for (int64_t i = 0; i < ops.count; i++)
    if (ap_role_of(ops.items[i]) == AP_ROLE_BACKWARD)
      need_operands(&r, ops.items[i]);
  for (int64_t i = 0; i < r.list.count; i++)
    if (r.list.items[i]->first_user.ptr)
      AP_TRY(copy_segment(&r, r.list.items[i]));
  for (int64_t i = 0; i < ops.count; i++)
    if (ap_role_of(ops.items[i]) == AP_ROLE_BACKWARD)
      use_copies(&r, ops.items[i]);
  return AP_OK;
}
