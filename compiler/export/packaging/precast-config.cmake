# find_package(precast CONFIG REQUIRED) defines:
#   precast::static, precast::shared   the two forms of the library
#   precast_WEIGHTS                    the file to give to precast_open_model

set(precast_WEIGHTS "${CMAKE_CURRENT_LIST_DIR}/weights.safetensors")

if(NOT TARGET precast::static)
  add_library(precast::static STATIC IMPORTED)
  set_target_properties(precast::static PROPERTIES IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libprecast.a")
  target_link_libraries(precast::static INTERFACE $SYSTEM_LIBRARIES)

  add_library(precast::shared SHARED IMPORTED)
  set_target_properties(precast::shared PROPERTIES IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/$SHARED")
  if(WIN32)
    set_target_properties(precast::shared PROPERTIES IMPORTED_IMPLIB "${CMAKE_CURRENT_LIST_DIR}/precast.lib")
  endif()

  set_target_properties(precast::static precast::shared PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}")
endif()
