# A module that the worker loads when it wants a GPU. Linked in, CUDA's libraries would stop the
# worker from starting where they are missing, and cost every CPU worker hundreds of megabytes.
add_library(halfstep_cuda SHARED
  attention.cu backend.cc cross_entropy.cu digest.cu elementwise.cu embedding.cu fixed_point.cu
  matmul.cc norm.cu optimizer.cu plain_attention.cu plain_matmul.cu rotary.cu
  stream.cc)
target_link_libraries(halfstep_cuda PUBLIC halfstep_kernels CUDA::cudart PRIVATE CUDA::cublasLt ${CMAKE_DL_LIBS})
halfstep_module(halfstep_cuda)

# Machine code for every card in architectures.h that this nvcc knows. Blackwell needs CUDA 12.8.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS architectures.h)
file(READ architectures.h table)
string(REGEX MATCHALL "Architecture{[0-9]+" cards "${table}")
list(TRANSFORM cards REPLACE "Architecture{" "sm_")
list(REMOVE_DUPLICATES cards)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(STRIP "${known}" known)
string(REPLACE "\n" "|" known "${known}")
list(FILTER cards INCLUDE REGEX "^(${known})$")
if(NOT HALFSTEP_ALL_CARDS)
  # Prints a line such as "8.9" for each of this machine's cards.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${present}")
  list(TRANSFORM present REPLACE "\\." "")
  list(JOIN present "|" present)
  list(FILTER cards INCLUDE REGEX "^sm_(${present})$")
endif()
set(turing_code ${cards} compute_75)
list(FILTER turing_code INCLUDE REGEX "_75$")
list(JOIN turing_code "," turing_code)
set(later_code ${cards} compute_80)
list(REMOVE_ITEM later_code sm_75)
list(JOIN later_code "," later_code)

# Every card from sm_80 on gets code from one PTX, which is the one that the virtual GPU runs. It
# reads the PTX out of this library, so that is left uncompressed. The driver compiles it for any card
# that has no machine code here.
set(HALFSTEP_CUDA_FLAGS
  -gencode=arch=compute_75,code=[${turing_code}]
  -gencode=arch=compute_80,code=[${later_code}]
  --threads=0 --no-compress --expt-relaxed-constexpr
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
# So a kernel that spills registers, on any of these cards, fails CI.
if(HALFSTEP_WARNINGS_AS_ERRORS)
  list(APPEND HALFSTEP_CUDA_FLAGS --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(halfstep_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${HALFSTEP_CUDA_FLAGS}>)
set_target_properties(halfstep_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Shared)
