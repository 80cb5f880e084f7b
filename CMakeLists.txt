cmake_minimum_required(VERSION 3.18...3.31)
project(batchline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
find_package(nanobind CONFIG REQUIRED)

# Each native/NAME/module.cpp, with the files beside it, becomes batchline._native.NAME.
file(GLOB modules CONFIGURE_DEPENDS native/*/module.cpp)
foreach(module ${modules})
  get_filename_component(folder ${module} DIRECTORY)
  get_filename_component(name ${folder} NAME)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  # FREE_THREADED promises that the module is safe without the GIL; docs/architecture.md says what that takes.
  nanobind_add_module(${name} NOMINSIZE FREE_THREADED NB_DOMAIN batchline ${sources})
  target_include_directories(${name} PRIVATE native/include)
  target_include_directories(${name} SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
  # Fused multiply-adds would make results depend on the CPU.
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${name} LIBRARY DESTINATION batchline/_native)
endforeach()
