# Says how the kernels are compiled, for the Python module and for tests/cross.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(native ${CMAKE_CURRENT_LIST_DIR})
include_directories(${native})
# The compiler may not fuse or reorder float arithmetic: it could do so differently for each batch size.
set(options -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi)

# The instruction sets share these tables.
add_library(codebooks OBJECT ${native}/matmul/low_bit/codebooks.cpp)
target_compile_options(codebooks PRIVATE ${options})

# Compiles the kernels over isa_NAME.h, in the namespace NAME. Further arguments go to the compiler.
function(add_instruction_set target name)
  set(sources matmul/weight_formats.cpp matmul/low_bit/low_bit_formats.cpp matmul/matmul.cpp
              attention/paged_attention.cpp
              attention/rope_and_store.cpp recurrence/scan.cpp row_ops.cpp roofline.cpp kernels.cpp)
  list(APPEND sources attention/compressor.cpp attention/indexer.cpp stream_ops.cpp)
  list(TRANSFORM sources PREPEND ${native}/)
  add_library(${name} OBJECT ${sources})
  target_compile_definitions(${name} PRIVATE ISA=${name} ISA_HEADER="isa/isa_${name}.h")
  target_compile_options(${name} PRIVATE ${options} ${ARGN})
  target_link_libraries(${target} PRIVATE ${name} codebooks Threads::Threads)
endfunction()

# Adds every instruction set that the target processor may have. isa/dispatch.cpp chooses among them.
function(add_instruction_sets target)
  # Where `portable` is only a fallback, it is not worth the minutes that full optimisation takes.
  set(fallback $<$<CONFIG:Release>:-O1>)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_instruction_set(${target} avx2 -mavx2 -mfma -mf16c)
    add_instruction_set(${target} avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
    add_instruction_set(${target} portable ${fallback})
    target_compile_definitions(${target} PRIVATE LAYERLINE_X86)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    add_instruction_set(${target} neon -march=armv8.2-a+dotprod)
    add_instruction_set(${target} portable ${fallback})
    target_compile_definitions(${target} PRIVATE LAYERLINE_ARM)
  else()
    add_instruction_set(${target} portable)
  endif()
endfunction()
