add_subdirectory(tokenizer)
add_subdirectory(data)
add_subdirectory(collectives)
add_subdirectory(agent)
add_subdirectory(engine)
add_subdirectory(tools)

halfstep_program(halfstep-worker SOURCES main.cc LIBRARIES halfstep_worker_tools)
