# find_package(@name@) gives @name@::@name@, the shared library, and @name@::static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET @name@::@name@)
  get_filename_component(_@name@_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(@name@::@name@ SHARED IMPORTED)
  set_target_properties(@name@::@name@ PROPERTIES
    IMPORTED_LOCATION "${_@name@_root}/lib/lib@name@.so"
    IMPORTED_SONAME "lib@name@.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_@name@_root}/include")

  add_library(@name@::static STATIC IMPORTED)
  set_target_properties(@name@::static PROPERTIES
    IMPORTED_LOCATION "${_@name@_root}/lib/lib@name@.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_@name@_root}/include"
    INTERFACE_LINK_LIBRARIES "Threads::Threads;m")

  unset(_@name@_root)
endif()
