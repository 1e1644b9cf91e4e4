# GCC can take a strided copy loop for a null dereference, and then drop calls to its function. It
# does so in 12.2, 12.3 and 13.2, and no longer in 12.4, 13.3 or 14.1; GCC 11 has the same passes.
# Any host code could have such a loop, that of CUDA sources too.
set(gcc "${CMAKE_CXX_COMPILER_VERSION}")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND
   (gcc VERSION_LESS 12.4 OR (gcc VERSION_GREATER_EQUAL 13 AND gcc VERSION_LESS 13.3)))
  foreach(flag -fno-ipa-modref -fno-ipa-pure-const)
    add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flag}>"
                        "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${flag}>")
  endforeach()
endif()
