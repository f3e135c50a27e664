/* A framework's own op, declared in its own context. docs/adding-an-op.md has examples. */
#ifndef AUTOPAR_OP_H
#define AUTOPAR_OP_H

#include "autopar/builder.h"

AP_BEGIN_DECLS

enum { AP_MAX_OP_ATTRIBUTES = 6 };

/* What a gradient is given. All of it is borrowed until the gradient returns. */
typedef struct ap_gradient {
  ap_builder *builder; /* places each op that it builds, and takes no arguments or results */
  MlirOperation op;    /* for its attributes */
  const MlirValue *operands;
  MlirValue result, grad; /* of the first result */
  uint64_t wanted;        /* bit i: operand i needs a gradient */
  /* One for each operand, to be filled; null stands for zero. A value that the operand would
   * broadcast to is summed down to it. */
  MlirValue *grads;
  void *user_data;
  /* One for each result. The gradient of a float result that the loss does not need is zeros, and
   * that of an integer result is null. */
  const MlirValue *results, *result_grads;
} ap_gradient;

typedef struct ap_op_spec {
  const char *name; /* "dialect.op" */

  /* The factors of each operand and result, as in an einsum: "...i,i->...i". Each small letter is
   * one dim, and a leading "..." is any number of dims that broadcast. A suffix such as ":i64"
   * fixes a tensor's element type; a result without one has that of the first operand. A letter
   * that only results have takes its size from the attribute of that name. */
  const char *rule;
  /* Letters that are never split, and letters whose split leaves a sum pending in the results that
   * lack them. Every other letter is in all results, and its slices are independent. May be NULL.
   */
  const char *whole, *summed;
  /* Sets of operands, as bits, in which the op is linear, so that a sum can stay pending. */
  uint64_t linear[2];
  bool is_heavy; /* its work is worth splitting even where that costs traffic */

  const char *attributes[AP_MAX_OP_ATTRIBUTES]; /* the names of those that it may have */

  /* To train through it. It is called once for an op, however many results that has. */
  void (*gradient)(const ap_gradient *gradient);
  void *user_data; /* borrowed for as long as the context lives */

  /* To run it, one of these two: text that reads the same in C and CUDA C, in which $name is the
   * value of a numeric attribute. A formula gives one element from the operands' $0 to $3, and
   * fuses with its neighbours. A kernel is the statements that compute one slice. */
  const char *formula, *kernel;
} ap_op_spec;

/* Declares an op, before any program that uses it is parsed or built. Unless the context already
 * has a definition of it or allows unregistered dialects, this also gives it the syntax of ap's
 * ops.
 *
 * Copies `spec` and its strings into the context, which owns them. Fails with AP_INVALID, and then
 * changes nothing. A plan holds the kernel's text, so it runs without the declaration. */
AP_NODISCARD ap_status ap_declare_op(MlirContext context, const ap_op_spec *spec, ap_error *err);

/* Builds a declared op, and returns its first result. `out_results` gets them all; it may be NULL.
 * Borrows its arguments. */
MlirValue ap_build_op(ap_builder *builder, const char *name, int num_operands,
                      const MlirValue *operands, int num_attributes,
                      const MlirNamedAttribute *attributes, MlirValue *out_results);

AP_END_DECLS

#endif
