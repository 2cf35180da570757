"""Builds the examples as a user would, and checks them over any link."""
import shutil

from harness import BIN, SOURCE, wait_for


def install_library(lab):
    prefix = lab.dir / "prefix"
    lab.run("cmake", "--install", BIN.parent, "--prefix", prefix)
    for source in (SOURCE / "examples").glob("*.cc"):
        shutil.copy(source, lab.dir)
    return prefix


def check_examples(lab, folder, listen):
    server = lab.spawn(folder / "kv_server", listen)
    wait_for(lambda: server.output.endswith("\n"), "the server's URI")
    uri = server.output.strip()
    client = folder / "kv_client"
    value = "é" * 20000
    lab.run(client, uri, "colour", "blue")
    lab.run(client, uri, "long", value)
    assert lab.run(client, uri, "colour").output == "blue\n"
    assert lab.run(client, uri, "long").output == value + "\n"
    assert "No such file" in lab.run(client, uri, "shape", status=1).log
    server.kill()
    assert uri in lab.run(client, uri, "colour", status=1).log
