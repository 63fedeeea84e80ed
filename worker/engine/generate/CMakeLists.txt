halfstep_library(halfstep_worker_generate
  SOURCES answers.cc beam_search.cc bleu.cc decoder.cc sampling.cc translation_score.cc
  PUBLIC halfstep_worker_train)
