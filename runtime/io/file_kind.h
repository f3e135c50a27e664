/* Tells by its start what a file is that was given in place of another. */
#ifndef AP_RUNTIME_IO_FILE_KIND_H
#define AP_RUNTIME_IO_FILE_KIND_H

#include <stdbool.h>
#include <stddef.h>

/* No more of a file than this is looked at. */
enum { AP_FILE_KIND_BYTES = 32 };

bool ap_is_bytecode(const void *bytes, size_t size);
bool ap_is_safetensors(const void *bytes, size_t size);

/* As "a NumPy .npy file". NULL for text, for MLIR bytecode and for what it does not know. */
const char *ap_file_kind(const void *bytes, size_t size);

#endif
