#include "runtime/host/machine.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/hash.h"

enum { LONGEST_LINE = 4096 };

/* Number `index` on the file's first line that starts with `label`; 0 or less if there is none. */
static int64_t read_number(const char *folder, const char *name, const char *label, int index) {
  char line[PATH_MAX + LONGEST_LINE];
  snprintf(line, sizeof line, "%s/%s", folder, name);
  FILE *file = fopen(line, "re");
  if (!file)
    return 0;
  int64_t number = 0;
  while (fgets(line, sizeof line, file)) {
    if (strncmp(line, label, strlen(label)) != 0)
      continue;
    char *rest = line + strlen(label);
    for (int i = 0; i <= index; i++)
      number = strtoll(rest, &rest, 10);
    break;
  }
  fclose(file);
  return number;
}

/* Each reads one control group's limit, under either version's file names; 0 or less for none. */
typedef int64_t limit_reader(const char *folder);

static int64_t core_limit(const char *folder) {
  int64_t quota =
      ap_max(read_number(folder, "cpu.max", "", 0), read_number(folder, "cpu.cfs_quota_us", "", 0));
  int64_t period = ap_max(read_number(folder, "cpu.max", "", 1),
                          read_number(folder, "cpu.cfs_period_us", "", 0));
  return quota > 0 && period > 0 ? ap_max(quota / period, 1) : 0;
}

/* Not from the group's total use, which includes cached files that the kernel would drop. */
int64_t ap_group_memory_left(const char *folder) {
  int64_t limit = read_number(folder, "memory.max", "", 0);
  bool is_version_1 = limit <= 0;
  if (is_version_1)
    limit = read_number(folder, "memory.limit_in_bytes", "", 0);
  const char *held[] = {is_version_1 ? "total_rss " : "anon ",
                        is_version_1 ? "total_shmem " : "shmem "};
  for (int i = 0; limit > 0 && i < AP_COUNT(held); i++)
    limit = ap_max(limit - read_number(folder, "memory.stat", held[i], 0), 1);
  return limit;
}

/* The least of `most` and the limits of this process's groups and their ancestors. */
static int64_t apply_group_limits(int64_t most, limit_reader *read_limit) {
  FILE *groups = fopen("/proc/self/cgroup", "re");
  if (!groups)
    return most;
  char line[LONGEST_LINE], folder[2 * LONGEST_LINE + 32];
  while (fgets(line, sizeof line, groups)) {
    char *controllers = strchr(line, ':');
    char *path = controllers ? strchr(++controllers, ':') : NULL;
    if (!path)
      continue;
    *path++ = '\0';
    for (char *end = strchr(path, '\n'); end; end = strrchr(path, '/')) {
      *end = '\0';
      snprintf(folder, sizeof folder, "/sys/fs/cgroup/%s%s", controllers, path);
      int64_t limit = read_limit(folder);
      if (limit > 0)
        most = ap_min(most, limit);
    }
  }
  fclose(groups);
  return most;
}

int64_t ap_machine_cores(void) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  return apply_group_limits(ap_max(cores, 1), core_limit);
}

int64_t ap_machine_memory_bytes(void) {
  int64_t available = read_number("/proc", "meminfo", "MemAvailable:", 0) * 1024;
  if (available <= 0)
    available = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return apply_group_limits(available, ap_group_memory_left);
}

void ap_machine_describe_processor(ap_text *text) {
  static const char *const labels[] = {"vendor_id", "cpu family", "model", "flags",  "Features",
                                       "CPU ",      "isa",        "uarch", "cpu\t\t"};
  char line[LONGEST_LINE];
  FILE *file = fopen("/proc/cpuinfo", "re");
  if (!file) {
    if (gethostname(line, sizeof line) == 0)
      ap_text_puts(text, line);
    return;
  }
  while (fgets(line, sizeof line, file) && *line != '\n')
    for (int i = 0; i < AP_COUNT(labels); i++)
      if (strncmp(line, labels[i], strlen(labels[i])) == 0)
        ap_text_puts(text, line);
  fclose(file);
}

/* Machines may share a name, and clones of a virtual machine their boot id. */
uint64_t ap_machine_identity(void) {
  char parts[3][256] = {""};
  FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
  if (file) {
    (void)!fgets(parts[0], sizeof *parts, file);
    fclose(file);
  }
  gethostname(parts[1], sizeof *parts - 1);
  (void)!readlink("/proc/self/ns/pid", parts[2], sizeof *parts);
  return ap_hash(parts, sizeof parts);
}

uint64_t ap_machine_affinity_identity(void) {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? ap_hash(&allowed, sizeof allowed)
                                                             : 0;
}

double ap_seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
