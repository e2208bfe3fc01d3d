# The CPU kernels, compiled once per instruction set. Needs neither Python nor torch.

option(MARLX_AVX512 "Build the AVX-512 kernels, which take half of the time" ON)

# Ask the compiler, as dispatch.cpp does. CMAKE_SYSTEM_PROCESSOR has several names for a processor,
# and on macOS it stays the host's when CMAKE_OSX_ARCHITECTURES chooses another.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MARLX_FOR_X86_64)
check_cxx_symbol_exists(__aarch64__ "" MARLX_FOR_AARCH64)

set(MARLX_CSRC "${CMAKE_CURRENT_LIST_DIR}/../csrc")
set(MARLX_WARNINGS -Wall -Wextra)
if(MARLX_WERROR)
  list(APPEND MARLX_WARNINGS -Werror)
endif()

# Adds the object library marlx_cpu_<name>, compiled with the flags that follow the name.
function(marlx_cpu_target name)
  set(sources
    kernels.cpp matmul.cpp mlp.cpp network.cpp recurrent_forward.cpp recurrent_backward.cpp)
  list(TRANSFORM sources PREPEND "${MARLX_CSRC}/cpu/")
  add_library(marlx_cpu_${name} OBJECT ${sources})
  target_include_directories(marlx_cpu_${name} PUBLIC "${MARLX_CSRC}")
  target_compile_features(marlx_cpu_${name} PUBLIC cxx_std_20)
  target_compile_definitions(marlx_cpu_${name} PRIVATE MARLX_TARGET=${name})
  # Without -fno-tree-ter, GCC puts the chains that Vec interleaves one after another again.
  target_compile_options(marlx_cpu_${name} PRIVATE
    ${MARLX_WARNINGS} -Wno-psabi -ffp-contract=fast -fno-math-errno
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter> ${ARGN})
endfunction()

# Links the kernels for this processor family, and the code that chooses between them, into `target`.
function(marlx_link_cpu_kernels target)
  marlx_cpu_target(baseline)
  target_sources(${target} PRIVATE "${MARLX_CSRC}/cpu/dispatch.cpp")
  target_link_libraries(${target} PRIVATE marlx_cpu_baseline)
  if(MARLX_FOR_X86_64)
    marlx_cpu_target(avx2 -mavx2 -mfma -mf16c)
    target_link_libraries(${target} PRIVATE marlx_cpu_avx2)
    if(MARLX_AVX512)
      set(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma)
      marlx_cpu_target(avx512 ${avx512})
      marlx_cpu_target(avx512_bf16 ${avx512} -mavx512bf16)
      target_link_libraries(${target} PRIVATE marlx_cpu_avx512 marlx_cpu_avx512_bf16)
      set_source_files_properties("${MARLX_CSRC}/cpu/dispatch.cpp"
        PROPERTIES COMPILE_DEFINITIONS MARLX_WITH_AVX512)
    endif()
  elseif(MARLX_FOR_AARCH64 AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    marlx_cpu_target(neon_bf16 -march=armv8.2-a+bf16)
    target_link_libraries(${target} PRIVATE marlx_cpu_neon_bf16)
  endif()
endfunction()
