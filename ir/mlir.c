#include "ir/mlir.h"

MlirStringRef ap_string_of(MlirAttribute attribute) {
  if (!attribute.ptr || !mlirAttributeIsAString(attribute))
    return ap_ref("");
  /* MLIR gives an empty string no address, which the functions of string.h forbid. */
  MlirStringRef string = mlirStringAttrGetValue(attribute);
  return string.length > 0 ? string : ap_ref("");
}

bool ap_read_integer(MlirAttribute attribute, int64_t *out_number) {
  if (!mlirAttributeIsAInteger(attribute) || mlirAttributeIsABool(attribute))
    return false;
  MlirType type = mlirAttributeGetType(attribute);
  if (mlirTypeIsAInteger(type) &&
      (!mlirIntegerTypeIsSignless(type) || mlirIntegerTypeGetWidth(type) > 64))
    return false;
  *out_number = mlirIntegerAttrGetValueInt(attribute);
  return true;
}

int64_t ap_count_of(MlirAttribute attribute) {
  if (!attribute.ptr || !mlirAttributeIsAInteger(attribute) ||
      !mlirTypeEqual(mlirAttributeGetType(attribute),
                     mlirIntegerTypeGet(mlirAttributeGetContext(attribute), 64)))
    return -1;
  int64_t count = mlirIntegerAttrGetValueInt(attribute);
  return count >= 0 && count <= INT32_MAX ? count : -1;
}

bool ap_is_set(MlirAttribute attribute) {
  return attribute.ptr && (mlirAttributeIsAUnit(attribute) ||
                           (mlirAttributeIsABool(attribute) && mlirBoolAttrGetValue(attribute)));
}

MlirAttribute ap_string_attr(MlirContext context, const char *string) {
  return mlirStringAttrGet(context, ap_ref(string));
}

MlirAttribute ap_int_attr(MlirContext context, int64_t number) {
  return mlirIntegerAttrGet(mlirIntegerTypeGet(context, 64), number);
}

MlirAttribute ap_real_attr(MlirContext context, double number) {
  return mlirFloatAttrDoubleGet(context, mlirF64TypeGet(context), number);
}

MlirNamedAttribute ap_named(MlirContext context, const char *name, MlirAttribute value) {
  return mlirNamedAttributeGet(mlirIdentifierGet(context, ap_ref(name)), value);
}

ap_status ap_list_operations(MlirBlock block, ap_arena *arena, ap_error *err,
                             ap_operations *out_operations) {
  *out_operations = (ap_operations){0};
  AP_FOR_EACH_OP (op, block)
    AP_TRY_PUSH(arena, out_operations, err, op);
  return AP_OK;
}

static const char cause_mark[] = "because ";

MlirLocation ap_location_with_cause(MlirLocation location, const char *cause) {
  if (ap_location_cause(location).length > 0)
    location = mlirLocationNameGetChildLoc(location);
  ap_text name = {0};
  ap_text_printf(&name, "%s%s", cause_mark, cause);
  if (!name.failed)
    location = mlirLocationNameGet(mlirLocationGetContext(location), ap_ref(name.data), location);
  ap_text_release(&name);
  return location;
}

MlirStringRef ap_location_cause(MlirLocation location) {
  size_t skipped = strlen(cause_mark);
  if (!mlirLocationIsAName(location))
    return ap_ref("");
  MlirStringRef name = mlirIdentifierStr(mlirLocationNameGetName(location));
  if (name.length < skipped || memcmp(name.data, cause_mark, skipped) != 0)
    return ap_ref("");
  return mlirStringRefCreate(name.data + skipped, name.length - skipped);
}

void ap_location_print(ap_text *text, MlirLocation location) {
  while (mlirLocationIsAName(location) || mlirLocationIsACallSite(location))
    location = mlirLocationIsAName(location) ? mlirLocationNameGetChildLoc(location)
                                             : mlirLocationCallSiteGetCallee(location);
  if (!mlirLocationIsAFileLineColRange(location))
    return;
  MlirStringRef file = mlirIdentifierStr(mlirLocationFileLineColRangeGetFilename(location));
  ap_text_append(text, file.data, file.length);
  int line = mlirLocationFileLineColRangeGetStartLine(location);
  if (line > 0)
    ap_text_printf(text, ":%d:%d", line, mlirLocationFileLineColRangeGetStartColumn(location));
}

void ap_append_ref(MlirStringRef ref, void *text) { ap_text_append(text, ref.data, ref.length); }
