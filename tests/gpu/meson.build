if has_cuda
  subdir('stand_ins')
endif
