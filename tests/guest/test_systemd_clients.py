"""Stock NBD clients through restarts of the units. They follow docs/guide/nbd-clients.md."""
import json
import os
import re
from pathlib import Path

import nbd
import pytest

from harness import MIB, wait_for
from installed import (CLIENT, CONFIG, IMAGE, INSTALL, MAP, MAPS, SERVER,  # noqa: F401
                       clean_slate, configure, override, package, sh, show)
from local_disks import loop_device, new_filesystem
from recipes import blocks_of
from tls_files import key_file


def await_writes(*exports):
    images = [Path(f"/srv/{name}.img") for name in exports]
    before = {image: image.stat().st_mtime_ns for image in images}
    wait_for(lambda: all(image.stat().st_mtime_ns != before[image] for image in images), "writes")


def verify_files_in(lab, folder):
    file = Path(folder, "data")
    file.write_bytes(bytes(MIB))
    fio = lab.fio(file, "churn", size="1m", seconds=3000)
    # It would take all of the emulated CPUs from the programs that have to start.
    os.setpriority(os.PRIO_PROCESS, fio.pid, 19)
    return fio


def test_filesystems_qemu_and_nbdcopy_go_on_through_restarts_and_an_upgrade(lab):
    override("farblkd.service", "[Service]\nNetworkNamespacePath=/run/netns/server\n")
    sh("dmesg -C; set -e\n" + blocks_of("nbd-clients", "The server", {
        "192.0.2.1": SERVER, "192.0.2.2": CLIENT, "1G": "64M"})[0])
    try:
        sh("set -e\n" + blocks_of("nbd-clients", "Mounting at boot", {"192.0.2.1": SERVER})[0])
        for name in "single", "qemu", "copy":
            sh(f"rm -f /srv/{name}.img; farblk export add {name} /srv/{name}.img --size 32M "
               f"allow={CLIENT}")
        sh(f"""set -e; nbd-client {SERVER} -N single /dev/nbd1
               mkfs.ext4 -q /dev/nbd1; mount --mkdir /dev/nbd1 /mnt/single""")
        runs = [verify_files_in(lab, f"/mnt/{name}") for name in ("vm1", "single")]
        # Each keeps its one connection, and is fed until the test ends.
        feed = "n=0; until [ -e done ]; do n=$((n % 200 + 1)); {}; sleep 0.3; done"
        commands = feed.format('echo "write -P $n 0 64k"; echo "read -P $n 0 64k"')
        qemu = lab.spawn("sh", "-c", f"{commands} | qemu-io -f raw nbd://{SERVER}/qemu")
        copy = lab.spawn("sh", "-c", feed.format("head -c 16k /dev/urandom")
                         + f" | tee source | nbdcopy --request-size=16384 - nbd://{SERVER}/copy")
        daemons = set()
        for command in [*["systemctl restart farblkd"] * 10, f"{INSTALL}farblk_*.deb", None]:
            await_writes("vm1", "single", "qemu", "copy")
            daemons.add(show("farblkd", "MainPID"))
            if command:
                sh(command)
        assert len(daemons) == 12

        clients = json.loads(sh("farblk status --json"))["nbd_clients"]
        assert {(one["address"], one["export"], one["connections"]) for one in clients} >= {
            (CLIENT, "vm1", 4), (CLIENT, "single", 1)}
        (lab.dir / "done").touch()
        for run in runs:
            run.finish()
        assert (qemu.wait(), copy.wait()) == (0, 0) and "failed" not in qemu.output + qemu.log
        assert Path("/srv/copy.img").read_bytes().startswith((lab.dir / "source").read_bytes())
        assert not re.search("I/O error|nbd.*(failed|Dead)", sh("dmesg"))
        assert show("farblkd", "NFileDescriptorStore") == "0"
    finally:
        sh("""umount /mnt/single; nbd-client -d /dev/nbd1; systemctl stop /mnt/vm1 nbd@nbd0
              systemctl disable farblkd; rm /etc/fstab""", check=False)
    sh(f"systemctl stop farblkd && e2fsck -fn {IMAGE} && e2fsck -fn /srv/single.img")


def test_a_mapping_keeps_its_socket_and_its_clients(lab):
    configure("tcp://127.0.0.1")
    (MAPS / "vm1.conf").write_text(
        "path = tcp://127.0.0.1\nnbd = nbd+unix:///?socket=/run/vm1.sock\n")
    sh(f"systemctl daemon-reload && systemctl start farblkd {MAP}")
    socket_file = os.stat("/run/vm1.sock").st_ino
    sh(f"systemctl restart {MAP}")
    assert os.stat("/run/vm1.sock").st_ino == socket_file
    sh("""set -e; modprobe nbd; nbd-client -unix /run/vm1.sock /dev/nbd2 -C 2
          mkfs.ext4 -q /dev/nbd2; mount --mkdir /dev/nbd2 /mnt/mapped""")
    fio = verify_files_in(lab, "/mnt/mapped")
    for unit in MAP, "farblkd", MAP, None:
        await_writes("vm1")
        if unit:
            sh(f"systemctl restart {unit}")
    fio.finish()
    sh(f"umount /mnt/mapped && nbd-client -d /dev/nbd2 && systemctl stop {MAP}")
    assert show(MAP, "Result") == "success" and not os.path.exists("/run/vm1.sock")
    sh(f"e2fsck -fn {IMAGE}")


def test_a_bad_file_is_a_pause_an_upgrade_spares_tls_and_a_stop_closes(lab):
    sh(f"cp {key_file(lab, 'alice')} /srv/keys")
    configure("nbd://127.0.0.1", "nbds://127.0.0.1:10810")
    good = "psk-file = /srv/keys\n" + CONFIG.read_text()
    CONFIG.write_text(good)
    sh("systemctl daemon-reload && systemctl start farblkd")
    plain = lab.connect("nbd://127.0.0.1/vm1")
    CONFIG.write_text("lisen = nbd://127.0.0.1\n")
    assert sh("systemctl restart farblkd", check=False) != 0
    CONFIG.write_text(good)
    plain.pwrite(b"x", 0)

    secure = lab.connect("nbds://alice@127.0.0.1:10810/vm1?tls-psk-file=/srv/keys")
    before, said = show("farblkd", "MainPID"), sh(f"{INSTALL}farblk_*.deb 2>&1")
    assert "with TLS" in said and "NOT restarted" in said and show("farblkd", "MainPID") == before
    secure.flush()

    sh("systemctl stop farblkd")
    assert show("farblkd", "Result") == "success" and not sh("ss -Hltn")
    with pytest.raises(nbd.Error):
        plain.flush()


def test_the_nightly_timers_take_snapshots_and_back_them_up(lab):
    backing = new_filesystem(lab, "xfs")
    sh(f"mkdir -p /srv/pool /srv/backup && mount {loop_device(lab, backing)} /srv/pool")
    lab.defer(lambda: sh("""
        systemctl disable --now farblk-snapshot@web1.timer farblk-backup@web1.timer
        umount --lazy /srv/pool
        rm -rf /srv/backup /etc/farblk/nightly.conf /etc/farblk/nightly/*"""))
    configure("tcp://127.0.0.1")
    sh("systemctl start farblkd && farblk export add web1 /srv/pool/web1.img --size 8M")
    for block in blocks_of("backups", "Every night", {"192.0.2.1": "127.0.0.1"}):
        sh(block)
    assert sh("systemctl list-timers 'farblk-*'").count("web1.timer") == 2
    assert sh("systemctl start farblk-backup@web1", check=False) != 0
    assert "farblk-backup@web1.service: it has failed" in sh("farblk status --check || true")

    sh("""set -e; echo KEEP=2 > /etc/farblk/nightly/web1.conf
        farblk snapshot create web1 nightly-2001-01-01
        farblk snapshot create web1 nightly-2001-01-02
        systemctl start farblk-snapshot@web1; systemctl start farblk-snapshot@web1
        systemctl start farblk-backup@web1; farblk status --check""")
    today = f"nightly-{sh('date +%F')}"
    assert sorted(os.listdir("/srv/pool")) == ["web1.img", "web1.img@nightly-2001-01-02",
                                               f"web1.img@{today}"]
    assert today in Path("/srv/backup/web1.img.farblk").read_text()
    sh("cmp /srv/backup/web1.img /srv/pool/web1.img")
