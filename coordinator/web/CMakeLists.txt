file(GLOB page_files CONFIGURE_DEPENDS static/*)
list(APPEND page_files ${DYGRAPHS_FOLDER}/dygraph.min.js ${DYGRAPHS_FOLDER}/dygraph.css)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cc)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DFILES=${page_files}" -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  DEPENDS ${page_files} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
  VERBATIM)
set_source_files_properties(${embedded} PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -Wno-overlength-strings)

halfstep_library(halfstep_coordinator_web
  SOURCES curves.cc http_server.cc job_digest.cc page.cc ${embedded}
  PUBLIC halfstep_common_report halfstep_coordinator_access halfstep_coordinator_job
  PRIVATE PkgConfig::microhttpd)
