
# The file to give to @name@_create.
get_filename_component(@name@_WEIGHTS "${CMAKE_CURRENT_LIST_DIR}/../../../@weights@" ABSOLUTE)
