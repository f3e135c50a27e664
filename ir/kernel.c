#include "ir/kernel.h"

#include <string.h>

_Static_assert(sizeof(ap_loops) == 288 && sizeof(ap_node) == 72 && sizeof(ap_kernel_pass) == 48 &&
                   sizeof(ap_sink) == 32 && sizeof(ap_accumulator) == 8 &&
                   sizeof(ap_kernel_buffer) == 16,
               "a new field belongs in the key");

#define APPEND(key, ...)                                                                           \
  ap_text_append((key), (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

#define ACCESS(access) (access).buffer, (access).base, (access).stride, (access).base_multiple

void ap_loops_key(const ap_loops *loops, ap_text *key) {
  APPEND(key, loops->num_row_dims, loops->reduced_rows, loops->may_contract, loops->num_cuts,
         loops->num_buffers, loops->num_read, loops->num_nodes, loops->num_accumulators,
         loops->num_passes);
  for (int i = 0; i < loops->num_row_dims; i++)
    APPEND(key, loops->rows[i].largest, loops->rows[i].cut);
  for (int i = 0; i < loops->num_buffers; i++)
    APPEND(key, loops->buffers[i].dtype, loops->buffers[i].elements);
  for (int i = 0; i < loops->num_nodes; i++) {
    const ap_node *node = &loops->nodes[i];
    const char *formula = node->formula ? node->formula : "";
    APPEND(key, node->kind, node->dtype, node->varying, node->num_args, node->number,
           ACCESS(node->access));
    ap_text_append(key, node->args, sizeof node->args);
    ap_text_append(key, formula, strlen(formula) + 1);
  }
  for (int i = 0; i < loops->num_accumulators; i++)
    APPEND(key, loops->accumulators[i].dtype, loops->accumulators[i].reduction);
  for (int i = 0; i < loops->num_passes; i++) {
    const ap_kernel_pass *pass = &loops->passes[i];
    APPEND(key, pass->is_loop, pass->reads_earlier_stores, pass->begin, pass->end.largest,
           pass->end.cut, pass->first_node, pass->num_nodes, pass->first_sink, pass->num_sinks);
    for (int j = pass->first_sink; j < pass->first_sink + pass->num_sinks; j++)
      APPEND(key, loops->sinks[j].node, loops->sinks[j].accumulator,
             ACCESS(loops->sinks[j].access));
  }
}
