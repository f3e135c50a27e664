/* Gives each file of a folder to a fuzz target, with no need for libFuzzer. */
#include <dirent.h>
#include <string.h>

#include "runtime/io/file.h"
#include "tests/fuzz/target.h"

/* The copy has no spare bytes, so that a sanitizer sees a read past its end. */
static void replay(const char *folder, const char *name) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  fprintf(stderr, "%s\n", path);
  ap_error err;
  ap_text bytes;
  HOLDS(ap_file_read(path, INT32_MAX, &err, &bytes) == AP_OK);
  uint8_t *copy = malloc(bytes.length + !bytes.length);
  HOLDS(copy);
  memcpy(copy, bytes.data, bytes.length);
  LLVMFuzzerTestOneInput(copy, bytes.length);
  free(copy);
  ap_text_release(&bytes);
}

int main(int argc, char **argv) {
  HOLDS(argc == 2);
  DIR *listing = opendir(argv[1]);
  HOLDS(listing);
  int64_t count = 0;
  for (const struct dirent *entry; (entry = readdir(listing));)
    if (entry->d_name[0] != '.') {
      replay(argv[1], entry->d_name);
      count++;
    }
  closedir(listing);
  HOLDS(count > 0);
  return EXIT_SUCCESS;
}
