/* Whole files, safetensors and the kernel cache. */
#include <dirent.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime/device/kernel_cache.h"
#include "runtime/host/machine.h"
#include "runtime/io/safetensors.h"
#include "tests/unit/runtime/sketch.h"

static void expect_contents(const char *path, const char *want) {
  ap_error err;
  ap_text text;
  ASSERT_OK(ap_file_read(path, 100, &err, &text));
  ck_assert_str_eq(text.data, want);
  ap_text_release(&text);
}

static int count_entries(const char *folder) {
  DIR *listing = opendir(folder);
  int count = -2;
  while (listing && readdir(listing))
    count++;
  if (listing)
    closedir(listing);
  return count;
}

START_TEST(a_file_is_replaced_whole_or_not_at_all) {
  ap_error err;
  ap_file_writer writer;
  const char *path = test_path("file"), *link = test_path("link");
  ASSERT_OK(ap_file_write(path, "old", 3, &err));
  ASSERT_OK(ap_file_begin(path, &err, &writer));
  ap_file_append(&writer, "lost", 4);
  ap_file_abandon(&writer);
  expect_contents(path, "old");
  ck_assert_int_eq(symlink(path, link), 0);
  ASSERT_OK(ap_file_write(link, "new", 3, &err));
  expect_contents(path, "new");
  ck_assert_int_eq(count_entries(test_folder()), 2);
  ASSERT_REFUSED(ap_file_write(test_path("absent/file"), "", 0, &err), "absent/file: cannot write");
  ASSERT_REFUSED(ap_file_write(test_folder(), "", 0, &err), "cannot write");
}
END_TEST

static void write_text(const char *name, const char *text) {
  ap_error err;
  ASSERT_OK(ap_file_write(test_path(name), text, strlen(text), &err));
}

START_TEST(a_control_group_has_left_what_it_cannot_drop) {
  write_text("memory.stat", "anon 300\nfile 600\nanon_thp 7\nshmem 50\ntotal_rss 20\n");
  write_text("memory.max", "max\n");
  ck_assert_int_le(ap_group_memory_left(test_folder()), 0);
  write_text("memory.limit_in_bytes", "100\n");
  ck_assert_int_eq(ap_group_memory_left(test_folder()), 80);
  write_text("memory.max", "1000\n");
  ck_assert_int_eq(ap_group_memory_left(test_folder()), 650);
  write_text("memory.max", "200\n");
  ck_assert_int_eq(ap_group_memory_left(test_folder()), 1);
}
END_TEST

START_TEST(reading_has_a_limit) {
  ap_error err;
  ap_text text;
  ASSERT_OK(ap_file_write(test_path("file"), "12345", 5, &err));
  ASSERT_REFUSED(ap_file_read(test_path("file"), 4, &err, &text), "limit of 4 bytes");
  ASSERT_REFUSED(ap_file_read(test_path("absent"), 4, &err, &text), "absent: cannot open");
  ASSERT_OK(ap_file_write(test_path("file"), "", 0, &err));
  expect_contents(test_path("file"), "");
}
END_TEST

/* Single quotes in `header` stand for double ones. It is not padded, so the data is unaligned. */
static ap_status open_stored(const char *header, const void *data, size_t size, ap_error *err,
                             ap_tensor_file **out_file) {
  uint64_t length = strlen(header);
  ap_text bytes = {0};
  ap_text_append(&bytes, &length, sizeof length);
  for (const char *c = header; *c; c++)
    ap_text_append(&bytes, *c == '\'' ? "\"" : c, 1);
  ap_text_append(&bytes, data, size);
  const char *path = test_path("in.safetensors");
  ck_assert(ap_file_write(path, bytes.data, bytes.length, err) == AP_OK);
  ap_text_release(&bytes);
  return ap_tensor_file_open(path, err, out_file);
}

static ap_status convert(const ap_tensor_file *file, const char *name, int64_t first, int64_t count,
                         ap_dtype dtype, void *target, ap_error *err) {
  ap_stored_tensor tensor;
  AP_TRY(ap_tensor_file_find(file, name, err, &tensor));
  return ap_stored_tensor_convert(&tensor, first, count, dtype, target, err);
}

START_TEST(other_dtypes_are_converted) {
  const struct {
    double f64[2];
    int32_t i32[2];
    uint16_t f16[4];
    uint64_t u64;
  } data = {{2.5, -7}, {-3, 1}, {0xc100, 0x0001, 0x7c00, 0x7e00}, UINT64_MAX};
  ap_error err;
  ap_tensor_file *file;
  ASSERT_OK(open_stored("{'half': {'dtype': 'F16', 'shape': [2, 2], 'data_offsets': [24, 32]},"
                        " '__metadata__': {'format': 'pt'},"
                        " 'odd': {'dtype': 'C64', 'shape': [0], 'data_offsets': [0, 0]},"
                        " 'huge': {'dtype': 'U64', 'shape': [], 'data_offsets': [32, 40]},"
                        " 'ints': {'shape': [2], 'dtype': 'I32', 'data_offsets': [16, 24]},"
                        " 'wide': {'dtype': 'F64', 'shape': [2], 'data_offsets': [0, 16]}}",
                        &data, sizeof data, &err, &file));
  float floats[4] = {0};
  int64_t integers[2] = {0};
  uint16_t halves[2] = {0};
  uint8_t flag = 0;
  ASSERT_OK(convert(file, "half", 0, 4, AP_F32, floats, &err));
  ck_assert(floats[0] == -2.5F && floats[1] == 0x1p-24F && floats[2] == INFINITY &&
            isnan(floats[3]));
  ASSERT_OK(convert(file, "wide", 0, 2, AP_BF16, halves, &err));
  ck_assert(halves[0] == 0x4020 && halves[1] == 0xc0e0);
  ASSERT_OK(convert(file, "ints", 0, 2, AP_I64, integers, &err));
  ck_assert(integers[0] == -3 && integers[1] == 1);
  ASSERT_OK(convert(file, "wide", 1, 1, AP_I64, integers, &err));
  ASSERT_OK(convert(file, "ints", 1, 1, AP_I1, &flag, &err));
  ck_assert(integers[0] == -7 && flag == 1);
  ASSERT_REFUSED(convert(file, "wide", 0, 1, AP_I64, integers, &err), "2.5, which is not an i64");
  ASSERT_REFUSED(convert(file, "huge", 0, 1, AP_I64, integers, &err), "not an i64");
  ASSERT_REFUSED(convert(file, "ints", 0, 1, AP_I1, &flag, &err), "not an i1");
  ASSERT_REFUSED(convert(file, "odd", 0, 0, AP_F32, floats, &err), "C64");
  ASSERT_REFUSED(convert(file, "halv", 0, 0, AP_F32, floats, &err), "did you mean 'half'");
  ap_tensor_file_close(file);
}
END_TEST

START_TEST(wrong_headers_are_refused_by_name) {
  static const char *const cases[][2] = {
      {"{", "not valid"},
      {"[1]", "not an object"},
      {"{'a': 1}", "'a' lacks"},
      {"{'a': {'dtype': 'F32', 'shape': [1], 'data_offsets': [4, 0]}}", "'a' lacks"},
      {"{'a': {'dtype': 'F32', 'shape': [1], 'data_offsets': [-4, 0]}}", "'a' lacks"},
      {"{'a': {'dtype': 'F32', 'shape': [3], 'data_offsets': [0, 12]}}", "cut short"},
      {"{'a': {'dtype': 'F32', 'shape': [1], 'data_offsets': [0, 8]}}", "shape needs 4"},
      {"{'a': {'dtype': 'F32', 'shape': [-1, -1], 'data_offsets': [0, 4]}}", "shape of 'a'"},
      {"{'a': {'dtype': 'F32', 'shape': [4611686018427387904], 'data_offsets': [0, 0]}}", "shape"},
      {"{'a': {}, 'a': {}}", "duplicate"},
  };
  ap_error err;
  ap_tensor_file *file;
  for (int i = 0; i < AP_COUNT(cases); i++) {
    ASSERT_REFUSED(open_stored(cases[i][0], "12345678", 8, &err, &file), cases[i][1]);
    ck_assert(!file && strstr(err.message, "in.safetensors: "));
  }
  ASSERT_OK(ap_file_write(test_path("model.pt"), "PK\3\4 a zip archive", 18, &err));
  ASSERT_REFUSED(ap_tensor_file_open(test_path("model.pt"), &err, &file),
                 "expected a safetensors file");
}
END_TEST

START_TEST(a_writer_keeps_links_and_permissions) {
  ap_error err;
  const char *path = test_path("file"), *link = test_path("link");
  ck_assert_int_eq(symlink("file", link), 0);
  ASSERT_OK(ap_file_write(link, "old", 3, &err));
  expect_contents(path, "old");
  ck_assert_int_eq(chmod(path, 0660), 0);
  umask(077);
  ASSERT_OK(ap_file_write(link, "new", 3, &err));
  struct stat info;
  ck_assert(lstat(path, &info) == 0 && (info.st_mode & 0777) == 0660);
  expect_contents(path, "new");
  ck_assert_int_eq(symlink("loop", test_path("loop")), 0);
  ASSERT_REFUSED(ap_file_write(test_path("loop"), "", 0, &err), "symbolic links");
  ASSERT_REFUSED(ap_file_write("/dev/full", "full", 4, &err), "No space");
}
END_TEST

START_TEST(a_written_header_reads_back) {
  ap_tensor_entry entries[] = {{"a \"模型\"", AP_I64, 2, (int64_t[]){1, 2}},
                               {"b", AP_BF16, 0, NULL}};
  ap_error err;
  ap_text bytes;
  ASSERT_OK(ap_tensor_file_header(entries, 2, &err, &bytes));
  ck_assert_uint_eq(bytes.length % 8, 0);
  ap_text_puts(&bytes, "0123456789abcdefXY");
  ASSERT_OK(ap_file_write(test_path("out"), bytes.data, bytes.length, &err));
  ap_text_release(&bytes);
  ap_tensor_file *file;
  ap_stored_tensor a, b;
  ASSERT_OK(ap_tensor_file_open(test_path("out"), &err, &file));
  ASSERT_OK(ap_tensor_file_find(file, entries[0].name, &err, &a));
  ASSERT_OK(ap_tensor_file_find(file, "b", &err, &b));
  ck_assert(a.rank == 2 && a.shape[1] == 2 && a.data[0] == '0' && b.rank == 0 && b.data[0] == 'X');
  ck_assert_str_eq(b.dtype, "BF16");
  ap_tensor_file_close(file);
  entries[0].name = "b";
  ASSERT_REFUSED(ap_tensor_file_header(entries, 2, &err, &bytes), "'b' is taken");
}
END_TEST

START_TEST(a_damaged_cache_entry_is_a_miss) {
  ap_error err;
  ap_kernel_cache cache;
  ap_text bytes;
  ap_digest key = {1, 2};
  struct stat info;
  setenv("AUTOPAR_CACHE_DIR", test_path("new/cache"), 1);
  ASSERT_OK(ap_kernel_cache_open(&err, &cache));
  ck_assert(stat(test_path("new/cache"), &info) == 0 && (info.st_mode & 0777) == 0700);
  ck_assert(!ap_kernel_cache_read(&cache, key, "so", &bytes));
  ASSERT_OK(ap_kernel_cache_write(&cache, key, "so", "code", 4, &err));
  ck_assert(ap_kernel_cache_read(&cache, key, "so", &bytes));
  ck_assert_str_eq(bytes.data, "code");
  ap_text_release(&bytes);
  ck_assert_int_eq(truncate(ap_kernel_cache_path(&cache, key, "so").text, 19), 0);
  ck_assert(!ap_kernel_cache_read(&cache, key, "so", &bytes));
  ap_kernel_cache_close(&cache);
}
END_TEST

START_TEST(the_cache_is_never_a_folder_that_others_can_write) {
  ap_error err;
  ap_kernel_cache cache;
  const char *shared = test_path("autopar");
  ck_assert(mkdir(shared, 0700) == 0 && chmod(shared, 0777) == 0);
  setenv("AUTOPAR_CACHE_DIR", shared, 1);
  ASSERT_REFUSED(ap_kernel_cache_open(&err, &cache), "writable by no one else");

  unsetenv("AUTOPAR_CACHE_DIR");
  setenv("XDG_CACHE_HOME", test_folder(), 1);
  setenv("HOME", test_folder(), 1);
  ASSERT_OK(ap_kernel_cache_open(&err, &cache));
  ck_assert_str_eq(cache.folder, test_path(".cache/autopar"));

  unsetenv("HOME");
  ASSERT_OK(ap_kernel_cache_open(&err, &cache));
  ASSERT_OK(ap_kernel_cache_write(&cache, (ap_digest){0}, "so", "code", 4, &err));
  ck_assert_int_eq(count_entries(cache.folder), 1);
  ap_kernel_cache_close(&cache);
  ck_assert(access(cache.folder, F_OK) != 0 && count_entries(shared) == 0);
}
END_TEST

static void make_old(const char *path, int days) {
  struct timespec then = {.tv_sec = time(NULL) - (time_t)days * 24 * 60 * 60};
  ck_assert_int_eq(utimensat(AT_FDCWD, path, (struct timespec[]){then, then}, 0), 0);
}

/* 300 kB, last used `days` ago. */
static void store_entry(ap_kernel_cache *cache, uint64_t number, int days) {
  static const char code[300000];
  ap_error err;
  ap_digest key = {number, 0};
  ASSERT_OK(ap_kernel_cache_write(cache, key, "so", code, sizeof code, &err));
  make_old(ap_kernel_cache_path(cache, key, "so").text, days);
}

static bool has_entry(const ap_kernel_cache *cache, uint64_t number) {
  return access(ap_kernel_cache_path(cache, (ap_digest){number, 0}, "so").text, F_OK) == 0;
}

START_TEST(the_cache_drops_what_was_used_longest_ago_once_no_run_has_it_open) {
  ap_error err;
  ap_kernel_cache cache, other;
  ap_text bytes;
  ap_path abandoned, in_use;
  setenv("AUTOPAR_CACHE_DIR", test_folder(), 1);
  setenv("AUTOPAR_CACHE_MB", "1", 1);
  ASSERT_OK(ap_kernel_cache_open(&err, &cache));
  ASSERT_OK(ap_kernel_cache_open(&err, &other));
  for (int i = 0; i < 5; i++)
    store_entry(&other, i, 10 - i);
  ap_kernel_cache_close(&other);
  ck_assert_int_eq(count_entries(test_folder()), 5);

  ck_assert(ap_kernel_cache_read(&cache, (ap_digest){0, 0}, "so", &bytes));
  ap_text_release(&bytes);
  store_entry(&cache, 5, 0);
  ASSERT_OK(ap_kernel_cache_make_workspace(&cache, &err, &abandoned));
  ASSERT_OK(ap_kernel_cache_make_workspace(&cache, &err, &in_use));
  ASSERT_OK(ap_file_write(test_path("notes.so"), "mine", 4, &err));
  make_old(abandoned.text, 2);
  make_old(test_path("notes.so"), 100);
  ap_kernel_cache_close(&cache);
  for (int i = 0; i < 6; i++)
    ck_assert_int_eq(has_entry(&cache, i), i == 0 || i >= 4);
  ck_assert(access(abandoned.text, F_OK) != 0 && access(in_use.text, F_OK) == 0);
  expect_contents(test_path("notes.so"), "mine");

  setenv("AUTOPAR_CACHE_MB", "1 GB", 1);
  ASSERT_REFUSED(ap_kernel_cache_open(&err, &cache), "AUTOPAR_CACHE_MB=1 GB");
}
END_TEST

Suite *test_suite(void) {
  Suite *suite = suite_create("files");
  TCase *tests = tcase_create("files");
  tcase_set_timeout(tests, 60);
  tcase_add_test(tests, a_file_is_replaced_whole_or_not_at_all);
  tcase_add_test(tests, a_control_group_has_left_what_it_cannot_drop);
  tcase_add_test(tests, reading_has_a_limit);
  tcase_add_test(tests, other_dtypes_are_converted);
  tcase_add_test(tests, wrong_headers_are_refused_by_name);
  tcase_add_test(tests, a_writer_keeps_links_and_permissions);
  tcase_add_test(tests, a_written_header_reads_back);
  tcase_add_test(tests, a_damaged_cache_entry_is_a_miss);
  tcase_add_test(tests, the_cache_is_never_a_folder_that_others_can_write);
  tcase_add_test(tests, the_cache_drops_what_was_used_longest_ago_once_no_run_has_it_open);
  suite_add_tcase(suite, tests);
  return suite;
}
