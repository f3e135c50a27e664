/* Shorthands for the MLIR C API. */
#ifndef AP_IR_MLIR_H
#define AP_IR_MLIR_H

#include <mlir-c/BuiltinAttributes.h>
#include <mlir-c/BuiltinTypes.h>
#include <mlir-c/IR.h>
#include <string.h>

#include "base/text.h"

/* For "%.*s". */
#define AP_REF_ARGS(ref) (int)(ref).length, (ref).data

#define AP_FOR_EACH_OP(op, block)                                                                  \
  for (MlirOperation op = mlirBlockGetFirstOperation(block); (op).ptr;                             \
       (op) = mlirOperationGetNextInBlock(op))

#define AP_FOR_EACH_USE(use, value)                                                                \
  for (MlirOpOperand use = mlirValueGetFirstUse(value); (use).ptr;                                 \
       (use) = mlirOpOperandGetNextUse(use))

/* The blocks of all the regions of `op`. */
#define AP_FOR_EACH_BLOCK(block, op)                                                               \
  for (intptr_t block##_region = 0; block##_region < mlirOperationGetNumRegions(op);               \
       block##_region++)                                                                           \
    for (MlirBlock block = mlirRegionGetFirstBlock(mlirOperationGetRegion((op), block##_region));  \
         (block).ptr; (block) = mlirBlockGetNextInRegion(block))

static inline MlirStringRef ap_ref(const char *string) {
  return mlirStringRefCreate(string, strlen(string));
}

static inline bool ap_ref_is(MlirStringRef ref, const char *string) {
  return strlen(string) == ref.length && memcmp(ref.data, string, strlen(string)) == 0;
}

static inline MlirStringRef ap_name_of(MlirOperation op) {
  return mlirIdentifierStr(mlirOperationGetName(op));
}

static inline bool ap_is(MlirOperation op, const char *name) {
  return op.ptr && ap_ref_is(ap_name_of(op), name);
}

static inline bool ap_is_module(MlirOperation op) { return ap_is(op, "builtin.module"); }

/* Null if absent. */
static inline MlirAttribute ap_get(MlirOperation op, const char *name) {
  return mlirOperationGetAttributeByName(op, ap_ref(name));
}

static inline void ap_set(MlirOperation op, const char *name, MlirAttribute value) {
  mlirOperationSetAttributeByName(op, ap_ref(name), value);
}

static inline MlirBlock ap_body_of(MlirOperation op) {
  return mlirRegionGetFirstBlock(mlirOperationGetRegion(op, 0));
}

/* Null for a block argument. */
static inline MlirOperation ap_producer_of(MlirValue value) {
  return mlirValueIsAOpResult(value) ? mlirOpResultGetOwner(value) : (MlirOperation){0};
}

static inline bool ap_is_used(MlirValue value) { return mlirValueGetFirstUse(value).ptr; }

/* Null unless the value has exactly one use. */
static inline MlirOperation ap_only_user(MlirValue value) {
  MlirOpOperand use = mlirValueGetFirstUse(value);
  return use.ptr && !mlirOpOperandGetNextUse(use).ptr ? mlirOpOperandGetOwner(use)
                                                      : (MlirOperation){0};
}

/* Empty for an attribute that is absent or not a string. */
MlirStringRef ap_string_of(MlirAttribute attribute);
/* False unless it is a signless integer of at most 64 bits, and no bool. */
bool ap_read_integer(MlirAttribute attribute, int64_t *out_number);
/* -1 for an attribute that is absent, or is not an i64 from 0 to 2^31. */
int64_t ap_count_of(MlirAttribute attribute);
/* Whether it is a unit attribute or `true`. */
bool ap_is_set(MlirAttribute attribute);

MlirAttribute ap_string_attr(MlirContext context, const char *string);
MlirAttribute ap_int_attr(MlirContext context, int64_t number);
MlirAttribute ap_real_attr(MlirContext context, double number);
MlirNamedAttribute ap_named(MlirContext context, const char *name, MlirAttribute value);

/* The operations of a block as they are now, so that a pass can change the block as it goes. */
typedef AP_VEC(MlirOperation) ap_operations;
AP_NODISCARD ap_status ap_list_operations(MlirBlock block, ap_arena *arena, ap_error *err,
                                          ap_operations *out_operations);

/* A location may carry the reason why its op exists. Printed IR leaves it out. */
MlirLocation ap_location_with_cause(MlirLocation location, const char *cause);
/* Empty if there is none. */
MlirStringRef ap_location_cause(MlirLocation location);
/* Appends "file:line:column", or nothing if the location has none. */
void ap_location_print(ap_text *text, MlirLocation location);

/* An MlirStringCallback that appends to an ap_text. */
void ap_append_ref(MlirStringRef ref, void *text);

#endif
