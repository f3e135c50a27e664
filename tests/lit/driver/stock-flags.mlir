// autopar-opt is a normal MLIR tool.

// RUN: autopar-opt %mlp --ap-propagate --ap-autodiff --mlir-timing -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=TIMING
// TIMING: Execution time report
// TIMING: ap-propagate
// TIMING: ap-autodiff

// RUN: autopar-opt %mlp --pass-pipeline='builtin.module(ap-optimizer{optimizer=sgd lr=0.5},cse)' \
// RUN:   | FileCheck %s --check-prefix=PIPELINE
// PIPELINE: ap.learning_rate = 5.000000e-01
// PIPELINE: ap.update

// RUN: autopar-opt %mlp --ap-pipeline=optimizer=sgd --mlir-print-ir-after-all -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=AFTER
// AFTER: IR Dump After ap-annotate
// AFTER: IR Dump After ap-propagate
// AFTER: IR Dump After ap-autodiff
// AFTER: ap.param_grad
// AFTER: IR Dump After ap-optimizer
// AFTER: IR Dump After ap-partition
// AFTER: IR Dump After ap-decompose-reshard
// AFTER: IR Dump After ap-fold-reshard
// AFTER: IR Dump After ap-reshard-op
// AFTER: ap.all_reduce
// AFTER: IR Dump After ap-lower-to-plan
// AFTER: plan.program

// A collective keeps the line of the op that forced it, and the cause.
// RUN: autopar-opt %mlp --ap-partition --ap-reshard-op --mlir-print-debuginfo \
// RUN:   --mlir-print-local-scope | FileCheck %s --check-prefix=CAUSE
// CAUSE: ap.all_reduce {{.*}} loc({{.*}}operand 0 of ap.cross_entropy: [dp, _] sum(tp) -> [dp, _]{{.*}}mlp.mlir":

// RUN: not autopar-opt %mlp --ap-propagate=mesh=x=2 2>&1 | FileCheck %s --check-prefix=FOREIGN
// FOREIGN: no such option mesh
// RUN: not autopar-opt %mlp --ap-pipeline=optimizer=adam 2>&1 | FileCheck %s --check-prefix=VALUE
// RUN: not autopar-opt %mlp --ap-optimizer=optimizer=adam 2>&1 | FileCheck %s --check-prefix=VALUE
// VALUE: --optimizer 'adam': expected none, sgd, adamw or own
