# The emulator compiles the CUDA sources as C++, with its own platform.cuh found first.
set(cuda_sources rows.cu backend.cu flow.cu)
list(TRANSFORM cuda_sources PREPEND "${PROJECT_SOURCE_DIR}/kernels/cuda/")
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
set(emulator_sources emulator/scheduler.cpp emulator/blas.cpp)
include_directories(BEFORE emulator/include)

if(LF_EXTENSION)
  add_backend(emulated_kernels emulated ${cuda_sources} OPTIONS -xc++ -O1)
  Python_add_library(emulated_cuda MODULE WITH_SOABI emulator/module.cpp ${emulator_sources})
  target_include_directories(emulated_cuda SYSTEM PRIVATE ${TORCH_INCLUDE_DIRS})  # for pybind11
  target_compile_definitions(emulated_cuda PRIVATE LF_TARGET=emulated)
  target_link_libraries(emulated_cuda PRIVATE ${emulated_kernels})
  set_source_files_properties(emulator/blas.cpp PROPERTIES COMPILE_OPTIONS -O3)
  set_target_properties(emulated_cuda PROPERTIES
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/python")
endif()

# The C++ tests run the emulator and the CPU engines under AddressSanitizer and UBSan.
find_package(GTest REQUIRED)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
set(checked ${sanitizers} -O0)
add_backend(checked_kernels checked_emulated ${cuda_sources} NAMESPACE emulated
            OPTIONS -xc++ ${checked})
add_cpu_levels(checked_kernels checked_ OPTIONS ${checked})

add_executable(kernel_tests cpp/backends_test.cpp cpp/emulator_test.cpp cpp/flow_test.cpp
                            cpp/math_test.cpp ${emulator_sources})
target_compile_definitions(kernel_tests PRIVATE LF_TARGET=emulated)
target_compile_options(kernel_tests PRIVATE ${checked})
target_link_options(kernel_tests PRIVATE ${sanitizers})
target_link_libraries(kernel_tests PRIVATE ${checked_kernels} GTest::gmock GTest::gtest_main)

include(GoogleTest)
gtest_discover_tests(kernel_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
