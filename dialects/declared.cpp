// Defines an embedder's op at run time, with the syntax of ap's ops and the verifier in C.
#include "dialects/bridge.h"

#include "mlir/CAPI/IR.h"
#include "mlir/IR/ExtensibleDialect.h"
#include "mlir/IR/OpImplementation.h"

using namespace mlir;

static ParseResult parseOp(OpAsmParser &parser, OperationState &state) {
  SmallVector<OpAsmParser::UnresolvedOperand> operands;
  FunctionType type;
  if (parser.parseOperandList(operands) || parser.parseOptionalAttrDict(state.attributes) ||
      parser.parseColonType(type))
    return failure();
  state.addTypes(type.getResults());
  return parser.resolveOperands(operands, type.getInputs(), parser.getNameLoc(), state.operands);
}

static void printOp(Operation *op, OpAsmPrinter &printer, StringRef) {
  printer << op->getName() << " " << op->getOperands();
  printer.printOptionalAttrDict(op->getAttrs());
  printer << " : ";
  printer.printFunctionalType(op);
}

static LogicalResult verifyOp(Operation *op) {
  return success(ap_bridge_hooks(wrap(op->getContext()))->verify_op(wrap(op)));
}

bool ap_bridge_define_op(MlirContext handle, const char *name) {
  MLIRContext *context = unwrap(handle);
  auto [space, mnemonic] = StringRef(name).split('.');
  Dialect *dialect = context->getOrLoadDialect(space);
  // Registering a name would free what unregistered ops of that name point to.
  if (context->isOperationRegistered(name) || (!dialect && context->allowsUnregisteredDialects()))
    return true;
  if (!dialect)
    dialect = context->getOrLoadDynamicDialect(space, [](DynamicDialect *) {});
  auto *extensible = dyn_cast<ExtensibleDialect>(dialect);
  if (!extensible)
    return dialect->allowsUnknownOperations();
  extensible->registerDynamicOp(DynamicOpDefinition::get(
      mnemonic, extensible, verifyOp, [](Operation *) { return success(); }, parseOp, printOp));
  return true;
}
