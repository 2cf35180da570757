"""Linux's NVMe/TCP host over TLS. Debian 12 lacks tlshd, so only tests/vm/run starts this."""
from daemon_tools import ask, get, put
from harness import KIB, read_at, wait_for
from nvme_rig import write_directly
from recipes import blocks_of, run_block

DATA = b"data" * KIB


def test_a_key_admits_its_host_to_its_subsystem(lab, linux_host):
    keys, image = lab.dir / "keys", lab.image()
    keys.touch(mode=0o600)
    keys.write_text(f"other:{'ab' * 32}\n")
    daemon = lab.daemon("--listen", "nvme+tls://192.0.2.1", "--psk-file", keys)
    host = lab.run("nvme", "show-hostnqn").output.strip()
    ask(lab, daemon, "export add", "disk", image, f"allow=psk:{host}")
    nqn = get(lab, daemon, "exports/disk/nqn")
    lab.run("modprobe", "tls")
    lab.spawn("tlshd", "--stderr")
    make_key, connect = blocks_of("nvme-hosts", "TLS", {"NQN --": f"{nqn} --"})
    run_block(lab, make_key)
    linux_host.connect(daemon.uri, nqn, status=1)
    linux_host.connect(daemon.uri, nqn, "--tls", status=1)
    daemon.wait_for_log("TLS failed: the key .* is not in the key file")

    before = keys.read_text()
    keys.write_text(before + (lab.dir / "nvme.keys").read_text())
    put(lab, daemon, "reload", "1")
    run_block(lab, connect)
    device = linux_host.device(nqn)
    lab.fio(device, size="4m").result()
    assert write_directly(device, DATA) == 0 and read_at(image, 0, len(DATA)) == DATA
    keys.write_text(before)
    put(lab, daemon, "reload", "1")
    wait_for(lambda: linux_host.states(nqn) != ["live"], "the host to be dropped")
