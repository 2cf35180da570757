find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS program_options)
farblk_library(farblk_config farblk_process Boost::program_options)
