"""The client's tree and `farblk doctor`, with real RDMA devices and block devices."""
import re

from harness import FARBLK, MIB, Server, port_of, read_at
from rdma_rig import PATIENT


def test_a_script_for_the_kernel_modules_runs_on_the_mounted_tree(lab, fabric):
    image, prefix = lab.image(MIB), lab.dir / "class"
    prefix.mkdir()
    lab.run("modprobe", "-a", "nbd", "fuse")
    daemon = lab.daemon("--export", f"disk={image},allow=any", "--listen", "rdma://0.0.0.0:0",
                        "--queue-depth", "8")
    agent = lab.spawn(FARBLK, "agent", *PATIENT, "--connect-timeout", "30", kind=Server)
    lab.spawn(FARBLK, "mount", prefix, "--control", agent.wait_until_ready().uri,
              kind=Server).wait_until_ready()
    first, second = fabric.links
    script = f"""
        cd {prefix}
        echo dest_port={port_of(daemon.uri)} sessname=s1 path={first.kernel_path} \\
            device_path=disk > rnbd-client/ctl/map_device
        echo {second.kernel_path} > rtrs-client/s1/add_path
        echo 1 > rtrs-client/s1/paths/ip:{first.client}@ip:{first.server}/disconnect
        cat rtrs-client/s1/paths/*/state rtrs-client/s1/paths/*{second.server}/hca_name
        cd rnbd-client/ctl/devices/disk@s1/rnbd
        printf hello | dd of=$(cat address) conv=fsync status=none
        until echo normal > unmap_device; do sleep 0.2; done 2>/dev/null
        ls {prefix}/rnbd-client/ctl/devices"""
    assert lab.run("sh", "-ec", script).output == "disconnected\nconnected\nrxe_c1\n"
    assert read_at(image, 0, 5) == b"hello"


def test_doctor_finds_the_devices_and_their_gids(lab, fabric):
    lab.run("modprobe", "nbd")
    report = lab.farblk("doctor").output
    assert re.search(r"ok +RDMA +rxe_c0 port 1 is active", report)
    assert re.search(r"ok +GID +rxe_c0 port 1 index \d+: \S+:ffff:cb00:7101 RoCE v2 c0", report)
    assert re.search(r"ok +RDMA +rxe_c0 opens", report)
    assert re.search(r"ok +MTU +rxe_c0 port 1: 4096 bytes .* c0 has an MTU of 9000", report)
    assert re.search(r"ok +nbd module", report)


def test_doctor_shows_the_default_traffic_class_and_a_device_that_does_not_open(lab):
    script = """mount -t configfs configfs /sys/kernel/config; cd /sys/kernel/config/rdma_cm
                mkdir rxe1; echo 106 >rxe1/ports/1/default_roce_tos
                mount --bind /dev/null /dev/infiniband/uverbs0
                "$0" doctor; echo 0 >rxe1/ports/1/default_roce_tos; rmdir rxe1"""
    report = lab.run("unshare", "--mount", "sh", "-c", script, FARBLK).output
    assert re.search(r"traffic class +rxe1 port 1: .* rdma:// uses 106 \(DSCP 26\)", report)
    assert re.search(r"warning +RDMA +rxe0 does not open.*\n +fix: .*uverbs0", report), report
