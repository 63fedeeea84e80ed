# One library per folder. Includes are written from the repository's root.

function(halfstep_configure target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:${HALFSTEP_WARNINGS}>)
endfunction()

# halfstep_library(NAME SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...])
function(halfstep_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(${name} STATIC ${arg_SOURCES})
  target_link_libraries(${name} PUBLIC ${arg_PUBLIC} PRIVATE ${arg_PRIVATE})
  halfstep_configure(${name})
endfunction()

# halfstep_program(NAME SOURCES ... LIBRARIES ...): built into bin/ and installed.
function(halfstep_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
  halfstep_configure(${name})
  install(TARGETS ${name})
  if(SKBUILD)  # In a wheel the program is inside the package, and pip puts this on PATH.
    install(PROGRAMS ${PROJECT_SOURCE_DIR}/cmake/launcher.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME ${name})
  endif()
endfunction()

# A shared library that the worker loads at run time, from the same place relative to itself whether
# it is in the build folder or installed. It finds CUDA where the build did, unless LD_LIBRARY_PATH
# says otherwise.
set(HALFSTEP_MODULE_FOLDER lib/halfstep)
function(halfstep_module name)
  halfstep_configure(${name})
  set_target_properties(${name} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${HALFSTEP_MODULE_FOLDER}
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;${CUDAToolkit_LIBRARY_DIR}")
  target_link_options(${name} PRIVATE LINKER:--enable-new-dtags LINKER:--no-undefined)
  install(TARGETS ${name} LIBRARY DESTINATION ${HALFSTEP_MODULE_FOLDER})
endfunction()
