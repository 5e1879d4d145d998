cmake_minimum_required(VERSION 3.16)
project(chat C)

find_package(precast CONFIG REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat precast::static)

add_executable(chat-shared chat.c)
target_link_libraries(chat-shared precast::shared)
