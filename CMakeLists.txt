cmake_minimum_required(VERSION 3.18)
project(indexcache LANGUAGES CXX)

if(MSVC)
  message(WARNING "The CPU kernels need GCC or Clang. This build has the PyTorch reference only.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(csrc)
# Contraction is off so that a value's bits cannot depend on which tile shape computed it.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fno-rtti)

file(GLOB schedules CONFIGURE_DEPENDS csrc/*.cpp)
add_library(kernels SHARED ${schedules})
target_include_directories(kernels INTERFACE csrc/include)
set_target_properties(kernels PROPERTIES OUTPUT_NAME indexcache SUFFIX ".so" PREFIX "lib")

# The plug-in for llama.cpp. It finds ggml at run time, and the kernels beside itself.
find_package(Threads REQUIRED)
file(GLOB plug_in CONFIGURE_DEPENDS csrc/ggml/*.cpp)
add_library(ggml_plug_in MODULE ${plug_in})
target_link_libraries(ggml_plug_in PRIVATE kernels Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(ggml_plug_in PROPERTIES OUTPUT_NAME indexcache-ggml SUFFIX ".so" PREFIX "lib"
                      INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")

# A preloaded plug-in must not bring in the system's libstdc++ ahead of a newer one that its host needs.
include(CheckLinkerFlag)
set(own_runtime -static-libstdc++ -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/csrc/exports.map)
check_linker_flag(CXX "${own_runtime}" IC_HAS_STATIC_RUNTIME)
if(IC_HAS_STATIC_RUNTIME)
  target_link_options(kernels PRIVATE ${own_runtime})
  target_link_options(ggml_plug_in PRIVATE ${own_runtime})
endif()

include(CheckCXXSourceCompiles)

# Only these units get instruction-set flags; api.cpp picks one at run time. A set is left out if the compiler
# does not target its architecture or is too old to define `macro` under the flags.
function(add_instruction_set name macro)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${ARGN})
  check_cxx_source_compiles("#if !(${macro})\n#error\n#endif\nint main() {}" IC_HAS_${name})
  if(IC_HAS_${name})
    add_library(${name} OBJECT csrc/kernels/unit.cpp)
    target_compile_definitions(${name} PRIVATE IC_ISA=${name} IC_ISA_NAME="${name}" IC_SIMD_HEADER="simd/${name}.h")
    target_compile_options(${name} PRIVATE ${ARGN})
    target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
    target_compile_definitions(kernels PRIVATE IC_HAS_${name})
  endif()
endfunction()

set(avx2_flags -mavx2 -mfma -mf16c -mpopcnt)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
add_instruction_set(portable 1)
add_instruction_set(avx2 "__x86_64__" ${avx2_flags})
add_instruction_set(avx2_vnni "__x86_64__ && __AVXVNNI__" ${avx2_flags} -mavxvnni)
add_instruction_set(avx512 "__x86_64__" ${avx512_flags})
add_instruction_set(avx512_vnni "__x86_64__" ${avx512_flags} -mavx512vnni)
add_instruction_set(avx512_bf16 "__x86_64__" ${avx512_flags} -mavx512vnni -mavx512bf16)
add_instruction_set(neon "__aarch64__")
add_instruction_set(neon_dot "__ARM_FEATURE_DOTPROD" -march=armv8.2-a+dotprod)
add_instruction_set(neon_bf16 "__ARM_FEATURE_BF16_VECTOR_ARITHMETIC" -march=armv8.2-a+dotprod+bf16)

install(TARGETS kernels ggml_plug_in LIBRARY DESTINATION indexcache)
install(FILES csrc/include/indexcache.h DESTINATION indexcache/include)
