set(generated ${CMAKE_CURRENT_BINARY_DIR})

# Appends the sources that protoc makes from ROOT/NAME.proto to the lists `messages` and `services`.
function(halfstep_generate root name)
  set(message_files ${generated}/${name}.pb.cc ${generated}/${name}.pb.h)
  set(service_files)
  set(grpc_flags)
  if(name MATCHES "_service$")
    set(service_files ${generated}/${name}.grpc.pb.cc ${generated}/${name}.grpc.pb.h)
    set(grpc_flags --grpc_out=${generated}
        --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  add_custom_command(
    OUTPUT ${message_files} ${service_files}
    COMMAND protobuf::protoc -I ${root} --cpp_out=${generated} ${grpc_flags} ${root}/${name}.proto
    DEPENDS ${root}/${name}.proto
    VERBATIM)
  set(messages ${messages} ${message_files} PARENT_SCOPE)
  set(services ${services} ${service_files} PARENT_SCOPE)
endfunction()

foreach(name v1/history v1/job v1/job_service v1/job_spec v1/probe v1/volume_service v1/worker_service
             store/v1/archive store/v1/checkpoint store/v1/job_record worker/v1/messages)
  halfstep_generate(${CMAKE_CURRENT_SOURCE_DIR} halfstep/${name})
endforeach()

# Messages are apart from services, so that the pure parts do not link gRPC.
add_library(halfstep_proto STATIC ${messages})
target_include_directories(halfstep_proto SYSTEM PUBLIC ${generated})
target_link_libraries(halfstep_proto PUBLIC protobuf::libprotobuf)

add_library(halfstep_proto_grpc STATIC ${services})
target_link_libraries(halfstep_proto_grpc PUBLIC halfstep_proto gRPC::grpc++)

# gRPC serves health checks without their descriptor, which reflection needs to describe them.
find_path(GRPC_PROTO_ROOT grpc/health/v1/health.proto PATHS /usr/share/grpc-proto REQUIRED)
set(messages)
halfstep_generate(${GRPC_PROTO_ROOT} grpc/health/v1/health)
add_library(halfstep_proto_health OBJECT ${messages})
target_link_libraries(halfstep_proto_health PUBLIC halfstep_proto)

install(DIRECTORY halfstep DESTINATION ${CMAKE_INSTALL_DATADIR}/halfstep/proto)

# protoc's sources have private names in common.
set_target_properties(halfstep_proto halfstep_proto_grpc PROPERTIES UNITY_BUILD OFF)
