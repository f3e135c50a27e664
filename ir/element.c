#include "ir/element.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "base/checked.h"
#include "base/hash.h"

void ap_element_start(ap_element *element, ap_arena *arena) {
  *element = (ap_element){.arena = arena};
  ap_element_integer(element, AP_I64, 0);
}

/* Equal nodes are one node. */
int ap_element_node(ap_element *element, ap_node node) {
  if (element->failed)
    return 0;
  node.varying |= node.kind == AP_NODE_COLUMN;
  if (node.kind == AP_NODE_LOAD)
    node.varying = node.access.stride != 0 || element->nodes.items[node.access.base].varying;
  for (int i = 0; i < node.num_args; i++)
    node.varying |= element->nodes.items[node.args[i]].varying;

  ap_digest text = node.formula ? ap_digest_of(node.formula, strlen(node.formula)) : (ap_digest){0};
  int64_t key[] = {node.kind,         node.dtype,         node.varying ? element->pass : -1,
                   (int64_t)text.low, (int64_t)text.high, node.args[0],
                   node.args[1],      node.args[2],       node.args[3],
                   node.number,       node.access.buffer, node.access.base,
                   node.access.stride};
  bool added = false;
  int *number =
      ap_map_insert(&element->known, element->arena, key, sizeof key, sizeof(int), &added);
  if (number && added)
    *number = (int)element->nodes.count;
  element->failed = !number || (added && !AP_PUSH(element->arena, &element->nodes, node));
  return element->failed ? 0 : *number;
}

static int formula_node(ap_element *element, ap_dtype dtype, int num_args, const int *args,
                        const char *formula) {
  ap_node node = {
      .kind = AP_NODE_FORMULA, .dtype = dtype, .formula = formula, .num_args = num_args};
  for (int i = 0; i < num_args; i++)
    node.args[i] = args[i];
  element->failed |= !formula;
  return ap_element_node(element, node);
}

int ap_element_formula(ap_element *element, ap_dtype dtype, int num_args, const int *args,
                       const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const char *formula =
      strchr(format, '%') ? ap_arena_printf_list(element->arena, format, arguments) : format;
  va_end(arguments);
  return formula_node(element, dtype, num_args, args, formula);
}

int ap_element_integer(ap_element *element, ap_dtype dtype, int64_t number) {
  if (number == INT64_MIN)
    return ap_element_formula(element, dtype, 0, NULL, "-%" PRId64 " - 1", INT64_MAX);
  return ap_element_formula(element, dtype, 0, NULL, "%" PRId64, number);
}

/* In hexadecimal with a whole mantissa, which is exact and has no radix point for a locale to
 * change. */
ap_phrase ap_real_literal(double number) {
  int exponent;
  uint64_t mantissa = (uint64_t)ldexp(frexp(fabs(number), &exponent), 53);
  int zeros = mantissa ? __builtin_ctzll(mantissa) : 53;
  ap_phrase literal;
  snprintf(literal.text, sizeof literal.text, "%s0x%" PRIx64 "p%d", signbit(number) ? "-" : "",
           mantissa >> zeros, exponent - 53 + zeros);
  return literal;
}

int ap_element_real(ap_element *element, ap_dtype dtype, double number) {
  float rounded = (float)number;
  if (!isfinite(rounded))
    return formula_node(element, dtype, 0, NULL,
                        isnan(rounded) ? "AP_NAN"
                        : rounded > 0  ? "AP_INFINITY"
                                       : "-AP_INFINITY");
  return ap_element_formula(element, dtype, 0, NULL, "%sf", ap_real_literal(rounded).text);
}

int ap_element_read_broadcast(ap_element *element, const ap_op *op, int operand,
                              const ap_index *at) {
  const ap_type *part = op->tensors[operand], *whole = ap_result_of(op);
  int missing = whole->rank - part->rank;
  ap_index there[AP_MAX_DIMS];
  for (int dim = 0; dim < part->rank; dim++)
    there[dim] =
        part->shape[dim] == whole->shape[missing + dim] ? at[missing + dim] : (ap_index){0};
  return ap_element_read(element, op, operand, there);
}

int ap_element_of(ap_element *element, const ap_op *op, const ap_index *at) {
  const ap_op_def *def = op->def;
  if (def->element)
    return def->element(element, op, at);
  int args[AP_MAX_NODE_ARGS];
  for (int i = 0; i < op->num_operands; i++)
    args[i] = ap_element_read_broadcast(element, op, i, at);
  ap_dtype dtype = ap_result_of(op)->dtype;
  bool integer = def->integer_formula && !ap_dtype_is_float(dtype);
  return formula_node(element, dtype, op->num_operands, args,
                      integer ? def->integer_formula : def->formula);
}

static int find_cut(ap_element *element, int64_t size, ap_axes axes) {
  for (int cut = 0; cut < element->cuts.count; cut++)
    if (element->cuts.items[cut].size == size && element->cuts.items[cut].axes == axes)
      return cut;
  element->failed |= !AP_PUSH(element->arena, &element->cuts, (ap_cut){size, axes});
  return (int)element->cuts.count - 1;
}

static int64_t parts_of(const ap_type *type, int dim) {
  return ap_mesh_parts(type->layout.mesh, type->layout.dims[dim]);
}

int ap_element_cut(ap_element *element, const ap_type *type, int dim) {
  return parts_of(type, dim) == 1 ? AP_NO_CUT
                                  : find_cut(element, type->shape[dim], type->layout.dims[dim]);
}

ap_extent ap_element_extent(ap_element *element, const ap_type *type, int dim) {
  bool even = type->shape[dim] % parts_of(type, dim) == 0;
  return (ap_extent){ap_type_block_extent(type, dim),
                     even ? AP_NO_CUT : ap_element_cut(element, type, dim)};
}

ap_extent ap_element_ragged_extent(ap_element *element, const ap_type *type) {
  return (ap_extent){ap_type_block_extent(type, 0), find_cut(element, AP_RAGGED_CUT, 0)};
}

static int cut_node(ap_element *element, ap_node_kind kind, int cut) {
  return ap_element_node(element, (ap_node){.kind = kind, .dtype = AP_I64, .number = cut});
}

int ap_element_micro_batch(ap_element *element) {
  return cut_node(element, AP_NODE_CUT_OFFSET, find_cut(element, AP_MICRO_BATCH_CUT, 0));
}

int ap_element_is_first(ap_element *element, const ap_mesh *mesh, ap_axes axes) {
  int64_t parts = ap_mesh_parts(mesh, axes);
  if (parts == 1)
    return AP_ALWAYS;
  int coordinate = cut_node(element, AP_NODE_CUT_OFFSET, find_cut(element, parts, axes));
  return ap_element_formula(element, AP_I1, AP_ARGS(coordinate), "$0 == 0");
}

static int add_nodes(ap_element *element, int a, int b) {
  return a == 0 ? b : b == 0 ? a : ap_element_formula(element, AP_I64, AP_ARGS(a, b), "$0 + $1");
}

static int scale_node(ap_element *element, int node, int64_t scale) {
  if (node == 0 || scale == 1)
    return node;
  return ap_element_formula(element, AP_I64, AP_ARGS(node), "$0 * %" PRId64, scale);
}

int ap_index_node(ap_element *element, ap_index index) {
  int node = index.node;
  if (index.offset != 0)
    node = add_nodes(element, node, ap_element_integer(element, AP_I64, index.offset));
  if (index.has_column)
    node = add_nodes(element, node,
                     ap_element_node(element, (ap_node){.kind = AP_NODE_COLUMN, .dtype = AP_I64}));
  return node;
}

ap_index ap_index_global(ap_element *element, ap_index local, const ap_type *type, int dim) {
  int cut = ap_element_cut(element, type, dim);
  if (cut != AP_NO_CUT)
    local.node = add_nodes(element, local.node, cut_node(element, AP_NODE_CUT_OFFSET, cut));
  return local;
}

ap_index ap_index_local(ap_element *element, ap_index global, const ap_type *type, int dim) {
  int cut = ap_element_cut(element, type, dim);
  if (cut != AP_NO_CUT)
    global.node = ap_element_formula(
        element, AP_I64, AP_ARGS(global.node, cut_node(element, AP_NODE_CUT_OFFSET, cut)),
        "$0 - $1");
  return global;
}

int ap_index_guard(ap_element *element, ap_index *index, const ap_type *type, int dim) {
  ap_extent extent = ap_element_extent(element, type, dim);
  if (extent.largest == 0)
    return AP_NEVER;
  if (index->node == 0 && extent.cut == AP_NO_CUT) {
    int64_t least = index->offset + (index->has_column ? element->first_column : 0);
    int64_t most = index->offset + (index->has_column ? element->end_column - 1 : 0);
    if (least >= 0 && most < extent.largest)
      return AP_ALWAYS;
    if (most < 0 || least >= extent.largest)
      return AP_NEVER;
    element->split_column = (least < 0 ? 0 : extent.largest) - index->offset;
  }
  int node = ap_index_node(element, *index);
  int end = extent.cut == AP_NO_CUT ? ap_element_integer(element, AP_I64, extent.largest)
                                    : cut_node(element, AP_NODE_CUT_EXTENT, extent.cut);
  int inside = ap_element_formula(element, AP_I1, AP_ARGS(node, end), "($0 >= 0) & ($0 < $1)");
  *index = (ap_index){.node = ap_element_select(element, AP_I64, inside, node, 0)};
  return inside;
}

int ap_element_both(ap_element *element, int first, int second) {
  if (first == AP_ALWAYS || second == AP_NEVER)
    return second;
  if (second == AP_ALWAYS || first == AP_NEVER)
    return first;
  return ap_element_formula(element, AP_I1, AP_ARGS(first, second), "$0 & $1");
}

int ap_element_select(ap_element *element, ap_dtype dtype, int condition, int then, int otherwise) {
  if (condition < 0)
    return condition == AP_ALWAYS ? then : otherwise;
  return ap_element_formula(element, dtype, AP_ARGS(condition, then, otherwise), "$0 ? $1 : $2");
}

int ap_element_exists(ap_element *element, const ap_type *type) {
  int exists = AP_ALWAYS;
  for (int dim = 0; dim < type->rank; dim++)
    if (type->shape[dim] == 1)
      exists = ap_element_both(element, exists, ap_index_guard(element, &(ap_index){0}, type, dim));
  return exists;
}

void ap_element_note_check(ap_element *element, const ap_op *op, int64_t bound) {
  for (int64_t i = 0; i < element->checks.count; i++)
    if (element->checks.items[i].op.ptr == op->handle.ptr &&
        element->checks.items[i].bound == bound)
      return;
  element->failed |= !AP_PUSH(element->arena, &element->checks, (ap_check){op->handle, bound});
}

const char *ap_element_list_checks(ap_element *element, ap_arena *arena) {
  if (element->checks.count == 0)
    return NULL;
  ap_text text = {0};
  for (int64_t i = 0; i < element->checks.count; i++) {
    const ap_check *check = &element->checks.items[i];
    ap_text_printf(&text, "%" PRId64 " %.*s at ", check->bound, AP_REF_ARGS(ap_name_of(check->op)));
    ap_location_print(&text, mlirOperationGetLocation(check->op));
    ap_text_puts(&text, "\n");
  }
  const char *list = ap_text_finish(&text, arena);
  element->failed |= !list;
  return list;
}

int ap_element_checked(ap_element *element, const ap_op *op, int operand, int index,
                       int64_t bound) {
  ap_element_note_check(element, op, bound);
  index = ap_element_select(element, AP_I64, ap_element_exists(element, op->tensors[operand]),
                            index, 0);
  return ap_element_formula(element, AP_I64, AP_ARGS(index),
                            "ap_check_index(control, $0, %" PRId64 ")", bound);
}

int ap_element_read_own(ap_element *element, const ap_op *op, int operand, ap_index *at, int dim) {
  const ap_type *type = op->tensors[operand];
  int mine = AP_ALWAYS;
  if (ap_element_cut(element, type, dim) != AP_NO_CUT) {
    at[dim] = ap_index_local(element, at[dim], type, dim);
    mine = ap_index_guard(element, &at[dim], type, dim);
  }
  return ap_element_select(element, type->dtype, mine, ap_element_read(element, op, operand, at),
                           ap_element_integer(element, type->dtype, 0));
}

/* Walks from the last dim, with a stride that is a constant times the extents of uneven dims. */
ap_access ap_element_access(ap_element *element, int buffer, const ap_type *type,
                            const ap_index *at) {
  ap_access access = {.buffer = buffer};
  int64_t stride = 1, constant = 0;
  int uneven = 0;
  for (int dim = type->rank - 1; dim >= 0; dim--) {
    int term = at[dim].node;
    if (uneven) {
      term = ap_index_node(element, at[dim]);
      term = term ? ap_element_formula(element, AP_I64, AP_ARGS(term, uneven), "$0 * $1") : 0;
    } else {
      constant += at[dim].offset * stride;
      access.stride += at[dim].has_column * stride;
    }
    if (term)
      access.base_multiple = ap_gcd(access.base_multiple, stride);
    access.base = add_nodes(element, access.base, scale_node(element, term, stride));

    ap_extent extent = ap_element_extent(element, type, dim);
    if (extent.cut == AP_NO_CUT) {
      stride *= extent.largest;
      continue;
    }
    int size = cut_node(element, AP_NODE_CUT_EXTENT, extent.cut);
    uneven = uneven ? ap_element_formula(element, AP_I64, AP_ARGS(uneven, size), "$0 * $1") : size;
  }
  access.base_multiple = ap_gcd(access.base_multiple, constant);
  access.base = ap_index_node(element, (ap_index){.node = access.base, .offset = constant});

  if (access.stride != 0 && !element->failed && element->nodes.items[access.base].varying) {
    int column = ap_index_node(element, (ap_index){.has_column = true});
    access.base = add_nodes(element, access.base, scale_node(element, column, access.stride));
    access.base_multiple = ap_gcd(access.base_multiple, access.stride);
    access.stride = 0;
  }
  return access;
}
