cmake_minimum_required(VERSION 3.18)
project(layerline_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE module.cpp thread_pool.cpp isa_portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
# The compiler may not fuse or reorder float arithmetic: it could do so differently for each batch size.
target_compile_options(_native PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE isa_avx2.cpp)
  target_compile_definitions(_native PRIVATE LAYERLINE_AVX2)
  set_source_files_properties(isa_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

install(TARGETS _native LIBRARY DESTINATION layerline_shard/backends)
