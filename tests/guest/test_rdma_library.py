"""What is built on the transport runs unchanged over RDMA."""
import pytest

from harness import BIN
from key_value import check_examples
from rdma_rig import ADDRESS, run_gtest


@pytest.mark.parametrize("scheme", ["rdma", "verbs"])
def test_the_examples_work(lab, scheme):
    check_examples(lab, BIN.parent / "test-bin", f"{scheme}://{ADDRESS}:0")


def test_a_remote_disk_keeps_the_disk_contract(lab):
    run_gtest(lab, "contract_test", "*/remote", FARBLK_TEST_LISTEN=f"rdma://{ADDRESS}:0")


def test_the_librarys_own_suite(lab):
    run_gtest(lab, "transport_test", FARBLK_TEST_LISTEN=f"rdma://{ADDRESS}:0")
