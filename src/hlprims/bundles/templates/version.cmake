# This is the version of hlprims that built the bundle. Each keeps the interface of those before it.
set(PACKAGE_VERSION "@version@")

if(NOT PACKAGE_VERSION VERSION_LESS PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_VERSION VERSION_EQUAL PACKAGE_FIND_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
if(CMAKE_SIZEOF_VOID_P AND NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  set(PACKAGE_VERSION_UNSUITABLE TRUE)
endif()
# A bundle for another architecture is passed over, wherever the compiler names its own.
if(CMAKE_LIBRARY_ARCHITECTURE AND NOT CMAKE_LIBRARY_ARCHITECTURE MATCHES "^@machine@-")
  set(PACKAGE_VERSION "${PACKAGE_VERSION} (for @machine@)")
  set(PACKAGE_VERSION_UNSUITABLE TRUE)
endif()
