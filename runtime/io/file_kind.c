#include "runtime/io/file_kind.h"

#include <string.h>

#include "base/error.h"

typedef struct signature {
  size_t offset;
  const char *bytes;
  size_t size;
  const char *kind;
} signature;

#define SIGNATURE(offset, bytes, kind) {(offset), (bytes), sizeof(bytes) - 1, (kind)}

static const signature signatures[] = {
    /* First, since the low bytes of its length may look like anything. */
    SIGNATURE(4, "\0\0\0\0{", "a safetensors file"),
    SIGNATURE(0, "\211APLAN", "a compiled plan"),
    SIGNATURE(0, "PK\3\4", "a zip archive, such as torch.save() and numpy.savez() write"),
    SIGNATURE(0, "\200\2", "a Python pickle"),
    SIGNATURE(0, "\200\4", "a Python pickle"),
    SIGNATURE(0, "\200\5", "a Python pickle"),
    SIGNATURE(0, "\223NUMPY", "a NumPy .npy file"),
    SIGNATURE(0, "\211HDF", "an HDF5 file"),
    SIGNATURE(0, "GGUF", "a GGUF file"),
    SIGNATURE(0, "\37\213", "a gzip archive"),
    SIGNATURE(0, "\50\265\57\375", "a zstd archive"),
    SIGNATURE(0, "\177ELF", "an executable"),
    SIGNATURE(0, "version https://git-lfs", "a Git LFS pointer, which 'git lfs pull' replaces"),
    SIGNATURE(0, "<!DOCTYPE", "a web page"),
    SIGNATURE(0, "<!doctype", "a web page"),
    SIGNATURE(0, "{\"", "a JSON file"),
    SIGNATURE(0, "{\n", "a JSON file"),
};

static bool matches(const signature *s, const void *bytes, size_t size) {
  return size >= s->offset + s->size &&
         memcmp((const char *)bytes + s->offset, s->bytes, s->size) == 0;
}

bool ap_is_bytecode(const void *bytes, size_t size) {
  return matches(&(signature)SIGNATURE(0, "ML\357R", NULL), bytes, size);
}

bool ap_is_safetensors(const void *bytes, size_t size) { return matches(signatures, bytes, size); }

const char *ap_file_kind(const void *bytes, size_t size) {
  for (int i = 0; i < AP_COUNT(signatures); i++)
    if (matches(&signatures[i], bytes, size))
      return signatures[i].kind;
  return NULL;
}
