// Registers the plan dialect, which is all generated.
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "llvm/ADT/TypeSwitch.h"

#include "plan_dialect.h.inc"
#define GET_TYPEDEF_CLASSES
#include "plan_types.h.inc"
#define GET_OP_CLASSES
#include "plan_ops.h.inc"

#include "plan_dialect.cpp.inc"
#define GET_TYPEDEF_CLASSES
#include "plan_types.cpp.inc"
#define GET_OP_CLASSES
#include "plan_ops.cpp.inc"

void ap::plan::PlanDialect::initialize() {
  addTypes<BufferType>();
  addOperations<
#define GET_OP_LIST
#include "plan_ops.cpp.inc"
      >();
}

void addPlanDialect(mlir::DialectRegistry &registry) { registry.insert<ap::plan::PlanDialect>(); }
