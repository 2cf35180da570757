farblk_test(nbd_test farblk_nbd)
