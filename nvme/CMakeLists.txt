# Only this header of libnvme is used, and none of the libraries that pkg-config would ask for.
find_path(LIBNVME_HEADERS nvme/types.h REQUIRED)
farblk_library(farblk_nvme farblk_block)
target_include_directories(farblk_nvme SYSTEM PUBLIC ${LIBNVME_HEADERS})
