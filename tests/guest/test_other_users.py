"""What another user of the server's machine gets."""
import contextlib
import os

import nbd
import pytest

from daemon_tools import NBD
from harness import FARBLK, port_of

NOBODY = 65534
# The capability lets it reach the programs and the scratch folder.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", "--inh-caps=+dac_override",
             "--ambient-caps=+dac_override"]


@contextlib.contextmanager
def as_user(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def is_admitted(lab, user, uri):
    with as_user(user), contextlib.suppress(nbd.Error):
        return lab.connect(uri).get_size() > 0
    return False


@pytest.mark.parametrize("listener, host", [("127.0.0.1", "127.0.0.1"), ("[::]", "127.0.0.1"),
                                            ("[::]", "[::1]")])
def test_another_user_needs_a_rule(lab, listener, host):
    daemon = lab.daemon("--export", f"private={lab.image()}",
                        "--export", f"common={lab.image()},allow=local",
                        "--listen", f"tcp://{listener}:0", "--listen", f"nbd://{listener}:0")
    direct, path = f"nbd://{host}:{port_of(daemon.uri_of('nbd'))}", f"tcp://{host}:{daemon.port}"
    assert is_admitted(lab, 0, direct + "/private") and is_admitted(lab, NOBODY, direct + "/common")
    assert not is_admitted(lab, NOBODY, direct + "/private")
    daemon.wait_for_log(rf"no allow rule admits \S+ \(user {NOBODY}\)")
    listing = lab.run(*AS_NOBODY, FARBLK, "list", path).output
    assert "common" in listing and "private" not in listing
    mapped = lab.map("private", path, "--nbd", NBD).uri
    assert is_admitted(lab, 0, mapped) and not is_admitted(lab, NOBODY, mapped)


def test_a_users_daemon_admits_that_user_and_root(lab):
    daemon = lab.daemon("--export", f"disk={lab.image()}", "--listen", NBD, prefix=AS_NOBODY)
    assert [is_admitted(lab, user, daemon.uri) for user in (0, NOBODY, 1)] == [True, True, False]
