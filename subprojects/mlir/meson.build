# Finds MLIR 22, which ships no pkg-config file, and links it statically: the tools then need only
# libstdc++ and start in milliseconds.
project('mlir', 'c', 'cpp')

advice = 'MLIR 22 is not installed. In a clone of autopar, run scripts/setup, or for pip, scripts/wheel.'
llvm_config = find_program('llvm-config-22', 'llvm-config', version: ['>=22', '<23'], required: false)
if not llvm_config.found()
  error(advice)
endif
bin_dir = run_command(llvm_config, '--bindir', check: true).stdout().strip()
lib_dir = run_command(llvm_config, '--libdir', check: true).stdout().strip()
include_dir = run_command(llvm_config, '--includedir', check: true).stdout().strip()
tblgen = find_program(bin_dir / 'mlir-tblgen', required: false)
if not tblgen.found()
  error(advice)
endif

archives = '''
  MLIRCAPIIR MLIROptLib MLIRIR MLIRPass MLIRParser MLIRAsmParser MLIRBytecodeReader
  MLIRBytecodeWriter MLIRBytecodeOpInterface MLIRSupport MLIRDebug MLIRObservers MLIRPluginsLib
  MLIRIRDL MLIRRemarkStreamer MLIRAnalysis MLIRPresburger MLIRTransforms MLIRTransformUtils
  MLIRRewrite MLIRRewritePDL MLIRPDLDialect MLIRPDLInterpDialect MLIRPDLToPDLInterp
  MLIRFuncDialect MLIRSCFDialect MLIRArithDialect MLIRArithUtils MLIRControlFlowDialect
  MLIRTensorDialect MLIRAffineDialect MLIRMemRefDialect MLIRComplexDialect MLIRUBDialect
  MLIRDialect MLIRDialectUtils MLIRCallInterfaces MLIRCastInterfaces MLIRControlFlowInterfaces
  MLIRDataLayoutInterfaces MLIRDestinationStyleOpInterface MLIRFunctionInterfaces
  MLIRInferIntRangeCommon MLIRInferIntRangeInterface MLIRInferStridedMetadataInterface
  MLIRInferTypeOpInterface MLIRLoopLikeInterface MLIRMemOpInterfaces MLIRMemorySlotInterfaces
  MLIRParallelCombiningOpInterface MLIRRuntimeVerifiableOpInterface MLIRShapedOpInterfaces
  MLIRSideEffectInterfaces MLIRSubsetOpInterface MLIRValueBoundsOpInterface MLIRViewLikeInterface
  LLVMSupport LLVMDemangle LLVMRemarks LLVMBitstreamReader
'''.split()

archive_args = ['-Wl,--gc-sections', '-Wl,--start-group']
foreach archive : archives
  archive_args += lib_dir / 'lib' + archive + '.a'
endforeach
archive_args += '-Wl,--end-group'

mlir = declare_dependency(
  compile_args: ['-isystem' + include_dir],
  link_args: archive_args,
  dependencies: [dependency('zlib'), dependency('libzstd'), dependency('threads'), dependency('dl')],
)

# All of these parts of the C API, used or not, for a shared library that passes them on.
link_args = ['-Wl,--whole-archive']
foreach part : ['IR', 'Debug', 'Interfaces', 'IRDL', 'Transforms']
  link_args += lib_dir / 'libMLIRCAPI' + part + '.a'
endforeach
mlir_c_api = declare_dependency(link_args: link_args + ['-Wl,--no-whole-archive'])
