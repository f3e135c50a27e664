/* Runs one step of a stored plan on seeded values, with the runtime alone. Usage: run-plan FILE */
#include <autopar/runtime.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
  ap_error err = {"give it one plan"};
  ap_plan *plan = NULL;
  ap_session *session = NULL;
  bool fine = argc == 2 && ap_plan_load(argv[1], &err, &plan) == AP_OK &&
              ap_session_open(plan, &(ap_session_config){0}, &err, &session) == AP_OK;
  ap_tensor_info info;
  for (int64_t i = 0; fine && ap_plan_tensor(plan, i, &info); i++)
    if (info.role == AP_BINDING_INPUT || info.role == AP_BINDING_PARAM)
      fine = ap_session_feed_seeded(session, i, &err) == AP_OK;
  double loss;
  fine = fine && ap_session_step(session, ap_plan_learning_rate(plan), &err, &loss) == AP_OK;
  if (fine)
    printf("loss %.6f\n", loss);
  else
    fprintf(stderr, "run-plan: %s\n", err.message);
  ap_session_close(session);
  ap_plan_destroy(plan);
  return fine ? EXIT_SUCCESS : EXIT_FAILURE;
}
