#include "ir/origin.h"

#include <ctype.h>

#include "dialects/access.h"

static const char *const role_names[AP_NUM_ROLES] = {"prologue", "forward", "backward",
                                                     "weight_grad", "optimizer"};
static const char *const part_names[AP_ORIGIN_PARTS] = {"ap.role", "ap.chunk", "ap.scope",
                                                        "ap.segment", "ap.micro"};

typedef union parts {
  ap_origin origin;
  MlirAttribute at[AP_ORIGIN_PARTS];
} parts;

_Static_assert(sizeof(ap_origin) == sizeof(MlirAttribute[AP_ORIGIN_PARTS]),
               "one name for each part");

ap_origin ap_origin_of(MlirOperation op) {
  parts found = {0};
  MlirAttribute all = ap_bridge_attributes(op);
  for (intptr_t i = mlirDictionaryAttrGetNumElements(all) - 1; i >= 0; i--) {
    MlirNamedAttribute attribute = mlirDictionaryAttrGetElement(all, i);
    MlirStringRef name = mlirIdentifierStr(attribute.name);
#pragma GCC unroll 8
    for (int part = 0; part < AP_ORIGIN_PARTS; part++)
      if (ap_ref_is(name, part_names[part]))
        found.at[part] = attribute.attribute;
  }
  return found.origin;
}

void ap_set_origin(MlirOperation op, const ap_origin *origin) {
  parts given = {*origin};
  for (int part = 0; part < AP_ORIGIN_PARTS; part++)
    if (given.at[part].ptr)
      ap_set(op, part_names[part], given.at[part]);
    else
      mlirOperationRemoveAttributeByName(op, ap_ref(part_names[part]));
}

int ap_origin_attributes(MlirContext context, const ap_origin *origin,
                         MlirNamedAttribute *out_attributes) {
  parts given = {*origin};
  int count = 0;
  for (int part = 0; part < AP_ORIGIN_PARTS; part++)
    if (given.at[part].ptr)
      out_attributes[count++] = ap_named(context, part_names[part], given.at[part]);
  return count;
}

static ap_role role_named(MlirAttribute attribute) {
  if (!attribute.ptr)
    return AP_ROLE_FORWARD;
  MlirStringRef name = ap_string_of(attribute);
#pragma GCC unroll 8
  for (int role = 0; role < AP_NUM_ROLES; role++)
    if (ap_ref_is(name, role_names[role]))
      return (ap_role)role;
  return AP_NUM_ROLES;
}

ap_status ap_check_origin(MlirOperation op, ap_error *err) {
  ap_origin origin = ap_origin_of(op);
  if (role_named(origin.role) == AP_NUM_ROLES)
    return ap_fail(err, AP_INVALID,
                   "needs an ap.role of prologue, forward, backward, weight_grad or optimizer");
  if (origin.scope.ptr && !mlirAttributeIsAString(origin.scope))
    return ap_fail(err, AP_INVALID, "needs text for ap.scope");
  if ((origin.chunk.ptr && ap_count_of(origin.chunk) < 0) ||
      (origin.micro.ptr && ap_count_of(origin.micro) < 0))
    return ap_fail(err, AP_INVALID, "needs an i64, 0 or more, for ap.chunk and ap.micro");
  return AP_OK;
}

ap_role ap_role_of(MlirOperation op) { return role_named(ap_get(op, part_names[0])); }

MlirAttribute ap_role_attr(MlirContext context, ap_role role) {
  return ap_string_attr(context, role_names[role]);
}

void ap_set_role(MlirOperation op, ap_role role) {
  ap_set(op, part_names[0], ap_role_attr(mlirOperationGetContext(op), role));
}

MlirStringRef ap_layer_of(MlirOperation op) {
  MlirStringRef scope = ap_string_of(ap_get(op, "ap.scope"));
  for (size_t end = 1; end < scope.length; end++)
    if (scope.data[end] == '.' && isdigit((unsigned char)scope.data[end - 1]))
      return mlirStringRefCreate(scope.data, end);
  return scope;
}

ap_job_key ap_job_of(MlirOperation op) {
  ap_origin origin = ap_origin_of(op);
  /* The list only names the gradients, which may be finished as late as that. */
  ap_role role = ap_is(op, "ap.param_grad") ? AP_ROLE_OPTIMIZER : role_named(origin.role);
  if (ap_runs_once(role))
    return (ap_job_key){.role = role, .micro = -1};
  return (ap_job_key){role, origin.chunk.ptr ? ap_count_of(origin.chunk) : 0,
                      ap_count_of(origin.micro), ap_get(op, AP_INBOUND).ptr != NULL};
}

bool ap_is_in_job(MlirOperation op, const ap_job_key *job) {
  ap_job_key own = ap_job_of(op);
  return ap_compare_jobs(&own, job) == 0;
}

int ap_compare_jobs(const ap_job_key *a, const ap_job_key *b) {
  int64_t difference = a->role != b->role     ? a->role - b->role
                       : a->chunk != b->chunk ? (a->role == AP_ROLE_FORWARD ? a->chunk - b->chunk
                                                                            : b->chunk - a->chunk)
                       : a->micro != b->micro ? a->micro - b->micro
                                              : b->is_inbound - a->is_inbound;
  return (difference > 0) - (difference < 0);
}
