/* A framework's own buffers as a session's tensors, described by DLPack.
 *
 * A buffer holds the whole tensor, in host memory, with the plan's shape and dtype and any strides.
 * An i1 tensor is DLPack's bool, or uint8. The session copies between it and the ranks' blocks. */
#ifndef AUTOPAR_DLPACK_H
#define AUTOPAR_DLPACK_H

#include <dlpack/dlpack.h>

#include "autopar/runtime.h"

AP_BEGIN_DECLS

/* ap_session_feed() and ap_session_fetch(). Both borrow `buffer` until they return. */
AP_NODISCARD ap_status ap_session_feed_dlpack(ap_session *session, int64_t tensor,
                                              const DLTensor *buffer, ap_error *err);
AP_NODISCARD ap_status ap_session_fetch_dlpack(ap_session *session, int64_t tensor,
                                               const DLTensor *buffer, ap_error *err);

/* Makes each step do that by itself. An input is read before every step. A result or a gradient is
 * written after every step. A parameter or optimizer state is read now, and written after every
 * step that trains. Under a launcher, all processes bind the same tensors, and only rank 0's are
 * written.
 *
 * Copies the description, and borrows the data until the session is closed or the tensor is bound
 * again. A NULL `buffer` unbinds it. A refusal leaves the earlier binding in place. */
AP_NODISCARD ap_status ap_session_bind(ap_session *session, int64_t tensor, const DLTensor *buffer,
                                       ap_error *err);

AP_END_DECLS

#endif
