/* Reading launchers' variables, and ranks that are processes and meet through a file. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/io/file.h"
#include "tests/gpu/rig.h"

static ap_error err;
static ap_launcher launcher;

/* Takes "NAME=VALUE NAME=VALUE ...". */
static void set_variables(const char *list) {
  char name[64], value[64];
  for (int used; sscanf(list, " %63[^=]=%63s%n", name, value, &used) == 2; list += used)
    setenv(name, value, 1);
}

#define OPEN_MPI                                                                                   \
  "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 "                    \
  "OMPI_COMM_WORLD_LOCAL_SIZE=4 "
#define SRUN                                                                                       \
  "SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=7 SLURM_LOCALID=2 SLURM_JOB_ID=41 SLURM_STEP_ID=3 "

static const struct {
  const char *variables;
  int64_t rank, world_size, local_rank, local_size;
  const char *rendezvous;
} launches[] = {
    {"", 0, 0, 0, 0, ""},
    {"SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", 0, 0, 0, 0, ""},
    {"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0", 0, 0, 0, 0, ""},
    {OPEN_MPI, 5, 8, 1, 4, ""},
    {OPEN_MPI SRUN "AUTOPAR_RENDEZVOUS=meet CUDA_VISIBLE_DEVICES=0,1,2,3", 5, 8, 1, 4, "meet"},
    {SRUN, 6, 7, 2, 3, ".autopar-rendezvous-41.0.3"},
    {SRUN "CUDA_VISIBLE_DEVICES=2", 6, 7, 0, 1, ".autopar-rendezvous-41.0.3"},
    {"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 AUTOPAR_RENDEZVOUS=meet", 1, 2, 1,
     2, "meet"},
};

START_TEST(launchers_are_recognized) {
  clearenv();
  set_variables(launches[_i].variables);
  ASSERT_OK(ap_launcher_detect(&err, &launcher));
  ck_assert((launcher.name != NULL) == (launches[_i].world_size > 0));
  ck_assert_int_eq(launcher.rank, launches[_i].rank);
  ck_assert_int_eq(launcher.world_size, launches[_i].world_size);
  ck_assert_int_eq(launcher.local_rank, launches[_i].local_rank);
  ck_assert_int_eq(launcher.local_size, launches[_i].local_size);
  ck_assert_str_eq(launcher.rendezvous, launches[_i].rendezvous);
}

START_TEST(wrong_variables_are_refused) {
  clearenv();
  set_variables("AUTOPAR_RANK=2");
  ASSERT_REFUSED(ap_launcher_detect(&err, &launcher), "AUTOPAR_WORLD_SIZE must be a number");
  set_variables("AUTOPAR_WORLD_SIZE=2");
  ASSERT_REFUSED(ap_launcher_detect(&err, &launcher), "AUTOPAR_RANK must be a number from 0 to 1");
  set_variables("AUTOPAR_RANK=1 AUTOPAR_LOCAL_RANK=1st");
  ASSERT_REFUSED(ap_launcher_detect(&err, &launcher), "not '1st'");
  set_variables("AUTOPAR_LOCAL_RANK=1");
  ASSERT_OK(ap_launcher_detect(&err, &launcher));
  ASSERT_REFUSED(ap_launcher_share(&launcher, &(char){0}, 1, 1, &err),
                 "AUTOPAR_RENDEZVOUS must name a new file");
}

static char folder[] = "/tmp/autopar-test-XXXXXX";

static void choose_rendezvous(void) {
  ck_assert(mkdtemp(folder));
  launcher = (ap_launcher){.name = "test", .world_size = 3, .local_size = 3};
  snprintf(launcher.rendezvous, sizeof launcher.rendezvous, "%s/id", folder);
}

START_TEST(a_missing_or_old_rendezvous_is_refused) {
  char bytes[8] = {0};
  choose_rendezvous();
  launcher.rank = 1;
  ASSERT_REFUSED(ap_launcher_share(&launcher, bytes, sizeof bytes, 0.05, &err), "timed out");
  ASSERT_OK(ap_file_write(launcher.rendezvous, "short", 5, &err));
  ASSERT_REFUSED(ap_launcher_share(&launcher, bytes, sizeof bytes, 1, &err), "not written by");
  launcher.rank = 0;
  ASSERT_REFUSED(ap_launcher_share(&launcher, bytes, sizeof bytes, 1, &err), "exists already");
  ck_assert(unlink(launcher.rendezvous) == 0 && rmdir(folder) == 0);
}

/* Larger than one chunk of the stand-in. */
static ap_status add_ranks(rig_rank *self, ap_error *error) {
  enum { COUNT = 100000 };
  static float values[COUNT];
  for (int i = 0; i < COUNT; i++)
    values[i] = (float)(i + self->rank);
  rig_write(self->device, 0, values, sizeof values);
  AP_TRY(rig_collective(self, AP_STEP_ALL_REDUCE, 0, COUNT, error));
  rig_read(self->device, 1, values, sizeof values);
  for (int i = 0; i < COUNT; i++)
    if (values[i] != (float)(3 * i + 3))
      return ap_fail(error, AP_FAILED, "element %d is %g", i, values[i]);
  return AP_OK;
}

START_TEST(processes_meet_through_a_file) {
  choose_rendezvous();
  for (launcher.rank = 2; launcher.rank > 0 && fork() > 0;)
    launcher.rank--;
  launcher.local_rank = launcher.rank;
  rig_world world = {.config = {.world_size = 3, .launcher = &launcher}, .body = add_ranks};
  rig_run(&world);
  if (launcher.rank > 0)
    _exit(world.ranks[launcher.rank].status != AP_OK);
  assert_outcome(&world, 0, NULL);
  for (int child = 0, status; child < 2; child++)
    ck_assert(wait(&status) > 0 && status == 0);
  ck_assert_msg(rmdir(folder) == 0, "the rendezvous file was left behind");
}

Suite *test_suite(void) {
  Suite *suite = suite_create("launcher");
  TCase *tests = rig_case(suite);
  tcase_add_loop_test(tests, launchers_are_recognized, 0, AP_COUNT(launches));
  tcase_add_test(tests, wrong_variables_are_refused);
  tcase_add_test(tests, a_missing_or_old_rendezvous_is_refused);
  tcase_add_test(tests, processes_meet_through_a_file);
  return suite;
}
