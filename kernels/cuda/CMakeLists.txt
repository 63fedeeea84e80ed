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
list(REMOVE_ITEM cards sm_75)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
string(STRIP "${known}" known)
string(REPLACE "\n" "|" known "${known}")
list(FILTER cards INCLUDE REGEX "^(${known})$")
list(JOIN cards "," cards)

# Every card from sm_80 on gets code from one PTX, which is the one that the virtual GPU runs. It
# reads the PTX out of this library, so that is left uncompressed. The driver compiles it for cards
# that came later.
set(HALFSTEP_CUDA_FLAGS
  -gencode=arch=compute_75,code=[sm_75,compute_75]
  -gencode=arch=compute_80,code=[${cards},compute_80]
  --threads=0 --no-compress --expt-relaxed-constexpr
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
# So a kernel that spills registers, on any of these cards, fails CI.
if(HALFSTEP_WARNINGS_AS_ERRORS)
  list(APPEND HALFSTEP_CUDA_FLAGS --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(halfstep_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${HALFSTEP_CUDA_FLAGS}>)
set_target_properties(halfstep_cuda PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Shared)
