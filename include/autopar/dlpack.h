/* A framework's own buffers as a session's tensors, described by DLPack.
 *
 * A buffer holds the whole tensor, with the plan's shape and dtype. An i1 tensor is DLPack's bool,
 * or uint8. The session copies between it and the ranks' blocks.
 *
 * In host memory it may have any strides. For the CUDA target it may also be a dense, row-major
 * tensor on the GPU of one of this process's ranks. The copies are then ordered on that GPU's
 * legacy default stream: they follow the work that it has been given, and its later work follows
 * them. */
#ifndef AUTOPAR_DLPACK_H
#define AUTOPAR_DLPACK_H

#include <dlpack/dlpack.h>

#include "autopar/runtime.h"

AP_BEGIN_DECLS

/* ap_session_feed() and ap_session_fetch(). Both borrow `buffer` until they return, and one on a
 * GPU until the default stream is past them. */
AP_NODISCARD ap_status ap_session_feed_dlpack(ap_session *session, int64_t tensor,
                                              const DLTensor *buffer, ap_error *err);
AP_NODISCARD ap_status ap_session_fetch_dlpack(ap_session *session, int64_t tensor,
                                               const DLTensor *buffer, ap_error *err);

/* Makes each step do that by itself. An input is read before every step. A result or a gradient is
 * written after every step. State is read now, and written after every step that may change it.
 * Under a launcher, all processes bind the same tensors, and only rank 0's are written. A binding
 * belongs to the plan in use, and to its steps.
 *
 * Copies the description, and borrows the data until the plan leaves the session or the tensor is
 * bound again. A NULL `buffer` unbinds it. A refusal leaves the earlier binding in place. */
AP_NODISCARD ap_status ap_session_bind(ap_session *session, int64_t tensor, const DLTensor *buffer,
                                       ap_error *err);

AP_END_DECLS

#endif
