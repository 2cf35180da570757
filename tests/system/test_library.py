"""libfarblk serves a program that is built outside the checkout."""
import os

import pytest
from harness import BIN
from key_value import check_examples, install_library

SANITIZED = bool(os.environ.get("FARBLK_SANITIZE"))
plain_build_only = pytest.mark.skipif(SANITIZED, reason="needs the sanitizer's own link flags")


def test_the_examples_work(lab):
    check_examples(lab, BIN.parent / "test-bin", "tcp://127.0.0.1:0")


@plain_build_only
def test_the_examples_build_with_pkg_config_alone(lab):
    prefix = install_library(lab)
    folder = next(prefix.rglob("farblk.pc")).parent
    flags = lab.run("pkg-config", "--cflags", "--libs", "farblk",
                    env=dict(lab.env, PKG_CONFIG_PATH=str(folder))).output.split()
    for name in "kv_server", "kv_client":
        lab.run("g++", lab.dir / f"{name}.cc", "-o", lab.dir / name, *flags)
    check_examples(lab, lab.dir, "tcp://127.0.0.1:0")
    for header in (prefix / "include/farblk").iterdir():
        for line in header.read_text().splitlines():
            assert not line.startswith("#include <") or "." not in line, header


@plain_build_only
def test_the_cmake_package_builds_an_example(lab):
    prefix = install_library(lab)
    (lab.dir / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\n"
        "find_package(farblk 0.1 REQUIRED)\nadd_executable(kv_server kv_server.cc)\n"
        "target_link_libraries(kv_server farblk::farblk)\n")
    lab.run("cmake", "-S", lab.dir, "-B", lab.dir / "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    lab.run("cmake", "--build", lab.dir / "out")
    assert "usage" in lab.run(lab.dir / "out/kv_server", status=2).log
