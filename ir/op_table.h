/* The op table of a context: the built-in rows, and those that an embedder has declared in it. */
#ifndef AP_IR_OP_TABLE_H
#define AP_IR_OP_TABLE_H

#include "ir/mlir.h"

/* Groups of rows; each ends with a row that has no name. */
typedef struct ap_op_table {
  int num_groups;
  const struct ap_op_def *const *groups;
} ap_op_table;

/* Valid until the next declaration. */
const ap_op_table *ap_op_table_of(MlirContext context);

/* Whether the context has groups beside the built-in ones. */
bool ap_op_table_is_extended(MlirContext context);
/* Memory that lives as long as the context, with room for one more group in its table. NULL if
 * memory ran out. */
ap_arena *ap_op_table_reserve(MlirContext context);
/* Takes the room that ap_op_table_reserve() made. */
void ap_op_table_append(MlirContext context, const struct ap_op_def *group);

/* The hook with which a context frees its table. */
void ap_release_op_table(void *table);

#endif
