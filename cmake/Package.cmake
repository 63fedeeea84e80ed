# `cpack` in the build folder makes a .deb, which depends on the libraries that it was built with.

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Halfstep project")
set(CPACK_PACKAGE_DESCRIPTION "A coordinator, its workers and their command-line client.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS rclone)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
include(CPack)
