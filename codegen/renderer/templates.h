/* Attention and the scatter are written by hand, in each prelude. Their kernels only fill in a
 * struct, which both preludes share, and make one call. */
#ifndef AP_CODEGEN_RENDERER_TEMPLATES_H
#define AP_CODEGEN_RENDERER_TEMPLATES_H

#include "codegen/renderer/writer.h"

/* AP_TILE and ap_span in text/attention.inc. */
enum { AP_ATTENTION_TILE = 64, AP_DOCUMENT_SPAN_BYTES = 16 };
enum { AP_MAX_TEMPLATE_BUFFERS = AP_ATTENTION_BUFFERS };

/* Each keeps the buffers' dtypes in `room`. */
ap_signature ap_attention_signature(const ap_attention *attention,
                                    ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS]);
ap_signature ap_scatter_signature(const ap_scatter *scatter,
                                  ap_kernel_buffer room[AP_MAX_TEMPLATE_BUFFERS]);

/* Each begins a launch, and defines the struct `a` or `s`. */
void ap_attention_begin(ap_writer *w, const ap_attention *attention);
void ap_scatter_begin(ap_writer *w, const ap_scatter *scatter);

/* Whether the rows of one head are adjacent, in k and in v. */
bool ap_attention_has_dense_keys(const ap_attention *attention);

int64_t ap_scatter_ids(ap_writer *w, const ap_scatter *scatter);
/* Of the lists that both targets thread through the ids. */
int64_t ap_scatter_link_bytes(ap_writer *w, const ap_scatter *scatter);

#endif
