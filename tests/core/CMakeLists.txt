farblk_test(core_test farblk_process)
