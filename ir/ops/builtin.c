#include "ir/ops/builtin.h"

#include "ir/ops/rows.h"

static const ap_op_def *const groups[] = {ap_elementwise_rows, ap_layout_rows,
                                          ap_view_rows,        ap_matmul_rows,
                                          ap_reduce_rows,      ap_source_rows,
                                          ap_attention_rows,   ap_embedding_rows,
                                          ap_norm_rows,        ap_loss_rows,
                                          ap_micro_batch_rows, ap_function_rows,
                                          ap_integer_rows,     ap_gather_rows,
                                          ap_scan_rows,        ap_sequence_rows,
                                          ap_sort_rows,        ap_window_rows,
                                          ap_convolution_rows, ap_grouped_rows,
                                          ap_ctc_rows,         ap_custom_gradient_rows,
                                          ap_choice_rows,      ap_routing_rows};
const ap_op_table ap_builtin_ops = {AP_COUNT(groups), groups};
