#include "ir/op_table.h"

#include <stdlib.h>

#include "dialects/bridge.h"

typedef struct own_table {
  ap_op_table table;
  ap_arena arena;
  AP_VEC(const struct ap_op_def *) groups; /* the table's, and any reserved slot */
} own_table;

const ap_op_table *ap_op_table_of(MlirContext context) {
  const own_table *own = *ap_bridge_state(context);
  return own ? &own->table : ap_bridge_hooks(context)->builtin_ops;
}

bool ap_op_table_is_extended(MlirContext context) { return *ap_bridge_state(context); }

void ap_release_op_table(void *table) {
  if (table)
    ap_arena_release(&((own_table *)table)->arena);
  free(table);
}

/* NULL if memory ran out. */
static own_table *copy_table(const ap_op_table *table) {
  own_table *own = calloc(1, sizeof *own);
  for (int i = 0; own && i < table->num_groups; i++)
    if (!AP_PUSH(&own->arena, &own->groups, table->groups[i])) {
      ap_release_op_table(own);
      return NULL;
    }
  if (own)
    own->table = (ap_op_table){table->num_groups, own->groups.items};
  return own;
}

ap_arena *ap_op_table_reserve(MlirContext context) {
  void **state = ap_bridge_state(context);
  if (!*state)
    *state = copy_table(ap_op_table_of(context));
  own_table *own = *state;
  if (!own ||
      (own->groups.count == own->table.num_groups && !AP_PUSH(&own->arena, &own->groups, NULL)))
    return NULL;
  own->table.groups = own->groups.items;
  return &own->arena;
}

void ap_op_table_append(MlirContext context, const struct ap_op_def *group) {
  own_table *own = *ap_bridge_state(context);
  own->groups.items[own->table.num_groups++] = group;
}
