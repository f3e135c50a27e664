/* Splits each reshard into the cheapest single steps.
 *
 * A chain or tree of reshards is one value in several layouts: a family. Only the layouts that
 * something else uses are made, each from the cheapest member that exists by then. */
#include <math.h>

#include "passes/reshard/reshards.h"

/* Bounds the search for a source; later members are simply not offered. */
enum { MAX_MEMBERS = 16 };

typedef struct family {
  MlirOperation first;       /* a reshard of the original */
  AP_VEC(MlirValue) members; /* the original first */
  ap_operations needed;      /* the reshards whose results are used, in order */
  int64_t next;              /* in `needed` */
} family;

typedef struct source {
  MlirValue value;
  ap_route route;
} source;

static bool is_needed(ap_program *program, MlirOperation reshard) {
  AP_FOR_EACH_USE (use, mlirOperationGetResult(reshard, 0)) {
    MlirOperation user = mlirOpOperandGetOwner(use);
    if (!ap_is_laid_out_reshard(program, user) || !ap_may_look_through(user, reshard))
      return true;
  }
  return false;
}

/* Maps the reshard's result to the family of its operand. */
static ap_status join_family(ap_program *program, ap_map *families, MlirOperation reshard,
                             family **out_family) {
  family **slots[2];
  for (int i = 0; i < 2; i++) {
    ap_reshard_key key = ap_reshard_key_of(
        i == 0 ? mlirOperationGetOperand(reshard, 0) : mlirOperationGetResult(reshard, 0), reshard);
    slots[i] = ap_map_insert(families, &program->arena, &key, sizeof key, sizeof(family *), NULL);
    if (!slots[i])
      return ap_out_of_memory(&program->error);
  }
  if (!*slots[0]) {
    AP_TRY_NEW(&program->arena, *slots[0], 1, &program->error);
    (*slots[0])->first = reshard;
  }
  *out_family = *slots[1] = *slots[0];
  return AP_OK;
}

static ap_status cheapest_source(ap_program *program, const family *f, MlirOperation place,
                                 const ap_layout *to, source *out_source) {
  *out_source = (source){.route.bytes = INFINITY};
  for (int64_t i = 0; i < f->members.count; i++) {
    source candidate = {.value = f->members.items[i]};
    const ap_type *type;
    if (i > 0 && !ap_block_encloses(mlirOperationGetBlock(ap_producer_of(candidate.value)), place))
      continue;
    AP_TRY(ap_value_type(program, candidate.value, &type));
    ap_find_route(program, type, to, &candidate.route);
    if (i == 0 || candidate.route.bytes < out_source->route.bytes ||
        (candidate.route.bytes == out_source->route.bytes &&
         candidate.route.num_steps < out_source->route.num_steps))
      *out_source = candidate;
  }
  return AP_OK;
}

/* Builds the route before `place`, for the sake of `reshard`. */
static ap_status make(ap_program *program, family *f, MlirOperation reshard, MlirOperation place,
                      const source *from, MlirValue *out_value) {
  MlirValue stops[AP_MAX_ROUTE_STEPS];
  AP_TRY(ap_build_route(program, reshard, from->value, &from->route, false, stops));
  *out_value = from->value;
  for (int i = 0; i < from->route.num_steps; i++) {
    *out_value = stops[i];
    mlirOperationMoveBefore(ap_producer_of(stops[i]), place);
    if (f->members.count < MAX_MEMBERS)
      AP_TRY_PUSH(&program->arena, &f->members, &program->error, stops[i]);
  }
  return AP_OK;
}

/* If a layout that is needed later anyway has this one inside it, it is cheaper to make that first.
 */
static ap_status hoist_larger(ap_program *program, family *f, MlirOperation reshard,
                              const ap_type *wanted, source *direct) {
  for (int64_t i = f->next; i < f->needed.count && i < f->next + MAX_MEMBERS; i++) {
    MlirOperation later = f->needed.items[i];
    const ap_type *larger;
    source first;
    AP_TRY(ap_value_type(program, mlirOperationGetResult(later, 0), &larger));
    if (direct->route.bytes == 0 ||
        !mlirBlockEqual(mlirOperationGetBlock(later), mlirOperationGetBlock(reshard)) ||
        ap_route_bytes(program, wanted, &larger->layout, &wanted->layout) > 0)
      continue;
    AP_TRY(cheapest_source(program, f, reshard, &larger->layout, &first));
    if (first.route.bytes >=
        direct->route.bytes + ap_route_bytes(program, wanted, &wanted->layout, &larger->layout))
      continue;
    AP_TRY(make(program, f, later, reshard, &first, &direct->value));
    ap_find_route(program, larger, &wanted->layout, &direct->route);
  }
  return AP_OK;
}

static ap_status decompose(ap_program *program, family *f, MlirOperation reshard) {
  MlirValue result = mlirOperationGetResult(reshard, 0), made;
  const ap_type *wanted;
  source from;
  f->next++;
  AP_TRY(ap_value_type(program, result, &wanted));
  AP_TRY(cheapest_source(program, f, reshard, &wanted->layout, &from));
  AP_TRY(hoist_larger(program, f, reshard, wanted, &from));
  AP_TRY(make(program, f, reshard, reshard, &from, &made));
  mlirValueReplaceAllUsesOfWith(result, made);
  return AP_OK;
}

AP_DEFINE_PASS(ap_decompose_reshard) {
  (void)options;
  ap_operations reshards = {0};
  ap_map families = {0};
  family **family_of;
  ap_erase_unused(program, function, true);
  AP_TRY(ap_list_reshards(program, function, &reshards));
  AP_TRY_NEW(&program->arena, family_of, reshards.count, &program->error);
  for (int64_t i = 0; i < reshards.count; i++) {
    family *f;
    if (!ap_is_laid_out_reshard(program, reshards.items[i]))
      continue;
    AP_TRY(join_family(program, &families, reshards.items[i], &f));
    if (!is_needed(program, reshards.items[i]))
      continue;
    family_of[i] = f;
    AP_TRY_PUSH(&program->arena, &f->needed, &program->error, reshards.items[i]);
  }

  for (int64_t i = 0; i < reshards.count; i++) {
    family *f = family_of[i];
    if (!f)
      continue;
    /* Read only now: the original may be another family's reshard, and have been replaced. */
    if (f->next == 0)
      AP_TRY_PUSH(&program->arena, &f->members, &program->error,
                  mlirOperationGetOperand(f->first, 0));
    AP_TRY(decompose(program, f, reshards.items[i]));
  }
  ap_erase_unused(program, function, true);
  return AP_OK;
}
