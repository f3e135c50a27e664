runtime_sources += files('cublas.c', 'gemm.c', 'table.c')

# The newest name that we use came with cuDNN 9.8.
has_cudnn = cc.has_header_symbol(
  'cudnn_graph.h',
  'CUDNN_ATTR_ENGINEHEUR_DEVICEPROP',
  dependencies: cuda_headers,
)
if has_cudnn
  runtime_sources += files(
    'attention.c',
    'attention_call.c',
    'attention_documents.c',
    'attention_graph.c',
    'attention_masks.c',
    'convolution.c',
    'convolution_graph.c',
    'cudnn.c',
    'cudnn_graph.c',
    'cudnn_handle.c',
  )
  runtime_sources += custom_target(
    input: 'attention_masks.inc',
    output: 'attention_masks.bytes',
    command: ['sh', '-c', 'od -An -v -tu1 "$1" | sed "s/[0-9][0-9]*/&,/g"', 'embed', '@INPUT@'],
    capture: true,
  )
else
  runtime_sources += files('cudnn_absent.c')
endif
summary('cuDNN', has_cudnn, bool_yn: true)
